"""Recognize Clifford circuits, and translate them to stim instructions."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from ketlab.circuit.conditions import ALWAYS
from ketlab.circuit.gates import PI, Matrix2x2, compute_euler_angles, get_gate_matrix, multiply_2x2
from ketlab.circuit.model import BARRIER, MEASURE, RESET, Op
from ketlab.circuit.rewrite import decompose_once
from ketlab.runtime.context import ExecutionContext

if TYPE_CHECKING:
    import stim

_TOLERANCE_RADIANS = 1e-9  # programs write π/2 with ten decimals or more
# Indexed by the rotation angle in multiples of π/2.
_Z_ROTATION_NAMES = ("", "S", "Z", "S_DAG")
_Y_ROTATION_NAMES = ("", "SQRT_Y", "Y")
# By (op name, wire count): the stim name, and whether a Z rotation commutes with it on each wire.
_STIM_INSTRUCTIONS = {
    ("cx", 2): ("CX", (True, False)),
    ("cz", 2): ("CZ", (True, True)),
    ("swap", 2): ("SWAP", (False, False)),
    ("bit_flip", 1): ("X_ERROR", (False,)),
    ("phase_flip", 1): ("Z_ERROR", (True,)),
    (MEASURE, 1): ("M", (True,)),
    (RESET, 1): ("R", (True,)),
}
_INSTRUCTIONS_PER_CHUNK = 4096


class NotCliffordError(Exception):
    """The ops on `wires` have no equivalent among stim's gates and Pauli channels."""

    def __init__(self, *wires: int) -> None:
        super().__init__(*wires)
        self.wires = wires


def count_quarter_turns(angle: float, tolerance: float = _TOLERANCE_RADIANS) -> int | None:
    """Return `angle` in multiples of π/2, modulo 4, or None if it is not such a multiple."""
    multiple = round(angle / (PI / 2))
    return multiple % 4 if abs(angle - multiple * PI / 2) < tolerance else None


@lru_cache(1024)
def _split_clifford_prefix(matrix: Matrix2x2) -> tuple[list[str], Matrix2x2 | None] | None:
    """Return a one-wire gate as Clifford gate names and a final non-Clifford Z rotation, if any.

    Return None if the gate has no such form.
    """
    _, phi, theta, lam = compute_euler_angles(matrix)
    theta_turns = count_quarter_turns(theta)
    if theta_turns in (0, 2):  # the two Z rotations then merge
        phi = phi - lam if theta_turns else phi + lam
        lam = 0.0
    lam_turns = count_quarter_turns(lam)
    phi_turns = count_quarter_turns(phi)
    if theta_turns is None or lam_turns is None:
        return None
    names = [
        _Z_ROTATION_NAMES[lam_turns],
        _Y_ROTATION_NAMES[theta_turns],
        _Z_ROTATION_NAMES[phi_turns or 0],
    ]
    residual = get_gate_matrix("rz", phi) if phi_turns is None else None
    return [name for name in names if name], residual


class StimTranslator:
    """Collects `instructions`: ops with stim's names.

    Consecutive one-wire gates are multiplied into a pending gate, and only that must be Clifford.
    """

    def __init__(self) -> None:
        self.instructions: list[Op] = []
        self._pending_gates: dict[int, Matrix2x2] = {}

    def append_op(self, op: Op) -> None:
        """Translate `op`, or raise NotCliffordError."""
        if op.kraus is None and op.condition != ALWAYS and op.name not in (MEASURE, RESET):
            self._append_conditional_gate(op)
        elif op.name == "depolarizing" and len(op.wires) < 3:  # it commutes with pending gates
            self.instructions.append(op._replace(name=f"DEPOLARIZE{len(op.wires)}"))
        elif entry := _STIM_INSTRUCTIONS.get((op.name, len(op.wires))):
            stim_name, z_commutation = entry
            for wire, commutes_with_z in zip(op.wires, z_commutation, strict=True):
                self.flush_pending_gate(wire, keep_phase=commutes_with_z)
            self.instructions.append(op._replace(name=stim_name))
        elif op.kraus is not None or op.is_symbolic or len(op.wires) > 2:
            raise NotCliffordError(*op.wires)
        elif len(op.wires) == 1 and op.matrix is None:
            matrix = get_gate_matrix(op.name, *op.params)  # type: ignore[arg-type]
            pending_gate = self._pending_gates.get(op.wires[0])
            if pending_gate is not None:
                matrix = multiply_2x2(matrix, pending_gate)
            self._pending_gates[op.wires[0]] = matrix
        elif (decomposition := decompose_once(op)) is None:
            raise NotCliffordError(*op.wires)
        else:
            for gate in decomposition:
                self.append_op(gate)

    def flush_pending_gate(self, wire: int, *, keep_phase: bool = False) -> None:
        """Emit the wire's pending gate. `keep_phase` leaves a non-Clifford Z rotation pending."""
        matrix = self._pending_gates.pop(wire, None)
        if matrix is None:
            return
        factorization = _split_clifford_prefix(matrix)
        if factorization is None:
            raise NotCliffordError(wire)
        names, residual = factorization
        self.instructions += (Op(name, (wire,)) for name in names)
        if residual is not None:
            if not keep_phase:
                raise NotCliffordError(wire)
            self._pending_gates[wire] = residual

    def _append_conditional_gate(self, op: Op) -> None:
        for wire in op.wires:
            self.flush_pending_gate(wire)
        start = len(self.instructions)
        self.append_op(op._replace(condition=ALWAYS))
        for wire in op.wires:
            self.flush_pending_gate(wire)
        self.instructions[start:] = [
            instruction._replace(condition=op.condition)
            for instruction in self.instructions[start:]
        ]


def format_instruction(instruction: Op) -> str:
    """Return `instruction` as a line of stim text, with only its first parameter."""
    argument = f"({instruction.params[0]!r})" if instruction.params else ""
    return f"{instruction.name}{argument} {' '.join(map(str, instruction.wires))}"


def build_stim_circuit(lines: Iterable[str]) -> "stim.Circuit":
    """Parse `lines` of stim text."""
    import stim

    return stim.Circuit("\n".join(lines))


def _split_into_circuits(instructions: Sequence[Op]) -> Iterator["stim.Circuit"]:
    for start in range(0, len(instructions), _INSTRUCTIONS_PER_CHUNK):
        chunk = instructions[start : start + _INSTRUCTIONS_PER_CHUNK]
        yield build_stim_circuit(map(format_instruction, chunk))


def build_tableau(
    ops: Sequence[Op], n_wires: int, context: ExecutionContext
) -> "stim.Tableau | None":
    """Return the tableau of `ops`, with wire k as qubit k, or None unless they are Clifford."""
    import stim

    translator = StimTranslator()
    try:
        for op in context.iterate_with_checks(ops):
            if op.kraus is not None or op.condition != ALWAYS or op.name in (MEASURE, RESET):
                return None
            if op.name != BARRIER:
                translator.append_op(op)
        for wire in range(n_wires):
            translator.flush_pending_gate(wire)
    except NotCliffordError:
        return None
    # The simulator stores the inverse tableau, and inverting it is cubic, so run the inverse.
    simulator = stim.TableauSimulator()
    simulator.set_num_qubits(n_wires)
    for circuit in reversed(list(_split_into_circuits(translator.instructions))):
        context.throttle_and_check()
        simulator.do_circuit(circuit.inverse())
    return simulator.current_inverse_tableau()
