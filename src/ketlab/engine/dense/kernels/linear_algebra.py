"""Inner products and linear combinations of state vectors, given as indices into a 2-D array.

Both proceed chunk by chunk, so that the ket or the target is read from memory only once.
"""

from ketlab.jit.decorators import VECTOR_BYTES, DoubleArray, IntArray, RealArray, jit_kernel
from ketlab.jit.simd import (
    LoopVariable,
    TracedArray,
    TracedBlock,
    TracedInt,
    TracedVector,
    emit_loop,
    trace_intrinsic,
)

# A chunk is summed in the vectors' precision, and the chunks are added in double precision.
BLOCKS_PER_CHUNK = 64


@trace_intrinsic
def _add_inner_product(
    vectors: TracedArray,
    sums: TracedArray,
    sum_index: TracedInt,
    bra_offset: TracedInt,
    ket_offset: TracedInt,
    block_count: TracedInt,
) -> None:
    """Add ⟨bra|ket⟩ over `block_count` blocks, lane by lane, to block `sum_index` of `sums`."""
    block_size = vectors.block_size
    re = LoopVariable(vectors.create_constant(0.0))
    im = LoopVariable(vectors.create_constant(0.0))
    with emit_loop(block_count) as k:
        bra = vectors.load_block(bra_offset + k * block_size)
        ket = vectors.load_block(ket_offset + k * block_size)
        re.store_value(re.load_value() + (bra.re * ket.re + bra.im * ket.im))
        im.store_value(im.load_value() + (bra.re * ket.im - bra.im * ket.re))
    product = TracedBlock(
        re.load_value().to_precision(sums.element_type),
        im.load_value().to_precision(sums.element_type),
    )
    sum_offset = sum_index * block_size
    sums.store_block(sum_offset, sums.load_block(sum_offset) + product)


@trace_intrinsic
def _add_scaled_blocks(
    vectors: TracedArray,
    target_offset: TracedInt,
    keep_target: TracedInt,
    source_offset: TracedInt,
    re: TracedVector,
    im: TracedVector,
    block_count: TracedInt,
) -> None:
    """Add (re + i·im) · source to the target, or overwrite the target if `keep_target` is 0."""
    factor = TracedBlock(
        re.to_precision(vectors.element_type), im.to_precision(vectors.element_type)
    )
    with emit_loop(block_count) as k:
        offset = k * vectors.block_size
        scaled = vectors.load_block(source_offset + offset) * factor
        with keep_target.emit_if_else() as (add_branch, overwrite_branch):
            with add_branch:
                target = vectors.load_block(target_offset + offset)
                vectors.store_block(target_offset + offset, target + scaled)
            with overwrite_branch:
                vectors.store_block(target_offset + offset, scaled)


@jit_kernel
def accumulate_inner_products(
    vectors: RealArray,
    ket: int,
    bras: IntArray,
    first_block: int,
    end_block: int,
    sums: DoubleArray,
) -> None:
    """Add ⟨bra|ket⟩ over a range of blocks to `sums`, which has one block for each of `bras`."""
    block_size = 2 * VECTOR_BYTES // vectors.itemsize
    vector_size = vectors.shape[1]
    for block_index in range(first_block, end_block, BLOCKS_PER_CHUNK):
        offset = block_index * block_size
        block_count = min(BLOCKS_PER_CHUNK, end_block - block_index)
        for k in range(len(bras)):
            bra_offset = bras[k] * vector_size + offset
            ket_offset = ket * vector_size + offset
            _add_inner_product((vectors, sums, k, bra_offset, ket_offset, block_count))


@jit_kernel
def combine_vectors(
    vectors: RealArray,
    target: int,
    sources: IntArray,
    factors: DoubleArray,
    first_block: int,
    end_block: int,
    sums: DoubleArray,
) -> None:
    """Set a range of the target's blocks to Σ factor · source, and add its squared norm to `sums`.

    A factor is (real, imaginary). The target may be the first source.
    """
    block_size = 2 * VECTOR_BYTES // vectors.itemsize
    vector_size = vectors.shape[1]
    for block_index in range(first_block, end_block, BLOCKS_PER_CHUNK):
        offset = block_index * block_size
        block_count = min(BLOCKS_PER_CHUNK, end_block - block_index)
        target_offset = target * vector_size + offset
        for k in range(len(sources)):
            source_offset = sources[k] * vector_size + offset
            re = factors[k, 0]
            im = factors[k, 1]
            _add_scaled_blocks((vectors, target_offset, k, source_offset, re, im, block_count))
        _add_inner_product((vectors, sums, 0, target_offset, target_offset, block_count))
