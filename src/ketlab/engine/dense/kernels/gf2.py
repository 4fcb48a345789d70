"""Linear algebra over GF(2) on bit masks. A basis is the first `rank` entries of an array."""

import numpy as np

from ketlab.jit.decorators import IntArray, count_trailing_zeros, get_parity, jit_helper, jit_kernel


@jit_helper
def map_mask(images: IntArray, mask: int) -> int:
    """Return the image of `mask` under the linear map that sends bit k to `images[k]`."""
    image = 0
    while mask:
        image ^= images[count_trailing_zeros(mask)]
        mask &= mask - 1
    return image


@jit_kernel
def map_masks(images: IntArray, masks: IntArray) -> IntArray:
    """Return `map_mask(images, mask)` for each of `masks`."""
    mapped_masks = np.empty_like(masks)
    for k in range(len(masks)):
        mapped_masks[k] = map_mask(images, masks[k])
    return mapped_masks


@jit_helper
def reduce_mask(basis: IntArray, rank: int, mask: int) -> int:
    """Return the remainder of `mask` modulo the span of `basis`: 0 if it lies in the span."""
    for k in range(rank):
        mask = min(mask, mask ^ basis[k])
    return mask


@jit_helper
def extend_basis(basis: IntArray, rank: int, mask: int) -> int:
    """Add `mask` to the span of `basis`, and return the new rank.

    Only `basis[rank]` is written, so a caller undoes the addition by keeping the old rank.
    """
    basis[rank] = reduce_mask(basis, rank, mask)
    return rank + 1 if basis[rank] else rank


@jit_helper
def has_anticommuting_pauli(pauli_basis: IntArray, rank: int, x: int, z: int) -> bool:
    """Return True if P(x, z) anticommutes with a Pauli of `pauli_basis`: (x masks, z masks)."""
    anticommutes = 0
    for k in range(rank):
        anticommutes |= get_parity((x & pauli_basis[1, k]) ^ (z & pauli_basis[0, k]))
    return anticommutes != 0


@jit_helper
def extend_pauli_basis(pauli_basis: IntArray, rank: int, x: int, z: int) -> int:
    """Add P(x, z) to the span of `pauli_basis`, and return the new rank."""
    for k in range(rank):
        basis_x = pauli_basis[0, k]
        basis_z = pauli_basis[1, k]
        # A basis element's pivot is the lowest bit of its x mask, or of its z mask if x is 0.
        if (x & basis_x & -basis_x) if basis_x else (z & basis_z & -basis_z):
            elimination_mask = -1
        else:
            elimination_mask = 0
        x ^= basis_x & elimination_mask
        z ^= basis_z & elimination_mask
    pauli_basis[0, rank] = x
    pauli_basis[1, rank] = z
    return rank + ((x | z) != 0)
