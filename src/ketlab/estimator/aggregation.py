"""Aggregate the results of one circuit's jobs into an expectation value and standard error."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ketlab.circuit.pauli import Pauli, format_pauli, get_pauli_wires
from ketlab.estimator.job_result import PLATFORM, SHOT_ROWS, JobResult
from ketlab.estimator.jobs import MeasurementJob, compute_job_weights, get_constant_term
from ketlab.estimator.manifest import Manifest
from ketlab.estimator.statistics import (
    FloatArray,
    Moments,
    WeightedOutcomes,
    compute_moments,
    compute_squared_error,
    get_correctable_fidelities,
)
from ketlab.runtime.context import ExecutionContext

_MEAN_TOLERANCE = 1e-6  # the platform's probabilities may be rounded by this much
NULL_ESTIMATE_FIELDS = dict.fromkeys((
    "value", "standard_error", "raw_value", "raw_standard_error", "platform_value", "value_source",
    "mitigation", "shots", "terms",
))  # fmt: skip


class _SampleMoments(NamedTuple):
    """A job's moments from one data source. `shots` is 0 if their sampling error is unknown."""

    moments: Moments
    shots: int

    def _compute_squared_error(
        self, variance: FloatArray | float, random_outcome_mse: FloatArray | float
    ) -> FloatArray:
        if not self.shots:
            return np.full_like(variance, np.nan)
        sample_variance = variance * self.shots / max(self.shots - 1, 1)
        return compute_squared_error(sample_variance, random_outcome_mse, self.shots)

    @property
    def squared_error(self) -> float:
        """The squared standard error of the weighted sum of the terms."""
        moments = self.moments
        return float(self._compute_squared_error(moments.variance, moments.random_outcome_mse))

    @property
    def term_squared_errors(self) -> FloatArray:
        """The squared standard error of each term's Pauli string."""
        mean_squares = self.moments.term_mean_squares
        squared_means = np.square(self.moments.term_means)
        return self._compute_squared_error(
            mean_squares - squared_means, mean_squares + squared_means
        )


class _JobEstimate(NamedTuple):
    """A job's moments from each data source. `source` and `mitigation` describe `selected`."""

    job: MeasurementJob
    raw: _SampleMoments | None
    platform: _SampleMoments | None
    selected: _SampleMoments
    source: str
    mitigation: str | None


def _estimate_job(
    manifest: Manifest, job: MeasurementJob, result: JobResult, context: ExecutionContext
) -> _JobEstimate:
    terms = manifest.groups[job.basis]
    shots = len(result.rows)
    key_qubits = (result.qubits or [])[::-1]  # in the order of a probability key's characters
    wire_by_qubit = dict(zip(job.qubits, get_pauli_wires(job.basis), strict=True))
    wires = [wire_by_qubit[qubit] for qubit in key_qubits]
    raw = platform = None
    if result.platform_probabilities:
        outcomes = WeightedOutcomes.from_bitstrings(wires, result.platform_probabilities)
        if result.is_rounded:
            outcomes = outcomes._replace(probabilities=outcomes.probabilities / result.platform_sum)
        platform = _SampleMoments(compute_moments(outcomes, terms, None, context), 0)
    if shots:
        outcomes = WeightedOutcomes.from_bitstrings(wires, result.frequencies)
        raw = _SampleMoments(compute_moments(outcomes, terms, None, context), shots)
        if fidelities := get_correctable_fidelities(key_qubits, manifest.readout):
            corrected = _SampleMoments(compute_moments(outcomes, terms, fidelities, context), shots)
            return _JobEstimate(job, raw, platform, corrected, SHOT_ROWS, "readout")
        # Manifest version 1 is defined by the platform's probabilities, which may be exact.
        if not platform or (manifest.simulator and manifest.version > 1):
            return _JobEstimate(job, raw, platform, raw, SHOT_ROWS, None)
        if np.allclose(
            platform.moments.term_means, raw.moments.term_means, rtol=0, atol=_MEAN_TOLERANCE
        ):
            return _JobEstimate(job, raw, platform, platform._replace(shots=shots), PLATFORM, None)
        if result.has_rounded_frequencies:
            return _JobEstimate(job, raw, platform, raw, SHOT_ROWS, None)
    assert platform is not None
    if result.is_rounded:
        context.add_warning(
            "Tianyan's probabilities are rounded, and were rescaled to sum to 1 for `value`."
        )
    mitigation = None if manifest.simulator else "platform"
    return _JobEstimate(job, raw, platform, platform, PLATFORM, mitigation)


def _to_standard_error(squared_error: float) -> float | None:
    return None if math.isnan(squared_error) else math.sqrt(squared_error)


def _combine_estimates(
    constant: float,
    estimates: Sequence[_JobEstimate],
    select_sample: Callable[[_JobEstimate], _SampleMoments | None],
) -> tuple[float | None, float | None]:
    """Return the value and its standard error. Jobs are independent, so squared errors add."""
    value = constant
    squared_error = 0.0
    weights = compute_job_weights([estimate.job for estimate in estimates])
    for weight, estimate in zip(weights, estimates, strict=True):
        sample = select_sample(estimate)
        if sample is None:
            return None, None
        value += weight * sample.moments.mean
        squared_error += weight * weight * sample.squared_error
    return value, _to_standard_error(squared_error)


def _compute_noise_scaling(
    constant: float, estimates: Sequence[_JobEstimate]
) -> list[dict[str, Any]]:
    """Return the value and its standard error at each fold factor."""
    points = []
    for fold in sorted({estimate.job.fold for estimate in estimates}):
        fold_estimates = [estimate for estimate in estimates if estimate.job.fold == fold]
        value, standard_error = _combine_estimates(
            constant, fold_estimates, lambda estimate: estimate.selected
        )
        points.append({"fold": fold, "value": value, "standard_error": standard_error})
    return points


def _estimate_terms(manifest: Manifest, estimates: Sequence[_JobEstimate]) -> list[dict[str, Any]]:
    """Return the value and standard error of each term of the observable."""
    # Each sum has a row of means and a row of squared errors, and a column for each term.
    sums_by_basis: dict[Pauli, Any] = defaultdict(float)
    weights = compute_job_weights([estimate.job for estimate in estimates])
    for weight, estimate in zip(weights, estimates, strict=True):
        means = weight * estimate.selected.moments.term_means
        squared_errors = weight * weight * estimate.selected.term_squared_errors
        sums_by_basis[estimate.job.basis] += np.array([means, squared_errors])
    statistics_by_pauli: dict[Pauli, Sequence[float]] = {(): (1.0, 0.0)}
    for basis, sums in sums_by_basis.items():
        paulis = (term.pauli for term in manifest.groups[basis])
        statistics_by_pauli.update(zip(paulis, sums.T.tolist(), strict=True))
    rows = []
    for pauli, coefficient in manifest.observable:
        mean, squared_error = statistics_by_pauli[pauli]
        rows.append(
            {
                "pauli": format_pauli(pauli),
                "coefficient": coefficient,
                "value": mean,
                "standard_error": _to_standard_error(squared_error),
            }
        )
    return rows


def _warn_about_sources(
    manifest: Manifest, estimates: Sequence[_JobEstimate], context: ExecutionContext
) -> None:
    if any(estimate.mitigation == "platform" for estimate in estimates):
        context.add_warning(
            "Shot rows or readout fidelities are missing, so `value` uses Tianyan's own "
            "probabilities. On hardware those are corrected and clipped, which can bias them."
        )
    if not all(estimate.selected.shots for estimate in estimates):
        context.add_warning(
            "`standard_error` requires shots, so it is null for a value from probabilities."
        )
    # Version 1 does not record whether the backend is a simulator, whose probabilities need no
    # correction.
    has_uncorrected_shots = any(
        not estimate.mitigation and (estimate.source == SHOT_ROWS or manifest.version > 1)
        for estimate in estimates
    )
    if has_uncorrected_shots and not manifest.simulator:
        context.add_warning(
            "Readout fidelities are missing, so `value` includes uncorrected shots."
        )


def aggregate_results(
    manifest: Manifest,
    results: Sequence[tuple[MeasurementJob, JobResult]],
    context: ExecutionContext,
) -> dict[str, Any]:
    """Return the reply fields of one circuit's estimate, from the `results` of all its jobs."""
    if all(result.rows for _, result in results):
        # Repeats of one setting are weighted by the shots received, not by the shots requested.
        results = [(job._replace(shots=len(result.rows)), result) for job, result in results]
    estimates = [_estimate_job(manifest, job, result, context) for job, result in results]
    unfolded = [estimate for estimate in estimates if estimate.job.fold == 1]
    constant = get_constant_term(manifest.observable)
    value, standard_error = _combine_estimates(
        constant, estimates, lambda estimate: estimate.selected
    )
    raw_value, raw_error = _combine_estimates(constant, unfolded, lambda estimate: estimate.raw)
    platform_value, _ = _combine_estimates(constant, unfolded, lambda estimate: estimate.platform)
    sources = {estimate.source for estimate in estimates} or {"constant"}
    mitigation = sorted({estimate.mitigation for estimate in estimates if estimate.mitigation})
    fields: dict[str, Any] = {
        "value": value,
        "standard_error": standard_error,
        "raw_value": raw_value,
        "raw_standard_error": raw_error,
        "platform_value": platform_value,
        "value_source": sources.pop() if len(sources) == 1 else "mixed",
        "mitigation": mitigation,
        "shots": sum(len(result.rows) for _, result in results),
    }
    if len(unfolded) < len(estimates):
        mitigation.append("zne")
        fields["noise_scaling"] = _compute_noise_scaling(constant, estimates)
    _warn_about_sources(manifest, estimates, context)
    return fields | {"terms": _estimate_terms(manifest, estimates)}
