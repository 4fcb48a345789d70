"""Parse OpenQASM expressions into syntax trees."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from ketlab.errors import InvalidInputError, format_value
from ketlab.formats.qasm.lexer import NUMBER_LITERAL, TokenStream

CLASSICAL_TYPES = ("int", "uint", "float", "angle", "bool", "bit")
_BINARY_PRECEDENCE = {
    "||": 1, "&&": 2, "|": 3, "^": 4, "&": 5, "==": 6, "!=": 6, "<": 7, ">": 7, "<=": 7, ">=": 7,
    "+": 8, "-": 8, "*": 9, "/": 9, "%": 9,
}  # fmt: skip
_UNARY_PRECEDENCE = 10
_MAX_UNGROUPED_TERMS = 16
_TERMS_PER_GROUP = 4


class RangeNode(NamedTuple):
    """`start:step:stop`. Both ends are inclusive."""

    start: Node | None
    step: Node | None
    stop: Node | None


class SetNode(NamedTuple):
    """A set of indices or loop values, such as `{1, 4}`."""

    items: tuple[Node, ...]


class NameNode(NamedTuple):
    """An identifier, with its index, slice or index set if it has one."""

    name: str
    selector: Node | RangeNode | SetNode | None = None


class CallNode(NamedTuple):
    """A function call, a cast, or a prefix operator."""

    function: str
    args: tuple[Node, ...]


class ChainNode(NamedTuple):
    """Binary operators applied left to right. A flat list keeps a long sum from nesting."""

    first: Node
    operations: tuple[tuple[str, Node], ...]  # (operator, right operand)


Node: TypeAlias = float | NameNode | CallNode | ChainNode


def parse_list(tokens: TokenStream, closing_token: str) -> tuple[Node, ...]:
    """Parse comma-separated expressions, up to and including `closing_token`."""
    items = []
    while not tokens.accept_token(closing_token):
        items.append(parse_expression(tokens))
        if tokens.current != closing_token and not tokens.accept_token(","):
            raise tokens.create_syntax_error(f"an operator, ',' or {closing_token!r}")
    return tuple(items)


def parse_selector(tokens: TokenStream) -> Node | RangeNode | SetNode:
    """Parse an index, slice or index set that follows `[`, up to and including `]`."""
    selector: Node | RangeNode | SetNode
    if tokens.accept_token("{"):
        selector = SetNode(parse_list(tokens, "}"))
    else:
        parts = [None if tokens.current == ":" else parse_expression(tokens)]
        while len(parts) < 3 and tokens.accept_token(":"):
            parts.append(None if tokens.current in (":", "]") else parse_expression(tokens))
        if len(parts) == 1 and parts[0] is not None:
            selector = parts[0]
        else:
            step = parts[1] if len(parts) == 3 else None
            selector = RangeNode(parts[0], step, parts[-1])
    tokens.expect_token("]")
    return selector


def parse_name(tokens: TokenStream, description: str) -> NameNode:
    """Parse an identifier or a `$` qubit, and its selector. Errors call it `description`."""
    if tokens.current[:1] == "$" and tokens.current[1:]:
        name = tokens.pop_token()
    else:
        name = tokens.expect_identifier(description)
    return NameNode(name, parse_selector(tokens) if tokens.accept_token("[") else None)


def _parse_literal(token: str) -> float | None:
    """Return the value of a number or bitstring literal, or None if `token` is neither."""
    try:
        if token.isdigit() and token.isascii():
            return int(token)
        if token[:1] == '"':
            return int(token[1:-1], 2)
        if token[:2].lower() in ("0b", "0x", "0o"):
            return int(token, 0)
        if NUMBER_LITERAL.fullmatch(token):
            return float(token)
    except ValueError:
        raise InvalidInputError(f"{format_value(token)} is not a valid number.") from None
    return None


def _parse_atom(tokens: TokenStream) -> Node:
    if not tokens.current[:1].isalpha() and (value := _parse_literal(tokens.current)) is not None:
        tokens.pop_token()
        return value
    if tokens.accept_token("("):
        inner = parse_expression(tokens)
        tokens.expect_token(")")
        return inner
    node = parse_name(tokens, "a number, a name or '('")
    if (node.selector is None or node.name in CLASSICAL_TYPES) and tokens.accept_token("("):
        return CallNode(node.name, parse_list(tokens, ")"))
    return node


def _group_long_sum(operations: list[tuple[str, Node]]) -> tuple[tuple[str, Node], ...]:
    """Group the terms of a long trailing sum into a tree, so that a sum of symbols is shallow."""
    while len(operations) > _MAX_UNGROUPED_TERMS:
        sum_start = max(
            (index + 1 for index, (operator, _) in enumerate(operations) if operator not in "+-"),
            default=0,
        )
        if len(operations) - sum_start <= _MAX_UNGROUPED_TERMS:
            break
        groups = (
            tuple(operations[index : index + _TERMS_PER_GROUP])
            for index in range(sum_start, len(operations), _TERMS_PER_GROUP)
        )
        operations = [*operations[:sum_start], *(("+", ChainNode(0, group)) for group in groups)]
    return tuple(operations)


def parse_expression(tokens: TokenStream, outer_precedence: int = 0) -> Node:
    """Parse an expression whose operators bind tighter than `outer_precedence`."""
    tokens.evaluation_steps += 1
    tokens.charge_steps(2)
    with tokens:
        first: Node
        if tokens.current in ("-", "+", "!", "~"):
            first = CallNode(tokens.pop_token(), (parse_expression(tokens, _UNARY_PRECEDENCE),))
        else:
            first = _parse_atom(tokens)
            if tokens.accept_token("**"):
                first = ChainNode(first, (("**", parse_expression(tokens, _UNARY_PRECEDENCE)),))
        operations = []
        while (precedence := _BINARY_PRECEDENCE.get(tokens.current, 0)) > outer_precedence:
            operations.append((tokens.pop_token(), parse_expression(tokens, precedence)))
        tokens.evaluation_steps += len(operations) // 2
        return ChainNode(first, _group_long_sum(operations)) if operations else first
