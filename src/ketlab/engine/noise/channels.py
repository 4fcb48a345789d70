"""Kraus operators of the standard channels, and conversion of other channels to standard ops."""

import math
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from ketlab.circuit.gates import GATES, get_gate_matrix
from ketlab.circuit.matrices import MAX_MATRIX_WIRES, Matrix, to_array_2x2
from ketlab.circuit.model import RESET, Op
from ketlab.engine.noise.models import AMPLITUDE_DAMPING, DEPOLARIZING, create_channel
from ketlab.errors import LimitExceededError, format_value

# The Paulis that generate a Pauli channel's errors, on each of its wires.
PAULI_GENERATORS = {"bit_flip": "X", "phase_flip": "Z", DEPOLARIZING: "XZ"}
_ABSOLUTE_TOLERANCE = 1e-6  # input operators have about this precision
_RELATIVE_TOLERANCE = 1e-3  # of a channel's strength, so that weak channels stay distinguishable
_MAX_MATCHED_WIRES = 3


def get_channel_strength(op: Op) -> float:
    """Return the probability, or the damping rate, of a standard channel."""
    (strength,) = op.params
    assert isinstance(strength, float)
    return strength


def _build_kraus_operators(op: Op) -> tuple[Matrix, ...]:
    """Return the Kraus operators of a standard channel. Only depolarizing has several wires."""
    strength = get_channel_strength(op)
    build_operators = GATES[op.name].kraus
    assert build_operators is not None
    if len(op.wires) == 1:
        return tuple(map(to_array_2x2, build_operators(strength)))
    paulis: list[Any] = [to_array_2x2(get_gate_matrix(letter)) for letter in "ixyz"]
    identity, *errors = (
        reduce(np.kron, factors) for factors in product(paulis, repeat=len(op.wires))
    )
    error_amplitude = math.sqrt(strength / len(errors))
    return (identity * math.sqrt(1 - strength), *(error * error_amplitude for error in errors))


def _compute_choi_matrix(operators: tuple[Matrix, ...]) -> Matrix:
    """Return the Choi matrix, which is the same for every Kraus representation of a channel."""
    vectorized = np.reshape(operators, (len(operators), -1))
    return np.asarray(vectorized.T @ vectorized.conj())


def build_superoperator(op: Op) -> Matrix:
    """Return a standard channel as a matrix on its wires' row bits, then their column bits."""
    dimension = 1 << len(op.wires)
    choi = _compute_choi_matrix(_build_kraus_operators(op))
    return choi.reshape((dimension,) * 4).swapaxes(1, 2).reshape(dimension * dimension, -1)


def _match_standard_channel(op: Op, operators: tuple[Matrix, ...]) -> Op | None:
    """Return the standard channel that equals `operators` to within the tolerance, or None."""
    if len(op.wires) > _MAX_MATCHED_WIRES:
        return None
    infidelity = 1 - sum(abs(operator.trace()) ** 2 for operator in operators) / 4 ** len(op.wires)
    strength_by_name = {DEPOLARIZING: infidelity}
    if len(op.wires) == 1:
        gamma = sum(abs(operator[0, 1]) ** 2 for operator in operators)
        strength_by_name = dict.fromkeys(PAULI_GENERATORS, infidelity) | {AMPLITUDE_DAMPING: gamma}
    choi = _compute_choi_matrix(operators)
    identity_choi = _compute_choi_matrix((np.eye(len(operators[0]), dtype=np.complex128),))
    tolerance = min(_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE * np.abs(choi - identity_choi).max())
    for name, strength in strength_by_name.items():
        candidate = create_channel(name, op.wires, min(max(strength, 0), 1), op.condition)
        candidate_choi = _compute_choi_matrix(_build_kraus_operators(candidate))
        if np.abs(candidate_choi - choi).max() <= tolerance:
            return candidate
    return None


def _build_dilation(op: Op, operators: tuple[Matrix, ...], first_ancilla: int) -> list[Op]:
    """Return a Stinespring dilation: a unitary writes the Kraus index to ancillas, then resets."""
    dimension = 1 << len(op.wires)
    vectorized = np.reshape(operators, (len(operators), -1))
    _, singular_values, right_vectors = np.linalg.svd(vectorized, full_matrices=False)
    canonical_operators = singular_values[:, None] * right_vectors
    isometry = canonical_operators[singular_values > _ABSOLUTE_TOLERANCE].reshape(-1, dimension)
    kraus_rank = len(isometry) // dimension
    ancillas = range(first_ancilla, first_ancilla + (kraus_rank - 1).bit_length())
    if len(ancillas) + len(op.wires) > MAX_MATRIX_WIRES:
        raise LimitExceededError(
            f"The channel {format_value(op.name)} has too many operators ({kraus_rank} "
            f"independent) for its {len(op.wires)} wires. Split it into channels on one or two "
            "wires."
        )
    padded = np.pad(isometry, ((0, (dimension << len(ancillas)) - len(isometry)), (0, 0)))
    unitary, _, right_factor = np.linalg.svd(padded)
    unitary[:, :dimension] = unitary[:, :dimension] @ right_factor
    gate = Op("any", (*ancillas, *op.wires), condition=op.condition, matrix=unitary)
    return [gate, *(Op(RESET, (ancilla,)) for ancilla in ancillas)]


def convert_to_standard_ops(op: Op, first_ancilla: int) -> list[Op]:
    """Return a circuit's channel as a standard one, or else as a gate and resets on ancillas."""
    assert op.kraus
    if op.extras is None or op.extras.matrix is None:
        return [create_channel(op.name, op.wires, op.params[0], op.condition)]  # type: ignore[arg-type]
    standard_channel = _match_standard_channel(op, op.kraus)
    return [standard_channel] if standard_channel else _build_dilation(op, op.kraus, first_ancilla)
