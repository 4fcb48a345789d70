"""Parse the text of Qiskit's SparsePauliOp, whose labels have wire 0 at the right."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from ketlab.errors import InvalidInputError, format_count, format_value
from ketlab.formats.hamiltonian.expression_parser import REAL_PATTERN
from ketlab.runtime.context import ExecutionContext

_LabelledTerm: TypeAlias = tuple[str, complex]

_NUMBER_PATTERN = rf"[-+]?{REAL_PATTERN}(?:j|[-+]{REAL_PATTERN}j)?"
_COEFFICIENT = re.compile(rf"({_NUMBER_PATTERN})|\(({_NUMBER_PATTERN})\)")
_LABEL = re.compile(r"'(-?i?[IXYZ]++)'")
_DENSE_TERM = re.compile(rf"\({_LABEL.pattern},(?:{_COEFFICIENT.pattern}),?\)")
_SPARSE_TERM = re.compile(rf"\('([IXYZ]*+)',[\[(]([\d,]*+)[\])],(?:{_COEFFICIENT.pattern}),?\)")
_LIST_PATTERN = r"\[[^\[\]]*+\]"
_CONSTRUCTOR = re.compile(
    rf"SparsePauliOp\((?:data=)?(?P<labels>{_LIST_PATTERN}|'[^']*+')(?:,(?:coeffs=)?"
    rf"(?P<coefficients>\({_LIST_PATTERN}\)|{_LIST_PATTERN}|{_NUMBER_PATTERN}))?,?\)"
)
_FROM_LIST = re.compile(
    r"(?:SparsePauliOp\.from(?:_sparse)?_list\()?(?P<entries>\[\(.*\])"
    r"(?:,(?:num_qubits=)?(?P<n_wires>\d{1,9}))?,?\)?"
)
_QISKIT_START = re.compile(r"""<SparseObservable|Pauli(?:List)?\(|\[\s*+\(\s*+['"]""")
_NUMPY_TYPE = re.compile(r"(?:np\.|numpy\.)?(?:array|float\d+|complex\d+)(?=\()")
_SPACE_BETWEEN_DIGITS = re.compile(r"[\d.]\s++[\d.]")
_PHASE_BY_PREFIX = {"": 1, "-": -1, "i": 1j, "-i": -1j}


def is_qiskit_text(text: str) -> bool:
    """Return True if `text` looks like a printed Qiskit operator."""
    return "SparsePauliOp" in text or bool(_QISKIT_START.match(text))


def _create_syntax_error(remaining_text: str) -> InvalidInputError:
    return InvalidInputError(
        f"Cannot read a SparsePauliOp at {format_value(remaining_text[:50])}. Paste the output of "
        "print(op.to_list()), such as [('IZ', 0.5), ('XX', -0.2)], or of op.to_sparse_list()."
    )


def _match_entries(
    pattern: re.Pattern[str], list_text: str, context: ExecutionContext
) -> Iterator[re.Match[str]]:
    """Yield a match of `pattern` for each entry of a list, or for a single entry."""
    text = list_text.removeprefix("[").removesuffix("]").removesuffix(",") + ","
    offset = 0
    entry_count = 0
    while offset < len(text):
        entry_count += 1
        context.check_limit("max_terms", entry_count, "Terms in the SparsePauliOp")
        match = pattern.match(text, offset)
        if match is None or text[match.end()] != ",":
            raise _create_syntax_error(text[offset:])
        offset = match.end() + 1
        yield match


def _parse_coefficient(match: re.Match[str]) -> complex:
    """Return the number in a `match` whose pattern ends with the groups of _COEFFICIENT."""
    return complex(match.groups()[-2] or match.groups()[-1])


def _convert_dense_term(label: str, coefficient: complex) -> _LabelledTerm:
    """Reverse `label` so that wire 0 is first, and move its phase prefix into the coefficient."""
    letters = label.lstrip("-i")
    return letters[::-1], coefficient * _PHASE_BY_PREFIX[label.removesuffix(letters)]


def _parse_constructor(
    constructor: re.Match[str], context: ExecutionContext
) -> list[_LabelledTerm]:
    labels = [match[1] for match in _match_entries(_LABEL, constructor["labels"], context)]
    coefficients: list[complex] = [1] * len(labels)
    if constructor["coefficients"]:
        matches = _match_entries(_COEFFICIENT, constructor["coefficients"].strip("()"), context)
        coefficients = list(map(_parse_coefficient, matches))
    if len(coefficients) != len(labels):
        raise InvalidInputError(
            f"The SparsePauliOp has {format_count(len(labels), 'label')} but "
            f"{format_count(len(coefficients), 'coefficient')}. The counts must be equal."
        )
    return list(map(_convert_dense_term, labels, coefficients))


def _parse_sparse_term(match: re.Match[str]) -> _LabelledTerm:
    letters = match[1]
    wires = [wire for wire in match[2].split(",") if wire]
    if len(letters) != len(wires):
        raise InvalidInputError(f"{format_value(match[0])} must have one wire for each letter.")
    label = " ".join(map(str.__add__, letters, wires)) or "I"
    return label, _parse_coefficient(match)


def parse_qiskit_text(source: str, context: ExecutionContext) -> tuple[list[_LabelledTerm], int]:
    """Return (label, coefficient) for each term, with wire 0 first, and num_qubits or else 0."""
    if space := _SPACE_BETWEEN_DIGITS.search(source):  # removing it would merge two numbers
        raise _create_syntax_error(source[space.start() :])
    text = "".join(source.split()).replace('"', "'")
    text = _NUMPY_TYPE.sub("", text)
    if "..." in text:
        raise InvalidInputError(
            "The SparsePauliOp was truncated at '...' when it was printed. Paste the output of "
            "print(op.to_list()), which has every term."
        )
    if constructor := _CONSTRUCTOR.fullmatch(text):
        return _parse_constructor(constructor, context), 0
    if not (from_list := _FROM_LIST.fullmatch(text)):
        raise _create_syntax_error(text)
    list_text = from_list["entries"]
    n_wires = int(from_list["n_wires"] or 0)
    if _SPARSE_TERM.match(list_text, 1):
        matches = _match_entries(_SPARSE_TERM, list_text, context)
        return list(map(_parse_sparse_term, matches)), n_wires
    matches = _match_entries(_DENSE_TERM, list_text, context)
    return [_convert_dense_term(match[1], _parse_coefficient(match)) for match in matches], n_wires
