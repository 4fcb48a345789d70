"""The Hamiltonian representation and the result type that the eigensolvers share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.pauli import Term
from ketlab.engine.dense.lowering import ParityFrame

RealVector: TypeAlias = NDArray[np.float64]

MAX_GROUND_BITSTRINGS = 16
_MIN_LISTED_PROBABILITY = 1e-9


@dataclass(frozen=True)
class PauliSum:
    """A Hamiltonian without a constant, as bit masks. The first wire is the most significant."""

    n_bits: int
    masks: NDArray[np.int64]  # a row of x masks, and a row of z masks
    coefficients: RealVector

    @classmethod
    def from_terms(cls, terms: Sequence[Term], wires: Sequence[int]) -> "PauliSum":
        """Encode `terms` with one bit for each of `wires`, which must include all their wires."""
        wire_masks = [0] * (max(wires, default=0) + 1)
        for bit, wire in enumerate(reversed(wires)):
            wire_masks[wire] = 1 << bit
        frame = ParityFrame(wire_masks, wire_masks)
        encoded = np.array([frame.map_pauli(term.pauli, len(wires)) for term in terms], np.int64)
        rows = encoded.reshape(-1, 3).T.copy()  # x masks, z masks and signs
        return cls(len(wires), rows[:2], rows[2] * [term.coefficient for term in terms])

    @cached_property
    def norm(self) -> float:
        """The 2-norm of the coefficients, which is the root mean square of the eigenvalues."""
        return math.hypot(*self.coefficients)  # squares of tiny coefficients would underflow


@dataclass(frozen=True)
class EnergyLevels:
    """The lowest eigenvalues of a PauliSum, and its ground state."""

    energies: RealVector  # ascending, with multiplicity
    degeneracy: int  # of the ground level
    next_energy: float | None  # the lowest energy above the ground level
    # The most probable basis states, in a uniform mixture of the ground states.
    ground_probabilities: dict[int, float]
    error_bound: float = 0.0
    # `degeneracy` and `next_energy` are certain only once a level well above the ground is found.
    is_degeneracy_known: bool = True


def compute_parity_signs(indices: NDArray[np.int64], masks: NDArray[np.int64]) -> RealVector:
    """Return (-1)^parity(index & mask), with a row for each index and a column for each mask."""
    return np.asarray(1.0 - 2.0 * (np.bitwise_count(indices[:, None] & masks) & 1))


def split_ground_level(energies: RealVector, tolerance: float) -> tuple[int, float | None]:
    """Return the degeneracy of the lowest of the sorted `energies`, and the next energy."""
    degeneracy = int(np.searchsorted(energies, energies[0] + tolerance, side="right"))
    next_energy = float(energies[degeneracy]) if degeneracy < len(energies) else None
    return degeneracy, next_energy


def select_most_probable(probabilities: RealVector) -> dict[int, float]:
    """Return up to MAX_GROUND_BITSTRINGS probabilities by index, in descending order."""
    count = min(MAX_GROUND_BITSTRINGS, len(probabilities))
    largest = np.partition(probabilities, -count)[-count:]
    threshold = max(largest.min(), _MIN_LISTED_PROBABILITY)
    above_indices = np.flatnonzero(probabilities > threshold)
    tied_indices = np.flatnonzero(probabilities == threshold)[:MAX_GROUND_BITSTRINGS]
    selected = {
        int(index): float(f"{probabilities[index]:.6g}")
        for index in (*above_indices, *tied_indices)
    }
    ranked = sorted(selected.items(), key=lambda entry: (-entry[1], entry[0]))
    return dict(ranked[:MAX_GROUND_BITSTRINGS])
