"""The scenarios that the soak test's clients run.

Each run uses a new angle, so that caches fill and a reply sent to the wrong client is detected.
"""

import json
from contextlib import suppress
from math import cos

from pytest import approx

from tests.benchmarks.soak.client import CallAbandonedError

SCENARIO_WEIGHTS = {}
_SIMULATOR = {"computer_code": "tianyan_sw", "shots": 100}


def register_scenario(weight):
    """Register a scenario, which is then drawn with a probability proportional to `weight`."""

    def register_function(function):
        SCENARIO_WEIGHTS[function] = weight
        return function

    return register_function


def _make_chain_circuit(angle, width=3):
    """Return a QCIS circuit with ⟨Z⟩ = cos(angle) on every wire."""
    return f"RY Q0 {angle}\n" + "".join(f"CX Q{k} Q{k + 1}\n" for k in range(width - 1))


def _draw_job_name(client):
    return client.rng.bytes(8).hex()


@register_scenario(200)
async def simulate_circuit(client, angle):
    circuit = _make_chain_circuit(angle, int(client.rng.integers(2, 13)))
    outputs = [{"kind": "expectation", "terms": "Z1", "name": "z"}, {"kind": "counts"}]
    reply = await client(
        "simulate_circuit", circuit=circuit, outputs=outputs, options={"shots": 99}
    )
    assert reply["expectations"][0]["value"] == approx(cos(angle), abs=1e-4)


@register_scenario(60)
async def inspect_circuit(client, angle):
    circuit = (await client("analyze_circuit", circuit=_make_chain_circuit(angle)))["circuit_id"]
    for tool in ("describe_layers", "draw_circuit", "emit_openqasm", "emit_qcis"):
        await client(tool, circuit=circuit)
    text = (await client("serialize_circuit", circuit=circuit))["ir_json"]
    assert (await client("deserialize_circuit", ir_json=text))["circuit_id"] == circuit
    parts = [{"state": [0.6, 0, 0, [0, 0.8]], "inverse": True}, {"circuit": circuit}]
    await client("compose_circuit", parts=parts)


@register_scenario(20)
async def train_parameters(client, angle):
    problem = {"circuit": _make_chain_circuit("a"), "hamiltonian": f"{angle} Z2"}
    await client("inspect_parameters", circuit=problem["circuit"])
    await client("bind_parameters", circuit=problem["circuit"], values={"a": angle})
    await client("sweep_parameters", **problem, grid={"a": [0, 1, angle]})
    trained = await client("train_parameters", **problem, optimizer="lbfgs")
    assert trained["best_loss"] == approx(-angle, abs=1e-3)
    await client("solve_hamiltonian", hamiltonian=f"{angle} Z0 Z1 + X0")
    await client("build_circuit", template="qaoa", edges=[[0, 1], [1, 2]], layers=2)


@register_scenario(20)
async def optimize_circuit(client, angle):
    circuit = _make_chain_circuit(angle) + "CX Q0 Q2\nT Q1\nT Q1"
    optimized_id = (await client("optimize_circuit", circuit=circuit))["circuit_id"]
    await client("check_equivalence", circuit=circuit, other=optimized_id)
    await client("describe_topology", n_qubits=6, topology="grid")
    await client("describe_gate_set", gates=["rzz"])


@register_scenario(3)
async def route_circuit(client, angle):
    circuit = _make_chain_circuit(angle) + "CX Q0 Q2"
    await client("route_circuit", circuit=circuit, topology="line")
    await client("compare_topologies", circuit=circuit, topologies=["line", "ring"])
    await client("compile_for_device", circuit=circuit, device={"edges": [[4, 9], [9, 2], [2, 7]]})


@register_scenario(0.3)
async def use_pytorch_backend(client, angle):
    await client("plan_execution", circuit=_make_chain_circuit(angle))
    await client(
        "simulate_circuit", circuit=_make_chain_circuit(angle), options={"backend": "pytorch"}
    )


@register_scenario(3)
async def draw_circuit(client, angle):
    await client("draw_circuit", circuit=_make_chain_circuit(angle), format="svg", image=True)


@register_scenario(10)
async def fetch_large_result(client, angle):
    hadamards = "".join(f"H Q{k}\n" for k in range(1, 13))
    reply = await client("simulate_circuit", circuit=f"RY Q0 {angle}\n{hadamards}")
    result = await client.send_request("resources/read", uri=reply["omitted"][0]["resource"])
    probabilities = json.loads(result["contents"][0]["text"])
    assert sum(probabilities[:4096]) == approx(cos(angle / 2) ** 2, abs=1e-4)


@register_scenario(40)
async def send_invalid_call(client, angle):
    await client(
        "analyze_circuit", circuit=f"OPENQASM 3.0; rx({angle}", expected_error="INVALID_INPUT"
    )
    await client(
        "simulate_circuit",
        circuit=_make_chain_circuit(angle),
        shot=3,
        expected_error="INVALID_INPUT",
    )


@register_scenario(10)
async def list_tools_and_backends(client, angle):
    await client.send_request("tools/list")
    await client("list_available_quantum_backends")
    await client("get_quantum_backend", identifier="tianyan176", include_calibration=angle < 1)
    await client("list_quantum_submissions", limit=5)


@register_scenario(20)
async def submit_experiment(client, angle):
    name = _draw_job_name(client)
    job = {**_SIMULATOR, "circuit": f"X Q1\nRZ Q0 {angle}\nM Q1 Q0", "name": name}
    with suppress(CallAbandonedError):
        await client("submit_quantum_experiment", **job, request_id=name)
    submission = await client("submit_quantum_experiment", **job, request_id=name)
    result = await client(
        "get_quantum_experiment_result", query_id=submission["query_id"], wait_seconds=60
    )
    assert result["counts"] == {"10": 100}, result


@register_scenario(4)
async def estimate_expectation(client, angle):
    plan = {**_SIMULATOR, "observable": "Z0 Z1 + X0", "name": _draw_job_name(client)}
    await client(
        "batch_estimate_quantum_expectation", circuits=[_make_chain_circuit(angle)] * 2, **plan
    )
    submission = await client(
        "estimate_quantum_expectation", circuit=_make_chain_circuit(angle), **plan, dry_run=False
    )
    await client(
        "get_quantum_expectation_result", manifest=submission["estimate_id"], wait_seconds=60
    )
    pair = [f"{gate} Q0 {angle}\nM Q0" for gate in ("RX", "RY")]
    await client(
        "submit_quantum_experiment_batch", **_SIMULATOR, circuits=pair, name=_draw_job_name(client)
    )


@register_scenario(1.5)
async def cancel_long_call(client, angle):
    timeout = 0.1 + angle / 8
    if client.rng.random() < 0.5:
        problem = {"circuit": _make_chain_circuit("a"), "hamiltonian": "X0 + Z1", "steps": 10**9}
        await client("train_parameters", **problem, timeout=timeout)
    ring = "".join(f"cx q[{k}], q[{(k + 1) % 22}];" for k in range(22))
    circuit = f"OPENQASM 3.0; qubit[22] q; for int i in [1:400] {{ ry({angle}) q; {ring} }}"
    await client("simulate_circuit", circuit=circuit, options={"shots": 1}, timeout=timeout)


@register_scenario(10)
async def reconnect_session(client, angle):
    await client.close_session(graceful=angle > 0.4)
    await client.open_session()
