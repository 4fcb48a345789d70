"""Simulation with device="cuda". Every test needs a GPU, and the 33-wire test needs 70 GiB."""

import asyncio
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from qiskit.quantum_info import entropy, partial_trace, state_fidelity

from ketlab.engine.gpu.availability import has_gpu_engine
from tests.support import mixed, oracle
from tests.support.circuits import draw_brickwork, draw_random_gates, draw_random_terms, make_gate
from tests.support.client import DOUBLE_PRECISION, LIMIT_EXCEEDED, find_free_port
from tests.support.gpu import NOISE, TOLERANCES, assert_training_matches_cpu
from tests.support.pure_states import assert_outputs_match_qiskit

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no NVIDIA GPU")
needs_engine = pytest.mark.skipif(not find_spec("numba_cuda"), reason="numba-cuda is absent")

CUDA = {"device": "cuda"}
GIB = 1 << 30


def get_free_gpu_bytes():
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0]) << 20


async def simulate_amplitudes(tools, gates, bitstrings=None, **options):
    output = {"kind": "amplitudes", "bitstrings": bitstrings}
    return np.array(await tools.simulate_value(gates, output, **options)) @ [1, 1j]


@pytest.mark.parametrize("mode", ["auto", "statevector", "mps", "tensor_network", "density_matrix"])
async def test_outputs_match_qiskit_in_every_mode(tools, rng, mode):
    for wire_count, gate_count in [(4, 6), (8, 80)]:
        gates = draw_random_gates(rng, wire_count, gate_count, matrices=0.05)
        reply = await assert_outputs_match_qiskit(tools, rng, gates, wire_count, mode=mode, **CUDA)
        is_native = mode in ("auto", "statevector", "density_matrix") and has_gpu_engine()
        provider = "numba_cuda" if is_native else "pytorch_cuda"
        assert reply["execution"]["platform_provider"] == provider


@pytest.mark.parametrize("mode", ["statevector", "density_matrix"])
async def test_pytorch_backend_matches_qiskit(tools, rng, mode):
    gates = draw_random_gates(rng, 8, 80, matrices=0.05)
    options = {"mode": mode, "backend": "pytorch", **CUDA}
    reply = await assert_outputs_match_qiskit(tools, rng, gates, 8, **options)
    assert reply["execution"]["platform_provider"] == "pytorch_cuda"


@needs_engine
@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES)
async def test_outputs_of_many_tiles_match_cpu(tools, rng, precision, tolerance):
    gates = draw_brickwork(rng, 22, 2) + draw_random_gates(rng, 22, 400, matrices=0.05)
    outputs = [
        {"kind": "expectation", "terms": draw_random_terms(rng, 22, 60)},
        {"kind": "probabilities", "wires": [20, 3, 11, 0, 7]},
        {"kind": "entropy", "wires": [21, 4, 9]},
    ]
    values, top_outcomes = [], []
    for options in ({"precision": precision, **CUDA}, DOUBLE_PRECISION):
        options = {"mode": "statevector", **options}
        reply = await tools("simulate_circuit", gates, outputs=outputs, options=options)
        values.append(np.hstack([row["value"] for row in reply["outputs"]]))
        top_outcomes += (await tools("simulate_circuit", gates, options=options))["outputs"]
    np.testing.assert_allclose(*values, atol=tolerance)
    actual, expected = (list(row["top"].values())[:16] for row in top_outcomes)
    np.testing.assert_allclose(actual, expected, rtol=10 * tolerance)


@needs_engine
@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("wire_count", [3, 17])
async def test_training_and_sweeps_match_cpu(tools, rng, wire_count, precision, tolerance):
    await assert_training_matches_cpu(tools, rng, wire_count, 150, precision, tolerance)


@pytest.mark.parametrize("mode", ["statevector", "mps", "tensor_network"])
@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES)
async def test_amplitudes_and_unitaries_keep_global_phase(tools, rng, mode, precision, tolerance):
    options = {"mode": mode, "precision": precision, **CUDA}
    for wire_count in (1, 3, 10):
        gates = draw_random_gates(rng, wire_count, 60, matrices=0.05)
        expected = oracle.compute_state(oracle.to_qiskit(gates))
        actual = await simulate_amplitudes(tools, gates, **options)
        np.testing.assert_allclose(actual, expected, atol=tolerance)
    gates = draw_random_gates(rng, 3, 30)
    actual = np.array(await tools.simulate_value(gates, {"kind": "unitary"}, **options)) @ [1, 1j]
    np.testing.assert_allclose(
        actual, oracle.compute_unitary(oracle.to_qiskit(gates)), atol=tolerance
    )


@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES)
async def test_noise_and_mid_circuit_measurements_match_reference(tools, rng, precision, tolerance):
    options = {"precision": precision, **CUDA}
    terms = draw_random_terms(rng, 4, 12)
    dynamic_gates = mixed.draw_dynamic_gates(rng, 4, 16)
    for noise in (None, NOISE):
        rho = mixed.compute_density_matrix(4, dynamic_gates, noise)
        circuit = mixed.as_ir(4, dynamic_gates)
        await mixed.assert_agrees(tools, rng, circuit, rho, terms, noise, tolerance, **options)
    gates = mixed.with_channels(rng, draw_random_gates(rng, 6, 40))
    rho = mixed.compute_density_matrix(6, gates, NOISE)
    other_gates = draw_random_gates(rng, 6, 10)
    terms = draw_random_terms(rng, 6, 30)
    await mixed.assert_agrees(tools, rng, gates, rho, terms, NOISE, tolerance, **options)
    outputs = [{"kind": "entropy", "wires": [4, 1]}]
    reply = await tools("simulate_circuit", gates, outputs=outputs, noise=NOISE, options=options)
    expected = entropy(partial_trace(rho, [0, 2, 3, 5]))
    assert reply["outputs"][0]["value"] == pytest.approx([expected], abs=tolerance)
    outputs = [{"kind": "fidelity", "circuit": other_gates}]
    rho = mixed.compute_density_matrix(6, gates)
    reply = await tools("simulate_circuit", gates, outputs=outputs, options=options)
    expected = state_fidelity(rho, oracle.compute_state(oracle.to_qiskit(other_gates)))
    assert reply["outputs"][0]["value"] == pytest.approx([expected], abs=tolerance)


@pytest.mark.parametrize("mode", ["statevector", "tensor_network"])
async def test_state_may_have_more_wires_than_kernel_axis_limit(tools, rng, mode):
    gates = draw_brickwork(rng, 26, 2) + draw_random_gates(rng, 26, 25)
    bitstrings = ["".join(rng.choice(["0", "1"], 26)) for _ in range(40)]
    actual = await simulate_amplitudes(tools, gates, bitstrings, mode=mode, **CUDA)
    expected = await simulate_amplitudes(tools, gates, bitstrings, mode="statevector")
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


@needs_engine
async def test_state_may_exceed_32_bit_indices(server, rng):
    if get_free_gpu_bytes() < 70 * GIB:
        pytest.skip("the test needs 64 GiB on the GPU")
    gates = draw_brickwork(rng, 33, 3) + draw_random_gates(rng, 33, 8)
    bitstrings = ["".join(rng.choice(["0", "1"], 33)) for _ in range(40)]
    outputs = [
        {"kind": "probabilities", "wires": [32, 0, 17]},
        {"kind": "counts", "wires": [32, 0, 17]},
        {"kind": "probabilities"},
        {"kind": "expectation", "terms": [{"pauli": "X0 Y1"}, {"pauli": "Z20 Y22 X32"}]},
    ]
    async with server(KETLAB_MAX_SECONDS=200) as tools:
        options = {"mode": "statevector", **CUDA}
        rows = (await tools("simulate_circuit", gates, outputs=outputs, options=options))["outputs"]
        outputs = [outputs[0], outputs[-1]]
        reply = await tools("simulate_circuit", gates, outputs=outputs, options={"mode": "mps"})
        marginal, *expectations = (row["value"] for row in reply["outputs"])
        np.testing.assert_allclose(rows[0]["value"], marginal, atol=2e-5)
        oracle.assert_counts_fit(rows[1]["value"][0], np.array(marginal))
        np.testing.assert_allclose([row["value"] for row in rows[3:]], expectations, atol=2e-5)
        actual = await simulate_amplitudes(tools, gates, bitstrings, mode="statevector", **CUDA)
        expected = await simulate_amplitudes(tools, gates, bitstrings, mode="mps")
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("mode", ["mps", "tensor_network"])
async def test_expectations_on_40_wires_match_cpu(tools, rng, mode):
    gates = draw_brickwork(rng, 40, 4)
    outputs = [{"kind": "expectation", "terms": [{"pauli": "X0 Y1"}, {"pauli": "Z20 Y22 X39"}]}]
    actual, expected = [
        (await tools("simulate_circuit", gates, outputs=outputs, options=options))["outputs"]
        for options in ({"mode": mode, **CUDA, **DOUBLE_PRECISION}, DOUBLE_PRECISION)
    ]
    np.testing.assert_allclose(*([row["value"] for row in rows] for rows in (actual, expected)))


async def test_oversized_state_is_rejected_and_gpu_memory_is_released(server, rng):
    options = {"mode": "statevector", "shots": 10, **CUDA}
    async with server(KETLAB_MAX_MEMORY_BYTES=1 << 44, KETLAB_MAX_SECONDS=3600) as tools:
        wide_gates = draw_brickwork(rng, 38, 2)
        message = await tools.call_expecting_error(
            LIMIT_EXCEEDED, "simulate_circuit", wide_gates, options=options
        )
        assert f"{2 if has_gpu_engine() else 4} TiB on the GPU" in message
        initial_free_bytes = get_free_gpu_bytes()
        await tools("simulate_circuit", draw_brickwork(rng, 27, 2), options=options)
        assert get_free_gpu_bytes() > initial_free_bytes - GIB


async def test_cancellation_releases_gpu_memory(server, rng):
    options = {"mode": "statevector", "shots": 10, **CUDA}
    async with server(KETLAB_MAX_SECONDS=600) as tools:
        await tools("simulate_circuit", [make_gate("h", [0])], options=options)
        initial_free_bytes = get_free_gpu_bytes()
        long_circuit = draw_random_gates(rng, 29, 20_000, ("rxx", "cry"))
        task = asyncio.create_task(tools("simulate_circuit", long_circuit, options=options))
        async with asyncio.timeout(120):
            while get_free_gpu_bytes() > initial_free_bytes - 3 * GIB and not task.done():
                await asyncio.sleep(0.1)
        assert task.cancel()
        async with asyncio.timeout(20):
            while get_free_gpu_bytes() < initial_free_bytes - GIB:
                await asyncio.sleep(0.1)
        await tools("simulate_circuit", [make_gate("h", [0])], options=options)


async def test_single_nccl_rank_matches_qiskit(server, rng):
    launcher = f"{sys.executable} -m torch.distributed.run --nproc-per-node 1"
    command = f"{launcher} --master-addr 127.0.0.1 --master-port {find_free_port()}"
    gates = draw_brickwork(rng, 10, 2) + draw_random_gates(rng, 10, 60, matrices=0.05)
    async with server(KETLAB_SHARD_COMMAND=command, KETLAB_MAX_SECONDS=200) as tools:
        actual = await simulate_amplitudes(tools, gates, backend="sharded", **CUDA)
    np.testing.assert_allclose(actual, oracle.compute_state(oracle.to_qiskit(gates)), atol=2e-5)
