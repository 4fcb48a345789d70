"""Compute a Hamiltonian's lowest energies by the cheapest exact method: scan, dense or Lanczos."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.library.templates import merge_non_identity_terms
from ketlab.circuit.pauli import Term, is_diagonal
from ketlab.engine.precision import DOUBLE, SINGLE, has_unresolved_coefficient
from ketlab.errors import LimitExceededError, format_value
from ketlab.runtime.blas import limit_blas_threads
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.deadlines import ProgressMonitor
from ketlab.solvers.lanczos import GroundLevelTimeoutError, has_unresolved_gap, solve_lanczos
from ketlab.solvers.spectrum import (
    MAX_GROUND_BITSTRINGS,
    EnergyLevels,
    PauliSum,
    RealVector,
    compute_parity_signs,
    select_most_probable,
    split_ground_level,
)

_MAX_SCAN_WIRES = 36
_MAX_SMALL_WIRES = 6  # diagonalization takes about a millisecond
_ALWAYS_DENSE_WIRES = 9
_MAX_DENSE_WIRES = 11  # dense up to here if more than _DENSE_LEVEL_THRESHOLD levels are requested
_DENSE_LEVEL_THRESHOLD = 24
_MAX_DOUBLE_WIRES = 18  # on more wires, Lanczos iteration defaults to complex64
_MAX_LANCZOS_LEVELS = 128
_MIN_RETRY_TIME_FRACTION = 0.8  # of the time, which must remain to repeat a search in complex128
_SCAN_LOW_BITS = 10
# Approximate rates, which set a run's size class.
_SCANNED_STATES_PER_SECOND = 3e8
_DENSE_FLOPS = 1e9
_DENSE_DEGENERACY_TOLERANCE = 1e-12  # relative to the 2-norm of the coefficients
_SCAN_DEGENERACY_TOLERANCE = 4e-15  # the rounding error of a sum, relative to their 1-norm


@dataclass(frozen=True)
class Spectrum:
    """A Hamiltonian's lowest energies, and the most probable bitstrings of its ground state."""

    energies: list[float]
    gap: float | None
    degeneracy: int | None
    next_energy: float | None
    bitstrings: dict[str, float]
    method: str
    error_bound: float
    upper_bound: float | None = None  # of the ground energy, if the deadline left `energies` empty


def _iterate_diagonal_blocks(
    hamiltonian: PauliSum, context: ExecutionContext
) -> Iterator[tuple[int, RealVector]]:
    """Yield (start index, energies) for consecutive blocks of the Hamiltonian's diagonal.

    A term's sign is a factor from the index's high bits times one from its low bits, so a block is
    one matrix product, whose inner dimension is the number of distinct low masks.
    """
    low_bit_count = min(hamiltonian.n_bits, _SCAN_LOW_BITS)
    z_masks = hamiltonian.masks[1]
    low_masks = z_masks & ((1 << low_bit_count) - 1)
    order = np.argsort(low_masks)
    distinct_low_masks, group_starts = np.unique(low_masks[order], return_index=True)
    high_masks = z_masks[order] >> low_bit_count
    low_signs = compute_parity_signs(distinct_low_masks, np.arange(1 << low_bit_count))
    row_count = 1 << (hamiltonian.n_bits - low_bit_count)
    # The signs of a block's rows are those of its first row times a table common to all blocks.
    rows_per_block = min(row_count, 128)
    offset_signs = compute_parity_signs(np.arange(rows_per_block), high_masks)
    signed_coefficients = offset_signs * hamiltonian.coefficients[order]
    # Part of a scan does not determine the lowest energy, so there is no partial result.
    monitor = ProgressMonitor(context, "Scanning the bitstrings", "Use fewer wires")
    for first_row in range(0, row_count, rows_per_block):
        context.check_deadline()
        monitor.report_progress(first_row / row_count)
        first_row_signs = compute_parity_signs(np.array([first_row]), high_masks)
        factors = np.add.reduceat(signed_coefficients * first_row_signs, group_starts, axis=1)
        yield first_row << low_bit_count, (factors @ low_signs).ravel()


def _scan_diagonal(
    hamiltonian: PauliSum, level_count: int, context: ExecutionContext
) -> EnergyLevels:
    tolerance = _SCAN_DEGENERACY_TOLERANCE * np.abs(hamiltonian.coefficients).sum()
    lowest_energies = np.full(level_count, np.inf)
    ground_energy = next_energy = np.inf
    degeneracy = 0
    ground_states: list[int] = []
    for start_index, energies in _iterate_diagonal_blocks(hamiltonian, context):
        block_minimum = energies.min()
        if block_minimum >= max(lowest_energies[-1], next_energy):
            continue
        candidates = np.concatenate((lowest_energies, energies[energies < lowest_energies[-1]]))
        lowest_energies = np.sort(np.partition(candidates, level_count - 1)[:level_count])
        if block_minimum < ground_energy - tolerance:
            next_energy = ground_energy
            ground_energy = block_minimum
            degeneracy = 0
            ground_states = []
        is_ground = energies <= ground_energy + tolerance
        next_energy = energies.min(where=~is_ground, initial=next_energy)
        degeneracy += int(np.count_nonzero(is_ground))
        offsets = np.flatnonzero(is_ground)[: MAX_GROUND_BITSTRINGS - len(ground_states)]
        ground_states += (start_index + offsets).tolist()
    probabilities = dict.fromkeys(ground_states, 1 / degeneracy)
    return EnergyLevels(lowest_energies, degeneracy, float(next_energy), probabilities)


def _build_matrix(hamiltonian: PauliSum) -> NDArray[Any]:
    """Return the dense matrix, with a real dtype if no entry is complex."""
    indices = np.arange(1 << hamiltonian.n_bits)
    x_masks, z_masks = hamiltonian.masks
    phases = np.where(np.bitwise_count(x_masks & z_masks) & 1, -1j, 1)
    coefficients = phases * hamiltonian.coefficients
    matrix = np.zeros((len(indices), len(indices)), np.complex128)
    for x_mask in np.unique(x_masks):
        in_group = x_masks == x_mask
        signs = compute_parity_signs(indices, z_masks[in_group])
        matrix[indices, indices ^ x_mask] = signs @ coefficients[in_group]
    return matrix if coefficients.imag.any() else matrix.real


def _solve_dense(hamiltonian: PauliSum, level_count: int) -> EnergyLevels:
    with limit_blas_threads(enabled=hamiltonian.n_bits < _MAX_DENSE_WIRES):
        energies, eigenvectors = np.linalg.eigh(_build_matrix(hamiltonian))
    tolerance = _DENSE_DEGENERACY_TOLERANCE * hamiltonian.norm
    degeneracy, next_energy = split_ground_level(energies, tolerance)
    probabilities = (np.abs(eigenvectors[:, :degeneracy]) ** 2).mean(axis=1)
    return EnergyLevels(
        energies[:level_count], degeneracy, next_energy, select_most_probable(probabilities)
    )


def _split_constant(terms: Sequence[Term]) -> tuple[float, list[Term], list[int]]:
    """Return the constant, the merged non-identity terms, and the wires that those act on."""
    constant = math.fsum(coefficient for pauli, coefficient in terms if not pauli)
    pauli_terms = merge_non_identity_terms(terms)
    wires = sorted({wire for term in pauli_terms for wire, _ in term.pauli})
    return constant, pauli_terms, wires


def compute_ground_energy_if_small(terms: Sequence[Term]) -> float | None:
    """Return the ground energy, or None if `terms` act on more than _MAX_SMALL_WIRES wires."""
    constant, pauli_terms, wires = _split_constant(terms)
    if len(wires) > _MAX_SMALL_WIRES:
        return None
    if not pauli_terms:
        return constant
    matrix = _build_matrix(PauliSum.from_terms(pauli_terms, wires))
    return constant + float(np.linalg.eigvalsh(matrix)[0])


def _compute_levels(
    terms: Sequence[Term],
    wires: Sequence[int],
    requested_count: int,
    level_count: int,
    precision: str | None,
    context: ExecutionContext,
) -> tuple[str, EnergyLevels]:
    """Return the name of the method and `level_count` levels. Limits apply to `requested_count`."""
    if not terms:
        return "scan", EnergyLevels(np.zeros(1), 1, None, {0: 1.0})
    wire_count = len(wires)
    if wire_count > _MAX_SCAN_WIRES:
        raise LimitExceededError(
            f"The Hamiltonian acts on {wire_count} wires, which exceeds the limit of "
            f"{_MAX_SCAN_WIRES} for exact energies. Use fewer wires."
        )
    hamiltonian = PauliSum.from_terms(terms, wires)
    if is_diagonal(terms):
        scan_seconds = 2**wire_count / _SCANNED_STATES_PER_SECOND
        with (
            context.reserve_resources(1 << 25, "Scanning", seconds=scan_seconds),
            limit_blas_threads(enabled=scan_seconds < 1),
        ):
            return "scan", _scan_diagonal(hamiltonian, level_count, context)
    if wire_count <= _ALWAYS_DENSE_WIRES:
        return "dense", _solve_dense(hamiltonian, level_count)
    if wire_count <= _MAX_DENSE_WIRES and requested_count > _DENSE_LEVEL_THRESHOLD:
        dense_seconds = 8**wire_count / _DENSE_FLOPS
        memory_bytes = 80 << (2 * wire_count)
        with context.reserve_resources(memory_bytes, "The dense matrix", seconds=dense_seconds):
            return "dense", context.run_in_worker_process(_solve_dense, hamiltonian, level_count)
    if requested_count > _MAX_LANCZOS_LEVELS:
        raise LimitExceededError(
            f"levels requires {format_value(requested_count)} eigenvalues, which exceeds the limit "
            f"of {_MAX_LANCZOS_LEVELS} on more than {_MAX_DENSE_WIRES} wires. Use fewer levels."
        )
    needs_double = wire_count <= _MAX_DOUBLE_WIRES or has_unresolved_coefficient(terms)
    search_precision = precision or (DOUBLE if needs_double else SINGLE)
    initial_seconds = context.remaining_seconds
    levels = solve_lanczos(hamiltonian, 1, level_count, search_precision, context)
    if search_precision == DOUBLE or not has_unresolved_gap(levels, hamiltonian.norm):
        return "lanczos", levels
    if precision is None and context.remaining_seconds > _MIN_RETRY_TIME_FRACTION * initial_seconds:
        with suppress(LimitExceededError):
            min_count = len(levels.energies)
            return "lanczos", solve_lanczos(hamiltonian, min_count, level_count, DOUBLE, context)
    context.add_warning(
        "Some levels are too close to resolve in complex64, so the search may have missed others "
        "among them. Pass precision complex128 to resolve them."
    )
    return "lanczos", levels


def solve_spectrum(
    terms: Sequence[Term],
    n_wires: int,
    level_count: int,
    precision: str | None,
    context: ExecutionContext,
) -> Spectrum:
    """Return the lowest `level_count` energies of `terms` on `n_wires` wires, with multiplicity.

    Each wire that no term acts on doubles every level's multiplicity, at no computational cost.
    """
    constant, terms, wires = _split_constant(terms)
    multiplicity = 1 << (n_wires - len(wires))
    if multiplicity > 1:
        idle_wires = sorted(set(range(n_wires)).difference(wires))
        context.add_warning(
            f"No term acts on the wires {format_value(idle_wires)}, so each doubles the degeneracy "
            "of every level. Bitstrings show them as 0."
        )
    # Both are ceiling divisions. The gap requires a second level.
    requested_count = -(-level_count // multiplicity)
    count_with_gap = -(-max(level_count, 2) // multiplicity)
    try:
        method, levels = _compute_levels(
            terms, wires, requested_count, count_with_gap, precision, context
        )
    except GroundLevelTimeoutError as timeout:
        return Spectrum([], None, None, None, {}, "lanczos", 0.0, timeout.upper_bound + constant)
    energies = (np.repeat(levels.energies, min(multiplicity, level_count + 1)) + constant).tolist()
    gap = None
    if len(energies) > 1:
        is_degenerate = multiplicity > 1 or levels.degeneracy > 1
        gap = 0.0 if is_degenerate else float(levels.energies[1] - levels.energies[0])
    next_energy = levels.next_energy if levels.is_degeneracy_known else None

    def format_bitstring(index: int) -> str:
        bit_by_wire = dict(zip(wires, f"{index:0{len(wires)}b}", strict=False))
        return "".join(bit_by_wire.get(wire, "0") for wire in range(n_wires))

    return Spectrum(
        energies=energies[:level_count],
        gap=gap,
        degeneracy=levels.degeneracy * multiplicity if levels.is_degeneracy_known else None,
        next_energy=None if next_energy is None else next_energy + constant,
        bitstrings={
            format_bitstring(index): probability
            for index, probability in levels.ground_probabilities.items()
        },
        method=method,
        error_bound=levels.error_bound,
    )
