"""Energies and adjoint gradients on the GPU.

The ket ψ and the bra λ = Hψ are the two halves of one state with an extra top bit. A rotation then
applies to both at once, and ⟨λ|P|ψ⟩ is the expectation of P with an X or a Y on that bit.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numba import cuda

from ketlab.circuit.pauli import Term
from ketlab.engine.cost_model import predict_gpu_seconds
from ketlab.engine.dense.adjoint import AdjointObjective
from ketlab.engine.dense.lowering import RotationProgram
from ketlab.engine.dense.program import TileGeometry
from ketlab.engine.gpu.device import DeviceArray, allocate_state, launch_kernel, wait_for_device
from ketlab.engine.gpu.geometry import DeviceGeometry
from ketlab.engine.gpu.kernels import apply_pauli_sum
from ketlab.engine.gpu.program import SLICE_COST, DeviceProgram
from ketlab.jit.decorators import DoubleArray, IntArray, RealArray
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.parallel import split_range

_NO_OVERLAPS = np.zeros((0, 2))
_STEPS_PER_TERM = 16  # the cost of applying a term, as an equivalent number of steps


class DeviceObjective(AdjointObjective):
    """An objective whose two states are in `states`, on the GPU.

    The evaluation runs interpreted. Its programs receive a ket and a bra on the host, which hold
    no amplitudes and only identify the half of `states` that is meant.
    """

    def __init__(
        self,
        states: DeviceArray,
        rotations: RotationProgram,
        symbols: Sequence[str],
        terms: Sequence[Term],
        precision: str,
        context: ExecutionContext,
    ) -> None:
        self._states = states
        self._device_geometry = DeviceGeometry.from_precision(precision)
        super().__init__(rotations, symbols, terms, precision, context)

    def _get_geometry(self, precision: str) -> TileGeometry:
        return self._device_geometry.to_tile_geometry()

    def _build_programs(
        self, x_masks: IntArray, z_masks: IntArray, symbolic_items: IntArray
    ) -> Sequence[Any]:
        geometry = self._device_geometry
        n_bits = geometry.pad_bits(self._scheduled.n_bits)
        self._bra_bit = 1 << n_bits
        self._is_compiled = False
        self.batch_size = 1
        self._forward = DeviceProgram.from_circuit(geometry, self._scheduled, self._context)
        self.cost = self._forward.cost

        self._term_order = np.argsort(x_masks, kind="stable")
        self._term_masks = [cuda.to_device(masks[self._term_order]) for masks in (x_masks, z_masks)]
        self._term_phases = np.where(np.bitwise_count(x_masks & z_masks) & 1, -1j, 1)
        self._norm = self._build_expectation_program(n_bits, 0)
        self._cross_product = self._build_expectation_program(n_bits + 1, self._bra_bit)
        self._build_backward_program(n_bits, symbolic_items)
        return self._run_forward, self._apply_hamiltonian, self._compute_product, self._run_backward

    def _build_expectation_program(self, n_bits: int, x: int) -> DeviceProgram:
        masks = (np.array([x]), np.array([0]))
        return DeviceProgram.from_items(
            self._device_geometry, n_bits, masks, np.array([True]), self._context
        )

    def _build_backward_program(self, n_bits: int, symbolic_items: IntArray) -> None:
        """Undo the items back to the first symbolic one, each of which follows its overlap."""
        circuit = self._scheduled
        items = circuit.schedule.items
        is_symbolic = np.isin(items, symbolic_items)
        undone_items = items[np.logical_or.accumulate(is_symbolic)]
        items = np.concatenate((items[is_symbolic], undone_items))
        order = np.argsort(-items, kind="stable")
        self._backward_items = items[order]
        is_overlap = order < np.count_nonzero(is_symbolic)
        x_masks = circuit.x_masks[self._backward_items]
        z_masks = circuit.z_masks[self._backward_items] & (self._bra_bit - 1)
        # ⟨Y ⊗ P⟩ = -2 Im⟨λ|P|ψ⟩. With the masks of both factors, P(x, z) is Y ⊗ P for a phase, and
        # its negative for a rotation.
        self._overlap_weights = np.where(x_masks, 0.5, -0.5) * is_overlap
        top_masks = self._bra_bit * is_overlap
        masks = (x_masks | top_masks, z_masks | top_masks)
        self._backward = DeviceProgram.from_items(
            self._device_geometry, n_bits + 1, masks, is_overlap, self._context
        )

    def _run_forward(self, _ket: RealArray, _other: RealArray, angles: DoubleArray) -> DoubleArray:
        self._forward.run_passes(self._states, angles, self._context)
        return _NO_OVERLAPS

    def _apply_hamiltonian(
        self, _ket: RealArray, _bra: RealArray, weights: DoubleArray
    ) -> DoubleArray:
        coefficients = cuda.to_device((weights * self._term_phases)[self._term_order])
        slice_size = SLICE_COST // (_STEPS_PER_TERM * len(weights)) + 1
        for first, end in split_range(self._bra_bit, slice_size):
            launch_kernel(
                apply_pauli_sum, end - first,
                self._states, self._bra_bit, *self._term_masks, coefficients, first, end,
            )  # fmt: skip
            wait_for_device(self._context)
        return _NO_OVERLAPS

    def _compute_product(self, ket: RealArray, other: RealArray, _: DoubleArray) -> DoubleArray:
        """Return the real part of ⟨other|ket⟩ as the overlap of item 0."""
        program, weight = (self._norm, 1.0) if other is ket else (self._cross_product, 0.5)
        overlaps = program.run_passes(self._states, np.empty(0), self._context)
        return np.array([[weight * overlaps[0], 0.0]])

    def _run_backward(self, _ket: RealArray, _bra: RealArray, angles: DoubleArray) -> DoubleArray:
        """Return Im⟨λ|P|ψ⟩ as the imaginary part of each symbolic item's overlap."""
        items = self._backward_items
        expectations = self._backward.run_passes(self._states, angles[items], self._context)
        overlaps = np.zeros((len(angles), 2))
        overlaps[:, 1] = np.bincount(items, self._overlap_weights * expectations, len(angles))
        return overlaps

    def _allocate_arrays(self) -> Sequence[RealArray]:
        return [np.zeros(1) for _ in range(5)]

    def predict_seconds(self, precision: str) -> float:
        """Return the predicted time of the circuit's run in one evaluation."""
        return predict_gpu_seconds(self._count_sweeps(), self._scheduled.n_bits, precision)


@contextmanager
def open_device_objective(
    rotations: RotationProgram,
    symbols: Sequence[str],
    terms: Sequence[Term],
    precision: str,
    context: ExecutionContext,
) -> Iterator[DeviceObjective]:
    """Yield an objective on the GPU, which is valid only in the `with` statement."""
    geometry = DeviceGeometry.from_precision(precision)
    with allocate_state(geometry, geometry.pad_bits(rotations.n_bits) + 1, context) as states:
        yield DeviceObjective(states, rotations, symbols, terms, precision, context)
