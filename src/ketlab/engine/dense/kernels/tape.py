"""Evaluate a circuit's angle expressions, and differentiate them in reverse mode.

The nodes are the symbols, then the constants, then one result for each instruction. An instruction
is (opcode, left node, right node). A link is (item, node): that item's angle is the link's factor
times the node's value.
"""

import math

from ketlab.jit.decorators import DoubleArray, IntArray, jit_kernel

ADD, SUB, MUL = range(3)


@jit_kernel
def fill_angles(
    instructions: IntArray,
    links: IntArray,
    factors: DoubleArray,
    point: DoubleArray,
    node_values: DoubleArray,
    angles: DoubleArray,
) -> bool:
    """Set the linked `angles` for the symbol values in `point`. Return True if all are finite."""
    for k in range(len(point)):
        node_values[k] = point[k]
    first_result = len(node_values) - len(instructions)
    for k in range(len(instructions)):
        left = node_values[instructions[k, 1]]
        right = node_values[instructions[k, 2]]
        if instructions[k, 0] == MUL:
            result = left * right
        elif instructions[k, 0] == ADD:
            result = left + right
        else:
            result = left - right
        node_values[first_result + k] = result
    is_finite = True
    for k in range(len(links)):
        angles[links[k, 0]] = factors[k] * node_values[links[k, 1]]
        is_finite &= math.isfinite(angles[links[k, 0]])
    return is_finite


@jit_kernel
def negate_angles(angles: DoubleArray) -> None:
    """Negate `angles` in place."""
    for k in range(len(angles)):
        angles[k] = -angles[k]


@jit_kernel
def propagate_gradient(
    instructions: IntArray,
    links: IntArray,
    factors: DoubleArray,
    node_values: DoubleArray,
    overlaps: DoubleArray,
    energy_scale: float,
    rounding_error: float,
    node_gradients: DoubleArray,
    gradient: DoubleArray,
) -> None:
    """Fill `gradient` with the derivative of the energy with respect to each symbol.

    The derivative for an item's angle is `energy_scale` times the imaginary part of its overlap.
    It counts as 0 if its magnitude is below `rounding_error`.
    """
    for k in range(len(node_gradients)):
        node_gradients[k] = 0.0
    for k in range(len(links)):
        derivative = energy_scale * overlaps[links[k, 0], 1]
        node_gradients[links[k, 1]] += (
            derivative * factors[k] if abs(derivative) >= rounding_error else 0.0
        )
    first_result = len(node_values) - len(instructions)
    for k in range(len(instructions) - 1, -1, -1):
        opcode = instructions[k, 0]
        left = instructions[k, 1]
        right = instructions[k, 2]
        derivative = node_gradients[first_result + k]
        node_gradients[left] += derivative * node_values[right] if opcode == MUL else derivative
        if opcode == MUL:
            right_derivative = derivative * node_values[left]
        elif opcode == ADD:
            right_derivative = derivative
        else:
            right_derivative = -derivative
        node_gradients[right] += right_derivative
    for k in range(len(gradient)):
        gradient[k] = node_gradients[k]
