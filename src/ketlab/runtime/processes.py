"""Build a child process's environment, and terminate it with its descendants."""

import os
import subprocess
from collections.abc import Collection
from contextlib import suppress

import psutil


def build_child_environment() -> dict[str, str]:
    """Return this process's environment without the TIANYAN_ variables, which hold keys."""
    return {name: text for name, text in os.environ.items() if not name.startswith("TIANYAN_")}


def list_descendants(roots: Collection[psutil.Process]) -> set[psutil.Process]:
    """Return all descendants of those `roots` that are still running."""
    descendants: set[psutil.Process] = set()
    for root in roots:
        with suppress(psutil.Error):
            if root.is_running():  # also False if its pid has been reused
                descendants.update(root.children(recursive=True))
    return descendants


def stop_process_trees(roots: Collection[psutil.Process], timeout: float) -> None:
    """Terminate `roots`, then kill those of them and their descendants that outlast `timeout`."""
    processes = {*roots, *list_descendants(roots)}
    for root in roots:
        with suppress(psutil.Error):
            root.terminate()
    running = [process for process in processes if process.is_running()]
    survivors = psutil.wait_procs(running, timeout)[1]
    for survivor in {*survivors, *list_descendants(survivors)}:
        with suppress(psutil.Error):
            survivor.kill()


def terminate_process_tree(process: "subprocess.Popen[bytes]", seconds: float) -> None:
    """Terminate `process`, and kill it and its descendants if they outlast `seconds`."""
    if process.poll() is not None:  # its pid may have been reused
        return
    with suppress(psutil.NoSuchProcess):
        stop_process_trees([psutil.Process(process.pid)], seconds)
