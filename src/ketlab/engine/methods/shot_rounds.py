"""Run shots in independent rounds, so that the rounds finished by a deadline are unbiased.

Within a round, shots are grouped by their errors and outcomes, and rare groups finish first. The
finished shots of an interrupted round are therefore a biased sample, and are discarded.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ketlab.engine.output_kinds import OutputRequest
from ketlab.engine.outputs import ShotAccumulator
from ketlab.engine.results import Weights
from ketlab.engine.simulator import SimulatorResult
from ketlab.errors import DeadlineExceededError

ShotGroup: TypeAlias = tuple[NDArray[np.uint8] | None, Weights | None, NDArray[np.int64]]
"""Sampled bits (a row per shot), Pauli expectations (a row per state), and shots per state."""

_MIN_ROUND_SHOTS = 2  # a standard error requires two
_ROUNDS_PER_DEADLINE = 50
_MAX_OVERHEAD_FACTOR = 1.2  # rounds do not share states, so splitting can increase the total time
_COARSE_ROUND_COUNT = 8


def _split_evenly(shot_count: int, round_count: int) -> list[int]:
    round_size, remainder = divmod(shot_count, round_count)
    return [round_size + 1] * remainder + [round_size] * (round_count - remainder)


def plan_rounds(
    shot_count: int, predict_seconds: Callable[[int], float], deadline_seconds: float
) -> list[int]:
    """Return the shot count of each round. The clock is not used, so seeded runs reproduce."""
    target_seconds = deadline_seconds / _ROUNDS_PER_DEADLINE
    total_seconds = predict_seconds(shot_count)
    round_seconds = total_seconds
    round_count = 1
    while round_seconds > target_seconds and shot_count // (2 * round_count) >= _MIN_ROUND_SHOTS:
        half_seconds = predict_seconds(math.ceil(shot_count / (2 * round_count)))
        is_cheap = 2 * round_count * half_seconds <= _MAX_OVERHEAD_FACTOR * total_seconds
        is_required = min(total_seconds, _COARSE_ROUND_COUNT * round_seconds) > deadline_seconds
        if not (is_cheap or is_required):
            break
        round_count *= 2
        round_seconds = half_seconds
    if round_count == 1 and total_seconds > target_seconds:
        # A short first round leaves a result if the only full round misses the deadline.
        pilot_shots = shot_count // 2
        while pilot_shots >= _MIN_ROUND_SHOTS:
            if _COARSE_ROUND_COUNT * predict_seconds(pilot_shots) <= total_seconds:
                return [pilot_shots, shot_count - pilot_shots]
            pilot_shots //= 2
    return _split_evenly(shot_count, round_count)


def run_rounds(
    round_sizes: Sequence[int],
    run_round: Callable[[int, int], Iterable[ShotGroup]],
    outputs: Sequence[OutputRequest],
    rng: np.random.Generator,
) -> SimulatorResult:
    """Combine the rounds that finish. Raise DeadlineExceededError if the first one does not.

    `run_round` takes the round's shot count and the shots completed before it.
    """
    accumulator = ShotAccumulator(outputs)
    sample_batches: list[NDArray[np.uint8]] = []
    completed_shots = 0
    for shot_count in round_sizes:
        round_accumulator = accumulator.copy()
        round_batches = []
        try:
            for rows, expectations, shot_counts in run_round(shot_count, completed_shots):
                if rows is not None:
                    round_batches.append(rows)
                if expectations is not None:
                    round_accumulator.add_expectations(expectations, shot_counts)
        except DeadlineExceededError:
            if not completed_shots:
                raise
            values = accumulator.compute_values(sample_batches, rng)
            return SimulatorResult(values, partial_shots=completed_shots)
        accumulator = round_accumulator
        sample_batches += round_batches
        completed_shots += shot_count
    return SimulatorResult(accumulator.compute_values(sample_batches, rng))
