"""The memory and processor slots that the calls of one server share.

Work is admitted by its estimated duration. Short and long runs have separate slots and queues, so
a short run never waits for a long one.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ketlab.errors import DeadlineExceededError, ServerBusyError

POLL_SECONDS = 0.05
# The longest estimated duration in each size class.
INSTANT_SECONDS = 0.02
SHORT_SECONDS = 5.0
_OVERRUN_SECONDS = 2.0
_SLOT_COUNT = 2  # for short runs, and again for long runs
_MAX_WAITING = 64
_MAX_WAITING_PER_CALLER = 4
_UNTRACKED_BYTES = 1 << 20  # an instant run this small starts even if all memory is reserved
# Memory beyond the budget for runs that are not long, since long runs may hold all of the budget.
_MAX_HEADROOM_BYTES = 1 << 26
_HEADROOM_DIVISOR = 16


class SizeClass(IntEnum):
    """The duration class of a run, which selects its slots and queue."""

    INSTANT = 0  # takes no slot
    SHORT = 1
    LONG = 2

    @classmethod
    def from_seconds(cls, seconds: float) -> "SizeClass":
        """Return the class of a run with this estimated duration."""
        return cls((seconds > INSTANT_SECONDS) + (seconds > SHORT_SECONDS))


class _Limits(NamedTuple):
    memory_bytes: int
    slot_count: int


@dataclass(eq=False)
class _Reservation:
    owner: str
    memory_bytes: int
    size_class: SizeClass
    start_time: float = 0.0


class AdmissionController:
    """Start a run when memory and a slot are free, and queue it fairly until then."""

    def __init__(self, memory_bytes: int, caller_memory_bytes: int | None = None) -> None:
        """With `caller_memory_bytes`, limit each caller to that much memory, and to one slot and
        _MAX_WAITING_PER_CALLER queue entries in each size class.
        """
        is_shared = caller_memory_bytes is not None
        self._condition = threading.Condition()
        self._server_limits = _Limits(memory_bytes, _SLOT_COUNT)
        self._caller_limits = (
            _Limits(caller_memory_bytes or 0, 1) if is_shared else self._server_limits
        )
        self._max_waiting_per_caller = _MAX_WAITING_PER_CALLER if is_shared else _MAX_WAITING
        self._running: list[_Reservation] = []
        self._waiting: list[_Reservation] = []

    def _is_within_limits(
        self, reservation: _Reservation, others: list[_Reservation], limits: _Limits
    ) -> bool:
        reservations = [reservation, *others]
        used_slots = sum(other.size_class is reservation.size_class for other in reservations)
        if reservation.size_class is not SizeClass.INSTANT and used_slots > limits.slot_count:
            return False
        if sum(other.memory_bytes for other in reservations) <= limits.memory_bytes:
            return True
        headroom = min(limits.memory_bytes // _HEADROOM_DIVISOR, _MAX_HEADROOM_BYTES)
        small_memory = sum(
            other.memory_bytes for other in reservations if other.size_class < SizeClass.LONG
        )
        return (
            reservation.size_class < SizeClass.LONG
            and small_memory <= headroom
            and sum(other.memory_bytes for other in reservations) <= limits.memory_bytes + headroom
        )

    def _is_within_caller_limits(self, reservation: _Reservation) -> bool:
        same_owner = [other for other in self._running if other.owner == reservation.owner]
        return self._is_within_limits(reservation, same_owner, self._caller_limits)

    def _reclassify_overruns(self) -> None:
        """A short run that outlasts _OVERRUN_SECONDS continues as a long run, and frees its slot.

        At most twice the long slots are in use, which bounds the threads and worker processes.
        """
        cutoff = time.monotonic() - _OVERRUN_SECONDS
        for reservation in self._running:
            if reservation.size_class is SizeClass.SHORT and reservation.start_time < cutoff:
                owners = [run.owner for run in self._running if run.size_class is SizeClass.LONG]
                if (
                    len(owners) < 2 * self._server_limits.slot_count
                    and owners.count(reservation.owner) < 2 * self._caller_limits.slot_count
                ):
                    reservation.size_class = SizeClass.LONG

    def _can_start(self, reservation: _Reservation) -> bool:
        """Return True if `reservation` fits beside the running ones and those ahead of it.

        Only each other caller's first reservation in the same queue counts, and only if that
        caller's own runs do not block it.
        """
        self._reclassify_overruns()
        ahead: dict[str, _Reservation] = {}
        for other in self._waiting[: self._waiting.index(reservation)]:
            is_same_queue = other.size_class is reservation.size_class is not SizeClass.INSTANT
            if (
                is_same_queue
                and other.owner != reservation.owner
                and self._is_within_caller_limits(other)
            ):
                ahead.setdefault(other.owner, other)
        before = [*self._running, *ahead.values()]
        return self._is_within_caller_limits(reservation) and self._is_within_limits(
            reservation, before, self._server_limits
        )

    def _wait_for_admission(
        self, reservation: _Reservation, check_deadline: Callable[[], None]
    ) -> None:
        if self._can_start(reservation):
            return
        is_long = reservation.size_class is SizeClass.LONG
        owners = [
            other.owner
            for other in self._waiting
            if (other.size_class is SizeClass.LONG) == is_long
        ]
        if (
            len(owners) > _MAX_WAITING
            or owners.count(reservation.owner) > self._max_waiting_per_caller
        ):
            raise ServerBusyError(
                f"Too many {'large' if is_long else 'small'} runs are waiting. Try again in a few "
                "seconds."
            )
        while not self._can_start(reservation):
            self._condition.wait(POLL_SECONDS)
            try:
                check_deadline()
            except DeadlineExceededError:
                raise ServerBusyError(
                    "The deadline passed while other large runs held the server. Try again."
                ) from None

    def _release_reservation(self, reservation: _Reservation) -> None:
        self._running.remove(reservation)
        self._waiting.sort(key=lambda other: other.owner == reservation.owner)  # round robin
        self._condition.notify_all()

    @contextmanager
    def reserve_capacity(
        self,
        owner: str,
        memory_bytes: int,
        size_class: SizeClass,
        check_deadline: Callable[[], None],
    ) -> Iterator[None]:
        """Wait for admission, calling `check_deadline` meanwhile, and hold it during the block."""
        if size_class is SizeClass.INSTANT and memory_bytes <= _UNTRACKED_BYTES:
            yield
            return
        reservation = _Reservation(owner, memory_bytes, size_class)
        with self._condition:
            self._waiting.append(reservation)
            try:
                self._wait_for_admission(reservation, check_deadline)
            finally:
                self._waiting.remove(reservation)
            reservation.start_time = time.monotonic()
            self._running.append(reservation)
        try:
            yield
        finally:
            with self._condition:
                self._release_reservation(reservation)
