"""The outputs of a dense state, read through its frame, whatever memory holds the amplitudes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ketlab.circuit.pauli import Pauli
from ketlab.engine.dense import sampling
from ketlab.engine.dense.lowering import FLIPPED_BIT, ParityFrame
from ketlab.engine.gf2 import combine_columns, enumerate_span, row_reduce_gf2
from ketlab.engine.options import MAX_ENTROPY_BITS
from ketlab.engine.results import (
    Amplitudes,
    Distribution,
    ShotSamples,
    compute_entropy,
)
from ketlab.errors import LimitExceededError
from ketlab.jit.decorators import DoubleArray, IntArray
from ketlab.runtime.context import ExecutionContext

# A slice of the entropy's matrix product reads at most 2^18 amplitudes, for 2^29 multiplications.
_ENTROPY_SLICE_BITS = 18
_ENTROPY_SLICE_PRODUCT_BITS = 29
# A larger reduced state is diagonalized in a worker process, which can be cancelled.
_MAX_IN_PROCESS_ENTROPY_BITS = 9


class FramedState(ABC):
    """2^n_bits amplitudes, not necessarily normalized. `frame` maps their addresses to wires."""

    n_bits: int
    frame: ParityFrame
    precision: str
    context: ExecutionContext
    global_phase: complex

    @abstractmethod
    def read_stored_amplitudes(self, addresses: IntArray) -> Amplitudes:
        """Return the unnormalized amplitudes at `addresses`, and 0 for those beyond the state."""

    @abstractmethod
    def compute_distribution(self, wires: Sequence[int], *, keep_weights: bool) -> Distribution:
        """Return the distribution of `wires`; only its likeliest outcomes unless `keep_weights`."""

    @property
    @abstractmethod
    def _cumulative_weights(self) -> DoubleArray:
        """The total weight before each chunk of addresses, and after the last chunk."""

    @abstractmethod
    def _find_addresses(self, draws: DoubleArray) -> IntArray:
        """Return the address at which the cumulative weight passes each ascending draw."""

    @abstractmethod
    def _compute_overlaps(self, x_masks: IntArray, z_masks: IntArray) -> DoubleArray:
        """Return ⟨ψ|P(x, z)|ψ⟩ for each pair of masks on addresses."""

    @property
    def squared_norm(self) -> float:
        """The squared norm ⟨ψ|ψ⟩."""
        return float(self._cumulative_weights[-1])

    def _get_outcome_map(self, wires: Sequence[int]) -> tuple[list[int], int]:
        """Return the outcome bits that each address bit flips, and the outcome at address 0.

        An outcome holds the values of `wires`, the first wire most significant.
        """
        z_masks = [self.frame.z[wire] for wire in wires]

        def get_image(bit: int) -> int:
            digits = "".join("01"[(mask >> bit) & 1] for mask in z_masks)
            return int("0" + digits, 2)

        images = [get_image(bit) for bit in range(self.n_bits)]
        return images, get_image(FLIPPED_BIT.bit_length() - 1)

    def sample_shots(
        self, wires: Sequence[int], shots: int, rng: np.random.Generator
    ) -> ShotSamples:
        """Return `shots` samples of `wires`, in random order."""
        draws = np.sort(rng.random(shots)) * np.nextafter(self.squared_norm, 0)
        addresses = self._find_addresses(draws)
        is_first_occurrence = np.ones(shots, np.bool_)
        is_first_occurrence[1:] = addresses[1:] != addresses[:-1]
        z_masks = [self.frame.z[wire] for wire in wires]
        outcomes = sampling.indices_to_bits(addresses[is_first_occurrence], z_masks, self.context)
        return ShotSamples(outcomes, rng.permutation(is_first_occurrence.cumsum() - 1))

    def compute_expectations(self, paulis: Sequence[Pauli]) -> DoubleArray:
        """Return ⟨ψ|P|ψ⟩ / ⟨ψ|ψ⟩ for each of `paulis`."""
        mapped_paulis = [
            self.frame.map_pauli(pauli, self.n_bits)
            for pauli in self.context.iterate_with_checks(paulis)
        ]
        mapped_paulis.append((0, 0, 1))  # the identity's overlap is ⟨ψ|ψ⟩
        x_masks, z_masks, signs = np.array(mapped_paulis).T.copy()
        overlaps = self._compute_overlaps(x_masks, z_masks)
        return np.asarray(np.clip(signs * overlaps / overlaps[-1], -1, 1)[:-1])

    def get_amplitudes(self, bitstrings: Sequence[str] | None) -> Amplitudes:
        """Return the normalized amplitudes of `bitstrings`, or of all basis states if None."""
        frame = self.frame
        scale = self.global_phase / self.squared_norm**0.5
        if bitstrings is None:
            n_wires = len(frame.z)
            images, base_outcome = self._get_outcome_map(range(n_wires))
            amplitudes = np.zeros(1 << n_wires, np.complex128)
            amplitudes[enumerate_span(images, base_outcome)] = self.read_stored_amplitudes(
                np.arange(1 << self.n_bits)
            )
            return np.asarray(amplitudes * scale)
        # Bit w of `base_values` is the value of wire w at address 0.
        base_values = int("".join("1" if z & FLIPPED_BIT else "0" for z in reversed(frame.z)), 2)
        addresses = [
            combine_columns(frame.x, int(bitstring[::-1], 2) ^ base_values)
            for bitstring in self.context.iterate_with_checks(bitstrings)
        ]
        # An address beyond the state may not fit in int64, so it is truncated here.
        is_stored = np.array([not (address >> self.n_bits) for address in addresses])
        truncated = np.array([address & ((1 << self.n_bits) - 1) for address in addresses])
        return np.asarray(np.where(is_stored, self.read_stored_amplitudes(truncated) * scale, 0))

    def get_zero_state_probability(self) -> float:
        """Return the probability that every wire is 0."""
        return float(abs(self.get_amplitudes(["0" * len(self.frame.z)])[0]) ** 2)

    def _compute_null_space(self, wires: Sequence[int]) -> list[int]:
        """Return a basis of the address XORs that leave `wires` unchanged."""
        images, _ = self._get_outcome_map(wires)
        pivots, coordinates = row_reduce_gf2(images)
        pivot_masks = [1 << bit for bit in pivots]
        masks = (
            combine_columns(pivot_masks, coordinate, 1 << bit)
            for bit, coordinate in enumerate(coordinates)
        )
        return [mask for mask in masks if mask]

    def compute_entropy(self, wires: Sequence[int]) -> float:
        """Return the entanglement entropy, in bits, between `wires` and the other wires.

        Each side of the cut has a basis of address XORs that change only that side. The remaining
        directions change both sides, so they only split the reduced state into diagonal sectors.
        """
        other_wires = sorted(set(range(len(self.frame.z))) - set(wires))
        bases = (self._compute_null_space(wires), self._compute_null_space(other_wires))
        kept_basis, traced_basis = sorted(bases, key=len)
        kept_bits = len(kept_basis)
        traced_bits = len(traced_basis)
        sector_bits = self.n_bits - kept_bits - traced_bits
        spanning_set = [*kept_basis, *traced_basis, *(1 << bit for bit in range(self.n_bits))]
        basis = [spanning_set[k] for k in row_reduce_gf2(spanning_set)[0]]
        if 2 * kept_bits + sector_bits > 2 * MAX_ENTROPY_BITS:
            raise LimitExceededError(
                f"Entropy requires one side of the cut to have at most {MAX_ENTROPY_BITS} wires in "
                "superposition. Name fewer wires."
            )

        reduced_state = np.zeros((1 << sector_bits, 1 << kept_bits, 1 << kept_bits), np.complex128)
        slice_bits = min(self.n_bits, _ENTROPY_SLICE_BITS, _ENTROPY_SLICE_PRODUCT_BITS - kept_bits)
        slice_traced_bits = min(traced_bits, slice_bits - kept_bits)
        slice_shape = (-1, 1 << slice_traced_bits, 1 << kept_bits)
        relative_addresses = enumerate_span(basis[:slice_bits])
        for slice_index, base_address in enumerate(enumerate_span(basis[slice_bits:]).tolist()):
            self.context.check_deadline()
            amplitudes = self.read_stored_amplitudes(relative_addresses ^ base_address)
            matrices = amplitudes.reshape(slice_shape)
            first_sector = (slice_index >> (traced_bits - slice_traced_bits)) * len(matrices)
            sectors = slice(first_sector, first_sector + len(matrices))
            reduced_state[sectors] += matrices.conj().transpose(0, 2, 1) @ matrices
        if kept_bits > _MAX_IN_PROCESS_ENTROPY_BITS:
            return self.context.run_in_worker_process(compute_entropy, reduced_state)
        return compute_entropy(reduced_state)
