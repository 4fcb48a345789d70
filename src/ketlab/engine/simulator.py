"""The interface of a simulation method: plan a task, predict its cost, and run it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ketlab.circuit.model import collect_wires
from ketlab.engine.options import MAX_ENTROPY_BITS, SimulationOptions
from ketlab.engine.output_kinds import Readout
from ketlab.engine.results import OutputValue
from ketlab.engine.task import SimulationTask
from ketlab.errors import InvalidInputError
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import Settings


class UnsupportedTaskError(InvalidInputError):
    """The simulator does not support the task. The message gives the reason."""


class SamplingRequiredError(Exception):
    """The simulator can only estimate the task's probabilities from shots."""


class SimulatorResult(NamedTuple):
    """The value of each output of one task."""

    values: list[OutputValue]
    discarded_weight: float = 0.0  # by MPS truncation
    partial_shots: int | None = None  # the shots completed, if the deadline stopped the run


def get_memory_limit(options: SimulationOptions, settings: Settings) -> tuple[int, str]:
    """Return the memory limit in bytes, and the name of the option or setting that imposes it."""
    requested_bytes = options.memory_limit_bytes
    if requested_bytes is not None and requested_bytes < settings.max_memory_bytes:
        return requested_bytes, "options.memory_limit_bytes"
    return settings.max_memory_bytes, "KETLAB_MAX_MEMORY_BYTES"


def describe_entropy_risk(task: SimulationTask, *, is_pure: bool) -> str | None:
    """Return a warning if an entropy output may exceed MAX_ENTROPY_BITS, or None."""
    active_wires = collect_wires(task.ops)
    for output in task.outputs:
        if output.readout is Readout.ENTROPY:
            wire_count = len(active_wires.intersection(output.wires))
            if is_pure:  # both sides of a cut have equal entropy, so the smaller side counts
                wire_count = min(wire_count, len(active_wires) - wire_count)
            if wire_count > MAX_ENTROPY_BITS:
                return (
                    f"The entropy output covers {wire_count} wires, and is rejected if more than "
                    f"{MAX_ENTROPY_BITS} of them are in superposition. Request fewer wires."
                )
    return None


def check_estimable(task: SimulationTask) -> None:
    """Raise unless shots can provide every output: samples, or Pauli expectations."""
    for output in task.outputs:
        if output.readout is Readout.PROBABILITIES:
            raise SamplingRequiredError
        if not (output.is_sampled or output.definition.is_shot_average):
            raise UnsupportedTaskError(
                f"The output {output.kind!r} cannot be estimated from shots."
            )
        if output.paulis and task.shots < 2:
            raise UnsupportedTaskError(
                f"A standard error requires at least 2 shots, got {task.shots}."
            )


class Simulator(ABC):
    """One planned run of a task.

    The constructor plans the run without allocating a state, or raises UnsupportedTaskError,
    StateTooLargeError or SamplingRequiredError.
    """

    mode: str
    backend = "ketlab"
    reason: str  # why this simulator suits the task
    description: str  # the subject of a sentence about its memory use
    state_bytes: int
    memory_bytes: int  # the peak, including the state
    predicted_seconds: float
    startup_seconds = 0.0  # the part of `predicted_seconds` that a worker process spends only once
    is_exact = True  # False if it estimates expectations from shots
    may_truncate = False
    needs_kernels = True
    returns_partial = False  # at the deadline it returns the completed shots
    monitors_rate = False  # it stops as soon as its measured rate rules out the deadline

    def __init__(
        self, task: SimulationTask, options: SimulationOptions, context: ExecutionContext
    ) -> None:
        assert options.precision is not None
        self.task = task
        self.options = options
        self.precision = options.precision

    def describe_failure_risk(self) -> str | None:
        """Return why the run could be rejected after it has started, or None."""
        return None

    @abstractmethod
    def run_task(self, context: ExecutionContext) -> SimulatorResult:
        """Execute the planned run, and return the value of each output of `task`."""
