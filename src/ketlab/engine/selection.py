"""Select the simulator with the lowest predicted cost, or explain why none fits the limits."""

import pkgutil
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ketlab.engine.cost_model import WORKER_STARTUP_SECONDS, predict_planning_seconds
from ketlab.engine.dense.lowering import StateTooLargeError
from ketlab.engine.options import SimulationOptions
from ketlab.engine.postprocessing import OutputPostprocessor
from ketlab.engine.registry import METHODS, SimulationMethod, StateKind
from ketlab.engine.simulator import (
    SamplingRequiredError,
    Simulator,
    UnsupportedTaskError,
    get_memory_limit,
)
from ketlab.engine.task import SimulationTask
from ketlab.errors import (
    InvalidInputError,
    KetlabError,
    LimitExceededError,
    SimulationTooLargeError,
)
from ketlab.runtime.context import ExecutionContext, format_bytes
from ketlab.runtime.deadlines import MAX_PREDICTED_DEADLINES
from ketlab.settings import Settings

_SAMPLING_COST_PENALTY = 0.1  # fraction of the deadline, added for an estimate from shots
_OVERRUN_WEIGHT = 0.01  # of two partial runs, prefer the one that completes more shots


class ExecutionPlan:
    """One method's planned runs, one for each task of a call, and their predicted cost."""

    def __init__(
        self, runs: list[tuple[Simulator, OutputPostprocessor]], deadline_seconds: float
    ) -> None:
        self.runs = runs
        self.main_simulator = runs[-1][0]  # the one with the peak memory
        self.predicted_seconds = 0.0
        self.memory_bytes = 0
        self.is_estimate = False
        self.may_truncate = False
        for simulator, postprocessor in runs:
            self.predicted_seconds += simulator.predicted_seconds
            run_bytes = simulator.memory_bytes + postprocessor.memory_bytes
            if run_bytes > self.memory_bytes:
                self.main_simulator = simulator
                self.memory_bytes = run_bytes
            self.is_estimate |= not (simulator.is_exact and postprocessor.is_exact)
            self.may_truncate |= simulator.may_truncate
        self.returns_partial = all(simulator.returns_partial for simulator, _ in runs)

        self.cost_seconds = self.predicted_seconds
        if (
            self.returns_partial and self.predicted_seconds > deadline_seconds
        ):  # it ends at the deadline
            self.cost_seconds = deadline_seconds + _OVERRUN_WEIGHT * self.predicted_seconds
        penalty = _SAMPLING_COST_PENALTY if self.is_estimate else 0.0
        if self.may_truncate:
            penalty += 1
        self.cost_seconds += deadline_seconds * penalty

    def describe_failure_risk(self, settings: Settings) -> str | None:
        """Return why the run could be rejected after it has started, or None."""
        if self.predicted_seconds > settings.max_seconds and not self.returns_partial:
            return (
                f"{self._describe_overrun(settings)} This simulator has no partial result, so the "
                "run fails unless it is faster than predicted."
            )
        risks = (simulator.describe_failure_risk() for simulator, _ in self.runs)
        return next(filter(None, risks), None)

    def _describe_overrun(self, settings: Settings) -> str:
        return (
            f"The run would take about {self.predicted_seconds:,.0f} s, which exceeds the limit of "
            f"{settings.max_seconds} s ({Settings.get_variable_name('max_seconds')})."
        )

    def find_limit_error(
        self, options: SimulationOptions, settings: Settings
    ) -> LimitExceededError | None:
        """Return the error for the memory or time limit that the plan exceeds, or None."""
        limit_bytes, limit_name = get_memory_limit(options, settings)
        if self.memory_bytes > limit_bytes:
            return LimitExceededError(
                f"{self.main_simulator.description} needs {format_bytes(self.memory_bytes)} of "
                f"memory, which exceeds the limit of {format_bytes(limit_bytes)} ({limit_name})."
            )
        if self.returns_partial or self.main_simulator.monitors_rate:
            max_seconds: float = MAX_PREDICTED_DEADLINES * settings.max_seconds
        else:  # it would return nothing at the deadline; its worker may have started already
            max_seconds = settings.max_seconds + WORKER_STARTUP_SECONDS
        if self.predicted_seconds > max_seconds:
            return LimitExceededError(self._describe_overrun(settings))
        return None


@cache
def _load_simulator_class(class_path: str) -> type[Simulator]:
    simulator_class: type[Simulator] = pkgutil.resolve_name(f"ketlab.engine.methods.{class_path}")
    return simulator_class


def _get_state_kind(task: SimulationTask) -> StateKind:
    if task.is_noisy:
        return "noisy"
    return "dynamic" if task.is_dynamic else "pure"


def _check_noise_support(options: SimulationOptions) -> None:
    """Raise InvalidInputError if no method with the requested mode or backend supports noise."""
    noisy_methods = [method for method in METHODS if "noisy" in method.state_kinds]
    noisy_modes = ("auto", *dict.fromkeys(method.name for method in noisy_methods))
    if options.mode not in noisy_modes:
        *other_modes, last_mode = map(repr, noisy_modes)
        raise InvalidInputError(
            f"options.mode={options.mode!r} does not support noise. Use mode "
            f"{', '.join(other_modes)} or {last_mode}."
        )
    if not any(options.backend in method.backends for method in noisy_methods):
        raise InvalidInputError(
            f"options.backend={options.backend!r} does not support noise. Omit options.backend."
        )


def _get_candidate_methods(
    task: SimulationTask, options: SimulationOptions, settings: Settings
) -> list[SimulationMethod]:
    """Return the methods that `options` allow for `task`, in planning order; raise if none."""
    mode = options.mode
    backend = options.backend
    state_kind = _get_state_kind(task)
    if task.is_noisy:
        _check_noise_support(options)

    def is_candidate(method: SimulationMethod) -> bool:
        if backend not in method.backends or options.device not in method.devices:
            return False
        if backend == "auto" and not method.is_configured(settings, options.device):
            return False
        if mode == method.name:
            return True
        return (mode == "auto" or mode in method.modes) and state_kind in method.state_kinds

    methods = list(filter(is_candidate, METHODS))
    if not methods:
        conflict = "device='cuda'" if options.device == "cuda" else f"backend={backend!r}"
        raise InvalidInputError(
            f"options.mode={mode!r} is incompatible with options.{conflict}. Omit one of them."
        )
    return methods


def _plan_run(
    simulator_class: type[Simulator],
    task: SimulationTask,
    options: SimulationOptions,
    context: ExecutionContext,
) -> tuple[Simulator, OutputPostprocessor]:
    noise = options.noise
    try:
        postprocessor = OutputPostprocessor(task, noise, context, sample_probabilities=False)
        return simulator_class(postprocessor.task, options, context), postprocessor
    except SamplingRequiredError:
        postprocessor = OutputPostprocessor(task, noise, context, sample_probabilities=True)
        return simulator_class(postprocessor.task, options, context), postprocessor


def suggest_alternatives(task: SimulationTask) -> str:
    """Return a sentence with the remedies for a task that is too large."""
    remedy = "Use fewer wires, gates or shots" if task.is_mixed else "Use fewer wires or gates"
    if task.is_noisy and not task.is_dynamic:
        return f"{remedy}, or omit the noise."
    return f"{remedy}."


class Selection(NamedTuple):
    """The selected plan and the reason for it. If `error` is set, no plan fits the limits."""

    mode: str
    plan: ExecutionPlan | None
    reason: str
    error: KetlabError | None = None


def _build_failed_selection(
    failures: Sequence[tuple[str, KetlabError]],
    over_limit_plan: ExecutionPlan | None,
    task: SimulationTask,
    options: SimulationOptions,
) -> Selection:
    """Combine each (mode, error) in `failures`. Raise if an explicit mode is unsupported."""
    causes = " ".join(
        f"{mode}: {error.reason if isinstance(error, StateTooLargeError) else error}"
        for mode, error in failures
    )
    is_mode_explicit = options.mode != "auto"
    if is_mode_explicit and all(isinstance(error, UnsupportedTaskError) for _, error in failures):
        raise InvalidInputError(
            f"options.mode={options.mode!r} cannot run the circuit. {causes} Use mode 'auto'."
        )
    message = f"No simulator fits. {causes} {suggest_alternatives(task)}"
    if is_mode_explicit:
        message += " Mode 'auto' may find another simulator."
    mode = over_limit_plan.main_simulator.mode if over_limit_plan else failures[0][0]
    return Selection(mode, over_limit_plan, message, SimulationTooLargeError(message))


def _should_plan_method(
    method: SimulationMethod, best_plan: ExecutionPlan, task: SimulationTask
) -> bool:
    """Return True if `method` might improve on `best_plan` by more than its planning time."""
    if method.is_fallback:
        return best_plan.may_truncate
    planning_seconds = predict_planning_seconds(
        len(task.ops), has_slow_startup=method.has_slow_startup
    )
    return best_plan.cost_seconds > planning_seconds


def select_simulator(
    tasks: Sequence[SimulationTask], options: SimulationOptions, context: ExecutionContext
) -> Selection:
    """Plan `tasks` with each candidate method, and return the cheapest plan within the limits."""
    main_task = tasks[-1]
    best_plan = None
    over_limit_plan = None
    failures: list[tuple[str, KetlabError]] = []
    for method in _get_candidate_methods(main_task, options, context.settings):
        if best_plan and not _should_plan_method(method, best_plan, main_task):
            continue
        simulator_class = _load_simulator_class(method.class_path)
        try:
            runs = [_plan_run(simulator_class, task, options, context) for task in tasks]
        except (UnsupportedTaskError, StateTooLargeError) as error:
            failures.append((method.name, error))
            continue
        plan = ExecutionPlan(runs, context.settings.max_seconds)
        if limit_error := plan.find_limit_error(options, context.settings):
            over_limit_plan = over_limit_plan or plan
            failures.append((method.name, limit_error))
        elif best_plan is None or plan.cost_seconds < best_plan.cost_seconds:
            best_plan = plan
    if best_plan is None:
        return _build_failed_selection(failures, over_limit_plan, main_task, options)
    reason = best_plan.main_simulator.reason
    if options.mode != "auto" and not best_plan.may_truncate:
        reason = "options.mode selects it"
    return Selection(best_plan.main_simulator.mode, best_plan, reason)
