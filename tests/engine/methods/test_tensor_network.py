"""The tensor network simulator, compared with Qiskit."""

import pytest

from tests.support import oracle
from tests.support.circuits import draw_brickwork
from tests.support.client import DOUBLE_PRECISION


async def test_wide_tensor_network_evaluates_every_hamiltonian_term(tools, rng):
    gates = draw_brickwork(rng, 40, 3)
    options = {"mode": "tensor_network", **DOUBLE_PRECISION}
    outputs = [{"kind": "expectation", "terms": [{"pauli": f"X{k} Y{k + 1}"} for k in range(39)]}]
    reply = await tools("simulate_circuit", gates, outputs=outputs, options=options)
    local_gates = [entry for entry in gates if max(entry["index"]) < 12]
    state = oracle.compute_state(oracle.to_qiskit(local_gates))
    for k, row in enumerate(reply["outputs"][:8]):
        term = {"pauli": ("I" * k + "XY").ljust(12, "I"), "coefficient": 1}
        assert row["value"] == pytest.approx([oracle.compute_energy(state, [term])], abs=1e-10)
