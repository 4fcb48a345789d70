"""Logging as one JSON object per line. A gateway's ids are its only text from a request."""

import json
import logging
import time
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from fastmcp.server.dependencies import get_http_request
from fastmcp.server.middleware import CallNext, Middleware, MiddlewareContext
from fastmcp.tools import ToolResult
from mcp_types import CallToolRequestParams

from ketlab.server.tracing import TRACE_FIELDS_KEY
from ketlab.tools.framework.context import ServerServices

logger = logging.getLogger("ketlab")
_TRUSTED_LOGGER_NAMES = ("ketlab", "uvicorn.error")  # their messages never quote a request


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
        }
        if record.name in _TRUSTED_LOGGER_NAMES:
            entry |= {"event": record.getMessage().strip(), **getattr(record, "fields", {})}
        else:  # other libraries quote requests, so log only the source location
            entry |= {"event": "library_message", "place": f"{record.name}:{record.lineno}"}
        if record.exc_info and record.exc_info[0]:
            entry["exception"] = record.exc_info[0].__name__
        return json.dumps(entry)


def configure_json_logging(level: str) -> None:
    """Write all logs to standard error as JSON. `level` applies to Ketlab's and uvicorn's."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for name in _TRUSTED_LOGGER_NAMES:
        logging.getLogger(name).setLevel(level.upper())
    fastmcp_logger = logging.getLogger("fastmcp")
    fastmcp_logger.handlers.clear()
    fastmcp_logger.propagate = True


def _get_trace_fields() -> dict[str, str]:
    try:
        return dict(get_http_request().scope.get(TRACE_FIELDS_KEY, {}))
    except RuntimeError:  # not an HTTP request
        return {}


class ToolCallLoggingMiddleware(Middleware):
    """Logs the caller, tool name, outcome and duration of each tool call."""

    def __init__(self, tool_names: Collection[str], services: ServerServices) -> None:
        self._tool_names = tool_names
        self._services = services

    async def on_call_tool(
        self,
        context: MiddlewareContext[CallToolRequestParams],
        call_next: CallNext[CallToolRequestParams, ToolResult],
    ) -> ToolResult:
        """Run the call, and log it at level INFO even if it is cancelled."""
        if not logger.isEnabledFor(logging.INFO):
            return await call_next(context)
        caller = self._services.get_caller()
        start_time = time.monotonic()
        outcome = "cancelled"
        try:
            result = await call_next(context)
            # An elicitation request has no structured content.
            reply = getattr(result, "structured_content", None) or {"status": "question"}
            outcome = reply["error"]["code"] if "error" in reply else reply["status"]
            return result
        finally:
            tool_name = context.message.name
            log_fields = {
                "request_id": caller.request_id,
                **_get_trace_fields(),
                "caller": caller.log_name,
                "tool": tool_name if tool_name in self._tool_names else "other",
                "outcome": outcome,
                "ms": round(1000 * (time.monotonic() - start_time), 1),
            }
            logger.info("tool_call", extra={"fields": log_fields})
