"""Choose the angle values at which two symbolic circuits are compared.

A miter's entries are sums of exp(i * polynomial), and these exponentials are linearly independent.
So two circuits agree for all symbol values if and only if they agree with each monomial replaced by
an independent variable. A *generic sample* draws those variables, each at its own scale, which
exercises every term of every angle. It need not correspond to any symbol values, so a difference is
reported only once a *witness sample*, which does, reproduces it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from random import Random
from typing import TypeAlias

from ketlab.circuit.angles import Angle, Symbolic, evaluate_angle, iterate_symbols
from ketlab.circuit.model import Op
from ketlab.compiler.equivalence.polynomials import Monomial, MonomialTerm, PolynomialExpander
from ketlab.errors import InvalidInputError
from ketlab.runtime.context import ExecutionContext

AngleValues: TypeAlias = Mapping[Angle, float]

PERIOD_IN_PI = 4  # of every gate, in each parameter
# A generic sample rotates a variable's largest term by 2^19 to 2^21 radians. That exposes a
# relative difference of 1e-9 in its coefficient, while rounding errors stay under the tolerance.
_AMPLIFICATION_BITS = 19
# log2 of the largest rotation in successive witness samples.
_WITNESS_LOG_ANGLES = (0, 10, 20, 28)
_MAX_TARGETED_SAMPLES = 12
# Summed over angles. Above it, rounding alone could make equivalent circuits differ.
_MAX_UNMATCHED_RADIANS = 1e10
_MAX_LOG_FLOAT = 1000  # log2 of the largest symbol value, within the range of a float


def _get_log_magnitude(coefficient: Fraction) -> float:
    """Return log2 of the absolute value, which may be outside the range of a float."""
    return math.log2(abs(coefficient.numerator)) - math.log2(coefficient.denominator)


def _split_scales(exponents: Sequence[int]) -> list[Sequence[int]]:
    """Split sorted exponents at their widest gaps, until no part exceeds _AMPLIFICATION_BITS."""
    pending_parts = [exponents]
    parts = []
    while pending_parts:
        part = pending_parts.pop()
        if part[-1] - part[0] <= _AMPLIFICATION_BITS:
            parts.append(part)
        else:
            split_index = max(range(1, len(part)), key=lambda index: part[index] - part[index - 1])
            pending_parts += [part[:split_index], part[split_index:]]
    return parts


def _count_symbolic_angles(ops: Iterable[Op]) -> Counter[Angle]:
    return Counter(angle for op in ops for angle in op.params if isinstance(angle, Symbolic))


def bind_angles(ops: Sequence[Op], angles: AngleValues) -> list[Op]:
    """Return `ops` with each symbolic angle replaced by its value in `angles`."""

    def bind_angle(angle: Angle) -> Angle:
        return angles[angle] if isinstance(angle, Symbolic) else angle

    return [
        op._replace(params=tuple(map(bind_angle, op.params))) if op.is_symbolic else op
        for op in ops
    ]


class AngleSampler:
    """Draws seeded samples of the symbolic angles of two lists of gates."""

    def __init__(
        self, circuit: Sequence[Op], other: Sequence[Op], context: ExecutionContext
    ) -> None:
        self._context = context
        self._rng = Random(0)
        circuit_counts = _count_symbolic_angles(context.iterate_with_checks(circuit))
        other_counts = _count_symbolic_angles(context.iterate_with_checks(other))
        self._unmatched_angles = (circuit_counts - other_counts) + (other_counts - circuit_counts)
        expander = PolynomialExpander(context)
        self._terms = {
            angle: expander.expand_angle(angle)
            for angle in context.iterate_with_checks(circuit_counts + other_counts)
        }
        exponent_sets: dict[Monomial, set[int]] = defaultdict(set)
        for terms in context.iterate_with_checks(self._terms.values()):
            for monomial, coefficient in terms:
                if monomial:
                    exponent_sets[monomial].add(math.floor(_get_log_magnitude(coefficient)))
        self._exponents = {
            monomial: sorted(exponents) for monomial, exponents in exponent_sets.items()
        }

    @property
    def has_symbols(self) -> bool:
        """Whether either gate list has a symbolic angle."""
        return bool(self._terms)

    @property
    def has_multiple_scales(self) -> bool:
        """Whether amplifying some monomial's smallest term also exposes its largest's rounding."""
        return any(len(_split_scales(exponents)) > 1 for exponents in self._exponents.values())

    def draw_generic_sample(self, *, split_scales: bool = False) -> AngleValues:
        """Return angles in which every term rotates by about a radian or more.

        With `split_scales`, terms of one monomial at distant scales get independent variables too.
        Agreement is then still sufficient for equivalence, but no longer necessary.
        """
        variables: dict[tuple[Monomial, int], Fraction] = {}  # in units of π
        for monomial, exponents in self._context.iterate_with_checks(self._exponents.items()):
            for part in _split_scales(exponents) if split_scales else [exponents]:
                variable = self._draw_variable(part[0], part[-1])
                variables.update({(monomial, exponent): variable for exponent in part})
        angles = {}
        for angle, terms in self._context.iterate_with_checks(self._terms.items()):
            angle_in_pi = Fraction(0)
            for monomial, coefficient in terms:
                if monomial:
                    exponent = math.floor(_get_log_magnitude(coefficient))
                    angle_in_pi += coefficient * variables[monomial, exponent]
                else:
                    angle_in_pi += coefficient / Fraction(math.pi)
            angles[angle] = math.pi * float(angle_in_pi % PERIOD_IN_PI)
        return angles

    def _draw_variable(self, min_exponent: int, max_exponent: int) -> Fraction:
        # With fewer random bits, the largest term would be a multiple of the period.
        bit_count = 64 + max_exponent - min_exponent
        mantissa = 1 + Fraction(self._rng.getrandbits(bit_count), 1 << bit_count)
        exponent = max(_AMPLIFICATION_BITS - max_exponent, -min_exponent) - 2
        return mantissa * Fraction(2) ** exponent

    def draw_witness_samples(self) -> Iterator[tuple[dict[str, float], AngleValues]]:
        """Yield symbol values with the angles that they bind to, smallest rotations first."""
        for log_values in self._choose_log_values():
            if any(abs(log_value) > _MAX_LOG_FLOAT for log_value in log_values.values()):
                continue
            if self._sum_unmatched_magnitudes(log_values) > _MAX_UNMATCHED_RADIANS:
                continue
            values = {name: 2.0**log_value for name, log_value in log_values.items()}
            try:
                angles = {
                    angle: evaluate_angle(angle, values)
                    for angle in self._context.iterate_with_checks(self._terms)
                }
            except InvalidInputError:  # an angle overflows
                continue
            yield values, angles

    def _get_symbol_terms(self, angles: Iterable[Angle]) -> list[MonomialTerm]:
        """Return the distinct terms that are a product of one or more symbols."""
        terms = (
            term
            for angle in self._context.iterate_with_checks(angles)
            for term in self._terms[angle]
        )
        return [
            term
            for term in dict.fromkeys(terms)
            if term.monomial and all(isinstance(factor, str) for factor in term.monomial)
        ]

    def _sum_unmatched_magnitudes(self, log_values: Mapping[str, float]) -> float:
        """Return the total magnitude, in radians, of the angles that only one circuit has.

        An angle that both circuits have is rounded identically in both, whatever its magnitude.
        """
        total_radians = 0.0
        for angle, count in self._context.iterate_with_checks(self._unmatched_angles.items()):
            for term in self._terms[angle]:
                if not all(isinstance(factor, str) for factor in term.monomial):
                    return math.inf
                total_radians += count * 2.0 ** min(_get_log_rotation(term, log_values), 64)
        return total_radians

    def _choose_log_values(self) -> Iterator[dict[str, float]]:
        """Yield log2 of each symbol: first scaled by the largest terms, then by single terms."""
        names = sorted({name for angle in self._terms for name in iterate_symbols(angle)})
        terms = self._get_symbol_terms(self._terms)
        samples = []
        for log_angle in _WITNESS_LOG_ANGLES:
            samples.append(self._scale_symbols(names, terms, log_angle))
            yield samples[-1]
        targets = dict.fromkeys([*self._get_symbol_terms(self._unmatched_angles), *terms])
        for term in self._context.iterate_with_checks(targets):
            if len(samples) == len(_WITNESS_LOG_ANGLES) + _MAX_TARGETED_SAMPLES:
                return
            if any(-4 < _get_log_rotation(term, sample) < 24 for sample in samples):
                continue
            shift = -_get_log_rotation(term, samples[0]) / len(term.monomial)
            samples.append(
                {
                    name: log_value + shift if name in term.monomial else log_value
                    for name, log_value in samples[0].items()
                }
            )
            yield samples[-1]

    def _scale_symbols(
        self, names: Sequence[str], terms: Sequence[MonomialTerm], log_angle: float
    ) -> dict[str, float]:
        """Scale each symbol so that its largest term rotates by about 2^`log_angle` radians."""
        terms_by_symbol: dict[str | int, list[MonomialTerm]] = defaultdict(list)
        for term in self._context.iterate_with_checks(terms):
            for factor in set(term.monomial):
                terms_by_symbol[factor].append(term)
        log_values = dict.fromkeys(names, 0.0)
        # The first pass lowers every term to the bound; the second raises those far below it.
        for name in self._context.iterate_with_checks([*names, *names]):
            target = log_angle + self._rng.uniform(-1, 1)
            shifts = (
                (target - _get_log_rotation(term, log_values)) / term.monomial.count(name)
                for term in self._context.iterate_with_checks(terms_by_symbol[name])
            )
            log_values[name] += min(shifts, default=0.0)
        return log_values


def _get_log_rotation(term: MonomialTerm, log_values: Mapping[str, float]) -> float:
    """Return log2 of the magnitude of `term`, given log2 of each symbol."""
    log_monomial = sum(log_values[str(factor)] for factor in term.monomial)
    return _get_log_magnitude(term.coefficient) + log_monomial
