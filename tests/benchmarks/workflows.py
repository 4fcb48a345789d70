"""Call counts, bytes and time of end-to-end experiments."""

import os
import tempfile
import time

from tests.benchmarks.harness import start_server
from tests.support import workflows
from tests.support.client import KETLAB_COMMAND, SHARED


async def benchmark_workflows(args, rng):
    """Hydrogen, QAOA, a sweep and a file, scripted through a client on the sandbox."""
    qasmbench_directory = SHARED / "data/qasmbench"
    command = [
        *KETLAB_COMMAND,
        "--cloud",
        "sandbox",
        *(["--allow-dir", str(qasmbench_directory)] * qasmbench_directory.is_dir()),
    ]
    print("\n## Workflows\n\n| Experiment | Calls | Sent, B | Received | s | s, again | Result |")
    print("|---|--:|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as os.environ["KETLAB_STATE_DIR"]:
        async with start_server(command) as (client, _):
            edges = [
                [k, (k + step) % 12, rng.uniform(0.5, 1)] for k in range(12) for step in (1, 5)
            ]
            qaoa_reply = await workflows.MeteredToolClient(client)(
                "build_circuit", template="qaoa", edges=edges, layers=2
            )
            cases = {
                "Hydrogen, mitigated on the sandbox chip": workflows.run_hydrogen_workflow,
                "QAOA of depth 2 on 12 nodes": lambda tools: workflows.run_qaoa_workflow(
                    tools, rng
                ),
                "101 x 101 sweep at 12 qubits, plotted": lambda tools: workflows.run_sweep_workflow(
                    tools, qaoa_reply
                ),
            }
            if qasmbench_directory.is_dir():
                cases["Load, simulate and compile a file"] = lambda tools: (
                    workflows.run_file_workflow(tools, "adder_n10.qasm")
                )
            for title, run_workflow in cases.items():
                times = ""
                for _ in range(2):
                    tools, start = workflows.MeteredToolClient(client), time.perf_counter()
                    result = await run_workflow(tools)
                    times += f" {time.perf_counter() - start:.2f} |"
                print(
                    f"| {title} | {tools.calls} | {tools.sent} | {tools.received} |"
                    + f"{times} {result} |"
                )
