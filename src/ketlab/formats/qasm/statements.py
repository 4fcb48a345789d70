"""Parse OpenQASM statements into syntax trees."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ketlab.circuit.delays import DURATION_PATTERN
from ketlab.circuit.model import BARRIER, RESET
from ketlab.errors import InvalidInputError, UnsupportedError
from ketlab.formats.qasm.expressions import (
    CLASSICAL_TYPES,
    NameNode,
    Node,
    RangeNode,
    SetNode,
    parse_expression,
    parse_list,
    parse_name,
    parse_selector,
)
from ketlab.formats.qasm.lexer import TokenStream

_ARGUMENT_COUNTS_BY_MODIFIER = {"ctrl": (0, 1), "negctrl": (0, 1), "inv": (0,), "pow": (1,)}
_VERSION_2_KEYWORDS = ("gate", "opaque", "if", "include", "measure", "qreg", "creg")
_KIND_BY_REGISTER_KEYWORD = {"qreg": "qubit", "creg": "bit"}
_REMEDY_BY_UNSUPPORTED_KEYWORD = {
    "while": "Use a `for` loop with fixed bounds.",
    "def": "Use a `gate` definition, or inline the statements.",
    "switch": "Use `if`.",
    "array": "Declare each value separately.",
} | dict.fromkeys(
    ("break", "continue", "return", "end", "extern", "cal", "defcal", "defcalgrammar", "duration",
     "stretch", "complex"),
    "Remove it.",
)  # fmt: skip
_DECLARATION_KINDS = (*CLASSICAL_TYPES, "qubit", "qreg", "creg", "let")
_QUALIFIERS = ("const", "input", "output")
_DECLARATION_KEYWORDS = {*_DECLARATION_KINDS, *_QUALIFIERS, *_REMEDY_BY_UNSUPPORTED_KEYWORD}
_PRAGMA = re.compile(r"#?pragma(?:\s|$)")
_VERBATIM_PRAGMA = re.compile(r"braket\s+verbatim\b")


class Statement:
    """The base class of statement nodes."""

    offset = 0  # in the program's text
    step_count = 1  # charged on each execution, for the statement and its expressions


@dataclass
class IncludeStatement(Statement):
    """`include "path";`"""

    path: str


@dataclass
class PragmaStatement(Statement):
    """A pragma. `text` follows the keyword."""

    text: str


@dataclass
class VariableDeclaration(Statement):
    """A declaration of qubits, bits, an alias, an input or a classical value."""

    kind: str  # qubit, let, input, or a classical type
    name: str
    size: Node | None = None
    initializer: Node | None = None


@dataclass
class GateDeclaration(Statement):
    """A `gate` or `opaque` statement."""

    name: str
    params: list[str]
    qubits: list[str]
    body: list[Statement] | None  # None for an opaque gate


@dataclass
class CallStatement(Statement):
    """A gate call, reset, barrier or delay."""

    name: str
    args: tuple[Node, ...]
    operands: list[NameNode]
    modifiers: list[tuple[str, Node | None]]
    duration: str = ""


@dataclass
class MeasureStatement(Statement):
    """A measurement of the qubits `source` into the bits `target`."""

    source: NameNode
    target: NameNode | None


@dataclass
class IfStatement(Statement):
    """An `if` statement. A bare block is one whose `predicate` is 1."""

    predicate: Node
    then_body: list[Statement]
    else_body: list[Statement]


@dataclass
class BoxStatement(Statement):
    """A `box`. `duration` is empty unless the box is timed."""

    body: list[Statement]
    duration: str
    is_verbatim: bool


@dataclass
class ForStatement(Statement):
    """A `for` loop over a range or a set."""

    variable: str
    iterable: RangeNode | SetNode
    body: list[Statement]


def _parse_size(tokens: TokenStream) -> Node | None:
    """Parse `[size]` if it is present."""
    if not tokens.accept_token("["):
        return None
    size = parse_expression(tokens)
    tokens.expect_token("]")
    return size


def _parse_identifiers(tokens: TokenStream, description: str) -> list[str]:
    names = [tokens.expect_identifier(description)]
    while tokens.accept_token(",") and tokens.is_at_identifier():
        names.append(tokens.pop_token())
    return names


def _parse_block(tokens: TokenStream) -> list[Statement]:
    """Parse statements in braces, or a single statement."""
    with tokens:
        if not tokens.accept_token("{"):
            return parse_statement(tokens)
        body: list[Statement] = []
        while not tokens.accept_token("}"):
            if not tokens.current:
                raise tokens.create_syntax_error("'}'")
            body += parse_statement(tokens)
        return body


def _parse_measurement(tokens: TokenStream, target: NameNode | None) -> MeasureStatement:
    source = parse_name(tokens, "a qubit")
    if target is None and tokens.accept_token("->"):
        target = parse_name(tokens, "a classical bit")
    return MeasureStatement(source, target)


def _parse_variable_declaration(tokens: TokenStream) -> list[Statement]:
    qualifier = tokens.pop_token() if tokens.current in _QUALIFIERS else ""
    kind = tokens.pop_token()
    if kind in _REMEDY_BY_UNSUPPORTED_KEYWORD:
        raise UnsupportedError(f"`{kind}` is not supported. {_REMEDY_BY_UNSUPPORTED_KEYWORD[kind]}")
    if kind not in _DECLARATION_KINDS:
        raise InvalidInputError(f"{qualifier} needs a type, as in: {qualifier} float theta;")
    size = _parse_size(tokens)
    name = tokens.expect_identifier()
    if size is None:
        size = _parse_size(tokens)
    if kind in _KIND_BY_REGISTER_KEYWORD:
        kind = _KIND_BY_REGISTER_KEYWORD[kind]
        size = 1 if size is None else size
    if qualifier == "input":
        if kind not in ("float", "angle", "int", "uint"):
            raise UnsupportedError(f"An input must be a float or an angle, got {kind}.")
        return [VariableDeclaration("input", name)]
    if not tokens.accept_token("="):
        return [VariableDeclaration(kind, name, size)]
    if tokens.accept_token("measure"):
        return [VariableDeclaration(kind, name, size), _parse_measurement(tokens, NameNode(name))]
    return [VariableDeclaration(kind, name, size, parse_expression(tokens))]


def _parse_gate_declaration(tokens: TokenStream) -> GateDeclaration:
    is_opaque = tokens.pop_token() == "opaque"
    name = tokens.expect_identifier("the gate's name")
    params = []
    if tokens.accept_token("("):
        if tokens.current != ")":
            params = _parse_identifiers(tokens, "a parameter")
        tokens.expect_token(")")
    qubits = _parse_identifiers(tokens, "a qubit argument")
    if tokens.version == 2 and name not in _VERSION_2_KEYWORDS:
        tokens.defined_gate_names.add(name)
    expected_token = ";" if is_opaque else "{"
    if tokens.current != expected_token:
        raise tokens.create_syntax_error(repr(expected_token))
    return GateDeclaration(name, params, qubits, None if is_opaque else _parse_block(tokens))


def _parse_for_loop(tokens: TokenStream) -> ForStatement:
    variable = tokens.expect_identifier("the loop's variable")
    if variable in CLASSICAL_TYPES:
        _parse_size(tokens)
        variable = tokens.expect_identifier("the loop's variable")
    tokens.expect_token("in")
    iterable: Node | RangeNode | SetNode | None = None
    if tokens.accept_token("{"):
        iterable = SetNode(parse_list(tokens, "}"))
    elif tokens.accept_token("["):
        iterable = parse_selector(tokens)
    if not isinstance(iterable, RangeNode | SetNode):
        raise InvalidInputError("A `for` loop requires a range or a set, as in [0:3] or {1, 4}.")
    return ForStatement(variable, iterable, _parse_block(tokens))


def _parse_if_statement(tokens: TokenStream) -> IfStatement:
    tokens.expect_token("(")
    predicate = parse_expression(tokens)
    tokens.expect_token(")")
    then_body = _parse_block(tokens)
    else_body = _parse_block(tokens) if tokens.accept_token("else") else []
    return IfStatement(predicate, then_body, else_body)


def _parse_duration(tokens: TokenStream) -> str:
    """Parse the duration that follows `[`, up to and including `]`."""
    duration = tokens.pop_token() + tokens.pop_token()
    if not DURATION_PATTERN.fullmatch(duration):
        raise UnsupportedError("A duration must be a number and a unit, as in [100ns] or [160dt].")
    tokens.expect_token("]")
    return duration


def _parse_box(tokens: TokenStream, *, is_verbatim: bool) -> BoxStatement:
    duration = _parse_duration(tokens) if tokens.accept_token("[") else ""
    return BoxStatement(_parse_block(tokens), duration, is_verbatim)


def _parse_call_or_assignment(tokens: TokenStream) -> Statement:
    duration = ""
    modifiers: list[tuple[str, Node | None]] = []
    while True:
        name = tokens.expect_identifier("a statement")
        if name == "delay" and tokens.accept_token("["):
            duration = _parse_duration(tokens)
        elif tokens.current in ("[", "=", "+=", "-=") and not modifiers:
            target = NameNode(name, parse_selector(tokens) if tokens.accept_token("[") else None)
            if not (tokens.accept_token("=") and tokens.accept_token("measure")):
                raise UnsupportedError(
                    "Only a measurement can be assigned, as in: c[0] = measure q[0];"
                )
            return _parse_measurement(tokens, target)
        args = parse_list(tokens, ")") if tokens.accept_token("(") else ()
        if name not in _ARGUMENT_COUNTS_BY_MODIFIER or not tokens.accept_token("@"):
            break
        if len(args) not in _ARGUMENT_COUNTS_BY_MODIFIER[name]:
            raise InvalidInputError("Write modifiers as inv @, pow(2) @, ctrl @ or ctrl(2) @.")
        modifiers.append((name, args[0] if args else None))
    operands = []
    while tokens.current != ";":
        operands.append(parse_name(tokens, "a qubit or ';'"))
        if not tokens.accept_token(","):
            break
    if (duration or name in (RESET, BARRIER)) and (modifiers or args):
        example = f"{name}[{duration}]" if duration else name
        raise InvalidInputError(f"{name} takes only qubits, as in: {example} q[0];")
    return CallStatement(name, args, operands, modifiers, duration)


def _dispatch_statement(tokens: TokenStream) -> list[Statement]:
    """Parse one statement with the parser that its first token selects."""
    keyword = tokens.current
    if keyword in tokens.defined_gate_names:
        call = _parse_call_or_assignment(tokens)
        tokens.expect_token(";")
        return [call]
    if _PRAGMA.match(keyword):
        text = tokens.pop_token().removeprefix("#").removeprefix("pragma").strip()
        if _VERBATIM_PRAGMA.match(text) and tokens.accept_token("box"):
            return [_parse_box(tokens, is_verbatim=True)]
        return [PragmaStatement(text)]
    if keyword == "gate":
        return [_parse_gate_declaration(tokens)]
    if tokens.accept_token("for"):
        return [_parse_for_loop(tokens)]
    if tokens.accept_token("box"):
        return [_parse_box(tokens, is_verbatim=False)]
    if keyword == "{":
        return [IfStatement(1, _parse_block(tokens), [])]
    if tokens.accept_token("if"):
        return [_parse_if_statement(tokens)]
    statements: list[Statement]
    if keyword == ";":
        statements = []
    elif keyword == "opaque":
        statements = [_parse_gate_declaration(tokens)]
    elif tokens.accept_token("include"):
        if tokens.current[:1] not in ("'", '"') or len(tokens.current) < 2:
            raise tokens.create_syntax_error('a name in straight quotes, such as "qelib1.inc",')
        statements = [IncludeStatement(tokens.pop_token()[1:-1])]
    elif tokens.accept_token("measure"):
        statements = [_parse_measurement(tokens, None)]
    elif keyword in _DECLARATION_KEYWORDS:
        statements = _parse_variable_declaration(tokens)
    elif keyword.upper() == "OPENQASM":
        raise InvalidInputError("The OPENQASM line must come first, and only once.")
    else:
        statements = [_parse_call_or_assignment(tokens)]
    tokens.expect_token(";")
    return statements


def parse_statement(tokens: TokenStream) -> list[Statement]:
    """Parse one source statement. `;` gives no node, and `bit c = measure q;` gives two."""
    offset = tokens.offset
    outer_steps = tokens.evaluation_steps
    tokens.charge_steps(6)
    statements = _dispatch_statement(tokens)
    for statement in statements:
        statement.offset = offset
        statement.step_count = 1 + tokens.evaluation_steps - outer_steps
    tokens.evaluation_steps = outer_steps  # the statements in a block are charged separately
    return statements
