"""Build a job's QCIS: the state preparation, optionally folded, a basis change and measurements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from ketlab.circuit.device import Device
from ketlab.circuit.light_cone import extract_light_cone
from ketlab.circuit.model import BARRIER, MEASURE, Circuit, Op
from ketlab.circuit.pauli import Z_BASIS_CHANGES, Pauli, build_basis_change, get_pauli_wires
from ketlab.formats.qcis.job import JobText, build_native_job
from ketlab.formats.qcis.reader import QcisLine
from ketlab.formats.qcis.writer import format_fixed_point
from ketlab.runtime.context import ExecutionContext

_INVERSE_PAIRS = (("X2P", "X2M"), ("Y2P", "Y2M"), ("XY2P", "XY2M"), ("S", "SD"), ("T", "TD"))
_INVERSE_MNEMONICS = dict(_INVERSE_PAIRS) | {inverse: gate for gate, inverse in _INVERSE_PAIRS}
_ROTATION_MNEMONICS = ("RX", "RY", "RZ", "RXY")  # the rotation angle is the last argument


def _build_job_text(instructions: Sequence[tuple[str, Sequence[int]]]) -> JobText:
    """Return the QCIS for `instructions`, each a mnemonic and its qubits."""
    lines = (QcisLine(0, mnemonic, tuple(qubits), ()) for mnemonic, qubits in instructions)
    return JobText(tuple(lines), False)


def _invert_line(line: QcisLine) -> QcisLine:
    """Invert an instruction of a state preparation. Those in neither table are self-inverse."""
    if line.mnemonic in _ROTATION_MNEMONICS:
        negated_angle = format_fixed_point(-float(line.arguments[-1]))
        return line._replace(arguments=(*line.arguments[:-1], negated_angle))
    return line._replace(mnemonic=_INVERSE_MNEMONICS.get(line.mnemonic, line.mnemonic))


class StatePreparation(ABC):
    """The QCIS that prepares a state, from which a job is built for each measurement basis."""

    success_probability = 1.0  # that no gate fails; 1 if the gate errors are unknown

    def __init__(self, text: JobText) -> None:
        self.text = text
        self._folding_pair: JobText | None = None

    @abstractmethod
    def get_measured_qubits(self, basis: Pauli) -> tuple[int, ...]:
        """Return the physical qubits that hold the wires of `basis` after the preparation."""

    @abstractmethod
    def _append_basis_change(self, basis: Pauli, context: ExecutionContext) -> list[JobText]:
        """Return the preparation followed by the rotations that map `basis` to Z."""

    def _build_folding_pair(self, context: ExecutionContext) -> JobText:
        """Return U and then U†. Barriers keep Tianyan's compiler from cancelling them."""
        if self._folding_pair is None:
            qubits = sorted(self.text.qubits)
            barrier = _build_job_text([("B", qubits)] if qubits else [])
            inverse_lines = tuple(map(_invert_line, reversed(self.text.lines)))
            inverse = JobText(inverse_lines, self.text.is_converted)
            self._folding_pair = JobText.join_parts([self.text, barrier, inverse, barrier], context)
        return self._folding_pair

    def build_measurement_job(self, basis: Pauli, fold: int, context: ExecutionContext) -> JobText:
        """Return the QCIS that measures `basis` at the odd noise scale factor `fold`.

        With fold = 2k + 1 the preparation U runs as U (U† U)^k, which gives the same state.
        """
        folding_pairs = [self._build_folding_pair(context) for _ in range(fold // 2)]
        qubits = self.get_measured_qubits(basis)
        measurements = _build_job_text([("M", [qubit]) for qubit in qubits])
        parts = [*folding_pairs, *self._append_basis_change(basis, context), measurements]
        return JobText.join_parts(parts, context)


class VerbatimPreparation(StatePreparation):
    """A preparation whose instructions are unchanged: wire k is physical qubit k."""

    def get_measured_qubits(self, basis: Pauli) -> tuple[int, ...]:
        """Return the wires of `basis`."""
        return tuple(get_pauli_wires(basis))

    def _append_basis_change(self, basis: Pauli, context: ExecutionContext) -> list[JobText]:
        rotations = [
            (Z_BASIS_CHANGES[letter][0], [wire]) for wire, letter in basis if letter != "Z"
        ]
        return [self.text, _build_job_text(rotations)]


def _split_trailing_gates(ops: Sequence[Op]) -> tuple[list[Op], list[Op]]:
    """Return `ops` without the single-qubit gates that end each wire, and those gates."""
    body_ops: list[Op] = []
    trailing_ops: list[Op] = []
    blocked_wires: set[int] = set()
    for op in reversed(ops):
        if len(op.wires) > 1 or op.name in (BARRIER, "i"):
            blocked_wires.update(op.wires)
        if blocked_wires.isdisjoint(op.wires):
            trailing_ops.append(op)
        else:
            body_ops.append(op)
    return body_ops[::-1], trailing_ops[::-1]


class CompiledPreparation(StatePreparation):
    """The light cone of `observed_wires`, compiled once for a device.

    Each basis rewrites only the trailing single-qubit gates of the qubits that it measures.
    """

    def __init__(
        self,
        circuit: Circuit,
        device: Device,
        observed_wires: Collection[int],
        context: ExecutionContext,
    ) -> None:
        from ketlab.compiler.pipeline import compile_for_device  # Qiskit loads on first use

        light_cone = circuit.with_ops(extract_light_cone(circuit.ops, observed_wires))
        self.compiled = compile_for_device(
            light_cone, device, context, observed_wires=sorted(observed_wires)
        )
        super().__init__(build_native_job(self.compiled.circuit.ops, context))
        self._device = device
        body_ops, self._trailing_ops = _split_trailing_gates(self.compiled.circuit.ops)
        self._body = build_native_job(body_ops, context)
        if error_costs := self.compiled.error_costs:
            self.success_probability = math.exp(-error_costs["pulses"] - error_costs["cz"])
        self._qubit_by_wire = {
            wire: qubit
            for wire, qubit in enumerate(self.compiled.final_layout)
            if qubit is not None
        }

    def get_measured_qubits(self, basis: Pauli) -> tuple[int, ...]:
        """Return the wires of `basis`, mapped through the final layout."""
        return tuple(self._qubit_by_wire[wire] for wire, _ in basis)

    def _append_basis_change(self, basis: Pauli, context: ExecutionContext) -> list[JobText]:
        from ketlab.compiler.passes.native_gates import minimize_pulses
        from ketlab.interop.cqlib_validation import validate_native_ops

        qubits = self.get_measured_qubits(basis)
        physical_basis = tuple((self._qubit_by_wire[wire], letter) for wire, letter in basis)
        final_ops = [op for op in self._trailing_ops if op.wires[0] in qubits]
        final_ops += build_basis_change(physical_basis)
        native_ops = minimize_pulses(final_ops, context, measured=qubits)
        measure_ops = [Op(MEASURE, (qubit,)) for qubit in qubits]
        validate_native_ops([*native_ops, *measure_ops], self._device, context)
        return [self._body, build_native_job(native_ops, context)]
