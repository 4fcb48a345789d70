"""The swizzle: the linear map from an amplitude's index to its address in memory.

A tile's blocks lie a power of two apart, so in index order they would all compete for a few cache
sets. Each bit of an index therefore also flips a fixed, pseudo-random subset of the bits below it.
The map leaves the lane bits unchanged, and maps the first 2^n indices to the first 2^n addresses.
"""

import numpy as np

from ketlab.jit.decorators import IntArray

UNSWIZZLED_BITS = 4  # the lane bits of the widest block, so that all precisions and widths agree
_SWIZZLED_BITS = 40
_PATTERN = 0x4F1BBCDCBFA53E0A  # the binary digits of the golden ratio
_IDENTITY = 1 << np.arange(63)


def _transpose_map(images: IntArray) -> IntArray:
    matrix = (images & _IDENTITY[:, None]) != 0
    return np.asarray(matrix @ _IDENTITY)


def _build_swizzle() -> tuple[IntArray, IntArray]:
    """Return the image of each bit under the swizzle, and under its inverse."""
    to_address = _IDENTITY.copy()
    to_index = _IDENTITY.copy()
    for bit in range(_SWIZZLED_BITS):
        flipped_bits = (_PATTERN >> (63 - bit)) & (-1 << UNSWIZZLED_BITS)
        to_address[bit] ^= flipped_bits
        to_index[bit] ^= np.bitwise_xor.reduce(to_index[(_IDENTITY & flipped_bits) != 0])
    return to_address, to_index


# An x mask transforms like an index. A z mask takes a parity of the index, so it transforms by the
# inverse transpose.
X_TO_ADDRESS, X_TO_INDEX = _build_swizzle()
Z_TO_ADDRESS = _transpose_map(X_TO_INDEX)
Z_TO_INDEX = _transpose_map(X_TO_ADDRESS)
