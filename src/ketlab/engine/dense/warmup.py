"""Minimal runs that call every kernel, so that all of them are compiled and cached."""

import sys

import numpy as np

from ketlab.circuit.angles import Symbol
from ketlab.circuit.gates import create_op
from ketlab.circuit.pauli import Term
from ketlab.engine.dense.adjoint import AdamState, AdjointObjective
from ketlab.engine.dense.evolution import compute_final_state
from ketlab.engine.dense.kernels.encode import encode_passes
from ketlab.engine.dense.kernels.execute import run_passes
from ketlab.engine.dense.kernels.table_format import OVERLAP
from ketlab.engine.dense.krylov_basis import KrylovBasis
from ketlab.engine.dense.lowering import lower_to_rotations
from ketlab.engine.dense.program import TileGeometry
from ketlab.engine.dense.scheduling import build_pauli_program
from ketlab.engine.dense.state import StateVector
from ketlab.engine.options import PRECISIONS
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import load_settings

_OBSERVED_Z = [(0, 1)]  # the (x, z) masks of Z on the first stored bit


def create_context_without_deadline() -> ExecutionContext:
    """Return a context for compilation, which on a slow machine may exceed a call's deadline."""
    settings = load_settings().model_copy(update={"max_seconds": sys.maxsize})
    return ExecutionContext.create_standalone(settings)


def _precompile_readout(state: StateVector) -> None:
    state.sample_shots([0], 1, np.random.default_rng(0))
    state.compute_distribution([0], keep_weights=True)


def precompile_planner() -> None:
    """Compile the scheduling and readout kernels: with no gates, nothing is encoded or run."""
    context = create_context_without_deadline()
    precision = PRECISIONS[0]
    no_masks = np.zeros(0, np.int64)
    build_pauli_program(TileGeometry.from_precision(precision), 1, no_masks, no_masks, OVERLAP)
    program = lower_to_rotations([], 1, context)
    with compute_final_state(program, _OBSERVED_Z, precision, context) as state:
        _precompile_readout(state)


def precompile_executor() -> None:
    """Compile the rest of a first run's kernels, by encoding and running an empty program."""
    geometry = TileGeometry.from_precision(PRECISIONS[0])
    no_records = np.zeros((0, 0), np.int64)
    no_masks = no_records.ravel()
    state = geometry.allocate_state(0)
    values = np.zeros(0)
    overlaps = np.zeros((0, 2))
    scratch = geometry.get_scratch_arrays(0, 0)
    encode_passes(no_masks, no_masks, 0, 0, no_records, no_records, no_masks)
    run_passes(
        state, state, 0, no_records, 0, 0, no_records, no_records, values, overlaps, *scratch
    )


def _precompile_simulation(precision: str, context: ExecutionContext) -> None:
    program = lower_to_rotations([create_op("ry", 0, angle=1.0)], 1, context)
    with compute_final_state(program, _OBSERVED_Z, precision, context) as state:
        _precompile_readout(state)
        state.compute_expectations([((0, "Z"),)])


def _precompile_training(precision: str, context: ExecutionContext) -> None:
    program = lower_to_rotations([create_op("ry", 0, angle=Symbol("angle"))], 1, context)
    objective = AdjointObjective(program, ["angle"], [Term(((0, "Z"),))], precision, context)
    objective.compute_energy_and_gradient(np.ones(1))
    objective.run_adam_steps(AdamState(1), 0, 1, 0.1, 0.0)


def _precompile_linear_algebra(precision: str, context: ExecutionContext) -> None:
    memory = np.zeros(256, np.uint8)
    pauli_masks = np.ones((2, 1), np.int64)
    basis = KrylovBasis(memory, precision, 1, pauli_masks, np.ones(1), context)
    basis.combine_vectors(0, [0], basis.compute_inner_products([0], 0))


def precompile_kernels(group: str) -> None:
    """Compile or load the kernels of `group`: a precision, "vectors" or "energy-<precision>"."""
    context = create_context_without_deadline()
    if group in PRECISIONS:
        _precompile_simulation(group, context)
    elif group == "vectors":
        for precision in PRECISIONS:
            _precompile_linear_algebra(precision, context)
    else:
        _precompile_training(group.removeprefix("energy-"), context)
