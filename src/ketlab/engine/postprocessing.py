"""Translate output requests for a simulator, and apply readout error to its results."""

from collections.abc import Sequence

import numpy as np

from ketlab.engine.noise.models import NO_READOUT_ERROR, NoiseModel, ReadoutError
from ketlab.engine.options import TOP_OUTCOME_COUNT
from ketlab.engine.output_kinds import OutputRequest, Readout, can_list_probabilities
from ketlab.engine.results import (
    Distribution,
    DistributionSummary,
    OutputValue,
    SampledEstimate,
    ShotSamples,
)
from ketlab.engine.task import SimulationTask
from ketlab.runtime.context import ExecutionContext


def _apply_readout_to_samples(
    samples: ShotSamples,
    readout_errors: Sequence[ReadoutError],
    rng: np.random.Generator,
    context: ExecutionContext,
) -> ShotSamples:
    columns = samples.rows.T[:, samples.row_indices]
    for column, readout_error in zip(columns, readout_errors, strict=True):
        context.check_deadline()
        column ^= rng.random(len(column)) < np.array(readout_error)[column]
    return ShotSamples(np.ascontiguousarray(columns.T), np.arange(len(samples.row_indices)))


def _apply_readout_to_distribution(
    distribution: Distribution, readout_errors: Sequence[ReadoutError]
) -> Distribution:
    weights = distribution.to_dense()
    for index, (p01, p10) in enumerate(readout_errors):
        zero_weights, one_weights = weights.reshape(1 << index, 2, -1).swapaxes(0, 1)
        net_transfer = zero_weights * p01 - one_weights * p10
        zero_weights -= net_transfer
        one_weights += net_transfer
    columns = [1 << bit for bit in range(distribution.width)]
    summary = DistributionSummary.from_weights(weights, 0, 0)
    return Distribution.from_summaries(distribution.width, columns, 0, weights, [summary])


def _compute_frequencies(
    samples: ShotSamples, keep_weights: bool, context: ExecutionContext
) -> Distribution:
    rows, counts = samples.rank_outcomes(context)
    width = rows.shape[1]
    shot_count = len(samples.row_indices)
    top_rows = rows[:TOP_OUTCOME_COUNT].tolist()
    top_counts = counts[:TOP_OUTCOME_COUNT].tolist()
    top_outcomes = {
        "".join(map(str, bits)): count / shot_count
        for bits, count in zip(top_rows, top_counts, strict=True)
    }
    columns = [1 << bit for bit in range(width)]
    weights = None
    if keep_weights:
        weights = np.bincount(rows @ np.array(columns[::-1]), counts, 1 << width).astype(float)
    return Distribution(width, columns, 0, weights, shot_count, len(counts), top_outcomes)


def _compute_max_binomial_error(probabilities: Sequence[float], shot_count: int) -> float:
    """Return the largest standard error. A pseudocount of 1/2 keeps it positive at 0 and 1."""
    smoothed = (np.array(probabilities) * shot_count + 0.5) / (shot_count + 1)
    return float(np.sqrt(smoothed * (1 - smoothed) / shot_count).max())


class OutputPostprocessor:
    """Derives the simulator's `task` from the requested one, and maps its values back.

    All sampled outputs become one `sample` request, the first, so that they share their shots.
    With `sample_probabilities`, probabilities are estimated as the frequencies in those shots.
    """

    def __init__(
        self,
        requested_task: SimulationTask,
        noise: NoiseModel | None,
        context: ExecutionContext,
        *,
        sample_probabilities: bool,
    ) -> None:
        self._requested_task = requested_task
        self._noise = noise
        self._context = context
        self._sample_probabilities = sample_probabilities

        sampled_outputs = [output for output in requested_task.outputs if self._is_sampled(output)]
        sampled_wires = [wire for output in sampled_outputs for wire in output.wires]
        self._distinct_wires = tuple(dict.fromkeys(sampled_wires))
        # A single output may read a wire twice, and each readout has an independent error.
        self._readout_wires = (
            tuple(sampled_wires) if len(sampled_outputs) == 1 else self._distinct_wires
        )
        self.is_exact = all(output.is_sampled for output in sampled_outputs)

        shot_count = requested_task.shots
        requests = []
        if sampled_outputs:
            requests.append(OutputRequest("sample", self._distinct_wires, shots=shot_count))
        for output in requested_task.outputs:
            if self._is_sampled(output):
                continue
            if self._needs_probabilities(output):
                requests.append(OutputRequest("probabilities", output.wires))
            else:
                requests.append(output)
        self.task = requested_task._replace(outputs=requests)

        self.memory_bytes = 0
        if noise:
            distribution_bytes = sum(
                40 << len(request.wires)
                for request in requests
                if request.readout is Readout.PROBABILITIES and self._has_readout_error(request)
            )
            self.memory_bytes = 3 * shot_count * len(sampled_wires) + distribution_bytes

    def _needs_probabilities(self, output: OutputRequest) -> bool:
        # A mixed state's fidelity is P(0...0) after the inverse of the reference circuit.
        is_mixed_fidelity = (
            output.readout is Readout.ZERO_PROBABILITY and self._requested_task.is_mixed
        )
        return is_mixed_fidelity or output.readout is Readout.PROBABILITIES

    def _get_readout_errors(self, wires: Sequence[int]) -> list[ReadoutError]:
        noise = self._noise
        return [
            noise.get_readout_error(wire) if noise and wire >= 0 else NO_READOUT_ERROR
            for wire in wires
        ]

    def _has_readout_error(self, output: OutputRequest) -> bool:
        if self._noise is None or output.readout is Readout.ZERO_PROBABILITY:
            return False
        return any(map(any, self._get_readout_errors(output.wires)))

    def _is_sampled(self, output: OutputRequest) -> bool:
        if not self._needs_probabilities(output):
            return output.is_sampled
        needs_all_weights = output.readout is Readout.ZERO_PROBABILITY or self._has_readout_error(
            output
        )
        return self._sample_probabilities or (
            needs_all_weights and not can_list_probabilities(output, self._context.settings)
        )

    def _compute_from_samples(self, output: OutputRequest, samples: ShotSamples) -> OutputValue:
        samples = samples.select_wires(self._readout_wires, output.wires)
        if output.is_sampled:
            return ShotSamples(samples.rows, samples.row_indices[: output.shots])
        shot_count = len(samples.row_indices)
        if output.readout is Readout.ZERO_PROBABILITY:
            fidelity = float(np.mean(samples.rows.max(axis=1)[samples.row_indices] == 0))
            standard_error = _compute_max_binomial_error([fidelity], shot_count)
            return SampledEstimate(fidelity, [standard_error], shot_count)
        is_listable = can_list_probabilities(output, self._context.settings)
        distribution = _compute_frequencies(samples, is_listable, self._context)
        top_probabilities = list(distribution.top_outcomes.values())
        standard_error = _compute_max_binomial_error(top_probabilities, shot_count)
        return SampledEstimate(distribution, [standard_error], shot_count)

    def _convert_value(self, output: OutputRequest, value: OutputValue) -> OutputValue:
        if not isinstance(value, Distribution):
            return value
        if output.readout is Readout.ZERO_PROBABILITY:
            return float(value.to_dense()[0])
        if self._has_readout_error(output):
            return _apply_readout_to_distribution(value, self._get_readout_errors(output.wires))
        return value

    def _apply_readout(self, samples: OutputValue, seed: int | None) -> ShotSamples:
        assert isinstance(samples, ShotSamples)
        samples = samples.select_wires(self._distinct_wires, self._readout_wires)
        if not any(
            self._is_sampled(output) and self._has_readout_error(output)
            for output in self._requested_task.outputs
        ):
            return samples
        rng = np.random.default_rng(None if seed is None else [seed, 1])
        readout_errors = self._get_readout_errors(self._readout_wires)
        return _apply_readout_to_samples(samples, readout_errors, rng, self._context)

    def compute_values(
        self, simulator_values: Sequence[OutputValue], seed: int | None
    ) -> list[OutputValue]:
        """Return the requested outputs' values, given the values of `self.task.outputs`."""
        remaining_values = iter(simulator_values)
        samples = self._apply_readout(next(remaining_values), seed) if self._readout_wires else None
        return [
            self._compute_from_samples(output, samples)
            if samples and self._is_sampled(output)
            else self._convert_value(output, next(remaining_values))
            for output in self._requested_task.outputs
        ]
