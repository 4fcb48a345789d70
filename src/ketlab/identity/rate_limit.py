"""Fixed-window rate limiting."""

import math
import time
from dataclasses import dataclass

from cachetools import LRUCache

from ketlab.identity.caller import HttpError

GLOBAL_KEY = ""  # the key of a limit that all callers share


@dataclass
class _RateWindow:
    end_time: float  # on the time.monotonic() clock
    event_count: int = 0


class FixedWindowRateLimiter:
    """Allows `limit` events per key in each window of `window_seconds`.

    Above `max_keys` keys, the least recently used key is evicted. Not thread-safe: use it only
    from the event loop.
    """

    def __init__(self, limit: int, window_seconds: float, max_keys: int = 10_000) -> None:
        self._limit = limit
        self._window_seconds = window_seconds
        self._windows: LRUCache[str, _RateWindow] = LRUCache(max_keys)

    def _get_current_window(self, key: str) -> _RateWindow:
        window = self._windows.get(key)
        now = time.monotonic()
        if window is None or window.end_time <= now:
            window = _RateWindow(now + self._window_seconds)
            self._windows[key] = window
        return window

    def is_exhausted(self, key: str) -> bool:
        """Return True if `key` has reached the limit in its current window."""
        return key in self._windows and self._get_current_window(key).event_count >= self._limit

    def record_usage(self, key: str, event_count: int = 1) -> None:
        """Add `event_count` to the current window of `key`. A negative count refunds events."""
        window = self._get_current_window(key)
        window.event_count = max(window.event_count + event_count, 0)

    def try_acquire(self, key: str) -> bool:
        """Record one event and return True, or return False if `key` has reached the limit."""
        if self.is_exhausted(key):
            return False
        self.record_usage(key)
        return True

    def acquire_or_raise(self, key: str) -> None:
        """Record one event, or raise HTTP 429 if `key` has reached the limit."""
        if not self.try_acquire(key):
            remaining_seconds = self._get_current_window(key).end_time - time.monotonic()
            raise HttpError(429, "rate_limited", max(math.ceil(remaining_seconds), 1))
