"""Read probabilities from a final state, by swizzled address.

A weight is an amplitude's squared modulus, which is an unnormalized probability. A chunk is a range
of consecutive addresses.
"""

from ketlab.jit.decorators import (
    VECTOR_BYTES,
    DoubleArray,
    IntArray,
    RealArray,
    count_trailing_zeros,
    jit_helper,
    jit_kernel,
)
from ketlab.jit.simd import LoopVariable, TracedArray, TracedInt, emit_loop, trace_intrinsic


@trace_intrinsic
def _sum_lane_weights(
    state: TracedArray, lane_sums: TracedArray, first_block: TracedInt, block_count: TracedInt
) -> None:
    """Write one vector to `lane_sums`: the weights of a range of blocks, summed lane by lane."""
    re_sum = LoopVariable(lane_sums.create_constant(0.0))
    im_sum = LoopVariable(lane_sums.create_constant(0.0))
    with emit_loop(block_count) as k:
        block = state.load_block((first_block + k) * state.block_size)
        for total, component in ((re_sum, block.re), (im_sum, block.im)):
            value = component.to_precision(lane_sums.element_type)
            total.store_value(total.load_value() + value * value)
    lane_sums.store_vector(0, re_sum.load_value() + im_sum.load_value())


@jit_helper
def _get_weight(state: RealArray, address: int) -> float:
    lane_count = VECTOR_BYTES // state.itemsize
    offset = address + (address & -lane_count)  # each earlier block holds 2 * lane_count reals
    re = 1.0 * state[offset]  # the factor converts to float64
    im = 1.0 * state[offset + lane_count]
    return float(re * re + im * im)


@jit_kernel
def sum_chunk_weights(
    state: RealArray,
    blocks_per_chunk: int,
    first_chunk: int,
    end_chunk: int,
    chunk_weights: DoubleArray,
    lane_sums: DoubleArray,
) -> None:
    """Fill `chunk_weights[first_chunk:end_chunk]`. `lane_sums` is one vector of scratch space."""
    for chunk in range(first_chunk, end_chunk):
        _sum_lane_weights((state, lane_sums, chunk * blocks_per_chunk, blocks_per_chunk))
        chunk_weights[chunk] = 0.0
        for lane in range(VECTOR_BYTES // state.itemsize):
            chunk_weights[chunk] += lane_sums[lane]


@jit_kernel
def locate_draws(
    state: RealArray,
    chunk_size: int,
    chunks: IntArray,
    residual_weights: DoubleArray,
    addresses: IntArray,
) -> None:
    """Fill `addresses` for ascending draws, each a chunk and a cumulative weight within it."""
    chunk = address = last_nonzero_address = -1
    cumulative_weight = 0.0
    for draw in range(len(chunks)):
        if chunks[draw] != chunk:
            chunk = chunks[draw]
            cumulative_weight = 0.0
            address = last_nonzero_address = chunk * chunk_size
        while cumulative_weight <= residual_weights[draw] and address < (chunk + 1) * chunk_size:
            weight = _get_weight(state, address)
            if weight > 0:  # rounding at a chunk's end must not select an impossible outcome
                cumulative_weight += weight
                last_nonzero_address = address
            address += 1
        addresses[draw] = last_nonzero_address


@jit_kernel
def accumulate_weights(
    state: RealArray, address: int, entry: int, steps: IntArray, weights: DoubleArray
) -> None:
    """Iterate over a coset from `address`, and add each amplitude's weight to `weights[entry]`.

    With t the trailing zeros of k, step k XORs `steps[0, t]` into the address and `steps[1, t]`
    into the entry.
    """
    partial_sum = 0.0
    for k in range(1, (1 << (steps.shape[1] - 1)) + 1):
        partial_sum += _get_weight(state, address)
        step_index = count_trailing_zeros(k)
        address ^= steps[0, step_index]
        if steps[1, step_index]:
            weights[entry] += partial_sum
            entry ^= steps[1, step_index]
            partial_sum = 0.0
    weights[entry] += partial_sum
