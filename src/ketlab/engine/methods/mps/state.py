"""Compute outputs from a matrix product state."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.pauli import Pauli
from ketlab.engine.methods.site_state import PAULI_MATRICES, SiteState
from ketlab.engine.results import Amplitudes, Weights, compute_entropy
from ketlab.errors import LimitExceededError

MAX_BATCH_ELEMENTS = 1 << 22  # in one intermediate array of a readout


def _contract_by_outcome(tensors: Sequence[tuple[Amplitudes, bool]], bond: int) -> Amplitudes:
    """Contract the (tensor, is_measured) pairs, starting from a bond of dimension `bond`.

    Return a row for each outcome of the measured sites: the flattened environment on the last bond.
    """
    environments = np.eye(bond, dtype=np.complex128)[None]
    for tensor, is_measured in tensors:
        zero, one = (
            matrix.conj().T @ environments @ matrix for matrix in tensor.swapaxes(0, 1).copy()
        )
        if is_measured:
            environments = np.stack((zero, one), axis=1).reshape(-1, *zero.shape[1:])
        else:
            environments = zero + one
    return environments.reshape(len(environments), -1)


class MatrixProductState(SiteState):
    """Tensors are (left, 2, right) and right-orthogonal, so sites to the right trace out to 1."""

    mode = "mps"

    def __init__(self, tensors: Sequence[Amplitudes], site_by_wire: Mapping[int, int]) -> None:
        super().__init__(site_by_wire, "complex64")  # the cutoff, not the dtype, sets the error
        self._tensors = tensors
        # Entry k traces out the sites before k.
        self._left_environments = [np.ones((1, 1), np.complex128)]

    def _compute_expectation(self, pauli: Pauli) -> float:
        letter_by_site = dict(pauli)
        first_site = min(letter_by_site)
        environments = self._left_environments
        while len(environments) <= first_site:
            environments.append(self._contract_site(len(environments) - 1, "I", environments[-1]))
        environment = environments[first_site]
        for site in range(first_site, max(letter_by_site) + 1):
            environment = self._contract_site(site, letter_by_site.get(site, "I"), environment)
        return float(environment.trace().real)

    def _contract_site(self, site: int, letter: str, environment: Amplitudes) -> Amplitudes:
        """Extend a left `environment` through `site`, with the Pauli `letter` applied there."""
        tensor = self._tensors[site]
        ket = PAULI_MATRICES[letter] @ np.tensordot(environment, tensor, 1)
        return np.asarray(np.tensordot(tensor.conj(), ket, ((0, 1), (0, 1))))

    def _compute_marginal(self, sites: Sequence[int]) -> Weights:
        # Contract inwards from both ends, with half of the measured sites on each side.
        sorted_sites = sorted(sites)
        if not sorted_sites:
            return np.ones(1)
        half_count = len(sorted_sites) // 2
        cut = sorted_sites[half_count]
        end = sorted_sites[-1] + 1
        left_tensors = [(self._tensors[site], site in sites) for site in range(cut)]
        right_tensors = [
            (self._tensors[site].T, site in sites) for site in reversed(range(cut, end))
        ]
        left_environments = _contract_by_outcome(left_tensors, 1)
        right_environments = _contract_by_outcome(right_tensors, self._tensors[end - 1].shape[2])
        axis_sites = [*sorted_sites[:half_count], *reversed(sorted_sites[half_count:])]
        weights = (left_environments @ right_environments.T).real.reshape((2,) * len(sites))
        return np.asarray(weights.transpose([axis_sites.index(site) for site in sites]).ravel())

    def _sample_sites(
        self, sites: Sequence[int], shot_count: int, rng: np.random.Generator
    ) -> NDArray[np.uint8]:
        tensors = self._tensors[: max(sites, default=0) + 1]
        max_dimension = max(max(tensor.shape) for tensor in tensors)
        max_batch_size = max(MAX_BATCH_ELEMENTS // 2 // max_dimension, 1)
        column_by_site = {site: column for column, site in enumerate(sites)}
        rows = np.empty((shot_count, len(sites)), np.uint8)
        for start in range(0, shot_count, max_batch_size):
            batch_size = min(max_batch_size, shot_count - start)
            left_vectors = np.ones((batch_size, 1), np.complex128)
            for site, tensor in enumerate(tensors):
                branches = np.tensordot(left_vectors, tensor, 1)
                weights = (np.abs(branches) ** 2).sum(axis=2)
                thresholds = rng.random(batch_size) * weights.sum(axis=1)
                bits = (thresholds < weights[:, 1]).astype(np.intp)
                selected = (np.arange(batch_size), bits)
                left_vectors = branches[selected] / np.sqrt(weights[selected])[:, None]
                if site in column_by_site:
                    rows[start : start + batch_size, column_by_site[site]] = bits
        return rows

    def _compute_amplitude(self, one_wires: set[int]) -> complex:
        """Return the amplitude of the basis state in which exactly `one_wires` are 1."""
        left_vector = np.ones(1, np.complex128)
        for wire, site in self.site_by_wire.items():
            left_vector = left_vector @ self._tensors[site][:, int(wire in one_wires)]
        return complex(left_vector.item()) if one_wires <= self.site_by_wire.keys() else 0

    def get_amplitudes(self, bitstrings: Sequence[str] | None) -> Amplitudes:
        """Return the amplitudes of `bitstrings`, which must not be None."""
        if bitstrings is None:
            raise self._create_unsupported_error("every amplitude")
        amplitudes = [
            self._compute_amplitude({wire for wire, bit in enumerate(bitstring) if bit == "1"})
            for bitstring in bitstrings
        ]
        return np.array(amplitudes, np.complex128)

    def get_zero_state_probability(self) -> float:
        """Return the probability that every wire is 0."""
        return abs(self._compute_amplitude(set())) ** 2

    def compute_entropy(self, wires: Sequence[int]) -> float:
        """Return the entropy in bits of `wires`, for any subset of the sites."""
        # The complement has the same entropy, so use the side that excludes the last site.
        _, sites = self._find_sites(wires)
        subsystem = set(sites)
        if len(self._tensors) - 1 in subsystem:
            subsystem = set(range(len(self._tensors))) - subsystem
        # Contract from the left, compressing each side of the cut to its rank.
        core = np.ones((1, 1, 1), np.complex128)  # (subsystem, complement, bond)
        for site, tensor in enumerate(self._tensors[: max(subsystem, default=-1) + 1]):
            if core[:, :, 0].size * tensor[0].size > MAX_BATCH_ELEMENTS:
                raise LimitExceededError(
                    "The entropy across this cut of a wide MPS requires a tensor of over "
                    f"{MAX_BATCH_ELEMENTS:,} elements. Request fewer wires, or a range of wires "
                    "from one end."
                )
            axes = (0, 1, 2) if site in subsystem else (1, 0, 2)
            extended = np.tensordot(core.transpose(axes), tensor, 1).swapaxes(1, 2)
            matrix = extended.reshape(2 * len(extended), -1)
            _, singular_values, right_vectors = np.linalg.svd(matrix, full_matrices=False)
            compressed = (singular_values[:, None] * right_vectors)[singular_values > 1e-9]
            core = compressed.reshape(-1, *extended.shape[2:]).transpose(axes)
        factor = core.reshape(len(core), -1)
        return compute_entropy(factor @ factor.conj().T)
