"""Dense matrices of a few wires."""

import math
from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.angles import require_numeric
from ketlab.circuit.gates import GATES, Matrix2x2, get_gate_matrix
from ketlab.circuit.model import Op

Matrix: TypeAlias = NDArray[np.complex128]

MAX_MATRIX_WIRES = 8
_HARMONICS = np.array([0, 1, 2, -1])
_CX = np.eye(4, dtype=np.complex128)[[0, 1, 3, 2]]


def to_array_2x2(values: Matrix2x2) -> Matrix:
    """Convert a 2 x 2 matrix to an array."""
    return np.array(values, dtype=np.complex128).reshape(2, 2)


def get_op_matrix(op: Op) -> Matrix:
    """Return the unitary of a gate whose angles are numbers."""
    if op.matrix is not None:
        return op.matrix
    gate = GATES[op.name]
    if gate.build_matrix is not None:
        return to_array_2x2(get_gate_matrix(gate.name, *map(require_numeric, op.params)))
    if gate.decompose is None:
        return _CX
    if not gate.params:
        return _compute_gate_unitary(gate.name).copy()
    phases = np.exp(0.5j * require_numeric(op.params[0]) * _HARMONICS)
    return np.asarray(_compute_fourier_coefficients(gate.name) @ phases)


@cache
def _compute_gate_unitary(name: str, *angles: float) -> Matrix:
    gate = GATES[name]
    assert gate.decompose is not None
    return compute_unitary(gate.decompose(*range(gate.arity), *angles), range(gate.arity))


@cache
def _compute_fourier_coefficients(name: str) -> Matrix:
    """Return P, where a multi-wire rotation is Σ exp(ikθ/2) · P[k]. Four samples determine it."""
    samples = np.stack([_compute_gate_unitary(name, k * math.pi) for k in range(4)], axis=2)
    return np.round(np.fft.fft(samples), 12) / 4  # their entries are all halves or quarters


def apply_ops(ops: Sequence[Op], wires: Sequence[int], states: Matrix) -> Matrix:
    """Apply `ops` to each column of `states`, whose most significant bit is wires[0]."""
    tensor = states.reshape((2,) * len(wires) + (-1,))
    for op in ops:
        axes = [wires.index(wire) for wire in op.wires]
        front = np.moveaxis(tensor, axes, range(len(axes)))
        front = (get_op_matrix(op) @ front.reshape(1 << len(axes), -1)).reshape(front.shape)
        tensor = np.moveaxis(front, range(len(axes)), axes)
    return tensor.reshape(states.shape)


def compute_unitary(ops: Sequence[Op], wires: Sequence[int]) -> Matrix:
    """Return the unitary of `ops` on `wires`, the first wire most significant."""
    return apply_ops(ops, wires, np.eye(1 << len(wires), dtype=np.complex128))


def project_to_unitary(matrix: Matrix) -> Matrix:
    """Return the nearest unitary, which removes the error of rounded entries."""
    left, _, right = np.linalg.svd(matrix)
    return np.asarray(left @ right, dtype=np.complex128)


def diagonalize_unitary(unitary: Matrix) -> tuple[NDArray[np.float64], Matrix]:
    """Return eigenphases in (-π, π] and orthonormal eigenvectors, which `eig` does not ensure."""
    from scipy.linalg import schur

    triangular, vectors = schur(unitary, output="complex")
    phases = np.angle(np.diag(triangular))
    return np.where(phases < 1e-9 - math.pi, math.pi, phases), vectors


def compute_unitary_power(unitary: Matrix, exponent: float) -> Matrix:
    """Return the principal power of `unitary`."""
    phases, vectors = diagonalize_unitary(unitary)
    return np.asarray(vectors * np.exp(1j * exponent * phases) @ vectors.conj().T)
