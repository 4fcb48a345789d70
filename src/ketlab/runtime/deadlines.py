"""Stop a run that cannot meet the deadline, and leave time to return a partial result."""

import time

from ketlab.errors import DeadlineExceededError
from ketlab.runtime.context import ExecutionContext

GRACE_SECONDS = 4  # after the deadline, to build a reply from the completed work
MAX_PREDICTED_DEADLINES = 3  # predicted times are accurate to about this factor
_MIN_MEASUREMENT_SECONDS = 3.0  # before a measured rate is used


def start_grace_period(context: ExecutionContext) -> None:
    """Move the call's deadline to GRACE_SECONDS from now, unless it is already later."""
    context.extend_deadline(max(GRACE_SECONDS - context.remaining_seconds, 0.0))


def copy_with_grace(context: ExecutionContext) -> ExecutionContext:
    """Return a copy of `context` whose deadline is GRACE_SECONDS later."""
    return context.with_timeout(context.remaining_seconds + GRACE_SECONDS)


class ProgressMonitor:
    """Reports progress, and stops a run whose measured rate rules out the deadline."""

    def __init__(
        self, context: ExecutionContext, label: str, remedy: str, overrun_factor: float = 1.5
    ) -> None:
        """Allow the remaining work up to `overrun_factor` times the remaining time."""
        self._context = context
        self._label = label
        self._remedy = remedy
        self._overrun_factor = overrun_factor
        self._start_time = time.monotonic()

    def report_progress(self, fraction: float) -> None:
        """Report the completed `fraction` (0 to 1) to the client, and check the projection."""
        self._context.report_progress(fraction, 1, self._label)
        self.check_projection(fraction)

    def check_projection(self, fraction: float) -> None:
        """Raise DeadlineExceededError if the completed `fraction` (0 to 1) projects an overrun."""
        elapsed_seconds = time.monotonic() - self._start_time
        if elapsed_seconds <= _MIN_MEASUREMENT_SECONDS or not fraction:
            return
        projected_seconds = elapsed_seconds / fraction
        allowed_seconds = self._overrun_factor * self._context.remaining_seconds
        if projected_seconds - elapsed_seconds > allowed_seconds > 0:
            raise DeadlineExceededError(
                f"{self._label} would take about {projected_seconds:,.0f} s at the measured rate, "
                f"which exceeds the deadline of {self._context.timeout_seconds} s. "
                f"{self._remedy}, or raise {self._context.timeout_variable}."
            )
