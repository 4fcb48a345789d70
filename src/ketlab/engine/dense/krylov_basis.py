"""State vectors in one 2-D array, with the linear algebra that an eigensolver requires."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ketlab.engine.dense.buffers import allocate_aligned
from ketlab.engine.dense.kernels import linear_algebra
from ketlab.engine.dense.kernels.swizzle import UNSWIZZLED_BITS, X_TO_ADDRESS
from ketlab.engine.dense.kernels.table_format import APPLY
from ketlab.engine.dense.program import TileGeometry
from ketlab.engine.dense.scheduling import build_pauli_program
from ketlab.engine.gf2 import enumerate_span
from ketlab.engine.results import Amplitudes
from ketlab.jit.decorators import DoubleArray, IntArray, RealArray
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.parallel import parallel_map, split_range

_SLICE_BLOCKS = 1 << 16  # blocks read between checks for cancellation, over all vectors together


def allocate_basis_memory(byte_count: int) -> RealArray:
    """Return uninitialized bytes with the alignment that the kernels of a KrylovBasis require."""
    return allocate_aligned(byte_count, np.uint8)


class KrylovBasis:
    """State vectors, each identified by its index in the array `vectors`, and a Hamiltonian H."""

    def __init__(
        self,
        memory: RealArray,
        precision: str,
        n_bits: int,
        pauli_masks: IntArray,
        weights: DoubleArray,
        context: ExecutionContext,
    ) -> None:
        """Divide `memory` into as many states of `n_bits` stored bits as fit.

        H = Σ weights[k] · P(pauli_masks[0, k], pauli_masks[1, k]).
        """
        geometry = TileGeometry.from_precision(precision)
        state_size = geometry.get_state_size(n_bits)
        reals = memory.view(geometry.dtype)
        vector_count = len(reals) // state_size
        self.vectors = reals[: vector_count * state_size].reshape(-1, state_size)
        self._lane_count = 1 << geometry.lane_bits
        self._weights = weights
        self._context = context
        x_masks, z_masks = pauli_masks
        self._hamiltonian = build_pauli_program(geometry, n_bits, x_masks, z_masks, APPLY)

    def _get_blocks(self, vector: int) -> RealArray:
        """Return a view of a vector, indexed by block, real or imaginary part, and lane."""
        return np.reshape(self.vectors[vector], (-1, 2, self._lane_count))

    def _sum_over_blocks(
        self, kernel: Callable[[int, int, DoubleArray], None], input_count: int, sum_count: int
    ) -> Amplitudes:
        """Run `kernel(first_block, end_block, sums)` on all blocks, and return its complex sums.

        The kernel reads `input_count` vectors, and produces `sum_count` sums.
        """

        def sum_slice(bounds: tuple[int, int]) -> DoubleArray:
            sums = np.zeros((sum_count, 2, self._lane_count))
            kernel(*bounds, sums)
            return sums

        slice_size = max(_SLICE_BLOCKS >> input_count.bit_length(), linear_algebra.BLOCKS_PER_CHUNK)
        block_ranges = split_range(len(self._get_blocks(0)), slice_size)
        partial_sums = parallel_map(sum_slice, block_ranges, self._context)
        return np.asarray(np.sum(partial_sums, axis=(0, 3)) @ np.array([1, 1j]))

    def compute_inner_products(self, bras: Sequence[int], ket: int) -> Amplitudes:
        """Return ⟨bra|ket⟩ for each of `bras`."""
        bra_indices = np.array(bras, np.int64)
        kernel = partial(linear_algebra.accumulate_inner_products, self.vectors, ket, bra_indices)
        return self._sum_over_blocks(kernel, len(bras), len(bras))

    def combine_vectors(self, target: int, sources: Sequence[int], factors: ArrayLike) -> float:
        """Set `target`, which may be the first source, to Σ factor · source. Return its norm."""
        source_indices = np.array(sources, np.int64)
        factor_pairs = np.array(factors, np.complex128).view(np.float64).reshape(-1, 2)
        kernel = partial(
            linear_algebra.combine_vectors, self.vectors, target, source_indices, factor_pairs
        )
        squared_norm = self._sum_over_blocks(kernel, len(sources), 1)[0].real
        return float(np.sqrt(squared_norm))

    def add_hamiltonian_product(self, target: int, source: int, factor: float) -> None:
        """Add factor · H · source to `target`."""
        weights = factor * self._weights
        self._hamiltonian.run_passes(
            self.vectors[source], self.vectors[target], weights, self._context
        )

    def compute_probabilities(self, vector: int) -> DoubleArray:
        """Return the squared moduli of a vector's amplitudes, in index order."""
        blocks = self._get_blocks(vector)
        probabilities = np.einsum("bpl,bpl->bl", blocks, blocks).ravel()
        # Undo the swizzle, which moves runs of 2^UNSWIZZLED_BITS amplitudes as units.
        n_bits = len(probabilities).bit_length() - 1
        run_images = X_TO_ADDRESS[UNSWIZZLED_BITS:n_bits] >> UNSWIZZLED_BITS
        run_addresses = enumerate_span(run_images.tolist())
        return np.asarray(probabilities.reshape(len(run_addresses), -1)[run_addresses].ravel())

    def copy_from(self, target: int, other: "KrylovBasis", source: int) -> None:
        """Copy vector `source` of `other`, whose blocks must have at least as many lanes."""
        source_blocks = other._get_blocks(source)
        split_blocks = source_blocks.reshape(len(source_blocks), 2, -1, self._lane_count)
        target_blocks = split_blocks.swapaxes(1, 2)
        self.vectors[target].reshape(target_blocks.shape)[:] = target_blocks
