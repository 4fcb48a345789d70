"""The frequency of each rotation in each symbol: |d(rotation angle) / d(symbol)|."""

import math
from collections.abc import Sequence

import numpy as np

from ketlab.circuit.angles import Expression, Symbol, iterate_symbols, to_linear_form
from ketlab.engine.dense.lowering import RotationProgram
from ketlab.runtime.context import ExecutionContext
from ketlab.solvers.spectrum import RealVector

# A symbol whose frequencies are within this factor of 1 is treated as an angle in radians.
_MAX_ANGLE_FREQUENCY = 32
_MAX_UNIT_EXPONENT = 1000


def collect_frequencies(
    program: RotationProgram, symbols: Sequence[str], context: ExecutionContext
) -> dict[str, list[float]]:
    """Return the rotation frequencies by symbol, omitting symbols that occur nonlinearly."""
    frequencies: dict[str, list[float]] = {symbol: [] for symbol in symbols}
    for rotation_index, angle in context.iterate_with_checks(program.symbolic_angles.items()):
        for operand, factor in to_linear_form(angle).items():
            if isinstance(operand, Expression):
                for symbol in iterate_symbols(operand):
                    frequencies.pop(symbol, None)
            elif isinstance(operand, Symbol) and operand.name in frequencies and factor:
                frequencies[operand.name].append(abs(factor * program.weights[rotation_index]))
    return frequencies


def _compute_unit(frequencies: Sequence[float]) -> float:
    if frequencies and min(frequencies) > _MAX_ANGLE_FREQUENCY:
        frequency = max(frequencies)
    else:
        frequency = sum(frequencies)
        if not 0 < frequency < 1 / _MAX_ANGLE_FREQUENCY:
            return 1.0
    exponent = np.clip(math.log2(frequency), -_MAX_UNIT_EXPONENT, _MAX_UNIT_EXPONENT)
    return math.ldexp(1, -round(exponent))


def compute_parameter_units(
    program: RotationProgram, symbols: Sequence[str], context: ExecutionContext
) -> RealVector:
    """Return, for each symbol, the change that rotates the circuit by about one radian.

    A symbol such as a time in seconds has a unit far from 1. Units are powers of two, so dividing
    a value by its unit is exact.
    """
    frequencies = collect_frequencies(program, symbols, context)
    return np.array([_compute_unit(frequencies.get(symbol, ())) for symbol in symbols])
