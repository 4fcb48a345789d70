"""A process that stops the server's workers and ranks when the server exits, SIGKILL included.

The server writes pids to the watchdog's standard input and holds that pipe's only write end, which
every operating system closes when the server dies. A thread inside a worker could not do this job:
native code such as stim holds the GIL while it computes.
"""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue

import psutil

from ketlab.runtime.processes import build_child_environment, list_descendants, stop_process_trees

_SCAN_INTERVAL_SECONDS = 0.5
_TERMINATE_TIMEOUT_SECONDS = 2.0  # for a launcher to signal its ranks before they are killed

_lock = threading.RLock()
_watchdog: "subprocess.Popen[bytes] | None" = None
_registered: dict[psutil.Process, bool] = {}  # whether each process is a launcher


def _send_registration(process: psutil.Process) -> None:
    assert _watchdog is not None and _watchdog.stdin is not None
    with suppress(OSError):  # the watchdog has just died; the next registration restarts it
        _watchdog.stdin.write(f"{json.dumps([process.pid, _registered[process]])}\n".encode())


def start_watchdog() -> None:
    """Start the watchdog unless it is running. A replacement gets all earlier registrations."""
    global _watchdog
    with _lock:
        for process in [process for process in _registered if not process.is_running()]:
            del _registered[process]
        if _watchdog is not None and _watchdog.poll() is None:
            return
        # Its own session or process group keeps it from the signals sent to the server's group.
        _watchdog = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=build_child_environment(),
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
            | getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        for process in _registered:
            _send_registration(process)


def register_process(pid: int, *, is_launcher: bool = False) -> None:
    """Have process `pid` and its descendants stopped when this process exits.

    With `is_launcher`, descendants are tracked while it runs, and stopped even if it dies first.
    """
    with _lock, suppress(psutil.NoSuchProcess):
        start_watchdog()
        if (process := psutil.Process(pid)) not in _registered:
            _registered[process] = is_launcher
            _send_registration(process)


def _read_registrations(lines: SimpleQueue[bytes]) -> None:
    for line in sys.stdin.buffer:
        lines.put(line)
    lines.put(b"")


def main() -> None:
    """Read registrations until standard input closes, then stop the registered processes."""
    lines: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_registrations, args=(lines,), daemon=True).start()
    processes: set[psutil.Process] = set()
    launchers: set[psutil.Process] = set()
    while True:
        with suppress(Empty, psutil.NoSuchProcess):
            if not (line := lines.get(timeout=_SCAN_INTERVAL_SECONDS if launchers else None)):
                break
            pid, is_launcher = json.loads(line)
            processes.add(process := psutil.Process(pid))
            if is_launcher:
                launchers.add(process)
        # torchrun starts each rank in its own session, so SIGKILL to the server's process group
        # kills the launcher and orphans the ranks.
        processes |= list_descendants(launchers)
        processes = {process for process in processes if process.is_running()}
        launchers &= processes
    stop_process_trees(processes, _TERMINATE_TIMEOUT_SECONDS)


if __name__ == "__main__":
    main()
