"""The statevector sharded across ranks, on loopback."""

import sys

import numpy as np
import psutil
import pytest

from tests.support import oracle
from tests.support.circuits import draw_brickwork, draw_random_gates, draw_random_terms, parse_gates
from tests.support.client import DOUBLE_PRECISION, INVALID_INPUT, LIMIT_EXCEEDED, find_free_port


async def test_two_gloo_ranks_match_qiskit_and_oversized_state_is_sharded(server, rng):
    launcher = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2"
    command = f"{launcher} --master-addr 127.0.0.1 --master-port {find_free_port()}"
    gates = draw_random_gates(rng, 6, 60, matrices=0.05)
    state = oracle.compute_state(oracle.to_qiskit(gates))
    terms = draw_random_terms(rng, 6, 20)
    outputs = [
        {"kind": "amplitudes"},
        {"kind": "probabilities", "wires": [5, 0, 3]},
        {"kind": "counts"},
        {"kind": "expectation", "terms": terms},
    ]
    async with server(KETLAB_SHARD_COMMAND=command, KETLAB_MAX_SECONDS=200) as tools:
        options = {"backend": "sharded", "shots": 5000, **DOUBLE_PRECISION}
        reply = await tools("simulate_circuit", gates, outputs=outputs, options=options)
    amplitudes, marginal, (counts,), *_ = (row["value"] for row in reply["outputs"])
    np.testing.assert_allclose(np.array(amplitudes) @ [1, 1j], state, atol=1e-9)
    np.testing.assert_allclose(marginal, oracle.compute_marginal(state, [5, 0, 3]), atol=1e-9)
    oracle.assert_counts_fit(counts, abs(state) ** 2)
    assert reply["expectations"][0]["value"] == pytest.approx(oracle.compute_energy(state, terms))
    assert reply["execution"]["execution_path"] == "distributed_statevector"
    async with server(KETLAB_MAX_MEMORY_BYTES=1 << 20, KETLAB_SHARD_MEMORY_BYTES=1 << 30) as tools:
        reply = await tools("plan_execution", draw_brickwork(rng, 20, 14), options={"shots": 10})
    assert reply["estimate"]["backend"] == "sharded" and reply["plan"]["is_distributed"]


async def test_missing_failing_or_hanging_ranks_report_errors(server, tmp_path):
    arguments = {"circuit": parse_gates("h 0; h 1"), "options": {"backend": "sharded"}}
    async with server() as tools:
        message = await tools.call_expecting_error(INVALID_INPUT, "simulate_circuit", **arguments)
        assert "KETLAB_SHARD_COMMAND" in message
    for command in (str(tmp_path / "absent"), f"{sys.executable} -c pass"):
        async with server(KETLAB_SHARD_COMMAND=command) as tools:
            await tools.call_expecting_error("SDK_UNAVAILABLE", "simulate_circuit", **arguments)
    sleep_command = f"{sys.executable} -c 'import time; time.sleep(60)'"
    async with server(KETLAB_SHARD_COMMAND=sleep_command, KETLAB_MAX_SECONDS=1) as tools:
        message = await tools.call_expecting_error(LIMIT_EXCEEDED, "simulate_circuit", **arguments)
        assert "did not finish" in message
    assert not [
        child for child in psutil.Process().children() if "sleep(60)" in str(child.cmdline())
    ]
