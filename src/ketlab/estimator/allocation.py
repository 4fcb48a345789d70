"""Allocate shots to jobs, so as to reach a target standard error with the fewest shots."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context

import numpy as np

from ketlab.errors import LimitExceededError, format_count
from ketlab.estimator.jobs import MeasurementJob, compute_job_weights
from ketlab.estimator.statistics import FloatArray, Moments, compute_squared_error
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import Settings

_MIN_SHOTS_PER_JOB = 30  # so that every job has a usable sample variance
_BISECTION_STEPS = 40
_FIXED_POINT_ITERATIONS = 5


class ShotAllocator:
    """Predicts the standard error of one circuit's jobs as a function of their shots."""

    def __init__(self, jobs: Sequence[MeasurementJob], expected_moments: Sequence[Moments]) -> None:
        self.jobs = jobs
        self._squared_weights = np.square(compute_job_weights(jobs))
        self._variances = np.array([moments.variance for moments in expected_moments])
        self._random_outcome_mses = np.array(
            [moments.random_outcome_mse for moments in expected_moments]
        )
        self._copy_counts = np.ones(len(jobs), int)  # how many times each job is submitted

    def _compute_contributions(self, shots: FloatArray | int) -> FloatArray:
        """Return each job's contribution to the squared standard error."""
        squared_errors = compute_squared_error(self._variances, self._random_outcome_mses, shots)
        return self._squared_weights * squared_errors / self._copy_counts

    def predict_standard_error(self, shots: FloatArray | int) -> float:
        """Return the standard error with `shots`, either one count or a count for each job."""
        return math.sqrt(self._compute_contributions(shots).sum())

    def add_job_copy(self, shots: int) -> None:
        """Add a copy of the job for which that reduces the error most, at `shots` per job."""
        reductions = self._compute_contributions(shots) / (self._copy_counts + 1)
        self._copy_counts[np.argmax(reductions)] += 1

    def _compute_neyman_allocation(self, scale: float, max_shots: int) -> FloatArray:
        """Return `scale` times each job's weighted standard deviation, as shots.

        The variance floor makes the deviation depend on the shots, so this iterates.
        """
        min_shots = min(_MIN_SHOTS_PER_JOB, max_shots)
        shots = np.full(len(self.jobs), float(max_shots))
        for _ in range(_FIXED_POINT_ITERATIONS):
            deviations = np.sqrt(self._compute_contributions(shots) * shots / self._copy_counts)
            shots = np.ceil(scale * deviations).clip(min_shots, max_shots)
        return shots

    def allocate_shots(self, precision: float, max_shots: int) -> FloatArray:
        """Return the fewest shots for each job that give a standard error of at most `precision`.

        `max_shots` for every job must be sufficient.
        """
        best_shots = np.full(len(self.jobs), float(max_shots))
        low, high = -100.0, 200.0  # bounds on the logarithm of the scale
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            shots = self._compute_neyman_allocation(math.exp(middle), max_shots)
            if self.predict_standard_error(shots) <= precision:
                best_shots = shots
                high = middle
            else:
                low = middle
        return best_shots

    def build_jobs(self, shots: FloatArray) -> list[MeasurementJob]:
        """Return the jobs to submit, copies included, with their `shots`."""
        allocations = zip(self.jobs, shots.tolist(), self._copy_counts.tolist(), strict=True)
        return [
            job._replace(shots=int(shot_count))
            for job, shot_count, copy_count in allocations
            for _ in range(copy_count)
        ]


def _build_precision_error(
    precision: float, best_precision: float, job_count: int, max_shots: int
) -> LimitExceededError:
    rounded_precision = Context(prec=3, rounding=ROUND_CEILING).create_decimal(best_precision)
    return LimitExceededError(
        f"precision={precision:g} exceeds the spending limits. The best that they allow is "
        f"{rounded_precision:g}, from {format_count(job_count, 'job')} of {max_shots} shots. Use "
        f"that precision, or raise {Settings.get_variable_name('max_cloud_shots')} on the server."
    )


def add_jobs_until_precision(
    allocators: Sequence[ShotAllocator], precision: float, max_jobs: int, context: ExecutionContext
) -> None:
    """Add job copies until every circuit reaches `precision` with the maximum shots per job.

    Raise LimitExceededError if copies would bring the total above `max_jobs`.
    """
    max_shots = context.settings.max_cloud_shots
    job_count = sum(len(allocator.jobs) for allocator in allocators)
    while True:
        worst = max(allocators, key=lambda allocator: allocator.predict_standard_error(max_shots))
        standard_error = worst.predict_standard_error(max_shots)
        if standard_error <= precision:
            return
        if job_count >= max_jobs:
            raise _build_precision_error(precision, standard_error, job_count, max_shots)
        context.check_deadline()
        worst.add_job_copy(max_shots)
        job_count += 1
