"""Build the energy objective of a parameterized circuit, within the call's resource limits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import log10
from typing import TYPE_CHECKING

import numpy as np

from ketlab.circuit.light_cone import extract_light_cone
from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Term
from ketlab.circuit.static import get_static_ops, reject_noise_channels
from ketlab.engine.dense.lowering import RotationProgram, lower_to_rotations
from ketlab.engine.gpu.capacity import check_state_fits, get_max_state_bytes
from ketlab.engine.options import AMPLITUDE_BYTES
from ketlab.engine.precision import (
    DOUBLE,
    compute_coefficient_norm,
    estimate_pauli_error,
    format_precision_warning,
    needs_double_for_energy,
)
from ketlab.engine.precompilation import wait_for_kernels
from ketlab.errors import LimitExceededError
from ketlab.runtime.context import ExecutionContext
from ketlab.solvers.spectrum import RealVector

if TYPE_CHECKING:
    from ketlab.engine.dense.adjoint import AdjointObjective

_UPDATES_PER_SECOND = 3e9  # an update applies one rotation or term to one amplitude
_GRADIENT_COST_FACTOR = 3  # the circuit runs forward on one state and backward on two
_SINGLE_PRECISION_DIGITS = 7


def _lower_light_cone(
    circuit: Circuit, terms: Sequence[Term], activity: str, context: ExecutionContext
) -> RotationProgram:
    ops = get_static_ops(circuit)
    reject_noise_channels(ops, activity, "Remove the channel.")
    wires = {wire for term in terms for wire, _ in term.pauli}
    return lower_to_rotations(extract_light_cone(ops, wires), circuit.n_wires, context)


def can_fit_double_precision(
    circuit: Circuit, terms: Sequence[Term], device: str, activity: str, context: ExecutionContext
) -> bool:
    """Return True if two complex128 states of the circuit fit in the memory of `device`."""
    max_bytes = get_max_state_bytes(device, context)
    if (2 * AMPLITUDE_BYTES[DOUBLE]) << circuit.n_wires <= max_bytes:
        return True
    program = _lower_light_cone(circuit, terms, activity, context)
    return 2 * program.get_state_bytes(DOUBLE) <= max_bytes


def add_rounding_warning(
    circuit: Circuit, terms: Sequence[Term], context: ExecutionContext
) -> None:
    """Warn that the energy ran in complex64 although it requires complex128."""
    absolute_error = estimate_pauli_error(circuit.ops) * compute_coefficient_norm(terms)
    context.add_warning(format_precision_warning(absolute_error))


def choose_precision(
    circuit: Circuit, terms: Sequence[Term], device: str, activity: str, context: ExecutionContext
) -> str:
    """Return the circuit's dtype, or complex128 where complex64 is insufficient for the energy.

    `activity` is the subject of error messages, such as "Training".
    """
    if circuit.dtype == DOUBLE or not needs_double_for_energy(circuit.ops, terms):
        return circuit.dtype
    if can_fit_double_precision(circuit, terms, device, activity, context):
        return DOUBLE
    add_rounding_warning(circuit, terms, context)
    return circuit.dtype


def round_energies(energies: RealVector, energy_scale: float, precision: str) -> RealVector:
    """Round complex64 `energies` to seven digits of `energy_scale`, the largest coefficient."""
    if precision == DOUBLE or energy_scale < 1e-100:
        return energies
    decimals = _SINGLE_PRECISION_DIGITS - round(log10(energy_scale))
    return np.round(energies, decimals) + 0.0  # adding 0.0 converts -0.0 to 0.0


def _check_evaluation_time(seconds: float, label: str, context: ExecutionContext) -> None:
    """Reject a run that cannot finish one evaluation, since it would have no partial result."""
    if seconds > context.timeout_seconds:
        raise LimitExceededError(
            f"{label} would take about {seconds:,.0f} s for one evaluation, which exceeds the "
            f"deadline of {context.timeout_seconds} s ({context.timeout_variable}). Use fewer "
            "wires or gates."
        )


def _create_objective(
    program: RotationProgram,
    symbols: Sequence[str],
    terms: Sequence[Term],
    precision: str,
    device: str,
    context: ExecutionContext,
) -> "AbstractContextManager[AdjointObjective]":
    # Imported here so that numba loads on the first run.
    if device == "cuda":
        from ketlab.engine.gpu.adjoint import open_device_objective
        from ketlab.engine.gpu.self_check import check_device

        check_device(precision, context, with_gradients=True)
        return open_device_objective(program, symbols, terms, precision, context)
    from ketlab.engine.dense.adjoint import AdjointObjective

    return nullcontext(AdjointObjective(program, symbols, terms, precision, context))


@contextmanager
def open_objective(
    circuit: Circuit,
    terms: Sequence[Term],
    precision: str,
    device: str,
    evaluation_count: int | Callable[[RotationProgram], int],
    activity: str,
    context: ExecutionContext,
    *,
    with_gradient: bool = False,
) -> Iterator["AdjointObjective"]:
    """Reserve resources for about `evaluation_count` evaluations, and yield the objective.

    `evaluation_count` may be a function of the lowered circuit. The objective's points list the
    circuit's symbols in sorted order.
    """
    program = _lower_light_cone(circuit, terms, activity, context)
    state_bytes = 2 * program.get_state_bytes(precision)
    label = f"{activity} on 2^{program.n_bits} amplitudes in {precision}"
    memory_bytes = state_bytes if device == "cpu" else 0
    context.require_memory(memory_bytes, label)
    check_state_fits(state_bytes, label, device, context)
    wait_for_kernels(f"energy-{precision}", context)
    if callable(evaluation_count):
        evaluation_count = evaluation_count(program)
    sweep_count = evaluation_count * (len(program.x_masks) + len(terms) + 100)
    update_count = sweep_count << max(program.n_bits, 10)
    seconds = min(update_count, 1 << 80) / _UPDATES_PER_SECOND
    with (
        context.reserve_resources(memory_bytes, label, seconds=seconds),
        np.errstate(all="ignore"),
        _create_objective(program, circuit.symbols, terms, precision, device, context) as objective,
    ):
        cost_factor = _GRADIENT_COST_FACTOR if with_gradient else 1
        _check_evaluation_time(cost_factor * objective.predict_seconds(precision), label, context)
        yield objective
