"""Latency of the cloud tools on the embedded sandbox."""

import os
import tempfile
import time
from collections import defaultdict

from tests.benchmarks.harness import start_server
from tests.support.client import KETLAB_COMMAND


def _draw_qcis(rng, line_count):
    pairs = (rng.permutation(10)[:2] for _ in range(line_count // 2))
    return "".join(f"RY Q{a} {rng.uniform(-3, 3):.4f}\nCZ Q{a} Q{b}\n" for a, b in pairs)


async def benchmark_cloud(args, rng):
    """Cloud tools on the sandbox, with its simulation; there is no peer"""
    sizes, best_seconds = (20, 1400), defaultdict(dict)
    job = {"computer_code": "tianyan_sw", "name": "benchmark", "shots": 1000}
    observable = " + ".join(f"{letter}{k} Z9" for letter in "XY" for k in range(8))
    with tempfile.TemporaryDirectory() as state_directory:
        os.environ["KETLAB_STATE_DIR"] = state_directory
        async with start_server([*KETLAB_COMMAND, "--cloud", "sandbox"], args.transport) as (
            client,
            _,
        ):

            async def time_call(size, tool, **arguments):
                start = time.perf_counter()
                reply = (await client.call_tool_mcp(tool, arguments)).structured_content
                best_seconds[tool][size] = min(
                    best_seconds[tool].get(size, 1e9), time.perf_counter() - start
                )
                assert reply["status"] not in ("error", "processing", "failed"), reply
                return reply

            for size in sizes * (args.repeats + 1):
                circuit = _draw_qcis(rng, size)
                measured = circuit + "".join(f"M Q{k}\n" for k in range(10))
                submission = await time_call(
                    size, "submit_quantum_experiment", circuit=measured, **job
                )
                await time_call(
                    size, "get_quantum_experiment_result", query_id=submission["query_id"]
                )
                plan = {"circuit": circuit, "observable": observable, "dry_run": False}
                plan["grouping"] = "none"
                submission = await time_call(size, "estimate_quantum_expectation", **plan, **job)
                await time_call(
                    size, "get_quantum_expectation_result", manifest=submission["manifest"]
                )
    print(f"\n## Cloud tools on the sandbox, over {args.transport}; an estimate has 16 jobs\n")
    print("| Tool |" + "".join(f" {size} lines, ms |" for size in sizes) + "\n|---|--:|--:|")
    for tool, times in best_seconds.items():
        print(f"| {tool} |" + "".join(f" {times[size] * 1e3:.1f} |" for size in sizes))
