"""An HTTP server on loopback in the test's own process, which starts faster than a subprocess."""

import asyncio
import socket
from contextlib import asynccontextmanager, nullcontext

import uvicorn

from ketlab.server.app import ServerOptions, build_app, build_services
from ketlab.server.http import build_http_app
from ketlab.settings import load_settings


@asynccontextmanager
async def serve_in_process():
    """Serve with the current environment's settings, and yield the URL and the services."""
    settings, options = load_settings(), ServerOptions()
    services = build_services(settings, options)
    app = build_app(settings, options, services)
    tool_names = {tool.name for tool in options.tools}
    http_app = build_http_app(app, services, tool_names, ["127.0.0.1"], [])
    server = uvicorn.Server(uvicorn.Config(http_app, ws="none", log_config=None, access_log=False))
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield url, services
        finally:
            server.should_exit = True
            await task
