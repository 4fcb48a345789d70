"""Parse Pauli strings and their sums, in textbook, OpenFermion and PennyLane notation.

`argument_name` is the name of the Hamiltonian in error messages.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import TypeAlias

from ketlab import validation
from ketlab.circuit.pauli import Pauli, format_pauli
from ketlab.errors import (
    InvalidInputError,
    LimitExceededError,
    error_context,
    format_count,
    format_value,
)
from ketlab.runtime.context import ExecutionContext

ComplexPauliSum: TypeAlias = list[tuple[Pauli, complex]]

DENSE_LABEL = re.compile(r"[IXYZ]++")
REAL_PATTERN = r"(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
_SPARSE_FACTOR = re.compile(r"[IXYZ]_?\d++")
_SPARSE_LABEL = re.compile(r"(?:[IXYZ]_?\d{1,9}+(?!\d)[\s*]*+)++")
_MAX_NESTING_DEPTH = 32
_TOKENS_PER_TERM = 50  # on average; a whole Pauli string is one token
_MIN_BUDGET_TERMS = 10_000  # a lower max_terms does not reduce the token limit
_EXCERPT_CHARS = 40

_PENNYLANE_PAULI = re.compile(
    r"(?:q(?:ml|p)\.)?(?:Pauli)?([IXYZ])(?:dentity)?\((?:wires=)?\[?(\d++)\]?\)"
)
_PENNYLANE_IDENTITY = re.compile(r"(?:q(?:ml|p)\.)?I(?:dentity)?\((?:wires=)?\[?[\d, ]*+\]?\)")
_PENNYLANE_CONSTRUCTOR = re.compile(
    r"""(?:\w{1,20}+\.){0,2}(?:Hamiltonian|LinearCombination|dot)\(\s*+
        (?:coeffs\s*+=\s*+)?\[(?P<coefficients>[^\]]*+)\]\s*+,\s*+
        (?:(?:observables|ops)\s*+=\s*+)?\[(?P<operators>.*)\]\s*+,?\s*+\)""",
    re.VERBOSE | re.DOTALL,
)
_OPENFERMION_CONSTRUCTOR = re.compile(
    r"""(?:\w{1,20}+\.)?QubitOperator\((?:(['"])([\w ]*+)\1|\(\))(?:,([-+\d.eEj() ]{1,80}))?\)"""
)
# `delimiter` matches any other word or character, and is empty at the end of the text.
_TOKEN = re.compile(
    rf"""(?P<space>\s*+)(?:
        (?P<real>{REAL_PATTERN})
      | (?P<imaginary_unit>(?:[ij]|(?<=[\d.])J)(?![a-z\d_]))
      | (?P<pauli>[IXYZixyz]_?\d++(?:[ \t]*+(?:[*@][ \t]*+)?[IXYZixyz]_?\d++)*+(?![.\w])
          | [IXYZixyz]++(?![\w(]|[ \t*@]*+[IXYZixyz]) | \[\s*+\])
      | (?P<delimiter>[A-Za-z]\w*+|.|$))""",
    re.VERBOSE | re.ASCII,
)
_CLOSING_BRACKETS = {"(": ")", "[": "]"}
# The remedy for the most likely cause of each unexpected token.
_REMEDY_BY_TOKEN = {
    ",": "Write decimals with a point, and join terms with + or -.",
    "^": "Map a fermion operator to qubits first, with jordan_wigner.",
    ".": "The text is truncated. Paste every term.",
}
_DEFAULT_REMEDY = (
    'Write terms joined by + or -, with numbered wires, as in "-0.8 + 0.17 Z0 - 0.04 X0 X1".'
)


@lru_cache(1 << 14)
def _parse_factor(text: str) -> tuple[int, str]:
    return int(text[1:].removeprefix("_")), text[0]


@lru_cache(4)
def _build_factor_tables(n_wires: int) -> list[dict[str, tuple[int, str]]]:
    """Return, for each wire, its (wire, letter) factors by letter."""
    return [{letter: (wire, letter) for letter in "XYZ"} for wire in range(n_wires)]


def parse_dense_label(letters: str) -> Pauli:
    """Return the Pauli string in which `letters[k]` acts on wire k."""
    return tuple(filter(None, map(dict.get, _build_factor_tables(len(letters)), letters)))


def parse_sparse_label(text: str, source: object) -> list[tuple[int, str]]:
    """Return (wire, letter) by ascending wire, identities included. Errors quote `source`."""
    if not _SPARSE_LABEL.fullmatch(text):
        raise InvalidInputError(
            f"{format_value(source)} is not a Pauli string. "
            'Use I, X, Y and Z, as in "ZIZ" or "Z0 Z2".'
        )
    factors = sorted(map(_parse_factor, _SPARSE_FACTOR.findall(text)))
    if len(dict(factors)) < len(factors):  # raises the error for a repeated wire
        validation.require_wire_list([wire for wire, _ in factors], format_value(source))
    return factors


def _multiply_disjoint_paulis(left: Pauli, right: Pauli) -> Pauli:
    if not left or not right:
        return left or right
    if shared_wires := dict(left).keys() & dict(right):
        raise InvalidInputError(
            f"The product of {format_pauli(left)} and {format_pauli(right)} names wire "
            f"{min(shared_wires)} twice. Simplify it, or join the terms with +."
        )
    return tuple(sorted(left + right))


def _count_letters(terms: ComplexPauliSum) -> int:
    return sum(len(pauli) or 1 for pauli, _ in terms)


def _iterate_tokens(
    text: str, argument_name: str, context: ExecutionContext
) -> Iterator[re.Match[str]]:
    """Yield tokens. The parser stops at the empty last one, so only the limit exhausts them."""
    max_tokens = _TOKENS_PER_TERM * max(context.settings.max_terms, _MIN_BUDGET_TERMS)
    yield from context.iterate_with_checks(islice(_TOKEN.finditer(text), max_tokens))
    raise LimitExceededError(
        f"{argument_name} has over {max_tokens:,} numbers, signs and brackets. Evaluate each "
        "coefficient, and write each term once."
    )


class _PauliSumParser:
    """A recursive-descent parser for sums of products of numbers, Pauli strings and sums."""

    def __init__(
        self,
        text: str,
        argument_name: str,
        read_label: Callable[[str], Pauli],
        context: ExecutionContext,
    ) -> None:
        self._argument_name = argument_name
        self._read_label = read_label
        self._context = context
        self._tokens = _iterate_tokens(text, argument_name, context)
        self._token = next(self._tokens)
        self._delimiter: str | None = self._token["delimiter"]
        self._expanded_letter_count = 0
        self.term_offset = 0  # of the current top-level term

    def _pop_token(self) -> re.Match[str]:
        token = self._token
        self._token = next(self._tokens)
        self._delimiter = self._token["delimiter"]
        return token

    def _create_syntax_error(self) -> InvalidInputError:
        token = self._token[0].strip()
        problem = f"Unexpected token {format_value(token)}." if token else "Unexpected end of text."
        if token.isidentifier() and not DENSE_LABEL.fullmatch(token):
            problem += " Replace a variable or a function call with its value."
        return InvalidInputError(f"{problem} {_REMEDY_BY_TOKEN.get(token, _DEFAULT_REMEDY)}")

    def parse_sum(self, closing_delimiter: str, depth: int) -> ComplexPauliSum:
        """Parse terms up to `closing_delimiter`, which is empty for the end of the text."""
        if depth > _MAX_NESTING_DEPTH:
            raise InvalidInputError(f"Brackets nest over {_MAX_NESTING_DEPTH} deep. Expand them.")
        terms: ComplexPauliSum = []
        while True:
            if depth == 0:
                self.term_offset = self._token.end("space")
            terms += self._parse_product(depth)
            self._context.check_limit("max_terms", len(terms), f"Terms in {self._argument_name}")
            if self._delimiter == closing_delimiter:
                return terms
            if self._delimiter not in ("+", "-"):
                raise self._create_syntax_error()

    def _parse_product(self, depth: int) -> ComplexPauliSum:
        product = self._parse_signed_atom(depth)
        while True:
            if self._delimiter in ("*", "@"):
                self._pop_token()
                factor = self._parse_signed_atom(depth)
            elif self._delimiter == "/":
                self._pop_token()
                factor = self._parse_reciprocal()
            elif self._is_implicit_product():
                factor = self._parse_atom(depth)
                if product[0][0] and not factor[0][0]:
                    raise InvalidInputError(f"A number follows a Pauli string. {_DEFAULT_REMEDY}")
            else:
                return product
            product = self._multiply_sums(product, factor)

    def _multiply_sums(self, left: ComplexPauliSum, right: ComplexPauliSum) -> ComplexPauliSum:
        if len(left) == len(right) == 1 and not left[0][0]:  # a coefficient times one term
            return [(right[0][0], left[0][1] * right[0][1])]
        name = self._argument_name
        self._context.check_limit("max_terms", len(left) * len(right), f"Terms in {name}")
        self._expanded_letter_count += _count_letters(left) * len(right)
        self._expanded_letter_count += _count_letters(right) * len(left)
        self._context.check_limit(
            "max_text_bytes", self._expanded_letter_count, f"Letters to expand {name}"
        )
        return [
            (_multiply_disjoint_paulis(left_pauli, right_pauli), left_value * right_value)
            for left_pauli, left_value in left
            for right_pauli, right_value in right
        ]

    def _is_implicit_product(self) -> bool:
        """Return True if the current token is a factor with no operator before it.

        A number, or a token on a new line, is not: it could start a term whose sign is missing.
        """
        token = self._token
        is_bracket = self._delimiter in _CLOSING_BRACKETS
        starts_factor = is_bracket or token.lastgroup in ("pauli", "imaginary_unit")
        return starts_factor and "\n" not in token["space"]

    def _parse_reciprocal(self) -> ComplexPauliSum:
        if not float(self._token["real"] or 0):
            raise InvalidInputError("A divisor must be a nonzero number literal.")
        return [((), 1 / float(self._pop_token()["real"]))]

    def _parse_signed_atom(self, depth: int) -> ComplexPauliSum:
        is_negative = False
        while self._delimiter in ("+", "-"):
            is_negative ^= self._pop_token()["delimiter"] == "-"
        terms = self._parse_atom(depth)
        return [(pauli, -coefficient) for pauli, coefficient in terms] if is_negative else terms

    def _parse_atom(self, depth: int) -> ComplexPauliSum:
        if self._delimiter is not None and self._delimiter not in _CLOSING_BRACKETS:
            raise self._create_syntax_error()
        token = self._pop_token()
        if token.lastgroup == "real":
            return [((), float(token["real"]))]
        if token.lastgroup == "imaginary_unit":
            return [((), 1j)]
        if token.lastgroup == "pauli":
            label = token["pauli"]
            # OpenFermion writes the identity as [].
            pauli = () if label[0] == "[" else self._read_label(label.replace("@", " "))
            return [(pauli, 1.0)]
        terms = self.parse_sum(_CLOSING_BRACKETS[token["delimiter"]], depth + 1)
        self._pop_token()
        if len(terms) > 1 and not any(pauli for pauli, _ in terms):  # one number, such as (0.5+0j)
            return [((), sum(coefficient for _, coefficient in terms))]
        return terms


def _rewrite_pennylane_constructor(
    match: re.Match[str], argument_name: str, context: ExecutionContext
) -> str:
    """Return PennyLane's lists of coefficients and operators as the text of one sum."""
    comma_count = max(list_text.count(",") for list_text in match.groups())
    context.check_limit("max_terms", comma_count, f"Terms in {argument_name}")
    coefficients, operators = (
        list_text.strip().removesuffix(",").split(",") for list_text in match.groups()
    )
    if len(coefficients) != len(operators):
        raise InvalidInputError(
            f"{argument_name} has {format_count(len(operators), 'operator')} but "
            f"{format_count(len(coefficients), 'coefficient')}. The counts must be equal."
        )
    pairs = zip(coefficients, operators, strict=True)
    return " + ".join(f"({coefficient}) * ({operator})" for coefficient, operator in pairs)


def parse_pauli_sum(
    text: str, argument_name: str, read_label: Callable[[str], Pauli], context: ExecutionContext
) -> ComplexPauliSum:
    """Return the terms of `text` in source order, with brackets expanded."""
    if "QubitOperator(" in text:
        text = _OPENFERMION_CONSTRUCTOR.sub(
            lambda match: f"({match[3] or 1})[{match[2] or ''}]", text
        )
    if "(" in text:
        text = _PENNYLANE_PAULI.sub(r"\1\2", text)
        text = _PENNYLANE_IDENTITY.sub("[]", text)
    if constructor := _PENNYLANE_CONSTRUCTOR.fullmatch(text):
        text = _rewrite_pennylane_constructor(constructor, argument_name, context)
    parser = _PauliSumParser(text, argument_name, read_label, context)
    try:
        return parser.parse_sum("", 0)
    except InvalidInputError:
        excerpt = text[parser.term_offset : parser.term_offset + _EXCERPT_CHARS]
        with error_context(f"{argument_name}, at {excerpt!r}"):
            raise
