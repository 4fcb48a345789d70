"""The measurement jobs of an estimate, and the weight of each in the expectation value."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ketlab.circuit.pauli import Pauli, Term, format_pauli, merge_like_terms
from ketlab.errors import InvalidInputError

MAX_CIRCUITS = 8
MAX_COEFFICIENT = 1e6
QUBIT_WISE = "qubit_wise"
UNGROUPED = "none"
# The noise scale factors at which each basis is measured, without and with extrapolation.
UNFOLDED_FACTORS = (1,)
ZNE_FOLD_FACTORS = (1, 3, 5)


class MeasurementJob(NamedTuple):
    """One circuit measured in one basis at one fold factor.

    `basis` is on the observable's wires, and `qubits` are the physical qubits that hold them.
    """

    circuit_index: int
    basis: Pauli
    qubits: tuple[int, ...]
    fold: int = 1
    shots: int = 1

    @property
    def setting(self) -> tuple[int, Pauli, int]:
        """The key shared by copies of a job, which together exceed the shot limit of one job."""
        return self.circuit_index, self.basis, self.fold


def normalize_observable(terms: Sequence[Term]) -> list[Term]:
    """Merge equal Pauli strings in order of first appearance, and drop zero terms."""
    merged_terms = merge_like_terms(terms)
    for pauli, coefficient in (*terms, *merged_terms):
        if abs(coefficient) > MAX_COEFFICIENT:
            raise InvalidInputError(
                f"The coefficient of {format_pauli(pauli)} must be within ±{MAX_COEFFICIENT:,.0f}, "
                f"got {coefficient}. Rescale the observable."
            )
    return [term for term in merged_terms if term.coefficient] or [Term((), 0.0)]


def get_constant_term(observable: Sequence[Term]) -> float:
    """Return the coefficient of the identity in `observable`."""
    return math.fsum(coefficient for pauli, coefficient in observable if not pauli)


def compute_job_weights(jobs: Sequence[MeasurementJob]) -> list[float]:
    """Return the weight of each job's mean in the expectation value.

    Copies of a job are weighted by their shots. Fold factors take Richardson's weights, which
    evaluate the interpolating polynomial at zero noise. The value stays linear in the shots, so
    its standard error is exact.
    """
    folds = {job.fold for job in jobs}
    richardson_weights = {
        fold: math.prod(other / (other - fold) for other in folds - {fold}) for fold in folds
    }
    shots_by_setting: Counter[object] = Counter()
    for job in jobs:
        shots_by_setting[job.setting] += job.shots
    return [
        richardson_weights[job.fold] * job.shots / shots_by_setting[job.setting] for job in jobs
    ]
