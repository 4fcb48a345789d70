"""Work, time and memory limits of a routing search."""

import time
from dataclasses import dataclass

from ketlab.circuit.device import Device
from ketlab.errors import LimitExceededError
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import Settings

EFFORT_SCALES = {"low": 0.1, "normal": 1.0, "high": 8.0}
_SEARCH_TIME_FRACTION = 0.5  # of the remaining time; the rest is for synthesis and verification
_BYTES_PER_QUBIT_PAIR = 40
_BYTES_PER_GATE = 4000
# Approximate CPU times at normal effort. The search time is bounded, because its state count is.
_BASE_SECONDS_PER_GATE = 1e-3
_SEARCH_SECONDS_PER_GATE = 0.015
_MAX_SEARCH_SECONDS = 3.0
_MAX_GROWTH_FACTOR = 5  # times the gate limit, or times its default if that is larger


@dataclass(frozen=True)
class SearchBudget:
    """The limits and the seed of one search."""

    scale: float  # multiplies a state count, so that the result does not depend on machine load
    seed: int
    deadline: float  # in time.time() seconds, a clock that worker processes share
    settings: Settings

    @classmethod
    def from_effort(
        cls, effort: str, seed: int, timeout_seconds: float | None, context: ExecutionContext
    ) -> "SearchBudget":
        """Create a budget that starts now. `effort` is a key of EFFORT_SCALES."""
        search_seconds = min(
            _SEARCH_TIME_FRACTION * context.remaining_seconds,
            timeout_seconds or context.remaining_seconds,
        )
        return cls(EFFORT_SCALES[effort], seed, time.time() + search_seconds, context.settings)

    @property
    def is_expired(self) -> bool:
        """Whether the deadline has passed."""
        return time.time() > self.deadline


def estimate_search_bytes(device: Device, gate_count: int) -> int:
    """Return the approximate peak memory of routing `gate_count` gates on `device`."""
    return _BYTES_PER_QUBIT_PAIR * len(device.gate_errors) ** 2 + _BYTES_PER_GATE * gate_count


def estimate_search_seconds(
    gate_count: int, effort: str, timeout_seconds: float | None = None
) -> float:
    """Return the approximate CPU time of the search and of the passes around it."""
    normal_seconds = min(_SEARCH_SECONDS_PER_GATE * gate_count, _MAX_SEARCH_SECONDS)
    search_seconds = EFFORT_SCALES[effort] * normal_seconds
    if timeout_seconds:
        search_seconds = min(search_seconds, timeout_seconds)
    return search_seconds + _BASE_SECONDS_PER_GATE * gate_count


def check_routed_size(instruction_count: int, settings: Settings, remedy: str) -> None:
    """Raise LimitExceededError if a routed circuit is too long. `remedy` completes "Use ..."."""
    limit = _MAX_GROWTH_FACTOR * max(settings.max_gates, 200_000)
    if instruction_count > limit:
        raise LimitExceededError(
            f"The routed circuit exceeds the limit of {limit:,} instructions. Use {remedy}, or a "
            "topology with more edges."
        )


def warn_search_timeout(context: ExecutionContext) -> None:
    """Add the warning that the search reached its deadline."""
    context.add_warning(
        "The routing search timed out and returned its best result so far. The circuit is correct, "
        "but the same seed may produce a different one."
    )
