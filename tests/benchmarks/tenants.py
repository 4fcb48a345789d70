"""Authentication overhead, and the latency that one tenant's load causes for another."""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import numpy as np
from fastmcp import Client

from tests.benchmarks.harness import time_tool_call
from tests.support.client import serve_on_loopback
from tests.support.cloud.tenants import HTTP_COMMAND, TenantDeployment

BELL = {"circuit": "H Q0\nCX Q0 Q1", "options": {"shots": 100}}
DIRECT_SDK_VARIABLES = {
    "TIANYAN_IDENTITY_MODE": "direct_sdk",
    "TIANYAN_DIRECT_SDK_FINGERPRINT_KEY": "f" * 32,
    "TIANYAN_DIRECT_SDK_RATE_LIMIT_MAX_REQUESTS": "100000",
}


def _make_simulation_call(rng):
    layer = "".join(f"ry({rng.random()}) q[{k}]; cx q[{k}], q[{(k + 1) % 26}];" for k in range(26))
    circuit = f"OPENQASM 3.0; qubit[26] q; for int i in [1:8] {{ {layer} }}"
    return "simulate_circuit_tool", {"circuit": circuit, "options": {"shots": 1000}}


def _make_optimization_call(rng):
    circuit = f"OPENQASM 3.0; qubit[2] q; for int i in [1:90000] rx({rng.random()}) q;"
    return "optimize_circuit_tool", {"circuit": circuit}


async def _time_small_call_ms(client):
    return 1e3 * (await time_tool_call(client, "simulate_circuit", **BELL))[0]


async def _time_under_load(flooding_client, timed_client, make_call):
    """Time small calls while another tenant floods the server.

    Return their milliseconds, and how many of the flooding calls were served and rejected.
    """
    error_flags = []

    async def send_calls_forever():
        while True:
            result = await flooding_client.call_tool_mcp(*make_call())
            error_flags.append(result.is_error)
            await asyncio.sleep(0.1)

    flood_tasks = [asyncio.create_task(send_calls_forever()) for _ in range(12)]
    await asyncio.sleep(1)
    times, deadline = [], asyncio.get_running_loop().time() + 10
    while asyncio.get_running_loop().time() < deadline:
        times.append(await _time_small_call_ms(timed_client))
        await asyncio.sleep(0.01)
    for task in flood_tasks:
        task.cancel()
    await asyncio.wait(flood_tasks)
    await asyncio.sleep(1)
    return times, error_flags.count(False), error_flags.count(True)


async def benchmark_tenants(args, rng):
    """Authentication overhead, and a small call's latency while another tenant fills the queue"""
    async with AsyncExitStack() as stack:
        deployment = TenantDeployment(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        deployment.variables["KETLAB_MAX_TENANT_REQUESTS"] = "1000000"
        modes = {
            "none": ({}, None),
            "single_user": ({"TIANYAN_MCP_API_KEY": "s" * 32}, "s" * 32),
            "direct_sdk": (DIRECT_SDK_VARIABLES, "any-key"),
            "multi_tenant": (deployment.variables, deployment.create_tenant()[1]),
        }
        clients = {}
        for name, (variables, key) in modes.items():
            server = serve_on_loopback(
                [*HTTP_COMMAND, "--cloud", "sandbox"], "/healthz", **variables
            )
            url, _ = await stack.enter_async_context(server)
            clients[name] = await stack.enter_async_context(Client(f"{url}/mcp", auth=key))
        rounds = [
            [await _time_small_call_ms(client) for client in clients.values()] for _ in range(600)
        ]
        medians = np.median(rounds[100:], axis=0)
        print(
            "\n## A small simulate call over HTTP\n\n| Identity | Median, ms | Added "
            "|\n|---|--:|--:|"
        )
        for name, median in zip(modes, medians, strict=True):
            print(f"| {name} | {median:.2f} | {median - medians[0]:+.2f} |")

        flooding_client = await stack.enter_async_context(
            Client(f"{url}/mcp", auth=deployment.create_tenant()[1])
        )
        print("\n| Another tenant's 12 calls at once | Served / refused | Median, ms | p95, ms |")
        print("|---|--:|--:|--:|")
        for name, make_call in (
            ("26-qubit runs", _make_simulation_call),
            ("optimizing 180,000 gates", _make_optimization_call),
        ):
            times, served_count, rejected_count = await _time_under_load(
                flooding_client, clients["multi_tenant"], partial(make_call, rng)
            )
            median, p95 = np.percentile(times, (50, 95))
            print(f"| {name} | {served_count} / {rejected_count} | {median:.1f} | {p95:.1f} |")
