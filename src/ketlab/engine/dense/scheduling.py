"""Schedule a circuit's items, or the terms of a Pauli sum, into kernel programs."""

from functools import cached_property

import numpy as np

from ketlab.engine.dense.kernels import table_format
from ketlab.engine.dense.kernels.bit_ordering import order_bits
from ketlab.engine.dense.kernels.execute import PAIRED
from ketlab.engine.dense.kernels.gf2 import map_masks
from ketlab.engine.dense.kernels.schedule import (
    UNSCHEDULED,
    drop_unobserved_items,
    schedule_paulis,
    schedule_rotations,
)
from ketlab.engine.dense.program import ItemSchedule, KernelProgram, TileGeometry
from ketlab.jit.decorators import BoolArray, DoubleArray, IntArray, RealArray
from ketlab.runtime.context import ExecutionContext


class ScheduledCircuit:
    """A circuit's items, scheduled once from their masks. The program `forward` runs them."""

    def __init__(
        self,
        geometry: TileGeometry,
        x_masks: IntArray,
        z_masks: IntArray,
        observed_masks: IntArray | None,
        is_scaling: BoolArray | None = None,
        initial_bits: int | None = None,
        *,
        reversible: bool = False,
    ) -> None:
        """Schedule the items that affect `observed_masks`, (x masks, z masks), or all if None.

        `forward` continues a state of `initial_bits` stored bits. If that is None, it creates a new
        state in which bit k has moved to `bit_images[k]`. `build_backward_program` requires
        `reversible`, which makes the rotations of each row commute.
        """
        self.geometry = geometry
        self.bit_images = 1 << np.arange(63)
        assignment = np.full((3, len(x_masks)), UNSCHEDULED)
        item_rows, slot_keys, row_passes = assignment
        if observed_masks is not None:
            drop_unobserved_items(x_masks, z_masks, observed_masks, item_rows)
        if initial_bits is None:
            order_bits(x_masks, z_masks, item_rows, self.bit_images)
            x_masks = map_masks(self.bit_images, x_masks)
            z_masks = map_masks(self.bit_images, z_masks)
            initial_bits = 0
        self.x_masks = x_masks
        self.z_masks = z_masks
        self.is_scaling = is_scaling
        self._initial_block_bits = geometry.get_block_bits(initial_bits)
        allow_chaining = not reversible
        schedule_rotations(
            x_masks, z_masks, self._initial_block_bits, geometry.lane_bits, geometry.tile_dim,
            allow_chaining, assignment,
        )  # fmt: skip
        items = (item_rows >= 0).nonzero()[0]
        rows = item_rows[items]
        passes = row_passes[rows]

        # After a pass, the state has every bit that a rotation has flipped so far.
        flipped_bits = np.zeros(passes.max(initial=0) + 1, np.int64)
        np.bitwise_or.at(flipped_bits, passes, x_masks[items])
        cumulative_masks = np.bitwise_or.accumulate(flipped_bits).tolist()
        bit_counts = [max(mask.bit_length(), initial_bits) for mask in cumulative_masks]
        self.n_bits: int = bit_counts[-1]
        pass_block_bits = np.array([geometry.get_block_bits(n_bits) for n_bits in bit_counts])
        self.schedule = ItemSchedule(
            items=items,
            rows=rows,
            slot_keys=slot_keys[items],
            passes=passes,
            kinds=np.full(len(items), table_format.ROTATION),
            block_bits=pass_block_bits[passes],
        )

    @cached_property
    def forward(self) -> KernelProgram:
        """The program that runs the schedule on the CPU."""
        return KernelProgram(
            self.geometry, self.x_masks, self.z_masks, self.schedule, 0, self._initial_block_bits,
            self.is_scaling,
        )  # fmt: skip

    def count_sweeps(self) -> tuple[float, float]:
        """Return the scheduled rotations and phases, each in units of the final state's size."""
        final_block_bits = self.geometry.get_block_bits(self.n_bits)
        relative_sizes = 2.0 ** (self.schedule.block_bits - final_block_bits)
        is_phase = self.x_masks[self.schedule.items] == 0
        return float(relative_sizes[~is_phase].sum()), float(relative_sizes[is_phase].sum())

    def run_from_zero_state(
        self,
        state: RealArray,
        angles: DoubleArray,
        context: ExecutionContext,
        progress_label: str | None = None,
    ) -> None:
        """Overwrite `state` with the result of running the circuit on |0…0⟩."""
        state[: 2 << self.geometry.lane_bits] = 0  # the passes clear the other blocks
        state[0] = 1
        self.forward.run_passes(state, state, angles, context, progress_label)

    def build_backward_program(self, differentiated_items: IntArray) -> KernelProgram:
        """Return a program that undoes the circuit on two states, when run with negated angles.

        It takes the overlap ⟨other|P|state⟩ at each of `differentiated_items`. A row applies its
        phases first, so in reverse they share a row with the rotations of the preceding row.
        """
        item_count = len(self.x_masks)
        forward = self.schedule
        is_differentiated = np.zeros(item_count, np.bool_)
        is_differentiated[differentiated_items] = True
        needs_overlap = is_differentiated[forward.items]

        # Undo the rows back to the first differentiated item. Each such item is listed a second
        # time, for its overlap.
        first_row = forward.rows[needs_overlap].min(initial=item_count)
        undone_positions = np.flatnonzero(forward.rows >= first_row)
        positions = np.concatenate((undone_positions, np.flatnonzero(needs_overlap)))
        items = forward.items[positions]
        passes = forward.passes[positions]
        is_phase = self.x_masks[items] == 0
        is_overlap = np.arange(len(positions)) >= len(undone_positions)

        # A group is one row's phases and the preceding row's rotations, within one pass. Its rows
        # are: the phases' overlaps, the inverse items, then one overlap for each rotation.
        groups = is_phase - forward.rows[positions] - passes
        overlap_rows = np.where(is_phase, 0, 2 + items)
        rows_in_group = np.where(is_overlap, overlap_rows, 1)
        backward = ItemSchedule(
            items=items,
            rows=groups * (item_count + 2) + rows_in_group,
            slot_keys=self.x_masks[items],
            passes=-passes,
            kinds=np.where(is_overlap, table_format.OVERLAP, table_format.ROTATION),
            block_bits=forward.block_bits[positions],
        )
        block_bits = self.geometry.get_block_bits(self.n_bits)
        return KernelProgram(
            self.geometry, self.x_masks, self.z_masks, backward, PAIRED, block_bits
        )


def assign_passes(
    geometry: TileGeometry, n_bits: int, x_masks: IntArray, z_masks: IntArray
) -> IntArray:
    """Return each item's pass over a state of `n_bits` stored bits.

    The items of a pass may run in their original order.
    """
    assignment = np.full((3, len(x_masks)), UNSCHEDULED)
    block_bits = geometry.get_block_bits(n_bits)
    schedule_rotations(
        x_masks, z_masks, block_bits, geometry.lane_bits, geometry.tile_dim, True, assignment
    )
    item_rows, _, row_passes = assignment
    return np.asarray(row_passes[item_rows])


def build_pauli_program(
    geometry: TileGeometry,
    n_bits: int,
    x_masks: IntArray,
    z_masks: IntArray,
    kind: int,
    *,
    paired: bool = False,
) -> KernelProgram:
    """Return a program for the Paulis P(x, z) on a state of `n_bits` stored bits.

    With `kind` OVERLAP it computes each ⟨state|P|state⟩, or ⟨other|P|state⟩ if `paired`. With APPLY
    it adds Σ weight · P · state to `other`.
    """
    term_count = len(x_masks)
    block_bits = geometry.get_block_bits(n_bits)
    items = np.lexsort((z_masks, x_masks))
    rows = np.full(term_count, UNSCHEDULED)
    row_passes = np.empty(term_count, np.int64)
    schedule_paulis(
        x_masks[items], z_masks[items], block_bits, geometry.lane_bits, geometry.tile_dim,
        rows, row_passes,
    )  # fmt: skip
    schedule = ItemSchedule(
        items=items,
        rows=rows,
        slot_keys=x_masks[items],
        passes=row_passes[rows],
        kinds=np.full(term_count, kind),
        block_bits=np.full(term_count, block_bits),
    )
    mode = PAIRED if paired or kind == table_format.APPLY else 0
    return KernelProgram(geometry, x_masks, z_masks, schedule, mode, block_bits)
