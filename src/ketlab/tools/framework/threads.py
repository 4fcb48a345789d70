"""Run a call's blocking code in the thread pool, with cancellation and access to the event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import anyio
import anyio.from_thread
import anyio.lowlevel

from ketlab.runtime.thread_pool import submit_job

T = TypeVar("T")


@dataclass
class _JobState:
    loop: asyncio.AbstractEventLoop
    is_cancelled: bool = False
    cancel_scope: anyio.CancelScope | None = None  # of the coroutine that the job awaits


_job_state: ContextVar[_JobState] = ContextVar("job_state")


async def run_in_thread(job: Callable[[], T], is_exiting: Callable[[], bool]) -> T:
    """Run `job` in the thread pool and return its result.

    On cancellation, signal `job` and wait for it to return, so that it releases its memory. Do
    not wait if `is_exiting()`: a job that is compiling a kernel would outlast the transport.
    """
    await anyio.lowlevel.checkpoint_if_cancelled()
    state = _JobState(asyncio.get_running_loop())
    finished = anyio.Event()
    job_context = copy_context()
    job_context.run(_job_state.set, state)

    def notify_finished(_: object) -> None:
        with suppress(RuntimeError):  # the event loop is closed
            state.loop.call_soon_threadsafe(finished.set)

    future = submit_job(partial(job_context.run, job))
    future.add_done_callback(notify_finished)
    try:
        await finished.wait()
    except asyncio.CancelledError:
        state.is_cancelled = True
        if state.cancel_scope is not None:
            state.cancel_scope.cancel()
        if not is_exiting():
            with anyio.CancelScope(shield=True):
                await finished.wait()
        raise
    try:
        return future.result()
    finally:
        del future  # an exception's traceback references this frame


def check_cancelled() -> None:
    """Raise CancelledError if the job was cancelled. Call from a pool or anyio thread."""
    if (state := _job_state.get(None)) is None:
        anyio.from_thread.check_cancelled()
    elif state.is_cancelled:
        raise asyncio.CancelledError


def run_on_event_loop(function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Await `function` on the event loop and return its result.

    Call from a pool or anyio thread. Cancelling the job also cancels `function`.
    """
    if (state := _job_state.get(None)) is None:
        return anyio.from_thread.run(function)

    async def run_in_scope() -> T:
        with anyio.CancelScope() as state.cancel_scope:
            if not state.is_cancelled:
                return await function()
        raise asyncio.CancelledError

    try:
        return asyncio.run_coroutine_threadsafe(run_in_scope(), state.loop).result()
    finally:
        state.cancel_scope = None
        check_cancelled()
