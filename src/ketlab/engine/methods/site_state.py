"""The base class of states that are stored on sites: the active wires, numbered from 0."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.gates import get_gate_matrix
from ketlab.circuit.matrices import to_array_2x2
from ketlab.circuit.pauli import Pauli
from ketlab.engine.results import (
    NOISE_FLOOR,
    Amplitudes,
    Distribution,
    DistributionSummary,
    ShotSamples,
    Weights,
)
from ketlab.errors import UnsupportedError

PAULI_MATRICES = {letter: to_array_2x2(get_gate_matrix(letter.lower())) for letter in "IXYZ"}
untyped_einsum: Any = np.einsum  # numpy's type stubs omit the form with integer axis labels


class SiteState(ABC):
    """A SimulatedState with one site for each wire that a gate acts on. Other wires are |0⟩."""

    mode: str

    def __init__(self, site_by_wire: Mapping[int, int], precision: str) -> None:
        self.site_by_wire = site_by_wire
        self._noise_floor = NOISE_FLOOR[precision]

    def _create_unsupported_error(self, output_description: str) -> UnsupportedError:
        return UnsupportedError(
            f"This {self.mode} run cannot compute {output_description}. Use mode 'statevector'."
        )

    @abstractmethod
    def _compute_expectation(self, pauli: Pauli) -> float:
        """Return the expectation of a nonempty Pauli string on sites."""

    def _compute_marginal(self, sites: Sequence[int]) -> Weights:
        """Return the probabilities on `sites`, with the first as the most significant bit."""
        raise self._create_unsupported_error("probabilities")

    def _sample_sites(
        self, sites: Sequence[int], shot_count: int, rng: np.random.Generator
    ) -> NDArray[np.uint8]:
        """Return a row of bits for each shot, with a column for each of `sites`."""
        weights = self._compute_marginal(sites).clip(0)
        outcomes = rng.choice(len(weights), shot_count, p=weights / weights.sum())
        return ((outcomes[:, None] >> np.arange(len(sites))[::-1]) & 1).astype(np.uint8)

    def _find_sites(self, wires: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the indices in `wires` of the wires that have a site, and those sites."""
        indices = [index for index, wire in enumerate(wires) if wire in self.site_by_wire]
        return indices, [self.site_by_wire[wires[index]] for index in indices]

    def _map_to_sites(self, pauli: Pauli) -> Pauli:
        """Return `pauli` on sites, without its factors on wires that have no site."""
        site_by_wire = self.site_by_wire
        return tuple((site_by_wire[wire], letter) for wire, letter in pauli if wire in site_by_wire)

    def compute_distribution(self, wires: Sequence[int], *, keep_weights: bool) -> Distribution:
        """Return the marginal on `wires`, with all its weights only if `keep` is True."""
        indices, sites = self._find_sites(wires)
        weights = np.array(self._compute_marginal(sites), np.float64)
        columns = [1 << (len(wires) - 1 - index) for index in reversed(indices)]
        summary = DistributionSummary.from_weights(weights, 0, self._noise_floor)
        return Distribution.from_summaries(
            len(wires), columns, 0, weights if keep_weights else None, [summary]
        )

    def sample_shots(
        self, wires: Sequence[int], shot_count: int, rng: np.random.Generator
    ) -> ShotSamples:
        """Sample `shot_count` Z-basis measurements of `wires`."""
        indices, sites = self._find_sites(wires)
        rows = np.zeros((shot_count, len(wires)), np.uint8)
        rows[:, indices] = self._sample_sites(sites, shot_count, rng)
        return ShotSamples(rows, np.arange(shot_count))

    def compute_expectations(self, paulis: Sequence[Pauli]) -> Weights:
        """Return the expectation of each Pauli string."""

        def evaluate_pauli(pauli: Pauli) -> float:
            if any(letter != "Z" for wire, letter in pauli if wire not in self.site_by_wire):
                return 0.0
            site_pauli = self._map_to_sites(pauli)
            return self._compute_expectation(site_pauli) if site_pauli else 1.0

        return np.array([evaluate_pauli(pauli) for pauli in paulis]).clip(-1, 1)

    def get_amplitudes(self, bitstrings: Sequence[str] | None) -> Amplitudes:
        """Raise UnsupportedError, unless overridden."""
        raise self._create_unsupported_error("amplitudes")

    def compute_entropy(self, wires: Sequence[int]) -> float:
        """Raise UnsupportedError, unless overridden."""
        raise self._create_unsupported_error("entropy")

    def get_zero_state_probability(self) -> float:
        """Raise UnsupportedError, unless overridden."""
        raise self._create_unsupported_error("a fidelity")
