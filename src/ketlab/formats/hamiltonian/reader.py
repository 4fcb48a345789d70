"""Read Pauli strings and Hamiltonians.

`argument_name` is the name of the Hamiltonian in error messages. With `allow_any_wire`, a sparse
Pauli string may name wires beyond `n_wires`.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ketlab import validation
from ketlab.circuit.angles import Symbolic
from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Pauli, Term, format_pauli, format_pauli_sum
from ketlab.errors import (
    InvalidInputError,
    KetlabError,
    UnsupportedError,
    error_context,
    format_value,
    prefix_error,
)
from ketlab.formats.hamiltonian.expression_parser import (
    DENSE_LABEL,
    ComplexPauliSum,
    parse_dense_label,
    parse_pauli_sum,
    parse_sparse_label,
)
from ketlab.formats.hamiltonian.qiskit_parser import is_qiskit_text, parse_qiskit_text
from ketlab.formats.loader import normalize_text
from ketlab.runtime.context import ExecutionContext

MAX_COEFFICIENT = 1e30
# An imaginary part below this fraction of the largest coefficient is rounding error.
_RELATIVE_IMAGINARY_TOLERANCE = 1e-12
_MAX_PREVIEW_TERMS = 16
_TYPOGRAPHIC_TO_ASCII = str.maketrans(
    "\u2212\u2013\u00d7\u00b7\u22c5\u2297\u00a0\u2009\u202f\u2018\u2019\u201c\u201d₀₁₂₃₄₅₆₇₈₉",
    "--****   ''\"\"0123456789",
)
_ASSIGNMENT_PREFIX = re.compile(r"\w{1,40}+\s*+=\s*+")
_JSON_LIST_START = re.compile(r'\[\s*+(?:[{\["]|\]$)')
_LOWER_CASE_X = re.compile(r"(?<![A-Za-z_])[Ii]*+x[Iix]*+(?![A-Za-z])(?:_?\d++)?")
_TERM_KEYS = ("pauli", "coefficient")
_TERM_KEY_SET = frozenset(_TERM_KEYS)


class ParsedOperator(NamedTuple):
    """A Hermitian sum of Pauli strings, and its wire count."""

    terms: list[Term]
    n_wires: int
    label_order: str | None  # how dense labels were read, if there were any

    @property
    def preview(self) -> str:
        """The first terms in sparse form, which states the wires explicitly."""
        text = format_pauli_sum(self.terms[:_MAX_PREVIEW_TERMS])
        omitted_count = len(self.terms) - _MAX_PREVIEW_TERMS
        return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


class _PauliLabelReader:
    """Reads the Pauli strings of one operator. If `n_wires` is None, dense labels determine it."""

    def __init__(
        self, n_wires: int | None, allow_any_wire: bool, context: ExecutionContext | None = None
    ) -> None:
        self._n_wires = n_wires
        self._has_fixed_width = n_wires is not None
        self._allow_any_wire = allow_any_wire
        self._context = context
        self.sparse_width = 0  # one more than the highest wire of any sparse label
        self.has_dense_label = False

    @property
    def dense_width(self) -> int:
        """The length that every dense label must have, or 0 if it is not yet known."""
        return self._n_wires or 0

    def read_label(self, source: object) -> Pauli:
        """Return the Pauli string of a dense or sparse label."""
        if isinstance(source, str) and source.isascii() and source:
            text = source
        else:
            text = validation.require_string(source, "pauli")
        text = text.strip().upper()
        if text == "I":
            return ()
        if DENSE_LABEL.fullmatch(text):
            if len(text) != self._n_wires or not self.has_dense_label:
                self.set_dense_width(len(text), format_value(source))
                self.has_dense_label = True
            return parse_dense_label(text)
        factors = parse_sparse_label(text, source)
        self.sparse_width = max(self.sparse_width, factors[-1][0] + 1)
        is_bounded = self._has_fixed_width and not self._allow_any_wire
        if is_bounded and self.sparse_width > self.dense_width:  # raises the out-of-range error
            validation.require_wire_list(
                [wire for wire, _ in factors], format_value(source), self._n_wires
            )
        return tuple([factor for factor in factors if factor[1] != "I"] if "I" in text else factors)

    def set_dense_width(self, width: int, subject: str) -> None:
        """Record that `subject` has `width` letters, and raise if the known width differs."""
        if self._n_wires not in (None, width):
            origin = "there are" if self._has_fixed_width else "an earlier term has"
            raise InvalidInputError(
                f"{subject} has {width} letters, but {origin} {self._n_wires} wires. "
                'Write one letter per wire, or name the wires, as in "Z0 Z2".'
            )
        if self._context:
            self._context.check_limit("max_qubits", width, "Wires in the Hamiltonian")
        self._n_wires = width


def read_pauli(source: object, n_wires: int, *, allow_any_wire: bool = False) -> Pauli:
    """Return the Pauli string of the dense or sparse label `source`."""
    return _PauliLabelReader(n_wires, allow_any_wire).read_label(source)


def _require_hermitian(terms: ComplexPauliSum, argument_name: str) -> list[Term]:
    """Return `terms` with real coefficients, or raise if one is too large or is complex."""
    for pauli, value in terms:
        if not (abs(value.real) <= MAX_COEFFICIENT and abs(value.imag) <= MAX_COEFFICIENT):
            raise InvalidInputError(
                f"{argument_name}: the coefficient {value:g} of "
                f"{format_value(format_pauli(pauli))} exceeds ±{MAX_COEFFICIENT:g}. "
                "Rescale the terms."
            )
    if complex_terms := [(pauli, value) for pauli, value in terms if value.imag]:
        max_magnitude = max((abs(value) for pauli, value in terms if pauli), default=0.0)
        for pauli, value in complex_terms:
            if abs(value.imag) > _RELATIVE_IMAGINARY_TOLERANCE * max(max_magnitude, abs(value)):
                raise InvalidInputError(
                    f"{argument_name}: the term {format_value(format_pauli(pauli))} is not "
                    f"Hermitian, as its coefficient {value:g} has an imaginary part. "
                    "Coefficients must be real, and the identity is a capital I."
                )
    return [Term(pauli, float(value.real)) for pauli, value in terms]


def _read_coefficient(value: Any) -> complex:
    match value:
        case {"$complex": [real, imaginary]} if len(value) == 1:
            return complex(
                validation.require_number(real, "coefficient"),
                validation.require_number(imaginary, "coefficient"),
            )
    return validation.require_number(value, "A Hermitian term's coefficient")


def _to_term_object(entry: Any) -> dict[str, Any]:
    """Convert a [label, coefficient] pair to an object, unless its wire order is ambiguous."""
    if isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str):
        label = entry[0].strip().upper()
        if DENSE_LABEL.fullmatch(label) and label != label[::-1]:
            raise InvalidInputError(
                f"{format_value(entry)} does not specify which end is wire 0. For wire 0 first, "
                'write {"pauli": …, "coefficient": …}; for wire 0 last, as in Qiskit, send the '
                "text SparsePauliOp.from_list([(…, …)])."
            )
        return dict(zip(_TERM_KEYS, entry, strict=True))
    return validation.require_object(entry, "A term")


def _read_term(entry: Any, labels: _PauliLabelReader) -> tuple[Pauli, complex]:
    if not isinstance(entry, dict):
        entry = _to_term_object(entry)
    if not _TERM_KEY_SET.issuperset(entry):
        validation.reject_unknown_keys(entry, "A term", _TERM_KEYS, UnsupportedError)
    pauli = labels.read_label(entry.get("pauli"))
    coefficient = entry.get("coefficient", 1.0)
    if type(coefficient) is float:
        return pauli, coefficient
    with error_context(format_value(entry["pauli"])):
        return pauli, _read_coefficient(coefficient)


def _read_term_list(
    entries: Sequence[Any], argument_name: str, labels: _PauliLabelReader, context: ExecutionContext
) -> ComplexPauliSum:
    context.check_limit("max_terms", len(entries), f"Terms in {argument_name}")
    terms: ComplexPauliSum = []
    for entry in context.iterate_with_checks(entries):
        try:
            terms.append(_read_term(entry, labels))
        except KetlabError as error:
            raise prefix_error(f"{argument_name}[{len(terms)}]", error) from None
    return terms


def _read_qiskit_terms(
    text: str, argument_name: str, labels: _PauliLabelReader, context: ExecutionContext
) -> ComplexPauliSum:
    with error_context(argument_name):
        pairs, n_wires = parse_qiskit_text(text, context)
        if n_wires:
            labels.set_dense_width(n_wires, "The SparsePauliOp")
        return [
            (labels.read_label(label), coefficient)
            for label, coefficient in context.iterate_with_checks(pairs)
        ]


def _normalize_source(source: str, argument_name: str, context: ExecutionContext) -> Any:
    """Return `source` without a fence or a leading `H =`. A JSON list, or no text, gives a list."""
    context.check_limit("max_text_bytes", len(source), f"Characters in {argument_name}")
    if not source.isascii():
        source = source.translate(_TYPOGRAPHIC_TO_ASCII)
    text = normalize_text(source).strip()
    if assignment := _ASSIGNMENT_PREFIX.match(text):
        text = text[assignment.end() :]
    if _JSON_LIST_START.match(text):
        return validation.decode_json(text, argument_name)
    return text or []


def _reject_ambiguous_x(source: object, argument_name: str) -> None:
    """Reject x0 if there is no other Pauli letter: it could be a binary variable of a QUBO."""
    if isinstance(source, list):  # the key "pauli" is unambiguous, so only pairs are checked
        if not all(isinstance(pair, list) and pair and isinstance(pair[0], str) for pair in source):
            return
        source = " ".join(pair[0] for pair in source)
    if not isinstance(source, str) or any(letter in source for letter in "XYZyz"):
        return
    if match := _LOWER_CASE_X.search(source):
        raise InvalidInputError(
            f"{argument_name} uses only lower-case x, so {format_value(match[0])} is ambiguous. "
            "For the Pauli operator, write X0. For a binary variable that is 0 or 1, replace x0 "
            "with (1 - Z0)/2. For a spin that is +1 or -1, write Z0."
        )


def read_operator(
    source: object,
    argument_name: str,
    n_wires: int | None,
    context: ExecutionContext,
    *,
    allow_any_wire: bool = False,
) -> ParsedOperator:
    """Read an operator from a list of terms or from text. If `n_wires` is None, infer it."""
    labels = _PauliLabelReader(n_wires, allow_any_wire, context)
    label_order = "wire 0 first"
    if isinstance(source, str):
        source = _normalize_source(source, argument_name, context)
    _reject_ambiguous_x(source, argument_name)
    if not isinstance(source, str):
        entries = validation.require_list(source, argument_name)
        terms = _read_term_list(entries, argument_name, labels, context)
    elif is_qiskit_text(source):
        terms = _read_qiskit_terms(source, argument_name, labels, context)
        label_order = "wire 0 last, as in Qiskit"
    else:
        terms = parse_pauli_sum(source, argument_name, labels.read_label, context)
    if not terms:
        raise InvalidInputError(f'{argument_name} is empty. Pass at least one term, such as "Z0".')
    if n_wires is None and 0 < labels.dense_width < labels.sparse_width:
        raise InvalidInputError(
            f"{argument_name} has labels of {labels.dense_width} letters, but also names wire "
            f"{labels.sparse_width - 1}. Write one letter per wire in every label, or name the "
            "wires in all of them."
        )
    return ParsedOperator(
        _require_hermitian(terms, argument_name),
        max(labels.dense_width, labels.sparse_width, 1),
        label_order if labels.has_dense_label else None,
    )


def read_hamiltonian(
    source: object,
    argument_name: str,
    n_wires: int,
    context: ExecutionContext,
    *,
    allow_any_wire: bool = False,
) -> list[Term]:
    """Return the terms of `source`, and add a warning that shows how dense labels were read.

    Use this in tools whose response does not include the terms.
    """
    operator = read_operator(source, argument_name, n_wires, context, allow_any_wire=allow_any_wire)
    if operator.label_order and isinstance(source, str) and '"pauli"' not in source:
        context.add_warning(f"Labels were read with {operator.label_order}: {operator.preview}")
    return operator.terms


def read_ir_observables(circuit: Circuit) -> list[Term]:
    """Return the ir's observables. A symbolic coefficient becomes 1, which suffices to plan."""
    terms: ComplexPauliSum = []
    for index, (name, wires, coefficient, _) in enumerate(circuit.observables):
        if not DENSE_LABEL.fullmatch(name.upper()) or len(name) != len(wires):
            raise InvalidInputError(
                f"observables[{index}]: {format_value(name)} must have one of I, X, Y, Z for each "
                "of its wires."
            )
        factors = zip(wires, name.upper(), strict=True)
        pauli = tuple(sorted((wire, letter) for wire, letter in factors if letter != "I"))
        terms.append((pauli, 1.0 if isinstance(coefficient, Symbolic) else coefficient))
    return _require_hermitian(terms, "observables")
