"""Kernel programs: scheduled and encoded passes, which can be run repeatedly with new angles."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ketlab.engine.dense.buffers import allocate_aligned, scratch_arrays
from ketlab.engine.dense.kernels import table_format
from ketlab.engine.dense.kernels.encode import encode_passes
from ketlab.engine.dense.kernels.execute import BATCH_INCREMENT, run_passes
from ketlab.jit.decorators import VECTOR_BYTES, BoolArray, DoubleArray, IntArray, RealArray
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.deadlines import ProgressMonitor
from ketlab.runtime.parallel import parallel_map, split_range

# Two tiles take half of the L2 cache, which is typically 1 MiB with AVX-512, else 512 KiB.
TILE_BYTES = 1 << (18 if VECTOR_BYTES == 64 else 17)
# A cost is the number of bytes swept, summed over rows. A slice is one call into the kernel: long
# enough to amortize the call, and short enough that a cancellation is noticed promptly.
_SLICE_COST_BYTES = 1 << 29
_MIN_PARALLEL_COST_BYTES = 1 << 24
_PASS_OVERHEAD_ROWS = 4  # the fixed cost of a pass, as an equivalent number of rows


@dataclass(frozen=True)
class TileGeometry:
    """The memory layout for one precision: 2^lane_bits lanes, and tiles of 2^tile_dim blocks."""

    dtype: type[np.floating[Any]]
    lane_bits: int
    tile_dim: int

    @classmethod
    def from_precision(cls, precision: str) -> "TileGeometry":
        """Return this CPU's geometry for `precision`, "complex64" or "complex128"."""
        dtype = np.float32 if precision == "complex64" else np.float64
        lane_count = VECTOR_BYTES // np.dtype(dtype).itemsize
        blocks_per_tile = TILE_BYTES // (2 * VECTOR_BYTES)
        return cls(dtype, lane_count.bit_length() - 1, blocks_per_tile.bit_length() - 1)

    def get_block_bits(self, n_bits: int) -> int:
        """Return log2 of the number of blocks in a state of `n_bits` stored bits."""
        return max(n_bits - self.lane_bits, 0)

    def get_state_size(self, n_bits: int) -> int:
        """Return the number of reals in a state of `n_bits` stored bits: at least one block."""
        return 2 << max(n_bits, self.lane_bits)

    def allocate_state(self, n_bits: int) -> RealArray:
        """Return an uninitialized state of `n_bits` stored bits."""
        return allocate_aligned(self.get_state_size(n_bits), self.dtype)

    def get_scratch_arrays(
        self, tables_size: int, sums_size: int
    ) -> tuple[RealArray, DoubleArray, DoubleArray]:
        """Return this thread's `tables`, `sums` and `staging` arguments for `run_passes`."""
        staging_size = 2 << (self.lane_bits + table_format.MAX_TABLE_RANK)
        return (
            scratch_arrays.get_array("tables", tables_size, self.dtype),
            scratch_arrays.get_array("sums", sums_size, np.float64),
            scratch_arrays.get_array("staging", staging_size, np.float64),
        )


@dataclass(frozen=True)
class ItemSchedule:
    """Parallel arrays, with one element per scheduled item. Rows run in ascending order."""

    items: IntArray  # the item's index in the masks, values and overlaps
    rows: IntArray
    slot_keys: IntArray  # orders a row's rotations; equal for those that share an x mask
    passes: IntArray
    kinds: IntArray  # the kind of the item's row
    block_bits: IntArray  # the state's block bits after the item's pass


class _PassGroup(NamedTuple):
    """The passes of one `parallel_map` call: one pass of many tiles, or many passes of one tile."""

    passes: IntArray
    tile_count: int
    cost: int


def _find_run_bounds(keys: IntArray) -> IntArray:
    """Return the start of each run of equal `keys`, followed by the end of the last run."""
    changes = (keys[1:] != keys[:-1]).nonzero()[0] + 1
    return np.concatenate(([0], changes, [len(keys)]))


def _count_slices(cost: int, context: ExecutionContext) -> int:
    if cost < _MIN_PARALLEL_COST_BYTES:
        return 1
    return max(cost // _SLICE_COST_BYTES, context.settings.thread_count)


def _group_passes(passes: IntArray) -> list[_PassGroup]:
    """Merge consecutive single-tile passes, until each group reaches the cost of a slice."""
    groups: list[_PassGroup] = []
    group_start = 0
    leading_columns = passes[:, : table_format.END_ROW + 1].tolist()
    for index, (block_bits, _, tile_dim, first_row, end_row) in enumerate(leading_columns):
        cost = ((end_row - first_row + _PASS_OVERHEAD_ROWS) * 2 * VECTOR_BYTES) << block_bits
        tile_count = 1 << (block_bits - tile_dim)
        is_last_group_open = (
            groups and groups[-1].tile_count == 1 and groups[-1].cost < _SLICE_COST_BYTES
        )
        if tile_count == 1 and is_last_group_open:
            cost += groups.pop().cost
        else:
            group_start = index
        groups.append(_PassGroup(passes[group_start : index + 1], tile_count, cost))
    return groups


class KernelProgram:
    """The encoded records of a schedule, and the methods that run them on the thread pool."""

    def __init__(
        self,
        geometry: TileGeometry,
        x_masks: IntArray,
        z_masks: IntArray,
        schedule: ItemSchedule,
        mode: int,
        initial_block_bits: int,
        is_scaling: BoolArray | None = None,
    ) -> None:
        """Encode `schedule` for a state that starts with 2^initial_block_bits blocks.

        `mode` is PAIRED or 0. `is_scaling` marks the items with x = 0 that are scalings.
        """
        self.geometry = geometry
        self.mode = mode
        self._item_count = len(x_masks)
        self._groups: list[_PassGroup] = []
        if not len(schedule.items):
            return

        # A row's sections are: 0, the items in its table; 1, cross-block rotations; 2, in-block.
        scheduled_x = x_masks[schedule.items]
        is_rotation = (schedule.kinds == table_format.ROTATION) & (scheduled_x != 0)
        is_in_block = (scheduled_x >> geometry.lane_bits) == 0
        sections = is_rotation * (1 + is_in_block)
        order = np.lexsort((schedule.slot_keys, schedule.rows * 3 + sections))
        items = schedule.items[order]
        x_masks = x_masks[items]
        z_masks = z_masks[items]

        row_bounds = _find_run_bounds(schedule.rows[order])
        row_starts = row_bounds[:-1]
        first_in_row = order[row_starts]  # the position in `schedule` of each row's first item
        table_item_counts = np.add.reduceat(sections[order] == 0, row_starts)
        rows = np.zeros((len(row_starts), table_format.ROW_SIZE), np.int64)
        rows[:, table_format.KIND] = schedule.kinds[first_in_row]
        rows[:, table_format.FIRST_ITEM] = row_starts
        rows[:, table_format.FIRST_ROTATION] = row_starts + table_item_counts
        rows[:, table_format.END_ITEM] = row_bounds[1:]

        pass_bounds = _find_run_bounds(schedule.passes[first_in_row])
        pass_starts = pass_bounds[:-1]
        block_bits = schedule.block_bits[first_in_row[pass_starts]]
        passes = np.zeros((len(pass_starts), table_format.PASS_SIZE), np.int64)
        passes[:, table_format.FIRST_ROW] = pass_starts
        passes[:, table_format.END_ROW] = pass_bounds[1:]
        passes[:, table_format.BLOCK_BITS] = block_bits
        passes[0, table_format.INITIAL_BLOCK_BITS] = initial_block_bits
        passes[1:, table_format.INITIAL_BLOCK_BITS] = block_bits[:-1]

        codes = np.empty(len(items), np.int64)
        encode_passes(x_masks, z_masks, geometry.lane_bits, geometry.tile_dim, passes, rows, codes)
        flags = np.bitwise_count(x_masks & z_masks) & 1
        if is_scaling is not None:
            flags |= is_scaling[items]
        self._rows = rows
        self._items = np.array((items, codes, flags)).T.copy()
        size_columns = [table_format.TABLES_SIZE, table_format.SUMS_SIZE]
        self._scratch_sizes = passes[:, size_columns].max(axis=0).tolist()
        self._groups = _group_passes(passes)

    @property
    def cost(self) -> int:
        """The bytes swept by one run, summed over rows."""
        return sum(group.cost for group in self._groups)

    @property
    def records(self) -> tuple[IntArray, IntArray, IntArray]:
        """The pass, row and item records, for a kernel that runs the whole program itself."""
        if not self._groups:
            return (np.zeros((0, table_format.PASS_SIZE), np.int64),) * 3
        return np.concatenate([group.passes for group in self._groups]), self._rows, self._items

    def run_passes(
        self,
        state: RealArray,
        other: RealArray,
        values: DoubleArray,
        context: ExecutionContext,
        progress_label: str | None = None,
    ) -> DoubleArray:
        """Run with the angles or weights `values`. Return each item's overlap: (real, imaginary).

        Only a paired program uses `other`. Progress is reported only with a `progress_label`.
        """
        overlaps = np.zeros((self._item_count, 2))
        total_cost = self.cost
        completed_cost = 0
        monitor = ProgressMonitor(context, progress_label or "", "Use fewer wires or gates")

        def report_progress(group_cost: int, fraction: float) -> None:
            monitor.report_progress((completed_cost + group_cost * fraction) / total_cost)

        for passes, tile_count, cost in self._groups:
            run_tiles = partial(self._run_slice, state, other, values, 1, passes)
            slice_bits = (_count_slices(cost, context) - 1).bit_length()
            tile_ranges = split_range(tile_count, max(1, tile_count >> slice_bits))
            on_progress = partial(report_progress, cost) if progress_label else None
            for slice_overlaps in parallel_map(run_tiles, tile_ranges, context, on_progress):
                if len(slice_overlaps):
                    overlaps += slice_overlaps
            completed_cost += cost
        return overlaps

    def run_batch(
        self, states: RealArray, values: DoubleArray, context: ExecutionContext
    ) -> DoubleArray:
        """Run on each `states[k]` with `values[k]`, and return the real parts of the overlaps."""
        if len(states) == 1:
            return self.run_passes(states[0], states[0], values[0], context)[None, :, 0]
        overlaps = np.zeros((len(states), self._item_count))

        def run_states(passes: IntArray, tile_count: int, bounds: tuple[int, int]) -> None:
            span = slice(*bounds)
            batch = states[span].ravel()
            batch_size = len(states[span])
            batch_overlaps = self._run_slice(
                batch, batch, values[span].ravel(), batch_size, passes, (0, tile_count)
            )
            if len(batch_overlaps):
                overlaps[span] += batch_overlaps[:, 0].reshape(batch_size, -1)

        for passes, tile_count, cost in self._groups:
            slice_count = _count_slices(cost * len(states), context)
            states_per_slice = -(-len(states) // slice_count)  # rounded up
            state_ranges = split_range(len(states), states_per_slice)
            parallel_map(partial(run_states, passes, tile_count), state_ranges, context)
        return overlaps

    def _run_slice(
        self,
        states: RealArray,
        others: RealArray,
        values: DoubleArray,
        batch_size: int,
        passes: IntArray,
        tile_range: tuple[int, int],
    ) -> DoubleArray:
        """Call the kernel once. The result is empty if the program has no OVERLAP rows."""
        tables_size, sums_size = self._scratch_sizes
        overlaps = np.zeros((batch_size * self._item_count if sums_size else 0, 2))
        mode = self.mode + BATCH_INCREMENT * (batch_size - 1)
        run_passes(
            states, others, mode, passes, *tile_range, self._rows, self._items, values, overlaps,
            *self.geometry.get_scratch_arrays(tables_size, sums_size),
        )  # fmt: skip
        return overlaps
