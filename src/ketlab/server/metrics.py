"""Prometheus metrics of an HTTP server. Each label's values are a fixed set, without callers."""

import time
from collections.abc import Collection

from fastmcp.server.middleware import CallNext, Middleware, MiddlewareContext
from fastmcp.tools import ToolResult
from mcp_types import CallToolRequestParams
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response

from ketlab.tools.framework.context import ServerServices

# The errors that an operator can act on. Any other code is counted as "error".
_LABELED_ERROR_CODES = {
    "INTERNAL_ERROR",
    "JOURNAL_UNAVAILABLE",
    "LIMIT_EXCEEDED",
    "SDK_AUTH_FAILED",
    "SDK_AUTH_UNAVAILABLE",
    "SDK_UNAVAILABLE",
    "SERVER_STOPPING",
    "SUBMISSION_OUTCOME_UNKNOWN",
    "UPSTREAM_TIMEOUT",
    "UPSTREAM_UNAVAILABLE",
}
_DURATION_BUCKETS_SECONDS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 30, 60, 300)


def _get_outcome_label(result: ToolResult) -> str:
    reply = getattr(result, "structured_content", None)
    if not reply:  # an elicitation request has no structured content
        return "question"
    if not result.is_error:
        return "success"
    code: str = reply["error"]["code"]
    return code if code in _LABELED_ERROR_CODES else "error"


class ServerMetrics(Middleware):
    """One server's metrics, and the MCP middleware that records its tool calls."""

    def __init__(self, tool_names: Collection[str], services: ServerServices) -> None:
        self._tool_names = tool_names
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "ketlab_http_requests",
            "Finished HTTP requests, except health and readiness checks.",
            ["method", "path", "status"],
            registry=registry,
        )
        self._calls = Counter(
            "ketlab_tool_calls", "Finished tool calls.", ["tool", "outcome"], registry=registry
        )
        self._call_durations = Histogram(
            "ketlab_tool_call_duration_seconds",
            "Duration of tool calls.",
            ["tool"],
            buckets=_DURATION_BUCKETS_SECONDS,
            registry=registry,
        )
        Gauge(
            "ketlab_tool_calls_in_progress", "Running or queued tool calls.", registry=registry
        ).set_function(lambda: services.quotas.active_call_count)
        Gauge(
            "ketlab_submissions_in_flight",
            "Submission requests whose outcome is not yet in the journal.",
            registry=registry,
        ).set_function(lambda: services.submissions.post_count)

    def record_request(self, method: str, path: str, status_code: int | None) -> None:
        """Count a request. `method` and `path` must already be limited to known values."""
        self._requests.labels(method, path, status_code or "none").inc()

    async def on_call_tool(
        self,
        context: MiddlewareContext[CallToolRequestParams],
        call_next: CallNext[CallToolRequestParams, ToolResult],
    ) -> ToolResult:
        """Run the call, and record its outcome and duration even if it is cancelled."""
        tool_name = context.message.name if context.message.name in self._tool_names else "other"
        start_time = time.monotonic()
        outcome = "cancelled"
        try:
            result = await call_next(context)
            outcome = _get_outcome_label(result)
            return result
        except Exception:
            outcome = "INTERNAL_ERROR"
            raise
        finally:
            self._calls.labels(tool_name, outcome).inc()
            self._call_durations.labels(tool_name).observe(time.monotonic() - start_time)

    async def handle_request(self, request: Request) -> Response:
        """Return the metrics in the exposition format that the scraper accepts."""
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        headers = {"Content-Type": content_type, "Cache-Control": "no-store"}
        return Response(encode(self._registry), headers=headers)
