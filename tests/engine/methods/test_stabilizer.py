"""Clifford circuits on Stim, compared with Qiskit."""

import numpy as np
import pytest

from ketlab.circuit.gates import create_op
from ketlab.circuit.model import Op
from ketlab.engine.passes.to_stim import build_tableau
from tests.support import oracle
from tests.support.circuits import draw_random_gates, parse_gates
from tests.support.client import INVALID_INPUT
from tests.support.mixed import CLIFFORD
from tests.support.pure_states import assert_outputs_match_qiskit, build_ghz_program

ROTATION_GATES = ("rx", "ry", "rz", "phase", "u2", "u3", "rxx", "ryy", "rzz")


def draw_clifford_gates(rng, wire_count, gate_count):
    gates = draw_random_gates(rng, wire_count, gate_count, CLIFFORD + ROTATION_GATES)
    for entry in gates:
        for key in entry.get("parameters", ()):
            entry["parameters"][key] = int(rng.integers(-4, 5)) * np.pi / 2
    return gates


def to_ops(gates):
    return [
        Op(gate["name"], tuple(gate["index"]), tuple(gate.get("parameters", {}).values()))
        for gate in gates
    ]


def test_tableau_matches_circuit_unitary(rng, context):
    for _ in range(20):
        gates = draw_clifford_gates(rng, 4, 40)
        actual = build_tableau(to_ops(gates), 4, context).to_unitary_matrix(endian="big")
        oracle.assert_same_up_to_phase(
            actual, oracle.compute_unitary(oracle.to_qiskit(gates)), 1e-6
        )


def test_tableau_accepts_non_clifford_gates_with_clifford_product(context):
    split_ops = [create_op("rx", 0, angle=0.3), create_op("rx", 0, angle=np.pi / 2 - 0.3)]
    split_ops += [create_op("t", 1), create_op("cz", 0, 1), create_op("t", 1)]
    merged_ops = [create_op("sx", 0), create_op("cz", 0, 1), create_op("s", 1)]
    assert build_tableau(split_ops, 3, context) == build_tableau(merged_ops, 3, context)
    for ops in (
        split_ops[:1],
        split_ops[:-1],
        [create_op("rzz", 0, 1, angle=1e-7)],
        [create_op("ccx", 0, 1, 2)],
    ):
        assert build_tableau(ops, 3, context) is None


async def test_stabilizer_outputs_match_qiskit(tools, rng):
    for wire_count, gate_count in [(4, 6), (4, 40), (5, 15), (6, 60), (7, 25)]:
        gates = draw_clifford_gates(rng, wire_count, gate_count)
        reply = await assert_outputs_match_qiskit(tools, rng, gates, wire_count, mode="stabilizer")
        assert reply["execution"]["simulation_engine"] == "stim_stabilizer"
    options = {"mode": "stabilizer"}
    message = await tools.call_expecting_error(
        INVALID_INPUT, "simulate_circuit", parse_gates("h 0; t 0; h 0"), options=options
    )
    assert "Clifford" in message


async def test_stabilizer_simulates_1000_wire_ghz_state(tools):
    reply = await tools("simulate_circuit", build_ghz_program(1000), options={"shots": 1000})
    assert set(reply["outputs"][0]["value"][0]) == {"0" * 1000, "1" * 1000}
    assert reply["execution"]["mode"] == "stabilizer" and "omitted" not in reply
    outputs = [
        {"kind": "expectation", "terms": [{"pauli": "YY" + "X" * 998}, {"pauli": "Z0"}]},
        {"kind": "entropy", "wires": list(range(400))},
        {"kind": "probabilities"},
    ]
    *rows, probabilities_row = (
        await tools("simulate_circuit", build_ghz_program(1000), outputs=outputs)
    )["outputs"]
    assert [row["value"] for row in rows] == [[-1], [0], [1]]
    assert (probabilities_row["top"], probabilities_row["distinct"]) == (
        {"0" * 1000: 0.5, "1" * 1000: 0.5},
        2,
    )
    noise = {"depolarizing_2q": 0.001}
    outputs = [{"kind": "expectation", "pauli": "X" * 1000}]
    reply = await tools("simulate_circuit", build_ghz_program(1000), outputs=outputs, noise=noise)
    assert reply["expectations"][0]["value"] == pytest.approx((1 - 0.016 / 15) ** 999)
