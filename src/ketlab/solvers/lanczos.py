"""Compute the lowest levels of a large Hamiltonian by matrix-free Lanczos iteration.

One Lanczos run finds only one vector of a degenerate level. So each level has its own run, from a
random vector, in the space orthogonal to the levels that converged before it.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ketlab.engine.options import AMPLITUDE_BYTES
from ketlab.engine.precision import DOUBLE, SINGLE
from ketlab.engine.precompilation import wait_for_kernels
from ketlab.engine.results import Amplitudes
from ketlab.errors import DeadlineExceededError, LimitExceededError
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.deadlines import start_grace_period
from ketlab.solvers.spectrum import (
    EnergyLevels,
    PauliSum,
    RealVector,
    select_most_probable,
    split_ground_level,
)

if TYPE_CHECKING:
    from ketlab.engine.dense.krylov_basis import KrylovBasis

# These four are relative to the Hamiltonian's norm.
_RESIDUAL_TOLERANCE = {SINGLE: 3e-6, DOUBLE: 1e-10}  # a run stops at this residual
_DEGENERACY_TOLERANCE = {SINGLE: 1e-8, DOUBLE: 1e-11}  # closer levels count as one
# A run may converge to a mixture of levels closer than this, or skip one of them.
_MIN_RESOLVED_GAP = {SINGLE: 1e-4, DOUBLE: 1e-8}
_ROUNDING_ERROR = 1e-12

_MAX_RESIDUAL_FACTOR = 100  # the true residual of all levels may exceed the tolerance this much
_MAX_KRYLOV_STEPS = 300
_UPDATES_PER_SECOND = 3e9  # an update applies one term to one amplitude
_PREFERRED_BASIS_BYTES = 1 << 32
# Within these two limits, the search continues until it has found every ground state.
_MAX_DEGENERACY_SEARCH_BITS = 16
_MAX_GROUND_STATES = 16
_REFINEMENT_TIME_FRACTION = 0.05  # of the remaining time, reserved for the Rayleigh-Ritz step


class GroundLevelTimeoutError(DeadlineExceededError):
    """The deadline passed before the ground level converged."""

    def __init__(self, message: str, upper_bound: float = math.inf) -> None:
        super().__init__(message)
        self.upper_bound = upper_bound  # a Ritz value, so at or above the ground energy


def _deflate_row(basis: "KrylovBasis", row: int, converged_count: int) -> float:
    """Orthogonalize `row` against the first `converged_count` rows, and return its norm."""
    overlaps = basis.compute_inner_products(range(converged_count), row)
    return basis.combine_vectors(row, [row, *range(converged_count)], [1, *-overlaps])


def _run_lanczos_cycle(
    basis: "KrylovBasis",
    level: int,
    tolerance: float,
    report_iteration: Callable[[float, float], None],
) -> float | None:
    """Replace row `level` with its Ritz vector. Return its energy, or None if not converged.

    The later rows hold the Krylov vectors. They are neither normalized nor reorthogonalized against
    one another, since orthogonality is lost only after the lowest level has converged.
    """
    from scipy.linalg import eigh_tridiagonal

    norms = [_deflate_row(basis, level, level)]
    diagonal: list[float] = []
    for row in range(level, len(basis.vectors) - 1):
        if row > level:
            basis.combine_vectors(row + 1, [row - 1], [-norms[-1] / norms[-2]])
        else:
            basis.vectors[row + 1] = 0
        basis.add_hamiltonian_product(row + 1, row, 1 / norms[-1])
        diagonal.append(basis.compute_inner_products([row], row + 1)[0].real / norms[-1])
        norm = basis.combine_vectors(row + 1, [row + 1, row], [1, -diagonal[-1] / norms[-1]])
        # Deflate last: each term of the recurrence adds converged components, which would grow.
        if level:
            norm = _deflate_row(basis, row + 1, level)
        (energy,), eigenvectors = eigh_tridiagonal(
            diagonal, norms[1:], select="i", select_range=(0, 0)
        )
        residual = norm * abs(eigenvectors[-1, 0])
        report_iteration(float(energy), residual)
        if residual <= tolerance:
            break
        norms.append(norm)
    krylov_rows = range(level, level + len(diagonal))
    norm = basis.combine_vectors(level, krylov_rows, eigenvectors[:, 0] / norms[: len(krylov_rows)])
    basis.combine_vectors(level, [level], [1 / norm])
    return float(energy) if residual <= tolerance else None


def _find_level(
    basis: "KrylovBasis", level: int, level_count: int, tolerance: float, context: ExecutionContext
) -> float:
    """Converge row `level` from a random vector, and return its energy."""
    ritz_value: float | None = None

    def report_iteration(energy: float, residual: float) -> None:
        nonlocal ritz_value
        ritz_value = energy
        fraction = np.clip(np.log(max(residual, tolerance)) / np.log(tolerance), 0, 1)
        message = f"Solving: level {level + 1} of {level_count}"
        context.report_progress(level + fraction, level_count, message)

    start_vector = basis.vectors[level]
    np.random.default_rng(level).random(dtype=start_vector.dtype, out=start_vector)
    start_vector -= 0.5
    try:
        while (energy := _run_lanczos_cycle(basis, level, tolerance, report_iteration)) is None:
            pass  # the basis is full, so restart from the Ritz vector
    except DeadlineExceededError as timeout:
        if level or ritz_value is None:
            raise
        raise GroundLevelTimeoutError(str(timeout), ritz_value + tolerance) from None
    return energy


def _diagonalize_subspace(
    basis: "KrylovBasis", rows: Sequence[int]
) -> tuple[RealVector, Amplitudes, float]:
    """Return the Ritz values and vectors of H in the span of `rows`, and a bound on their error."""
    from scipy.linalg import eigh

    scratch_row = len(rows)
    columns = []
    residuals = []
    overlaps = np.array([basis.compute_inner_products(rows, row) for row in rows]).T
    for row in rows:
        basis.vectors[scratch_row] = 0
        basis.add_hamiltonian_product(scratch_row, row, 1.0)
        columns.append(basis.compute_inner_products(rows, scratch_row))
        projection = np.linalg.solve(overlaps, columns[-1])
        residuals.append(
            basis.combine_vectors(scratch_row, [scratch_row, *rows], [1, *-projection])
        )
    energies, eigenvectors = eigh(np.array(columns).T, overlaps)
    error_bound = np.linalg.norm(residuals) / np.linalg.eigvalsh(overlaps)[0] ** 0.5
    return energies, eigenvectors, float(error_bound)


def _refine_levels(
    basis: "KrylovBasis", converged_count: int, hamiltonian_norm: float, precision: str
) -> EnergyLevels:
    """Apply Rayleigh-Ritz to the converged rows, and rescale by `hamiltonian_norm`."""
    scaled_energies, eigenvectors, residual = _diagonalize_subspace(basis, range(converged_count))
    energies = scaled_energies * hamiltonian_norm
    tolerance = _DEGENERACY_TOLERANCE[precision] * hamiltonian_norm
    degeneracy, next_energy = split_ground_level(energies, tolerance)
    scratch_row = converged_count
    probabilities = np.zeros(basis.vectors.shape[1] // 2)
    for eigenvector in eigenvectors.T[:degeneracy]:
        basis.combine_vectors(scratch_row, range(converged_count), eigenvector / degeneracy**0.5)
        probabilities += basis.compute_probabilities(scratch_row)
    return EnergyLevels(
        energies,
        degeneracy,
        next_energy,
        select_most_probable(probabilities),
        error_bound=(residual + _ROUNDING_ERROR) * hamiltonian_norm,
        is_degeneracy_known=bool(np.ptp(scaled_energies) > _MIN_RESOLVED_GAP[precision]),
    )


def solve_lanczos(
    hamiltonian: PauliSum,
    min_level_count: int,
    level_count: int,
    precision: str,
    context: ExecutionContext,
) -> EnergyLevels:
    """Return the lowest `level_count` levels, or at the deadline at least `min_level_count`.

    For a small Hamiltonian in complex128, continue until a level is well above the ground level.
    """
    n_bits = hamiltonian.n_bits
    norm = hamiltonian.norm
    label = f"Solving on {n_bits} wires"
    row_bytes = AMPLITUDE_BYTES[precision] << n_bits
    min_rows = 3 * level_count + 8  # holds the levels in both precisions
    budget_rows = min(_PREFERRED_BASIS_BYTES, context.settings.max_memory_bytes // 2) // row_bytes
    row_count = max(min_rows, min(budget_rows, level_count + _MAX_KRYLOV_STEPS))
    max_level_count = level_count
    if precision == DOUBLE and n_bits <= _MAX_DEGENERACY_SEARCH_BITS:
        max_level_count = min(_MAX_GROUND_STATES + 1, (row_count - 8) // 3)
    memory_bytes = row_count * row_bytes + (24 << n_bits)  # with the ground state's probabilities
    context.require_memory(memory_bytes, label)
    wait_for_kernels("vectors", context)
    # Imported here so that numba loads on the first run.
    from ketlab.engine.dense.krylov_basis import KrylovBasis, allocate_basis_memory

    sweep_count = level_count * _MAX_KRYLOV_STEPS * (len(hamiltonian.coefficients) + 10)
    update_count = sweep_count << max(n_bits, 10)
    tolerance = _RESIDUAL_TOLERANCE[precision]
    with context.reserve_resources(memory_bytes, label, seconds=update_count / _UPDATES_PER_SECOND):
        buffer = allocate_basis_memory(row_count * row_bytes)
        scaled_operator = (n_bits, hamiltonian.masks, hamiltonian.coefficients / norm)
        refinement_seconds = _REFINEMENT_TIME_FRACTION * context.remaining_seconds
        search_context = context.with_timeout(context.remaining_seconds - refinement_seconds)
        basis = KrylovBasis(buffer, precision, *scaled_operator, search_context)
        energies: list[float] = []
        try:
            while len(energies) < level_count or (
                len(energies) < max_level_count and np.ptp(energies) <= _MIN_RESOLVED_GAP[precision]
            ):
                level = len(energies)
                progress_total = max(level_count, level + 1)
                energies.append(_find_level(basis, level, progress_total, tolerance, context))
        except GroundLevelTimeoutError as timeout:
            raise GroundLevelTimeoutError(str(timeout), timeout.upper_bound * norm) from None
        except DeadlineExceededError:
            if len(energies) < min_level_count:
                raise
        if context.remaining_seconds < refinement_seconds:
            start_grace_period(context)
        # An energy's error is the square of its vector's, so refining in double precision gives
        # more digits than the search had.
        converged_count = len(energies)
        free_buffer = buffer[converged_count * row_bytes :]
        double_basis = KrylovBasis(free_buffer, DOUBLE, *scaled_operator, context)
        for row in range(converged_count):
            double_basis.copy_from(row, basis, row)
        levels = _refine_levels(double_basis, converged_count, norm, precision)
    if not levels.error_bound <= _MAX_RESIDUAL_FACTOR * tolerance * norm:
        raise LimitExceededError(
            f"Lanczos iteration in {precision} did not converge: the error bound is "
            f"{levels.error_bound:.2g}. Use precision complex128, or fewer levels."
        )
    return levels


def has_unresolved_gap(levels: EnergyLevels, hamiltonian_norm: float) -> bool:
    """Return True if two levels are so close that a complex64 search could have missed others."""
    gaps = np.diff(levels.energies) / hamiltonian_norm
    return bool(((gaps > _DEGENERACY_TOLERANCE[SINGLE]) & (gaps < _MIN_RESOLVED_GAP[SINGLE])).any())
