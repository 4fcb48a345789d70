"""Evaluate the energy over a grid of parameter values.

The energy is a trigonometric polynomial in a symbol that enters its angles linearly. A polynomial
of degree d is determined by 2d + 1 samples, so a finer axis is interpolated exactly from those.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Term
from ketlab.engine.dense.lowering import RotationProgram
from ketlab.engine.precision import (
    BASE_ERROR,
    DOUBLE,
    MIN_SIGNAL_TO_ERROR,
    compute_coefficient_norm,
    has_time_for_double,
)
from ketlab.errors import DeadlineExceededError
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.deadlines import MAX_PREDICTED_DEADLINES, ProgressMonitor, start_grace_period
from ketlab.solvers.spectrum import RealVector
from ketlab.variational.cancellation import (
    compute_cancellation_threshold,
    flush_to_zero,
    recompute_in_double,
)
from ketlab.variational.frequencies import collect_frequencies
from ketlab.variational.objective import choose_precision, open_objective, round_energies

_MAX_BASIS_ENTRIES = 1 << 22  # in the matrix that maps Fourier coefficients to an axis
_MAX_PHASE_RADIANS = 1e6  # a larger multiple of an angle loses significant digits


class _FourierSeries(NamedTuple):
    """The form of the energy along one axis: harmonics 0 to `degree` of `frequency`."""

    frequency: float
    degree: int

    @property
    def sample_values(self) -> RealVector:
        return np.linspace(0, 2 * np.pi / self.frequency, 2 * self.degree + 1, endpoint=False)

    def interpolate_axis(self, energies: RealVector, axis: int, values: RealVector) -> RealVector:
        """Convert dimension `axis` of `energies` from `sample_values` to `values`."""
        coefficients = np.fft.rfft(np.moveaxis(energies, axis, -1), norm="forward")
        coefficients[..., 1:] *= 2
        basis = np.exp(1j * self.frequency * np.outer(np.arange(self.degree + 1), values))
        return np.moveaxis((coefficients @ basis).real, -1, axis)


def _find_fourier_series(
    frequencies: Sequence[float] | None, values: RealVector
) -> _FourierSeries | None:
    """Return the axis's series, if it is periodic and cheaper to sample than `values`."""
    if frequencies is None:
        return None
    fundamental = min(frequencies, default=1.0)
    harmonics = np.array(frequencies) / fundamental
    degree = np.rint(harmonics).sum()
    is_periodic = np.allclose(harmonics, np.rint(harmonics), rtol=1e-14, atol=0)
    is_precise = (
        fundamental > 1e-100 and degree * fundamental * np.abs(values).max() < _MAX_PHASE_RADIANS
    )
    is_cheaper = 2 * degree + 1 < len(values) and degree * len(values) <= _MAX_BASIS_ENTRIES
    if is_periodic and is_precise and is_cheaper:
        return _FourierSeries(fundamental, int(degree))
    return None


class SweepResult(NamedTuple):
    """The energies of a grid, and the precision in which the whole grid was evaluated."""

    energies: RealVector  # a dimension for each axis, in their order; NaN at an unfinished point
    precision: str


def _build_base_point(circuit: Circuit, fixed_values: Mapping[str, float]) -> RealVector:
    return np.array([fixed_values.get(symbol, 0.0) for symbol in circuit.symbols], np.float64)


def _evaluate_grid(
    circuit: Circuit,
    terms: Sequence[Term],
    axes: Mapping[str, RealVector],
    fixed_values: Mapping[str, float],
    precision: str,
    device: str,
    context: ExecutionContext,
) -> tuple[RealVector, int]:
    """Return the energies, and the number of circuit evaluations that they required."""
    base_point = _build_base_point(circuit, fixed_values)
    symbol_indices = [circuit.symbols.index(symbol) for symbol in axes]
    series_by_axis: list[_FourierSeries | None] = []
    samples_by_axis: list[RealVector] = []

    def choose_samples(program: RotationProgram) -> int:
        """Return the evaluation count, which sets the size class. Interpolated points are free."""
        frequencies = collect_frequencies(program, list(axes), context)
        for symbol, values in axes.items():
            series = _find_fourier_series(frequencies.get(symbol), values)
            series_by_axis.append(series)
            samples_by_axis.append(series.sample_values if series else values)
        return math.prod(map(len, samples_by_axis))

    with open_objective(
        circuit, terms, precision, device, choose_samples, "Sweeping", context
    ) as objective:
        # Interpolating an axis requires all its samples, so those axes vary fastest.
        axis_order = sorted(range(len(axes)), key=lambda axis: series_by_axis[axis] is not None)
        shape = tuple(len(samples_by_axis[axis]) for axis in axis_order)
        evaluation_count = math.prod(shape)

        def build_points(start: int, stop: int) -> RealVector:
            points = np.tile(base_point, (stop - start, 1))
            grid_indices = np.unravel_index(np.arange(start, stop), shape)
            for axis, sample_indices in zip(axis_order, grid_indices, strict=True):
                points[:, symbol_indices[axis]] = samples_by_axis[axis][sample_indices]
            return points

        energies: RealVector = np.full(evaluation_count, np.nan)
        # A block holds all samples of the interpolated axes. It is the smallest partial result.
        block_size = math.prod(len(series.sample_values) for series in series_by_axis if series)
        block_count = evaluation_count // block_size
        monitor = ProgressMonitor(context, "Sweeping", "Use fewer points", MAX_PREDICTED_DEADLINES)
        block_monitor = ProgressMonitor(context, "Sweeping", "Use fewer points")

        def report_progress(fraction: float) -> None:
            monitor.report_progress(fraction)
            block_monitor.check_projection(fraction * block_count)

        try:
            objective.compute_energies(evaluation_count, build_points, report_progress, energies)
        except DeadlineExceededError:
            has_result = np.isfinite(energies).reshape(block_count, block_size).all(axis=1).any()
            if context.remaining_seconds > 0 or not has_result:
                raise
            start_grace_period(context)
    energies = energies.reshape(shape).transpose(np.argsort(axis_order))
    for axis, (series, values) in enumerate(zip(series_by_axis, axes.values(), strict=True)):
        if series:
            energies = series.interpolate_axis(energies, axis, values)
    return round_energies(energies, objective.energy_scale, precision), evaluation_count


def _evaluate_masked_points(
    circuit: Circuit,
    terms: Sequence[Term],
    axes: Mapping[str, RealVector],
    fixed_values: Mapping[str, float],
    mask: NDArray[np.bool_],
    device: str,
    context: ExecutionContext,
) -> RealVector:
    """Return the complex128 energies of the grid points in `mask`, in row-major order."""
    indices = dict(zip(axes, np.nonzero(mask), strict=True))
    base_point = _build_base_point(circuit, fixed_values)

    def build_points(start: int, stop: int) -> RealVector:
        points = np.tile(base_point, (stop - start, 1))
        for symbol, values in axes.items():
            points[:, circuit.symbols.index(symbol)] = values[indices[symbol][start:stop]]
        return points

    point_count = int(np.count_nonzero(mask))
    with open_objective(
        circuit, terms, DOUBLE, device, point_count, "Sweeping", context
    ) as objective:
        return objective.compute_energies(point_count, build_points)


def _is_resolved_in_single(energies: RealVector, terms: Sequence[Term]) -> bool:
    """Return False if the energies, or their differences, are near the complex64 error."""
    signal = np.ptp(energies) if energies.size > 1 else abs(energies.item())
    return bool(signal >= MIN_SIGNAL_TO_ERROR * BASE_ERROR * compute_coefficient_norm(terms))


def sweep_energies(
    circuit: Circuit,
    terms: Sequence[Term],
    axes: Mapping[str, RealVector],
    fixed_values: Mapping[str, float],
    precision: str | None,
    device: str,
    context: ExecutionContext,
) -> SweepResult:
    """Return the energy at each point of the grid `axes`, with other symbols at `fixed_values`.

    With `precision` None, use complex64 where it is sufficient, and recompute in complex128 the
    energies whose terms cancel.
    """
    grid_precision = precision or choose_precision(circuit, terms, device, "Sweeping", context)
    initial_seconds = context.remaining_seconds
    energies, evaluation_count = _evaluate_grid(
        circuit, terms, axes, fixed_values, grid_precision, device, context
    )
    if precision or grid_precision == DOUBLE:
        return SweepResult(energies, grid_precision)
    is_complete = not np.isnan(energies).any()
    is_unresolved = is_complete and not _is_resolved_in_single(energies, terms)
    cancelled_mask = np.abs(energies) < compute_cancellation_threshold(circuit, terms)
    if not is_unresolved and not cancelled_mask.any():
        return SweepResult(energies, grid_precision)
    # Interpolation can make the whole grid cheaper than its cancelled points.
    needs_grid = is_unresolved or np.count_nonzero(cancelled_mask) >= evaluation_count

    def recompute_energies() -> SweepResult | None:
        if needs_grid:
            double_energies, _ = _evaluate_grid(
                circuit, terms, axes, fixed_values, DOUBLE, device, context
            )
            if np.isnan(double_energies).any():
                return None
            if is_unresolved:
                return SweepResult(double_energies, DOUBLE)
            recomputed = double_energies[cancelled_mask]
        else:
            recomputed = _evaluate_masked_points(
                circuit, terms, axes, fixed_values, cancelled_mask, device, context
            )
        energies[cancelled_mask] = flush_to_zero(recomputed, terms)
        return SweepResult(energies, grid_precision)

    has_time = is_complete and (not needs_grid or has_time_for_double(initial_seconds, context))
    result = recompute_in_double(
        recompute_energies, circuit, terms, device, "Sweeping", context, has_time=has_time
    )
    return result or SweepResult(energies, grid_precision)
