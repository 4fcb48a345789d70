"""The GPU engine's kernels in numba's CUDA simulator, whose tiles have only 64 amplitudes."""

import os
import subprocess
import sys
from contextlib import asynccontextmanager
from importlib.util import find_spec

import numpy as np
import pytest
from fastmcp import Client
from fastmcp.client.transports import StdioTransport

from ketlab.engine.gpu.availability import has_gpu_engine
from tests.support import mixed, oracle
from tests.support.circuits import draw_brickwork, draw_random_gates, draw_random_terms, parse_gates
from tests.support.client import LIMIT_EXCEEDED, ToolClient
from tests.support.gpu import NOISE, TOLERANCES, assert_training_matches_cpu
from tests.support.pure_states import assert_outputs_match_qiskit

pytestmark = pytest.mark.skipif(not find_spec("numba_cuda"), reason="numba-cuda is absent")

CUDA = {"device": "cuda"}
# Each pass is launched in several slices.
SHORT_SLICES = """
from ketlab.engine.gpu import program
program.SLICE_COST = 1 << 11
"""
# The self-check runs on two tiles of the size that a GPU uses, with 256 threads each.
FULL_SIZE_TILES = """
from ketlab.engine.gpu import geometry, self_check, state
geometry.IS_SIMULATED = False
self_check._BIT_COUNT, self_check._SHOT_COUNT, state._GRID_BITS = 13, 200, 9
"""
# A GPU with room for 2^12 amplitudes in complex128, on which one sign is wrong in complex64.
FAULTY_DEVICE = """
from ketlab.engine.gpu import device, kernels
device.get_capacity_bytes = lambda: 1 << 16
store_pair = kernels.store_pair
kernels.store_pair = lambda array, index, re, im: store_pair(
    array, index, re, -im if index == 77 and array.dtype == "float32" else im
)
"""
# The simulator neither infers types nor generates code, so compile for an H100 that is absent.
COMPILE_KERNELS = """
from types import SimpleNamespace
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.types import boolean, complex128, float32, float64, int64
from ketlab.engine.gpu import kernels, readout
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(9, 0))
reals, doubles, masks, records = float32[::1], float64[::1], int64[::1], int64[:, ::1]
run_pass, _ = kernels.PASS_KERNELS.values()
for kernel, *types in (
    (run_pass, records, records, reals, reals, float64[:, ::1], *[int64] * 5, boolean),
    (kernels.fill_tables, records, masks, complex128[:, ::1], int64, int64),
    (kernels.apply_pauli_sum, int64, masks, masks, complex128[::1], int64, int64),
    (readout.gather_amplitudes, masks, complex128[::1]),
    (readout.sum_cosets, masks, masks, doubles),
    (readout.summarize_tables, masks, masks, masks, float64, float64[:, ::1]),
    (readout.locate_draws, int64, masks, doubles),
):
    ptx, _ = cuda.compile_ptx(kernel.py_func, (reals, *types), cc=(9, 0), abi="numba")
    assert ".local" not in ptx, f"{kernel.py_func.__name__} keeps an array outside its registers"
"""


@asynccontextmanager
async def start_simulated_server(setup_code, timeout_seconds=300):
    """Start a server process, because numba chooses the simulator once, on import."""
    code = f"{setup_code}\nimport runpy; runpy.run_module('ketlab', run_name='__main__')"
    environment = {
        **os.environ,
        "NUMBA_ENABLE_CUDASIM": "1",
        "KETLAB_MAX_SECONDS": str(timeout_seconds),
    }
    transport = StdioTransport(sys.executable, ["-c", code], environment, keep_alive=False)
    async with Client(transport) as client:
        yield ToolClient(client)


@pytest.fixture(scope="module")
async def gpu_tools():
    async with start_simulated_server(SHORT_SLICES) as tools:
        yield tools


@pytest.mark.parametrize(("wire_count", "gate_count"), [(3, 6), (8, 40)])
async def test_outputs_match_qiskit(gpu_tools, rng, wire_count, gate_count):
    gates = draw_brickwork(rng, wire_count, 1) + draw_random_gates(rng, wire_count, gate_count)
    reply = await assert_outputs_match_qiskit(gpu_tools, rng, gates, wire_count, **CUDA)
    assert reply["execution"]["platform_provider"] == "numba_cuda"


@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES)
async def test_amplitudes_keep_global_phase(gpu_tools, rng, precision, tolerance):
    dense_gates = draw_random_gates(rng, 9, 50, matrices=0.05)
    for gates in (parse_gates("x 0; s 0"), parse_gates("h 0; cx 0 2; t 2"), dense_gates):
        output = {"kind": "amplitudes"}
        pairs = await gpu_tools.simulate_value(gates, output, precision=precision, **CUDA)
        expected = oracle.compute_state(oracle.to_qiskit(gates))
        np.testing.assert_allclose(np.array(pairs) @ [1, 1j], expected, atol=tolerance)


async def test_density_matrix_matches_reference(gpu_tools, rng):
    gates = mixed.with_channels(rng, draw_random_gates(rng, 4, 12))
    rho = mixed.compute_density_matrix(4, gates, NOISE)
    terms = draw_random_terms(rng, 4, 12)
    await mixed.assert_agrees(gpu_tools, rng, gates, rho, terms, NOISE, **CUDA)


@pytest.mark.parametrize(("wire_count", "precision"), [(3, "complex64"), (7, "complex128")])
async def test_training_and_sweeps_match_cpu(gpu_tools, rng, wire_count, precision):
    tolerance = dict(TOLERANCES)[precision]
    await assert_training_matches_cpu(gpu_tools, rng, wire_count, 12, precision, tolerance)


@pytest.mark.parametrize("hamiltonian", ["Z0 + 0.5 X0 + 2", "Z2", "X1 + 0.3 Y1 Z0"])
async def test_gradient_may_be_zero_or_depend_only_on_phases(gpu_tools, hamiltonian):
    arguments = {"hamiltonian": hamiltonian, "values": {"a": 0.4}, "steps": 1}
    actual, expected = [
        await gpu_tools(
            "train_parameters", "RY Q0 0.7\nH Q1\nRZ Q1 a\nX Q2", device=device, **arguments
        )
        for device in ("cuda", "cpu")
    ]
    for field in ("initial_loss", "final_loss", "gradient_norm"):
        assert actual[field] == pytest.approx(expected[field], abs=1e-5)


async def test_full_size_tiles_pass_the_self_check():
    async with start_simulated_server(FULL_SIZE_TILES) as tools:
        probabilities = await tools.simulate_value(parse_gates("ry(1) 0"), **CUDA)
    assert probabilities == pytest.approx([np.cos(0.5) ** 2, np.sin(0.5) ** 2], abs=1e-6)


async def test_deadline_stops_a_run_between_slices(rng):
    gates = draw_brickwork(rng, 18, 6)  # takes the simulator many minutes
    options = {"mode": "statevector", "shots": 10, **CUDA}
    async with start_simulated_server(SHORT_SLICES, timeout_seconds=1) as tools:
        message = await tools.call_expecting_error(
            LIMIT_EXCEEDED, "simulate_circuit", gates, options=options
        )
    assert "KETLAB_MAX_SECONDS" in message


async def test_faulty_or_small_device_is_rejected(rng):
    options = {"mode": "statevector", **CUDA}
    async with start_simulated_server(FAULTY_DEVICE) as tools:
        for _ in range(2):
            message = await tools.call_expecting_error(
                "SDK_UNAVAILABLE", "simulate_circuit", "H Q0", options=options
            )
            assert "amplitudes in complex64 differ from the CPU engine's" in message
        for wire_count, fits in ((13, True), (14, False)):
            gates = draw_brickwork(rng, wire_count, 2)
            estimate = (await tools("plan_execution", gates, options=options))["estimate"]
            assert estimate["fits"] is fits
        assert "128 KiB on the GPU, which holds at most 64 KiB" in estimate["reason"]
        await tools.call_expecting_error(LIMIT_EXCEEDED, "simulate_circuit", gates, options=options)


async def test_training_without_gpu_is_rejected(tools):
    if has_gpu_engine():
        pytest.skip("there is a GPU")
    gates = [{"name": "ry", "index": [0], "parameters": {"theta": {"$parameter": "a"}}}]
    message = await tools.call_expecting_error(
        "SDK_UNAVAILABLE", "train_parameters", gates, hamiltonian=[{"pauli": "Z"}], **CUDA
    )
    assert "ketlab[gpu]" in message


def test_kernels_compile_for_a_gpu():
    subprocess.run([sys.executable, "-c", COMPILE_KERNELS], check=True)
