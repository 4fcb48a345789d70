"""The kernels that run a pass. They interpret records, so no circuit is ever compiled.

A thread's amplitudes stay in registers only while every index into them is a constant. The loops
over registers therefore unroll, and there is one copy of a step's code for each x mask.
"""

from typing import Any

import numpy as np
from numba import cuda

from ketlab.engine.gpu import records
from ketlab.engine.gpu.intrinsics import (
    PAIR_ALIGNMENT,
    WARP_SIZE,
    compute_parity,
    jit_device_function,
    jit_device_kernel,
    load_pair,
    store_pair,
    sum_over_warp,
)
from ketlab.engine.gpu.records import INDEX_MASK, REGISTER_BITS, REGISTER_COUNT, SHARED_SHIFT

SUM_COPIES = 64  # of each overlap's sum, so that atomic additions rarely contend


def _create_pauli_step(x: int) -> Any:
    """Return the function that runs a ROTATION or OVERLAP step whose register x mask is `x`.

    A rotation takes (cos, sin) as its factors. An overlap takes the weights of the real and
    imaginary parts of its products, and returns this thread's part of the sum.
    """

    def run_step(re: Any, im: Any, _x: int, kind: int, signs: int, first: Any, second: Any) -> Any:
        total = first - first
        if kind == records.OVERLAP:
            for r in range(REGISTER_COUNT):
                if r <= r ^ x:
                    product = first * (re[r] * re[r ^ x] + im[r] * im[r ^ x])
                    if x:
                        product += second * (re[r] * im[r ^ x] - im[r] * re[r ^ x])
                    total += -product if signs & (1 << r) else product
        else:
            for r in range(REGISTER_COUNT):
                if r < r ^ x:
                    sin = -second if signs & (1 << r) else second
                    re[r], re[r ^ x] = (
                        first * re[r] - sin * re[r ^ x],
                        first * re[r ^ x] + sin * re[r],
                    )
                    im[r], im[r ^ x] = (
                        first * im[r] - sin * im[r ^ x],
                        first * im[r ^ x] + sin * im[r],
                    )
        return total

    return jit_device_function(run_step)


def _create_pauli_dispatch(first_x: int, count: int) -> Any:
    """Return the function that selects by bisection among `count` x masks from `first_x`."""
    if count == 1:
        return _create_pauli_step(first_x)
    half = count // 2
    run_lower = _create_pauli_dispatch(first_x, half)
    run_upper = _create_pauli_dispatch(first_x + half, half)

    def run_step(re: Any, im: Any, x: int, kind: int, signs: int, first: Any, second: Any) -> Any:
        if x & half:
            return run_upper(re, im, x, kind, signs, first, second)
        return run_lower(re, im, x, kind, signs, first, second)

    return jit_device_function(run_step)


_run_pauli_step = _create_pauli_dispatch(0, REGISTER_COUNT)


@jit_device_function
def _multiply_table(re: Any, im: Any, step: Any, index: int, tables: Any) -> None:
    position = step[records.TARGET] * records.TABLE_SIZE
    for k in range(records.TABLE_RANK):
        position += compute_parity(index & step[records.TABLE_MASKS + k]) << k
    for r in range(REGISTER_COUNT):
        factor_re, factor_im = load_pair(tables, position + (r << records.TABLE_RANK))
        re[r], im[r] = re[r] * factor_re - im[r] * factor_im, re[r] * factor_im + im[r] * factor_re


@jit_device_function
def _fill_cursors(cursors: Any, rows: Any, row: int, tile_index: int) -> None:
    """Set the cursor of each of this thread's registers in `row`."""
    thread = cuda.threadIdx.x
    low_cursor = rows[row, records.LOW_CURSORS + (thread & ((1 << records.LOW_THREAD_BITS) - 1))]
    high_cursor = rows[row, records.HIGH_CURSORS + (thread >> records.LOW_THREAD_BITS)]
    for r in range(REGISTER_COUNT):
        cursor = tile_index ^ low_cursor ^ high_cursor
        for k in range(REGISTER_BITS):
            if r & (1 << k):
                cursor ^= rows[row, records.REGISTER_CURSORS + k]
        cursors[r] = cursor


@jit_device_function
def _insert_zero_bits(value: int, mask: int) -> int:
    """Return `value` with its bits spread over the positions that are clear in `mask`."""
    while mask:
        value += value & (mask | -mask)
        mask &= mask - 1
    return value


def _run_pass(
    state: Any,
    rows: Any,
    steps: Any,
    factors: Any,
    tables: Any,
    sums: Any,
    first_row: int,
    end_row: int,
    pivot_mask: int,
    first_tile: int,
    written_count: int,
    is_read_only: bool,
) -> None:
    """Run the rows of one pass, with one thread block for each tile from `first_tile`.

    `pivot_mask` holds the index bits that select an amplitude within a tile. The amplitudes from
    `written_count` up are uninitialized, and take their values in |0…0⟩.
    """
    tile = cuda.shared.array(0, state.dtype, alignment=PAIR_ALIGNMENT)
    re = cuda.local.array(REGISTER_COUNT, state.dtype)
    im = cuda.local.array(REGISTER_COUNT, state.dtype)
    cursors = cuda.local.array(REGISTER_COUNT, rows.dtype)
    tile_index = _insert_zero_bits(first_tile + cuda.blockIdx.x, pivot_mask)

    _fill_cursors(cursors, rows, first_row, tile_index)
    for r in range(REGISTER_COUNT):
        index = cursors[r] & INDEX_MASK
        re[r] = index == 0
        im[r] = 0
        if index < written_count:
            re[r], im[r] = load_pair(state, index)
    for r in range(REGISTER_COUNT):
        store_pair(tile, cursors[r] >> SHARED_SHIFT, re[r], im[r])

    for row in range(first_row + 1, end_row):
        _fill_cursors(cursors, rows, row, tile_index)
        index = cursors[0] & INDEX_MASK
        cuda.syncthreads()
        for r in range(REGISTER_COUNT):
            re[r], im[r] = load_pair(tile, cursors[r] >> SHARED_SHIFT)
        for step_index in range(rows[row, records.FIRST_STEP], rows[row, records.END_STEP]):
            step = steps[step_index]
            kind = step[records.KIND]
            if kind == records.TABLE:
                _multiply_table(re, im, step, index, tables)
                continue
            signs = step[records.REGISTER_SIGNS] ^ -compute_parity(index & step[records.Z_MASK])
            first, second = load_pair(factors, step_index)
            total = _run_pauli_step(re, im, step[records.REGISTER_X], kind, signs, first, second)
            if kind == records.OVERLAP:
                warp_total = sum_over_warp(1.0 * total)  # the factor converts to float64
                if cuda.threadIdx.x % WARP_SIZE == 0:
                    copy = cuda.blockIdx.x % SUM_COPIES
                    cuda.atomic.add(sums, (copy, step[records.TARGET]), warp_total)
        if not is_read_only:
            for r in range(REGISTER_COUNT):
                store_pair(tile, cursors[r] >> SHARED_SHIFT, re[r], im[r])

    if not is_read_only:
        _fill_cursors(cursors, rows, first_row, tile_index)
        cuda.syncthreads()
        for r in range(REGISTER_COUNT):
            re[r], im[r] = load_pair(tile, cursors[r] >> SHARED_SHIFT)
            store_pair(state, cursors[r] & INDEX_MASK, re[r], im[r])


# The register limits let a multiprocessor run one more thread block.
PASS_KERNELS = {
    np.float32: jit_device_kernel(_run_pass, max_registers=80),
    np.float64: jit_device_kernel(_run_pass, max_registers=128),
}


@jit_device_kernel
def fill_tables(
    tables: Any, table_records: Any, codes: Any, factors: Any, first_table: int, table_count: int
) -> None:
    """Fill the tables of one pass with products that are computed in double precision.

    Diagonal item k contributes `factors[k, parity(position & codes[k])]` to each position.
    """
    for element in range(cuda.grid(1), table_count * records.TABLE_SIZE, cuda.gridsize(1)):
        table = table_records[first_table + element // records.TABLE_SIZE]
        position = element % records.TABLE_SIZE
        if position % (1 << records.TABLE_RANK) < table[records.ENTRY_COUNT]:
            product = 1 + 0j
            for k in range(table[records.FIRST_DIAGONAL], table[records.END_DIAGONAL]):
                product *= factors[k, compute_parity(position & codes[k])]
            store_pair(tables, element, product.real, product.imag)


@jit_device_kernel
def apply_pauli_sum(
    states: Any, size: int, x_masks: Any, z_masks: Any, coefficients: Any, first: int, end: int
) -> None:
    """Set elements `first` to `end` - 1 of the second of two states to H times the first state.

    Term k of H sends amplitude i ^ x to i, with the factor (-1)^parity(i & z) · `coefficients[k]`.
    The terms are sorted by x mask.
    """
    for index in range(first + cuda.grid(1), end, cuda.gridsize(1)):
        total = factor = 0j
        for k in range(len(x_masks)):
            factor += -coefficients[k] if compute_parity(index & z_masks[k]) else coefficients[k]
            if k + 1 == len(x_masks) or x_masks[k + 1] != x_masks[k]:
                re, im = load_pair(states, index ^ x_masks[k])
                total += factor * complex(re, im)
                factor = 0j
        store_pair(states, size + index, total.real, total.imag)
