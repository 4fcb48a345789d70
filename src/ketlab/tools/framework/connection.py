"""Detect a lost client in the cases where the MCP SDK does not cancel the call.

Those are a broken HTTP stream on the session-based protocol, and a closed stdout on stdio.
"""

import os
import select
import sys

import anyio
from fastmcp.server.dependencies import get_context, get_http_request

from ketlab.runtime.admission import POLL_SECONDS

_FILE_PIPE_LOCAL_INFORMATION = 24  # a FILE_INFORMATION_CLASS; its structure is ten ULONG fields
_NAMED_PIPE_STATE_INDEX = 8
_FILE_PIPE_CLOSING_STATE = 4


def _copy_stdout_descriptor() -> int | None:
    try:
        return os.dup(1)
    except OSError:
        return None


# Duplicated at import, because the SDK redirects descriptor 1 to stderr while it serves stdio.
_STDOUT_DESCRIPTOR = _copy_stdout_descriptor()


def _is_reader_closed(descriptor: int) -> bool:
    """Return True if `descriptor` is a pipe or socket whose reader closed it. Writes nothing."""
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        io_status = (ctypes.c_void_p * 2)()
        pipe_information = (ctypes.c_ulong * 10)()
        status = ctypes.windll.ntdll.NtQueryInformationFile(
            ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)),
            io_status,
            pipe_information,
            ctypes.sizeof(pipe_information),
            _FILE_PIPE_LOCAL_INFORMATION,
        )
        return status == 0 and pipe_information[_NAMED_PIPE_STATE_INDEX] == _FILE_PIPE_CLOSING_STATE
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    # Linux reports a closed pipe as POLLERR. Sockets, and pipes on macOS, report POLLHUP.
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))


async def is_client_connected() -> bool:
    """Return False if the current call's reply can no longer reach its client."""
    try:
        request = get_http_request()
    except RuntimeError:
        if get_context().transport != "stdio" or _STDOUT_DESCRIPTOR is None:
            return True
        return not _is_reader_closed(_STDOUT_DESCRIPTOR)
    return not await request.is_disconnected()


async def cancel_on_disconnect(scope: anyio.CancelScope) -> None:
    """Cancel `scope` as soon as the current call's client disconnects."""
    while await is_client_connected():
        await anyio.sleep(POLL_SECONDS)
    scope.cancel()
