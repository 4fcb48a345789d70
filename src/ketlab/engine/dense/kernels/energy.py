"""Energies, gradients and Adam steps, in functions that run either compiled or interpreted.

For a small state a whole batch runs as one kernel. For a large state the same functions run as
Python, and each program then distributes its passes among threads and checks for cancellation.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numba.extending import overload, register_jitable

from ketlab.engine.dense.kernels import table_format, tape
from ketlab.engine.dense.kernels.execute import run_passes
from ketlab.jit.decorators import DoubleArray, IntArray, RealArray, jit_kernel

F = TypeVar("F", bound=Callable[..., Any])

# The defaults of torch.optim.Adam, whose results these kernels reproduce.
_BETA_1 = 0.9
_BETA_2 = 0.999
_EPSILON = 1e-8
# First indices of Adam's state array, whose second index is the symbol. BEST_POINT and
# BEST_GRADIENT belong to the lowest energy so far, and MAX_ABS_GRADIENT is a running maximum.
POINT, GRADIENT, FIRST_MOMENT, SECOND_MOMENT, BEST_POINT, BEST_GRADIENT, MAX_ABS_GRADIENT = range(7)


class EncodedProgram(NamedTuple):
    """The arguments of `run_passes` that define a program."""

    mode: int
    passes: IntArray
    rows: IntArray
    items: IntArray


class EnergyPlan(NamedTuple):
    """The read-only inputs of an energy evaluation.

    Each of the four programs is an EncodedProgram in compiled code, and a function in Python.
    """

    forward: Any
    hamiltonian: Any
    overlap: Any
    backward: Any
    # The angle expressions, in the format of `tape.py`.
    instructions: IntArray
    links: IntArray
    factors: DoubleArray
    # H = energy_offset + energy_scale · Σ term_weights[k] · P_k
    term_weights: DoubleArray
    energy_offset: float
    energy_scale: float
    rounding_error: float


class Workspace(NamedTuple):
    """The arrays that one thread writes during an energy evaluation."""

    ket: RealArray
    bra: RealArray
    node_values: DoubleArray
    node_gradients: DoubleArray
    angles: DoubleArray
    overlaps: DoubleArray
    tables: RealArray
    sums: DoubleArray
    staging: DoubleArray


def _inline_jitable(function: F) -> F:
    """Leave `function` callable from Python, and inline it into the kernels that call it."""
    return cast(F, register_jitable(inline="always")(function))


def _run_program(
    program: Any, workspace: Workspace, state: RealArray, other: RealArray, values: DoubleArray
) -> None:
    """Run `program`, and add each item's overlap to `workspace.overlaps`."""
    overlaps = program(state, other, values)
    workspace.overlaps[: len(overlaps)] += overlaps


@overload(_run_program, strict=False, inline="always")  # type: ignore[untyped-decorator]
def _get_compiled_run_program(*_: Any) -> Any:
    """Return the implementation that replaces `_run_program` in compiled code."""

    def run_program(
        program: EncodedProgram,
        workspace: Workspace,
        state: RealArray,
        other: RealArray,
        values: DoubleArray,
    ) -> None:
        for k in range(len(program.passes)):
            block_bits = program.passes[k, table_format.BLOCK_BITS]
            tile_count = 1 << (block_bits - program.passes[k, table_format.TILE_DIM])
            run_passes(
                state, other, program.mode, program.passes[k : k + 1], np.int64(0), tile_count,  # type: ignore[arg-type]
                program.rows, program.items, values, workspace.overlaps,
                workspace.tables, workspace.sums, workspace.staging,
            )  # fmt: skip

    return run_program


@_inline_jitable
def _evaluate_point(
    plan: EnergyPlan, workspace: Workspace, point: DoubleArray, gradient: DoubleArray
) -> float:
    """Return ⟨ψ|H|ψ⟩, or NaN if an angle is not finite. Fill `gradient` unless it is empty."""
    ket = workspace.ket
    bra = workspace.bra
    angles = workspace.angles
    overlaps = workspace.overlaps
    is_finite = tape.fill_angles(
        plan.instructions, plan.links, plan.factors, point, workspace.node_values, angles
    )
    ket[:32].fill(0)  # the widest block; the program writes the rest before reading it
    ket[0] = 1
    bra.fill(0)
    _run_program(plan.forward, workspace, ket, ket, angles)
    _run_program(plan.hamiltonian, workspace, ket, bra, plan.term_weights)
    overlaps[0, 0] = 0
    _run_program(plan.overlap, workspace, ket, bra, plan.term_weights)
    expectation = overlaps[0, 0]
    # Divide by ⟨ψ|ψ⟩, because rounding changes the state's norm.
    overlaps[0, 0] = 0
    _run_program(plan.overlap, workspace, ket, ket, plan.term_weights)
    energy: float = plan.energy_offset + plan.energy_scale * expectation / overlaps[0, 0]
    if len(gradient):
        # U = exp(-iθP/2), so dE/dθ = Im⟨λ|P|ψ⟩, with ψ and λ = Hψ both rewound to this rotation.
        overlaps.fill(0)
        tape.negate_angles(angles)
        _run_program(plan.backward, workspace, ket, bra, angles)
        tape.negate_angles(angles)
        tape.propagate_gradient(
            plan.instructions, plan.links, plan.factors, workspace.node_values, overlaps,
            plan.energy_scale, plan.rounding_error, workspace.node_gradients, gradient,
        )  # fmt: skip
    return energy if is_finite else math.nan


@jit_kernel
def evaluate_points(
    plan: EnergyPlan,
    workspace: Workspace,
    points: DoubleArray,
    energies: DoubleArray,
    gradient: DoubleArray,
) -> None:
    """Fill `energies` for all `points`, and `gradient`, unless it is empty, for the last point."""
    for k in range(len(points)):
        energies[k] = _evaluate_point(plan, workspace, points[k], gradient)


@jit_kernel
def apply_adam_update(adam_state: DoubleArray, step: int, learning_rate: float) -> None:
    """Update the moments and the point from the current gradient. `step` counts from 1."""
    first_correction = 1 - _BETA_1 ** float(step)
    second_correction = 1 - _BETA_2 ** float(step)
    for k in range(adam_state.shape[1]):
        gradient = adam_state[GRADIENT, k]
        adam_state[FIRST_MOMENT, k] += (1 - _BETA_1) * (gradient - adam_state[FIRST_MOMENT, k])
        adam_state[SECOND_MOMENT, k] += (1 - _BETA_2) * (
            gradient * gradient - adam_state[SECOND_MOMENT, k]
        )
        denominator = math.sqrt(adam_state[SECOND_MOMENT, k] / second_correction) + _EPSILON
        adam_state[POINT, k] -= (
            learning_rate / first_correction * adam_state[FIRST_MOMENT, k] / denominator
        )


@jit_kernel
def record_point(adam_state: DoubleArray, energy: float, lowest_energy: float) -> float:
    """Update the best point and the gradient maxima, and return the new lowest energy."""
    for k in range(adam_state.shape[1]):
        adam_state[MAX_ABS_GRADIENT, k] = max(
            adam_state[MAX_ABS_GRADIENT, k], abs(adam_state[GRADIENT, k])
        )
        if energy < lowest_energy:
            adam_state[BEST_POINT, k] = adam_state[POINT, k]
            adam_state[BEST_GRADIENT, k] = adam_state[GRADIENT, k]
    return energy if energy < lowest_energy else lowest_energy


@jit_kernel
def run_adam_steps(
    plan: EnergyPlan,
    workspace: Workspace,
    adam_state: DoubleArray,
    completed_steps: int,
    learning_rate: float,
    lowest_energy: float,
    energies: DoubleArray,
) -> float:
    """Take one Adam step for each entry of `energies`, which receives the energy after that step.

    Return the new lowest energy.
    """
    for k in range(len(energies)):
        apply_adam_update(adam_state, completed_steps + k + 1, learning_rate)
        energies[k] = _evaluate_point(plan, workspace, adam_state[POINT], adam_state[GRADIENT])
        lowest_energy = record_point(adam_state, energies[k], lowest_energy)
    return lowest_energy
