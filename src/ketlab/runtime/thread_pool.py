"""A pool of threads that never exit, for all code that may load or initialize a native library.

A library may keep process-wide state in the storage of the thread that initialized it. Qiskit's
allocator does, and segfaults after that thread exits, as anyio's threads do when idle for 10 s.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
_JobQueue: TypeAlias = "SimpleQueue[tuple[Callable[[], Any], Future[Any]]]"

# A stack, so that sequential calls reuse one thread and its scratch arrays. ThreadPoolExecutor
# rotates through its threads, and blocks the interpreter's exit until their jobs return.
_idle_queues: list[_JobQueue] = []
if hasattr(os, "register_at_fork"):  # a forked child has none of these threads
    os.register_at_fork(after_in_child=_idle_queues.clear)


def _run_next_job(queue: _JobQueue) -> None:
    job, future = queue.get()
    try:
        result = job()
    except BaseException as error:
        _idle_queues.append(queue)
        future.set_exception(error)
    else:
        _idle_queues.append(queue)  # before the caller wakes, so that its next job finds the thread
        future.set_result(result)


def _run_jobs(queue: _JobQueue) -> None:
    while True:
        _run_next_job(queue)  # in its own frame, so that an idle thread references no result


def submit_job(job: Callable[[], T]) -> Future[T]:
    """Start `job` immediately, on a new thread if none is idle. The caller bounds concurrency."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    try:
        queue = _idle_queues.pop()
    except IndexError:
        queue = SimpleQueue()
        threading.Thread(target=_run_jobs, args=(queue,), name="ketlab-pool", daemon=True).start()
    queue.put((job, future))
    return future
