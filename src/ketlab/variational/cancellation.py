"""Find complex64 energies whose terms may have cancelled, and recompute them in complex128."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Term
from ketlab.engine.precision import (
    MIN_SIGNAL_TO_ERROR,
    compute_coefficient_norm,
    estimate_pauli_error,
)
from ketlab.errors import LimitExceededError
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.deadlines import start_grace_period
from ketlab.solvers.spectrum import RealVector
from ketlab.variational.objective import add_rounding_warning, can_fit_double_precision

T = TypeVar("T")

_DOUBLE_RELATIVE_ERROR = 1e-15  # of an energy, relative to the norm of the coefficients


def compute_cancellation_threshold(circuit: Circuit, terms: Sequence[Term]) -> float:
    """Return the magnitude below which a complex64 energy may keep under three digits.

    The objective returns only totals, so each term's magnitude is bounded by its coefficient.
    A single term cannot cancel, and its threshold is 0.
    """
    if len(terms) < 2 or not compute_coefficient_norm(terms):
        return 0.0
    norm = math.hypot(*(term.coefficient for term in terms))
    return MIN_SIGNAL_TO_ERROR * estimate_pauli_error(circuit.ops) * norm


def flush_to_zero(energies: RealVector, terms: Sequence[Term]) -> RealVector:
    """Return complex128 `energies` with those below their rounding error replaced by 0."""
    rounding_error = _DOUBLE_RELATIVE_ERROR * compute_coefficient_norm(terms)
    return np.where(np.abs(energies) < rounding_error, 0.0, energies)


def recompute_in_double(
    recompute: Callable[[], T | None],
    circuit: Circuit,
    terms: Sequence[Term],
    device: str,
    activity: str,
    context: ExecutionContext,
    *,
    has_time: bool,
) -> T | None:
    """Return `recompute()`, or warn and return None if time or memory is insufficient.

    `recompute` runs in complex128, and returns None if the deadline left its result incomplete.
    """
    if has_time and can_fit_double_precision(circuit, terms, device, activity, context):
        with suppress(LimitExceededError):
            if (result := recompute()) is not None:
                return result
        start_grace_period(context)
    add_rounding_warning(circuit, terms, context)
    return None
