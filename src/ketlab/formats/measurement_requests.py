"""Interpret the measurement requests of an ir circuit as FlagQuantum defines them.

A Pauli kind lists its wires under the metadata keys x, y and z, and is in the Z basis with none.
Bit 0 is the eigenvalue +1. `postselect` maps wires to the bits that a shot must have to be kept.
"""

from collections.abc import Collection, Iterator, Mapping

from ketlab import validation
from ketlab.circuit.model import Circuit, MeasurementRequest
from ketlab.circuit.pauli import Pauli, format_pauli
from ketlab.errors import InvalidInputError, UnsupportedError, error_context, format_value
from ketlab.runtime.context import ExecutionContext

PAULI_KINDS = ("counts_ps", "sample_ps", "expectation_ps")
_Z_BASIS_KINDS = ("counts", "sample", "probabilities", "expectation_z")
_IDENTITY_KIND = "expectation_identity"  # its one wire is a placeholder


def read_basis(request: MeasurementRequest) -> Pauli:
    """Return the Pauli basis in which `request` measures each of its wires."""
    if request.kind not in (*PAULI_KINDS, *_Z_BASIS_KINDS):
        return ()
    factors = [
        (wire, axis.upper())
        for axis in "xyz"
        for wire in validation.require_list(request.metadata.get(axis, []), f"metadata.{axis}")
    ]
    if request.kind in _Z_BASIS_KINDS and any(letter != "Z" for _, letter in factors):
        raise UnsupportedError(
            f"The kind {format_value(request.kind)} is in the Z basis, so metadata.x and "
            f"metadata.y would be ignored. Use one of the kinds {', '.join(PAULI_KINDS)}."
        )
    if request.kind in _Z_BASIS_KINDS or not factors:
        return tuple((wire, "Z") for wire in sorted(request.wires))
    listed_wires = validation.require_wire_list(
        [wire for wire, _ in factors], "metadata.x, y and z"
    )
    if set(listed_wires) != set(request.wires):
        raise InvalidInputError(
            f"metadata.x, y and z must name exactly the wires {format_value(list(request.wires))}, "
            f"got {format_value(sorted(listed_wires))}."
        )
    return tuple(sorted(factors))


def read_bases(circuit: Circuit) -> Iterator[Pauli]:
    """Yield the basis of each measurement request of `circuit`."""
    for index, request in enumerate(circuit.measurements):
        with error_context(f"measurements[{index}]"):
            basis = read_basis(request)
        yield basis


def get_rotated_wires(circuit: Circuit) -> set[int]:
    """Return the wires that any request measures in X or Y."""
    return {wire for basis in read_bases(circuit) for wire, letter in basis if letter != "Z"}


def has_postselection(circuit: Circuit) -> bool:
    """Return True if any request sets metadata.postselect."""
    return any(request.metadata.get("postselect") for request in circuit.measurements)


def reject_postselection(circuit: Circuit) -> None:
    """Raise UnsupportedError if any request sets metadata.postselect."""
    for index, request in enumerate(circuit.measurements):
        if conditions := request.metadata.get("postselect"):
            raise UnsupportedError(
                f"measurements[{index}]: metadata.postselect={format_value(conditions)} is not "
                "supported. Remove it, add those wires to the measurement, and filter the results "
                "by them."
            )


def reject_state_requests(circuit: Circuit) -> None:
    """Reject kinds such as density_matrix, which shots in one basis do not determine."""
    measurable_kinds = (*_Z_BASIS_KINDS, *PAULI_KINDS, _IDENTITY_KIND)
    for index, request in enumerate(circuit.measurements):
        if request.kind not in measurable_kinds:
            raise UnsupportedError(
                f"measurements[{index}]: the kind {format_value(request.kind)} cannot be written "
                f"as measure instructions. Remove it, or use one of {', '.join(measurable_kinds)}."
            )


def merge_bases(circuit: Circuit, wires: Collection[int]) -> Pauli:
    """Return the common basis of the requests on `wires`, and raise if two requests conflict."""
    first_use_by_wire: dict[int, tuple[str, int]] = {}
    for index, basis in enumerate(read_bases(circuit)):
        for wire, letter in basis:
            first_letter, first_index = first_use_by_wire.setdefault(wire, (letter, index))
            if first_letter != letter and wire in wires:
                raise UnsupportedError(
                    f"measurements[{first_index}] reads wire {wire} in the {first_letter} basis "
                    f"and measurements[{index}] in the {letter} basis, but one circuit measures "
                    "in only one. Create a circuit for each basis."
                )
    factors = [(wire, letter) for wire, (letter, _) in first_use_by_wire.items() if wire in wires]
    return tuple(sorted(factors))


def rebase_request(
    request: MeasurementRequest, rotated_wires: Collection[int]
) -> MeasurementRequest:
    """Return the request that gives the same result after `rotated_wires` are rotated to Z."""
    letter_by_wire = {
        wire: "Z" if wire in rotated_wires else letter for wire, letter in read_basis(request)
    }
    if request.kind not in PAULI_KINDS:
        return request
    wires_by_axis: Mapping[str, list[int]] = {
        axis: [wire for wire, letter in letter_by_wire.items() if letter == axis.upper()]
        for axis in "xyz"
    }
    return request._replace(metadata={**request.metadata, **wires_by_axis})


def warn_basis_change(source: Circuit, measured: Circuit, context: ExecutionContext) -> None:
    """Warn of the rotations that `with_measurements` appended to `source` to produce `measured`."""
    if rotated_wires := get_rotated_wires(source) - get_rotated_wires(measured):
        basis = format_pauli(merge_bases(source, rotated_wires))
        context.add_warning(
            f"The ir's measurements request {format_value(basis)}, so those wires are rotated to Z "
            "before they are measured. Bit 0 is the eigenvalue +1."
        )
