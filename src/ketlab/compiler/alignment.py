"""Match the wires of two circuits when one or both are compiled or routed.

A compiled circuit has several wire numberings: its own qubits, and the wires of each source. An
alignment picks one numbering for each circuit, so that equal numbers mean the same wire.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from ketlab.circuit.model import BARRIER, Circuit, Op
from ketlab.compiler.layouts import remap_requests
from ketlab.compiler.provenance import (
    SourceLayout,
    compute_circuit_id,
    compute_structure_hash,
    get_sources,
)


class Alignment(NamedTuple):
    """The source whose numbering applies to each circuit; None selects the circuit's own."""

    first: SourceLayout | None
    second: SourceLayout | None

    def swap_circuits(self) -> "Alignment":
        """Return the alignment for the two circuits in the opposite order."""
        return Alignment(self.second, self.first)


PHYSICAL = Alignment(None, None)


def get_occupied_qubits(circuit: Circuit, source: SourceLayout | None) -> set[int]:
    """Return the qubits that an instruction or a wire of `source` uses."""
    layout_qubits = (*source.initial_layout, *source.final_layout) if source else ()
    return circuit.active_wires | {qubit for qubit in layout_qubits if qubit is not None}


def iterate_free_wires(occupied_wires: Collection[int]) -> Iterator[int]:
    """Yield the wire numbers outside `occupied_wires`, in ascending order and without bound."""
    return (wire for wire in count() if wire not in occupied_wires)


def _get_active_source_wires(circuit: Circuit, source: SourceLayout) -> set[int]:
    active_qubits = circuit.active_wires
    return {wire for wire, qubit in source.qubit_by_wire.items() if qubit in active_qubits}


def _align_with_uncompiled(compiled: Circuit, uncompiled: Circuit) -> list[Alignment]:
    """Match `uncompiled` to a source of `compiled` by id, else by structure, else by width."""
    sources = get_sources(compiled)
    circuit_id = compute_circuit_id(uncompiled)
    structure_hash = compute_structure_hash(uncompiled)
    for source in sources:
        if source.circuit_id == circuit_id:
            return [Alignment(source, None)]
    candidates = [
        Alignment(source, None) for source in sources if source.structure_hash == structure_hash
    ]
    if structure_hash == compute_structure_hash(compiled):
        candidates.append(PHYSICAL)
    if candidates:
        return candidates
    active_wires = uncompiled.active_wires
    candidates = [
        Alignment(source, None)
        for source in sources
        if max(active_wires, default=0) < len(source.final_layout)
    ]
    if active_wires <= get_occupied_qubits(compiled, sources[-1]):
        candidates.append(PHYSICAL)
    return candidates or [Alignment(sources[0], None), PHYSICAL]


def _can_be_compiled_from_export(circuit: Circuit, other: Circuit) -> bool:
    """Return True if the source of `circuit` fits the qubits of `other` but not its logical wires.

    That source may be the exported text of `other`, which has no provenance.
    """
    source = get_sources(circuit)[0]
    other_source = get_sources(other)[0]
    active_wires = _get_active_source_wires(circuit, source)
    return max(active_wires, default=0) >= len(other_source.final_layout) and (
        active_wires <= get_occupied_qubits(other, other_source)
    )


def find_alignments(first: Circuit, second: Circuit) -> list[Alignment]:
    """Return the alignments that the two circuits allow. Several indicate an ambiguity."""
    first_sources = get_sources(first)
    second_sources = get_sources(second)
    if not second_sources:
        return _align_with_uncompiled(first, second) if first_sources else [PHYSICAL]
    if not first_sources:
        return [alignment.swap_circuits() for alignment in _align_with_uncompiled(second, first)]
    candidates = [Alignment(first_sources[0], second_sources[0])]
    if _can_be_compiled_from_export(first, second):
        candidates.append(Alignment(first_sources[0], None))
    if _can_be_compiled_from_export(second, first):
        candidates.append(Alignment(None, second_sources[0]))
    return candidates


def relabel_wires(circuit: Circuit, new_by_old: Mapping[int, int]) -> Circuit:
    """Return the instructions on new wires, without barriers, declared outputs or provenance."""
    ops = tuple(
        op._replace(wires=tuple(new_by_old[wire] for wire in op.wires))
        for op in circuit.ops
        if op.name != BARRIER
    )
    wire_count = max(new_by_old.values(), default=0) + 1
    return Circuit(wire_count, ops, circuit.registers, circuit.dtype)


def convert_to_logical(circuit: Circuit, source: SourceLayout) -> Circuit:
    """Return a circuit in which source wire k starts and ends on wire k. Ancillas follow them."""
    wire_count = len(source.final_layout)
    wire_by_qubit = {
        qubit: wire for wire, qubit in enumerate(source.initial_layout) if qubit is not None
    }
    requested_qubits = {qubit for request in circuit.measurements for qubit in request.wires}
    used_qubits = get_occupied_qubits(circuit, source) | requested_qubits
    ancillas = sorted(used_qubits - wire_by_qubit.keys())
    wire_by_qubit |= {qubit: wire_count + index for index, qubit in enumerate(ancillas)}
    relabelled = relabel_wires(circuit, wire_by_qubit)
    body, measure_ops = relabelled.split_final_measurements()
    # Swaps restore the layout. Both maps identify a state by the wire it is on before the swaps.
    location_by_state = {wire: wire for wire in wire_by_qubit.values()}
    state_by_location = dict(location_by_state)
    for wire, qubit in source.qubit_by_wire.items():
        state = wire_by_qubit[qubit]
        displaced_state = state_by_location[wire]
        location = location_by_state[state]
        if location != wire:
            body.append(Op("swap", (wire, location)))
            location_by_state[state] = wire
            location_by_state[displaced_state] = location
            state_by_location[wire] = state
            state_by_location[location] = displaced_state
    body += [op._replace(wires=(location_by_state[op.wires[0]],)) for op in measure_ops]
    final_wires = {qubit: location_by_state[state] for qubit, state in wire_by_qubit.items()}
    logical = replace(relabelled, n_wires=wire_count + len(ancillas), ops=tuple(body))
    return remap_requests(replace(logical, measurements=circuit.measurements), final_wires)


class AlignedState(NamedTuple):
    """A reference circuit on the qubits of a simulated one, and the qubits to compare."""

    reference: Circuit
    qubits: tuple[int, ...]


def align_reference(simulated: Circuit, reference: Circuit, alignment: Alignment) -> AlignedState:
    """Relabel `reference` so that each wire ends where the same wire of `simulated` does.

    Both start in |0⟩, so only final layouts matter. Ancillas are left out of `qubits`: noise on one
    does not lower the fidelity of the source's wires.
    """
    if alignment == PHYSICAL:
        return AlignedState(reference, tuple(range(max(simulated.n_wires, reference.n_wires))))
    simulated_source, reference_source = alignment
    if simulated_source:
        simulated_qubits = simulated_source.qubit_by_wire
    else:
        simulated_qubits = {wire: wire for wire in range(simulated.n_wires)}
    if reference_source:
        reference_qubits = reference_source.qubit_by_wire
    else:
        reference_qubits = {wire: wire for wire in sorted(reference.active_wires)}
    free_wires = iterate_free_wires({*simulated.active_wires, *simulated_qubits.values()})
    for wire in reference_qubits:
        if wire not in simulated_qubits:
            simulated_qubits[wire] = next(free_wires)
    new_by_old = {qubit: simulated_qubits[wire] for wire, qubit in reference_qubits.items()}
    for ancilla in sorted(reference.active_wires - new_by_old.keys()):
        new_by_old[ancilla] = next(free_wires)
    qubits = tuple(simulated_qubits[wire] for wire in sorted(simulated_qubits))
    return AlignedState(relabel_wires(reference, new_by_old), qubits)
