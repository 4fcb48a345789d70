"""Estimate the rounding error of complex64, and decide when a result requires complex128."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from ketlab.circuit.model import BARRIER, MEASURE, Op
from ketlab.circuit.pauli import Term
from ketlab.engine.noise.channels import get_channel_strength
from ketlab.engine.output_kinds import OutputRequest
from ketlab.engine.results import OutputValue
from ketlab.engine.task import SimulationTask
from ketlab.runtime.context import ExecutionContext

SINGLE = "complex64"
DOUBLE = "complex128"
BASE_ERROR = 1e-7  # of one Pauli expectation in complex64, after a few gates
MIN_SIGNAL_TO_ERROR = 1e3  # a result must keep three significant digits

_ERROR_PER_GATE = 2e-8
_MAX_ABSOLUTE_ERROR = 1e-4
_SAMPLE_WEIGHT = 0.1  # shots do not resolve an error of _MAX_ABSOLUTE_ERROR in a probability
_MIN_CHANNEL_STRENGTH = 1e-5  # below this, 1 - strength keeps under three digits of strength
_MIN_COEFFICIENT_RATIO = 1e-6
_NEGLIGIBLE_COEFFICIENT_RATIO = 1e-14
_DOUBLE_TIME_FACTOR = 3  # upper estimate of a complex128 run's time, in complex64 runs
_EXACT_OPS = frozenset(("x", "z", "cx", "cz", "swap", BARRIER, MEASURE))


def estimate_pauli_error(ops: Sequence[Op]) -> float:
    """Return the typical complex64 error of one Pauli expectation after `ops`.

    Repetitions of one gate round identically, so their errors add linearly. The errors of distinct
    gates add in quadrature.
    """
    repetitions = Counter(op[:3] for op in ops if op.name not in _EXACT_OPS)
    return BASE_ERROR + _ERROR_PER_GATE * math.hypot(*repetitions.values())


def compute_coefficient_norm(terms: Iterable[Term]) -> float:
    """Return the 2-norm of the coefficients. The identity term has no rounding error."""
    return math.hypot(*(coefficient for pauli, coefficient in terms if pauli))


def has_unresolved_coefficient(terms: Iterable[Term]) -> bool:
    """Return True if a coefficient is below the complex64 error of the largest one."""
    magnitudes = [abs(coefficient) for pauli, coefficient in terms if pauli]
    max_magnitude = max(magnitudes, default=0.0)
    lower_bound = _NEGLIGIBLE_COEFFICIENT_RATIO * max_magnitude
    upper_bound = _MIN_COEFFICIENT_RATIO * max_magnitude
    return any(lower_bound < magnitude < upper_bound for magnitude in magnitudes)


def _is_over_error_limit(ops: Sequence[Op], weight: float) -> bool:
    upper_bound = BASE_ERROR + _ERROR_PER_GATE * len(ops)  # avoids a pass over a short circuit
    return (
        weight * upper_bound > _MAX_ABSOLUTE_ERROR
        and weight * estimate_pauli_error(ops) > _MAX_ABSOLUTE_ERROR
    )


def needs_double_for_energy(ops: Sequence[Op], terms: Sequence[Term]) -> bool:
    """Return True if complex64 is insufficient for the expectation of `terms` after `ops`."""
    weight = max(compute_coefficient_norm(terms), 1.0)
    return has_unresolved_coefficient(terms) or _is_over_error_limit(ops, weight)


def _get_output_weight(output: OutputRequest) -> float:
    if output.is_sampled:
        return _SAMPLE_WEIGHT
    return max(compute_coefficient_norm(output.terms), 1.0)


def _has_unresolved_channel(task: SimulationTask) -> bool:
    if not task.is_noisy or all(output.is_sampled for output in task.outputs):
        return False
    channels = (op for op in task.ops if op.kraus is not None)
    return any(0 < get_channel_strength(channel) < _MIN_CHANNEL_STRENGTH for channel in channels)


def needs_double_precision(task: SimulationTask) -> bool:
    """Return True if the task's depth, coefficients or noise rates exceed complex64."""
    return (
        any(has_unresolved_coefficient(output.terms) for output in task.outputs)
        or _is_over_error_limit(task.ops, max(map(_get_output_weight, task.outputs)))
        or _has_unresolved_channel(task)
    )


def estimate_task_error(task: SimulationTask) -> float:
    """Return the typical absolute complex64 error of the task's least accurate output."""
    return estimate_pauli_error(task.ops) * max(map(_get_output_weight, task.outputs))


def has_cancellation(ops: Sequence[Op], output: OutputRequest, value: OutputValue) -> bool:
    """Return True if the terms of `output` cancel to a total near their complex64 error."""
    if len(output.terms) < 2 or not isinstance(value, np.ndarray):
        return False
    products = value.real * np.array([term.coefficient for term in output.terms])
    total = abs(math.fsum(products))
    norm = math.hypot(*products)
    if total >= MIN_SIGNAL_TO_ERROR * (BASE_ERROR + _ERROR_PER_GATE * len(ops)) * norm:
        return False
    threshold = MIN_SIGNAL_TO_ERROR * estimate_pauli_error(ops)
    # Terms that are each zero to within their error give a total of zero without cancelling.
    return total < threshold * norm and norm > threshold * compute_coefficient_norm(output.terms)


def has_time_for_double(initial_seconds: float, context: ExecutionContext) -> bool:
    """Return True if a rerun in complex128 would finish by the deadline.

    `initial_seconds` is `context.remaining_seconds` from before the complex64 run.
    """
    single_run_seconds = initial_seconds - context.remaining_seconds
    return context.remaining_seconds > _DOUBLE_TIME_FACTOR * single_run_seconds


def format_precision_warning(absolute_error: float) -> str:
    """Return the warning for a result that required complex128 but was computed in complex64."""
    return (
        "This result requires complex128, which exceeds the memory limit or the deadline. The run "
        f"used complex64, with an absolute rounding error of about {absolute_error:.1g}."
    )
