"""The readiness check: whether this server could journal a submission now."""

import asyncio
import logging
import sqlite3
import time
from math import inf

from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import JSONResponse

from ketlab.cloud.journal import check_journal_writable
from ketlab.storage import describe_storage_error
from ketlab.tools.framework.context import ServerServices

logger = logging.getLogger("ketlab")
_CACHE_SECONDS = 5.0
_WRITE_TIMEOUT_SECONDS = 2.0


class ReadinessCheck:
    """Answers readiness requests from one shared test write.

    The route needs no authentication, so the rate of writes must not depend on that of requests.
    """

    def __init__(self, services: ServerServices) -> None:
        self._services = services
        self._write_task: asyncio.Task[bool] | None = None
        self._deadline = 0.0  # of the current write
        self._expiry_time = 0.0  # of its result

    async def _write_journal(self) -> bool:
        try:
            await run_sync(check_journal_writable, self._services.mode.journal)
        except (OSError, sqlite3.Error) as error:
            log_fields = {"error": describe_storage_error(error)}
            logger.error("journal_unavailable", extra={"fields": log_fields})
            return False
        finally:
            self._expiry_time = time.monotonic() + _CACHE_SECONDS
        return True

    async def _is_journal_writable(self) -> bool:
        now = time.monotonic()
        if self._write_task is None or now >= self._expiry_time:
            self._deadline = now + _WRITE_TIMEOUT_SECONDS
            self._expiry_time = inf  # a blocked write must not be joined by a second one
            self._write_task = asyncio.create_task(self._write_journal())
        task = self._write_task
        if not task.done():
            await asyncio.wait([task], timeout=max(self._deadline - now, 0))
        return task.done() and task.result()

    async def handle_request(self, _: Request) -> JSONResponse:
        """Return 200, or 503 with the name of the cause."""
        submissions = self._services.submissions
        headers = {"Cache-Control": "no-store"}
        is_writable = not submissions.is_stopping and await self._is_journal_writable()
        if submissions.is_stopping:  # a shutdown may also have begun during the write
            return JSONResponse({"error": "server_stopping"}, 503, headers)
        if not is_writable:
            return JSONResponse({"error": "journal_unavailable"}, 503, headers)
        return JSONResponse({"status": "ok"}, headers=headers)
