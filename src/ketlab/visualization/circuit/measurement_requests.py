"""Show the bases of an ir circuit's measurement requests in its diagram."""

from collections import defaultdict

from ketlab.circuit.model import Circuit, Op
from ketlab.formats.measurement_requests import get_rotated_wires, has_postselection, read_bases
from ketlab.runtime.context import ExecutionContext


def append_request_labels(circuit: Circuit, context: ExecutionContext) -> Circuit:
    """Append a display-only op to each measured wire: M[X], or M[X|Z] for several bases."""
    if has_postselection(circuit):
        context.add_warning("The diagram does not show the `postselect` of the ir's measurements.")
    if not get_rotated_wires(circuit):
        return circuit
    letters_by_wire = defaultdict[int, set[str]](set)
    for basis in context.iterate_with_checks(read_bases(circuit)):
        for wire, letter in basis:
            letters_by_wire[wire].add(letter)
    labels = (
        Op(f"M[{'|'.join(sorted(letters))}]", (wire,)) for wire, letters in letters_by_wire.items()
    )
    return circuit.with_ops((*circuit.ops, *labels))
