"""Distribute slices of compiled work among threads, and check the deadline between slices."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

from ketlab.runtime.context import ExecutionContext

T = TypeVar("T")
R = TypeVar("R")


@cache
def _get_executor(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, thread_name_prefix="ketlab-kernel")


def parallel_map(
    job: Callable[[T], R],
    slices: Sequence[T],
    context: ExecutionContext,
    report: Callable[[float], None] | None = None,
) -> list[R]:
    """Return `job(slice)` for each slice, in order. `report` receives the completed fraction.

    The calling thread takes slices too, so a busy pool delays the result but cannot block it.
    """
    if len(slices) == 1 and report is None:
        context.check_deadline()
        return [job(slices[0])]
    results: dict[int, R] = {}
    queue = iter(range(len(slices)))  # taking from a range iterator is atomic

    def run_remaining_slices() -> None:
        for index in queue:
            results[index] = job(slices[index])

    extra_thread_count = context.settings.thread_count - 1
    futures = [
        _get_executor(extra_thread_count).submit(run_remaining_slices)
        for _ in range(min(extra_thread_count, len(slices) - 1))
    ]
    try:
        for index in queue:
            context.check_deadline()
            if report:
                report(index / len(slices))
            results[index] = job(slices[index])
    finally:
        for _ in queue:  # drain it, so that the other threads stop
            pass
        started = [future for future in futures if not future.cancel()]
        if started:
            wait(started)
    for future in started:
        future.result()
    return [results[index] for index in range(len(slices))]


def split_range(total: int, size: int) -> list[tuple[int, int]]:
    """Split range(total) into (start, stop) pairs of at most `size` elements."""
    return [(start, min(start + size, total)) for start in range(0, total, size)]
