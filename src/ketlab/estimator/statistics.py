"""Means and variances of one job's terms, from measured or predicted outcomes."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ketlab.circuit.pauli import Term
from ketlab.runtime.context import ExecutionContext

FloatArray: TypeAlias = NDArray[np.float64]
Fidelities: TypeAlias = tuple[float, float]  # f0 = P(read 0 | 0) and f1 = P(read 1 | 1)

_IDEAL_FIDELITIES: Fidelities = (1.0, 1.0)
# A qubit's contrast is f0 + f1 - 1. Below this, readout correction would only amplify noise.
_MIN_CONTRAST = 0.2
_MIN_CONTRAST_PRODUCT = 1e-50  # over the qubits of one job, so that no variance overflows
_PSEUDOCOUNT_SHOTS = 4


class WeightedOutcomes(NamedTuple):
    """Outcomes and their probabilities. `bits` has a row per wire and a column per outcome."""

    wires: Sequence[int]
    bits: NDArray[np.uint8]
    probabilities: FloatArray

    @classmethod
    def from_bitstrings(
        cls, wires: Sequence[int], probabilities: Mapping[str, float]
    ) -> "WeightedOutcomes":
        """Convert `probabilities`, in whose keys the first character is the first of `wires`."""
        digits = np.frombuffer("".join(probabilities).encode(), np.uint8) & np.uint8(1)
        bits = digits.reshape(-1, len(wires)).T
        return cls(wires, bits, np.array(list(probabilities.values())))


class Moments(NamedTuple):
    """The single-shot moments of a group of terms."""

    term_means: FloatArray  # of each term's Pauli string
    term_mean_squares: FloatArray  # 1, or more under readout correction
    mean: float  # of the weighted sum of the terms
    variance: float  # of that sum, including the covariances of its terms
    uniform_variance: float  # of that sum, if outcomes were uniformly random

    @property
    def random_outcome_mse(self) -> float:
        """The mean squared deviation of a uniformly random outcome from `mean`."""
        return self.mean * self.mean + self.uniform_variance


def is_correctable(fidelities: Fidelities) -> bool:
    """Return True if a qubit with these readout `fidelities` has enough contrast to correct."""
    return sum(fidelities) - 1 >= _MIN_CONTRAST


def get_correctable_fidelities(
    qubits: Sequence[int], readout: Mapping[int, Fidelities]
) -> list[Fidelities] | None:
    """Return the readout fidelities of `qubits`, or None unless all of them are correctable."""
    fidelities = [readout[qubit] for qubit in qubits if qubit in readout]
    if len(fidelities) < len(qubits) or not all(map(is_correctable, fidelities)):
        return None
    contrast_product = math.prod(f0 + f1 - 1 for f0, f1 in fidelities)
    return fidelities if contrast_product > _MIN_CONTRAST_PRODUCT else None


def compute_unbiased_signs(fidelities: Sequence[Fidelities]) -> FloatArray:
    """Return, for each qubit, the values of outcomes 0 and 1 whose mean is the true ⟨Z⟩.

    Their product applies the tensor-product inverse of the readout errors shot by shot, so it
    needs no table of 2^n entries and clips nothing.
    """
    f0, f1 = np.array(fidelities).T[:, :, None]
    return np.asarray((np.array([1.0, -1.0]) - (f0 - f1)) / (f0 + f1 - 1))


def compute_independent_variance(terms: Sequence[Term], term_variances: FloatArray) -> float:
    """Return the variance of the weighted sum of `terms`, if they are uncorrelated."""
    return float(np.square([term.coefficient for term in terms]) @ term_variances)


def compute_moments(
    outcomes: WeightedOutcomes,
    terms: Sequence[Term],
    fidelities: Sequence[Fidelities] | None,
    context: ExecutionContext,
) -> Moments:
    """Return the moments of `terms`, corrected with `fidelities`, a pair per wire, if given."""
    wires, bits, probabilities = outcomes
    sign_table = compute_unbiased_signs(fidelities or [_IDEAL_FIDELITIES] * len(wires))
    signs = np.take_along_axis(sign_table, bits, axis=1)
    row_by_wire = {wire: row for row, wire in enumerate(wires)}
    means = np.empty(len(terms))
    mean_squares = np.empty(len(terms))
    weighted_sums = np.zeros(len(probabilities))
    for index, (pauli, coefficient) in enumerate(context.iterate_with_checks(terms)):
        pauli_values = signs[[row_by_wire[wire] for wire, _ in pauli]].prod(axis=0)
        means[index] = pauli_values @ probabilities
        mean_squares[index] = np.square(pauli_values) @ probabilities
        weighted_sums += coefficient * pauli_values
    mean = float(weighted_sums @ probabilities)
    variance = float(np.square(weighted_sums - mean) @ probabilities)
    uniform_variance = compute_independent_variance(terms, mean_squares)
    return Moments(means, mean_squares, mean, variance, uniform_variance)


def compute_squared_error(
    variance: ArrayLike, random_outcome_mse: ArrayLike, shots: ArrayLike
) -> FloatArray:
    """Return the squared standard error of a mean of `shots` with the single-shot `variance`.

    A sample variance of 0 does not imply a true variance of 0, so the variance has a floor: what
    four uniformly random shots would add, as in the Agresti-Coull interval. Where the shots do
    vary, the floor's effect decays as 1 / shots².
    """
    effective_shots = np.add(shots, _PSEUDOCOUNT_SHOTS - 1)
    floor = _PSEUDOCOUNT_SHOTS * np.asarray(random_outcome_mse) / effective_shots
    return np.asarray(np.hypot(variance, floor) / shots)
