"""Cache compiled kernels on disk, and compile them outside the server's process.

Compilation holds the GIL for seconds and cannot be cancelled, so `ketlab warm` fills the cache in a
subprocess while the calls that need it wait. Each kernel group has an index of its data files.
"""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ketlab.engine.options import PRECISIONS
from ketlab.jit.cache import FALLBACK_VARIABLE, read_copies, read_entry, write_entry
from ketlab.runtime.admission import POLL_SECONDS
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.processes import build_child_environment, terminate_process_tree

ROUTER_GROUP = "router"
# In compilation order. A simulation waits only for the group of its precision.
KERNEL_GROUPS = (
    *PRECISIONS,
    *(f"energy-{precision}" for precision in PRECISIONS),
    ROUTER_GROUP,
    "vectors",
)

_compiler_lock = threading.Lock()
_compiler_process: "subprocess.Popen[bytes] | None" = None
_ready_groups: set[str] = set()


def write_index(group: str, entry_names: Iterable[str]) -> None:
    """Record the cache entries that make up the kernel group `group`."""
    write_entry(f"{group}.nbi", "\n".join(sorted(entry_names)).encode())


def _is_entry_valid(entry_name: str) -> bool:
    return read_entry(entry_name) is not None


def is_compiled(group: str, is_entry_valid: Callable[[str], bool] = _is_entry_valid) -> bool:
    """Return True if the group's index, and every data file that it lists, passes its checksum."""
    return any(
        all(map(is_entry_valid, index.decode().split())) for index in read_copies(f"{group}.nbi")
    )


def are_all_compiled() -> bool:
    """Return True if every group in KERNEL_GROUPS is in the cache."""
    is_entry_valid = cache(_is_entry_valid)  # groups share most of their files
    return all(is_compiled(group, is_entry_valid) for group in KERNEL_GROUPS)


def _create_fallback_directory() -> None:
    if FALLBACK_VARIABLE not in os.environ:
        with suppress(OSError):
            directory = tempfile.mkdtemp(prefix="ketlab-")
            os.environ[FALLBACK_VARIABLE] = directory
            atexit.register(_remove_fallback_directory, directory)


def _remove_fallback_directory(directory: str) -> None:
    with suppress(OSError):
        # A compiler that writes here would lose its output with the directory.
        if _compiler_process and any(Path(directory).iterdir()):
            terminate_process_tree(_compiler_process, 0)
    shutil.rmtree(directory, ignore_errors=True)


def _start_compiler_process() -> "subprocess.Popen[bytes]":
    _create_fallback_directory()
    # The compiler may outlive this process, so it inherits no pipe that our parent waits on.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "ketlab", "warm"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=build_child_environment(),
    )
    threading.Thread(target=process.wait, daemon=True).start()  # reaps it, to avoid a zombie
    return process


def start_background_compilation() -> None:
    """Start the compiler process unless the cache is complete. Load nothing into this process.

    A compiler that succeeded is restarted if the cache has since been corrupted; one that failed
    is not.
    """
    global _compiler_process
    with _compiler_lock:
        can_start = _compiler_process is None or _compiler_process.poll() == 0
        if can_start and not are_all_compiled():
            _compiler_process = _start_compiler_process()


def wait_for_kernels(group: str, context: ExecutionContext) -> None:
    """Block until `group` is compiled, and extend the call's deadline by the time spent."""
    if group in _ready_groups:
        return
    start_time = time.monotonic()
    was_compiled = is_compiled(group)
    start_background_compilation()
    if not was_compiled:
        while _compiler_process and _compiler_process.poll() is None and not is_compiled(group):
            context.hooks.check_cancelled()
            context.report_progress(0, 1, "Compiling the kernels, once for this installation")
            time.sleep(POLL_SECONDS)
        from ketlab.engine.dense.warmup import precompile_kernels

        precompile_kernels(group)  # loads them, or compiles in memory if the subprocess failed
    context.extend_deadline(time.monotonic() - start_time)
    _ready_groups.add(group)
