"""Linear algebra over GF(2), with vectors stored as integers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def enumerate_span(columns: Sequence[int], base: int = 0) -> NDArray[np.int64]:
    """Return a table whose entry k is `base` XOR the columns selected by the bits of k."""
    table = np.empty(1 << len(columns), np.int64)
    table[0] = base
    for bit, column in enumerate(columns):
        filled_count = 1 << bit
        np.bitwise_xor(table[:filled_count], column, out=table[filled_count : 2 * filled_count])
    return table


def combine_columns(columns: Sequence[int], selection_mask: int, base: int = 0) -> int:
    """Return entry `selection_mask` of `enumerate_span`, for columns of any bit length."""
    for bit, column in enumerate(columns):
        if (selection_mask >> bit) & 1:
            base ^= column
    return base


def row_reduce_gf2(images: Sequence[int]) -> tuple[list[int], list[int]]:
    """Row-reduce the linear map that sends bit k to `images[k]`.

    Return the pivot bits and, for every bit, a mask of the pivots whose images sum to its image.
    """
    basis: list[tuple[int, int]] = []  # each reduced vector, with its mask of pivots
    pivots: list[int] = []
    coordinates = []
    for bit, image in enumerate(images):
        residual = image
        pivot_mask = 0
        for vector, vector_pivot_mask in basis:
            if (residual ^ vector) < residual:
                residual ^= vector
                pivot_mask ^= vector_pivot_mask
        if residual:
            basis.append((residual, pivot_mask | (1 << len(pivots))))
            pivot_mask = 1 << len(pivots)
            pivots.append(bit)
        coordinates.append(pivot_mask)
    return pivots, coordinates
