"""Plan an estimate: its jobs, their shots, and the predicted value and standard error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Pauli, Term
from ketlab.errors import error_context
from ketlab.estimator.allocation import ShotAllocator, add_jobs_until_precision
from ketlab.estimator.jobs import MeasurementJob
from ketlab.estimator.measurement_circuits import StatePreparation
from ketlab.estimator.prediction import Prediction, apply_gate_noise, predict_moments
from ketlab.estimator.statistics import Fidelities, get_correctable_fidelities
from ketlab.formats.qcis.job import JobText
from ketlab.runtime.context import ExecutionContext


class PreparedState(NamedTuple):
    """One circuit of an estimate. `label` names it in errors and warnings."""

    label: str
    preparation: StatePreparation
    circuit: Circuit | None  # None if the QCIS has no local circuit


@dataclass(frozen=True)
class SamplingTarget:
    """How the jobs are sampled. Exactly one of `shots` and `precision` is set."""

    shots: int | None
    precision: float | None
    folds: Sequence[int]
    can_repeat_jobs: bool  # whether submitting a job again gives independent shots
    readout: Mapping[int, Fidelities] | None  # the device's; None if no noise is expected


class CircuitPlan(NamedTuple):
    """One circuit's jobs, the QCIS of each, and the predicted result."""

    jobs: list[MeasurementJob]
    job_texts: list[JobText]
    predicted_value: float | None  # without the observable's constant term
    standard_error: float


def _warn_if_approximate(label: str, prediction: Prediction, context: ExecutionContext) -> None:
    if prediction.value is None:
        context.add_warning(
            f"{label} is too large to simulate quickly, so it has no predicted value."
        )
    if not prediction.has_covariance:
        context.add_warning(
            f"The predicted error of {label} treats the terms of a job as independent, because "
            "simulating every job would be slow. The actual error may be larger or smaller."
        )


def _create_allocator(
    circuit_index: int,
    state: PreparedState,
    groups: Mapping[Pauli, Sequence[Term]],
    target: SamplingTarget,
    circuit_count: int,
    context: ExecutionContext,
) -> tuple[ShotAllocator, float | None]:
    """Return the allocator for one circuit's jobs, and the circuit's predicted value."""
    qubits_by_basis = {basis: state.preparation.get_measured_qubits(basis) for basis in groups}
    fidelities_by_basis = {
        basis: get_correctable_fidelities(qubits, target.readout or {})
        for basis, qubits in qubits_by_basis.items()
    }
    prediction = predict_moments(state.circuit, groups, fidelities_by_basis, circuit_count, context)
    _warn_if_approximate(state.label, prediction, context)
    success_probability = 1.0 if target.readout is None else state.preparation.success_probability
    jobs = [
        MeasurementJob(circuit_index, basis, qubits, fold)
        for basis, qubits in qubits_by_basis.items()
        for fold in target.folds
    ]
    expected_moments = [
        apply_gate_noise(prediction.moments_by_basis[job.basis], success_probability**job.fold)
        for job in jobs
    ]
    return ShotAllocator(jobs, expected_moments), prediction.value


def plan_jobs(
    states: Sequence[PreparedState],
    groups: Mapping[Pauli, Sequence[Term]],
    target: SamplingTarget,
    context: ExecutionContext,
) -> list[CircuitPlan]:
    """Return a plan for each of `states`. `groups` maps each measurement basis to its terms."""
    allocators = []
    predicted_values = []
    texts_by_setting = {}
    for index, state in enumerate(states):
        with error_context(state.label):
            # Built before the simulation, because a job may exceed the length limit.
            for basis in context.iterate_with_checks(groups):
                for fold in target.folds:
                    job_text = state.preparation.build_measurement_job(basis, fold, context)
                    texts_by_setting[index, basis, fold] = job_text
            allocator, value = _create_allocator(index, state, groups, target, len(states), context)
        allocators.append(allocator)
        predicted_values.append(value)
    if target.precision:
        max_jobs = context.settings.max_cloud_jobs if target.can_repeat_jobs else 0
        add_jobs_until_precision(allocators, target.precision, max_jobs, context)
    plans = []
    for allocator, value in zip(allocators, predicted_values, strict=True):
        if target.precision:
            shots = allocator.allocate_shots(target.precision, context.settings.max_cloud_shots)
        else:
            shots = np.full(len(allocator.jobs), target.shots, float)
        jobs = allocator.build_jobs(shots)
        job_texts = [texts_by_setting[job.setting] for job in jobs]
        plans.append(CircuitPlan(jobs, job_texts, value, allocator.predict_standard_error(shots)))
    return plans
