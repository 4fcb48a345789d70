"""Select a simulator for a circuit, reserve its memory, and run it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ketlab.circuit.model import Circuit
from ketlab.engine.gpu.availability import has_gpu_engine
from ketlab.engine.options import EXACT_DISCARDED_WEIGHT, SimulationOptions
from ketlab.engine.output_kinds import OutputRequest
from ketlab.engine.precision import (
    DOUBLE,
    SINGLE,
    estimate_task_error,
    format_precision_warning,
    has_cancellation,
    has_time_for_double,
    needs_double_precision,
)
from ketlab.engine.precompilation import wait_for_kernels
from ketlab.engine.results import OutputValue
from ketlab.engine.selection import Selection, select_simulator, suggest_alternatives
from ketlab.engine.simulator import Simulator
from ketlab.engine.task import TaskAssignment, split_into_tasks
from ketlab.errors import (
    DeadlineExceededError,
    InvalidInputError,
    LimitExceededError,
    SimulationTooLargeError,
)
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.deadlines import start_grace_period

_MIN_REPLY_SECONDS = 1  # a sampled run that ends with less time than this gets the grace period


class SimulationResult(NamedTuple):
    """The value of each requested output, and how it was computed."""

    selection: Selection
    values: list[OutputValue]
    discarded_weight: float
    requested_shots: int = 0
    partial_shots: int | None = None  # the shots completed, if the deadline stopped the run


def _resolve_options(options: SimulationOptions, circuit: Circuit) -> SimulationOptions:
    """Fill in the precision and the device."""
    device = "cuda" if options.device == "cuda" else "cpu"
    if device == "cuda" and options.backend == "ketlab" and not has_gpu_engine():
        raise InvalidInputError(
            "options.backend='ketlab' with options.device='cuda' requires a GPU and the extra "
            "ketlab[gpu] on the server. Omit options.backend."
        )
    precision = options.precision or circuit.dtype
    return options._replace(precision=precision, device=device)


def _is_exact_single_precision(selection: Selection) -> bool:
    # The standard error of an estimate exceeds its rounding error, so complex64 suffices for it.
    plan = selection.plan
    if plan is None or selection.error:
        return False
    return plan.main_simulator.precision == SINGLE and not plan.is_estimate


def _select_double_precision(
    assignments: Sequence[TaskAssignment], options: SimulationOptions, context: ExecutionContext
) -> Selection | None:
    """Return an exact complex128 run that is predicted to fit, or None."""
    tasks = [assignment.task for assignment in assignments]
    selection = select_simulator(tasks, options._replace(precision=DOUBLE), context)
    plan = selection.plan
    if selection.error or plan is None or plan.is_estimate or plan.may_truncate:
        return None
    return selection if plan.predicted_seconds <= context.settings.max_seconds else None


def _add_precision_warning(
    assignments: Sequence[TaskAssignment], context: ExecutionContext
) -> None:
    max_error = max(estimate_task_error(assignment.task) for assignment in assignments)
    context.add_warning(format_precision_warning(max_error))


def _plan_tasks(
    circuit: Circuit,
    options: SimulationOptions,
    outputs: Sequence[OutputRequest],
    context: ExecutionContext,
) -> tuple[Selection, list[TaskAssignment]]:
    resolved_options = _resolve_options(options, circuit)
    assignments = split_into_tasks(circuit, resolved_options, outputs, context)
    tasks = [assignment.task for assignment in assignments]
    selection = select_simulator(tasks, resolved_options, context)
    can_upgrade = not options.precision and _is_exact_single_precision(selection)
    if can_upgrade and any(map(needs_double_precision, tasks)):
        if double_selection := _select_double_precision(assignments, resolved_options, context):
            return double_selection, assignments
        _add_precision_warning(assignments, context)
    return selection, assignments


def plan_simulation(
    circuit: Circuit,
    options: SimulationOptions,
    outputs: Sequence[OutputRequest],
    context: ExecutionContext,
) -> Selection:
    """Return what `simulate_circuit` would select. If nothing fits, its `error` is set."""
    selection, _ = _plan_tasks(circuit, options, outputs, context)
    return selection


def _create_truncation_error(
    simulator: Simulator, discarded_weight: float
) -> SimulationTooLargeError:
    return SimulationTooLargeError(
        "The circuit is too entangled to run exactly: within the memory and time limits, an MPS "
        f"discards at least {discarded_weight:.2g} of the state's weight. Set "
        "options.allow_approximate to get the truncated result and its total discarded weight. "
        f"Alternatively: {suggest_alternatives(simulator.task)}"
    )


def _execute_selection(
    selection: Selection,
    assignments: Sequence[TaskAssignment],
    options: SimulationOptions,
    outputs: Sequence[OutputRequest],
    context: ExecutionContext,
) -> SimulationResult:
    plan = selection.plan
    assert plan is not None
    value_by_index: dict[int, OutputValue] = {}
    max_discarded_weight = 0.0
    pending_seconds = plan.predicted_seconds  # predicted, for the runs not yet started
    partial_shot_counts = []
    for assignment, (simulator, postprocessor) in zip(assignments, plan.runs, strict=True):
        is_last = assignment is assignments[-1]
        if simulator.needs_kernels:
            wait_for_kernels(simulator.precision, context)
        memory_bytes = simulator.memory_bytes + postprocessor.memory_bytes
        run_seconds = simulator.predicted_seconds - simulator.startup_seconds
        with context.reserve_resources(memory_bytes, simulator.description, seconds=run_seconds):
            run_context = context
            if simulator.returns_partial and not is_last:  # reserve time for the later tasks
                time_fraction = simulator.predicted_seconds / pending_seconds
                run_context = context.with_timeout(time_fraction * context.remaining_seconds)
            pending_seconds -= simulator.predicted_seconds
            simulator_values, discarded_weight, partial_shots = simulator.run_task(run_context)
            if partial_shots is not None:
                partial_shot_counts.append(partial_shots)
            is_near_deadline = context.remaining_seconds < _MIN_REPLY_SECONDS
            if simulator.returns_partial and is_last and is_near_deadline:
                start_grace_period(context)
            if discarded_weight > EXACT_DISCARDED_WEIGHT and not options.allow_approximate:
                raise _create_truncation_error(simulator, discarded_weight)
            task_values = postprocessor.compute_values(simulator_values, options.seed)
            value_by_index.update(zip(assignment.output_indices, task_values, strict=True))
        max_discarded_weight = max(max_discarded_weight, discarded_weight)
    for index, output in enumerate(outputs):
        if transform := output.definition.transform:
            value_by_index[index] = transform(output, np.asarray(value_by_index[index]))
    return SimulationResult(
        selection,
        [value_by_index[index] for index in range(len(outputs))],
        max_discarded_weight,
        requested_shots=assignments[-1].task.shots,
        partial_shots=min(partial_shot_counts, default=None),
    )


def _has_any_cancellation(result: SimulationResult, assignments: Sequence[TaskAssignment]) -> bool:
    return any(
        has_cancellation(task.ops, output, result.values[index])
        for task, output_indices in assignments
        for output, index in zip(task.outputs, output_indices, strict=True)
    )


def simulate_circuit(
    circuit: Circuit,
    options: SimulationOptions,
    outputs: Sequence[OutputRequest],
    context: ExecutionContext,
    *,
    allow_partial: bool = False,
) -> SimulationResult:
    """Simulate `circuit` with the cheapest suitable method, and return the values of `outputs`.

    `options.noise` may be a UniformNoise, or a DeviceNoise to predict a device's results. With
    `allow_partial`, a run that reaches the deadline returns the shots that it completed.
    """
    selection, assignments = _plan_tasks(circuit, options, outputs, context)
    if selection.error:
        raise selection.error
    initial_seconds = context.remaining_seconds
    result = _execute_selection(selection, assignments, options, outputs, context)
    if result.partial_shots is not None and not allow_partial:
        raise DeadlineExceededError(
            f"Only {result.partial_shots:,} of {result.requested_shots:,} shots finished by the "
            "deadline. Use fewer shots, or raise KETLAB_MAX_SECONDS."
        )
    can_upgrade = not options.precision and _is_exact_single_precision(selection)
    if not (can_upgrade and _has_any_cancellation(result, assignments)):
        return result
    if has_time_for_double(initial_seconds, context):
        resolved_options = _resolve_options(options, circuit)
        if double_selection := _select_double_precision(assignments, resolved_options, context):
            with suppress(LimitExceededError):
                return _execute_selection(double_selection, assignments, options, outputs, context)
            start_grace_period(context)
    _add_precision_warning(assignments, context)
    return result
