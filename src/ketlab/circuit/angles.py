"""Gate angles: numbers, symbols, and polynomial expressions of them."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ketlab.errors import InvalidInputError, LimitExceededError

MAX_DEPTH = 32
MAX_SIZE = 4096

OPERATORS: dict[str, Callable[..., Angle]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}

# The infix text and precedence of each binary operator. A negative operand has precedence 0.
_INFIX_OPERATORS = {"add": (" + ", 1), "sub": (" - ", 1), "mul": ("*", 2)}
_ATOM_PRECEDENCE = 3


class Symbolic:
    """An angle that contains a symbol. Arithmetic on it builds an Expression."""

    __slots__ = ()
    depth = 0
    size = 1

    def __add__(self, other: Angle) -> Angle:
        return self if other == 0 else Expression("add", (self, other))

    def __radd__(self, other: float) -> Angle:
        return self if other == 0 else Expression("add", (other, self))

    def __sub__(self, other: Angle) -> Angle:
        return self if other == 0 else Expression("sub", (self, other))

    def __rsub__(self, other: float) -> Angle:
        return Expression("sub", (other, self))

    def __mul__(self, other: Angle) -> Angle:
        return self if other == 1 else Expression("mul", (self, other))

    def __rmul__(self, other: float) -> Angle:
        return self if other == 1 else Expression("mul", (other, self))

    def __neg__(self) -> Angle:
        return Expression("neg", (self,))


Angle: TypeAlias = float | Symbolic


@dataclass(frozen=True, slots=True)
class Symbol(Symbolic):
    """A named parameter."""

    name: str


@dataclass(frozen=True, slots=True)
class Expression(Symbolic):
    """An operator of OPERATORS applied to angles. `size` counts its symbolic nodes."""

    operator: str
    args: tuple[Angle, ...]
    depth: int = field(init=False, compare=False)
    size: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        depth = size = 0
        for arg in self.args:
            if isinstance(arg, Symbolic):
                depth = max(depth, arg.depth)
                size += arg.size
        object.__setattr__(self, "depth", 1 + depth)
        object.__setattr__(self, "size", 1 + size)


def is_within_limits(angle: Angle) -> bool:
    """Return True if `angle` is finite, or an expression small enough for the readers to accept."""
    if isinstance(angle, Symbolic):
        return angle.depth <= MAX_DEPTH and angle.size <= MAX_SIZE
    return math.isfinite(angle)


def require_valid_angle(angle: Angle) -> Angle:
    """Return `angle` if it passes `is_within_limits`, and raise otherwise."""
    if is_within_limits(angle):
        return angle
    if isinstance(angle, Symbolic):
        raise LimitExceededError(
            f"An angle expression has depth {angle.depth} and {angle.size} nodes; the limits are "
            f"{MAX_DEPTH} and {MAX_SIZE}. Simplify it."
        )
    raise InvalidInputError(
        "An angle evaluates to a value that is not finite. Use smaller numbers."
    )


def iterate_symbols(angle: Angle) -> Iterator[str]:
    """Yield the name of each occurrence of a symbol in `angle`."""
    if isinstance(angle, Symbol):
        yield angle.name
    elif isinstance(angle, Expression):
        for arg in angle.args:
            yield from iterate_symbols(arg)


def evaluate_angle(angle: Angle, values: Mapping[str, float]) -> float:
    """Return the value of `angle`, with `values` by symbol name."""
    if isinstance(angle, Symbol):
        return values[angle.name]
    if isinstance(angle, Expression):
        operands = (evaluate_angle(arg, values) for arg in angle.args)
        return require_numeric(require_valid_angle(OPERATORS[angle.operator](*operands)))
    return require_numeric(angle)


def substitute_symbols(angle: Angle, values: Mapping[str, float]) -> Angle:
    """Return `angle` with the symbols in `values` replaced, and the others kept."""
    if isinstance(angle, Symbol):
        return values.get(angle.name, angle)
    if isinstance(angle, Expression):
        operands = (substitute_symbols(arg, values) for arg in angle.args)
        return require_valid_angle(OPERATORS[angle.operator](*operands))
    return require_numeric(angle)


def require_numeric(angle: Angle) -> float:
    """Return an angle that is known to contain no symbol, as a float."""
    assert not isinstance(angle, Symbolic)
    return float(angle)


def to_linear_form(angle: Angle) -> dict[Symbolic | None, float]:
    """Return the coefficient of each symbol, and the constant under the key None.

    A product of symbols is one opaque key.
    """
    if not isinstance(angle, Symbolic):
        return {None: angle}
    parts: list[tuple[float, Angle]]
    match angle:
        case Expression("neg", (a,)):
            parts = [(-1, a)]
        case Expression("add" | "sub" as name, (a, b)):
            parts = [(1, a), (1 if name == "add" else -1, b)]
        case Expression("mul", (int() | float() as factor, a) | (a, int() | float() as factor)):
            parts = [(float(factor), a)]
        case _:
            return {angle: 1.0}
    form: dict[Symbolic | None, float] = defaultdict(float)
    for factor, part in parts:
        for key, weight in to_linear_form(part).items():
            form[key] += factor * weight
    return form


def cancel_symbols(angle: Angle) -> Angle:
    """Return the constant value of `angle` if its symbols cancel, as in a - a, else `angle`."""
    if not isinstance(angle, Expression):
        return angle
    form = to_linear_form(angle)
    constant = form.pop(None, 0.0)
    return angle if any(form.values()) else constant


def format_infix(
    angle: Angle, format_number: Callable[[float], str], format_symbol: Callable[[str], str]
) -> str:
    """Return `angle` as a formula, with parentheses only where precedence requires them."""

    def format_node(node: Angle, min_precedence: int) -> str:
        if isinstance(node, Symbol):
            return format_symbol(node.name)
        if not isinstance(node, Expression):
            value = require_numeric(node)
            text = format_number(value)
            precedence = _ATOM_PRECEDENCE if value >= 0 else 0
        elif node.operator == "neg":
            text = "-" + format_node(node.args[0], _ATOM_PRECEDENCE)
            precedence = 0
        else:
            sign, precedence = _INFIX_OPERATORS[node.operator]
            left, right = node.args
            text = format_node(left, precedence) + sign + format_node(right, precedence + 1)
        return f"({text})" if precedence < min_precedence else text

    return format_node(angle, 0)
