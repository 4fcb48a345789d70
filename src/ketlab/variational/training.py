"""Minimize or maximize a circuit's energy, from one or more starting points."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING

import numpy as np

from ketlab.circuit.angles import Expression, evaluate_angle
from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Term
from ketlab.engine.precision import DOUBLE, has_time_for_double
from ketlab.errors import DeadlineExceededError
from ketlab.runtime.context import ExecutionContext
from ketlab.solvers.eigensolver import compute_ground_energy_if_small
from ketlab.solvers.spectrum import RealVector
from ketlab.variational.cancellation import (
    compute_cancellation_threshold,
    flush_to_zero,
    recompute_in_double,
)
from ketlab.variational.frequencies import compute_parameter_units
from ketlab.variational.objective import open_objective, round_energies
from ketlab.variational.perturbation import ParameterPoint, escape_stationary_point, evaluate_point

if TYPE_CHECKING:
    from ketlab.variational.optimizers import OptimizationRun

# In each parameter's unit. A large radius finds other minima. A small one suits an ansatz whose
# initial values are a good guess, since its best minima are nearby.
_RESTART_RADII = (np.pi, 1.0, 0.3)
_NEGLIGIBLE_ROTATION_RADIANS = 3e-7
# An energy equals the exact one if it is within either of these fractions of a coefficient.
_SMALLEST_COEFFICIENT_TOLERANCE = 1e-4
_LARGEST_COEFFICIENT_TOLERANCE = 1e-6


@dataclass(frozen=True)
class TrainingOptions:
    """The optimizer and its settings. `steps` applies to each of the `restarts` + 1 runs."""

    optimizer: str
    steps: int
    learning_rate: float
    maximize: bool
    restarts: int
    seed: int
    precision: str
    device: str


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of all runs. Runs always minimize; `to_reported_energies` restores the sign."""

    best_run: "OptimizationRun"  # the run that reached the lowest energy
    lowest_energies: RealVector  # of each run
    timed_out: bool
    options: TrainingOptions
    energy_scale: float
    minimized_terms: Sequence[Term]  # negated if `options.maximize`
    initial_values: Mapping[str, float]
    symbols: Sequence[str]
    expressions: Collection[Expression]  # these can amplify the rounding of a symbol's value
    recomputed_start_energy: float | None = None  # in complex128, if its terms cancelled

    def to_reported_energies(self, energies: RealVector) -> RealVector:
        """Convert minimized energies to those of the caller's Hamiltonian, and round them."""
        signed = -energies if self.options.maximize else energies
        reported = round_energies(signed + 0.0, self.energy_scale, self.options.precision)
        if self.recomputed_start_energy is None:
            return reported
        is_start = energies == self.best_run.start.energy
        return np.where(is_start, self.recomputed_start_energy, reported)

    def get_parameter_values(self, point: ParameterPoint) -> dict[str, float]:
        """Return the values by symbol. In complex64, round those that the caller did not set."""
        values = dict(zip(self.symbols, point.values.tolist(), strict=True))
        if self.options.precision == DOUBLE:
            return values
        rounded_values = {
            symbol: value if value == self.initial_values.get(symbol) else _round_parameter(value)
            for symbol, value in values.items()
        }
        angle_errors = (
            evaluate_angle(angle, rounded_values) - evaluate_angle(angle, values)
            for angle in self.expressions
        )
        if all(abs(error) < _NEGLIGIBLE_ROTATION_RADIANS for error in angle_errors):
            return rounded_values
        return values

    @property
    def gap_to_exact(self) -> float | None:
        """The distance from the exact optimum: 0 within tolerance, or None if it is unknown."""
        exact_energy = compute_ground_energy_if_small(self.minimized_terms)
        if exact_energy is None:
            return None
        gap = self.best_run.best.energy - exact_energy
        magnitudes = (abs(coefficient) for pauli, coefficient in self.minimized_terms if pauli)
        tolerance = max(
            _SMALLEST_COEFFICIENT_TOLERANCE * min(magnitudes, default=0.0),
            _LARGEST_COEFFICIENT_TOLERANCE * self.energy_scale,
        )
        return gap if gap > tolerance else 0.0


def _round_parameter(value: float) -> float:
    return round(value, 7) if abs(value) >= 0.1 else float(f"{value:.7g}")


def _generate_restart_values(
    center: RealVector, units: RealVector, restart_count: int, rng: np.random.Generator
) -> Iterator[RealVector]:
    for radius in islice(cycle(_RESTART_RADII), restart_count):
        yield center + units * rng.uniform(-radius, radius, len(center))


def _run_training(
    circuit: Circuit,
    terms: Sequence[Term],
    initial_values: Mapping[str, float],
    options: TrainingOptions,
    context: ExecutionContext,
) -> TrainingResult:
    sign = -1 if options.maximize else 1
    if options.maximize:
        terms = [Term(pauli, -coefficient) for pauli, coefficient in terms]
    run_count = options.restarts + 1
    total_steps = run_count * options.steps
    start_values = np.array([initial_values.get(name, 0.0) for name in circuit.symbols], np.float64)
    perturbable_mask = np.array([name not in initial_values for name in circuit.symbols])
    rng = np.random.default_rng(options.seed)
    lowest_energies: list[float] = []

    def report_step(step: int, energy: float) -> None:
        context.check_deadline()
        completed_steps = len(lowest_energies) * options.steps + step
        message = f"Training: energy {sign * energy:.6g}"
        context.report_progress(completed_steps / total_steps, 1, message)

    with open_objective(
        circuit,
        terms,
        options.precision,
        options.device,
        total_steps,
        "Training",
        context,
        with_gradient=True,
    ) as objective:
        from ketlab.variational.optimizers import OPTIMIZERS  # imports numba, which is now loaded

        units = compute_parameter_units(objective.rotations, circuit.symbols, context)
        create_run = partial(
            OPTIMIZERS[options.optimizer],
            objective,
            perturbable_mask=perturbable_mask,
            units=units,
            rng=rng,
            report_step=report_step,
        )
        start = unperturbed_start = evaluate_point(objective, start_values)
        if not initial_values:
            with suppress(DeadlineExceededError):
                start = escape_stationary_point(objective, unperturbed_start, units, rng)
        best_run = run = create_run(start)
        run.minimize_energy(options.steps, options.learning_rate)
        run.was_perturbed |= start is not unperturbed_start
        lowest_energies.append(run.best.energy)
        with suppress(DeadlineExceededError):
            for values in _generate_restart_values(start_values, units, options.restarts, rng):
                context.check_deadline()
                run = create_run(evaluate_point(objective, values))
                run.minimize_energy(options.steps, options.learning_rate)
                lowest_energies.append(run.best.energy)
                if run.best.energy < best_run.best.energy:
                    best_run = run
    angles = objective.rotations.symbolic_angles.values()
    return TrainingResult(
        best_run=best_run,
        lowest_energies=np.array(lowest_energies),
        timed_out=len(lowest_energies) < run_count or run.stop_reason == "deadline",
        options=options,
        energy_scale=objective.energy_scale,
        minimized_terms=terms,
        initial_values=initial_values,
        symbols=circuit.symbols,
        expressions={angle for angle in angles if isinstance(angle, Expression)},
    )


def _collect_later_energies(result: TrainingResult) -> RealVector:
    """Return the reported energies of all points other than the start of the best run."""
    run = result.best_run
    other_minima = np.delete(result.lowest_energies, result.lowest_energies.argmin())
    if all(np.array_equal(point.values, run.start.values) for point in (run.final, run.best)):
        return other_minima
    losses = run.losses
    later_losses = np.empty(0) if losses is None else losses[1:]
    return np.concatenate((other_minima, later_losses, [run.final.energy, run.best.energy]))


def train_parameters(
    circuit: Circuit,
    terms: Sequence[Term],
    initial_values: Mapping[str, float],
    options: TrainingOptions,
    context: ExecutionContext,
    *,
    allow_double: bool = False,
) -> TrainingResult:
    """Optimize the energy. Symbols not in `initial_values` start at 0, and may be perturbed.

    With `allow_double`, reported energies whose terms cancel are recomputed in complex128. The
    result's `options.precision` is the precision that the optimizer used.
    """
    initial_seconds = context.remaining_seconds
    result = _run_training(circuit, terms, initial_values, options, context)
    if not allow_double or options.precision == DOUBLE:
        return result
    start = result.best_run.start
    threshold = compute_cancellation_threshold(circuit, terms)

    def repeat_training() -> TrainingResult | None:
        double_options = replace(options, precision=DOUBLE)
        repeated = _run_training(circuit, terms, initial_values, double_options, context)
        return None if repeated.timed_out else repeated

    def recompute_start() -> TrainingResult:
        with open_objective(
            circuit, terms, DOUBLE, options.device, 1, "Training", context
        ) as objective:
            energies = objective.compute_energies(1, lambda *_: np.array([start.values]))
        return replace(result, recomputed_start_energy=flush_to_zero(energies, terms).item())

    # The points of intermediate steps are not stored, so their energies require a second run.
    if (np.abs(_collect_later_energies(result)) < threshold).any():
        recompute = repeat_training
        has_time = has_time_for_double(initial_seconds, context)
    elif abs(start.energy) < threshold:
        recompute = recompute_start
        has_time = not result.timed_out
    else:
        return result
    recomputed = recompute_in_double(
        recompute, circuit, terms, options.device, "Training", context, has_time=has_time
    )
    return recomputed or result
