"""`ketlab serve`: run the server over stdio or HTTP."""

import ctypes
import logging
import os
import signal
import sys
from argparse import Namespace
from functools import partial

import anyio

from ketlab.cli.setup import build_server_options
from ketlab.engine.precompilation import start_background_compilation
from ketlab.errors import SettingError, UsageError
from ketlab.identity.caller import IdentityMode
from ketlab.identity.modes import list_secret_variables
from ketlab.server.app import build_app, build_local_services, build_services
from ketlab.server.logs import configure_json_logging
from ketlab.server.shutdown import close_services, drain_calls, run_with_signal_handler
from ketlab.settings import Settings, is_loopback, read_environment

logger = logging.getLogger("ketlab")
_M_ARENA_MAX = -8  # a mallopt parameter, from glibc's malloc.h
_HTTP_ONLY_FLAGS = {"host", "port", "allowed_host", "allowed_origin"}
_GIL_SWITCH_INTERVAL_SECONDS = 0.0005  # bounds how long a compute thread can delay the transport


def _use_single_malloc_arena() -> None:
    """Stop glibc from creating per-thread arenas, each of which retains its peak size."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "mallopt"):
            libc.mallopt(_M_ARENA_MAX, 1)


def _check_anonymous_access_intended(settings: Settings) -> None:
    """Raise SettingError if the environment suggests that callers should be authenticated."""
    if settings.open_id or settings.identity_mode:
        raise SettingError(
            "TIANYAN_MCP_API_KEY",
            "is required on HTTP when TIANYAN_SDK_OPEN_ID or TIANYAN_IDENTITY_MODE is set; use a "
            "secret of at least 32 characters",
        )
    unused_secret_variables = list_secret_variables() & read_environment().keys()
    if unused_secret_variables:
        raise SettingError(
            "TIANYAN_IDENTITY_MODE", f"must be set, because {min(unused_secret_variables)} is set"
        )


def _check_network_exposure(host: str, mode: IdentityMode, settings: Settings) -> None:
    """Reject or warn about a configuration that exposes keys or tools when bound to `host`."""
    if not mode.authenticates_callers:
        _check_anonymous_access_intended(settings)
    if settings.behind_proxy == "true":
        return
    is_loopback_literal = is_loopback(host) and host.lower() != "localhost"
    if mode.has_many_callers and not is_loopback_literal:
        raise SettingError(
            "TIANYAN_MCP_HOST",
            "(or --host) must be a loopback address such as 127.0.0.1 in this identity mode. If "
            "only a TLS proxy can reach the port, as in a container, set KETLAB_BEHIND_PROXY=true",
        )
    if mode.authenticates_callers and not is_loopback(host):
        logger.warning("keys are sent unencrypted over plain HTTP; run behind a TLS proxy")


def _serve_http(args: Namespace, settings: Settings) -> None:
    from ketlab.server.http import HttpServer, build_http_app

    if "allow_dir" in args:
        raise UsageError("--allow-dir requires --transport stdio; an HTTP server reads no files")
    configure_json_logging(settings.log_level)
    options = build_server_options(args, allow_files=False)
    services = build_services(settings, options)
    host = getattr(args, "host", settings.host).strip("[]")
    _check_network_exposure(host, services.mode, settings)
    if not (is_loopback(host) or "allowed_host" in args or settings.is_set("allowed_hosts")):
        raise UsageError(
            "a non-loopback bind address requires --allowed-host or TIANYAN_MCP_ALLOWED_HOSTS, set "
            "to the host name that clients will use"
        )
    allowed_hosts = [*settings.allowed_hosts, *getattr(args, "allowed_host", [])]
    if is_loopback(host) and not settings.is_set("allowed_hosts"):
        allowed_hosts.append(host)
    allowed_origins = [*settings.allowed_origins, *getattr(args, "allowed_origin", [])]
    start_background_compilation()
    app = build_app(settings, options, services)
    tool_names = {tool.name for tool in options.tools}
    http_app = build_http_app(app, services, tool_names, allowed_hosts, allowed_origins)
    port = getattr(args, "port", settings.port)
    HttpServer(http_app, host, port, services).run()


def _serve_stdio(args: Namespace, settings: Settings) -> None:
    http_flags = sorted(vars(args).keys() & _HTTP_ONLY_FLAGS)
    if http_flags:
        raise UsageError(f"--{http_flags[0].replace('_', '-')} requires --transport http")
    options = build_server_options(args, allow_files=True)
    services = build_local_services(settings, options)
    app = build_app(settings, options, services)

    async def drain_and_exit(signal_number: int) -> None:
        try:
            await drain_calls(services)
            await close_services(services)
        finally:  # the transport's read of stdin cannot be cancelled, so the server cannot return
            os._exit(0 if signal_number == signal.SIGTERM else 128 + signal_number)

    start_background_compilation()
    run_server = partial(app.run_async, "stdio", show_banner=False)
    anyio.run(run_with_signal_handler, run_server, drain_and_exit)


def run_command(args: Namespace, settings: Settings) -> int:
    """Serve on the selected transport until shutdown, and return the exit status."""
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    _use_single_malloc_arena()
    if getattr(args, "transport", "stdio") == "http":
        _serve_http(args, settings)
    else:
        _serve_stdio(args, settings)
    return 0
