"""Schedule a lowered circuit, and compute its final state with the kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from ketlab.engine.dense.buffers import acquire_buffer
from ketlab.engine.dense.kernels.gf2 import map_masks
from ketlab.engine.dense.kernels.swizzle import X_TO_ADDRESS, Z_TO_ADDRESS
from ketlab.engine.dense.lowering import MAX_BITS, ParityFrame, RotationProgram
from ketlab.engine.dense.program import TileGeometry
from ketlab.engine.dense.scheduling import ScheduledCircuit
from ketlab.engine.dense.state import StateVector
from ketlab.jit.decorators import IntArray
from ketlab.runtime.context import ExecutionContext

ObservedPaulis: TypeAlias = Sequence[tuple[int, int]] | None
"""The (x, z) masks of every Pauli that will be read. None keeps all items, as scalings require."""


def schedule_program(
    program: RotationProgram,
    observed_paulis: ObservedPaulis,
    geometry: TileGeometry,
    *,
    reversible: bool = False,
) -> ScheduledCircuit:
    """Schedule the items of `program` that affect `observed_paulis`.

    `reversible` allows a backward program, and applies only if `observed_paulis` is not None.
    """
    x_masks = np.array(program.x_masks, np.int64)
    z_masks = np.array(program.z_masks, np.int64)
    if observed_paulis is not None:
        observed_masks = np.array(observed_paulis, np.int64).reshape(-1, 2).T.copy()
        return ScheduledCircuit(geometry, x_masks, z_masks, observed_masks, reversible=reversible)
    is_scaling = np.zeros(len(x_masks), np.bool_)
    is_scaling[list(program.scaling_indices)] = True
    return ScheduledCircuit(geometry, x_masks, z_masks, None, is_scaling)


def map_frame(frame: ParityFrame, x_images: IntArray, z_images: IntArray) -> ParityFrame:
    """Return `frame` with bit k of each x mask sent to `x_images[k]`, and likewise for z."""

    def map_list(images: IntArray, masks: list[int]) -> list[int]:
        return list(map_masks(images, np.array(masks, np.int64)).tolist())

    # The unallocated directions of an x mask do not fit in int64, and stay unchanged.
    stored_mask = (1 << MAX_BITS) - 1
    stored_x_masks = map_list(x_images, [x & stored_mask for x in frame.x])
    x_masks = [
        (x & ~stored_mask) ^ stored_x for x, stored_x in zip(frame.x, stored_x_masks, strict=True)
    ]
    return ParityFrame(x_masks, map_list(z_images, frame.z))


@contextmanager
def compute_final_state(
    program: RotationProgram,
    observed_paulis: ObservedPaulis,
    precision: str,
    context: ExecutionContext,
) -> Iterator[StateVector]:
    """Run `program` on |0…0⟩ and yield the state, which is valid only in the `with` statement."""
    geometry = TileGeometry.from_precision(precision)
    scheduled = schedule_program(program, observed_paulis, geometry)
    # The stored bits are reordered, and then swizzled.
    x_images = map_masks(X_TO_ADDRESS, scheduled.bit_images)
    frame = map_frame(program.frame, x_images, map_masks(Z_TO_ADDRESS, scheduled.bit_images))
    with acquire_buffer(geometry.get_state_size(scheduled.n_bits), geometry.dtype) as data:
        angles = np.array(program.weights, np.float64)
        scheduled.run_from_zero_state(data, angles, context, "Simulating")
        yield StateVector(data, scheduled.n_bits, frame, precision, context, program.global_phase)
