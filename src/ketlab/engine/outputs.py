"""Compute the values of output requests from a state, or from averages over shots."""

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.pauli import Pauli
from ketlab.engine.output_kinds import OutputRequest, Readout, can_list_probabilities
from ketlab.engine.results import (
    OutputValue,
    SampledEstimate,
    ShotSamples,
    SimulatedState,
    Weights,
)
from ketlab.settings import Settings


def estimate_output_bytes(outputs: Sequence[OutputRequest], n_bits: int, settings: Settings) -> int:
    """Return the memory required to compute `outputs` from 2^`n_bits` amplitudes."""
    total_bytes = 0
    for output in outputs:
        wire_count = len(output.wires)
        if output.is_sampled and output.shots:
            total_bytes += 64 * output.shots + 4 * min(output.shots, 1 << n_bits) * wire_count
        elif output.readout is Readout.PROBABILITIES and can_list_probabilities(output, settings):
            total_bytes += 8 << min(wire_count, n_bits)
        elif output.readout is Readout.AMPLITUDES and output.bitstrings is None:
            total_bytes += 64 << wire_count
        elif output.readout is Readout.ENTROPY:
            total_bytes += 48 << min(2 * wire_count, n_bits, 24)
    return total_bytes


def _collect_distinct_paulis(outputs: Sequence[OutputRequest]) -> list[Pauli]:
    return list({pauli: None for output in outputs for pauli in output.paulis})


def compute_outputs(
    state: SimulatedState, outputs: Sequence[OutputRequest], seed: int | None, settings: Settings
) -> list[OutputValue]:
    """Return the readout of each output. All Pauli expectations share one pass over `state`."""
    paulis = _collect_distinct_paulis(outputs)
    expectations = state.compute_expectations(paulis) if paulis else ()
    expectation_by_pauli = dict(zip(paulis, expectations, strict=True))

    def compute_output(output: OutputRequest) -> OutputValue:
        match output.readout:
            case Readout.SAMPLES:
                rng = np.random.default_rng(seed)
                return state.sample_shots(output.wires, output.shots or 0, rng)
            case Readout.PROBABILITIES:
                is_listable = can_list_probabilities(output, settings)
                return state.compute_distribution(output.wires, keep_weights=is_listable)
            case Readout.AMPLITUDES:
                return state.get_amplitudes(output.bitstrings)
            case Readout.ENTROPY:
                return state.compute_entropy(output.wires)
            case Readout.ZERO_PROBABILITY:
                return state.get_zero_state_probability()
            case Readout.EXPECTATIONS:
                return np.array([expectation_by_pauli[pauli] for pauli in output.paulis])

    return [compute_output(output) for output in outputs]


class ShotAccumulator:
    """Accumulates means and standard errors over shots.

    There is one column for each distinct Pauli, followed by one for each output's weighted sum.
    """

    def __init__(self, outputs: Sequence[OutputRequest]) -> None:
        self.paulis = _collect_distinct_paulis(outputs)
        column_by_pauli = {pauli: column for column, pauli in enumerate(self.paulis)}
        self._output_columns = [
            [column_by_pauli[pauli] for pauli in output.paulis] for output in outputs
        ]
        self._output_coefficients = [
            np.array([term.coefficient for term in output.terms]) for output in outputs
        ]
        self._shot_count = 0
        # The sums are of deviations from the first row, so equal values have a variance of 0.
        column_count = len(self.paulis) + len(outputs)
        self._first_row, self._sums, self._square_sums = np.zeros((3, column_count))

    def copy(self) -> "ShotAccumulator":
        """Return an accumulator whose updates leave this one unchanged."""
        duplicate = copy.copy(self)
        duplicate._sums = self._sums.copy()
        duplicate._square_sums = self._square_sums.copy()
        return duplicate

    def add_expectations(self, expectations: Weights, shot_counts: NDArray[np.int64]) -> None:
        """Add final states: row k of `expectations` is weighted by `shot_counts[k]`."""
        weighted_sums = [
            expectations[:, columns[: len(coefficients)]] @ coefficients
            for columns, coefficients in zip(
                self._output_columns, self._output_coefficients, strict=True
            )
        ]
        rows = np.column_stack((expectations, *weighted_sums))
        if not self._shot_count:
            self._first_row = rows[0]
        deviations = rows - self._first_row
        self._shot_count += int(shot_counts.sum())
        self._sums += shot_counts @ deviations
        self._square_sums += shot_counts @ deviations**2

    def compute_values(
        self, sample_batches: Sequence[NDArray[np.uint8]], rng: np.random.Generator
    ) -> list[OutputValue]:
        """Return each output's value. `sample_batches` hold the sampled output's rows of bits."""
        shot_count = max(self._shot_count, 2)
        means = self._first_row + self._sums / shot_count
        squared_deviations = (self._square_sums - self._sums**2 / shot_count).clip(0)
        standard_errors = np.sqrt(squared_deviations / (shot_count - 1) / shot_count)
        # A rare trajectory that no shot sampled can still shift a mean by about one shot's weight.
        norms = [*np.ones(len(self.paulis)), *map(np.linalg.norm, self._output_coefficients)]
        standard_errors = np.hypot(standard_errors, np.array(norms) / shot_count)

        def compute_value(output_index: int, columns: list[int]) -> OutputValue:
            if not columns:
                rows = np.concatenate(sample_batches)
                return ShotSamples(rows, rng.permutation(len(rows)))
            total_error = float(standard_errors[len(self.paulis) + output_index])
            return SampledEstimate(
                means[columns], standard_errors[columns].tolist(), shot_count, total_error
            )

        return [compute_value(index, columns) for index, columns in enumerate(self._output_columns)]
