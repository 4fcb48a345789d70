"""Every tool and input format at a usual size and at ten times that, through each interface."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack
from unittest import mock

from qiskit import qasm3

from tests.benchmarks import families
from tests.benchmarks.harness import get_peak_rss_bytes, start_server
from tests.benchmarks.serving import build_tool_arguments
from tests.support import oracle
from tests.support.chips import CHIP
from tests.support.client import KETLAB_COMMAND

_SERVER_COMMAND = [*KETLAB_COMMAND, "--cloud", "sandbox"]
_HIGH_LIMITS = {"KETLAB_MAX_CLOUD_CHARS": "1000000", "KETLAB_MAX_CLOUD_JOBS": "1000"}


def _to_qcis(gates):
    names = {"cx": "CZ"}
    lines = (
        " ".join(
            [names.get(name, name.upper()), *(f"Q{wire}" for wire in wires), *map(repr, angles)]
        )
        for name, wires, angles in gates
    )
    return "\n".join(lines)


def _draw_hamiltonian_text(n_wires, count, rng):
    return " + ".join(
        f"{weight} " + " ".join(f"{letter}{wire}" for wire, letter in letters.items())
        for letters, weight in families.draw_molecular_terms(n_wires, rng, count)
    )


def _build_cases(scale, rng):
    """Return (tool, arguments) by label. At scale 1 the circuit has 1,000 gates on 8 wires."""
    gates = families.draw_random_pairs(8, rng, depth=36 * scale)[: 1000 * scale]
    program, terms = families.to_qasm(8, gates), _draw_hamiltonian_text(12, 200 * scale, rng)
    base = build_tool_arguments(gates)
    cases = {tool: (f"{tool}_tool", arguments) for tool, arguments in base.items()}
    forms = {
        "OpenQASM 2": program,
        "OpenQASM 3": qasm3.dumps(oracle.load_qasm2(program)),
        "QCIS": _to_qcis(gates),
        "ir": base["deserialize_circuit"]["ir_json"],
    }
    cases |= {
        f"read {form}": ("analyze_circuit_tool", {"circuit": text}) for form, text in forms.items()
    }
    ansatz = families.to_qasm(12, families.draw_ring_ansatz(12, rng))
    symbolic, values = families.to_gate_list(families.draw_ansatz(12, rng, 2), symbolic=True)
    del values["t0"]
    job = {"computer_code": "tianyan_sw", "name": "timed", "shots": 1000}
    local = {
        "describe_topology": {"n_qubits": 50 * scale, "topology": "heavy_hex"},
        "build_circuit": {"template": "hardware_efficient", "n_qubits": 20, "layers": 16 * scale},
        "sweep_parameters": {
            "circuit": symbolic, "hamiltonian": "Z0 X1", "values": values,
            "grid": {"t0": {"start": 0, "stop": 3, "points": 1000 * scale}},
        },
        "solve_hamiltonian": {"hamiltonian": terms},
        "compile_for_device": {"circuit": program, "device": CHIP},
        "check_equivalence": {"circuit": program, "other": forms["OpenQASM 3"]},
        "route_circuit, best": {"circuit": program, "strategy": "best"},
        "draw_circuit, image": {"circuit": program, "image": True},
        "simulate_circuit, terms": {
            "circuit": ansatz, "outputs": [{"kind": "expectation", "terms": terms}],
        },
        "simulate_circuit, shots": {"circuit": ansatz, "options": {"shots": 100_000 * scale}},
        "simulate_circuit, noise": {"circuit": program, "noise": {"depolarizing_2q": 0.01}},
    }  # fmt: skip
    cases |= {
        label: (f"{label.split(',')[0]}_tool", arguments) for label, arguments in local.items()
    }
    cloud = {
        "submit_quantum_experiment": {**job, "circuit": program},
        "estimate_quantum_expectation": {
            **job, "circuit": ansatz, "observable": _draw_hamiltonian_text(12, 100 * scale, rng),
        },
    }  # fmt: skip
    return cases | {tool: (tool, arguments) for tool, arguments in cloud.items()}


async def _time_client_call(client, tool, arguments):
    start = time.perf_counter()
    reply = (await client.call_tool_mcp(tool, arguments)).structured_content
    assert reply["status"] != "error", (tool, reply)
    return time.perf_counter() - start


def _time_command_call(tool, arguments):
    command, start = [*KETLAB_COMMAND, "call", "--cloud", "sandbox", tool, "-"], time.perf_counter()
    subprocess.run(command, input=json.dumps(arguments), text=True, check=True, capture_output=True)
    return time.perf_counter() - start


async def benchmark_scaling(args, rng):
    """Each tool and format at a usual size and at ten times that: stdio, HTTP, `ketlab call`."""
    times, peak_megabytes = {}, []
    async with AsyncExitStack() as stack:
        state_directory = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(
            mock.patch.dict(os.environ, _HIGH_LIMITS, KETLAB_STATE_DIR=state_directory)
        )
        servers = [
            await stack.enter_async_context(start_server(_SERVER_COMMAND, transport))
            for transport in ("stdio", "http")
        ]
        for scale in (1, 10):
            case_sets = [_build_cases(scale, rng) for _ in range(2)]
            for label in case_sets[0]:
                row = times.setdefault(label, [])
                for client, _ in servers:
                    row.append(
                        min([await _time_client_call(client, *cases[label]) for cases in case_sets])
                    )
                row.append(_time_command_call(*case_sets[0][label]))
            peak_megabytes.append(get_peak_rss_bytes(servers[0][1]) / 1e6)
    print("\n## Usual size and ten times that, ms\n")
    print("| Call | stdio | 10x | growth | HTTP | 10x | Command | 10x |\n|---|" + "--:|" * 7)
    for label, row in times.items():
        stdio, http, command = (f"{row[k] * 1e3:.0f} | {row[k + 3] * 1e3:.0f}" for k in range(3))
        print(f"| {label} | {stdio} | {row[3] / row[0]:.1f} | {http} | {command} |")
    print(
        f"\nThe stdio server's peak memory: {peak_megabytes[0]:.0f} MB, "
        f"then {peak_megabytes[1]:.0f} MB."
    )
