"""Reduce a circuit's cost, preserving its unitary or only its measurement statistics.

Either is preserved for every input state.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ketlab.circuit.angles import require_numeric
from ketlab.circuit.gates import GATES, PI, create_op, get_gate_matrix
from ketlab.circuit.model import BARRIER, MEASURE, Circuit, Op
from ketlab.circuit.rewrite import decompose_once
from ketlab.formats.ir.writer import build_ir_metadata

_PERMUTATION_GATES = ("cx", "cy", "swap", "ccx", "cswap")  # permutations up to phases
_AMPLITUDE_TOLERANCE = 1e-12
_REDUCED_METADATA_KEY = "keeps_only_measured_results"


def _classify_op(op: Op) -> tuple[str, bool]:
    """Return an axis letter for each wire, and whether `op` permutes the basis states.

    The letter is "z" where `op` preserves the wire's value in the computational basis.
    """
    gate = GATES.get(op.name)
    if gate is None or (op.name == "i" and op.extras):  # a barrier, matrix gate or delay
        return "." * len(op.wires), False
    if gate.build_matrix and not op.is_symbolic:
        diagonal, off_diagonal, _, _ = get_gate_matrix(op.name, *map(require_numeric, op.params))
        axis = "z" if abs(off_diagonal) < _AMPLITUDE_TOLERANCE else "."
        return axis, min(abs(diagonal), abs(off_diagonal)) < _AMPLITUDE_TOLERANCE
    return gate.axes[: gate.arity], op.name in _PERMUTATION_GATES


def _remove_unobservable_ops(
    ops: Sequence[Op], measured_wires: Collection[int]
) -> tuple[list[Op], set[int]]:
    """Return the ops that can affect a measurement, and the indices of those whose phases cannot.

    In a backward scan, a wire is live once its value can affect a measurement, and coherent once
    its phase can. Barriers after the last gate impose no constraint.
    """
    live_wires = set(measured_wires)
    coherent_wires: set[int] = set()
    wires_with_later_gates: set[int] = set()
    retained: list[tuple[Op, bool]] = []
    for op in reversed(ops):
        if op.name == BARRIER:
            if not wires_with_later_gates.isdisjoint(op.wires):
                coherent_wires.update(live_wires.intersection(op.wires))
            retained.append((op, False))
            continue
        axes, is_permutation = _classify_op(op)
        modified_wires = {wire for wire, axis in zip(op.wires, axes, strict=True) if axis != "z"}
        is_phase_insensitive = coherent_wires.isdisjoint(op.wires)
        if is_phase_insensitive and live_wires.isdisjoint(modified_wires):
            continue
        live_wires.update(op.wires)
        wires_with_later_gates.update(op.wires)
        if not (is_phase_insensitive and is_permutation):
            coherent_wires |= modified_wires
        retained.append((op, is_phase_insensitive))
    retained.reverse()
    phase_insensitive_indices = {
        index for index, (_, is_phase_insensitive) in enumerate(retained) if is_phase_insensitive
    }
    return [op for op, _ in retained], phase_insensitive_indices


def _find_toffoli_pairs(ops: Sequence[Op]) -> set[int]:
    """Return the indices of Toffoli pairs between which none of their wires changes its value."""
    paired_indices: set[int] = set()
    last_write_by_wire: dict[int, int] = {}
    for index, op in enumerate(ops):
        if op.name == "ccx" and op.wires[2] in last_write_by_wire:
            previous_index = last_write_by_wire[op.wires[2]]
            previous_op = ops[previous_index]
            if (
                previous_op.name == "ccx"
                and set(previous_op.wires) == set(op.wires)
                and previous_index not in paired_indices
                and all(last_write_by_wire.get(wire, -1) <= previous_index for wire in op.wires)
            ):
                paired_indices |= {previous_index, index}
        axes, _ = _classify_op(op)
        for wire, axis in zip(op.wires, axes, strict=True):
            if axis != "z":
                last_write_by_wire[wire] = index
    return paired_indices


def _build_margolus_gate(first_control: int, second_control: int, target: int) -> list[Op]:
    """Return a Toffoli up to the sign of one basis state, in half the CZ gates."""
    ry = create_op("ry", target, angle=PI / 4)
    inverse_ry = create_op("ry", target, angle=-PI / 4)
    outer_cx = create_op("cx", second_control, target)
    inner_cx = create_op("cx", first_control, target)
    return [ry, outer_cx, ry, inner_cx, inverse_ry, outer_cx, inverse_ry]


def _decompose_cswaps(ops: Sequence[Op]) -> list[Op]:
    decomposed_ops = []
    for op in ops:
        decomposition = decompose_once(op) if op.name == "cswap" else None
        decomposed_ops += decomposition or [op]
    return decomposed_ops


def reduce_ops(
    ops: Sequence[Op], measured_wires: Collection[int] | None, *, reverse_controls: bool
) -> list[Op]:
    """Decompose Toffolis at minimum cost, and remove the gates that cannot affect a measurement.

    If `measured_wires` is None, the unitary is preserved. `reverse_controls` puts the controls of
    each Toffoli in descending order.
    """
    ops = _decompose_cswaps(ops)
    margolus_indices: set[int] = set()
    if measured_wires is not None:
        ops, margolus_indices = _remove_unobservable_ops(ops, measured_wires)
    margolus_indices |= _find_toffoli_pairs(ops)
    reduced_ops = []
    for index, op in enumerate(ops):
        if op.name != "ccx":
            reduced_ops.append(op)
            continue
        wires = (*sorted(op.wires[:2], reverse=reverse_controls), op.wires[2])
        if index in margolus_indices:
            reduced_ops += _build_margolus_gate(*wires)
        else:
            reduced_ops += decompose_once(create_op("ccx", *wires)) or []
    if measured_wires is not None:
        reduced_ops, _ = _remove_unobservable_ops(reduced_ops, measured_wires)
    return reduced_ops


def mark_as_reduced(circuit: Circuit) -> Circuit:
    """Record in the metadata that `circuit` preserves only its source's measurement statistics."""
    return replace(circuit, metadata={**build_ir_metadata(circuit), _REDUCED_METADATA_KEY: True})


def get_preserved_qubits(circuit: Circuit) -> set[int] | None:
    """Return the measured qubits of a reduced circuit, or None if it preserves the full state."""
    if not (circuit.metadata and circuit.metadata.get(_REDUCED_METADATA_KEY)):
        return None
    return {op.wires[0] for op in circuit.ops if op.name == MEASURE}
