"""Per-caller quotas of threads, concurrent calls and CPU time."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from weakref import WeakValueDictionary

import anyio

from ketlab.errors import ServerBusyError

# (threads, concurrent calls). There are more threads than runs that AdmissionController admits or
# queues (134 in all, 11 for one of many callers), so one is always free for a call with no slot.
_SERVER_LIMITS = (192, inf)
_CALLER_LIMITS = (14, 64)
# Python runs one thread at a time, so one caller's many busy threads would slow everyone's calls.
# Together they get this fraction of a core. A caller's only running call is never throttled.
_CONCURRENT_CPU_FRACTION = 0.6
_BURST_SECONDS = 0.1


class CallerQuota:
    """One caller's thread limiter, call count and CPU budget."""

    def __init__(self, thread_count: int, max_call_count: float) -> None:
        self.thread_limiter = anyio.CapacityLimiter(thread_count)
        self.call_count = 0
        self._max_call_count = max_call_count
        self._resume_time = 0.0
        self._lock = threading.Lock()

    def compute_pause_seconds(self, cpu_seconds: float) -> float:
        """Return how long a thread must sleep after it has used `cpu_seconds`."""
        if self._max_call_count == inf or self.thread_limiter.borrowed_tokens < 2:
            return 0.0
        with self._lock:
            now = time.monotonic()
            self._resume_time = (
                max(self._resume_time, now - _BURST_SECONDS)
                + cpu_seconds / _CONCURRENT_CPU_FRACTION
            )
            return self._resume_time - now

    @contextmanager
    def track_call(self) -> Iterator[None]:
        """Count a call during the block. Raise ServerBusyError if the caller is at its limit."""
        if self.call_count >= self._max_call_count:
            raise ServerBusyError(
                f"{self.call_count} of your calls are running, which is the limit. Try again when "
                "some have finished."
            )
        self.call_count += 1
        try:
            yield
        finally:
            self.call_count -= 1


class QuotaRegistry:
    """The quotas of all callers, for the event loop only. One lasts while it has a call."""

    def __init__(self, *, many_callers: bool) -> None:
        self.server_quota = CallerQuota(*_SERVER_LIMITS)
        self._caller_limits = _CALLER_LIMITS if many_callers else _SERVER_LIMITS
        self._quotas: WeakValueDictionary[str, CallerQuota] = WeakValueDictionary()

    @property
    def active_call_count(self) -> int:
        return sum(quota.call_count for quota in self._quotas.values())

    def get_quota(self, owner: str) -> CallerQuota:
        """Return the quota of `owner`, and create it if there is none."""
        return self._quotas.get(owner) or self._quotas.setdefault(
            owner, CallerQuota(*self._caller_limits)
        )
