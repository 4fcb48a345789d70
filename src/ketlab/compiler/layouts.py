"""Layouts: entry k is the qubit of wire k, or None for an idle wire that has no qubit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Term

Layout: TypeAlias = Sequence[int | None]


def remap_terms(terms: Sequence[Term], layout: Layout) -> list[Term]:
    """Return `terms` with each wire replaced by its qubit in `layout`."""
    qubit_by_wire = {wire: qubit for wire, qubit in enumerate(layout) if qubit is not None}
    return [
        Term(tuple(sorted((qubit_by_wire[wire], letter) for wire, letter in pauli)), coefficient)
        for pauli, coefficient in terms
    ]


def remap_requests(circuit: Circuit, qubit_by_wire: Mapping[int, int]) -> Circuit:
    """Return `circuit` with its observables and measurement requests moved to their qubits."""

    def remap_wires(wires: Sequence[int]) -> tuple[int, ...]:
        return tuple(qubit_by_wire[wire] for wire in wires)

    def remap_metadata(metadata: Mapping[str, Any], wires: Sequence[int]) -> Mapping[str, Any]:
        remapped = dict(metadata)
        for axis in "xyz":
            if isinstance(entries := metadata.get(axis), list):
                remapped[axis] = [
                    qubit_by_wire[entry] if type(entry) is int and entry in wires else entry
                    for entry in entries
                ]
        if isinstance(conditions := metadata.get("postselect"), dict):
            qubit_keys = {str(wire): str(qubit) for wire, qubit in qubit_by_wire.items()}
            remapped["postselect"] = {
                qubit_keys.get(key, key): bit for key, bit in conditions.items()
            }
        return remapped

    observables = tuple(
        observable._replace(wires=remap_wires(observable.wires))
        for observable in circuit.observables
    )
    measurements = tuple(
        request._replace(
            wires=remap_wires(request.wires),
            metadata=remap_metadata(request.metadata, request.wires),
        )
        for request in circuit.measurements
    )
    return replace(circuit, observables=observables, measurements=measurements)
