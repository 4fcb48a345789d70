"""The results that can be read from a simulated state, whatever its representation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.pauli import Pauli
from ketlab.engine.gf2 import combine_columns, enumerate_span
from ketlab.engine.options import TOP_OUTCOME_COUNT
from ketlab.runtime.context import ExecutionContext

# Below these, a probability is the rounding error of an amplitude that should be zero.
NOISE_FLOOR = {"complex64": 1e-12, "complex128": 1e-26}

Weights = NDArray[np.float64]
Amplitudes = NDArray[np.complex128]


@dataclass(frozen=True)
class DistributionSummary:
    """The sum, nonzero count and largest entries of a contiguous range of weights."""

    total: float
    distinct_count: int
    top_entries: list[tuple[float, int]]  # (weight, index)

    @classmethod
    def from_weights(
        cls, weights: Weights, start_index: int, noise_floor: float
    ) -> "DistributionSummary":
        """Summarize `weights`, and set those up to `noise_floor` to zero in place."""
        is_nonzero = weights > noise_floor
        distinct_count = int(np.count_nonzero(is_nonzero))
        if distinct_count < len(weights):
            weights *= is_nonzero
        # The smallest of k group maxima bounds the k-th largest weight from below, without a sort.
        group_count = min(TOP_OUTCOME_COUNT, len(weights))
        threshold = weights.reshape(group_count, -1).max(axis=1).min()
        top_indices = np.flatnonzero(weights > threshold)
        if len(top_indices) > TOP_OUTCOME_COUNT:
            order = np.argpartition(-weights[top_indices], TOP_OUTCOME_COUNT)
            top_indices = top_indices[order[:TOP_OUTCOME_COUNT]]
        elif threshold > 0:
            missing_count = TOP_OUTCOME_COUNT - len(top_indices)
            tied_indices = np.flatnonzero(weights == threshold)[:missing_count]
            top_indices = np.concatenate((top_indices, tied_indices))
        top_weights = weights[top_indices].tolist()
        top_entries = list(zip(top_weights, (top_indices + start_index).tolist(), strict=True))
        return cls(float(weights.sum()), distinct_count, top_entries)


@dataclass(frozen=True)
class Distribution:
    """Outcomes on `width` wires. Weight k belongs to `combine_columns(columns, k, base)`."""

    width: int
    columns: Sequence[int]
    base: int
    weights: Weights | None
    total: float
    distinct_count: int
    top_outcomes: dict[str, float]

    @classmethod
    def from_summaries(
        cls,
        width: int,
        columns: Sequence[int],
        base: int,
        weights: Weights | None,
        summaries: Iterable[DistributionSummary],
    ) -> "Distribution":
        """Merge the `summaries` of disjoint ranges that cover all the weights."""
        summaries = list(summaries)
        total = sum(summary.total for summary in summaries)
        distinct_count = sum(summary.distinct_count for summary in summaries)
        entries = [entry for summary in summaries for entry in summary.top_entries]
        entries.sort(key=lambda entry: -entry[0])
        top_outcomes = {
            f"{combine_columns(columns, index, base):0{width}b}": weight / total
            for weight, index in entries[:TOP_OUTCOME_COUNT]
        }
        return cls(width, columns, base, weights, total, distinct_count, top_outcomes)

    def get_bitstring(self, index: int) -> str:
        """Return the outcome to which `weights[index]` belongs."""
        return f"{combine_columns(self.columns, index, self.base):0{self.width}b}"

    def to_dense(self) -> Weights:
        """Return all 2^width probabilities, indexed by outcome. Requires `weights`."""
        assert self.weights is not None
        probabilities = np.zeros(1 << self.width)
        probabilities[enumerate_span(self.columns, self.base)] = self.weights / self.total
        return probabilities


@dataclass(frozen=True)
class ShotSamples:
    """Sampled bits: shot k measured `rows[row_indices[k]]`, with a column per requested wire."""

    rows: NDArray[np.uint8]
    row_indices: NDArray[np.integer[Any]]

    def select_wires(self, current_wires: Sequence[int], wires: Sequence[int]) -> "ShotSamples":
        """Return the columns of `wires`, given that the present columns are `current_wires`."""
        if wires == current_wires:
            return self
        column_by_wire = {wire: column for column, wire in enumerate(current_wires)}
        columns = [column_by_wire[wire] for wire in wires]
        return ShotSamples(self.rows[:, columns], self.row_indices)

    def rank_outcomes(
        self, context: ExecutionContext
    ) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """Return the distinct outcomes and their counts, in descending order of count."""
        group_ids: NDArray[Any] = np.zeros(len(self.rows), np.uint64)
        # Refine the groups by 32 columns at a time: integers sort far faster than strings.
        for start in range(0, self.rows.shape[1], 32):
            context.check_deadline()
            word_bytes = np.zeros((len(group_ids), 4), np.uint8)
            packed_bits = np.packbits(self.rows[:, start : start + 32], axis=1)
            word_bytes[:, : packed_bits.shape[1]] = packed_bits
            keys = (group_ids.astype(np.uint64) << np.uint64(32)) | word_bytes.view(">u4").ravel()
            distinct_keys, group_ids = np.unique(keys, return_inverse=True)
            if len(distinct_keys) == len(group_ids):
                break
        representative_rows = np.empty(len(distinct_keys), np.int64)
        representative_rows[group_ids] = np.arange(len(group_ids))
        counts = np.bincount(group_ids[self.row_indices], minlength=len(representative_rows))
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return self.rows[representative_rows[order]], counts[order]


@dataclass(frozen=True)
class SampledEstimate:
    """A mean over shots. A distribution has one standard error: the largest of its entries'."""

    value: Distribution | Weights | float
    standard_errors: Sequence[float]
    shot_count: int
    total_error: float = 0.0  # standard error of the weighted sum, for an output with terms


class SimulatedState(Protocol):
    """The readout interface of every state representation."""

    def compute_distribution(self, wires: Sequence[int], *, keep_weights: bool) -> Distribution:
        """Return the marginal on `wires`. If `keep` is False, only the top outcomes are needed."""

    def sample_shots(
        self, wires: Sequence[int], shot_count: int, rng: np.random.Generator, /
    ) -> ShotSamples:
        """Sample `shot_count` Z-basis measurements of `wires`."""

    def compute_expectations(self, paulis: Sequence[Pauli]) -> Weights:
        """Return the expectation of each Pauli string."""

    def get_amplitudes(self, bitstrings: Sequence[str] | None) -> Amplitudes:
        """Return the amplitudes of `bitstrings`, or all amplitudes in order if it is None."""

    def compute_entropy(self, wires: Sequence[int]) -> float:
        """Return the von Neumann entropy, in bits, of the reduced state on `wires`."""

    def get_zero_state_probability(self) -> float:
        """Return the probability that every wire is 0."""


def compute_entropy(density_matrix: Amplitudes) -> float:
    """Return the von Neumann entropy in bits of a matrix, or of a stack of its diagonal blocks."""
    spectrum = np.linalg.eigvalsh(density_matrix).ravel()
    spectrum = spectrum[spectrum > 1e-15] / spectrum.sum()
    return max(float(-(spectrum * np.log2(spectrum)).sum()), 0.0) + 0.0  # never -0.0


OutputValue: TypeAlias = Distribution | ShotSamples | Weights | Amplitudes | float | SampledEstimate
