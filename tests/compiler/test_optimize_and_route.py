import json

import numpy as np
import pytest

from ketlab.compiler.routing.strategies import STRATEGIES
from tests.support import oracle
from tests.support.circuits import (
    QASM2,
    QASM3,
    TELEPORT,
    draw_random_gates,
    make_expression,
    make_gate,
    make_ir,
    make_symbol,
    parse_gates,
)
from tests.support.client import INVALID_INPUT, LIMIT_EXCEEDED, UNSUPPORTED_FORMAT


def format_instructions(instructions):
    return "; ".join(
        " ".join([entry["opcode"], *map(str, entry["wires"])]) for entry in instructions
    )


async def transform_circuit(tools, tool, circuit, **arguments):
    reply = await tools(tool, circuit, **arguments)
    return reply, await tools.get_instructions(reply["circuit_id"])


@pytest.mark.parametrize(
    "source, expected",
    [
        ("cz 0 1; cz 1 0", ""),
        ("s 0; sdg 0", ""),
        ("ccx 0 1 2; ccx 1 0 2", ""),
        ("cswap 0 1 2; cswap 0 2 1", ""),
        ("cx 0 1; cx 1 0", "cx 0 1; cx 1 0"),
        ("crz(1) 0 1; crz(-1) 1 0", "crz 0 1; crz 1 0"),
        ("t 0; t 0", "s 0"),
        ("h 0; z 0; h 0", "x 0"),
        ("rz(0.1) 0; cx 0 1; rz(0.2) 0", "rz 0; cx 0 1"),
        ("x 1; cx 0 1; x 1", "cx 0 1"),
        ("cx 0 1; cx 0 2; cx 0 1", "cx 0 2"),
        ("h 1; cx 0 1; h 1", "cz 0 1"),
        ("ry(1) 0; rz(2) 0; rx(3) 0", "u3 0"),
        ("ry(1) 0; rz(2) 0", "ry 0; rz 0"),
        (f"crz({2 * np.pi}) 0 1", "crz 0 1"),
        (f"cphase({2 * np.pi}) 0 1", ""),
        ("rz(1e-10) 0", "rz 0"),
        ("rx(a) 0; rx(b) 0", "rx 0"),
        ("x 0; bit_flip(0.1) 0; x 0", "x 0; bit_flip 0; x 0"),
        ("h 0; barrier 0 1; h 0", "h 0; barrier 0 1; h 0"),
        ("x 0; measure 0; x 0", "x 0; measure 0; x 0"),
        ("z 0; reset 0; z 0", "z 0; reset 0; z 0"),
        ("rz(1e17) 0; rz(0.5) 0; cx 0 1", None),
    ],
)
async def test_optimize_returns_expected_gates(tools, source, expected):
    reply, instructions = await transform_circuit(tools, "optimize_circuit", parse_gates(source))
    if expected is None:
        oracle.assert_same_up_to_phase(
            await tools.simulate_unitary(reply["circuit_id"]),
            await tools.simulate_unitary(parse_gates(source)),
        )
    else:
        assert format_instructions(instructions) == expected
        assert reply["content_hash_changed"] == (len(instructions) != len(parse_gates(source)))


async def test_symbolic_angles_cancel_and_merge_within_nesting_limit(tools):
    opposite = [
        make_gate("rz", [0], make_symbol("a")),
        make_gate("rz", [0], make_expression("neg", make_symbol("a"))),
    ]
    assert (await tools("optimize_circuit", opposite))["n_instructions"] == 0
    reply = await tools(
        "optimize_circuit", parse_gates("; ".join(f"rx(a{k}) 0" for k in range(100)))
    )
    assert (await tools("inspect_parameters", reply["ir_json"]))["n_parameters"] == 100
    assert reply["n_instructions"] < 5


async def test_conditional_gates_do_not_cancel_with_unconditional_gates(tools):
    program = QASM3 + "qubit[2] q; bit c = measure q[0]; x q[1]; if (c) x q[1]; h q[1]; h q[1];"
    _, instructions = await transform_circuit(tools, "optimize_circuit", program)
    assert format_instructions(instructions) == "measure 0; x 1; x 1"


@pytest.mark.parametrize("keep_gate_set", [False, True])
async def test_optimize_preserves_unitary(tools, rng, keep_gate_set):
    for gate_names in (
        None,
        ("h", "cx", "cz", "x", "s", "t"),
        ("rx", "ry", "rz", "rzz", "sx", "y", "crz", "cy"),
        ("swap", "ccx", "cswap", "z", "u1"),
    ):
        for _ in range(25):
            gates = draw_random_gates(rng, int(rng.integers(1, 4)), 40, gate_names, matrices=0.02)
            reply, instructions = await transform_circuit(
                tools, "optimize_circuit", gates, keep_gate_set=keep_gate_set
            )
            expected = oracle.compute_unitary(oracle.to_qiskit(gates))
            oracle.assert_same_up_to_phase(
                oracle.compute_unitary(oracle.to_qiskit(instructions, reply["n_qubits"])), expected
            )
            if keep_gate_set:
                assert {entry["opcode"] for entry in instructions} <= {
                    gate["name"] for gate in gates
                }
            reoptimized = await tools(
                "optimize_circuit", reply["circuit_id"], keep_gate_set=keep_gate_set
            )
            assert not reoptimized["content_hash_changed"]


async def test_circuit_followed_by_inverse_cancels(tools):
    forward = [f"u3(0.{k + 1},1,2) {k % 3}; cx {k % 3} {(k + 1) % 3}" for k in range(300)]
    inverse = [
        f"cx {k % 3} {(k + 1) % 3}; u3(-0.{k + 1},-2,-1) {k % 3}" for k in reversed(range(300))
    ]
    reply = await tools("optimize_circuit", parse_gates("; ".join(forward + inverse)))
    assert reply["n_instructions"] == 0


@pytest.mark.parametrize("strategy", STRATEGIES[:-1])  # `best` has separate tests
@pytest.mark.parametrize(
    "device",
    [
        {},
        {"topology": "ring"},
        {"rows": 2, "cols": 3},
        {"edges": [[0, 5], [5, 1], [5, 2], [2, 4], [4, 3]], "n_qubits": 6},
    ],
    ids=["line", "ring", "wider grid", "wider tree"],
)
async def test_routing_uses_only_edges_and_preserves_unitary(tools, rng, strategy, device):
    for _ in range(3):
        gates = draw_random_gates(rng, 5, 14, matrices=0.1)
        reply, instructions = await transform_circuit(
            tools, "route_circuit", gates, strategy=strategy, **device
        )
        assert all(
            len(entry["wires"]) == 1 or sorted(entry["wires"]) in reply["topology"]["edges"]
            for entry in instructions
        )
        width = reply["n_qubits"]
        routed = oracle.compute_unitary(oracle.to_qiskit(instructions, width)).reshape(
            (2**width,) + (2,) * width
        )
        ancillas = [qubit for qubit in range(width) if qubit not in reply["initial_layout"]]
        routed = routed.transpose(
            [0, *(1 + qubit for qubit in reply["initial_layout"] + ancillas)]
        ).reshape(2**width, -1)
        oracle.assert_same_up_to_phase(
            routed, oracle.compute_unitary(oracle.to_qiskit(gates, width))
        )


async def test_swaps_are_counted_and_cancelling_pairs_removed(tools):
    reply = await tools("route_circuit", parse_gates("h 0; h 0; cx 0 2"))
    assert (reply["instruction_delta"], reply["swap_count"]) == (0, 2)
    assert json.loads(reply["ir_json"])["metadata"]["routing"]["inserted_swap_count"] == 2
    assert (await tools("route_circuit", parse_gates("cx 0 2; cx 0 3")))["swap_count"] == 4


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_routing_keeps_measurements_final_and_conditions_in_order(tools, strategy):
    program = (
        QASM2
        + "qreg q[4]; creg c[4]; x q[0]; measure q[1] -> c[3]; cx q[0], q[3]; ccx q[3], q[0], "
        "q[2]; measure q[2] -> c[0];"
    )
    reply = await tools("route_circuit", program, strategy=strategy)
    assert await tools.simulate_value(reply["circuit_id"]) == [{"1000": 1024}]
    _, instructions = await transform_circuit(
        tools,
        "route_circuit",
        TELEPORT.replace("cx q[0], q[1]", "cx q[0], q[2]"),
        strategy=strategy,
    )
    classical_opcodes = [
        entry["opcode"]
        for entry in instructions
        if entry["metadata"] and entry["opcode"] not in ("barrier", "reset")
    ]
    assert classical_opcodes in (
        ["measure", "measure", "x", "z", "measure"],
        ["measure", "x", "measure", "z", "measure"],
    )


async def test_optimize_and_route_preserve_observables_and_measurements(tools):
    ir_fields = {
        "observables": [{"name": "z", "wires": [2]}],
        "measurements": [{"kind": "counts", "wires": [2], "shots": 4}],
    }
    for tool in ("optimize_circuit", "route_circuit"):
        reply = await tools(tool, make_ir(3, parse_gates("x 0; h 1; h 1; cx 0 2"), **ir_fields))
        rows = (await tools("simulate_circuit", reply["ir_json"]))["outputs"]
        assert [row["value"] for row in rows] == [[{"1": 4}], [-1]]


async def test_custom_topology_arguments_are_used_or_rejected(tools):
    reply = await tools("route_circuit", parse_gates("cx 0 2"), edges="[[0, 2]]")
    assert reply["swap_count"] == 0
    await tools.call_expecting_error(
        INVALID_INPUT, "route_circuit", parse_gates("cx 0 2"), edges=[[0, 2]], topology="line"
    )
    await tools.call_expecting_error(
        INVALID_INPUT, "route_circuit", parse_gates("cx 0 2"), rows=1, cols=3, topology="ring"
    )


async def test_disconnected_topology_routes_only_within_components(tools):
    disconnected = {"topology": "custom", "edges": [[0, 1], [2, 3]]}
    assert "0 and 3" in await tools.call_expecting_error(
        INVALID_INPUT, "route_circuit", parse_gates("cx 0 3"), **disconnected
    )
    for strategy in STRATEGIES:
        reply = await tools(
            "route_circuit", parse_gates("cx 0 1; cx 3 2"), strategy=strategy, **disconnected
        )
        assert reply["swap_count"] == 0
    reply = await tools("describe_topology", n_qubits=4, **disconnected)
    assert [pair["distance"] for pair in reply["pairs"]] == [1, None, 1]
    assert "distance - 1 swaps" in reply["note"]


async def test_compare_topologies_reports_kinds_and_grid_shape(tools):
    reply = await tools("compare_topologies", parse_gates("ccx 0 2 4"))
    assert [row["topology"]["kind"] for row in reply["topologies"]] == ["line", "ring", "grid"]
    assert (reply["topologies"][2]["topology"]["rows"], reply["cheapest"]["kind"]) == (1, "ring")
    for row in reply["topologies"]:
        analysis = (await tools("analyze_circuit", row["circuit_id"]))["analysis"]
        assert analysis["gate_counts"]["swap"] == row["swap_count"]


@pytest.mark.parametrize(
    "code, arguments",
    [
        (LIMIT_EXCEEDED, {"n_qubits": 10**12}),
        (INVALID_INPUT, {"topology": "grid", "rows": 2}),
        (INVALID_INPUT, {"topology": "grid", "rows": -2, "cols": -2}),
        (INVALID_INPUT, {"topology": "custom", "edges": [[1, 1]]}),
        (INVALID_INPUT, {"topology": "custom", "edges": [[0, 4]]}),
        (UNSUPPORTED_FORMAT, {"topology": "star"}),
        (INVALID_INPUT, {"pairs": [[0]]}),
        (INVALID_INPUT, {"n_qubits": True}),
    ],
)
async def test_invalid_topology_is_rejected(tools, code, arguments):
    await tools.call_expecting_error(code, "describe_topology", **{"n_qubits": 4, **arguments})


async def test_routed_circuit_is_stored_or_rejected_by_limits(server):
    long_range_circuit = "CZ Q0 Q9\nH Q0\nCZ Q9 Q1\nH Q9\n" * 3
    async with server(FLAGQUANTUM_MCP_MAX_GATES=60) as tools:
        assert "resulting circuit" in await tools.call_expecting_error(
            LIMIT_EXCEEDED, "route_circuit", long_range_circuit
        )
    async with server(FLAGQUANTUM_MCP_MAX_GATES=1000, KETLAB_STORE_BYTES=30_000) as tools:
        assert "too large to store" in await tools.call_expecting_error(
            LIMIT_EXCEEDED, "route_circuit", long_range_circuit
        )
    async with server(KETLAB_STORE_BYTES=90_000) as tools:
        rows = (await tools("compare_topologies", long_range_circuit))["topologies"]
        assert None in [row["circuit_id"] for row in rows]
        for row in filter(lambda row: row["circuit_id"], rows):
            analysis = (await tools("analyze_circuit", row["circuit_id"]))["analysis"]
            assert analysis["n_instructions"] == row["n_instructions"]


async def test_describe_topology_accepts_empty_pairs(tools):
    assert (await tools("describe_topology", n_qubits=6, pairs=[]))["pairs"] == []


async def test_only_best_strategy_accepts_seed(tools, rng):
    gates = draw_random_gates(rng, 5, 12, ("cx", "h"))
    arguments = {"strategy": "best", "n_qubits": 30}
    first, repeated, other = [
        await tools("route_circuit", gates, seed=k, **arguments) for k in (1, 1, 2)
    ]
    assert first == repeated and first["initial_layout"] != other["initial_layout"]
    compared = await tools("compare_topologies", gates, topologies=["line"], seed=2, **arguments)
    assert compared["topologies"][0]["initial_layout"] == other["initial_layout"]
    assert "takes no seed" in await tools.call_expecting_error(
        INVALID_INPUT, "route_circuit", gates, seed=1
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_routing_keeps_circuit_with_late_idle_resets_static(tools, strategy):
    body = "x q[0]; cx q[0], q[3]; reset q[1]; reset q[2]; cx q[3], q[1]; cx q[1], q[0];"
    program = f"{QASM3}qubit[4] q; bit[4] c; {body} c = measure q;"
    routed = await tools("route_circuit", program, strategy=strategy)
    qcis = (await tools("emit_qcis", routed["circuit_id"]))["text"]
    assert await tools.simulate_value(qcis) == [{"0101": 1024}]


async def test_large_constant_in_symbolic_angle_does_not_absorb_small_angle(tools):
    optimized = await tools("optimize_circuit", "RX Q0 a+1e15\nRX Q0 0.3")
    bound = await tools("bind_parameters", optimized["circuit_id"], values={"a": 2})
    expected = oracle.compute_unitary(
        oracle.to_qiskit(parse_gates(f"rx({10**15 + 2}) 0; rx(0.3) 0"))
    )
    oracle.assert_same_up_to_phase(await tools.simulate_unitary(bound["circuit_id"]), expected)
