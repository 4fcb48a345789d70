"""The `ketlab` command. FastMCP is imported only by the subcommands that need it."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from ketlab.cli.flags import parse_arguments
from ketlab.errors import SettingError, UsageError

# Each module defines `run_command`, and is imported only when its command is selected.
_COMMAND_MODULES = {
    "serve": "ketlab.cli.serve",
    "demo": "ketlab.cli.demo",
    "warm": "ketlab.cli.warm",
    "sandbox": "ketlab.cli.sandbox",
    "call": "ketlab.cli.call",
    "admin": "ketlab.cli.admin",
    "client": "ketlab.cli.client",
}
# Allocations between collections. A circuit consists of thousands of small, acyclic objects.
_GC_ALLOCATION_THRESHOLD = 50_000


def _sanitize_environment() -> None:
    """Override the variables that FastMCP reads on import. Worker processes inherit them."""
    for name in list(os.environ):
        # FASTMCP_DEBUG, for example, would send tracebacks to callers.
        if name.startswith("FASTMCP_") and name != "FASTMCP_LOG_LEVEL":
            del os.environ[name]
    os.environ.update(
        FASTMCP_ENV_FILE=os.devnull,  # ignore a .env file in the working directory
        FASTMCP_CHECK_FOR_UPDATES="off",
        FASTMCP_TELEMETRY_MODE="off",
        PYTHONSAFEPATH="1",  # never import a module from the working directory
    )
    os.environ.setdefault("FASTMCP_LOG_LEVEL", "ERROR")  # its warnings quote callers' arguments


def _configure_utf8_output() -> None:
    """Use UTF-8 and LF. A Windows pipe defaults to CR LF and a code page without box drawing."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit status."""
    _configure_utf8_output()
    args = parse_arguments(argv)
    _sanitize_environment()
    try:
        # Imports allocate many objects and little garbage, so collecting during them wastes time.
        gc.disable()
        from ketlab.settings import load_settings

        settings = load_settings()
        command_module = importlib.import_module(_COMMAND_MODULES[args.command or "serve"])
        gc.freeze()
        # With the default generation-1 threshold, a finished request's objects would survive ten
        # more collections.
        gc.set_threshold(_GC_ALLOCATION_THRESHOLD, 1)
        gc.enable()
        return int(command_module.run_command(args, settings))
    except UsageError as error:
        print(f"ketlab: error: {error}", file=sys.stderr)
        return 1 if args.command == "admin" and isinstance(error, SettingError) else 2
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT
