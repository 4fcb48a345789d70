"""The SIMD loops: one sweep of a tile for each kind of row."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from ketlab.engine.dense.kernels import table_format
from ketlab.jit.decorators import MAX_CROSS_BLOCK_SLOTS
from ketlab.jit.simd import (
    BlockVariables,
    LoopVariable,
    TracedArray,
    TracedBlock,
    TracedInt,
    TracedValue,
    emit_loop,
    trace_intrinsic,
)

# The columns of a row record for its first in-block slot.
_IN_BLOCK_LANE_MASKS = table_format.LANE_MASKS + MAX_CROSS_BLOCK_SLOTS
_IN_BLOCK_SLOT_SIZES = table_format.SLOT_SIZES + MAX_CROSS_BLOCK_SLOTS


def _get_state_offset(cursor: TracedInt) -> TracedInt:
    return cursor & table_format.OFFSET_MASK


def _get_entry_offset(cursor: TracedInt, table: TracedArray) -> TracedInt:
    entry = (cursor >> table_format.ENTRY_SHIFT) & ((1 << table_format.MAX_TABLE_RANK) - 1)
    return entry * table.block_size


class _CosetIterator:
    """A cursor that visits a coset, with one XOR per step."""

    def __init__(
        self,
        record: TracedArray,
        steps_column: int,
        start: TracedInt,
        step_count: TracedInt | None = None,
    ) -> None:
        """Start at the cursor `start`, which was reached after `step_count` steps, or 0."""
        self._record = record
        self._steps_column = steps_column
        self.cursor = LoopVariable(start)
        self._step_count = LoopVariable(start & 0 if step_count is None else step_count)

    def advance_cursor(self) -> TracedInt:
        """Take one step, and return the cursor from before that step."""
        cursor = self.cursor.load_value()
        step_count = self._step_count.load_value() + 1
        step = self._record[step_count.count_trailing_zeros() + self._steps_column]
        self.cursor.store_value(cursor ^ step)
        self._step_count.store_value(step_count)
        return cursor


@contextmanager
def _emit_outer_loop(
    row: TracedArray, pass_record: TracedArray, prefetch: Sequence[TracedInt], *states: TracedArray
) -> Iterator[None]:
    """Emit a row's outer loop, each iteration of which prefetches some blocks of the next tile.

    Arithmetic and memory traffic then overlap. `prefetch` holds the offset of the first block to
    prefetch, the number of blocks already prefetched, and the number to prefetch per iteration.
    """
    start_offset, prefetched_count, blocks_per_iteration = prefetch
    next_tile = _CosetIterator(
        pass_record, table_format.OFFSET_STEPS, start_offset, prefetched_count
    )
    with emit_loop(row[table_format.OUTER_COUNT]):
        with emit_loop(blocks_per_iteration):
            offset = next_tile.advance_cursor()
            for state in states:
                state.prefetch_block(offset)
        yield


def _enumerate_slot_span(start: TracedInt, row: TracedArray, column: int) -> list[TracedInt]:
    """Return `start` XOR each subset of the cross-block slots' values at `column`.

    There is one result for each block of an iteration.
    """
    values = [start]
    for slot in range(MAX_CROSS_BLOCK_SLOTS):
        values += [value ^ row[column + slot] for value in values]
    return values


class _SlotFactorReader:
    """Reads, slot by slot, the (cos, sin) block that each of several sign fields selects."""

    def __init__(
        self, tables: TracedArray, offset: TracedInt, sign_fields: Iterable[TracedInt]
    ) -> None:
        self._tables = tables
        self._offset = LoopVariable(offset)
        self._sign_fields = [LoopVariable(field) for field in sign_fields]

    def copy_reader(self) -> "_SlotFactorReader":
        """Return an independent reader at the same position."""
        sign_fields = (field.load_value() for field in self._sign_fields)
        return _SlotFactorReader(self._tables, self._offset.load_value(), sign_fields)

    def read_factors(self, slot_size: TracedInt) -> list[TracedBlock]:
        """Return a block for each sign field, and move past this slot of `slot_size` rotations."""
        offset = self._offset.load_value()
        factor_count = slot_size.to_power_of_two()
        block_size = self._tables.block_size
        self._offset.store_value(offset + factor_count * block_size)
        factors = []
        for field in self._sign_fields:
            factor_index = field.load_value() & (factor_count + -1)
            factors.append(self._tables.load_block(offset + factor_index * block_size))
        for field in self._sign_fields:
            field.store_value(field.load_value() >> slot_size)
        return factors


def _build_rotation_sweep(
    *,
    is_full: bool = False,
    crosses_lanes: bool = False,
    has_cosines: bool = False,
    is_chained: bool = False,
) -> Callable[[tuple[Any, ...]], None]:
    """Return a sweep that applies phases, then rotations, to 2^MAX_CROSS_BLOCK_SLOTS blocks.

    A rotation is cos · ψ[i] - sin · ψ[i ^ x]. The inner loop covers the steps that keep the same
    factors. The options specialize the sweep:

    is_full: the row uses all its cross-block slots, and no in-block slot.
    crosses_lanes: partner blocks are permuted when loaded, so that pairs share a lane.
    has_cosines: rotations multiply by their cosines. Otherwise the phase table holds the cosines,
        which leaves one multiply-add for each real number.
    is_chained: each block has its own sign bits, and so its own factors.
    """

    def apply_slot(
        blocks: BlockVariables,
        factors: list[TracedBlock],
        slot_bit: int,
        permutation: TracedValue | None = None,
    ) -> None:
        """Rotate the blocks whose positions differ by `slot_bit`, or lanes by `permutation`."""
        inputs = blocks.load_blocks()
        outputs = []
        for position, block in enumerate(inputs):
            factor = factors[position & ~slot_bit if is_chained else 0]
            cos_term = block * factor.re if has_cosines else block
            partner = (
                block.permute_lanes(permutation) if permutation else inputs[position ^ slot_bit]
            )
            sin_term = partner * factor.im
            outputs.append(cos_term + sin_term if position & slot_bit else cos_term - sin_term)
        blocks.store_blocks(outputs)

    def sweep_tile(
        state: TracedArray,
        tables: TracedArray,
        row: TracedArray,
        start_cursor: TracedInt,
        pass_record: TracedArray,
        *prefetch: TracedInt,
    ) -> None:
        zero = start_cursor & 0
        iterator = _CosetIterator(row, table_format.CURSOR_STEPS, start_cursor)
        partners = _enumerate_slot_span(zero, row, table_format.PARTNERS)
        lane_masks = _enumerate_slot_span(zero, row, table_format.LANE_MASKS)
        permutations = [state.create_lane_permutation(mask) for mask in lane_masks]
        table_offset = row[table_format.TABLE_OFFSET]
        factors_offset = row[table_format.SLOT_FACTORS_OFFSET]
        in_block_count = zero if is_full else row[table_format.IN_BLOCK_SLOT_COUNT]
        slot_sizes = [row[table_format.SLOT_SIZES + slot] for slot in range(MAX_CROSS_BLOCK_SLOTS)]
        partner_offsets = [_get_state_offset(partner) for partner in partners]
        inner_count = row[table_format.INNER_COUNT]

        def align_lanes(position: int, block: TracedBlock) -> TracedBlock:
            """Permute a partner's lanes to match the first block's. This is its own inverse."""
            if position and crosses_lanes:
                return block.permute_lanes(permutations[position])
            return block

        with _emit_outer_loop(row, pass_record, prefetch, state):
            cursors = [iterator.cursor.load_value() ^ partner for partner in partners]
            phases = [
                tables.load_block(table_offset + _get_entry_offset(cursor, tables))
                for cursor in cursors
            ]
            sign_fields = [cursor >> table_format.SIGN_SHIFT for cursor in cursors]
            reader = _SlotFactorReader(
                tables, factors_offset, sign_fields if is_chained else sign_fields[:1]
            )
            cross_block_factors = [reader.read_factors(slot_size) for slot_size in slot_sizes]
            with emit_loop(inner_count):
                first_offset = _get_state_offset(iterator.advance_cursor())
                offsets = [first_offset ^ partner_offset for partner_offset in partner_offsets]
                blocks = BlockVariables(
                    align_lanes(position, state.load_block(offset) * phases[position])
                    for position, offset in enumerate(offsets)
                )
                for slot, slot_size in enumerate(slot_sizes):
                    with nullcontext() if is_full else slot_size.emit_if():
                        apply_slot(blocks, cross_block_factors[slot], 1 << slot)
                in_block_reader = reader.copy_reader()
                with emit_loop(in_block_count) as in_block_slot:
                    lane_mask = row[in_block_slot + _IN_BLOCK_LANE_MASKS]
                    permutation = state.create_lane_permutation(lane_mask)
                    factors = in_block_reader.read_factors(
                        row[in_block_slot + _IN_BLOCK_SLOT_SIZES]
                    )
                    apply_slot(blocks, factors, 0, permutation)
                for position, block in enumerate(blocks.load_blocks()):
                    state.store_block(offsets[position], align_lanes(position, block))

    return trace_intrinsic(sweep_tile)


rotate_full = _build_rotation_sweep(is_full=True)
rotate_full_crossing = _build_rotation_sweep(is_full=True, crosses_lanes=True)
rotate_partial = _build_rotation_sweep()
rotate_partial_crossing = _build_rotation_sweep(crosses_lanes=True)
rotate_with_cosines = _build_rotation_sweep(crosses_lanes=True, has_cosines=True)
rotate_chained = _build_rotation_sweep(is_chained=True)
rotate_chained_with_cosines = _build_rotation_sweep(is_chained=True, has_cosines=True)
rotate_general = _build_rotation_sweep(crosses_lanes=True, has_cosines=True, is_chained=True)


@trace_intrinsic
def accumulate_overlaps(
    state: TracedArray,
    other: TracedArray,
    sums: TracedArray,
    row: TracedArray,
    start_cursor: TracedInt,
    pass_record: TracedArray,
    *prefetch: TracedInt,
) -> None:
    """Add conj(other[i]) · state[i ^ x] to the entry of i in `sums`, for each i in the tile."""
    partner_offset = row[table_format.PARTNERS]
    permutation = state.create_lane_permutation(row[table_format.LANE_MASKS])
    table_offset = row[table_format.TABLE_OFFSET]
    inner_count = row[table_format.INNER_COUNT]
    iterator = _CosetIterator(row, table_format.CURSOR_STEPS, start_cursor)
    with _emit_outer_loop(row, pass_record, prefetch, state, other):
        entry_offset = table_offset + _get_entry_offset(iterator.cursor.load_value(), sums)
        re_re, im_im, re_im, im_re = (LoopVariable(state.create_constant(0.0)) for _ in range(4))
        with emit_loop(inner_count):
            offset = _get_state_offset(iterator.advance_cursor())
            bra = other.load_block(offset)
            ket = state.load_block(offset ^ partner_offset).permute_lanes(permutation)
            re_re.store_value(re_re.load_value() + bra.re * ket.re)
            im_im.store_value(im_im.load_value() + bra.im * ket.im)
            re_im.store_value(re_im.load_value() + bra.re * ket.im)
            im_re.store_value(im_re.load_value() + bra.im * ket.re)
        re = re_re.load_value() + im_im.load_value()
        im = re_im.load_value() - im_re.load_value()
        entry = sums.load_block(entry_offset)
        overlap = TracedBlock(
            re.to_precision(sums.element_type), im.to_precision(sums.element_type)
        )
        sums.store_block(entry_offset, entry + overlap)


@trace_intrinsic
def apply_pauli_terms(
    state: TracedArray,
    other: TracedArray,
    tables: TracedArray,
    row: TracedArray,
    start_cursor: TracedInt,
    pass_record: TracedArray,
    *prefetch: TracedInt,
) -> None:
    """Add (the table entry of i) · state[i ^ x] to other[i], for each i in the tile."""
    partner_offset = row[table_format.PARTNERS]
    permutation = state.create_lane_permutation(row[table_format.LANE_MASKS])
    table_offset = row[table_format.TABLE_OFFSET]
    inner_count = row[table_format.INNER_COUNT]
    iterator = _CosetIterator(row, table_format.CURSOR_STEPS, start_cursor)
    with _emit_outer_loop(row, pass_record, prefetch, state, other), emit_loop(inner_count):
        cursor = iterator.advance_cursor()
        offset = _get_state_offset(cursor)
        partner = state.load_block(offset ^ partner_offset).permute_lanes(permutation)
        term = partner * tables.load_block(table_offset + _get_entry_offset(cursor, tables))
        other.store_block(offset, other.load_block(offset) + term)


@trace_intrinsic
def prefetch_tile(state: TracedArray, pass_record: TracedArray, tile_offset: TracedInt) -> None:
    """Prefetch every block of the tile that includes the block at `tile_offset`."""
    iterator = _CosetIterator(pass_record, table_format.OFFSET_STEPS, tile_offset)
    with emit_loop(pass_record[table_format.TILE_DIM].to_power_of_two()):
        state.prefetch_block(iterator.advance_cursor())


@trace_intrinsic
def clear_unwritten_blocks(
    state: TracedArray, pass_record: TracedArray, tile_offset: TracedInt
) -> None:
    """Zero the blocks of a tile that lie beyond the state's size before the pass."""
    zero = state.create_constant(0.0)
    written_offset_bits = pass_record[table_format.INITIAL_BLOCK_BITS] + (state.lane_bits + 1)
    iterator = _CosetIterator(pass_record, table_format.OFFSET_STEPS, tile_offset)
    with emit_loop(pass_record[table_format.TILE_DIM].to_power_of_two()):
        offset = iterator.advance_cursor()
        with (offset >> written_offset_bits).emit_if():
            state.store_block(offset, TracedBlock(zero, zero))
