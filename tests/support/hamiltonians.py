"""Test Hamiltonians and their reference matrices, with wire 0 most significant."""

from functools import reduce

import numpy as np
from qiskit.quantum_info import SparsePauliOp


def parse_terms(text, n_wires):
    """Parse sparse Pauli text whose tokens are separated by single spaces."""
    terms = []
    for part in text.replace(" - ", " + -").split(" + "):
        weight, *factors = part.split()
        letters = {int(factor[1:]): factor[0] for factor in factors}
        label = "".join(letters.get(wire, "I") for wire in range(n_wires))
        terms.append({"pauli": label, "coefficient": float(weight)})
    return terms


def build_hamiltonian_matrix(terms, sparse=False):
    weights = [term["coefficient"] for term in terms]
    return SparsePauliOp([term["pauli"] for term in terms], weights).to_matrix(sparse=sparse)


def format_spin_chain(n_wires, letters="XYZ", ring=False):
    bonds = range(n_wires if ring else n_wires - 1)
    return " + ".join(f"1 {p}{k} {p}{(k + 1) % n_wires}" for k in bonds for p in letters)


def build_annihilator(wire, n_wires):
    factors = [np.diag([1, -1])] * wire + [np.array([[0, 1], [0, 0]])]
    return reduce(np.kron, factors + [np.eye(2)] * (n_wires - wire - 1))
