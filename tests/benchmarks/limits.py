"""How quickly oversized input is rejected by a server with a memory limit."""

import sys
from contextlib import suppress

import psutil

from tests.benchmarks.harness import start_server
from tests.support.chips import CHIP
from tests.support.client import KETLAB_COMMAND, ToolClient
from tests.support.oversized import OVERSIZED, make_entangling_gates

_ADDRESS_SPACE_BYTES = 4 * 10**9
_TARGET_SECONDS = 2
_EXEC_WITH_MEMORY_LIMIT = (
    "import os, resource, sys; "
    f"resource.setrlimit(resource.RLIMIT_AS, ({_ADDRESS_SPACE_BYTES}, {_ADDRESS_SPACE_BYTES})); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)
_ORDINARY_CALLS = {
    "simulate_circuit": {"circuit": make_entangling_gates(22), "options": {"shots": 1000}},
    "compile_for_device": {
        "circuit": make_entangling_gates(8),
        "device": CHIP,
        "measure": True,
        "image": True,
    },
    "draw_circuit": {"circuit": make_entangling_gates(8), "image": True},
}


def _get_cpu_seconds(server):
    total = 0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


async def benchmark_limits(args, rng):
    """CPU time to reject each oversized call, under a 4 GB cap on the address space (Linux)."""
    command = [sys.executable, "-c", _EXEC_WITH_MEMORY_LIMIT, *KETLAB_COMMAND, "--cloud", "sandbox"]
    async with start_server(command) as (client, server):
        tools, failed_cases = ToolClient(client), []
        for tool, arguments in _ORDINARY_CALLS.items():
            await tools(tool, **arguments)
        print("\n## Oversized input\n\n| Case | Answer | CPU, s |\n|---|---|--:|")
        for case, (tool, build_arguments) in OVERSIZED.items():
            arguments = build_arguments()
            start = _get_cpu_seconds(server)
            reply = await tools.call_unchecked(tool, **arguments)
            seconds = _get_cpu_seconds(server) - start
            code = reply.get("error", {}).get("code", "accepted")
            if seconds > _TARGET_SECONDS or code in ("accepted", "INTERNAL_ERROR"):
                failed_cases.append(case)
            print(f"| {case} | {code} | {seconds:.2f} |", flush=True)
        for tool, arguments in _ORDINARY_CALLS.items():
            await tools(tool, **arguments)
    print(f"\nNot rejected within {_TARGET_SECONDS} s: {', '.join(failed_cases) or 'none'}.")
    print(f"Under the same cap, before and after, these worked: {', '.join(_ORDINARY_CALLS)}.")
