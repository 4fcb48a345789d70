"""Cancelling a job does not leak its worker process."""

import asyncio
import os
import time
from functools import partial

import anyio
import psutil

from ketlab.runtime.watchdog import start_watchdog
from ketlab.runtime.worker_process import run_in_worker


async def test_worker_cancelled_during_startup_is_not_leaked():
    async def cancel_and_run_again():
        start_watchdog()
        existing_children = set(psutil.Process().children())
        with anyio.move_on_after(0.005):
            await run_in_worker(partial(time.sleep, 60))
        worker_pid = await run_in_worker(os.getpid)
        new_children = set(psutil.Process().children()) - existing_children
        return [child.pid for child in new_children], worker_pid

    # A new event loop has an empty worker pool.
    child_pids, worker_pid = await asyncio.to_thread(anyio.run, cancel_and_run_again)
    assert child_pids == [worker_pid]
