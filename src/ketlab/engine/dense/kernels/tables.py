"""Fill the tables that rows read, and read the sums that they write, both in double precision.

A table is built in the float64 array `staging`, and then copied to `tables` in the state's
precision. The first argument of each intrinsic only sets the lane count.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ketlab.engine.dense.kernels import table_format
from ketlab.jit.decorators import (
    MAX_CROSS_BLOCK_SLOTS,
    DoubleArray,
    IntArray,
    RealArray,
    jit_helper,
)
from ketlab.jit.simd import (
    LoopVariable,
    TracedArray,
    TracedBlock,
    TracedInt,
    TracedVector,
    emit_loop,
    trace_intrinsic,
)

# A smaller cosine is not factored out of its rotation, since dividing by it would lose precision.
_MIN_FACTORED_COSINE = 2.0**-5


@contextmanager
def _emit_entry_loop(
    table: TracedArray, code: TracedInt, entry_count: TracedInt
) -> Iterator[tuple[TracedInt, TracedVector]]:
    """Emit a loop over a table, and yield an entry's offset and the sign of `code` in each lane."""
    lane_signs = table.compute_lane_signs(code)
    entry_mask = code >> table.lane_bits
    with emit_loop(entry_count) as entry:
        negated_signs = lane_signs * table.create_constant(-1.0)
        offset = entry * table.block_size
        yield offset, (entry & entry_mask).get_parity().select_vector(negated_signs, lane_signs)


@trace_intrinsic
def _multiply_phase(
    _: TracedArray,
    table: TracedArray,
    code: TracedInt,
    entry_count: TracedInt,
    cos: TracedVector,
    sin: TracedVector,
) -> None:
    """Multiply `table` by cos ± i·sin, with the sign of `code`."""
    with _emit_entry_loop(table, code, entry_count) as (offset, sign):
        table.store_block(offset, table.load_block(offset) * TracedBlock(cos, sign * sin))


@trace_intrinsic
def _multiply_real(
    _: TracedArray,
    table: TracedArray,
    code: TracedInt,
    entry_count: TracedInt,
    even_factor: TracedVector,
    odd_factor: TracedVector,
) -> None:
    """Multiply `table` by one of two real factors, according to the parity of `code`."""
    half = table.create_constant(0.5)
    with _emit_entry_loop(table, code, entry_count) as (offset, sign):
        is_even = half + half * sign
        is_odd = half - half * sign
        entry = table.load_block(offset)
        table.store_block(offset, entry * (is_even * even_factor + is_odd * odd_factor))


@trace_intrinsic
def _add_term(
    _: TracedArray,
    table: TracedArray,
    code: TracedInt,
    entry_count: TracedInt,
    re: TracedVector,
    im: TracedVector,
) -> None:
    """Add ±(re + i·im) to `table`, with the sign of `code`."""
    with _emit_entry_loop(table, code, entry_count) as (offset, sign):
        table.store_block(offset, table.load_block(offset) + TracedBlock(re, im) * sign)


@trace_intrinsic
def _sum_term(
    _: TracedArray,
    total: TracedArray,
    sums: TracedArray,
    table_offset: TracedInt,
    code: TracedInt,
    entry_count: TracedInt,
) -> None:
    """Write one block to `total`: the sum of a table's entries, each with the sign of `code`."""
    re = LoopVariable(sums.create_constant(0.0))
    im = LoopVariable(sums.create_constant(0.0))
    with _emit_entry_loop(sums, code, entry_count) as (offset, sign):
        entry = sums.load_block(table_offset + offset) * sign
        re.store_value(re.load_value() + entry.re)
        im.store_value(im.load_value() + entry.im)
    total.store_block(0, TracedBlock(re.load_value(), im.load_value()))


@trace_intrinsic
def _copy_blocks(
    _: TracedArray,
    target: TracedArray,
    target_offset: TracedInt,
    source: TracedArray,
    block_count: TracedInt,
    scale: TracedVector,
) -> None:
    """Copy the first `block_count` blocks of `source` to `target`, multiplied by `scale`."""
    with emit_loop(block_count) as block_index:
        offset = block_index * target.block_size
        target.store_block(target_offset + offset, source.load_block(offset) * scale)


@trace_intrinsic
def _fill_blocks(
    _: TracedArray,
    target: TracedArray,
    target_offset: TracedInt,
    block_count: TracedInt,
    value: TracedVector,
) -> None:
    """Set `block_count` blocks of `target` to the real number `value`."""
    with emit_loop(block_count) as block_index:
        offset = target_offset + block_index * target.block_size
        target.store_block(offset, TracedBlock(value, target.create_constant(0.0)))


@jit_helper
def _fill_slot_factors(
    tables: RealArray,
    staging: DoubleArray,
    row: IntArray,
    items: IntArray,
    values: DoubleArray,
    lane_bits: int,
) -> float:
    """Write each slot's (cos, sin) to `tables`, for every combination of its rotations' signs.

    Where possible, the cosine is factored out into the phase table in `staging`, which leaves
    (1, tan). Cosines that are equal for all entries are not applied; their product is returned.
    """
    item = row[table_format.FIRST_ROTATION]
    offset = row[table_format.SLOT_FACTORS_OFFSET]
    entry_count = 1 << row[table_format.TABLE_RANK]
    factors = staging[entry_count << (lane_bits + 1) :]
    scale = 1.0
    tables[row[table_format.COSINE_FLAG_OFFSET]] = 0
    for slot in range(MAX_CROSS_BLOCK_SLOTS + row[table_format.IN_BLOCK_SLOT_COUNT]):
        slot_size = row[table_format.SLOT_SIZES + slot]
        cosine_code = row[table_format.COSINE_CODES + slot]
        factor_count = 1 << slot_size
        _fill_blocks((tables, factors, 0, factor_count, 1.0))
        # For two rotations by 2a and 2b: cos(a + b) at equal signs, cos(a - b) at opposite signs.
        cos_sum = 1.0
        cos_difference = 1.0
        previous_sin = 0.0
        relative_sign_code = 0
        for bit in range(slot_size):
            cos = math.cos(values[items[item, 0]] / 2)
            sin = math.sin(values[items[item, 0]] / 2)
            sign_code = items[item, 1] | (1 << (lane_bits + bit))
            _multiply_phase((tables, factors, sign_code, factor_count, cos, sin))
            cos_sum = cos_sum * cos - previous_sin * sin
            cos_difference = cos_difference * cos + previous_sin * sin
            previous_sin = sin
            relative_sign_code ^= sign_code
            item += 1
        if (
            cosine_code == table_format.NO_CODE
            or min(abs(cos_sum), abs(cos_difference)) < _MIN_FACTORED_COSINE
        ):
            tables[row[table_format.COSINE_FLAG_OFFSET]] = 1
        else:
            _multiply_real(
                (tables, factors, relative_sign_code, factor_count, 1 / cos_sum, 1 / cos_difference)
            )
            if cosine_code:
                _multiply_real((tables, staging, cosine_code, entry_count, cos_sum, cos_difference))
            else:
                scale *= cos_sum
        _copy_blocks((tables, tables, offset, factors, factor_count, 1.0))
        offset += 2 << (lane_bits + slot_size)
    return scale


@jit_helper
def _grow_table(
    tables: RealArray, staging: DoubleArray, filled_count: int, entry: int, lane_bits: int
) -> int:
    """Duplicate the table in `staging` until it includes `entry`, and return its entry count."""
    while entry >= filled_count:
        _copy_blocks((tables, staging, filled_count << (lane_bits + 1), staging, filled_count, 1.0))
        filled_count *= 2
    return filled_count


@jit_helper
def prepare_row_table(
    tables: RealArray,
    sums: DoubleArray,
    staging: DoubleArray,
    row: IntArray,
    items: IntArray,
    values: DoubleArray,
    lane_bits: int,
) -> None:
    """Fill the table of `row` from its angles or weights in `values`, or clear its sums."""
    entry_count = 1 << row[table_format.TABLE_RANK]
    is_rotation_row = row[table_format.KIND] == table_format.ROTATION
    if row[table_format.KIND] == table_format.OVERLAP:
        _fill_blocks((tables, sums, row[table_format.TABLE_OFFSET], entry_count, 0.0))
        return
    filled_count = min(entry_count, 1)  # the table starts with one entry, and grows on demand
    scale = 1.0
    _fill_blocks((tables, staging, 0, 1, 1.0 if is_rotation_row else 0.0))
    for item in range(row[table_format.FIRST_ITEM], row[table_format.FIRST_ROTATION]):
        value = values[items[item, 0]]
        code = items[item, 1]
        filled_count = _grow_table(tables, staging, filled_count, code >> lane_bits, lane_bits)
        if is_rotation_row and items[item, 2]:  # a scaling, whose sign bit selects the parity
            even_factor, odd_factor = (1.0, value) if math.copysign(1, value) > 0 else (-value, 1.0)
            _multiply_real((tables, staging, code, filled_count, even_factor, odd_factor))
        elif is_rotation_row:  # a phase
            cos = math.cos(value / 2)
            sin = -math.sin(value / 2)
            _multiply_phase((tables, staging, code, filled_count, cos, sin))
        else:  # a Pauli term, with the factor (-i)^parity(x & z)
            re, im = (0.0, -value) if items[item, 2] else (value, 0.0)
            _add_term((tables, staging, code, filled_count, re, im))
    if is_rotation_row:
        _grow_table(tables, staging, filled_count, entry_count - 1, lane_bits)
        scale = _fill_slot_factors(tables, staging, row, items, values, lane_bits)
    _copy_blocks((tables, tables, row[table_format.TABLE_OFFSET], staging, entry_count, scale))


@jit_helper
def collect_overlaps(
    tables: RealArray,
    sums: DoubleArray,
    staging: DoubleArray,
    row: IntArray,
    items: IntArray,
    overlaps: DoubleArray,
    lane_count: int,
) -> None:
    """Add to `overlaps` the value of each item of an OVERLAP row, from that row's `sums`."""
    for item in range(row[table_format.FIRST_ITEM], row[table_format.END_ITEM]):
        entry_count = 1 << row[table_format.TABLE_RANK]
        _sum_term(
            (tables, staging, sums, row[table_format.TABLE_OFFSET], items[item, 1], entry_count)
        )
        re = im = 0.0
        for lane in range(lane_count):
            re += staging[lane]
            im += staging[lane_count + lane]
        # Multiply by (-i)^parity(x & z).
        overlaps[items[item, 0], 0] += im if items[item, 2] else re
        overlaps[items[item, 0], 1] += -re if items[item, 2] else im
