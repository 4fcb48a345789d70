"""The estimator's planning time, shots saved by grouping, and confidence interval coverage."""

import math
import os
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch

from ketlab.cli.demo import HYDROGEN
from ketlab.sandbox.backends import build_synthetic_config
from tests.benchmarks.harness import start_server
from tests.support import hydrogen
from tests.support.client import ToolClient
from tests.support.cloud import estimates
from tests.support.cloud.upstream import ESTIMATE

_SIMULATOR = {"computer_code": "tianyan_sw", "name": "benchmark"}
_REPEATS = 1000


async def _benchmark_planning(tools, args, rng):
    print("\n## A preview with a target precision\n")
    print("| Observable | Terms | Wires | Jobs | ms |\n|---|--:|--:|--:|--:|")
    for kind, wires, terms in (
        ("3-local", 10, estimates.draw_local_terms(rng, 10, 200)),
        ("3-local", 16, estimates.draw_local_terms(rng, 16, 800)),
        ("molecular", 12, estimates.draw_molecular_terms(rng, 12, 630)),
        ("molecular", 16, estimates.draw_molecular_terms(rng, 16, 3000)),
        ("3-local", 30, estimates.draw_local_terms(rng, 30, 10_000)),
        ("Ising", 24, estimates.draw_local_terms(rng, 24, 10_000, "Z", 4)),
    ):
        plan = {
            "circuit": estimates.draw_layered_qcis(rng, wires, 4),
            "observable": terms,
            "precision": 5.0,
        }
        best_seconds = math.inf
        for _ in range(args.repeats + 1):
            start = time.perf_counter()
            result = await tools.client.call_tool_mcp(ESTIMATE, _SIMULATOR | plan)
            best_seconds = min(best_seconds, time.perf_counter() - start)
        jobs = result.structured_content["job_count"]
        print(
            f"| {kind} | {len(terms)} | {wires} | {jobs} | {best_seconds * 1e3:.0f} |", flush=True
        )


async def _report_shot_savings(tools):
    print("\n## Hydrogen at the standard error of 14 jobs of 1,000 shots\n")
    print("| State | Noise | Standard error | Jobs | Shots | Share of 14,000 |")
    print("|---|---|--:|--:|--:|--:|")
    chip = estimates.ON_CHIP | {"device": build_synthetic_config()}
    for state, angle in (("ground", hydrogen.GROUND_ANGLE), ("Hartree-Fock", 0), ("angle 1", 1)):
        for noise, device_arguments in (("none", {}), ("sandbox chip", chip)):
            plan = {"circuit": hydrogen.write_ansatz(angle), "observable": HYDROGEN}
            plan = _SIMULATOR | plan | device_arguments
            ungrouped = await tools(ESTIMATE, **plan, shots=1000, grouping="none")
            error = ungrouped["predicted_standard_error"]
            grouped = await tools(ESTIMATE, **plan, precision=error)
            jobs, shots = grouped["job_count"], grouped["total_shots"]
            shot_fraction = shots / ungrouped["total_shots"]
            print(f"| {state} | {noise} | {error:.4f} | {jobs} | {shots} | {shot_fraction:.2f} |")


@asynccontextmanager
async def _start_sandboxed_server(rng, readout_error):
    """Yield a client on a server with raised job and shot limits and a dedicated sandbox."""
    with tempfile.TemporaryDirectory() as directory:
        sandbox = estimates.start_exact_gate_sandbox(
            Path(directory), rng.integers(1 << 30), readout_error
        )
        limits = {"KETLAB_MAX_CLOUD_JOBS": "4096", "KETLAB_MAX_CLOUD_SHOTS": "10000"}
        async with sandbox as variables:
            with patch.dict(os.environ, variables | limits, KETLAB_STATE_DIR=directory):
                async with start_server() as (client, _):
                    yield ToolClient(client)


async def _measure_coverage(rng):
    print(f"\n## Coverage of hydrogen's 95% confidence interval, in {_REPEATS} repeats\n")
    print("| Readout error | Shots a job | Coverage |\n|---|--:|--:|")
    for readout_error in (False, True):
        async with _start_sandboxed_server(rng, readout_error) as tools:
            coverage, _ = await estimates.measure_hydrogen_coverage(tools, _REPEATS, shots=1000)
        print(f"| {'yes' if readout_error else 'no'} | 1000 | {coverage:.1%} |", flush=True)


async def benchmark_estimator(args, rng):
    """Planning time, shots saved and interval coverage of estimates; there is no peer"""
    async with _start_sandboxed_server(rng, readout_error=True) as tools:
        await _benchmark_planning(tools, args, rng)
        await _report_shot_savings(tools)
    await _measure_coverage(rng)
