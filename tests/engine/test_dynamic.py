"""Mid-circuit measurement, reset and conditions, on every simulator that supports them."""

import math

import numpy as np
import pytest

from ketlab.engine.methods.trajectories import simulator as trajectories
from tests.support import mixed, oracle
from tests.support.circuits import QASM2, QASM3, TELEPORT, draw_random_terms
from tests.support.client import INVALID_INPUT

PAULI_NOISE = {"depolarizing_1q": 0.02, "depolarizing_2q": 0.05, "readout": [0.05, 0.15]}
METHOD_CASES = [
    ({"mode": "statevector"}, None),
    ({"mode": "trajectories"}, None),
    ({"mode": "trajectories"}, PAULI_NOISE | {"amplitude_damping": 0.04}),
    ({"mode": "trajectories"}, PAULI_NOISE),
    ({"mode": "density_matrix"}, None),
    ({"mode": "density_matrix"}, PAULI_NOISE | {"readout": [0.2, 0.1]}),
    ({"mode": "stabilizer"}, None),
    ({"mode": "stabilizer"}, PAULI_NOISE),
    ({"mode": "mps"}, None),
]


async def assert_bit_counts_match_reference(tools, wire_count, gates, noise, **options):
    final_measurements = [
        {"name": "measure", "index": [wire], "bit": 3 + wire} for wire in range(2)
    ]
    expected = np.zeros(32)
    for bits, state in mixed.compute_branches(
        wire_count, gates + final_measurements, noise, n_bits=5
    ).items():
        expected[int("".join(map(str, bits)), 2)] = state.trace().real
    circuit = mixed.as_ir(wire_count, gates + final_measurements)
    options = {"shots": 2000, "seed": 5, **options}
    reply = await tools("simulate_circuit", circuit, noise=noise, options=options)
    oracle.assert_counts_fit(reply["outputs"][0]["value"][0], expected)


@pytest.mark.parametrize("options, noise", METHOD_CASES, ids=lambda value: str(value)[:28])
async def test_random_dynamic_circuits_match_reference(tools, rng, options, noise):
    is_density_matrix = options["mode"] == "density_matrix"
    gate_names = mixed.CLIFFORD if options["mode"] == "stabilizer" else None
    for wire_count in (2, 2, 3) if is_density_matrix else (2, 3, 3, 4):
        gates = mixed.draw_dynamic_gates(
            rng, wire_count, 12 if is_density_matrix else 20, gate_names, measurement_rate=0.18
        )
        rho = mixed.compute_density_matrix(wire_count, gates, noise)
        terms = draw_random_terms(rng, wire_count, 6)
        circuit = mixed.as_ir(wire_count, gates)
        await mixed.assert_agrees(tools, rng, circuit, rho, terms, noise, shots=1000, **options)
        await assert_bit_counts_match_reference(tools, wire_count, gates, noise, **options)


async def test_state_buffer_reuse_is_correct_with_batch_size_1(tools, rng, monkeypatch):
    monkeypatch.setattr(trajectories, "_BATCH_BYTES", 1)
    for _ in range(3):
        gates = mixed.draw_dynamic_gates(
            rng, 6, 30, ("u3", "cx", "ccx", "swap"), measurement_rate=0.15
        )
        await assert_bit_counts_match_reference(tools, 6, gates, None, mode="trajectories")


async def test_stim_feedback_handles_both_bit_values_and_readout_error(tools, rng):
    for noise in (None, {"readout": 0.1}):
        gates = mixed.draw_dynamic_gates(rng, 4, 40, mixed.CLIFFORD, measurement_rate=0.25)
        for entry in gates:
            if (condition := entry.pop("when", None)) and entry["name"] != "measure":
                entry.update(name=str(rng.choice(list("xyz"))), index=entry["index"][:1])
                entry["when"] = condition[:1]
        await assert_bit_counts_match_reference(tools, 4, gates, noise, mode="stabilizer")


async def test_teleportation_runs_with_default_options(tools):
    reply = await tools("simulate_circuit", TELEPORT, options={"seed": 1})
    row = reply["outputs"][0]
    one_probability = math.sin(0.4) ** 2
    assert (row["bits"], row["wires"]) == (["m[0]", "m[1]", "out"], [0, 1, 2])
    oracle.assert_counts_fit(
        row["value"][0], np.array([1 - one_probability, one_probability] * 4) / 4
    )
    reply = await tools("simulate_circuit", TELEPORT, outputs=[{"kind": "bloch", "wires": [2, 0]}])
    expected = [[math.sin(0.8), 0, math.cos(0.8)], [0, 0, 1]]
    np.testing.assert_allclose(reply["outputs"][0]["value"], expected, atol=1e-6)
    assert reply["execution"]["exactness"] == "exact"
    outputs = [{"kind": "amplitudes"}]
    message = await tools.call_expecting_error(
        INVALID_INPUT, "simulate_circuit", TELEPORT, outputs=outputs
    )
    assert "mixed" in message


def build_teleportation_chain(hop_count, initial_gate):
    """Return OpenQASM that teleports wire 0 to wire 2 * `hop_count`, two wires per hop."""
    lines = [f"qubit[{2 * hop_count + 1}] q; bit[{2 * hop_count}] m; bit out; {initial_gate} q[0];"]
    for a in range(0, 2 * hop_count, 2):
        lines.append(
            f"h q[{a + 1}]; cx q[{a + 1}], q[{a + 2}]; cx q[{a}], q[{a + 1}]; h q[{a}];"
            f"m[{a}] = measure q[{a}]; m[{a + 1}] = measure q[{a + 1}];"
            f"if (m[{a + 1}]) x q[{a + 2}]; if (m[{a}]) z q[{a + 2}];"
        )
    return QASM3 + "".join(lines)


@pytest.mark.parametrize(
    "hop_count, angle, mode", [(150, math.pi / 2, "stabilizer"), (25, 0.8, "mps")]
)
async def test_wide_teleportation_chain_preserves_state(tools, hop_count, angle, mode):
    last_wire = 2 * hop_count
    final_measurements = (
        f"ry({-angle}) q[{last_wire}]; x q[{last_wire}]; out = measure q[{last_wire}];"
    )
    reply = await tools(
        "simulate_circuit",
        build_teleportation_chain(hop_count, f"ry({angle})") + final_measurements,
        options={"shots": 40},
    )
    (counts,) = reply["outputs"][0]["value"]
    assert (len(counts), {bits[-1] for bits in counts}) == (40, {"1"})
    assert reply["execution"]["mode"] == mode
    bloch = await tools.simulate_value(
        build_teleportation_chain(hop_count, f"ry({angle})"),
        {"kind": "bloch", "wires": [last_wire]},
    )
    assert bloch == [pytest.approx([math.sin(angle), 0, math.cos(angle)], abs=1e-9)]


async def test_repeated_measurements_on_one_wire_share_branch_states(tools):
    rounds = "".join(f"ry(0.6) q[0]; measure q[0] -> c[{k}]; reset q[0];" for k in range(200))
    program = QASM2 + "qreg q[1]; creg c[200];" + rounds
    reply = await tools("simulate_circuit", program, options={"shots": 100, "seed": 2})
    one_count = sum(
        bits.count("1") * count for bits, count in reply["outputs"][0]["value"][0].items()
    )
    assert abs(one_count / 20_000 - math.sin(0.3) ** 2) < 0.01
    assert "share a state" in reply["execution"]["reason"]
    assert reply == await tools("simulate_circuit", program, options={"shots": 100, "seed": 2})
