"""A state vector in the kernels' memory layout, read through a frame from addresses to wires."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ketlab.engine.dense import sampling
from ketlab.engine.dense.framed_state import FramedState
from ketlab.engine.dense.kernels import readout
from ketlab.engine.dense.kernels.gf2 import map_masks
from ketlab.engine.dense.kernels.swizzle import X_TO_INDEX, Z_TO_INDEX
from ketlab.engine.dense.kernels.table_format import OVERLAP
from ketlab.engine.dense.lowering import ParityFrame
from ketlab.engine.dense.program import TileGeometry
from ketlab.engine.dense.scheduling import build_pauli_program
from ketlab.engine.gf2 import combine_columns, enumerate_span, row_reduce_gf2
from ketlab.engine.results import (
    NOISE_FLOOR,
    Amplitudes,
    Distribution,
    DistributionSummary,
)
from ketlab.jit.decorators import DoubleArray, IntArray, RealArray
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.parallel import parallel_map, split_range

_SLICE_BITS = 21  # log2 of the amplitudes read between checks for cancellation
_TABLE_BITS = 16  # log2 of the outcomes summed at a time, so that their table stays in the cache
_COPY_SLICE_BLOCKS = 1 << 15


@dataclass
class StateVector(FramedState):
    """2^n_bits amplitudes in blocks, not necessarily normalized. `frame` acts on addresses."""

    data: RealArray
    n_bits: int
    frame: ParityFrame
    precision: str
    context: ExecutionContext
    global_phase: complex = 1

    @classmethod
    def from_amplitudes(
        cls,
        amplitudes: Amplitudes,
        wires: Sequence[int],
        n_wires: int,
        precision: str,
        context: ExecutionContext,
    ) -> "StateVector":
        """Copy another simulator's `amplitudes` over `wires`, the first wire most significant."""
        geometry = TileGeometry.from_precision(precision)
        frame = ParityFrame.create_zero_state(n_wires)
        for bit, wire in enumerate(reversed(wires)):
            frame.x[wire] = frame.z[wire] = 1 << bit
        data = geometry.allocate_state(len(wires))
        blocks = data.reshape(-1, 2, 1 << geometry.lane_bits)
        blocks[0] = 0  # a small state does not fill its block
        source = amplitudes.reshape(len(blocks), -1)
        lanes = slice(source.shape[1])

        def copy_blocks(bounds: tuple[int, int]) -> None:
            span = slice(*bounds)
            blocks[span, 0, lanes] = source[span].real
            blocks[span, 1, lanes] = source[span].imag

        parallel_map(copy_blocks, split_range(len(blocks), _COPY_SLICE_BLOCKS), context)
        return cls(data, len(wires), frame, precision, context)

    @cached_property
    def _geometry(self) -> TileGeometry:
        return TileGeometry.from_precision(self.precision)

    @cached_property
    def _cumulative_weights(self) -> DoubleArray:
        return sampling.compute_cumulative_weights(self.data, self.context)

    def compute_distribution(self, wires: Sequence[int], *, keep_weights: bool) -> Distribution:
        """Return the distribution of `wires`; only its likeliest outcomes unless `keep` is set."""
        images, base_outcome = self._get_outcome_map(wires)
        pivots, coordinates = row_reduce_gf2(images)
        # An outcome has one coordinate per pivot. The low coordinates select an entry of a table
        # of weights, and the others select the table.
        entry_bits = min(len(pivots), _TABLE_BITS)
        table_size = 1 << entry_bits
        table_masks = [1 << bit for bit in pivots[entry_bits:]]
        table_count = 1 << len(table_masks)
        # A step is an address XOR that stays within one table, and the XOR of its entry.
        steps = [
            (
                combine_columns(table_masks, coordinate >> entry_bits, 1 << bit),
                coordinate & (table_size - 1),
            )
            for bit, coordinate in enumerate(coordinates)
            if (1 << bit) not in table_masks
        ]
        inner_steps = np.array([*steps[:_SLICE_BITS], (0, 0)]).T
        prefix_steps = np.bitwise_xor.accumulate(inner_steps, axis=1).copy()
        outer_steps = steps[_SLICE_BITS:]
        slice_addresses = enumerate_span([address for address, _ in outer_steps]).tolist()
        slice_entries = enumerate_span([entry for _, entry in outer_steps]).tolist()
        slice_indices = range(len(slice_addresses))
        noise_floor = NOISE_FLOOR[self.precision]
        weights = np.zeros((table_count, table_size)) if keep_weights else None

        def accumulate_slice(table_index: int, slice_index: int, table: DoubleArray) -> DoubleArray:
            address = combine_columns(table_masks, table_index, slice_addresses[slice_index])
            entry = slice_entries[slice_index]
            readout.accumulate_weights(self.data, address, entry, prefix_steps, table)
            return table

        def summarize_table(table_index: int) -> DistributionSummary:
            table = np.zeros(table_size) if weights is None else weights[table_index]
            for slice_index in slice_indices:
                accumulate_slice(table_index, slice_index, table)
            return DistributionSummary.from_weights(table, table_index << entry_bits, noise_floor)

        if table_count > 1:
            summaries = parallel_map(summarize_table, range(table_count), self.context)
        else:  # threads take slices of the only table
            partial_tables = parallel_map(
                lambda slice_index: accumulate_slice(0, slice_index, np.zeros(table_size)),
                slice_indices,
                self.context,
            )
            weights = np.sum(partial_tables, axis=0)
            summaries = [DistributionSummary.from_weights(weights, 0, noise_floor)]
        columns = [images[bit] for bit in pivots]
        all_weights = weights.ravel() if keep_weights and weights is not None else None
        return Distribution.from_summaries(
            len(wires), columns, base_outcome, all_weights, summaries
        )

    def _find_addresses(self, draws: DoubleArray) -> IntArray:
        return sampling.find_addresses(self.data, self._cumulative_weights, draws, self.context)

    def _compute_overlaps(self, x_masks: IntArray, z_masks: IntArray) -> DoubleArray:
        # A program takes masks on indices, and applies the swizzle itself.
        x_masks = map_masks(X_TO_INDEX, x_masks)
        z_masks = map_masks(Z_TO_INDEX, z_masks) & ((1 << self.n_bits) - 1)
        program = build_pauli_program(self._geometry, self.n_bits, x_masks, z_masks, OVERLAP)
        return program.run_passes(self.data, self.data, np.empty(0), self.context)[:, 0]

    def read_stored_amplitudes(self, addresses: IntArray) -> Amplitudes:
        """Return the unnormalized amplitudes at `addresses`, and 0 for those beyond the state."""
        lane_count = 1 << self._geometry.lane_bits
        is_stored = (addresses >> self.n_bits) == 0
        offsets = (addresses + (addresses & -lane_count)) * is_stored
        amplitudes = np.empty(addresses.shape, np.complex128)
        amplitudes.real = self.data[offsets]
        amplitudes.imag = self.data[offsets + lane_count]
        amplitudes *= is_stored
        return amplitudes
