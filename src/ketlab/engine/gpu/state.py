"""A state vector in the GPU's memory. It is read there, and only results reach the host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numba import cuda

from ketlab.engine.dense.evolution import ObservedPaulis, map_frame, schedule_program
from ketlab.engine.dense.framed_state import FramedState
from ketlab.engine.dense.lowering import ParityFrame, RotationProgram
from ketlab.engine.gf2 import enumerate_span, row_reduce_gf2
from ketlab.engine.gpu import readout
from ketlab.engine.gpu.device import DeviceArray, allocate_state, launch_kernel
from ketlab.engine.gpu.geometry import DeviceGeometry
from ketlab.engine.gpu.intrinsics import IS_SIMULATED, WARP_SIZE
from ketlab.engine.gpu.program import DeviceProgram
from ketlab.engine.options import TOP_OUTCOME_COUNT
from ketlab.engine.results import NOISE_FLOOR, Amplitudes, Distribution, DistributionSummary
from ketlab.jit.decorators import DoubleArray, IntArray
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.parallel import split_range

# log2 of the threads that fill the GPU. A distribution with more outcomes is summarized there.
_GRID_BITS = 3 if IS_SIMULATED else 17
_SLICE_SIZE = 1 << 20  # the indices copied to the GPU at a time


@dataclass
class DeviceStateVector(FramedState):
    """2^n_bits amplitudes on the GPU. An amplitude's address is its index."""

    data: DeviceArray
    n_bits: int
    frame: ParityFrame
    precision: str
    context: ExecutionContext
    global_phase: complex = 1

    def _iterate_slices(self, count: int) -> Iterator[slice]:
        for bounds in split_range(count, _SLICE_SIZE):
            self.context.check_deadline()
            yield slice(*bounds)

    def read_stored_amplitudes(self, addresses: IntArray) -> Amplitudes:
        """Return the unnormalized amplitudes at `addresses`, and 0 for those beyond the state."""
        is_stored = (addresses >> self.n_bits) == 0
        indices = (addresses * is_stored).astype(np.int64).ravel()
        amplitudes = np.empty(len(indices), np.complex128)
        for span in self._iterate_slices(len(indices)):
            count = span.stop - span.start
            result = cuda.device_array(count, np.complex128)
            device_indices = cuda.to_device(indices[span])
            launch_kernel(readout.gather_amplitudes, count, self.data, device_indices, result)
            result.copy_to_host(amplitudes[span])
        return np.asarray(amplitudes.reshape(addresses.shape) * is_stored)

    def _summarize_tables(
        self, entry_masks: list[int], table_masks: list[int], null_masks: list[int], floor: float
    ) -> DoubleArray:
        """Return the `summaries` of `readout.summarize_tables` for the spans of the three bases."""
        spans = [enumerate_span(masks) for masks in (table_masks, entry_masks, null_masks)]
        summaries = cuda.to_device(np.zeros((3, len(spans[0]))))
        launch_kernel(
            readout.summarize_tables, WARP_SIZE * len(spans[0]),
            self.data, *map(cuda.to_device, spans), floor, summaries,
        )  # fmt: skip
        return np.asarray(summaries.copy_to_host())

    @property
    def _chunk_bits(self) -> int:
        """log2 of the amplitudes for each cumulative weight, which one draw may have to scan."""
        return max(self.n_bits - _GRID_BITS, min(self.n_bits, _GRID_BITS // 2))

    @cached_property
    def _cumulative_weights(self) -> DoubleArray:
        masks = [1 << bit for bit in range(self.n_bits)]
        chunk_bits = self._chunk_bits
        summaries = self._summarize_tables(masks[:chunk_bits], masks[chunk_bits:], [], 0.0)
        return np.concatenate(([0], summaries[readout.TOTAL].cumsum()))

    def _find_addresses(self, draws: DoubleArray) -> IntArray:
        chunks = self._cumulative_weights.searchsorted(draws, side="right") - 1
        residuals = draws - self._cumulative_weights[chunks]
        addresses = chunks << self._chunk_bits
        for span in self._iterate_slices(len(draws)):
            indices = cuda.to_device(addresses[span])
            launch_kernel(
                readout.locate_draws, span.stop - span.start,
                self.data, 1 << self._chunk_bits, indices, cuda.to_device(residuals[span]),
            )  # fmt: skip
            indices.copy_to_host(addresses[span])
        return addresses

    def _compute_overlaps(self, x_masks: IntArray, z_masks: IntArray) -> DoubleArray:
        geometry = DeviceGeometry.from_precision(self.precision)
        is_overlap = np.ones(len(x_masks), np.bool_)
        program = DeviceProgram.from_items(
            geometry, self.n_bits, (x_masks, z_masks), is_overlap, self.context
        )
        return program.run_passes(self.data, np.empty(0), self.context)

    def _sum_cosets(self, indices: IntArray, null_masks: list[int]) -> DoubleArray:
        """Return the total weight at each of `indices` XOR the span of `null_masks`."""
        # Threads share a coset until they fill the GPU. Its lowest masks coalesce their loads.
        shared_bits = max(_GRID_BITS + 1 - len(indices).bit_length(), 0)
        shared_offsets = enumerate_span(null_masks[:shared_bits])
        indices = (indices[:, None] ^ shared_offsets).ravel()
        offsets = cuda.to_device(enumerate_span(null_masks[shared_bits:]))
        weights = np.empty(len(indices))
        for span in self._iterate_slices(len(indices)):
            count = span.stop - span.start
            result = cuda.device_array(count, np.float64)
            device_indices = cuda.to_device(indices[span])
            launch_kernel(readout.sum_cosets, count, self.data, device_indices, offsets, result)
            result.copy_to_host(weights[span])
        return np.asarray(weights.reshape(-1, len(shared_offsets)).sum(axis=1))

    def _summarize_distribution(
        self, pivot_masks: list[int], null_masks: list[int]
    ) -> DistributionSummary:
        """Return the summary of a distribution, copying only the tables with the top outcomes."""
        noise_floor = NOISE_FLOOR[self.precision]
        entry_bits = max(len(pivot_masks) - _GRID_BITS, _GRID_BITS // 3)
        entry_masks, table_masks = pivot_masks[:entry_bits], pivot_masks[entry_bits:]
        summaries = self._summarize_tables(entry_masks, table_masks, null_masks, noise_floor)
        top_tables = np.argsort(-summaries[readout.MAXIMUM], kind="stable")[:TOP_OUTCOME_COUNT]
        indices = enumerate_span(table_masks)[top_tables, None] ^ enumerate_span(entry_masks)
        weights = self._sum_cosets(indices.ravel(), null_masks).reshape(indices.shape)
        top_entries = [
            entry
            for table, row in zip(top_tables.tolist(), weights, strict=True)
            for entry in DistributionSummary.from_weights(
                row, table << entry_bits, noise_floor
            ).top_entries
        ]
        total, nonzero_count = summaries[[readout.TOTAL, readout.NONZERO_COUNT]].sum(axis=1)
        return DistributionSummary(float(total), int(nonzero_count), top_entries)

    def compute_distribution(self, wires: Sequence[int], *, keep_weights: bool) -> Distribution:
        """Return the distribution of `wires`; only its likeliest outcomes unless `keep_weights`."""
        images, base_outcome = self._get_outcome_map(wires)
        pivots, _ = row_reduce_gf2(images)
        pivot_masks = [1 << bit for bit in pivots]
        null_masks = self._compute_null_space(wires)
        weights = None
        if keep_weights or len(pivots) <= _GRID_BITS:
            weights = self._sum_cosets(enumerate_span(pivot_masks), null_masks)
            summary = DistributionSummary.from_weights(weights, 0, NOISE_FLOOR[self.precision])
        else:
            summary = self._summarize_distribution(pivot_masks, null_masks)
        columns = [images[bit] for bit in pivots]
        kept_weights = weights if keep_weights else None
        return Distribution.from_summaries(
            len(wires), columns, base_outcome, kept_weights, [summary]
        )


@contextmanager
def compute_device_state(
    program: RotationProgram,
    observed_paulis: ObservedPaulis,
    precision: str,
    context: ExecutionContext,
) -> Iterator[DeviceStateVector]:
    """Run `program` on |0…0⟩ and yield the state, which is valid only in the `with` statement."""
    geometry = DeviceGeometry.from_precision(precision)
    scheduled = schedule_program(program, observed_paulis, geometry.to_tile_geometry())
    frame = map_frame(program.frame, scheduled.bit_images, scheduled.bit_images)
    n_bits = scheduled.n_bits
    with allocate_state(geometry, n_bits, context) as data:
        angles = np.array(program.weights, np.float64)
        forward = DeviceProgram.from_circuit(geometry, scheduled, context)
        forward.run_passes(data, angles, context, "Simulating")
        yield DeviceStateVector(data, n_bits, frame, precision, context, program.global_phase)
