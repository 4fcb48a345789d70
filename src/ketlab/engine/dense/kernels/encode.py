"""Complete the row and pass records of a schedule with the offsets and steps that iterate a tile.

`table_format.py` describes the records, codes and cursors.
"""

import numpy as np

from ketlab.engine.dense.kernels import table_format
from ketlab.engine.dense.kernels.gf2 import extend_basis, map_mask, reduce_mask
from ketlab.engine.dense.kernels.schedule import get_max_table_rank
from ketlab.engine.dense.kernels.swizzle import X_TO_ADDRESS
from ketlab.jit.decorators import (
    MAX_CROSS_BLOCK_SLOTS,
    IntArray,
    get_bit_length,
    get_parity,
    jit_helper,
    jit_kernel,
)

# Sums in the state's precision cover at most 2^6 blocks before they are added in double precision.
_MAX_OVERLAP_INNER_BITS = 6
# With a longer inner loop, the prefetches between inner loops would come in bursts.
_MAX_ROTATION_INNER_BITS = 4


@jit_helper
def get_block_offset(block_index: int, lane_bits: int) -> int:
    """Return the offset in the state, counted in real numbers, at which a block starts."""
    return map_mask(X_TO_ADDRESS, block_index << lane_bits) << 1


@jit_helper
def compute_parity_fields(row: IntArray, block_index: int) -> int:
    """Return the table entry and sign fields of a block's cursor."""
    fields = 0
    for k in range(row[table_format.TABLE_RANK]):
        entry_bit = get_parity(block_index & row[table_format.TABLE_MASKS + k])
        fields |= entry_bit << (table_format.ENTRY_SHIFT + k)
    for k in range(row[table_format.END_ITEM] - row[table_format.FIRST_ROTATION]):
        sign_bit = get_parity(block_index & row[table_format.SIGN_MASKS + k])
        fields |= sign_bit << (table_format.SIGN_SHIFT + k)
    return fields


@jit_helper
def _compute_cursor(row: IntArray, block_index: int, lane_bits: int) -> int:
    return get_block_offset(block_index, lane_bits) | compute_parity_fields(row, block_index)


@jit_helper
def _complete_tile_basis(
    tile_basis: IntArray, scratch: IntArray, rank: int, tile_dim: int, block_bits: int
) -> int:
    """Pad `tile_basis` to `tile_dim` vectors, and make each the only one that has its top bit.

    Return the mask of the other block bits, which select a tile.
    """
    for bit in range(block_bits):
        if rank < tile_dim:
            rank = extend_basis(tile_basis, rank, 1 << bit)
    tile_index_mask = (1 << block_bits) - 1
    reduced_count = 0
    for bit in range(block_bits):
        for k in range(rank):
            if get_bit_length(tile_basis[k]) == bit + 1:
                scratch[reduced_count] = reduce_mask(scratch, reduced_count, tile_basis[k])
                tile_index_mask ^= 1 << bit
                reduced_count += 1
    for k in range(rank):
        tile_basis[k] = scratch[k]
    return tile_index_mask


@jit_helper
def _encode_z_mask(row: IntArray, z: int, lane_bits: int, max_table_rank: int) -> int:
    """Return the code of the z mask `z`, adding an entry bit to the row's table if it needs one.

    Return NO_CODE if that bit would exceed `max_table_rank`.
    """
    remainder = z >> lane_bits
    entry_mask = 0
    rank = row[table_format.TABLE_RANK]
    for k in range(rank):
        if (remainder ^ row[table_format.TABLE_MASKS + k]) < remainder:
            remainder ^= row[table_format.TABLE_MASKS + k]
            entry_mask |= 1 << k
    if remainder:
        if rank >= max_table_rank:
            return table_format.NO_CODE
        row[table_format.TABLE_MASKS + rank] = remainder
        row[table_format.TABLE_RANK] = rank + 1
        entry_mask |= 1 << rank
    return (entry_mask << lane_bits) | (z & ((1 << lane_bits) - 1))


@jit_helper
def _encode_slots(
    row: IntArray,
    x_masks: IntArray,
    z_masks: IntArray,
    codes: IntArray,
    lane_bits: int,
    max_table_rank: int,
) -> None:
    """Group the row's rotations into slots. A rotation's code is the lane bits of its z mask."""
    first_rotation = row[table_format.FIRST_ROTATION]
    all_lane_bits = (1 << lane_bits) - 1
    slot = -1
    for item in range(first_rotation, row[table_format.END_ITEM]):
        row[table_format.SIGN_MASKS + item - first_rotation] = z_masks[item] >> lane_bits
        x = x_masks[item]
        codes[item] = z_masks[item] & all_lane_bits
        if item == first_rotation or x != x_masks[item - 1]:
            slot = slot + 1 if x >> lane_bits else max(slot + 1, MAX_CROSS_BLOCK_SLOTS)
            row[table_format.LANE_MASKS + slot] = x & all_lane_bits
            row[table_format.IN_BLOCK_SLOT_COUNT] += slot >= MAX_CROSS_BLOCK_SLOTS
            row[table_format.CROSSES_LANES] |= (
                slot < MAX_CROSS_BLOCK_SLOTS and (x & all_lane_bits) != 0
            )
        else:
            # The cosine of a slot of two rotations depends on their relative sign. The table can
            # hold that cosine if no earlier rotation changes the relative sign.
            relative_sign_mask = z_masks[item] ^ z_masks[item - 1]
            can_factor_cosine = row[table_format.SLOT_SIZES + slot] == 1
            for earlier_item in range(first_rotation, item):
                can_factor_cosine &= not get_parity(x_masks[earlier_item] & relative_sign_mask)
            row[table_format.COSINE_CODES + slot] = (
                _encode_z_mask(row, relative_sign_mask, lane_bits, max_table_rank)
                if can_factor_cosine
                else table_format.NO_CODE
            )
        row[table_format.SLOT_SIZES + slot] += 1


@jit_helper
def _encode_partners(row: IntArray, x_masks: IntArray, z_masks: IntArray, lane_bits: int) -> None:
    """Store, for each cross-block slot, the XOR from a block's cursor to its partner block's.

    Its sign bits are those that the slot's whole x mask changes, lane bits included.
    """
    first_rotation = slot_start = row[table_format.FIRST_ROTATION]
    for slot in range(MAX_CROSS_BLOCK_SLOTS):
        if row[table_format.SLOT_SIZES + slot]:
            partner = _compute_cursor(row, x_masks[slot_start] >> lane_bits, lane_bits)
            partner &= (1 << table_format.SIGN_SHIFT) - 1
            for item in range(first_rotation, row[table_format.END_ITEM]):
                if x_masks[item] != x_masks[slot_start] and get_parity(
                    x_masks[slot_start] & z_masks[item]
                ):
                    partner |= 1 << (table_format.SIGN_SHIFT + item - first_rotation)
            row[table_format.PARTNERS + slot] = partner
            slot_start += row[table_format.SLOT_SIZES + slot]


@jit_helper
def _partition_steps(steps: IntArray, step_count: int, field_shift: int, scratch: IntArray) -> int:
    """Change the basis `steps` so that as many as possible have no bits from `field_shift` up.

    Move those to the front, and return their number.
    """
    low_count = high_count = 0
    for k in range(step_count):
        step = reduce_mask(scratch, high_count, steps[k])
        if step >> field_shift:
            scratch[high_count] = step
            high_count += 1
        else:
            steps[low_count] = step
            low_count += 1
    for k in range(high_count):
        steps[low_count + k] = scratch[k]
    return low_count


@jit_helper
def _select_rotation_steps(row: IntArray, steps: IntArray, tile_dim: int, scratch: IntArray) -> int:
    """Keep the `steps` that are independent of the row's partners, and return their number.

    An empty slot takes a step as its partner, since a loop over fewer blocks would be slower.
    """
    slot_count = step_count = 0
    while slot_count < MAX_CROSS_BLOCK_SLOTS and row[table_format.SLOT_SIZES + slot_count]:
        partner_offset = row[table_format.PARTNERS + slot_count] & table_format.OFFSET_MASK
        slot_count = extend_basis(scratch, slot_count, partner_offset)
    for k in range(tile_dim):
        rank = slot_count + step_count
        if extend_basis(scratch, rank, steps[k] & table_format.OFFSET_MASK) > rank:
            steps[step_count] = steps[k]
            step_count += 1
    padding_count = min(MAX_CROSS_BLOCK_SLOTS - slot_count, step_count)
    if padding_count:
        _partition_steps(steps, step_count, table_format.SIGN_SHIFT, scratch)
    for k in range(padding_count):
        row[table_format.PARTNERS + slot_count + k] = steps[k]
    for k in range(padding_count, step_count):
        steps[k - padding_count] = steps[k]
    for slot in range(MAX_CROSS_BLOCK_SLOTS):
        partner_signs = row[table_format.PARTNERS + slot] >> table_format.SIGN_SHIFT
        row[table_format.IS_CHAINED] |= partner_signs != 0
    return step_count - padding_count


@jit_helper
def _encode_row(
    row: IntArray,
    x_masks: IntArray,
    z_masks: IntArray,
    codes: IntArray,
    pass_record: IntArray,
    lane_bits: int,
    scratch: IntArray,
) -> None:
    """Fill the record `row`, except for its table offsets. `scratch[2]` holds the tile's basis."""
    basis_scratch = scratch[0]
    steps = scratch[1]
    tile_basis = scratch[2]
    step_count = pass_record[table_format.TILE_DIM]
    for item in range(row[table_format.FIRST_ITEM], row[table_format.FIRST_ROTATION]):
        codes[item] = _encode_z_mask(row, z_masks[item], lane_bits, table_format.MAX_TABLE_RANK)
    max_table_rank = get_max_table_rank(pass_record[table_format.BLOCK_BITS])
    _encode_slots(row, x_masks, z_masks, codes, lane_bits, max_table_rank)

    for k in range(step_count):
        steps[k] = _compute_cursor(row, tile_basis[k], lane_bits)
    if row[table_format.KIND] == table_format.ROTATION:
        _encode_partners(row, x_masks, z_masks, lane_bits)
        step_count = _select_rotation_steps(row, steps, step_count, basis_scratch)
    else:
        row[table_format.PARTNERS] = get_block_offset(
            x_masks[row[table_format.FIRST_ITEM]] >> lane_bits, lane_bits
        )
        row[table_format.LANE_MASKS] = x_masks[row[table_format.FIRST_ITEM]] & (
            (1 << lane_bits) - 1
        )

    if row[table_format.KIND] == table_format.APPLY:
        inner_bits = min(step_count, MAX_CROSS_BLOCK_SLOTS)
    else:
        # The inner loop changes neither entry nor signs, so factors and sums stay in registers.
        inner_bits = _partition_steps(steps, step_count, table_format.ENTRY_SHIFT, basis_scratch)
        is_overlap = row[table_format.KIND] == table_format.OVERLAP
        inner_bits = min(
            inner_bits, _MAX_OVERLAP_INNER_BITS if is_overlap else _MAX_ROTATION_INNER_BITS
        )
    # Incrementing a counter flips its lowest k + 1 bits, so each stored step is a prefix XOR.
    prefix_xor = 0
    for k in range(step_count):
        prefix_xor ^= steps[k]
        row[table_format.CURSOR_STEPS + k] = prefix_xor
    row[table_format.INNER_COUNT] = 1 << inner_bits
    row[table_format.OUTER_COUNT] = 1 << (step_count - inner_bits)


@jit_kernel
def encode_passes(
    x_masks: IntArray,
    z_masks: IntArray,
    lane_bits: int,
    max_tile_dim: int,
    passes: IntArray,
    rows: IntArray,
    codes: IntArray,
) -> None:
    """Complete `passes` and `rows`, and fill `codes` with each item's code.

    The state sizes, row kinds, row ranges and item ranges must already be set.
    """
    scratch = np.empty((3, 64), np.int64)
    tile_basis = scratch[2]
    for pass_index in range(len(passes)):
        pass_record = passes[pass_index]
        first_row = pass_record[table_format.FIRST_ROW]
        end_row = pass_record[table_format.END_ROW]
        tile_rank = 0
        for item in range(
            rows[first_row, table_format.FIRST_ITEM], rows[end_row - 1, table_format.END_ITEM]
        ):
            tile_rank = extend_basis(tile_basis, tile_rank, x_masks[item] >> lane_bits)
        tile_dim = min(max_tile_dim, pass_record[table_format.BLOCK_BITS])
        pass_record[table_format.TILE_DIM] = tile_dim
        pass_record[table_format.TILE_INDEX_MASK] = _complete_tile_basis(
            tile_basis, scratch[0], tile_rank, tile_dim, pass_record[table_format.BLOCK_BITS]
        )
        prefix_xor = 0
        for k in range(tile_dim):
            prefix_xor ^= get_block_offset(tile_basis[k], lane_bits)
            pass_record[table_format.OFFSET_STEPS + k] = prefix_xor

        for row_index in range(first_row, end_row):
            row = rows[row_index]
            _encode_row(row, x_masks, z_masks, codes, pass_record, lane_bits, scratch)
            # Allocate the row's table, one block for its cosine flag, and its slots' factors.
            is_overlap = row[table_format.KIND] == table_format.OVERLAP
            size_column = table_format.SUMS_SIZE if is_overlap else table_format.TABLES_SIZE
            row[table_format.TABLE_OFFSET] = pass_record[size_column]
            table_size = 2 << (lane_bits + row[table_format.TABLE_RANK])
            row[table_format.COSINE_FLAG_OFFSET] = row[table_format.TABLE_OFFSET] + table_size
            factors_offset = row[table_format.COSINE_FLAG_OFFSET] + (2 << lane_bits)
            pass_record[size_column] = factors_offset
            row[table_format.SLOT_FACTORS_OFFSET] = factors_offset
            slot_count = 0
            if row[table_format.KIND] == table_format.ROTATION:
                slot_count = MAX_CROSS_BLOCK_SLOTS + row[table_format.IN_BLOCK_SLOT_COUNT]
            for slot in range(slot_count):
                pass_record[size_column] += 2 << (lane_bits + row[table_format.SLOT_SIZES + slot])
