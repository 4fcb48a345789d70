"""`ketlab warm`: compile each missing or damaged kernel. A server runs it in the background."""

import multiprocessing
import sys
from argparse import Namespace
from contextlib import ExitStack, suppress

from filelock import FileLock

from ketlab.circuit.device import Device
from ketlab.compiler.routing.dependencies import RoutingStep, RoutingTask
from ketlab.compiler.routing.search_budget import SearchBudget
from ketlab.compiler.routing.worker import run_routing_search
from ketlab.engine.dense.warmup import (
    create_context_without_deadline,
    precompile_executor,
    precompile_kernels,
    precompile_planner,
)
from ketlab.engine.precompilation import (
    KERNEL_GROUPS,
    ROUTER_GROUP,
    are_all_compiled,
    is_compiled,
    write_index,
)
from ketlab.jit.cache import LOCK_NAME, get_cache_directory, remove_damaged_entries, write_entry
from ketlab.jit.persistence import requested_entries
from ketlab.settings import Settings


def precompile_router() -> None:
    """Compile the routing kernels by routing one two-qubit gate."""
    step = RoutingStep((0, 1), (None, None), cz_count=1)
    task = RoutingTask([step], 2, range(2), ())
    device = Device.from_edges([(0, 1)])
    budget = SearchBudget.from_effort("low", 0, None, create_context_without_deadline())
    run_routing_search([task], device, budget)


def _compile_first_group() -> None:
    """Compile in two processes: a call may be waiting for this group, and numba uses one core."""
    planner = multiprocessing.get_context("spawn").Process(target=precompile_planner, daemon=True)
    planner.start()
    precompile_executor()
    planner.join()


def _compile_group(group: str) -> None:
    """Compile and cache the kernels of `group`. Raise OSError if they cannot be stored."""
    if group == KERNEL_GROUPS[0]:
        _compile_first_group()
    if group == ROUTER_GROUP:
        precompile_router()
    else:
        precompile_kernels(group)
    write_index(group, requested_entries)
    if not is_compiled(group):
        raise OSError(f"the kernels of group {group!r} could not be stored")


def _compile_missing_groups() -> None:
    write_entry("write-probe", b"")  # fail before compiling, if nothing can be stored
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only directory has no other writer
            # The lock makes servers that start concurrently compile only once.
            stack.enter_context(FileLock(get_cache_directory() / LOCK_NAME))
        for group in KERNEL_GROUPS:
            if not is_compiled(group):
                _compile_group(group)


def run_command(args: Namespace, settings: Settings) -> int:
    """Fill the kernel cache. Return exit status 1 if the cache cannot be written."""
    remove_damaged_entries()
    try:
        if not are_all_compiled():
            _compile_missing_groups()
    except OSError as error:
        print(
            f"ketlab: error: cannot write the kernel cache in {settings.cache_dir}: "
            f"{error.strerror or error}. Set {Settings.get_variable_name('cache_dir')} to a "
            "writable directory with 10 MB free. Until then, each server start compiles the "
            "kernels again.",
            file=sys.stderr,
        )
        return 1
    return 0
