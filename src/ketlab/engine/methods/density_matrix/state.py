"""Compute outputs from a density matrix stored as the coefficients of X^x Z^z."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.pauli import Pauli
from ketlab.engine.dense.framed_state import FramedState
from ketlab.engine.gf2 import enumerate_span
from ketlab.engine.methods.site_state import SiteState
from ketlab.engine.options import MAX_ENTROPY_BITS
from ketlab.engine.results import Amplitudes, Weights, compute_entropy
from ketlab.errors import LimitExceededError

_WIRE_OFFSETS = {"X": (0,), "Y": (0, 1), "Z": (1,)}  # which of a site's two wires each letter sets
_WALSH_MATRIX = np.array([[1, 1], [1, -1]])
# The columns are I, Z, X and XZ, flattened.
_PAULI_TO_ENTRIES = np.array([[1, 1, 0, 0], [0, 0, 1, -1], [0, 0, 1, 1], [1, -1, 0, 0]])
_MAX_IN_PROCESS_ENTROPY_SITES = 9


class PauliBasisState(SiteState):
    """A density matrix whose Pauli coefficients are the amplitudes of a dense state."""

    mode = "density_matrix"

    def __init__(self, vector: FramedState, site_by_wire: Mapping[int, int]) -> None:
        super().__init__(site_by_wire, vector.precision)
        self._vector = vector
        self._flip_masks = vector.frame.x
        self._trace = vector.read_stored_amplitudes(np.zeros(1, np.int64))[0]

    def _read_coefficients(self, wires: Sequence[int]) -> Amplitudes:
        """Return the coefficient for each value of `wires` (big-endian), with other wires 0."""
        indices = enumerate_span([self._flip_masks[wire] for wire in reversed(wires)])
        return np.asarray(self._vector.read_stored_amplitudes(indices) / self._trace)

    def _apply_to_each_axis(
        self, matrix: Weights, values: NDArray[Any], axis_count: int
    ) -> NDArray[Any]:
        for axis in range(axis_count):
            self._vector.context.check_deadline()
            values = matrix @ values.reshape(len(matrix) ** axis, len(matrix), -1)
        return values.ravel()

    def _compute_expectation(self, pauli: Pauli) -> float:
        index = 0
        phase = 1 + 0j
        for site, letter in pauli:
            if letter == "Y":
                phase *= -1j
            for offset in _WIRE_OFFSETS[letter]:
                index ^= self._flip_masks[2 * site + offset]
        coefficient = self._vector.read_stored_amplitudes(np.array([index]))[0]
        return float((phase * coefficient / self._trace).real)

    def _compute_marginal(self, sites: Sequence[int]) -> Weights:
        parities = self._read_coefficients([2 * site + 1 for site in sites]).real
        weights = self._apply_to_each_axis(_WALSH_MATRIX / 2, parities, len(sites))
        # Unlike in a state vector, rounding errors are not squared here.
        epsilon = np.finfo(self._vector.precision).eps
        rounding_error = epsilon * np.linalg.norm(parities) / len(parities)
        return np.where(weights > 4 * rounding_error, weights, 0)

    def compute_entropy(self, wires: Sequence[int]) -> float:
        """Return the entropy in bits of `wires`, of which at most MAX_ENTROPY_BITS are active."""
        _, sites = self._find_sites(wires)
        site_count = len(sites)
        if site_count > MAX_ENTROPY_BITS:
            raise LimitExceededError(
                f"The entropy of a mixed state supports at most {MAX_ENTROPY_BITS} wires, got "
                f"{site_count}. Request fewer wires."
            )
        coefficient_wires = [2 * site + offset for site in sites for offset in (0, 1)]
        coefficients = self._read_coefficients(coefficient_wires)
        entries = self._apply_to_each_axis(_PAULI_TO_ENTRIES / 2, coefficients, site_count)
        # The row and column bits are interleaved; move the row bits first.
        axes = [*range(0, 2 * site_count, 2), *range(1, 2 * site_count, 2)]
        reduced = entries.reshape((2,) * len(axes)).transpose(axes).reshape(1 << site_count, -1)
        if site_count > _MAX_IN_PROCESS_ENTROPY_SITES:
            return self._vector.context.run_in_worker_process(compute_entropy, reduced)
        return compute_entropy(reduced)

    def get_zero_state_probability(self) -> float:
        """Return the probability that every wire is 0."""
        return float(self._compute_marginal(range(len(self.site_by_wire)))[0])
