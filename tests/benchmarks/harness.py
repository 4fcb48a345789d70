"""Timers, server processes and result tables."""

import asyncio
import os
import shlex
import time
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import geometric_mean

import psutil
from fastmcp import Client
from fastmcp.client.transports import StdioTransport

from tests.support.client import KETLAB_COMMAND, serve_on_loopback


@asynccontextmanager
async def start_server(command=KETLAB_COMMAND, transport="stdio"):
    """Start a server process, and yield a connected client and the process."""
    command = shlex.split(command) if isinstance(command, str) else command
    if transport == "stdio":
        existing_children = set(psutil.Process().children())
        with open(os.devnull, "w") as null_log:  # noqa: PTH123
            stdio = StdioTransport(
                command[0], command[1:], dict(os.environ), keep_alive=False, log_file=null_log
            )
            async with Client(stdio) as client:
                yield client, (set(psutil.Process().children()) - existing_children).pop()
        return
    async with (
        serve_on_loopback([*command, "--transport", "http"], "/healthz") as (url, process),
        Client(f"{url}/mcp") as client,
    ):
        yield client, psutil.Process(process.pid)


def get_peak_rss_bytes(process):
    """Return the process's peak resident memory. Linux only."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


async def time_tool_call(client, tool, **arguments):
    """Return the call's duration in seconds, and its reply."""
    start = time.perf_counter()
    result = await client.call_tool_mcp(f"{tool}_tool", arguments)
    seconds = time.perf_counter() - start
    assert result.structured_content["status"] == "success", result.structured_content
    return seconds, result.structured_content


async def time_peer_runs(runs):
    """Time each of `runs`, and return the seconds and the result of the fastest."""
    results = []
    for run in runs:
        start = time.perf_counter()
        output = run()
        results.append((time.perf_counter() - start, output))
    await asyncio.sleep(0.05)  # OpenMP threads busy-wait briefly after a run
    return min(results, key=lambda result: result[0])


class ComparisonTable:
    """Prints Markdown rows with Ketlab's time, then each peer's time and its ratio to Ketlab's."""

    def __init__(self, title, peers):
        self.ratios = {peer: [] for peer in peers}
        print(
            f"\n## {title}\n\n| Case | Ketlab, ms |"
            + "".join(f" {peer}, ms | ratio |" for peer in peers)
        )
        print("|---|--:|" + "--:|--:|" * len(peers))

    def add_row(self, case, ketlab_seconds, peer_seconds):
        cells = ""
        for peer, ratios in self.ratios.items():
            ratios.append(peer_seconds[peer] / ketlab_seconds)
            cells += f" {_format_milliseconds(peer_seconds[peer])} | {ratios[-1]:.1f}x |"
        print(f"| {case} | {_format_milliseconds(ketlab_seconds)} |{cells}", flush=True)

    def print_summary(self):
        for label, summary in (("geometric mean", geometric_mean), ("lowest", min)):
            print(
                f"| **{label}** | |"
                + "".join(f" | **{summary(ratios):.1f}x** |" for ratios in self.ratios.values())
            )


def _format_milliseconds(seconds):
    decimals = 0 if seconds > 0.1 else 1 if seconds > 0.01 else 2
    return f"{seconds * 1e3:.{decimals}f}"
