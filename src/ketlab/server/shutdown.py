"""Stop a server without losing the id of a task that Tianyan has accepted."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import anyio

from ketlab.runtime.admission import POLL_SECONDS
from ketlab.tools.framework.context import ServerServices

T = TypeVar("T")
_DRAIN_TIMEOUT_SECONDS = 5
_CANCELLATION_TIMEOUT_SECONDS = 2
_FLUSH_SECONDS = 0.2  # time for the last call's reply to be written


async def _wait_for_calls(services: ServerServices, timeout_seconds: float) -> None:
    with anyio.move_on_after(timeout_seconds):
        while services.quotas.active_call_count:
            await anyio.sleep(POLL_SECONDS)


async def drain_calls(services: ServerServices) -> None:
    """Wait until in-flight submissions are in the journal, then briefly for all calls to reply.

    A call that is still running is then cancelled, and replies with an error.
    """
    await services.submissions.drain_submissions()
    await _wait_for_calls(services, _DRAIN_TIMEOUT_SECONDS)
    services.running_calls.cancel_scopes()
    await _wait_for_calls(services, _CANCELLATION_TIMEOUT_SECONDS)
    await anyio.sleep(_FLUSH_SECONDS)


async def close_services(services: ServerServices) -> None:
    """Close the identity mode's database and the connections to Tianyan."""
    services.mode.close()
    await services.transport.close()


async def run_with_signal_handler(
    main: Callable[[], Awaitable[T]], handle_signal: Callable[[int], Awaitable[None]]
) -> T:
    """Run `main`. The first SIGTERM or SIGINT starts `handle_signal`; later ones are ignored."""
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[int] = asyncio.Queue()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        with suppress(NotImplementedError):  # Windows event loops have no signal handlers
            loop.add_signal_handler(signal_number, signals.put_nowait, signal_number)

    async def wait_for_signal() -> None:
        await handle_signal(await signals.get())

    handler_task = asyncio.create_task(wait_for_signal())
    try:
        return await main()
    finally:
        handler_task.cancel()
