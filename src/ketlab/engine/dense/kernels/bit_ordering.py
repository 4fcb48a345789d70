"""Choose the order in which a state gains its index bits.

A rotation that does not depend on the top bit runs before the state grows to include that bit, at
half the cost. So the bit that the fewest rotations depend on becomes the top bit, and so on down.
"""

import numpy as np

from ketlab.engine.dense.kernels.schedule import DROPPED
from ketlab.jit.decorators import (
    IntArray,
    count_trailing_zeros,
    get_bit_length,
    jit_helper,
    jit_kernel,
)


@jit_helper
def _gather_masks(masks: IntArray, bits: int) -> int:
    """Return the union of `masks[k]` over the set bits k of `bits`."""
    union = 0
    while bits:
        union |= masks[count_trailing_zeros(bits)]
        bits &= bits - 1
    return union


@jit_helper
def _scatter_mask(masks: IntArray, bits: int, added_mask: int) -> None:
    """OR `added_mask` into `masks[k]` for each set bit k of `bits`."""
    while bits:
        masks[count_trailing_zeros(bits)] |= added_mask
        bits &= bits - 1


@jit_helper
def _update_counts(counts: IntArray, bits: int, increment: int) -> None:
    """Add `increment` to `counts[k]` for each set bit k of `bits`."""
    while bits:
        counts[count_trailing_zeros(bits)] += increment
        bits &= bits - 1


@jit_kernel
def order_bits(
    x_masks: IntArray, z_masks: IntArray, item_rows: IntArray, bit_images: IntArray
) -> None:
    """Set `bit_images[k]`, which starts as 2^k, to the mask that bit k becomes.

    Items marked DROPPED in `item_rows` are ignored.
    """
    # For each bit, the dependencies of the earlier items that have it in their x or z mask.
    x_dependencies = np.zeros(64, np.int64)
    z_dependencies = np.zeros(64, np.int64)
    dependent_counts = np.zeros(64, np.int64)
    rotation_dependencies = np.empty(len(x_masks), np.int64)
    rotation_count = 0
    used_bits = 0
    for item in range(len(x_masks)):
        if item_rows[item] != DROPPED:
            dependencies = (
                x_masks[item]
                | _gather_masks(z_dependencies, x_masks[item])
                | _gather_masks(x_dependencies, z_masks[item])
            )
            _scatter_mask(x_dependencies, x_masks[item], dependencies)
            _scatter_mask(z_dependencies, z_masks[item], dependencies)
            if x_masks[item]:
                _update_counts(dependent_counts, dependencies, 1)
                rotation_dependencies[rotation_count] = dependencies
                rotation_count += 1
                used_bits |= dependencies

    bit_count = get_bit_length(used_bits)
    unassigned_bits = (1 << bit_count) - 1
    for position in range(bit_count - 1, -1, -1):
        best_bit = get_bit_length(unassigned_bits) - 1
        for bit in range(best_bit - 1, -1, -1):
            if (unassigned_bits >> bit) & 1 and dependent_counts[bit] < dependent_counts[best_bit]:
                best_bit = bit
        bit_images[best_bit] = 1 << position
        unassigned_bits ^= 1 << best_bit
        # Only the rotations that do not depend on this bit affect the order of the lower bits.
        remaining_count = 0
        for dependencies in rotation_dependencies[:rotation_count]:
            if (dependencies >> best_bit) & 1:
                _update_counts(dependent_counts, dependencies, -1)
            else:
                rotation_dependencies[remaining_count] = dependencies
                remaining_count += 1
        rotation_count = remaining_count
