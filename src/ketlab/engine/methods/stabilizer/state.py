"""Compute outputs from the state of a stim TableauSimulator."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.pauli import Pauli
from ketlab.engine.gf2 import row_reduce_gf2
from ketlab.engine.methods.site_state import SiteState
from ketlab.engine.options import TOP_OUTCOME_COUNT
from ketlab.engine.results import Distribution, DistributionSummary

_MAX_BATCH_ELEMENTS = 1 << 22  # in one matrix product


def _pack_rows(rows: NDArray[Any]) -> list[int]:
    """Return each row of bits as an integer, with its first bit most significant."""
    padding_bits = -rows.shape[1] % 8
    return [int.from_bytes(row.tobytes()) >> padding_bits for row in np.packbits(rows, axis=1)]


def format_pauli_product(pauli: Pauli) -> str:
    """Return text such as "X0*Z3". A dict would not do: stim 1.15 reads only its keys."""
    return "*".join(f"{letter}{site}" for site, letter in pauli)


def draw_seed(rng: np.random.Generator) -> int:
    """Return a seed for stim."""
    return int(rng.integers(1 << 63))


class TableauState(SiteState):
    """A stabilizer state."""

    mode = "stabilizer"

    def __init__(self, simulator: Any, site_by_wire: Mapping[int, int]) -> None:
        super().__init__(site_by_wire, "complex128")
        self._simulator = simulator

    def _get_stabilizer_bits(
        self, sites: Sequence[int]
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the X bits and Z bits, with a row per site and a column per stabilizer."""
        z_bits, _, x_bits, *_ = self._simulator.current_inverse_tableau().to_numpy()
        return x_bits[sites], z_bits[sites]

    def _sample_outcome(self, sites: Sequence[int], seed: int) -> NDArray[np.uint8]:
        return np.array(self._simulator.copy(seed=seed).measure_many(*sites), np.uint8)

    def _compute_expectation(self, pauli: Pauli) -> float:
        import stim

        observable = stim.PauliString(format_pauli_product(pauli))
        return float(self._simulator.peek_observable_expectation(observable))

    def _sample_sites(
        self, sites: Sequence[int], shot_count: int, rng: np.random.Generator
    ) -> NDArray[np.uint8]:
        # Any two outcomes differ by the X part of a stabilizer, so XOR one with random ones.
        rows = np.tile(self._sample_outcome(sites, draw_seed(rng)), (shot_count, 1))
        if shot_count > 1:
            x_bits, _ = self._get_stabilizer_bits(sites)
            generators = x_bits.T[x_bits.any(axis=0)].astype(np.float32)
            batch_count = 1 + shot_count * len(self.site_by_wire) // _MAX_BATCH_ELEMENTS
            for batch in np.array_split(rows, batch_count):
                selection = rng.integers(2, size=(len(batch), len(generators))).astype(np.float32)
                batch ^= ((selection @ generators) % 2).astype(np.uint8)
        return rows

    def compute_distribution(self, wires: Sequence[int], *, keep_weights: bool) -> Distribution:
        """Return the marginal on `wires`, which is uniform on an affine subspace."""
        indices, sites = self._find_sites(wires)
        rows = np.zeros((1 + len(self.site_by_wire), len(wires)), np.uint8)
        rows[0, indices] = self._sample_outcome(sites, 0)
        x_bits, _ = self._get_stabilizer_bits(sites)
        rows[1:, indices] = x_bits.T
        base, *flip_masks = _pack_rows(rows)
        pivots, _ = row_reduce_gf2(flip_masks)
        columns = [flip_masks[pivot] for pivot in pivots]
        outcome_count = 1 << len(columns)
        top_entries = [(1.0, index) for index in range(min(outcome_count, TOP_OUTCOME_COUNT))]
        summary = DistributionSummary(float(outcome_count), outcome_count, top_entries)
        weights = np.ones(outcome_count) if keep_weights else None
        return Distribution.from_summaries(len(wires), columns, base, weights, [summary])

    def compute_entropy(self, wires: Sequence[int]) -> float:
        """Return the entropy in bits: the stabilizers' rank on the sites, minus the site count."""
        _, sites = self._find_sites(wires)
        pivots, _ = row_reduce_gf2(_pack_rows(np.concatenate(self._get_stabilizer_bits(sites))))
        return float(len(pivots) - len(sites))

    def get_zero_state_probability(self) -> float:
        """Return the probability that every wire is 0."""
        simulator = self._simulator.copy()
        probability = 1.0
        for site in range(len(self.site_by_wire)):
            probability *= (1 + simulator.peek_z(site)) / 2
            if not probability:
                break
            simulator.postselect_z(site, desired_value=False)
        return probability
