import copy

import numpy as np
import pytest
from qiskit.quantum_info import Operator

from tests.support import oracle
from tests.support.chips import make_line_device
from tests.support.circuits import QASM3, TELEPORT, draw_random_gates, make_gate, parse_gates
from tests.support.client import INVALID_INPUT

CLIFFORD_GATES = ("h", "s", "sx", "x", "y", "cx", "cz", "cy", "swap")


async def check_equivalence(tools, circuit, other, **layouts):
    reply = await tools("check_equivalence", circuit, other=other, **layouts)
    assert (reply["verdict"] == "different") == ("witness" in reply)
    return reply


async def get_verdict(tools, circuit, other, **layouts):
    return (await check_equivalence(tools, circuit, other, **layouts))["verdict"]


def is_identity(gate):
    width = len(gate["index"])
    return Operator(oracle.to_qiskit([{**gate, "index": [*range(width)]}])).equiv(np.eye(2**width))


def permute_wires(gates, wire_count, rng):
    """Return the circuit on permuted wires with random swaps inserted, and its layouts."""
    initial = rng.permutation(wire_count + 2)[:wire_count].tolist()
    current_layout, result = list(initial), []
    for gate in gates:
        result.append({**gate, "index": [current_layout[wire] for wire in gate["index"]]})
        if rng.random() < 0.1:
            a, b = rng.permutation(wire_count + 2)[:2].tolist()
            result += [make_gate("cx", wires) for wires in ((a, b), (b, a), (a, b))]
            current_layout = [{a: b, b: a}.get(qubit, qubit) for qubit in current_layout]
    return result, {"initial_layout": initial, "final_layout": current_layout}


@pytest.mark.parametrize("seed", range(15))
async def test_single_fault_is_detected(tools, seed):
    rng = np.random.default_rng(seed)
    wire_count = (3, 6, 12, 18, 40)[seed % 5]
    gates = draw_random_gates(rng, wire_count, 40) + parse_gates(
        "ry(0.4) 0; crz(0.9) 0 1; cphase(1.3) 2 1"
    )
    rng.shuffle(gates)
    other, layouts = permute_wires(gates, wire_count, rng)
    assert await get_verdict(tools, gates, other, **layouts) == "equivalent"

    perturbed = copy.deepcopy(gates)
    angles = rng.choice([gate["parameters"] for gate in perturbed if "parameters" in gate])
    angles[rng.choice(list(angles))] += 0.01
    assert await get_verdict(tools, perturbed, other, **layouts) == "different"

    dropped_index = rng.choice([k for k, gate in enumerate(gates) if not is_identity(gate)])
    shorter = [
        *gates[:dropped_index],
        *gates[dropped_index + 1 :],
        make_gate("i", [wire_count - 1]),
    ]
    assert await get_verdict(tools, shorter, other, **layouts) == "different"

    for key, layout in layouts.items():
        swapped_layouts = {**layouts, key: [layout[1], layout[0], *layout[2:]]}
        assert await get_verdict(tools, gates, other, **swapped_layouts) == "different"


async def test_wide_clifford_circuits_are_checked_exactly(tools, rng):
    gates = draw_random_gates(rng, 600, 4000, CLIFFORD_GATES)
    other, layouts = permute_wires(gates, 600, rng)
    reply = await check_equivalence(tools, gates, other, **layouts)
    assert (reply["verdict"], reply["method"]) == ("equivalent", "stabilizer")
    assert reply["tolerance"] == 0
    other.insert(2000, make_gate("z", [17]))
    assert await get_verdict(tools, gates, other, **layouts) == "different"
    reply = await check_equivalence(
        tools, parse_gates("h 0; cx 0 1"), parse_gates("z 1; h 0; cx 0 1")
    )
    assert reply["witness"] == {"pauli": "X1", "becomes": "-X1"}


@pytest.mark.parametrize(
    ("circuit", "other", "expected"),
    [
        ("rz(0.4) 0", "phase(0.4) 0", "equivalent"),
        ("crz(0.4) 0 1", "cphase(0.4) 0 1", "different"),
        ("rz(0.4) 0", "rz(0.4001) 0", "different"),
        ("cx 0 1", "i 1", "different"),
        ("cphase(0.4) 0 1", "ccx 0 1 2; phase(0.4) 2; ccx 0 1 2", "equivalent"),
        ("cphase(0.4) 0 1", "ccx 0 1 2; phase(0.4) 2", "different"),
        ("s 0", "cx 0 1; s 1; cx 0 1", "equivalent"),
        ("s 0", "s 0; x 1", "different"),
        ("h 0; x 1", "h 0", "different"),
        ("rzz(a) 0 1", "cx 0 1; rz(a) 1; cx 0 1", "equivalent"),
        ("rx(a) 0; ry(b) 0", "rx(b) 0; ry(a) 0", "different"),
        ("h 0; bit_flip(0.1) 0", "h 0; bit_flip(0.1) 0", "equivalent"),
        ("h 0; bit_flip(0.1) 0", "h 0; bit_flip(0.2) 0", "undecided"),
    ],
)
async def test_known_pairs_have_expected_verdict(tools, circuit, other, expected):
    assert await get_verdict(tools, parse_gates(circuit), parse_gates(other)) == expected


async def test_sign_flip_of_one_amplitude_is_detected(tools):
    header = QASM3 + "qubit[18] q; t q;"
    wires = ", ".join(f"q[{k}]" for k in range(18))
    assert await get_verdict(tools, header, header + f"ctrl(17) @ z {wires};") == "different"


async def test_witness_is_reproducible_by_simulation(tools):
    body, other = "t q[0]; cx q[0], q[1];", "cx q[0], q[1]; t q[1];"
    header = QASM3 + "qubit[2] q;"
    witness = (await check_equivalence(tools, header + body, header + other))["witness"]
    preparation_gates = witness["start"].split("; ")
    inverse = "cx q[0], q[1]; tdg q[0];" + "".join(
        f"inv @ {gate_text};" for gate_text in preparation_gates
    )
    program = header + witness["start"] + ";" + other + inverse
    probabilities = await tools.simulate_value(
        program, {"kind": "probabilities", "wires": [witness["wire"]]}
    )
    assert probabilities[1] == pytest.approx(witness["chance"], abs=1e-5)


async def test_circuit_too_wide_to_simulate_is_undecided(tools, rng):
    gates = draw_random_gates(rng, 50, 1500, ("u3", "cx"))
    changed = [*gates[:1000], make_gate("rz", [3], 0.01), *gates[1000:]]
    assert await get_verdict(tools, gates, gates) == "equivalent"
    reply = await check_equivalence(tools, gates, changed)
    assert reply["verdict"] == "undecided" and "too many to simulate" in reply["reason"]


async def test_measurements_are_compared(tools):
    assert await get_verdict(tools, "X Q0\nM Q0 Q1", "X Q0\nM Q1 Q0") == "different"
    assert (
        await get_verdict(tools, "X Q0\nM Q0 Q1", "X Q1\nM Q1 Q0", initial_layout="[1, 0]")
        == "equivalent"
    )
    assert (await check_equivalence(tools, "H Q0\nT Q0\nM Q0", "H Q0\nM Q0"))[
        "same_measurements"
    ] is True
    assert (await check_equivalence(tools, "T Q0\nH Q0\nM Q0", "H Q0\nM Q0"))[
        "same_measurements"
    ] is False
    assert "were ignored" in (await check_equivalence(tools, "H Q0\nM Q0", "H Q0"))["warnings"][0]
    assert await get_verdict(tools, TELEPORT, TELEPORT) == "equivalent"
    assert await get_verdict(tools, TELEPORT, TELEPORT.replace("z q[2]", "y q[2]")) == "undecided"


@pytest.mark.parametrize("layout", [[0], [0, 0], [0, -1], [0, None], [0, 1.5]])
async def test_invalid_layout_is_rejected(tools, layout):
    pair = parse_gates("cx 0 1")
    assert "layout" in await tools.call_expecting_error(
        INVALID_INPUT, "check_equivalence", pair, other=pair, initial_layout=layout
    )


@pytest.mark.parametrize(
    "topology", [{"topology": "line"}, {"topology": "heavy_hex", "n_qubits": 27}]
)
async def test_best_strategy_is_equivalent_and_uses_fewer_swaps_than_sabre(tools, rng, topology):
    gates = draw_random_gates(rng, 7, 80)
    best = await tools("route_circuit", gates, strategy="best", **topology)
    edges = best["topology"]["edges"]
    for instruction in await tools.get_instructions(best["circuit_id"]):
        assert len(instruction["wires"]) == 1 or sorted(instruction["wires"]) in edges
    layouts = {key: best[key] for key in ("initial_layout", "final_layout")}
    assert await get_verdict(tools, gates, best["circuit_id"], **layouts) == "equivalent"
    output = {"kind": "probabilities", "wires": best["final_layout"]}
    expected = abs(oracle.compute_state(oracle.to_qiskit(gates, 7))) ** 2
    np.testing.assert_allclose(
        await tools.simulate_value(best["circuit_id"], output), expected, atol=1e-5
    )
    sabre = await tools("route_circuit", gates, strategy="sabre_layout", **topology)
    assert best["swap_count"] < sabre["swap_count"]


async def test_best_strategy_preserves_dynamic_circuit_order(tools):
    program = QASM3 + (
        "qubit[4] q; bit[2] m; bit[2] out; x q[0]; cx q[0], q[1]; cx q[0], q[2]; cx q[0], q[3];"
        "m[0] = measure q[3]; if (m[0]) cx q[1], q[2]; reset q[3]; m[1] = measure q[2];"
        "if (!m[1]) cx q[1], q[3]; out[0] = measure q[3]; out[1] = measure q[2];"
    )
    reply = await tools("route_circuit", program, strategy="best", **make_line_device(4))
    assert await tools.simulate_value(reply["circuit_id"]) == [{"1010": 1024}]


async def test_compare_topologies_applies_best_strategy_to_wider_topologies(tools):
    star = parse_gates("cx 0 1; h 0; cx 0 2; h 0; cx 0 3; h 0; cx 0 4")
    kinds = ["line", "heavy_hex", "grid"]
    reply = await tools("compare_topologies", star, topologies=kinds, strategy="best", n_qubits=25)
    assert [row["swap_count"] for row in reply["topologies"]] == [2, 1, 0]
    assert reply["cheapest"]["kind"] == "grid" and len(reply["topologies"][0]["final_layout"]) == 5


@pytest.mark.parametrize("wire_count", [1, 2, 12, 13, 21, 65, 127])
async def test_heavy_hex_is_connected_with_no_cycle_shorter_than_12(tools, wire_count):
    import rustworkx

    reply = await tools("describe_topology", n_qubits=wire_count, topology="heavy_hex", pairs=[])
    graph = rustworkx.PyGraph()
    graph.add_nodes_from(range(wire_count))
    graph.add_edges_from_no_data([tuple(edge) for edge in reply["topology"]["edges"]])
    assert rustworkx.is_connected(graph)
    assert min(map(len, rustworkx.cycle_basis(graph)), default=12) >= 12
    assert (graph.num_edges() >= wire_count) == (wire_count >= 12)
    assert all(graph.degree(a) + graph.degree(b) <= 5 for a, b in graph.edge_list())


@pytest.mark.parametrize(
    ("circuit", "other", "expected"),
    [
        ("RZ Q0 2e-9*t", "RZ Q0 3e-9*t", "different"),
        ("RX Q0 t\nRZ Q0 2e-9*t", "RX Q0 t", "different"),
        ("RX Q0 1e7*t\nRZ Q0 t", "RX Q0 1e7*t", "different"),
        ("RZ Q0 5e9*(t*w)", "RZ Q0 6e9*(t*w)", "different"),
        ("RZ Q0 5.1e13*t\nRZ Q0 3.3e13*t+0.3", "RZ Q0 8.4e13*t\nRZ Q0 0.3", "equivalent"),
        ("RZ Q0 0.1*t+0.2*t-0.3*t", "I Q0", "equivalent"),
    ],
)
async def test_verdict_is_independent_of_symbol_scale(tools, circuit, other, expected):
    assert await get_verdict(tools, circuit, other) == expected


async def test_ignored_resets_warn_and_inconsistent_layouts_are_rejected(tools):
    reply = await check_equivalence(tools, QASM3 + "qubit q; reset q; h q;", "H Q0")
    assert reply["verdict"] == "equivalent" and "Resets" in reply["warnings"][0]
    for initial, final, expected_text in (([0, 1], [0, None], "only one"), ([0], [], "0 entries")):
        layouts = {"initial_layout": initial, "final_layout": final}
        message = await tools.call_expecting_error(
            INVALID_INPUT, "check_equivalence", "H Q0", other="H Q0", **layouts
        )
        assert expected_text in message


async def test_measurement_target_bits_are_compared(tools):
    writes_bit_0, writes_bit_1 = (
        f"{QASM3}qubit q; bit[2] c; x q; c[{k}] = measure q;" for k in (0, 1)
    )
    assert await tools.simulate_value(writes_bit_0) != await tools.simulate_value(writes_bit_1)
    reply = await check_equivalence(tools, writes_bit_0, writes_bit_1)
    assert reply["witness"] == {"measured_wires": [None, 0], "expected": [0, None]}
    assert (
        await get_verdict(tools, writes_bit_1, writes_bit_1.replace("bit[2]", "bit[3]"))
        == "equivalent"
    )
    assert (
        await get_verdict(tools, writes_bit_1, (await tools("emit_qcis", writes_bit_1))["text"])
        == "equivalent"
    )


async def test_implicit_ancilla_produces_warning(tools):
    narrow, wide = "H Q0", "H Q0\nCZ Q0 Q1"
    reply = await check_equivalence(tools, narrow, wide)
    assert reply["verdict"] == "equivalent" and "[1] were treated as" in reply["warnings"][0]
    assert await get_verdict(tools, wide, narrow) == "different"
    assert "warnings" not in await check_equivalence(tools, narrow, wide, initial_layout=[0])
