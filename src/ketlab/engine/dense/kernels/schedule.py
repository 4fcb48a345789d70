"""Assign items to rows, and rows to passes.

An item may move ahead of the items that it commutes with. Each scan therefore keeps a basis of the
Paulis that it has skipped, and accepts only items that commute with that basis.
"""

import numpy as np

from ketlab.engine.dense.kernels.gf2 import (
    extend_basis,
    extend_pauli_basis,
    has_anticommuting_pauli,
    reduce_mask,
)
from ketlab.engine.dense.kernels.table_format import (
    MAX_IN_BLOCK_SLOTS,
    MAX_ROTATIONS_PER_ROW,
    MAX_SLOT_SIZE,
)
from ketlab.jit.decorators import (
    MAX_CROSS_BLOCK_SLOTS,
    IntArray,
    get_parity,
    jit_helper,
    jit_kernel,
)

_BASIS_CAPACITY = 130  # enough for a basis of Paulis on 64 bits
_MAX_ROWS_PER_PASS = 128  # bounds a pass's tables, and the time between checks for cancellation
_MAX_CANDIDATES = 4096  # items considered for one pass
# Stop scanning the queue after this many consecutive items fail to fit the row: few more would.
_MAX_CONSECUTIVE_MISSES = 64
# Every tile includes the lowest block bits, so that memory is read in contiguous runs.
_CONTIGUOUS_BLOCK_BITS = 2
_FIRST_PASS_BLOCK_BITS = 7
# Values of `item_rows` for an item that has no row.
UNSCHEDULED = -1
DROPPED = -2


@jit_helper
def get_max_table_rank(block_bits: int) -> int:
    """Return the largest rank at which filling a table costs much less than sweeping the state."""
    return max(MAX_CROSS_BLOCK_SLOTS, min(block_bits - 3, 7))


@jit_helper
def _initialize_tile_basis(tile_basis: IntArray, tile_dim: int) -> int:
    """Start `tile_basis` with the lowest block bits, and return its rank."""
    rank = min(_CONTIGUOUS_BLOCK_BITS, tile_dim - 1)
    for k in range(rank):
        tile_basis[k] = 1 << k
    return rank


@jit_kernel
def drop_unobserved_items(
    x_masks: IntArray, z_masks: IntArray, observed_masks: IntArray, item_rows: IntArray
) -> None:
    """Mark as DROPPED each item that commutes with all later items and all observed Paulis.

    Such an item changes no result. `observed_masks` is (x masks, z masks).
    """
    pauli_basis = np.empty((2, _BASIS_CAPACITY), np.int64)
    rank = 0
    for k in range(observed_masks.shape[1]):
        rank = extend_pauli_basis(pauli_basis, rank, observed_masks[0, k], observed_masks[1, k])
    for item in range(len(x_masks) - 1, -1, -1):
        if has_anticommuting_pauli(pauli_basis, rank, x_masks[item], z_masks[item]):
            rank = extend_pauli_basis(pauli_basis, rank, x_masks[item], z_masks[item])
        else:
            item_rows[item] = DROPPED


@jit_helper
def _compact_queue(queue: IntArray, start: int, end: int, item_rows: IntArray) -> int:
    """Move the unscheduled items of `queue[start:end]` up to `end`, and return their new start."""
    for k in range(end - 1, start - 1, -1):
        if item_rows[queue[k]] == UNSCHEDULED:
            end -= 1
            queue[end] = queue[k]
    return end


@jit_helper
def _assign_phases(
    z_masks: IntArray,
    pending_phases: IntArray,
    pending_count: int,
    x: int,
    table_basis: IntArray,
    table_rank: int,
    max_table_rank: int,
    lane_bits: int,
    item_rows: IntArray,
    row: int,
) -> int:
    """Assign to `row` the pending phases that fit its table, and return the table's new rank.

    Only the phases that anticommute with the x mask `x` are considered, or all if `x` is 0.
    """
    for k in range(pending_count):
        item = pending_phases[k]
        if item_rows[item] == UNSCHEDULED and (x == 0 or get_parity(z_masks[item] & x)):
            new_rank = extend_basis(table_basis, table_rank, z_masks[item] >> lane_bits)
            if new_rank <= max_table_rank:
                table_rank = new_rank
                item_rows[item] = row
    return table_rank


@jit_helper
def _find_slot(
    item: int,
    x_masks: IntArray,
    z_masks: IntArray,
    row_rotations: IntArray,
    lane_bits: int,
    slot_keys: IntArray,
    allow_chaining: bool,
) -> tuple[int, int]:
    """Return the slot key for `item`, or -1 if it cannot join the row, and that slot's size.

    Slots run in ascending order of key, cross-block slots first. A phase has key 0. Without
    `allow_chaining`, no rotation may change another's sign. With it, an item only has to run after
    the `row_rotations` that it anticommutes with.
    """
    x = x_masks[item]
    z = z_masks[item]
    slot_key = 0
    if x:
        slot_key = 1 + len(row_rotations) + (0 if x >> lane_bits else MAX_ROTATIONS_PER_ROW)
    slot_size = 0
    last_anticommuting_key = -1
    for other in row_rotations:
        flips_other = get_parity(x & z_masks[other])
        is_flipped = get_parity(z & x_masks[other])
        if x == x_masks[other]:
            slot_key = slot_keys[other]
            slot_size += 1
        elif (flips_other or is_flipped) and not allow_chaining:
            return -1, 0
        elif flips_other != is_flipped:
            last_anticommuting_key = max(last_anticommuting_key, slot_keys[other])
    return (slot_key if slot_key > last_anticommuting_key else -1), slot_size


@jit_helper
def _fill_row(
    x_masks: IntArray,
    z_masks: IntArray,
    queue: IntArray,
    lane_bits: int,
    max_table_rank: int,
    allow_chaining: bool,
    skipped_basis: IntArray,
    scratch: IntArray,
    assignment: IntArray,
    row: int,
) -> int:
    """Assign to `row` rotations of `queue` that can run together, and the phases before them.

    Return the number of rotations assigned.
    """
    row_rotations = scratch[0]
    cross_block_basis = scratch[1]
    table_basis = scratch[2]
    pending_phases = scratch[3]
    item_rows = assignment[0]
    slot_keys = assignment[1]
    rotation_count = cross_block_count = in_block_count = pending_count = table_rank = 0
    overflow_x = 0  # the x mask of the first rotation whose phases exceeded the table
    # Chained rows are slower, so only a second scan chains, to fill the remaining slots.
    for scan in range(1 + allow_chaining):
        if cross_block_count == MAX_CROSS_BLOCK_SLOTS:
            break
        skipped_rank = pending_count = miss_count = 0
        for item in queue:
            if item_rows[item] != UNSCHEDULED:
                continue
            if miss_count == _MAX_CONSECUTIVE_MISSES:
                break
            x = x_masks[item]
            z = z_masks[item]
            slot_key, slot_size = _find_slot(
                item,
                x_masks,
                z_masks,
                row_rotations[:rotation_count],
                lane_bits,
                slot_keys,
                scan > 0,
            )
            fits = slot_key >= 0 and not has_anticommuting_pauli(skipped_basis, skipped_rank, x, z)
            if fits and x == 0:
                pending_phases[pending_count] = item
                pending_count += 1
                miss_count = 0
                continue

            # The rotation needs room in an existing slot, or a new slot of its kind.
            fits &= rotation_count < MAX_ROTATIONS_PER_ROW
            if slot_size:
                fits &= slot_size < MAX_SLOT_SIZE
            elif not (x >> lane_bits):
                fits &= in_block_count < MAX_IN_BLOCK_SLOTS
            else:
                fits &= (
                    cross_block_count < MAX_CROSS_BLOCK_SLOTS
                    and reduce_mask(cross_block_basis, cross_block_count, x >> lane_bits) != 0
                )

            # The pending phases that anticommute with the rotation must all fit the table.
            if fits:
                required_rank = table_rank
                for phase in pending_phases[:pending_count]:
                    if (
                        required_rank <= max_table_rank
                        and item_rows[phase] == UNSCHEDULED
                        and get_parity(z_masks[phase] & x)
                    ):
                        required_rank = extend_basis(
                            table_basis, required_rank, z_masks[phase] >> lane_bits
                        )
                fits = required_rank <= max_table_rank
                if not fits and overflow_x == 0:
                    overflow_x = x

            if fits:
                table_rank = _assign_phases(
                    z_masks, pending_phases, pending_count, x,
                    table_basis, table_rank, max_table_rank, lane_bits, item_rows, row,
                )  # fmt: skip
                cross_block_count = extend_basis(
                    cross_block_basis, cross_block_count, x >> lane_bits
                )
                row_rotations[rotation_count] = item
                item_rows[item] = row
                slot_keys[item] = slot_key
                rotation_count += 1
                in_block_count += not (slot_size or x >> lane_bits)
                miss_count = 0
            else:
                skipped_rank = extend_pauli_basis(skipped_basis, skipped_rank, x, z)
                miss_count += 1

    # Fill the rest of the table, first with the phases that the overflowing rotation depends on.
    for x in (overflow_x, 0):
        table_rank = _assign_phases(
            z_masks, pending_phases, pending_count, x,
            table_basis, table_rank, max_table_rank, lane_bits, item_rows, row,
        )  # fmt: skip
    return rotation_count


@jit_kernel
def schedule_rotations(
    x_masks: IntArray,
    z_masks: IntArray,
    initial_block_bits: int,
    lane_bits: int,
    tile_dim: int,
    allow_chaining: bool,
    assignment: IntArray,
) -> None:
    """Fill the three arrays of `assignment`: each item's row and slot key, and each row's pass.

    Only the items whose row is UNSCHEDULED are assigned. The state starts with
    2^initial_block_bits blocks, and every item that can run before the state doubles does so.
    """
    item_rows = assignment[0]
    row_passes = assignment[2]
    skipped_basis = np.empty((2, _BASIS_CAPACITY), np.int64)
    scratch = np.empty((6, len(x_masks) + _BASIS_CAPACITY), np.int64)
    queue = scratch[4]
    candidates = scratch[5]
    tile_basis = scratch[0]  # `_fill_row` overwrites this after the pass's candidates are chosen
    remaining_rotations = 0
    full_rank = 0  # once the skipped items have the rank of all items, none can move past them
    for item in range(len(x_masks)):
        queue[item] = item
        if item_rows[item] == UNSCHEDULED:
            remaining_rotations += x_masks[item] != 0
            full_rank = extend_pauli_basis(skipped_basis, full_rank, x_masks[item], z_masks[item])
    queue_start = _compact_queue(queue, 0, len(x_masks), item_rows)
    block_bits = max(min(_FIRST_PASS_BLOCK_BITS, tile_dim), initial_block_bits)
    row = pass_index = 0
    while queue_start < len(x_masks):
        # Choose the pass's candidates: items that fit the state and the tile, and that commute
        # with the skipped items. A larger state justifies a longer search.
        lookahead = 16 << min(max(block_bits - _FIRST_PASS_BLOCK_BITS, 0) // 2 + 2, 5)
        tile_rank = _initialize_tile_basis(tile_basis, tile_dim)
        skipped_rank = skipped_count = candidate_count = candidate_rotations = 0
        scan_end = queue_start
        while (
            scan_end < len(x_masks)
            and skipped_count < 8 * lookahead
            and candidate_count < _MAX_CANDIDATES
        ):
            item = queue[scan_end]
            scan_end += 1
            x = x_masks[item]
            z = z_masks[item]
            new_rank = extend_basis(tile_basis, tile_rank, x >> lane_bits)
            if (
                x >> (lane_bits + block_bits)
                or new_rank > tile_dim
                or has_anticommuting_pauli(skipped_basis, skipped_rank, x, z)
            ):
                skipped_rank = extend_pauli_basis(skipped_basis, skipped_rank, x, z)
                skipped_count += 1
                if skipped_rank == full_rank:
                    break
            else:
                tile_rank = new_rank
                candidates[candidate_count] = item
                candidate_count += 1
                candidate_rotations += x != 0
        if candidate_rotations == 0 and remaining_rotations and candidate_count < _MAX_CANDIDATES:
            block_bits += 1  # no rotation can run until the state doubles
            continue

        # Trailing phases are normally left for a later pass, to share a row with rotations.
        flush_phases = candidate_rotations == 0 or candidate_rotations == remaining_rotations
        first_row = row
        window_start = 0
        while (
            window_start < candidate_count
            and (candidate_rotations or flush_phases)
            and row - first_row < _MAX_ROWS_PER_PASS
        ):
            window_end = min(window_start + lookahead, candidate_count)
            max_table_rank = get_max_table_rank(block_bits)
            assigned_count = _fill_row(
                x_masks, z_masks, candidates[window_start:window_end], lane_bits,
                max_table_rank, allow_chaining, skipped_basis, scratch, assignment, row,
            )  # fmt: skip
            window_start = _compact_queue(candidates, window_start, window_end, item_rows)
            candidate_rotations -= assigned_count
            remaining_rotations -= assigned_count
            row_passes[row] = pass_index
            row += 1
        queue_start = _compact_queue(queue, queue_start, scan_end, item_rows)
        pass_index += 1


@jit_kernel
def schedule_paulis(
    x_masks: IntArray,
    z_masks: IntArray,
    block_bits: int,
    lane_bits: int,
    tile_dim: int,
    item_rows: IntArray,
    row_passes: IntArray,
) -> None:
    """Fill `item_rows` and `row_passes` for the terms of a Pauli sum, which may run in any order.

    The terms must be sorted by x mask, and `item_rows` must start as UNSCHEDULED.
    """
    scratch = np.empty((2, _BASIS_CAPACITY), np.int64)
    tile_basis = scratch[0]
    table_basis = scratch[1]
    max_table_rank = get_max_table_rank(block_bits)
    row = pass_index = assigned_count = 0
    while assigned_count < len(x_masks):
        tile_rank = _initialize_tile_basis(tile_basis, tile_dim)
        first_row = row
        for item in range(len(x_masks)):
            if item_rows[item] != UNSCHEDULED or row - first_row == _MAX_ROWS_PER_PASS:
                continue
            new_rank = extend_basis(tile_basis, tile_rank, x_masks[item] >> lane_bits)
            if new_rank > tile_dim:
                continue
            tile_rank = new_rank
            table_rank = 0
            other = item
            while other < len(x_masks) and x_masks[other] == x_masks[item]:
                if item_rows[other] == UNSCHEDULED:
                    new_rank = extend_basis(table_basis, table_rank, z_masks[other] >> lane_bits)
                    if new_rank <= max_table_rank:
                        table_rank = new_rank
                        item_rows[other] = row
                        assigned_count += 1
                other += 1
            row_passes[row] = pass_index
            row += 1
        pass_index += 1
