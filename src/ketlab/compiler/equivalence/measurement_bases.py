"""Include the measurement bases of two ir circuits in an equivalence check."""

from dataclasses import replace

from ketlab.circuit.model import Circuit
from ketlab.compiler.layouts import Layout, remap_requests
from ketlab.formats.export import has_measure_ops, with_measurements
from ketlab.formats.measurement_requests import get_rotated_wires, has_postselection, read_bases
from ketlab.runtime.context import ExecutionContext


def _list_readouts(circuit: Circuit) -> list[object]:
    return [
        (request.wires, basis, request.metadata.get("postselect") or None)
        for request, basis in zip(circuit.measurements, read_bases(circuit), strict=True)
    ]


def expand_readouts(
    circuit: Circuit, other: Circuit, final_layout: Layout, context: ExecutionContext
) -> tuple[Circuit, Circuit]:
    """Expand the measurement requests of both circuits into basis rotations and measurements.

    The circuits are returned unchanged if their gates alone determine the verdict. Raises
    UnsupportedError if the requests differ and cannot be expanded.
    """
    circuits = circuit, other
    if not any(get_rotated_wires(operand) or has_postselection(operand) for operand in circuits):
        return circuits
    if not all(operand.measurements or has_measure_ops(operand) for operand in circuits):
        context.add_warning(
            "Only one of the circuits requests measurements, so measurements were not compared."
        )
        return circuits
    qubit_by_wire = {wire: qubit for wire, qubit in enumerate(final_layout) if qubit is not None}
    if all(wire in qubit_by_wire for request in circuit.measurements for wire in request.wires):
        remapped = remap_requests(replace(circuit, observables=()), qubit_by_wire)
        if _list_readouts(remapped) == _list_readouts(other):
            return circuits
    return with_measurements(circuit, None), with_measurements(other, None)
