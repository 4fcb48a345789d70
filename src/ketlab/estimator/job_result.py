"""The validated measurements of a completed job."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from ketlab.estimator.probabilities import FLOAT_TOLERANCE

PLATFORM = "platform_probabilities"
SHOT_ROWS = "shot_rows"
_MAX_MATCH_ERROR = 5e-4  # values with under three decimals could match the frequencies by accident


@dataclass(frozen=True)
class JobResult:
    """A job's shots, one row each, and the probabilities that the platform reports.

    `qubits` is in the order of the M instructions. The first of them is the first column of
    `rows`, but the rightmost bit in the keys of `platform_probabilities`.
    """

    qubits: list[int] | None
    rows: list[list[int]]
    platform_probabilities: dict[str, float] | None
    rounding_error: float = 0.0  # an upper bound for each value of `platform_probabilities`
    probability_error: str | None = None  # why the platform's probabilities were discarded

    @cached_property
    def counts(self) -> dict[str, int]:
        """Raw counts, with the first measured qubit leftmost and the most frequent key first."""
        row_counts = Counter(map(bytes, self.rows))
        ranked = sorted(row_counts.items(), key=lambda item: (-item[1], item[0]))
        return {"".join(map(str, row)): count for row, count in ranked}

    @property
    def frequencies(self) -> dict[str, float]:
        """Raw relative frequencies, in the bit order of the platform's probabilities."""
        return {bits[::-1]: count / len(self.rows) for bits, count in self.counts.items()}

    @property
    def probabilities(self) -> dict[str, float]:
        """The platform's probabilities if there are any, and otherwise the frequencies."""
        return self.platform_probabilities or self.frequencies

    @property
    def source(self) -> str:
        """The origin of `probabilities`."""
        return PLATFORM if self.platform_probabilities else SHOT_ROWS

    @property
    def platform_sum(self) -> float:
        """The sum of the platform's probabilities."""
        return math.fsum((self.platform_probabilities or {}).values())

    @property
    def is_rounded(self) -> bool:
        """True if rounding keeps the platform's probabilities from summing to 1."""
        if self.platform_probabilities is None:
            return False
        return abs(self.platform_sum - 1) > FLOAT_TOLERANCE

    @property
    def has_rounded_frequencies(self) -> bool:
        """True if the platform's probabilities are the shots' frequencies, rounded."""
        probabilities = self.platform_probabilities
        if not (probabilities and self.rows) or self.rounding_error > _MAX_MATCH_ERROR:
            return False
        frequencies = self.frequencies
        tolerance = self.rounding_error + FLOAT_TOLERANCE
        return all(
            abs(probabilities.get(bits, 0) - frequencies.get(bits, 0)) <= tolerance
            for bits in probabilities.keys() | frequencies.keys()
        )

    @property
    def is_inconsistent(self) -> bool:
        """True if a qubit's marginal probability differs from its frequency by more than shot
        noise and readout correction can explain."""
        if not (self.platform_probabilities and self.rows):
            return False
        shots = len(self.rows)
        tolerance = 0.5 + 1 / math.sqrt(shots)
        for index, column in enumerate(zip(*self.rows, strict=True)):
            key_index = -1 - index
            marginal = sum(
                probability
                for bits, probability in self.platform_probabilities.items()
                if bits[key_index] == "1"
            )
            if abs(sum(column) / shots - marginal) > tolerance:
                return True
        return False
