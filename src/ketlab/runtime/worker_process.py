"""Run a job in one of anyio's worker processes, which a cancellation kills."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import TypeVar, cast

import anyio
from anyio.to_process import run_sync

from ketlab.errors import LimitExceededError
from ketlab.runtime.extension_loader import install_extension_loader
from ketlab.runtime.watchdog import register_process

T = TypeVar("T")
# Callers hold a slot already. Waiting on a real limiter would let another take the worker.
_NO_LIMITER = cast(anyio.CapacityLimiter, nullcontext())


def _initialize_worker() -> int:
    """Run in a worker before each job, and return its pid."""
    # Libraries import __main__, which anyio leaves out if it is not a file, as in ketlab.exe.
    sys.modules.setdefault("__main__", ModuleType("__main__"))
    install_extension_loader()
    return os.getpid()


async def _ensure_live_worker() -> None:
    """Start or verify a worker. Shield this: anyio loses one that is cancelled as it starts."""
    while True:
        try:
            register_process(await run_sync(_initialize_worker, limiter=_NO_LIMITER))
            return
        except anyio.BrokenWorkerProcess as error:
            # A broken pipe means that an idle worker had died, and the next may be alive.
            if not isinstance(error.__cause__, anyio.BrokenResourceError):
                raise


async def run_in_worker(job: Callable[[], T]) -> T:
    """Return the result of `job` from a worker process, which cancellation kills."""
    try:
        with anyio.CancelScope(shield=True):
            await _ensure_live_worker()
        return await run_sync(job, cancellable=True, limiter=_NO_LIMITER)
    except anyio.BrokenWorkerProcess:
        raise LimitExceededError(
            "The worker process died, most likely for lack of memory. Use fewer wires."
        ) from None
