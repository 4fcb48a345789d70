"""Device programs: encoded passes in the GPU's memory, which can be run with new angles."""

import numpy as np
from numba import cuda
from numpy.typing import NDArray

from ketlab.engine.dense.scheduling import ScheduledCircuit, assign_passes
from ketlab.engine.gpu import kernels, records
from ketlab.engine.gpu.device import DeviceArray, launch_kernel, wait_for_device
from ketlab.engine.gpu.encoding import EncodedPass, ProgramEncoder
from ketlab.engine.gpu.geometry import DeviceGeometry
from ketlab.jit.decorators import BoolArray, DoubleArray, IntArray
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.deadlines import ProgressMonitor
from ketlab.runtime.parallel import split_range

# A cost is a number of steps times a number of amplitudes. A slice ends with a deadline check.
SLICE_COST = 1 << 39
_PASS_OVERHEAD_STEPS = 24  # the memory traffic of a pass, as an equivalent number of steps


def _upload_records(values: object, column_count: int) -> DeviceArray:
    """Copy integer records to the GPU, followed by a record of zeros: there may be no others."""
    array = np.array(values, np.int64).reshape(-1, column_count)
    return cuda.to_device(np.concatenate((array, np.zeros((1, column_count), np.int64))))


def _get_pass_cost(encoded_pass: EncodedPass) -> int:
    return (encoded_pass.step_count + _PASS_OVERHEAD_STEPS) << encoded_pass.n_bits


class DeviceProgram:
    """The records of a schedule on the GPU, and the method that runs them."""

    def __init__(
        self,
        geometry: DeviceGeometry,
        encoder: ProgramEncoder,
        masks: tuple[IntArray, IntArray],
        initial_count: int,
        is_scaling: BoolArray | None = None,
    ) -> None:
        """Upload the records for a state of `initial_count` amplitudes, or for |0…0⟩ if it is 0."""
        self._geometry = geometry
        self._passes = encoder.passes
        self._is_read_only = encoder.is_read_only
        self._initial_count = initial_count
        self._item_count = len(masks[0])
        self._step_items = np.array(encoder.step_items, np.int64)
        self._overlap_items = np.array(encoder.overlap_items, np.int64)
        self._diagonal_items, codes = np.array(encoder.diagonals, np.int64).reshape(-1, 2).T
        self._is_scaling = None if is_scaling is None else is_scaling[self._diagonal_items]

        # An overlap step sums over pairs of amplitudes, so it weights each pair twice.
        steps = np.array(encoder.steps, np.int64).reshape(-1, records.STEP_SIZE)
        self._is_overlap_step = steps[:, records.KIND] == records.OVERLAP
        x_masks, z_masks = (column[self._overlap_items] for column in masks)
        is_imaginary = np.bitwise_count(x_masks & z_masks) & 1
        self._overlap_factors = np.where(x_masks, 2, 1) * np.where(is_imaginary, 1j, 1)

        self._rows = cuda.to_device(encoder.build_row_records())
        self._steps = _upload_records(steps, records.STEP_SIZE)
        self._table_records = _upload_records(encoder.tables, records.ENTRY_COUNT + 1)
        self._codes = cuda.to_device(np.append(codes, 0))
        table_count = max(1, *(len(encoded_pass.tables) for encoded_pass in self._passes))
        self._tables = cuda.device_array(2 * records.TABLE_SIZE * table_count, geometry.dtype)

    @classmethod
    def from_circuit(
        cls, geometry: DeviceGeometry, circuit: ScheduledCircuit, context: ExecutionContext
    ) -> "DeviceProgram":
        """Return the program that overwrites a state with the result of `circuit` on |0…0⟩."""
        masks = (circuit.x_masks, circuit.z_masks)
        is_overlap = np.zeros(len(circuit.x_masks), np.bool_)
        schedule = circuit.schedule
        encoder = ProgramEncoder(
            geometry, masks, is_overlap, schedule.items, schedule.passes, 0, context
        )
        return cls(geometry, encoder, masks, 0, circuit.is_scaling)

    @classmethod
    def from_items(
        cls,
        geometry: DeviceGeometry,
        n_bits: int,
        masks: tuple[IntArray, IntArray],
        is_overlap: BoolArray,
        context: ExecutionContext,
    ) -> "DeviceProgram":
        """Return the program that runs rotations, phases and overlaps on an existing state."""
        x_masks, z_masks = masks
        items = np.arange(len(x_masks))
        if is_overlap.all():  # any order is valid
            items = np.argsort(x_masks, kind="stable")
            z_masks = np.zeros_like(z_masks)
        n_bits = geometry.pad_bits(n_bits)
        passes = assign_passes(geometry.to_tile_geometry(), n_bits, x_masks[items], z_masks[items])
        encoder = ProgramEncoder(geometry, masks, is_overlap, items, passes, n_bits, context)
        return cls(geometry, encoder, masks, 1 << n_bits)

    @property
    def cost(self) -> int:
        """The steps of one run, each weighted by the size of the state."""
        return sum(map(_get_pass_cost, self._passes))

    def _compute_step_factors(self, values: DoubleArray) -> NDArray[np.floating]:
        factors = np.zeros(len(self._step_items) + 1, np.complex128)
        if len(values):
            factors[:-1] = np.exp(0.5j * values[self._step_items])
        factors[:-1][self._is_overlap_step] = self._overlap_factors
        return factors.view(np.float64).astype(self._geometry.dtype)

    def _compute_diagonal_factors(self, values: DoubleArray) -> NDArray[np.complex128]:
        """Return each diagonal item's factor at even parity and at odd parity."""
        weights = values[self._diagonal_items, None]
        factors = np.exp(weights * [-0.5j, 0.5j])
        if self._is_scaling is not None:  # a scaling's sign bit selects the parity
            scalings = np.where(np.signbit(weights) == [True, False], abs(weights), 1)
            factors = np.where(self._is_scaling[:, None], scalings, factors)
        return np.concatenate((factors, np.ones((1, 2))))

    def run_passes(
        self,
        state: DeviceArray,
        values: DoubleArray,
        context: ExecutionContext,
        progress_label: str | None = None,
    ) -> DoubleArray:
        """Run with the angles or weights `values`. Return ⟨state|P|state⟩ at each overlap item."""
        geometry = self._geometry
        step_factors = cuda.to_device(self._compute_step_factors(values))
        diagonal_factors = cuda.to_device(self._compute_diagonal_factors(values))
        sums = cuda.to_device(np.zeros((kernels.SUM_COPIES, len(self._overlap_items) + 1)))
        thread_count = 1 << (geometry.tile_bits - records.REGISTER_BITS)
        tile_bytes = np.dtype(geometry.dtype).itemsize << (geometry.tile_bits + 1)
        run_pass = kernels.PASS_KERNELS[geometry.dtype]
        monitor = ProgressMonitor(context, progress_label or "", "Use fewer wires or gates")
        total_cost = self.cost
        started_cost = checked_cost = 0
        written_count = self._initial_count
        for encoded_pass in self._passes:
            rows, tables, pivot_mask, n_bits, _ = encoded_pass
            launch_kernel(
                kernels.fill_tables, len(tables) * records.TABLE_SIZE, self._tables,
                self._table_records, self._codes, diagonal_factors, tables.start, len(tables),
            )  # fmt: skip
            tile_count = 1 << (n_bits - geometry.tile_bits)
            tile_cost = _get_pass_cost(encoded_pass) // tile_count
            for first_tile, end_tile in split_range(tile_count, SLICE_COST // tile_cost + 1):
                run_pass[end_tile - first_tile, thread_count, 0, tile_bytes](
                    state, self._rows, self._steps, step_factors, self._tables, sums, rows.start,
                    rows.stop, pivot_mask, first_tile, written_count, self._is_read_only,
                )  # fmt: skip
                started_cost += tile_cost * (end_tile - first_tile)
                if started_cost - checked_cost >= SLICE_COST:
                    checked_cost = started_cost
                    wait_for_device(context)
                    if progress_label:
                        monitor.report_progress(started_cost / total_cost)
            written_count = 1 << n_bits
        wait_for_device(context)
        overlaps = np.zeros(self._item_count)
        overlaps[self._overlap_items] = sums.copy_to_host().sum(axis=0)[:-1]
        return overlaps
