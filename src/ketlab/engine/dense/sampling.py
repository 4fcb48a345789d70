"""Sample basis states by weight (squared modulus), from one state or from each state of a batch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ketlab.engine.dense.kernels import readout
from ketlab.engine.dense.kernels.gf2 import map_masks
from ketlab.engine.dense.kernels.swizzle import X_TO_INDEX
from ketlab.engine.dense.lowering import FLIPPED_BIT
from ketlab.jit.decorators import VECTOR_BYTES, DoubleArray, IntArray, RealArray
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.parallel import parallel_map, split_range

_AMPLITUDES_PER_CHUNK = 1 << 8  # one cumulative weight is stored for each chunk
# A slice is the work that a thread does between checks for cancellation.
_CHUNKS_PER_SLICE = 1 << 13
_DRAWS_PER_SLICE = 1 << 14
_OUTPUT_BITS_PER_SLICE = 1 << 18


def compute_cumulative_weights(states: RealArray, context: ExecutionContext) -> DoubleArray:
    """Return the total weight before each chunk of amplitudes, and after the last chunk."""
    lane_count = VECTOR_BYTES // states.itemsize
    data = states.ravel()
    chunk_size = min(states.shape[-1] // 2, _AMPLITUDES_PER_CHUNK)
    chunk_count = len(data) // 2 // chunk_size
    weights = np.zeros(chunk_count + 1)

    def sum_chunks(chunk_range: tuple[int, int]) -> None:
        blocks_per_chunk = chunk_size // lane_count
        lane_sums = np.empty(lane_count)
        readout.sum_chunk_weights(data, blocks_per_chunk, *chunk_range, weights[1:], lane_sums)

    parallel_map(sum_chunks, split_range(chunk_count, _CHUNKS_PER_SLICE), context)
    return weights.cumsum()


def find_addresses(
    data: RealArray, cumulative_weights: DoubleArray, draws: DoubleArray, context: ExecutionContext
) -> IntArray:
    """Return the address at which the cumulative weight passes each of the ascending `draws`."""
    chunk_size = len(data) // 2 // (len(cumulative_weights) - 1)
    chunks = cumulative_weights.searchsorted(draws, side="right") - 1
    residuals = draws - cumulative_weights[chunks]
    addresses = np.empty(len(draws), np.int64)

    def locate_slice(bounds: tuple[int, int]) -> None:
        span = slice(*bounds)
        readout.locate_draws(data, chunk_size, chunks[span], residuals[span], addresses[span])

    parallel_map(locate_slice, split_range(len(draws), _DRAWS_PER_SLICE), context)
    return addresses


def sample_each_state(
    states: RealArray, state_indices: IntArray, rng: np.random.Generator, context: ExecutionContext
) -> IntArray:
    """Return a stored index sampled from `states[k]`, for each k in the sorted `state_indices`."""
    cumulative_weights = compute_cumulative_weights(states, context)
    chunks_per_state = (len(cumulative_weights) - 1) // len(states)
    state_bounds = cumulative_weights[::chunks_per_state]
    lower = state_bounds[state_indices]
    upper = state_bounds[state_indices + 1]
    draws = lower + rng.random(len(state_indices)) * (upper - lower)
    draws = np.minimum(draws, np.nextafter(upper, 0))
    addresses = find_addresses(states.ravel(), cumulative_weights, np.sort(draws), context)
    amplitudes_per_state = states.shape[1] // 2
    return map_masks(X_TO_INDEX, addresses % amplitudes_per_state)


def indices_to_bits(
    indices: IntArray, z_masks: Sequence[int], context: ExecutionContext
) -> NDArray[np.uint8]:
    """Return, for each of `indices`, the values of the wires whose frame masks are `z_masks`."""
    bits = np.empty((len(indices), len(z_masks)), np.uint8)
    mask_array = np.array(z_masks, np.int64)

    def convert_slice(bounds: tuple[int, int]) -> None:
        span = slice(*bounds)
        bits[span] = np.bitwise_count((indices[span, None] | FLIPPED_BIT) & mask_array) & 1

    slice_size = _OUTPUT_BITS_PER_SLICE // (len(z_masks) + 1) + 1
    parallel_map(convert_slice, split_range(len(indices), slice_size), context)
    return bits
