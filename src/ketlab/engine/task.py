"""Convert a circuit and its outputs into simulation tasks, with noise attached.

An output refers to classical bit b of a mid-circuit measurement as wire ~b. The `params` of such a
measurement are its readout error.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ketlab.circuit.conditions import ALWAYS, Condition
from ketlab.circuit.gates import create_op
from ketlab.circuit.light_cone import extract_light_cone
from ketlab.circuit.model import MEASURE, RESET, Circuit, Op
from ketlab.circuit.pauli import Pauli, build_basis_change
from ketlab.circuit.rewrite import invert_ops
from ketlab.circuit.static import get_runnable_ops, get_static_ops, reject_noise_channels
from ketlab.engine.noise.channels import convert_to_standard_ops
from ketlab.engine.noise.models import NO_READOUT_ERROR, NoiseModel
from ketlab.engine.options import DEFAULT_SHOTS, SimulationOptions
from ketlab.engine.output_kinds import OutputRequest
from ketlab.errors import InvalidInputError, error_context
from ketlab.runtime.context import ExecutionContext


class SimulationTask(NamedTuple):
    """One state to prepare, and the outputs to compute from it."""

    ops: Sequence[Op]
    n_wires: int
    outputs: Sequence[OutputRequest]
    shots: int  # for a sampled output, and for any output that must be estimated
    is_noisy: bool = False
    is_dynamic: bool = False

    @property
    def is_mixed(self) -> bool:
        """True if the final state may be mixed."""
        return self.is_noisy or self.is_dynamic


class TaskAssignment(NamedTuple):
    """A task, and the indices of its outputs in the call's list of outputs."""

    task: SimulationTask
    output_indices: list[int]


def _substitute_unwritten_bits(condition: Condition, written_bits: set[int]) -> Condition:
    """Simplify `condition`, given that every bit outside `written_bits` is 0."""
    return tuple(
        tuple((bit, value) for bit, value in clause if bit in written_bits)
        for clause in condition
        if all(bit in written_bits or not value for bit, value in clause)
    )


def _prepare_dynamic_ops(
    ops: Sequence[Op], noise: NoiseModel | None, context: ExecutionContext
) -> Iterator[Op]:
    """Simplify the conditions, drop ops that never run, and attach the readout errors."""
    written_bits: set[int] = set()
    for op in context.iterate_with_checks(ops):
        if op.condition != ALWAYS:
            op = op._replace(condition=_substitute_unwritten_bits(op.condition, written_bits))
            if not op.condition:
                continue
        if op.bit is not None:
            written_bits.add(op.bit)
            readout_error = noise.get_readout_error(op.wires[0]) if noise else NO_READOUT_ERROR
            op = op._replace(params=readout_error)
        yield op


def _has_readout_error(op: Op) -> bool:
    return op.name == MEASURE and any(op.params)


def _build_base_task(
    circuit: Circuit,
    noise: NoiseModel | None,
    n_wires: int,
    shot_count: int,
    context: ExecutionContext,
) -> SimulationTask:
    """Return the whole circuit as a task with no outputs. Wires from `n_wires` up are ancillas."""
    ops = get_runnable_ops(circuit)
    is_dynamic = circuit.first_dynamic_index is not None
    has_channels = any(op.kraus for op in ops)
    is_noisy = has_channels
    if is_dynamic:
        ops = list(_prepare_dynamic_ops(ops, noise, context))
    if noise:
        measurement_indices = sorted(circuit.final_measurement_indices)
        noise.check_wires([circuit.ops[index].wires[0] for index in measurement_indices])
        ops = list(noise.attach_channels(ops, context))
        is_noisy = is_noisy or any(op.kraus is not None or _has_readout_error(op) for op in ops)
    if has_channels:
        ops = [
            standard_op
            for op in context.iterate_with_checks(ops)
            for standard_op in (convert_to_standard_ops(op, n_wires) if op.kraus else [op])
        ]
        n_wires = max(n_wires, 1 + max((max(op.wires) for op in ops), default=0))
        is_dynamic = is_dynamic or any(op.name == RESET for op in ops)
    return SimulationTask(ops, n_wires, (), shot_count, is_noisy, is_dynamic)


def _resolve_classical_bits(output: OutputRequest, circuit: Circuit) -> OutputRequest:
    """Map each classical bit to its wire if its last measurement is final, or else to ~bit."""
    wire_by_bit = {}
    for index, op in enumerate(circuit.ops):
        if op.bit is not None:
            is_final = index in circuit.final_measurement_indices
            wire_by_bit[op.bit] = op.wires[0] if is_final else ~op.bit
    return replace(output, wires=tuple(wire_by_bit[bit] for bit in sorted(wire_by_bit)))


def _build_choi_task(base_task: SimulationTask, n_wires: int) -> SimulationTask:
    """Apply the circuit to half of each Bell pair; the other halves index the matrix columns."""
    ops = []
    for wire in range(n_wires):
        ops += [create_op("h", wire), create_op("cx", wire, n_wires + wire)]
    ops += base_task.ops
    output = OutputRequest("amplitudes", tuple(range(2 * n_wires)))
    return base_task._replace(ops=ops, n_wires=2 * n_wires, outputs=[output])


def _build_fidelity_task(
    base_task: SimulationTask, output: OutputRequest, reference_circuit: Circuit
) -> SimulationTask:
    with error_context("The circuit of the fidelity output"):
        reference_ops = get_static_ops(reference_circuit)
        reject_noise_channels(
            reference_ops, "A reference circuit", "Swap the two circuits, or remove the channel."
        )
    if not base_task.is_mixed:  # a pure state uses the all-zero amplitude, which reads every wire
        output = replace(output, wires=tuple(range(base_task.n_wires)))
    return base_task._replace(ops=[*base_task.ops, *invert_ops(reference_ops)], outputs=[output])


def _prune_to_outputs(task: SimulationTask, outputs: Sequence[OutputRequest]) -> SimulationTask:
    """Return `task` with `outputs`, and with only the ops in their light cone."""
    wires = {wire for output in outputs for wire in output.wires}
    if len(wires) == task.n_wires and not task.is_dynamic:
        return task._replace(outputs=outputs)
    return task._replace(ops=extract_light_cone(task.ops, wires), outputs=outputs)


def split_into_tasks(
    circuit: Circuit,
    options: SimulationOptions,
    outputs: Sequence[OutputRequest],
    context: ExecutionContext,
) -> list[TaskAssignment]:
    """Group `outputs` by the state that they require.

    Most outputs share the circuit's final state. Each unitary, fidelity and measurement basis
    requires a separate one.
    """
    reference_wire_counts = (
        max(output.reference_circuit.n_wires, max(output.wires) + 1)
        for output in outputs
        if output.reference_circuit is not None
    )
    n_wires = max([circuit.n_wires, *reference_wire_counts])
    shot_counts = [output.shots or 0 for output in outputs if output.is_sampled]
    shot_count = max(shot_counts, default=options.shots or DEFAULT_SHOTS)
    base_task = _build_base_task(circuit, options.noise, n_wires, shot_count, context)

    assignments = []
    outputs_by_basis: dict[Pauli, dict[int, OutputRequest]] = defaultdict(dict)
    for index, output in enumerate(outputs):
        if base_task.is_mixed and output.definition.needs_pure_state:
            cause = "noise" if base_task.is_noisy else "mid-circuit measurement"
            raise InvalidInputError(
                f"A circuit with {cause} produces a mixed state, which has no {output.kind}. "
                "Request probabilities, counts, an expectation or a fidelity."
            )
        if output.definition.reads_choi_state:
            task = _build_choi_task(base_task, circuit.n_wires)
            assignments.append(TaskAssignment(task, [index]))
        elif output.reference_circuit is not None:
            task = _build_fidelity_task(base_task, output, output.reference_circuit)
            assignments.append(TaskAssignment(task, [index]))
        elif output.bits is not None and base_task.is_dynamic:
            outputs_by_basis[()][index] = _resolve_classical_bits(output, circuit)
        else:
            basis = tuple((wire, letter) for wire, letter in output.basis if letter != "Z")
            outputs_by_basis[basis][index] = output
    for basis, output_by_index in outputs_by_basis.items():
        # The basis change is part of the readout, so gate noise is not attached to it.
        task = (
            base_task._replace(ops=[*base_task.ops, *build_basis_change(basis)])
            if basis
            else base_task
        )
        task = _prune_to_outputs(task, list(output_by_index.values()))
        assignments.append(TaskAssignment(task, list(output_by_index)))
    return assignments
