"""Synthesize a single-qubit unitary as at most one gate, up to a global phase."""

import math
from collections.abc import Sequence

from ketlab.circuit.angles import Angle, Symbolic, require_numeric
from ketlab.circuit.gates import (
    GATES,
    PI,
    Matrix2x2,
    compute_euler_angles,
    get_gate_matrix,
    multiply_2x2,
)
from ketlab.circuit.model import Op

_TOLERANCE_RADIANS = 1e-12
# Each fixed gate as a rotation about its axis in the gate table.
FIXED_ROTATION_ANGLES = {
    "x": PI, "y": PI, "z": PI, "s": PI / 2, "sdg": -PI / 2, "t": PI / 4, "tdg": -PI / 4,
    "sx": PI / 2, "sxdg": -PI / 2,
}  # fmt: skip
# Rows of (φ, axis, sign), where rz(φ) · ry(θ) · rz(-φ) rotates by sign · θ about the axis.
_CONJUGATED_Y_ROTATIONS = ((0, "y", 1), (PI, "y", -1), (-PI / 2, "x", 1), (PI / 2, "x", -1))


def is_period_multiple(angle: Angle, period: float = 2 * PI) -> bool:
    """Return True if `angle` is numeric and an integer multiple of `period`."""
    if isinstance(angle, Symbolic):
        return False
    return abs(math.sin(angle * (PI / period))) < _TOLERANCE_RADIANS / 2


def synthesize_rotation(axis: str, angle: float, wires: tuple[int, ...]) -> list[Op]:
    """Return at most one gate that rotates about "x", "y" or "z", preferring a fixed gate."""
    if is_period_multiple(angle):
        return []
    for name, fixed_angle in FIXED_ROTATION_ANGLES.items():
        if GATES[name].axes == axis and is_period_multiple(angle - fixed_angle):
            return [Op(name, wires)]
    return [Op("r" + axis, wires, (math.remainder(angle, 2 * PI),))]


def _synthesize_matrix(matrix: Matrix2x2, wires: tuple[int, ...]) -> list[Op]:
    _, phi, theta, lam = compute_euler_angles(matrix)  # rz(phi) · ry(theta) · rz(lam)
    if theta < _TOLERANCE_RADIANS:
        return synthesize_rotation("z", phi + lam, wires)
    if PI - theta < _TOLERANCE_RADIANS:  # only phi - lam matters, so split it evenly
        phi, lam = (phi - lam) / 2, (lam - phi) / 2
    if is_period_multiple(phi + lam):
        for conjugation_angle, axis, sign in _CONJUGATED_Y_ROTATIONS:
            if is_period_multiple(phi - conjugation_angle):
                return synthesize_rotation(axis, sign * theta, wires)
    if (
        is_period_multiple(theta - PI / 2)
        and is_period_multiple(phi)
        and is_period_multiple(lam - PI)
    ):
        return [Op("h", wires)]
    return [Op("u3", wires, (theta, math.remainder(phi, 2 * PI), math.remainder(lam, 2 * PI)))]


def fuse_gates(run: Sequence[Op]) -> list[Op]:
    """Return at most one gate equivalent to `run`, a sequence of numeric gates on one wire."""
    matrix = get_gate_matrix("i")
    for op in run:
        matrix = multiply_2x2(get_gate_matrix(op.name, *map(require_numeric, op.params)), matrix)
    return _synthesize_matrix(matrix, run[0].wires)
