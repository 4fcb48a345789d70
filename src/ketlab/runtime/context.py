"""The execution context of one call: its limits, deadline, cancellation, progress and memory."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast

from ketlab.errors import DeadlineExceededError, LimitExceededError, format_value
from ketlab.runtime.admission import SHORT_SECONDS, AdmissionController, SizeClass
from ketlab.settings import LimitName, Settings, TimeoutName

P = ParamSpec("P")
T = TypeVar("T")

_PROGRESS_INTERVAL_SECONDS = 0.25
_BYTE_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_holds_slot = ContextVar("holds_slot", default=False)


def format_bytes(size: int) -> str:
    """Return `size` in binary units, with three significant digits."""
    if size.bit_length() > 70:
        return f"2^{size.bit_length() - 1} bytes"
    power = min(max(size.bit_length() - 1, 0) // 10, len(_BYTE_UNITS) - 1)
    return f"{size / 1024**power:.3g} {_BYTE_UNITS[power]}"


class TransportHooks:
    """The services of the transport. These defaults serve code that runs outside a server."""

    def check_cancelled(self) -> None:
        """Raise if the client has cancelled the call."""

    def throttle_thread(self) -> None:
        """Sleep if the caller's threads have exceeded their CPU quota."""

    def report_progress(self, done: float, total: float, message: str) -> None:
        """Send a progress notification."""

    def run_isolated(self, seconds: float, job: Callable[[], Any]) -> Any:
        """Run `job` in a process that can be killed, and raise TimeoutError after `seconds`."""
        return job()


@dataclass
class ExecutionContext:
    """The limits, deadline and warnings of one call. Every long computation takes one."""

    settings: Settings
    admission: AdmissionController
    hooks: TransportHooks = field(default_factory=TransportHooks)
    owner: str = ""
    warnings: list[str] = field(default_factory=list)
    start_time: float = field(default_factory=time.monotonic)
    deadline_setting: TimeoutName = "max_seconds"
    _deadline_offset: float = 0.0
    _last_report_time: float = 0.0

    @classmethod
    def create_standalone(cls, settings: Settings) -> "ExecutionContext":
        """Create a context that shares no memory budget or slots with other calls."""
        return cls(settings, AdmissionController(settings.max_memory_bytes))

    @property
    def timeout_seconds(self) -> int:
        """The configured timeout of the call."""
        return int(getattr(self.settings, self.deadline_setting))

    @property
    def timeout_variable(self) -> str:
        """The environment variable that sets `timeout_seconds`."""
        return Settings.get_variable_name(self.deadline_setting)

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline; negative after it."""
        return self.start_time + self.timeout_seconds + self._deadline_offset - time.monotonic()

    def extend_deadline(self, seconds: float) -> None:
        """Move the deadline `seconds` later."""
        self._deadline_offset += seconds

    def with_timeout(self, seconds: float) -> "ExecutionContext":
        """Return a copy whose deadline is `seconds` from now. It shares the call's warnings."""
        offset = self._deadline_offset + seconds - self.remaining_seconds
        return replace(self, _deadline_offset=offset)

    def check_deadline(self) -> None:
        """Raise if the call was cancelled or its deadline has passed. Call it between steps."""
        self.hooks.check_cancelled()
        if self.remaining_seconds < 0:
            raise self._create_deadline_error()

    def throttle_and_check(self) -> None:
        """Apply the CPU quota and check the deadline. For Python loops, which hold the GIL."""
        self.hooks.throttle_thread()
        self.check_deadline()

    def iterate_with_checks(self, items: Iterable[T]) -> Iterator[T]:
        """Yield `items`, and call `throttle_and_check` once for every 128 of them."""
        for index, item in enumerate(items, 1):
            if not index & 127:
                self.throttle_and_check()
            yield item

    def _create_deadline_error(self) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"The call did not finish in {self.timeout_seconds} s. Use fewer wires or gates, or "
            f"raise {self.timeout_variable}."
        )

    def report_progress(self, done: float, total: float, message: str) -> None:
        """Report progress at most four times a second, so that short calls report none."""
        now = time.monotonic()
        if now - max(self._last_report_time, self.start_time) >= _PROGRESS_INTERVAL_SECONDS:
            self._last_report_time = now
            self.hooks.report_progress(done, total, message)

    def add_warning(self, message: str) -> None:
        """Add a warning to the reply."""
        if message not in self.warnings:
            self.warnings.append(message)

    def check_limit(self, setting: LimitName, amount: int, label: str) -> None:
        """Raise LimitExceededError if `amount`, described by `label`, exceeds `setting`."""
        limit = getattr(self.settings, setting)
        if amount > limit:
            raise LimitExceededError(
                f"{label}: {format_value(amount)} exceeds the limit of {limit}. Reduce it, or "
                f"raise {Settings.get_variable_name(setting)} on the server."
            )

    def require_memory(self, size: int, label: str) -> None:
        """Raise LimitExceededError if `size` bytes exceed the server's whole memory limit."""
        limit = self.settings.max_memory_bytes
        if size > limit:
            variable = Settings.get_variable_name("max_memory_bytes")
            raise LimitExceededError(
                f"{label} needs {format_bytes(size)} of memory, which exceeds the limit of "
                f"{format_bytes(limit)}. Use fewer wires, or raise {variable}."
            )

    @contextmanager
    def reserve_resources(self, size: int, label: str, *, seconds: float) -> Iterator[None]:
        """Hold `size` bytes, and a slot in the size class of the estimated duration `seconds`.

        A nested reservation shares the outer slot: waiting for a second one could deadlock.
        """
        self.require_memory(size, label)
        size_class = SizeClass.INSTANT if _holds_slot.get() else SizeClass.from_seconds(seconds)
        with self.admission.reserve_capacity(self.owner, size, size_class, self.check_deadline):
            token = _holds_slot.set(_holds_slot.get() or size_class is not SizeClass.INSTANT)
            try:
                yield
            finally:
                _holds_slot.reset(token)

    def run_in_worker_process(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run library code that cannot be interrupted in a process that can be killed.

        The job always holds a slot, a short one by default, so slots bound the worker processes.
        """
        try:
            with self.reserve_resources(0, "A worker process", seconds=SHORT_SECONDS):
                return cast(
                    T,
                    self.hooks.run_isolated(self.remaining_seconds, partial(job, *args, **kwargs)),
                )
        except TimeoutError:
            raise self._create_deadline_error() from None
