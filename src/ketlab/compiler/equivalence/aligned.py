"""Check the equivalence of two circuits under the layouts in their provenance."""

import math
from typing import NamedTuple

from ketlab.circuit.model import Circuit
from ketlab.compiler.alignment import (
    PHYSICAL,
    Alignment,
    convert_to_logical,
    find_alignments,
    get_occupied_qubits,
    iterate_free_wires,
)
from ketlab.compiler.equivalence.checker import (
    DIFFERENT,
    EQUIVALENT,
    EquivalenceResult,
    check_equivalence,
)
from ketlab.compiler.layouts import Layout
from ketlab.compiler.passes.measurement_reduction import get_preserved_qubits
from ketlab.compiler.provenance import SourceLayout
from ketlab.formats.export import get_measured_wires, has_measure_ops, with_measurements
from ketlab.runtime.context import ExecutionContext


class AlignedEquivalenceResult(NamedTuple):
    """An equivalence result, and the alignment under which it was obtained."""

    equivalence: EquivalenceResult
    alignment: Alignment
    initial_layout: Layout  # the qubits of the second circuit that are not ancillas


def _copy_measurements(reduced: Circuit, circuit: Circuit, alignment: Alignment) -> Circuit:
    """Add the measurements of `reduced` to `circuit`, if `circuit` has none.

    A reduced circuit preserves only its measurement statistics, so both must measure.
    """
    if get_preserved_qubits(reduced) is None or has_measure_ops(circuit):
        return circuit
    reduced_source, source = alignment
    wires = [qubit for qubit in get_measured_wires(reduced) if qubit is not None]
    if reduced_source:
        wire_by_qubit = {qubit: wire for wire, qubit in reduced_source.qubit_by_wire.items()}
        wires = [wire_by_qubit.get(qubit, -1) for qubit in wires]
    qubits = [source.qubit_by_wire.get(wire, -1) for wire in wires] if source else wires
    is_measurable = qubits and all(0 <= qubit < circuit.n_wires for qubit in qubits)
    if not is_measurable or circuit.first_dynamic_index is not None:
        return circuit
    return with_measurements(circuit, qubits)


def compare_aligned(
    first: Circuit,
    second: Circuit,
    alignment: Alignment,
    context: ExecutionContext,
    budget_seconds: float = math.inf,
) -> AlignedEquivalenceResult:
    """Check equivalence under `alignment`, simulating for at most about `budget_seconds`."""
    first, second = (
        _copy_measurements(second, first, alignment.swap_circuits()),
        _copy_measurements(first, second, alignment),
    )
    data_wire_count = len(alignment.first.final_layout) if alignment.first else first.n_wires
    if alignment.first:
        first = convert_to_logical(first, alignment.first)
    initial_layout: list[int | None] = list(range(data_wire_count))
    final_layout = initial_layout.copy()
    if source := alignment.second:
        initial_layout = list(source.initial_layout[:data_wire_count])
        final_layout = list(source.final_layout[:data_wire_count])
    # An ancilla of `first`, or a wire that `second` lacks, is matched with an idle qubit.
    occupied_qubits = get_occupied_qubits(second, source)
    occupied_qubits |= {qubit for qubit in initial_layout if qubit is not None}
    free_wires = iterate_free_wires(occupied_qubits)
    active_wires = first.active_wires
    for layout in (initial_layout, final_layout):
        layout += [None] * (first.n_wires - len(layout))
    for wire in range(first.n_wires):
        if initial_layout[wire] is None and (wire in active_wires or wire >= data_wire_count):
            initial_layout[wire] = final_layout[wire] = next(free_wires)
    result = check_equivalence(
        first, second, initial_layout, final_layout, context, budget_seconds, data_wire_count
    )
    return AlignedEquivalenceResult(result, alignment, initial_layout)


def _get_layouts(source: SourceLayout) -> tuple[Layout, Layout]:
    return source.initial_layout, source.final_layout


def compare_with_provenance(
    first: Circuit, second: Circuit, context: ExecutionContext
) -> AlignedEquivalenceResult:
    """Try each possible alignment. The verdict is `different` only if it is under all of them."""
    alignments = find_alignments(first, second)
    first_source, second_source = alignments[0]
    # Equal layouts cancel, and dynamic circuits can be compared only as they are written.
    has_equal_layouts = bool(
        first_source and second_source and _get_layouts(first_source) == _get_layouts(second_source)
    )
    is_dynamic = first.first_dynamic_index is not None or second.first_dynamic_index is not None
    if has_equal_layouts and is_dynamic:
        alignments = [PHYSICAL]
    results = []
    for alignment in alignments:
        results.append(compare_aligned(first, second, alignment, context))
        if results[-1].equivalence.verdict == EQUIVALENT:
            return results[-1]
    # Prefer a result whose measurements agree, and then `undecided` to `different`.
    return min(
        results,
        key=lambda result: (
            not result.equivalence.same_measurements,
            result.equivalence.verdict == DIFFERENT,
        ),
    )
