"""A soak test: mixed calls, cancellations and disconnects must cause no failure and no leak."""

import asyncio
import json
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil

from ketlab.server.app import ServerOptions
from tests.benchmarks.soak.client import (
    LEGACY_REVISION,
    MODERN_REVISION,
    CallAbandonedError,
    SoakClient,
)
from tests.benchmarks.soak.scenarios import SCENARIO_WEIGHTS
from tests.support.cloud.tenants import TenantDeployment, bind_credential

CLIENT_COUNT = 20
ROUND_COUNT = 4
CALLS_PER_ROUND = 5000
_STORE_BYTES = 4 << 20  # small enough to fill during the warm-up
_IDLE_SECONDS = 11  # after which a worker thread ends
# Increases that do not count as a leak. Up to four worker processes stay for reuse, each with
# two pipes and a thread that waits for it.
_GROWTH_TOLERANCE = {"MiB": 24, "threads": 4, "open files": 8}
_MAX_WORKERS = 4


async def _run_random_scenarios(client, counts, target_call_count, failures):
    scenarios, weights = list(SCENARIO_WEIGHTS), np.array(list(SCENARIO_WEIGHTS.values()))
    await client.open_session()
    while counts["calls"] < target_call_count:
        scenario = client.rng.choice(scenarios, p=weights / weights.sum())
        try:
            await scenario(client, round(client.rng.uniform(0.1, 3), 6))
        except CallAbandonedError:
            pass
        except Exception as error:
            failures.append(f"{scenario.__name__}: {error!r}"[:400])
            print(failures[-1], file=sys.stderr)
    await client.close_session()


async def _warm_up(client):
    """Run each scenario once, so that JIT compilation cannot time out the concurrent calls."""
    await client.open_session()
    for scenario in SCENARIO_WEIGHTS:
        with suppress(CallAbandonedError):
            await scenario(client, 1.0)
    await client.close_session()


async def _measure_idle_usage(server, client):
    await asyncio.sleep(_IDLE_SECONDS)
    await client.open_session()
    await client.send_request("resources/read", uri="flagquantum://version")  # idle threads end now
    await client.close_session()
    await asyncio.sleep(0.5)
    return {
        "MiB": server.memory_info().rss >> 20,
        "threads": server.num_threads(),
        "open files": server.num_handles() if psutil.WINDOWS else server.num_fds(),
        "child processes": len(server.children(recursive=True)),
    }


def _find_leaks(first, last):
    grown = [
        name
        for name, tolerance in _GROWTH_TOLERANCE.items()
        if last[name] > first[name] + tolerance
    ]
    if last["child processes"] > _MAX_WORKERS:
        grown.append("child processes")
    return [f"{name} grew from {first[name]} to {last[name]}" for name in grown]


def _find_duplicate_submissions(directory):
    with closing(sqlite3.connect(directory / "sandbox.sqlite3")) as connection:
        submissions = Counter(connection.execute("SELECT name, qcis FROM tasks"))
    print(f"\nThe sandbox got {submissions.total()} tasks.")
    return [
        f"{task} was submitted {count} times" for task, count in submissions.items() if count > 1
    ]


def _find_logged_errors(log):
    lines = log.read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line[:1] != "{" or json.loads(line)["level"] == "error"]


async def _run_rounds(url, server, keys, rng, failures):
    counts, usage = Counter(), []
    clients = [
        SoakClient(url, key, (LEGACY_REVISION, MODERN_REVISION)[index % 2], client_rng, counts)
        for index, (key, client_rng) in enumerate(zip(keys, rng.spawn(len(keys)), strict=True))
    ]
    await _warm_up(clients[0])
    print("| After | Calls | Seconds | MiB | Threads | Open files | Child processes | Failures |")
    print("|---|" + "--:|" * 7)
    for name in ("warm-up", *(f"round {number + 1}" for number in range(ROUND_COUNT))):
        started, target_call_count = time.monotonic(), counts["calls"] + CALLS_PER_ROUND
        await asyncio.gather(
            *(
                _run_random_scenarios(client, counts, target_call_count, failures)
                for client in clients
            )
        )
        seconds = round(time.monotonic() - started)
        usage.append(await _measure_idle_usage(server, clients[1]))
        cells = name, counts["calls"], seconds, *usage[-1].values(), len(failures)
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print(
        "\nCalls",
        *(
            f"{outcome}: {counts[outcome]}"
            for outcome in ("cancelled", "disconnected", "throttled")
        ),
    )
    failures += [
        f"{tool.name} was never called" for tool in ServerOptions().tools if not counts[tool.name]
    ]
    failures += _find_leaks(usage[0], usage[-1])


async def run_soak_test(args, rng):
    """20,000 mixed calls from 20 tenants over HTTP; fails on a wrong reply or on growth"""
    print(f"\n## A soak by {CLIENT_COUNT} tenants, half on each protocol generation\n")
    failures = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        deployment = TenantDeployment(directory, KETLAB_STORE_BYTES=str(_STORE_BYTES))
        deployment.variables["KETLAB_MAX_TENANT_REQUESTS"] = "1000000"
        keys = [deployment.create_tenant()[1] for _ in range(CLIENT_COUNT)]
        with (directory / "log").open("w") as log:
            async with deployment.start_server("--cloud", "sandbox", log=log) as (url, process):
                for index, key in enumerate(keys):
                    bind_credential(url, key, f"rehearsal-{index}")
                await _run_rounds(url, psutil.Process(process.pid), keys, rng, failures)
        failures += _find_duplicate_submissions(directory) + _find_logged_errors(directory / "log")
    if failures:
        raise SystemExit("\n".join([f"{len(failures)} failures:", *failures[:30]]))
