"""Evaluate expressions to numbers, symbolic angles, qubits, bits, or conditions on bits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from ketlab.circuit import angles, conditions
from ketlab.circuit.angles import Angle, Symbolic
from ketlab.circuit.conditions import (
    ALWAYS,
    NEVER,
    Condition,
    StepCharger,
    and_conditions,
    negate_condition,
    or_conditions,
)
from ketlab.errors import InvalidInputError, UnsupportedError, format_value, suggest_names
from ketlab.formats.parse_budget import StepBudget
from ketlab.formats.qasm.expressions import (
    CallNode,
    NameNode,
    Node,
    RangeNode,
    SetNode,
    parse_expression,
)
from ketlab.formats.qasm.lexer import TokenStream
from ketlab.runtime.context import ExecutionContext


@dataclass(slots=True)
class QubitsValue:
    """The wires of a register, a slice, or (if `is_scalar`) one qubit."""

    indices: Sequence[int]
    is_scalar: bool = False


@dataclass(slots=True)
class BitsValue:
    """The classical bits of a register, a slice, or (if `is_scalar`) one bit."""

    indices: Sequence[int]
    is_scalar: bool = False


@dataclass(slots=True)
class ConditionValue:
    """A Boolean that depends on measured bits."""

    condition: Condition


Value: TypeAlias = Angle | QubitsValue | BitsValue | ConditionValue
Scope: TypeAlias = Mapping[str, Value]

CONSTANTS: dict[str, Value] = {
    "pi": math.pi,
    "π": math.pi,
    "tau": math.tau,
    "τ": math.tau,
    "euler": math.e,
    "ℇ": math.e,
    "true": 1,
    "false": 0,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sin": math.sin,
    "cos": math.cos,
    "tan": math.tan,
    "exp": math.exp,
    "sqrt": math.sqrt,
    "asin": math.asin,
    "acos": math.acos,
    "atan": math.atan,
    "ln": math.log,
    "log": math.log,
    "arcsin": math.asin,
    "arccos": math.acos,
    "arctan": math.atan,
    "abs": abs,
    "floor": math.floor,
    "ceiling": math.ceil,
    "mod": operator.mod,
    "pow": math.pow,
    "int": int,
    "uint": int,
    "float": float,
    "bool": lambda value: int(bool(value)),
    "angle": lambda value: value % math.tau,
    "-": operator.neg,
    "+": operator.pos,
    "!": lambda value: int(not value),
}
_BINARY_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
    "**": math.pow,
    "&": operator.and_,
    "|": operator.or_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    "&&": lambda left, right: bool(left and right),
    "||": lambda left, right: bool(left or right),
}
_NUMBER_TYPES = (int, float)
_MEASURED_TYPES = (BitsValue, ConditionValue)
_SWAPPED_COMPARISONS = {"<": ">", ">": "<", "<=": ">=", ">=": "<=", "==": "==", "!=": "!="}
_NOT_POLYNOMIAL_MESSAGE = (
    "Symbols may only be added, subtracted, multiplied, raised to an integer power, "
    "and divided by a number."
)


def _compute_finite(label: str, function: Callable[..., Any], *args: Any) -> float:
    """Return `function(*args)`, which must be finite and real. Errors call it `label`."""
    try:
        for arg in args:
            float(arg)  # rejects non-numbers, and integers so long that arithmetic is slow
        result: float = +function(*args)  # converts a bool to 0 or 1
        if not math.isfinite(result):
            angles.require_valid_angle(result)
    except (ArithmeticError, ValueError, TypeError):
        if any(isinstance(arg, QubitsValue | BitsValue | ConditionValue) for arg in args):
            raise UnsupportedError(
                f"{label} cannot be applied to qubits or measured bits here."
            ) from None
        raise InvalidInputError(
            f"{label} has no finite real value for {format_value(list(args))}."
        ) from None
    return result


def _apply_symbolic_operator(token: str, left: Any, right: Any, charge_steps: StepCharger) -> Angle:
    """Apply the operator `token` to two values, at least one of which is symbolic."""
    other = right if isinstance(left, Symbolic) else left
    if not isinstance(other, Symbolic):
        _compute_finite(token, operator.pos, other)  # the expression stores it, so check it now
    if token == "**" and right in range(1, angles.MAX_DEPTH):
        charge_steps(2 * int(right))
        return angles.require_valid_angle(reduce(operator.mul, [left] * int(right)))
    if token == "/" and not isinstance(right, Symbolic):
        token = "*"
        right = _compute_finite("/", operator.truediv, 1, right)
    if token not in ("+", "-", "*"):
        raise UnsupportedError(_NOT_POLYNOMIAL_MESSAGE)
    charge_steps(6)
    return angles.require_valid_angle(_BINARY_OPERATORS[token](left, right))


def to_condition(value: Value, charge_steps: StepCharger) -> Condition:
    """Return the condition under which `value` is nonzero."""
    if isinstance(value, ConditionValue):
        return value.condition
    if isinstance(value, BitsValue):
        return negate_condition(conditions.build_equality(value.indices, 0), charge_steps)
    if isinstance(value, Symbolic | QubitsValue):
        raise UnsupportedError("A condition may test only measured bits and constants.")
    return ALWAYS if value else NEVER


def _build_comparison(
    token: str, bits: Sequence[int], value: int, charge_steps: StepCharger
) -> Condition:
    if token in ("==", "!="):
        condition = conditions.build_equality(bits, value)
    else:
        upper_bound = value + 1 if token in ("<=", ">") else value
        condition = conditions.build_less_than(bits, upper_bound)
    return negate_condition(condition, charge_steps) if token in ("!=", ">", ">=") else condition


def _is_boolean(value: Value) -> bool:
    if isinstance(value, BitsValue):
        return len(value.indices) == 1
    return isinstance(value, ConditionValue) or value in (0, 1)


def _build_condition(token: str, left: Value, right: Value, charge_steps: StepCharger) -> Condition:
    """Apply the operator `token` to two values, at least one of which depends on measured bits."""
    if isinstance(right, BitsValue) and isinstance(left, int) and token in _SWAPPED_COMPARISONS:
        return _build_comparison(_SWAPPED_COMPARISONS[token], right.indices, left, charge_steps)
    if isinstance(left, BitsValue) and isinstance(right, int) and token in _SWAPPED_COMPARISONS:
        return _build_comparison(token, left.indices, right, charge_steps)
    are_boolean = _is_boolean(left) and _is_boolean(right)
    if not (token in ("&&", "||") or (are_boolean and token in ("&", "|", "^", "==", "!="))):
        raise UnsupportedError(
            f"Measured bits cannot be used with {token}. Compare them with an integer."
        )
    first = to_condition(left, charge_steps)
    second = to_condition(right, charge_steps)
    if token in ("&", "&&"):
        return and_conditions(first, second, charge_steps)
    if token in ("|", "||"):
        return or_conditions(first, second, charge_steps)
    if token != "==":  # a != b and a ^ b both equal a == !b
        second = negate_condition(second, charge_steps)
    both_false = and_conditions(
        negate_condition(first, charge_steps), negate_condition(second, charge_steps), charge_steps
    )
    return and_conditions(first, second, charge_steps) + both_false


class ExpressionEvaluator:
    """Evaluates the expressions of one program, and owns the program's step budget."""

    def __init__(self, version: int, context: ExecutionContext) -> None:
        self.version = version
        self.budget = StepBudget(context)
        self.charge_steps = self.budget.charge_steps
        self.formula_cache: dict[str, Value] = {}
        self._context = context

    def evaluate_node(self, node: Node, scope: Scope, *, integer_division: bool = False) -> Value:
        """Return the value of `node`. With `integer_division`, int / int rounds toward zero."""
        if isinstance(node, _NUMBER_TYPES):
            return node
        if isinstance(node, NameNode):
            return self._evaluate_name(node, scope)
        if isinstance(node, CallNode):
            args = [
                self.evaluate_node(arg, scope, integer_division=integer_division)
                for arg in node.args
            ]
            return self._apply_function(node.function, args)
        result = self.evaluate_node(node.first, scope, integer_division=integer_division)
        for token, operand in node.operations:
            right = self.evaluate_node(operand, scope, integer_division=integer_division)
            result = self._apply_operator(token, result, right, integer_division)
        return result

    def evaluate_angle(self, node: Node, scope: Scope) -> Angle:
        """Return the value of `node` as a finite float or a symbolic angle."""
        return self._to_angle(self.evaluate_node(node, scope))

    def evaluate_formula(self, text: str, scope: Scope) -> Angle:
        """Parse and evaluate the angle `text`. The value is stored in `formula_cache`."""
        if text not in self.formula_cache:
            tokens = TokenStream(text, self.version, self.charge_steps)
            node = parse_expression(tokens)
            if tokens.current:
                raise tokens.create_syntax_error("the end of the angle")
            self.charge_steps(6 + tokens.evaluation_steps)
            self.formula_cache[text] = self.evaluate_node(node, scope)
        return self._to_angle(self.formula_cache[text])

    def _to_angle(self, value: Value) -> Angle:
        if type(value) is float and math.isfinite(value):
            return value
        if isinstance(value, Symbolic):
            self.charge_steps(value.size)
            return value
        return _compute_finite("An angle", float, value)

    def evaluate_integer(self, node: Node, scope: Scope, label: str) -> int:
        """Return the value of `node`, which must be an integer. Errors call it `label`."""
        if type(node) is int:
            return node
        value = self.evaluate_node(node, scope, integer_division=True)
        if not isinstance(value, int) and not (isinstance(value, float) and value.is_integer()):
            raise InvalidInputError(f"{label} must be a constant integer.")
        return int(value)

    def evaluate_range(
        self, node: RangeNode, scope: Scope, register_size: int | None = None
    ) -> range:
        """Return the values of a loop, or the indices of a slice if `register_size` is given."""
        step = 1 if node.step is None else self.evaluate_integer(node.step, scope, "A step")
        if step == 0 or (register_size is None and None in (node.start, node.stop)):
            raise InvalidInputError(
                "A range needs both ends and a step that is not 0, as in [0:2:10]."
            )
        start, stop = (0, -1) if step > 0 else (-1, 0)
        if node.start is not None:
            start = self.evaluate_integer(node.start, scope, "The end of a range")
        if node.stop is not None:
            stop = self.evaluate_integer(node.stop, scope, "The end of a range")
        if register_size is not None:
            start = self._normalize_index(start, register_size)
            stop = self._normalize_index(stop, register_size)
        self.charge_steps(4 + max((stop - start) // step, 0))
        return range(start, stop + (1 if step > 0 else -1), step)

    def _normalize_index(self, index: int, register_size: int) -> int:
        """Return the non-negative form of `index`. Only version 3 has negative indices."""
        min_index = -register_size if self.version == 3 else 0
        if not min_index <= index < register_size:
            raise InvalidInputError(
                f"The index {format_value(index)} is outside a register of size {register_size}."
            )
        return index % register_size

    def _evaluate_name(self, node: NameNode, scope: Scope) -> Value:
        name, selector = node
        try:
            value = scope[name]
        except KeyError:
            raise InvalidInputError(
                f"{format_value(name)} is not declared.{suggest_names(name, scope)} "
                "Declare it before this line."
            ) from None
        if selector is None:
            return value
        if not isinstance(value, (QubitsValue, BitsValue)) or (
            value.is_scalar and isinstance(value, QubitsValue)
        ):
            raise InvalidInputError(
                f"{format_value(name)} is not a register, so it takes no index."
            )
        register_size = len(value.indices)
        if isinstance(selector, RangeNode):
            span = self.evaluate_range(selector, scope, register_size)
            if not span:
                stop = span.stop - (1 if span.step > 0 else -1)
                raise InvalidInputError(
                    f"The slice of {format_value(name)} from {span.start} to {stop} with step "
                    f"{span.step} is empty. To reverse the direction, write "
                    f"[{span.start}:{-span.step}:{stop}]."
                )
            return type(value)([value.indices[index] for index in span])
        if isinstance(selector, SetNode):
            if not selector.items:
                raise InvalidInputError(
                    f"The index set of {format_value(name)} is empty. List an index."
                )
            indices = [self.evaluate_integer(item, scope, "An index") for item in selector.items]
            return type(value)(
                [value.indices[self._normalize_index(index, register_size)] for index in indices]
            )
        index = self.evaluate_integer(selector, scope, "An index")
        return type(value)((value.indices[self._normalize_index(index, register_size)],), True)

    def _apply_function(self, name: str, args: list[Value]) -> Value:
        self.charge_steps(3)
        if len(args) == 1 and isinstance(args[0], _MEASURED_TYPES):
            if name in ("int", "uint", "bit"):
                return args[0]
            if name in ("bool", "!") or (name == "~" and getattr(args[0], "is_scalar", True)):
                condition = to_condition(args[0], self.charge_steps)
                if name != "bool":
                    condition = negate_condition(condition, self.charge_steps)
                return ConditionValue(condition)
        if name not in FUNCTIONS:
            raise InvalidInputError(
                f"{format_value(name)} is not a function.{suggest_names(name, FUNCTIONS)}"
            )
        if any(isinstance(arg, Symbolic) for arg in args):
            if name in ("float", "angle", "+") and len(args) == 1:
                return args[0]
            if name != "-" or len(args) > 1:
                raise UnsupportedError(_NOT_POLYNOMIAL_MESSAGE)
            self.charge_steps(2)
            return angles.require_valid_angle(FUNCTIONS["-"](*args))
        return _compute_finite(name, FUNCTIONS[name], *args)

    def _apply_operator(
        self, token: str, left: Value, right: Value, integer_division: bool
    ) -> Value:
        if not (isinstance(left, _NUMBER_TYPES) and isinstance(right, _NUMBER_TYPES)):
            if isinstance(left, _MEASURED_TYPES) or isinstance(right, _MEASURED_TYPES):
                condition = _build_condition(token, left, right, self.charge_steps)
                self.charge_steps(6 + conditions.count_literals(condition))
                return ConditionValue(condition)
            if token != "^" and (isinstance(left, Symbolic) or isinstance(right, Symbolic)):
                return _apply_symbolic_operator(token, left, right, self.charge_steps)
        if token == "^":
            raise InvalidInputError("In OpenQASM 3, ^ is not a power. Write ** instead.")
        result = _compute_finite(token, _BINARY_OPERATORS[token], left, right)
        if token in ("/", "**") and isinstance(left, int) and isinstance(right, int):
            if integer_division or float(result).is_integer():
                return int(result)
            if self.version == 3 and token == "/":
                self._context.add_warning(
                    "Integers were divided as real numbers: 1/2 is 0.5, where Qiskit reads 0."
                )
        return result
