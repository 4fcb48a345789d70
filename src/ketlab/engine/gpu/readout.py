"""The kernels that read a final state. A weight is a squared modulus, in double precision."""

from typing import Any

from numba import cuda

from ketlab.engine.gpu.intrinsics import (
    WARP_SIZE,
    jit_device_function,
    jit_device_kernel,
    load_pair,
    sum_over_warp,
)

# Rows of the `summaries` of `summarize_tables`.
TOTAL, NONZERO_COUNT, MAXIMUM = range(3)


@jit_device_function
def _compute_weight(state: Any, index: int) -> Any:
    re, im = load_pair(state, index)
    return (1.0 * re) * re + (1.0 * im) * im  # the factor converts to float64


@jit_device_function
def _sum_coset(state: Any, index: int, offsets: Any) -> float:
    total = 0.0
    for k in range(len(offsets)):
        total += _compute_weight(state, index ^ offsets[k])
    return total


@jit_device_kernel
def gather_amplitudes(state: Any, indices: Any, amplitudes: Any) -> None:
    """Copy the amplitudes at `indices` to the complex array `amplitudes`."""
    for k in range(cuda.grid(1), len(indices), cuda.gridsize(1)):
        re, im = load_pair(state, indices[k])
        amplitudes[k] = complex(re, im)


@jit_device_kernel
def sum_cosets(state: Any, indices: Any, offsets: Any, weights: Any) -> None:
    """Set `weights[k]` to the total weight at `indices[k]` XOR each of `offsets`."""
    for k in range(cuda.grid(1), len(indices), cuda.gridsize(1)):
        weights[k] = _sum_coset(state, indices[k], offsets)


@jit_device_kernel
def summarize_tables(
    state: Any, tables: Any, entries: Any, offsets: Any, noise_floor: float, summaries: Any
) -> None:
    """Write the total, count and maximum of each table's weights that exceed `noise_floor`.

    A weight is the total at one of `tables`, XOR one of `entries`, XOR each of `offsets`. One warp
    reads each table.
    """
    lane = cuda.grid(1) % WARP_SIZE
    for table in range(cuda.grid(1) // WARP_SIZE, len(tables), cuda.gridsize(1) // WARP_SIZE):
        total = count = maximum = 0.0
        for entry in range(lane, len(entries), WARP_SIZE):
            weight = _sum_coset(state, tables[table] ^ entries[entry], offsets)
            if not weight <= noise_floor:  # a NaN must reach the total
                total += weight
                count += 1
                maximum = max(maximum, weight)
        total = sum_over_warp(total)
        count = sum_over_warp(count)
        cuda.atomic.max(summaries, (MAXIMUM, table), maximum)
        if lane == 0:
            summaries[TOTAL, table] = total
            summaries[NONZERO_COUNT, table] = count


@jit_device_kernel
def locate_draws(state: Any, chunk_size: int, indices: Any, residual_weights: Any) -> None:
    """Advance each of `indices`, a chunk's start, to where its weight passes the residual."""
    for draw in range(cuda.grid(1), len(indices), cuda.gridsize(1)):
        cumulative_weight = 0.0
        found_index = indices[draw]
        for index in range(indices[draw], indices[draw] + chunk_size):
            weight = _compute_weight(state, index)
            if weight > 0:  # rounding at a chunk's end must not select an impossible outcome
                cumulative_weight += weight
                found_index = index
                if cumulative_weight > residual_weights[draw]:
                    break
        indices[draw] = found_index
