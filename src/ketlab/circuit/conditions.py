"""Conditions on classical bits, in disjunctive normal form.

A literal is a (bit, value) pair. A clause is a sorted tuple of literals that must all hold. A
condition is a tuple of clauses of which one must hold. Clauses are mutually exclusive, so a format
with only a plain `if` can repeat the instruction once for each.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ketlab.errors import LimitExceededError

Clause: TypeAlias = tuple[tuple[int, int], ...]
Condition: TypeAlias = tuple[Clause, ...]
StepCharger: TypeAlias = Callable[[int], None]
"""Receives the step count of work as it is done, and may raise to stop it."""

ALWAYS: Condition = ((),)
NEVER: Condition = ()
MAX_LITERALS = 16_384


def count_literals(condition: Condition) -> int:
    """Return the number of literals in all clauses."""
    return sum(map(len, condition))


def _check_literal_count(literal_count: int) -> None:
    if literal_count > MAX_LITERALS:
        raise LimitExceededError(
            f"The condition expands to more than {MAX_LITERALS} bit tests. Simplify it."
        )


def get_condition_bits(condition: Condition) -> set[int]:
    """Return the classical bits that `condition` reads."""
    return {bit for clause in condition for bit, _ in clause}


def ignore_steps(steps: int) -> None:
    """Charge nothing: for work that is already charged, or whose size no caller controls."""


def and_conditions(
    first: Condition, second: Condition, charge_steps: StepCharger = ignore_steps
) -> Condition:
    """Return `first and second`."""
    max_literal_count = count_literals(first) * len(second) + count_literals(second) * len(first)
    _check_literal_count(max_literal_count)
    charge_steps(max_literal_count // 4)
    # A clause that requires both values of a bit is dropped.
    merged = (sorted({*a, *b}) for a in first for b in second)
    return tuple(tuple(clause) for clause in merged if len(dict(clause)) == len(clause))


def _subtract_clause(clause: Clause, removed: Clause) -> Iterator[Clause]:
    """Yield `clause and not removed`, split by the first literal of `removed` that fails."""
    required = set(clause)
    undecided = [literal for literal in removed if literal not in required]
    _check_literal_count(len(undecided) * (len(clause) + len(undecided) // 2))
    for index, (bit, value) in enumerate(undecided):
        yield tuple(sorted((*clause, *undecided[:index], (bit, 1 - value))))


def _subtract_condition(
    condition: Condition, removed: Condition, charge_steps: StepCharger
) -> Condition:
    """Return `condition and not removed`."""
    for removed_clause in removed:
        negated_literals = {(bit, 1 - value) for bit, value in removed_clause}
        charge_steps(1 + (len(removed_clause) + count_literals(condition)) // 24 + len(condition))
        clauses: list[Clause] = []
        literal_count = 0
        for clause in condition:
            if negated_literals.isdisjoint(clause):
                remainder = tuple(_subtract_clause(clause, removed_clause))
                charge_steps(8 + (len(removed_clause) + count_literals(remainder)) // 4)
            else:
                remainder = (clause,)
            clauses += remainder
            literal_count += count_literals(remainder)
            _check_literal_count(literal_count)
        condition = tuple(clauses)
    return condition


def negate_condition(condition: Condition, charge_steps: StepCharger = ignore_steps) -> Condition:
    """Return `not condition`."""
    return _subtract_condition(ALWAYS, condition, charge_steps)


def or_conditions(
    first: Condition, second: Condition, charge_steps: StepCharger = ignore_steps
) -> Condition:
    """Return `first or second`, with mutually exclusive clauses."""
    result = first + _subtract_condition(second, first, charge_steps)
    _check_literal_count(count_literals(result))
    return result


def build_equality(bits: Sequence[int], value: int) -> Condition:
    """Return the condition that `bits`, least significant first, equal `value`."""
    if value < 0 or value >> len(bits):
        return NEVER
    return (tuple(sorted((bit, (value >> k) & 1) for k, bit in enumerate(bits))),)


def build_less_than(bits: Sequence[int], value: int) -> Condition:
    """Return the condition that `bits`, least significant first, are less than `value`."""
    if value <= 0:
        return NEVER
    if value >> len(bits):
        return ALWAYS
    _check_literal_count(len(bits) * value.bit_count() // 2)
    # A smaller number equals `value` above one of its set bits, and has a zero in that bit.
    set_bits = (k for k in range(len(bits)) if (value >> k) & 1)
    return tuple(build_equality(bits[k:], (value >> k) ^ 1)[0] for k in set_bits)
