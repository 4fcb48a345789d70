"""Compile the kernels on first use, and refuse a GPU that disagrees with the CPU engine."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ketlab.circuit.angles import Symbol
from ketlab.circuit.pauli import Term
from ketlab.engine.dense.adjoint import AdjointObjective
from ketlab.engine.dense.evolution import compute_final_state
from ketlab.engine.dense.lowering import ParityFrame, RotationProgram
from ketlab.engine.dense.warmup import create_context_without_deadline
from ketlab.engine.gpu.adjoint import open_device_objective
from ketlab.engine.gpu.device import lock_device
from ketlab.engine.gpu.intrinsics import IS_SIMULATED
from ketlab.engine.gpu.state import compute_device_state
from ketlab.errors import KetlabError, SdkUnavailableError
from ketlab.runtime.context import ExecutionContext

# Enough for several tiles and passes, and for every x mask on a thread's registers.
_BIT_COUNT, _ITEM_COUNT = (7, 16) if IS_SIMULATED else (18, 400)
_SHOT_COUNT = 2000
_MAX_SAMPLING_SIGMAS = 6
_TOLERANCES = {"complex64": 1e-4, "complex128": 1e-11}  # relative to the largest expected value

# A quantity's name, and its error in units of the tolerance.
_Comparison = Callable[[str, ExecutionContext], Iterator[tuple[str, float]]]


def _draw_program(rng: np.random.Generator) -> RotationProgram:
    """Return a rotation of each bit, followed by rotations and phases with random masks."""
    program = RotationProgram(_BIT_COUNT)
    unit_masks = [1 << bit for bit in range(_BIT_COUNT)]
    program.frame = ParityFrame(unit_masks, unit_masks)
    program.n_bits = _BIT_COUNT
    program.x_masks += unit_masks
    program.z_masks += unit_masks
    for _ in range(_ITEM_COUNT):
        x, z = rng.integers(1, 1 << _BIT_COUNT, 2).tolist()
        if rng.random() < 0.4:
            x = 0
        elif rng.random() < 0.7:  # dependent on the preceding x masks
            x = 0
            for previous_x in program.x_masks[-8:]:
                x ^= previous_x * int(rng.integers(2))
        if not (x & z).bit_count() & 1:
            z ^= x & -x
        program.x_masks.append(x)
        program.z_masks.append(z)
    program.weights += rng.uniform(0.2, 1.2, len(program.x_masks)).tolist()
    return program


def _draw_terms(rng: np.random.Generator) -> list[Term]:
    def draw_term(factor_count: int) -> Term:
        wires = np.sort(rng.choice(_BIT_COUNT, factor_count, replace=False)).tolist()
        letters = rng.choice(list("XYZ"), factor_count).tolist()
        return Term(tuple(zip(wires, letters, strict=True)), rng.normal())

    return [draw_term(1 + k % 3) for k in range(_ITEM_COUNT // 4)]


def _measure_error(actual: ArrayLike, expected: ArrayLike, precision: str) -> float:
    scale = _TOLERANCES[precision] * np.abs(expected).max()
    return float(np.abs(np.subtract(actual, expected)).max() / scale)


def _compare_states(precision: str, context: ExecutionContext) -> Iterator[tuple[str, float]]:
    rng = np.random.default_rng(0)
    program = _draw_program(rng)
    program.scale_odd_parity((0, 3), 0.6)
    program.scale_all(1.1)
    paulis = [(), *(term.pauli for term in _draw_terms(rng))]
    wires = range(_BIT_COUNT)
    readouts: dict[str, Callable[[Any], ArrayLike]] = {
        "amplitudes": lambda state: state.get_amplitudes(None),
        "expectations": lambda state: state.compute_expectations(paulis),
        "marginals": lambda state: state.compute_distribution((5, 0), keep_weights=True).to_dense(),
        "top probabilities": lambda state: [
            *state.compute_distribution(wires, keep_weights=False).top_outcomes.values()
        ],
    }
    with (
        compute_final_state(program, None, precision, context) as expected,
        compute_device_state(program, None, precision, context) as actual,
    ):
        for name, read_state in readouts.items():
            yield name, _measure_error(read_state(actual), read_state(expected), precision)
        # Compare the mean log-probability of the samples with its expectation.
        probabilities = abs(expected.get_amplitudes(None)) ** 2
        deviations = np.log(probabilities) - probabilities @ np.log(probabilities)
        samples = actual.sample_shots(wires, _SHOT_COUNT, rng)
        outcomes = samples.rows[samples.row_indices] @ (1 << np.array(wires[::-1]))
        sigma = np.sqrt(probabilities @ deviations**2 / _SHOT_COUNT)
        yield "samples", abs(deviations[outcomes].mean()) / (_MAX_SAMPLING_SIGMAS * sigma)


def _compare_gradients(precision: str, context: ExecutionContext) -> Iterator[tuple[str, float]]:
    rng = np.random.default_rng(0)
    program = _draw_program(rng)
    symbols = [f"angle_{k}" for k in range(len(program.x_masks) // 3)]
    program.symbolic_angles = {3 * k + 1: Symbol(name) for k, name in enumerate(symbols)}
    arguments = (program, symbols, _draw_terms(rng), precision, context)
    point = rng.uniform(0.2, 1, len(symbols))
    expected = np.hstack(AdjointObjective(*arguments).compute_energy_and_gradient(point))
    with open_device_objective(*arguments) as objective:
        actual = np.hstack(objective.compute_energy_and_gradient(point))
    yield "gradients", _measure_error(actual, expected, precision)


@cache
def _find_fault(compare: _Comparison, precision: str) -> str | None:
    """Return why the GPU must not be used, or None. A fault that may be transient is raised."""
    try:
        for name, error in compare(precision, create_context_without_deadline()):
            if not error <= 1:
                return f"its {name} in {precision} differ from the CPU engine's"
    except KetlabError:
        raise
    except Exception as error:  # numba-cuda fails in many ways with a toolkit that it does not fit
        cause = str(error).strip()[:200].partition("\n")[0]
        return f"numba-cuda raised {type(error).__name__}: {cause}"
    return None


def check_device(
    precision: str, context: ExecutionContext, *, with_gradients: bool = False
) -> None:
    """Raise SdkUnavailableError if the GPU fails its check, which each process runs once.

    The call's deadline is extended by the time of the check, most of which is compilation.
    """
    with lock_device(context):
        start_time = time.monotonic()
        fault = _find_fault(_compare_states, precision)
        if with_gradients and not fault:
            fault = _find_fault(_compare_gradients, precision)
        context.extend_deadline(time.monotonic() - start_time)
    if fault:
        raise SdkUnavailableError(
            f"Device 'cuda' failed its self-check: {fault}. Use device 'cpu'."
        )
