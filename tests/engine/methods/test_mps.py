"""The matrix product state simulator, compared with Qiskit."""

import numpy as np
import pytest

from ketlab.engine.methods.mps import simulator as mps
from tests.support import oracle
from tests.support.circuits import draw_brickwork, draw_random_gates
from tests.support.client import LIMIT_EXCEEDED
from tests.support.pure_states import assert_outputs_match_qiskit


async def test_mps_outputs_match_qiskit_after_site_permutation(tools, rng, monkeypatch):
    monkeypatch.setattr(mps, "_MAX_DENSE_SITES", 0)
    for wire_count, gate_count in [(4, 30), (8, 25), (12, 70)]:
        gates = draw_random_gates(rng, wire_count, gate_count, matrices=0.05)
        await assert_outputs_match_qiskit(tools, rng, gates, wire_count, mode="mps")


async def test_wide_mps_computes_marginal_on_12_scattered_wires(tools, rng, monkeypatch):
    monkeypatch.setattr(mps, "_MAX_DENSE_SITES", 0)
    gates = draw_brickwork(rng, 16, 14)
    wires = rng.permutation(16)[:12].tolist()
    actual = await tools.simulate_value(
        gates, {"kind": "probabilities", "wires": wires}, mode="mps"
    )
    expected = oracle.compute_marginal(oracle.compute_state(oracle.to_qiskit(gates)), wires)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


async def test_discarded_weight_approximates_infidelity(tools, rng):
    gates = draw_brickwork(rng, 10, 10)
    outputs = [{"kind": "amplitudes"}]
    options = {"mode": "mps", "memory_limit_bytes": 190_000, "allow_approximate": True}
    reply = await tools("simulate_circuit", gates, outputs=outputs, options=options)
    actual = np.array(reply["outputs"][0]["value"]) @ [1, 1j]
    infidelity = 1 - abs(np.vdot(actual, oracle.compute_state(oracle.to_qiskit(gates)))) ** 2
    assert infidelity > 1e-3 and reply["execution"]["discarded_weight"] == pytest.approx(
        infidelity, rel=0.3
    )


async def test_mps_truncation_requires_opt_in_and_reports_discarded_weight(tools, rng):
    gates = draw_random_gates(rng, 8, 150, ("u3", "cx"))
    arguments = {
        "outputs": [{"kind": "probabilities"}],
        "options": {"mode": "mps", "memory_limit_bytes": 50_000},
    }
    message = await tools.call_expecting_error(
        LIMIT_EXCEEDED, "simulate_circuit", gates, **arguments
    )
    assert "allow_approximate" in message
    arguments["options"]["allow_approximate"] = True
    execution = (await tools("simulate_circuit", gates, **arguments))["execution"]
    assert execution["exactness"] == "truncated" and execution["discarded_weight"] > 1e-3
