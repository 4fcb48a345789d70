"""Run encoded passes on a state."""

from ketlab.engine.dense.kernels import sweeps, table_format
from ketlab.engine.dense.kernels.encode import compute_parity_fields, get_block_offset
from ketlab.engine.dense.kernels.tables import collect_overlaps, prepare_row_table
from ketlab.jit.decorators import (
    MAX_CROSS_BLOCK_SLOTS,
    VECTOR_BYTES,
    DoubleArray,
    IntArray,
    RealArray,
    count_trailing_zeros,
    jit_helper,
    jit_kernel,
)

# The `mode` of `run_passes` is BATCH_INCREMENT * (batch size - 1), plus PAIRED if the program has
# two states. The rotations of a paired program apply to both states.
PAIRED = 1
BATCH_INCREMENT = 2


@jit_helper
def _run_rotation_row(
    state: RealArray,
    tables: RealArray,
    row: IntArray,
    start_cursor: int,
    pass_record: IntArray,
    prefetch: tuple[int, int, int],
) -> None:
    """Run `row` on one tile with the fastest sweep that supports it."""
    arguments = (state, tables, row, start_cursor, pass_record, *prefetch)
    last_slot_size = row[table_format.SLOT_SIZES + MAX_CROSS_BLOCK_SLOTS - 1]
    is_full = last_slot_size and not row[table_format.IN_BLOCK_SLOT_COUNT]
    if row[table_format.IS_CHAINED] and row[table_format.CROSSES_LANES]:
        sweeps.rotate_general(arguments)
    elif row[table_format.IS_CHAINED] and tables[row[table_format.COSINE_FLAG_OFFSET]]:
        sweeps.rotate_chained_with_cosines(arguments)
    elif row[table_format.IS_CHAINED]:
        sweeps.rotate_chained(arguments)
    elif tables[row[table_format.COSINE_FLAG_OFFSET]]:
        sweeps.rotate_with_cosines(arguments)
    elif is_full and row[table_format.CROSSES_LANES]:
        sweeps.rotate_full_crossing(arguments)
    elif is_full:
        sweeps.rotate_full(arguments)
    elif row[table_format.CROSSES_LANES]:
        sweeps.rotate_partial_crossing(arguments)
    else:
        sweeps.rotate_partial(arguments)


@jit_helper
def _advance_offset(pass_record: IntArray, offset: int, step_count: int) -> int:
    """Return the offset that an iteration over a tile reaches `step_count` steps from `offset`."""
    # Bit k of the Gray code is set if step k has been applied an odd number of times.
    gray_code = step_count ^ (step_count >> 1)
    for k in range(pass_record[table_format.TILE_DIM]):
        offset ^= pass_record[table_format.OFFSET_STEPS + k] * ((gray_code >> k) & 1)
    return offset


@jit_helper
def _run_tile(
    state: RealArray,
    other: RealArray,
    is_paired: bool,
    pass_record: IntArray,
    rows: IntArray,
    base_block: int,
    next_base_block: int,
    tables: RealArray,
    sums: DoubleArray,
) -> None:
    """Run the rows of a pass on the tile that includes `base_block`, and prefetch the next tile.

    `next_base_block` is a block index in the next tile, or 0 if there is no next tile.
    """
    lane_bits = count_trailing_zeros(VECTOR_BYTES // state.itemsize)
    tile_offset = get_block_offset(base_block, lane_bits)
    next_tile_offset = get_block_offset(next_base_block, lane_bits)
    if pass_record[table_format.INITIAL_BLOCK_BITS] < pass_record[table_format.BLOCK_BITS]:
        sweeps.clear_unwritten_blocks((state, pass_record, tile_offset))
    prefetch_total = (1 << pass_record[table_format.TILE_DIM]) if next_base_block else 0
    prefetched_count = 0
    for row_index in range(pass_record[table_format.FIRST_ROW], pass_record[table_format.END_ROW]):
        row = rows[row_index]
        start_cursor = tile_offset | compute_parity_fields(row, base_block)

        # Divide the remaining prefetches evenly among the remaining rows, rounding up.
        outer_count = row[table_format.OUTER_COUNT]
        remaining_iterations = outer_count * (pass_record[table_format.END_ROW] - row_index)
        per_iteration = -((prefetched_count - prefetch_total) // remaining_iterations)
        per_iteration = min(per_iteration, (prefetch_total - prefetched_count) // outer_count)
        prefetch_offset = (
            _advance_offset(pass_record, next_tile_offset, prefetched_count) if per_iteration else 0
        )
        prefetch = (prefetch_offset, prefetched_count, per_iteration)
        prefetched_count += per_iteration * outer_count

        if row[table_format.KIND] == table_format.OVERLAP:
            sweeps.accumulate_overlaps(
                (state, other, sums, row, start_cursor, pass_record, *prefetch)
            )
        elif row[table_format.KIND] == table_format.APPLY:
            sweeps.apply_pauli_terms(
                (state, other, tables, row, start_cursor, pass_record, *prefetch)
            )
        else:
            _run_rotation_row(state, tables, row, start_cursor, pass_record, prefetch)
            if is_paired:
                _run_rotation_row(other, tables, row, start_cursor, pass_record, prefetch)


@jit_helper
def _deposit_bits(value: int, mask: int) -> int:
    """Return the low bits of `value` at the set bits of `mask`, like x86's PDEP."""
    result = 0
    while value:
        result |= mask & -mask & -(value & 1)
        mask &= mask - 1
        value >>= 1
    return result


@jit_kernel
def run_passes(
    states: RealArray,
    others: RealArray,
    mode: int,
    passes: IntArray,
    first_tile: int,
    end_tile: int,
    rows: IntArray,
    items: IntArray,
    batch_values: DoubleArray,
    batch_overlaps: DoubleArray,
    tables: RealArray,
    sums: DoubleArray,
    staging: DoubleArray,
) -> None:
    """Run tiles `first_tile` to `end_tile` - 1 of each pass on each state of a batch.

    `states`, `others`, `batch_values` and `batch_overlaps` are each concatenated over the batch.
    `items` holds (index into the values and overlaps, code, flag) for each item. The flag is
    parity(x & z), except that on a phase it marks a scaling.
    """
    lane_count = VECTOR_BYTES // states.itemsize
    lane_bits = count_trailing_zeros(lane_count)
    batch_size = mode // BATCH_INCREMENT + 1
    state_size = len(states) // batch_size
    value_count = len(batch_values) // batch_size
    overlap_count = len(batch_overlaps) // batch_size
    for iteration in range(batch_size * len(passes)):
        batch_index = iteration // len(passes)
        pass_record = passes[iteration % len(passes)]
        state = states[batch_index * state_size :]
        is_paired = (mode & PAIRED) != 0
        other = others[batch_index * state_size :] if is_paired else state
        values = batch_values[batch_index * value_count :]
        overlaps = batch_overlaps[batch_index * overlap_count :]
        first_row = pass_record[table_format.FIRST_ROW]
        end_row = pass_record[table_format.END_ROW]

        base_block = _deposit_bits(first_tile, pass_record[table_format.TILE_INDEX_MASK])
        if pass_record[table_format.TILE_INDEX_MASK] or batch_size > 1:
            sweeps.prefetch_tile((state, pass_record, get_block_offset(base_block, lane_bits)))
        for row_index in range(first_row, end_row):
            prepare_row_table(tables, sums, staging, rows[row_index], items, values, lane_bits)
        for next_tile in range(first_tile + 1, end_tile + 1):
            next_base_block = (
                _deposit_bits(next_tile, pass_record[table_format.TILE_INDEX_MASK])
                if next_tile < end_tile
                else 0
            )
            _run_tile(
                state,
                other,
                is_paired,
                pass_record,
                rows,
                base_block,
                next_base_block,
                tables,
                sums,
            )
            base_block = next_base_block
        for row_index in range(first_row, end_row):
            if rows[row_index, table_format.KIND] == table_format.OVERLAP:
                collect_overlaps(
                    tables, sums, staging, rows[row_index], items, overlaps, lane_count
                )
