"""The Adam and L-BFGS optimizers. An instance is one run from one starting point."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ketlab.engine.dense.adjoint import AdamState, AdjointObjective
from ketlab.errors import DeadlineExceededError
from ketlab.runtime.blas import disable_scipy_blas_threads
from ketlab.solvers.spectrum import RealVector
from ketlab.variational.perturbation import (
    ParameterMask,
    ParameterPoint,
    evaluate_point,
    perturb_stalled_parameters,
)

_GRADIENT_TOLERANCE = 1e-3  # of the gradient norm, relative to the largest coefficient
_PEAK_GRADIENT_FRACTION = 0.1  # of the gradient norm, relative to its peak in the run
_MAX_STORED_LOSSES = 1 << 22


class OptimizationRun(ABC):
    """One minimization of the objective from `start`.

    `perturbable_mask` marks the parameters that may be perturbed if they stall. `units` holds each
    parameter's equivalent of one radian. `report_step(step, energy)` is called between steps, and
    raises DeadlineExceededError to end the run.
    """

    zero_gradient_mask: ParameterMask  # the parameters whose gradient has been 0 at every point

    def __init__(
        self,
        objective: AdjointObjective,
        start: ParameterPoint,
        perturbable_mask: ParameterMask,
        units: RealVector,
        rng: np.random.Generator,
        report_step: Callable[[int, float], None],
    ) -> None:
        self._objective = objective
        self._perturbable_mask = perturbable_mask
        self._units = units
        self._rng = rng
        self._report_step = report_step
        self._energy_batches = [np.array([start.energy])]
        self.start = self.final = self.best = start
        self.zero_gradient_mask = start.gradient == 0
        self.was_perturbed = False
        self.step_count = 0
        self.stop_reason = "steps"

    @property
    def losses(self) -> RealVector | None:
        """The energy before each step, or None if `step_count` exceeds _MAX_STORED_LOSSES."""
        if self.step_count > _MAX_STORED_LOSSES:
            return None
        return np.concatenate(self._energy_batches)[:-1]

    @property
    def gradient_norm(self) -> float:
        """The 2-norm of the gradient at the final point."""
        return math.hypot(*self.final.gradient)

    @property
    def converged(self) -> bool:
        """Whether the final gradient, scaled by the parameters' units, is within tolerance."""
        scaled_norm = math.hypot(*(self.final.gradient * self._units))
        return scaled_norm <= _GRADIENT_TOLERANCE * self._objective.energy_scale

    @property
    def _stalled_mask(self) -> ParameterMask:
        return self.zero_gradient_mask & self._perturbable_mask

    def minimize_energy(self, max_steps: int, learning_rate: float) -> None:
        """Run up to `max_steps` steps. At the deadline, the best point becomes the final one."""
        try:
            self._run_steps(max_steps, learning_rate)
        except DeadlineExceededError:
            self.final = self.best
            self.stop_reason = "deadline"

    @abstractmethod
    def _run_steps(self, max_steps: int, learning_rate: float) -> None: ...

    def _record_steps(self, energies: RealVector) -> None:
        self.step_count += len(energies)
        if self.step_count <= _MAX_STORED_LOSSES:
            self._energy_batches.append(energies)

    def _try_perturbation(self) -> bool:
        """Perturb the stalled parameters. Return True if that lowered the energy."""
        perturbed = perturb_stalled_parameters(
            self._objective, self.final, self._stalled_mask, self._units, self._rng
        )
        if perturbed is self.final:
            return False
        self.final = perturbed
        self.was_perturbed = True
        self.zero_gradient_mask &= perturbed.gradient == 0
        self.best = min(self.best, perturbed, key=lambda point: point.energy)
        if self.step_count:
            self._energy_batches[-1][-1] = perturbed.energy
        return True


class Adam(OptimizationRun):
    """Adam, with batches of steps run in a compiled kernel."""

    _peak_gradient_norm = 0.0  # the norm of each parameter's largest absolute gradient so far

    @property
    def converged(self) -> bool:
        """Whether the gradient is within tolerance, and also well below its peak.

        Adam stops at a step count, possibly while descending the small gradient of a weak term.
        """
        max_norm = _PEAK_GRADIENT_FRACTION * self._peak_gradient_norm
        return super().converged and self.gradient_norm <= max_norm

    def _run_steps(self, max_steps: int, learning_rate: float) -> None:
        state = AdamState(len(self.zero_gradient_mask))
        state.max_abs_gradient[:] = np.abs(self.start.gradient)
        while self.step_count < max_steps:
            self._report_step(self.step_count, self.final.energy)
            # A parameter's gradient can become nonzero after a few steps. So check at doubling
            # intervals, and perturb only if the last batch left all stalled parameters stalled.
            stalled_count = np.count_nonzero(self._stalled_mask)
            checkpoint = max_steps
            if stalled_count:
                checkpoint = min(1 << self.step_count.bit_length(), max_steps)
            batch_steps = min(checkpoint - self.step_count, self._objective.batch_size)
            self._run_batch(state, batch_steps, learning_rate)
            is_at_checkpoint = self.step_count == checkpoint
            if is_at_checkpoint and np.count_nonzero(self._stalled_mask) == stalled_count:
                self._try_perturbation()

    def _run_batch(self, state: AdamState, batch_steps: int, learning_rate: float) -> None:
        state.point[:] = self.final.values
        state.gradient[:] = self.final.gradient
        energies, lowest_energy = self._objective.run_adam_steps(
            state, self.step_count, batch_steps, learning_rate, self.best.energy
        )
        self._record_steps(energies)
        self.final = ParameterPoint(state.point.copy(), float(energies[-1]), state.gradient.copy())
        if lowest_energy < self.best.energy:
            self.best = ParameterPoint(
                state.best_point.copy(), lowest_energy, state.best_gradient.copy()
            )
        self.zero_gradient_mask &= state.max_abs_gradient == 0
        self._peak_gradient_norm = math.hypot(*state.max_abs_gradient)


class Lbfgs(OptimizationRun):
    """scipy's L-BFGS-B, restarted after each successful perturbation."""

    def _run_steps(self, max_steps: int, learning_rate: float) -> None:
        while self.step_count < max_steps:
            self._run_scipy_minimizer(max_steps - self.step_count)
            if self.step_count < max_steps and not self._try_perturbation():
                self.stop_reason = "converged" if self.converged else "stalled"
                return

    def _run_scipy_minimizer(self, max_steps: int) -> None:
        """Minimize in scaled variables: scipy's tolerances and first step assume values near 1."""
        from scipy.optimize import minimize

        disable_scipy_blas_threads()
        energy_scale = self._objective.energy_scale
        energy_offset = self.final.energy
        latest = self.final

        def evaluate_scaled(scaled_values: RealVector) -> tuple[float, RealVector]:
            nonlocal latest
            self._report_step(self.step_count, self.final.energy)
            values = scaled_values * self._units
            if not np.array_equal(values, latest.values):
                latest = evaluate_point(self._objective, values)
            self.zero_gradient_mask &= latest.gradient == 0
            self.best = min(self.best, latest, key=lambda point: point.energy)
            scaled_energy = (latest.energy - energy_offset) / energy_scale
            scaled_gradient = latest.gradient * self._units / energy_scale
            return scaled_energy, scaled_gradient

        def accept_step(_: Any) -> None:
            self.final = latest
            self._record_steps(np.array([latest.energy]))

        # A line search cannot detect a decrease below the energy's rounding error, so stop there.
        relative_error = self._objective.rounding_error / energy_scale
        options: dict[str, float] = {
            "maxiter": max_steps,
            "maxfun": 40 * max_steps,
            "maxcor": 30,
            "ftol": max(relative_error / 16, 1e-14),
            "gtol": max(relative_error, 1e-8),
        }
        minimize(
            evaluate_scaled,
            self.final.values / self._units,
            jac=True,
            method="L-BFGS-B",
            callback=accept_step,
            options=options,
        )


OPTIMIZERS: dict[str, type[OptimizationRun]] = {"adam": Adam, "lbfgs": Lbfgs}
