"""Validate the qubits that an observable or an output reads on a compiled or routed circuit.

Wire numbers in a request are physical. A qubit outside the final layout holds no source
wire, and a circuit reduced to its measurements holds only their Z-basis statistics.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Term, format_pauli, format_pauli_sum
from ketlab.compiler.layouts import remap_terms
from ketlab.compiler.passes.measurement_reduction import get_preserved_qubits
from ketlab.compiler.provenance import SourceLayout, get_original_source
from ketlab.errors import InvalidInputError, format_value
from ketlab.runtime.context import ExecutionContext

_MAX_OBSERVABLE_LENGTH = 720  # characters, so that the message limit never truncates it
_REDUCED_MESSAGE_PREFIX = "The circuit was compiled to keep only the results of its measurements"


def _describe_source(circuit: Circuit) -> str:
    source = get_original_source(circuit)
    return f"the source {format_value(source.circuit_id)}" if source else "the source"


def _get_term_wires(terms: Sequence[Term]) -> set[int]:
    return {wire for term in terms for wire, _ in term.pauli}


def require_full_state(circuit: Circuit, label: str) -> None:
    """Raise InvalidInputError if the compiler discarded phases, which `label` depends on."""
    if get_preserved_qubits(circuit) is not None:
        raise InvalidInputError(
            f"{_REDUCED_MESSAGE_PREFIX}, but {label} requires the full state. Use "
            f"{_describe_source(circuit)}, or compile it with an `observable`, which preserves the "
            "full state."
        )


def _require_preserved_terms(
    circuit: Circuit, terms: Sequence[Term], requested_terms: Sequence[Term]
) -> None:
    """Reject any of the physical `terms` whose expectation value the compiler discarded.

    The message quotes the corresponding entry of `requested_terms`.
    """
    if (qubits := get_preserved_qubits(circuit)) is None:
        return
    preserved_factors = {(qubit, "Z") for qubit in qubits}
    for term, requested_term in zip(terms, requested_terms, strict=True):
        if not preserved_factors.issuperset(term.pauli):
            raise InvalidInputError(
                f"{_REDUCED_MESSAGE_PREFIX}, so it does not preserve the expectation value of "
                f"{format_value(format_pauli(requested_term.pauli))}. Use "
                f"{_describe_source(circuit)}, and pass `observable` in the same call as `device`."
            )


def _reject_logical_terms(
    circuit: Circuit, source: SourceLayout, terms: Sequence[Term], cause: str
) -> NoReturn:
    remedy = (
        f"To use the source's wire numbers, pass {_describe_source(circuit)} as the circuit; an "
        "estimate compiles it if given the `device`."
    )
    if _get_term_wires(terms) <= source.qubit_by_wire.keys():
        remapped = remap_terms(terms, source.final_layout)
        _require_preserved_terms(circuit, remapped, terms)
        if len(text := format_pauli_sum(remapped)) <= _MAX_OBSERVABLE_LENGTH:
            remedy = f'If it is on the source\'s wires, the remapped observable is "{text}".'
    raise InvalidInputError(
        f"{cause} An observable on a compiled or routed circuit names physical qubits, and "
        f"final_layout={format_value(list(source.final_layout))}. {remedy}"
    )


def validate_observable(
    circuit: Circuit, terms: Sequence[Term], label: str, context: ExecutionContext
) -> None:
    """Reject terms outside the final layout, and terms whose value the compiler discarded."""
    source = get_original_source(circuit)
    qubits = _get_term_wires(terms) if source else set()
    if source and (unmapped_qubits := qubits.difference(source.final_layout)):
        cause = f"{label} names qubit {min(unmapped_qubits)}, which is outside final_layout."
        _reject_logical_terms(circuit, source, terms, cause)
    _require_preserved_terms(circuit, terms, terms)
    if source and _is_numbering_ambiguous(source, sorted(qubits)):
        _warn_physical_numbering(source, label, context)


@contextmanager
def explain_logical_observable(
    circuit: Circuit | None, read_terms: Callable[[int], Sequence[Term]], label: str
) -> Iterator[None]:
    """Wrap the parsing of an observable, to explain a failure caused by logical wire numbers.

    If parsing fails but `read_terms` succeeds at the source's wire count, as with a dense Pauli
    label, the error gives the remapped observable.
    """
    try:
        yield
    except InvalidInputError as error:
        if circuit is None or (source := get_original_source(circuit)) is None:
            raise
        wire_count = len(source.final_layout)
        try:
            terms = read_terms(wire_count)
        except InvalidInputError:
            raise error from None
        cause = f"{label} is written for {wire_count} wires, but the circuit has {circuit.n_wires}."
        _reject_logical_terms(circuit, source, terms, cause)


def _is_numbering_ambiguous(source: SourceLayout, wires: Sequence[int]) -> bool:
    """Return True if `wires` are also source wires, and would then mean other qubits."""
    qubit_by_wire = source.qubit_by_wire
    return all(wire in qubit_by_wire for wire in wires) and any(
        qubit_by_wire[wire] != wire for wire in wires
    )


def _warn_physical_numbering(source: SourceLayout, label: str, context: ExecutionContext) -> None:
    context.add_warning(
        f"{label} is on physical qubits. The source's wire k is on qubit final_layout[k], where "
        f"final_layout={format_value(list(source.final_layout))}."
    )


def warn_default_wire_order(circuit: Circuit, context: ExecutionContext) -> None:
    """Warn that a default output lists qubits in ascending order, if the layout moves a wire."""
    source = get_original_source(circuit)
    if source and _is_numbering_ambiguous(source, list(source.qubit_by_wire)):
        _warn_physical_numbering(source, "The output", context)


def validate_wires(
    circuit: Circuit, wires: Sequence[int], label: str, context: ExecutionContext
) -> None:
    """Reject Z-basis reads of qubits outside the final layout, or that the compiler discarded.

    A list that covers the whole layout may add spare qubits: it cannot be the source's numbering.
    """
    source = get_original_source(circuit)
    preserved_qubits = get_preserved_qubits(circuit)
    qubit_by_wire = source.qubit_by_wire if source else {}
    layout_qubits = set(qubit_by_wire.values())
    unmapped_qubits = set(wires) - layout_qubits if source else set()
    is_logical = bool(unmapped_qubits) and set(wires) <= qubit_by_wire.keys()
    qubits = [qubit_by_wire[wire] for wire in wires] if is_logical else list(wires)
    data_qubits = layout_qubits.intersection(qubits) if source else set(qubits)
    if preserved_qubits is not None and (discarded_qubits := data_qubits - preserved_qubits):
        raise InvalidInputError(
            f"{_REDUCED_MESSAGE_PREFIX}, on the qubits {format_value(sorted(preserved_qubits))}, "
            f"but {label} reads qubit {min(discarded_qubits)}. Select only those qubits, or use "
            f"{_describe_source(circuit)}."
        )
    if source is None:
        return
    if unmapped_qubits and not layout_qubits.issubset(wires):
        remedy = (
            f" If they are the source's wires, use {format_value(qubits)}." if is_logical else ""
        )
        raise InvalidInputError(
            f"{label}={format_value(list(wires))} names qubit {min(unmapped_qubits)}, which is "
            f"outside final_layout={format_value(list(source.final_layout))}. Wires of a compiled "
            f"or routed circuit are physical qubits.{remedy}"
        )
    is_permuted = any(wire != qubit for wire, qubit in qubit_by_wire.items())
    is_layout_order = list(wires) == list(qubit_by_wire.values())
    if not is_layout_order and (
        _is_numbering_ambiguous(source, wires) or (unmapped_qubits and is_permuted)
    ):
        _warn_physical_numbering(source, label, context)


def validate_shared_observable(circuits: Mapping[str, Circuit], terms: Sequence[Term]) -> None:
    """Reject `circuits`, keyed by label, if their layouts map `terms` to different source wires."""
    sources = {
        label: source
        for label, circuit in circuits.items()
        if (source := get_original_source(circuit))
    }
    if len(sources) < 2:
        return
    qubits = sorted(_get_term_wires(terms))
    (first_label, first_source), *other_sources = sources.items()

    def get_source_wires(source: SourceLayout) -> list[int | None]:
        wire_by_qubit = {qubit: wire for wire, qubit in source.qubit_by_wire.items()}
        return [wire_by_qubit.get(qubit) for qubit in qubits]

    expected_wires = get_source_wires(first_source)
    for label, source in other_sources:
        # An observable outside the layouts has no remapped form that suits two different ones.
        is_unmappable = None in expected_wires and source.final_layout != first_source.final_layout
        if is_unmappable or get_source_wires(source) != expected_wires:
            raise InvalidInputError(
                f"{first_label} has final_layout={format_value(list(first_source.final_layout))} "
                f"and {label} has final_layout={format_value(list(source.final_layout))}, so one "
                "observable on physical qubits does not measure the same source wires in both. "
                "Pass their sources with the `device`, or estimate each circuit in its own call."
            )
