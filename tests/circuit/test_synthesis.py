"""Matrix gates are synthesized exactly, and with Qiskit's CX count where a device executes them."""

import subprocess
import sys

import numpy as np
import pytest
from qiskit import QuantumCircuit
from scipy.linalg import block_diag, expm
from scipy.stats import unitary_group

from ketlab.circuit.matrices import compute_unitary
from ketlab.circuit.synthesis import synthesize_unitary, synthesize_with_minimal_cx
from tests.support import oracle
from tests.support.chips import CHIP
from tests.support.circuits import make_matrix_gate


class RustPanic(BaseException):
    """Like PyO3's PanicException, this is not an Exception."""


def draw_special_matrices(size, rng):
    return [
        np.eye(size),
        -1j * np.eye(size),
        np.eye(size)[rng.permutation(size)],
        np.diag(np.exp(1j * rng.normal(size=size))),
        np.diag(1j ** rng.integers(4, size=size)),
        block_diag(np.eye(size - 2), unitary_group.rvs(2, random_state=rng)),
        np.kron(*(unitary_group.rvs(factor, random_state=rng) for factor in (2, size // 2))),
        np.fft.fft(np.eye(size), norm="ortho"),
    ]


@pytest.mark.parametrize("wire_count", [2, 3, 4])
@pytest.mark.parametrize("distance", [0, 1e-10, 1e-8, 1e-6, 1e-4, 1])
def test_synthesis_is_exact_near_special_matrices(wire_count, distance, rng):
    size = 2**wire_count
    wires = rng.permutation(wire_count).tolist()
    for special_matrix in draw_special_matrices(size, rng):
        generator = unitary_group.rvs(size, random_state=rng)
        matrix = special_matrix @ expm(distance * (generator - generator.conj().T))
        ops = synthesize_with_minimal_cx(matrix, wires)
        np.testing.assert_allclose(compute_unitary(ops, wires), matrix, rtol=0, atol=2e-9)


@pytest.mark.parametrize("fault", ["panic", "wrong phase", "unknown gate"])
def test_qiskit_fault_falls_back_to_shannon_decomposition(fault, monkeypatch):
    def decompose_incorrectly(matrix):
        if fault == "panic":
            raise RustPanic
        circuit = QuantumCircuit(2, global_phase=1e-8)
        if fault == "unknown gate":
            circuit.iswap(0, 1)
        return circuit

    monkeypatch.setattr("qiskit.synthesis.qs_decomposition", decompose_incorrectly)
    identity = np.eye(4, dtype=complex)
    assert synthesize_with_minimal_cx(identity, [1, 0]) == synthesize_unitary(identity, [1, 0])


@pytest.mark.parametrize("wire_count, cx_count", [(2, 3), (3, 19), (4, 95)])
async def test_exports_have_qiskit_cx_count(tools, wire_count, cx_count, rng):
    matrix = unitary_group.rvs(2**wire_count, random_state=rng)
    gates = [make_matrix_gate(matrix, rng.permutation(wire_count).tolist())]
    qcis = await tools.get_full_field(await tools("emit_qcis", gates), "text")
    assert qcis.count("CZ") == cx_count
    expected = oracle.compute_unitary(oracle.to_qiskit(gates, wire_count))
    oracle.assert_same_up_to_phase(await tools.simulate_unitary(qcis), expected)


async def test_compiled_matrix_gate_has_qiskit_cz_count(tools, rng):
    gates = [make_matrix_gate(unitary_group.rvs(8, random_state=rng), [2, 0, 1])]
    triangle = {"edges": [[0, 1], [1, 2], [0, 2]]}
    reply = await tools("compile_for_device", gates, device=triangle, effort="low")
    assert reply["two_qubit_gates"] <= 19
    assert reply["verification"]["verdict"] == "equivalent"


async def test_device_noise_of_matrix_gate_matches_its_export(tools, rng):
    gates = [make_matrix_gate(unitary_group.rvs(4, random_state=rng), [6, 0])]
    qcis = (await tools("emit_qcis", gates))["text"]
    arguments = {"outputs": [{"kind": "expectation", "pauli": "Z0 X6"}], "noise": {"device": CHIP}}
    direct, exported = [
        (await tools("simulate_circuit", circuit, **arguments))["outputs"][0]["value"]
        for circuit in (gates, qcis)
    ]
    assert direct == pytest.approx(exported, rel=0.01)


def test_simulation_and_one_wire_synthesis_do_not_load_qiskit():
    script = """
import sys
import numpy as np
from ketlab.circuit.model import Op
from ketlab.circuit.rewrite import decompose_once
decompose_once(Op("any", (0,), matrix=np.eye(2, dtype=complex)), minimize_cx=True)
decompose_once(Op("any", (0, 1, 2), matrix=np.eye(8, dtype=complex)))
assert "qiskit" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
