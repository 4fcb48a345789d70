"""Validate the `probability` map of a result, allowing for its rounding."""

import math
from decimal import Decimal
from typing import NamedTuple

from ketlab import validation
from ketlab.errors import InvalidInputError, format_value

FLOAT_TOLERANCE = 1e-6
_MAX_ROUNDING_ERROR = 0.005  # of one value: 0.7 is read as 0.70, not as a rounded 0.74
_MAX_SUM_ERROR = 0.02


class PlatformProbabilities(NamedTuple):
    """The validated probabilities that Tianyan reports for a job."""

    by_outcome: dict[str, float]
    rounding_error: float  # an upper bound for any one value, inferred from the digits given


def _estimate_rounding_errors(probabilities: list[float]) -> list[float]:
    """Bound each value's error, whether it was rounded to decimal places or significant digits."""
    decimals = [Decimal(repr(probability)).normalize() for probability in probabilities]
    digit_counts = [len(decimal.as_tuple().digits) for decimal in decimals]
    exponents = [decimal.adjusted() if decimal else -400 for decimal in decimals]
    min_exponent = min(int(decimal.as_tuple().exponent) for decimal in decimals)
    max_digit_count = max(digit_counts)
    return [
        min(0.5 * 10.0 ** max(min_exponent, exponent - max_digit_count + 1), _MAX_ROUNDING_ERROR)
        for exponent in exponents
    ]


def parse_probabilities(raw_map: object, qubit_count: int | None) -> PlatformProbabilities | None:
    """Parse `raw_map`, or return None if it is empty. Values are clamped, but not rescaled.

    If `qubit_count` is None, it is taken from the first key.
    """
    if raw_map in (None, "", {}):
        return None
    raw_probabilities = validation.require_object(raw_map, "probability")
    key_length = len(next(iter(raw_probabilities))) if qubit_count is None else qubit_count
    by_outcome = {}
    for bits, raw_probability in raw_probabilities.items():
        if not bits or len(bits) != key_length or bits.strip("01"):
            raise InvalidInputError(
                f"Each key of probability must be {key_length} characters of 0 and 1."
            )
        label = f"probability[{format_value(bits)}]"
        probability = validation.require_number(
            validation.parse_numeric_string(raw_probability), label
        )
        if not -FLOAT_TOLERANCE <= probability <= 1 + FLOAT_TOLERANCE:
            raise InvalidInputError(f"{label} must be from 0 to 1, got {probability:g}.")
        by_outcome[bits] = min(max(0.0, float(probability)), 1.0)
    rounding_errors = _estimate_rounding_errors(list(by_outcome.values()))
    total = math.fsum(by_outcome.values())
    if abs(total - 1) > FLOAT_TOLERANCE + min(math.fsum(rounding_errors), _MAX_SUM_ERROR):
        raise InvalidInputError(f"The values of probability sum to {total:.8g}, not 1.")
    return PlatformProbabilities(by_outcome, max(rounding_errors))
