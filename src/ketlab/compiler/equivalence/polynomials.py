"""Expand symbolic angles into monomial terms, in exact arithmetic."""

import itertools
from collections import Counter
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from ketlab.circuit.angles import Angle, Expression, Symbol
from ketlab.runtime.context import ExecutionContext

# Sorted factors, repeated for a power: a symbol's name, or the index of an unexpanded product.
Monomial: TypeAlias = tuple[str | int, ...]

_MAX_PRODUCT_TERMS = 4096
_MAX_COEFFICIENT_BITS = 8192


class MonomialTerm(NamedTuple):
    """A monomial with an exact coefficient."""

    monomial: Monomial
    coefficient: Fraction


def _count_coefficient_bits(terms: Counter[MonomialTerm]) -> int:
    bit_counts = (
        coefficient.numerator.bit_length() + coefficient.denominator.bit_length()
        for _, coefficient in terms
    )
    return max(bit_counts, default=0)


class PolynomialExpander:
    """Expands angles into sums of terms.

    Like terms merge only if their coefficients are equal, so 1e20*t + t keeps both scales.
    """

    def __init__(self, context: ExecutionContext) -> None:
        self._context = context
        self._unexpanded_products: dict[Expression, int] = {}

    def expand_angle(self, angle: Angle) -> list[MonomialTerm]:
        """Return nonzero terms whose sum is `angle`. A constant has the empty monomial."""
        return [
            MonomialTerm(monomial, coefficient * count)
            for (monomial, coefficient), count in self._count_terms(angle).items()
        ]

    def _count_terms(self, angle: Angle) -> Counter[MonomialTerm]:
        if isinstance(angle, Symbol):
            return Counter([MonomialTerm((angle.name,), Fraction(1))])
        if not isinstance(angle, Expression):
            assert isinstance(angle, int | float)
            return Counter([MonomialTerm((), Fraction(angle))] if angle else [])
        operands = [self._count_terms(argument) for argument in angle.args]
        if angle.operator == "mul":
            return self._multiply_terms(angle, *operands)
        if angle.operator in ("neg", "sub"):
            operands[-1] = Counter(
                {
                    MonomialTerm(monomial, -coefficient): count
                    for (monomial, coefficient), count in operands[-1].items()
                }
            )
        return sum(operands, Counter())

    def _multiply_terms(
        self, product: Expression, left: Counter[MonomialTerm], right: Counter[MonomialTerm]
    ) -> Counter[MonomialTerm]:
        bit_count = _count_coefficient_bits(left) + _count_coefficient_bits(right)
        if len(left) * len(right) > _MAX_PRODUCT_TERMS or bit_count > _MAX_COEFFICIENT_BITS:
            index = self._unexpanded_products.setdefault(product, len(self._unexpanded_products))
            return Counter([MonomialTerm((index,), Fraction(1))])
        terms: Counter[MonomialTerm] = Counter()
        term_pairs = self._context.iterate_with_checks(
            itertools.product(left.items(), right.items())
        )
        for (first, first_count), (second, second_count) in term_pairs:
            monomial = tuple(sorted(first.monomial + second.monomial, key=repr))
            coefficient = first.coefficient * second.coefficient
            terms[MonomialTerm(monomial, coefficient)] += first_count * second_count
        return terms
