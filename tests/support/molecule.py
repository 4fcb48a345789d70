"""Hydrogen's Hamiltonian at any bond length, from the integrals of its STO-3G orbitals."""

import itertools

import numpy as np
from qiskit.quantum_info import SparsePauliOp
from scipy.special import hyp1f1

from tests.support.hamiltonians import build_annihilator

_BOHR = 0.529177210903  # Å
_EXPONENTS = np.tile([3.42525091, 0.62391373, 0.16885540], 2)
_WEIGHTS = np.array([0.15432897, 0.53532814, 0.44463454])


def _evaluate_boys_function(x):
    return hyp1f1(0.5, 1.5, -x)


def _compute_integrals(distance):
    """Return the one- and two-electron integrals over the bonding and antibonding orbitals."""
    a, positions = _EXPONENTS, np.repeat([0, distance], 3)
    p = np.add.outer(a, a)
    reduced, squared_distance = np.outer(a, a) / p, np.subtract.outer(positions, positions) ** 2
    centre = np.add.outer(a * positions, a * positions) / p
    overlap = (4 * reduced / p) ** 0.75 * np.exp(-reduced * squared_distance)
    attraction = sum(
        _evaluate_boys_function(p * (centre - nucleus) ** 2) for nucleus in (0, distance)
    )
    one_electron = overlap * (
        reduced * (3 - 2 * reduced * squared_distance) - 2 * np.sqrt(p / np.pi) * attraction
    )
    pair_exponent = np.multiply.outer(p, p) / np.add.outer(p, p)
    repulsion = (
        2
        * np.sqrt(pair_exponent / np.pi)
        * _evaluate_boys_function(pair_exponent * np.subtract.outer(centre, centre) ** 2)
    )
    two_electron = np.multiply.outer(overlap, overlap) * repulsion
    orbitals = np.kron([[1, 1], [1, -1]], _WEIGHTS).T
    orbitals /= np.sqrt(np.diag(orbitals.T @ overlap @ orbitals))
    return orbitals.T @ one_electron @ orbitals, np.einsum(
        "abcd,ap,bq,cr,ds->pqrs", two_electron, orbitals, orbitals, orbitals, orbitals
    )


def build_hydrogen_hamiltonian(angstroms):
    """Return the Jordan-Wigner terms, with spins interleaved, and the ground-state energy."""
    one_electron, two_electron = _compute_integrals(angstroms / _BOHR)
    annihilators = [build_annihilator(wire, 4) for wire in range(4)]
    matrix = np.eye(16) * _BOHR / angstroms
    same_spin_pairs = [(p, q) for p, q in itertools.product(range(4), repeat=2) if p % 2 == q % 2]
    for p, q in same_spin_pairs:
        matrix += one_electron[p // 2, q // 2] * annihilators[p].T @ annihilators[q]
        for r, s in same_spin_pairs:
            weight = two_electron[p // 2, q // 2, r // 2, s // 2] / 2
            matrix += (
                weight * annihilators[p].T @ annihilators[r].T @ annihilators[s] @ annihilators[q]
            )
    pairs = SparsePauliOp.from_operator(matrix, atol=1e-12, rtol=1e-12).to_list()
    terms = [{"pauli": label, "coefficient": weight.real} for label, weight in pairs]
    return terms, np.linalg.eigvalsh(matrix)[0]
