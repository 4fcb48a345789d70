"""Training rejects a UCCSD circuit whose spin order differs from the Hamiltonian's."""

import itertools
import json

import numpy as np
import pytest
from qiskit.quantum_info import SparsePauliOp

from tests.support.client import INVALID_INPUT
from tests.support.hamiltonians import build_annihilator
from tests.support.molecule import build_hydrogen_hamiltonian

UP_DOWN_WIRES = {"interleaved": ((0, 2, 4), (1, 3, 5)), "blocked": ((0, 1, 2), (3, 4, 5))}


def create_terms(matrix, decimals=15):
    pairs = SparsePauliOp.from_operator(matrix, atol=1e-12, rtol=1e-12).to_list()
    return [{"pauli": label, "coefficient": round(value.real, decimals)} for label, value in pairs]


def create_hubbard_matrix(spin_wires, rng):
    """Return the Hamiltonian of three orbitals with random hopping, repulsion and pair hopping."""
    up, down = ([build_annihilator(wire, 6) for wire in wires] for wires in spin_wires)
    matrix = np.zeros((64, 64))
    for p, q in itertools.combinations_with_replacement(range(3), 2):
        hopping = rng.normal() * (up[p].T @ up[q] + down[p].T @ down[q])
        term = hopping + rng.normal() * up[p].T @ down[p].T @ down[q] @ up[q]
        matrix = matrix + term + term.T
    return matrix


def create_blocked_hydrogen():
    """Swap the fermionic modes 1 and 2 of the interleaved Hamiltonian."""
    terms, energy = build_hydrogen_hamiltonian(0.735)
    matrix = SparsePauliOp.from_list(
        [(term["pauli"], term["coefficient"]) for term in terms]
    ).to_matrix()
    fermionic_swap = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, -1]])
    swap = np.kron(np.kron(np.eye(2), fermionic_swap), np.eye(2))
    return create_terms(swap @ matrix @ swap), energy


async def build_uccsd(tools, n_qubits, n_electrons, **arguments):
    reply = await tools(
        "build_circuit", template="uccsd", n_qubits=n_qubits, n_electrons=n_electrons, **arguments
    )
    return reply["circuit_id"]


def parse_suggested_call(message):
    return json.loads(message[message.index("{") : message.index("}") + 1])


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
async def test_suggested_build_call_reaches_ground_energy(tools, optimizer):
    terms, expected = create_blocked_hydrogen()
    qiskit_text = repr([(term["pauli"][::-1], term["coefficient"]) for term in terms])
    arguments = {"hamiltonian": qiskit_text, "optimizer": optimizer}
    circuit_id = await build_uccsd(tools, 4, 2)
    message = await tools.call_expecting_error(
        INVALID_INPUT, "train_parameters", circuit_id, **arguments
    )
    rebuilt = await tools("build_circuit", **parse_suggested_call(message))
    reply = await tools("train_parameters", rebuilt["circuit_id"], **arguments)
    assert reply["best_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("n_electrons", range(1, 6))
@pytest.mark.parametrize(
    "hamiltonian_order, circuit_order", list(itertools.permutations(UP_DOWN_WIRES))
)
async def test_spin_order_is_detected_with_rounded_coefficients(
    tools, rng, n_electrons, hamiltonian_order, circuit_order
):
    terms = create_terms(create_hubbard_matrix(UP_DOWN_WIRES[hamiltonian_order], rng), decimals=3)
    circuit_id = await build_uccsd(tools, 6, n_electrons, spin_order=circuit_order)
    message = await tools.call_expecting_error(
        INVALID_INPUT, "train_parameters", circuit_id, hamiltonian=terms
    )
    call = parse_suggested_call(message)
    assert (call["spin_order"], call["n_electrons"]) == (hamiltonian_order, n_electrons)
    rebuilt = await tools("build_circuit", **call)
    reply = await tools("train_parameters", rebuilt["circuit_id"], hamiltonian=terms, steps=1)
    assert "warnings" not in reply


async def test_exported_circuit_is_rejected_by_training_and_warns_in_sweep(tools):
    terms, _ = create_blocked_hydrogen()
    serialized = await tools("serialize_circuit", await build_uccsd(tools, 4, 2))
    circuit = await tools.get_full_field(serialized, "ir_json")
    assert "blocked" in await tools.call_expecting_error(
        INVALID_INPUT, "train_parameters", circuit, hamiltonian=terms
    )
    grid = {"d_0_1_2_3": [0, 1], "s_0_2": [0], "s_1_3": [0]}
    reply = await tools("sweep_parameters", circuit, hamiltonian=terms, grid=grid)
    assert "blocked" in reply["warnings"][0]


async def test_unsupported_spin_order_is_rejected_with_spin_wires(tools, rng):
    terms = create_terms(create_hubbard_matrix(((0, 3, 4), (1, 2, 5)), rng))
    circuit_id = await build_uccsd(tools, 6, 2)
    message = await tools.call_expecting_error(
        INVALID_INPUT, "train_parameters", circuit_id, hamiltonian=terms
    )
    assert "[0, 3, 4]" in message and "neither spin_order" in message


async def test_hamiltonian_without_number_conservation_trains_with_warning(tools):
    reply = await tools("train_parameters", await build_uccsd(tools, 4, 2), hamiltonian="X0 + Z2")
    assert "Jordan-Wigner" in reply["warnings"][0]


async def test_non_uccsd_circuit_with_same_symbols_is_accepted(tools):
    circuit = "RY Q0 d_0_1_2_3\nRY Q1 s_0_2\nRY Q3 s_1_3"
    reply = await tools("train_parameters", circuit, hamiltonian=create_blocked_hydrogen()[0])
    assert "warnings" not in reply
