"""Points in parameter space, and perturbations that escape stationary points."""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ketlab.solvers.spectrum import RealVector

if TYPE_CHECKING:
    from ketlab.engine.dense.adjoint import AdjointObjective

ParameterMask: TypeAlias = NDArray[np.bool_]

_STEP_SIZES = np.array((0.1, 0.3, 0.8, 1.6, 3.0))  # in each parameter's unit
_MIN_DIRECTIONS = 2
_MAX_DIRECTIONS = 32


class ParameterPoint(NamedTuple):
    """Parameter values, with the energy and its gradient at those values."""

    values: RealVector
    energy: float
    gradient: RealVector


def evaluate_point(objective: "AdjointObjective", values: RealVector) -> ParameterPoint:
    """Compute the energy and its gradient at `values`."""
    return ParameterPoint(values, *objective.compute_energy_and_gradient(values))


def _search_directions(
    objective: "AdjointObjective", origin: ParameterPoint, directions: RealVector
) -> ParameterPoint:
    """Return the lowest trial point along `directions`, or `origin` if none is lower."""
    steps = directions[:, None] * _STEP_SIZES[:, None]
    trials = (origin.values + steps).reshape(-1, len(origin.values))
    energies = objective.compute_energies(len(trials), lambda start, stop: trials[start:stop])
    if energies.min() >= origin.energy - 4 * objective.rounding_error:
        return origin
    return evaluate_point(objective, trials[energies.argmin()])


def escape_stationary_point(
    objective: "AdjointObjective",
    point: ParameterPoint,
    units: RealVector,
    rng: np.random.Generator,
) -> ParameterPoint:
    """Search random directions for a lower energy if the gradient at `point` is zero.

    A cheaper objective is searched in more directions. Return `point` itself if it does not move.
    """
    if np.abs(point.gradient * units).max() > 4 * objective.rounding_error:
        return point
    directions_per_batch = objective.batch_size // len(_STEP_SIZES)
    direction_count = min(max(directions_per_batch, _MIN_DIRECTIONS), _MAX_DIRECTIONS)
    directions = rng.normal(size=(direction_count, len(point.values)))
    directions /= np.abs(directions).max(axis=1, keepdims=True)
    return _search_directions(objective, point, units * np.concatenate((directions, -directions)))


def perturb_stalled_parameters(
    objective: "AdjointObjective",
    point: ParameterPoint,
    stalled_mask: ParameterMask,
    units: RealVector,
    rng: np.random.Generator,
) -> ParameterPoint:
    """Perturb the parameters in `stalled_mask` by 0.1 unit, and line-search those that descend.

    Return `point` itself if no lower energy is found.
    """
    if not stalled_mask.any():
        return point
    direction = stalled_mask * units * rng.choice((-1.0, 1.0), len(stalled_mask))
    perturbed = evaluate_point(objective, point.values + _STEP_SIZES[0] * direction)
    descent_mask = direction * perturbed.gradient < 0
    if not descent_mask.any():
        return point
    return _search_directions(objective, point, np.array([direction * descent_mask]))
