"""Server-level benchmarks: tool latency, start-up, memory and cancellation."""

import asyncio
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

from mcp.shared.exceptions import MCPError

from tests.benchmarks import families
from tests.benchmarks.harness import (
    ComparisonTable,
    get_peak_rss_bytes,
    start_server,
    time_tool_call,
)
from tests.support.client import KETLAB_COMMAND

REFERENCE = "flagquantum-mcp-server"
BELL = {
    "circuit": '[{"name":"h","index":[0]},{"name":"cx","index":[0,1]}]',
    "circuit_format": "qir",
}
_PLAIN_TOOLS = (
    "analyze_circuit",
    "describe_layers",
    "serialize_circuit",
    "inspect_parameters",
    "optimize_circuit",
    "route_circuit",
    "compare_topologies",
    "emit_openqasm",
    "emit_qcis",
    "draw_circuit",
    "plan_execution",
    "simulate_circuit",
)


def build_tool_arguments(gates):
    """Return the arguments for each tool that takes a circuit, by tool name."""
    compact = {"separators": (",", ":")}
    gate_list, _ = families.to_gate_list(gates)
    first_rotation_index = next(k for k, gate in enumerate(gate_list) if "parameters" in gate)
    symbolic = [
        *gate_list[:first_rotation_index],
        {**gate_list[first_rotation_index], "parameters": {"theta": {"$parameter": "t"}}},
        *gate_list[first_rotation_index + 1 :],
    ]
    n_wires = max(max(gate["index"]) for gate in gate_list) + 1
    bound, unbound = (
        {"circuit": json.dumps(entries, **compact), "circuit_format": "qir"}
        for entries in (gate_list, symbolic)
    )
    instructions = [
        {"opcode": gate["name"], "wires": gate["index"], "params": gate.get("parameters", {})}
        for gate in gate_list
    ]
    ir = {
        "kind": "flagquantum.circuit_ir",
        "version": "1.0",
        "dtype": "complex64",
        "n_wires": n_wires,
        "instructions": instructions,
    }
    return dict.fromkeys(_PLAIN_TOOLS, bound) | {
        "deserialize_circuit": {"ir_json": json.dumps(ir, **compact)},
        "bind_parameters": {**unbound, "values": {"t": 1}},
        "train_parameters": {
            **unbound,
            "values": {"t": 1},
            "hamiltonian": [{"pauli": "Z" * n_wires}],
            "steps": 2,
        },
    }


async def benchmark_tools(args, rng):
    """Each tool that takes a circuit, against the same tool of flagquantum-mcp-server."""
    sizes = {
        "2 gates": lambda: [("ry", (0,), (rng.random(),)), ("cx", (0, 1), ())],
        "2,000 gates": lambda: families.draw_random_pairs(8, rng, depth=72)[:2000],
    }
    with mock.patch.dict(os.environ, FLAGQUANTUM_MCP_MAX_IR_BYTES="50000000"):
        async with (
            start_server(KETLAB_COMMAND, args.transport) as (ketlab_client, _),
            start_server(args.reference, args.transport) as (reference_client, _),
        ):
            for size, draw_gates in sizes.items():
                table = ComparisonTable(f"Tools on {size}, {args.transport}", [REFERENCE])
                for tool in build_tool_arguments(draw_gates()):
                    times = []
                    try:
                        for _ in range(args.repeats * (10 if size == "2 gates" else 1) + 1):
                            arguments = build_tool_arguments(draw_gates())[tool]
                            ketlab_seconds, _ = await time_tool_call(
                                ketlab_client, tool, **arguments
                            )
                            times.append(
                                (
                                    ketlab_seconds,
                                    (await time_tool_call(reference_client, tool, **arguments))[0],
                                )
                            )
                    except (
                        MCPError
                    ) as error:  # the peer's replies can exceed the client's size limit
                        print(f"| {tool} | not timed: {error} | | |")
                        continue
                    table.add_row(
                        tool,
                        min(pair[0] for pair in times),
                        {REFERENCE: min(pair[1] for pair in times)},
                    )
                table.print_summary()


async def _time_first_result(command):
    start = time.perf_counter()
    async with start_server(command) as (client, _):
        await time_tool_call(client, "simulate_circuit", **BELL)
        return time.perf_counter() - start


async def benchmark_startup(args, rng):
    """From spawning the server to its first simulation result."""
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        mock.patch.dict(os.environ, KETLAB_CACHE_DIR=cache_directory),
    ):
        cold_start_seconds = await _time_first_result(KETLAB_COMMAND)
        while not list(Path(cache_directory).glob("*/vectors")):
            await asyncio.sleep(0.2)
        times = [
            (await _time_first_result(KETLAB_COMMAND), await _time_first_result(args.reference))
            for _ in range(args.repeats + 1)
        ]
        start = time.perf_counter()
        subprocess.run(
            [*KETLAB_COMMAND, "call", "simulate_circuit", json.dumps(BELL)],
            check=True,
            capture_output=True,
        )
        command_seconds = time.perf_counter() - start
    table = ComparisonTable("Spawn to first simulation result", [REFERENCE])
    table.add_row(
        "kernels cached",
        min(pair[0] for pair in times),
        {REFERENCE: min(pair[1] for pair in times)},
    )
    print(
        f"\nFirst run after install: {cold_start_seconds:.1f} s. "
        f"`ketlab call`, whole command: {command_seconds:.2f} s."
    )


async def benchmark_memory(args, rng):
    """Peak resident memory of the server, against 1.25 state vectors plus 400 MB."""
    print(
        "\n## Peak memory\n\n| Case | State, MB | Peak, MB | Allowed, MB | Held after, MB "
        "|\n|---|--:|--:|--:|--:|"
    )
    for n_wires in sorted(args.qubits or (22, 24, 26)):
        program = families.to_qasm(n_wires, families.draw_ring_ansatz(n_wires, rng))
        output_lists = [
            None,
            [{"kind": "probabilities"}],
            [{"kind": "expectation", "terms": "X0 Y5 + Z1"}],
        ]
        async with start_server() as (client, process):
            for outputs in output_lists:
                await time_tool_call(
                    client,
                    "simulate_circuit",
                    circuit=program,
                    outputs=outputs,
                    options={"precision": args.precision},
                )
            resident_bytes = process.memory_info().rss
            peak_rss = get_peak_rss_bytes(process)
        state_bytes = (8 if args.precision == "complex64" else 16) << n_wires
        print(
            f"| {n_wires} qubits | "
            + " | ".join(
                f"{size / 1e6:.0f}"
                for size in (state_bytes, peak_rss, 1.25 * state_bytes + 400e6, resident_bytes)
            )
            + " |"
        )


def _get_cpu_seconds(process):
    return sum(
        sum(member.cpu_times()[:4]) for member in (process, *process.children(recursive=True))
    )


async def benchmark_cancellation(args, rng):
    """Latency of small calls during a long call, and the time to stop it once cancelled."""
    print(f"\n## During and after a long call, {args.transport}\n")
    print(
        "| Long call | Small simulate, median / worst ms | CPU work stops after, ms "
        "|\n|---|--:|--:|"
    )
    large_circuit, medium_circuit = (
        families.to_qasm(n_wires, families.draw_ansatz(n_wires, rng, layers=layers, is_ring=True))
        for n_wires, layers in ((27, 300), (21, 100))  # deeper ones are rejected as too slow
    )
    gate_list, values = families.to_gate_list(families.draw_ring_ansatz(22, rng), symbolic=True)
    loop = "OPENQASM 3; qubit[2] q; for i in [1:120000] { rx(sin(i) + cos(i) * 2) q[0]; }"
    cases = {
        "simulate, 27 qubits": (
            "simulate_circuit",
            {"circuit": large_circuit, "options": {"mode": "statevector"}},
        ),
        "train, 22 qubits": (
            "train_parameters",
            {"circuit": gate_list, "values": values, "hamiltonian": "X0 + Z9", "steps": 10**6},
        ),
        "backend pytorch, 21 qubits": (
            "simulate_circuit",
            {"circuit": medium_circuit, "options": {"backend": "pytorch", "mode": "statevector"}},
        ),
        "reading 120,000 gates": ("optimize_circuit", {"circuit": loop}),
    }
    async with start_server(transport=args.transport) as (client, process):
        await time_tool_call(client, "simulate_circuit", **BELL, options={"backend": "pytorch"})
        await time_tool_call(client, "simulate_circuit", **BELL)
        for case, (tool, arguments) in cases.items():
            long_call = asyncio.create_task(time_tool_call(client, tool, **arguments))
            await asyncio.sleep(0.3 if case.startswith("reading") else 2)
            latencies = sorted(
                [(await time_tool_call(client, "simulate_circuit", **BELL))[0] for _ in range(21)]
            )
            assert not long_call.done()
            long_call.cancel()
            start = last_busy = time.perf_counter()
            cpu_seconds = _get_cpu_seconds(process)
            while time.perf_counter() - last_busy < 1:
                await asyncio.sleep(0.02)
                if (current_cpu_seconds := _get_cpu_seconds(process)) - cpu_seconds > 0.015:
                    cpu_seconds, last_busy = current_cpu_seconds, time.perf_counter()
            print(
                f"| {case} | {latencies[10] * 1e3:.0f} / {latencies[-1] * 1e3:.0f} | "
                f"{(last_busy - start) * 1e3:.0f} |"
            )
