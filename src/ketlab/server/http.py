"""The Streamable HTTP transport at /mcp, with the account, health, readiness and metrics routes."""

import signal
import socket
from collections.abc import Collection

import uvicorn
from fastmcp import FastMCP
from sse_starlette.sse import AppStatus
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from ketlab.identity.modes import list_server_secrets
from ketlab.server.account import handle_credential_request
from ketlab.server.metrics import ServerMetrics
from ketlab.server.middleware import (
    ACCOUNT_PATH,
    HEALTH_PATH,
    MCP_PATH,
    METRICS_PATH,
    READINESS_PATH,
    AuthenticationMiddleware,
)
from ketlab.server.readiness import ReadinessCheck
from ketlab.server.sessions import SESSION_IDLE_TIMEOUT_SECONDS
from ketlab.server.shutdown import drain_calls
from ketlab.settings import MIB
from ketlab.tools.framework.context import ServerServices

# Exceeds the idle timeout of clients and proxies, so the server never closes a connection that
# one of them is about to reuse.
_KEEP_ALIVE_SECONDS = 95


async def _handle_health_check(_: Request) -> JSONResponse:
    return JSONResponse({"status": "ok"})


def build_http_app(
    app: FastMCP,
    services: ServerServices,
    tool_names: Collection[str],
    allowed_hosts: Collection[str],
    allowed_origins: Collection[str],
) -> ASGIApp:
    """Return an ASGI app that serves `app` behind the Host, Origin and authentication checks."""
    app.custom_route(HEALTH_PATH, methods=["GET"])(_handle_health_check)
    app.custom_route(READINESS_PATH, methods=["GET"])(ReadinessCheck(services).handle_request)
    metrics = ServerMetrics(tool_names, services)
    app.middleware.insert(0, metrics)  # outermost, so that it sees the reply for an unknown tool
    app.custom_route(METRICS_PATH, methods=["GET"])(metrics.handle_request)
    app.custom_route(ACCOUNT_PATH, methods=["GET", "PUT", "DELETE"])(handle_credential_request)
    asgi_app = app.http_app(
        path=MCP_PATH,
        # Stateless mode and plain JSON responses support neither cancellation nor progress.
        stateless_http=False,
        json_response=False,
        session_idle_timeout=SESSION_IDLE_TIMEOUT_SECONDS,
        # FastMCP's checks accept patterns; AuthenticationMiddleware matches exactly.
        host_origin_protection=False,
        # JSON escaping makes a request larger than the circuit that it contains.
        max_request_body_size=3 * services.settings.max_text_bytes + 4 * MIB,
    )
    server_secrets = list_server_secrets(services.settings)
    return AuthenticationMiddleware(
        asgi_app, services.mode, allowed_hosts, allowed_origins, metrics, server_secrets
    )


class HttpServer(uvicorn.Server):
    """A uvicorn server that waits for in-flight submissions before it shuts down."""

    def __init__(self, app: ASGIApp, host: str, port: int, services: ServerServices) -> None:
        config = uvicorn.Config(
            app,
            host=host,
            port=port,
            ws="none",
            # Otherwise WEB_CONCURRENCY could select a Windows event loop that cannot start workers.
            workers=1,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._services = services
        # The automatic drain would truncate streamed replies as soon as a signal arrives.
        AppStatus.enable_automatic_graceful_drain = False

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Serve until SIGTERM or SIGINT."""
        # uvicorn re-raises the signal after it stops. The default SIGTERM handler would then kill
        # the process without Python's clean-up.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "should_exit", True))
        super().run(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain calls first, because uvicorn cancels those that exceed its shutdown timeout."""
        for listener in self.servers:
            listener.close()
        await drain_calls(self._services)
        AppStatus.should_exit = True  # closes the event streams of idle sessions
        await super().shutdown(sockets)
