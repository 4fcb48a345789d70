"""The energy of a circuit with symbols, and its exact gradient by the adjoint method."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import numpy as np

from ketlab.circuit.angles import Angle, Expression, Symbol, require_numeric
from ketlab.circuit.pauli import Term
from ketlab.engine.cost_model import count_scheduled_sweeps, sweep_seconds
from ketlab.engine.dense.evolution import schedule_program
from ketlab.engine.dense.kernels import table_format, tape
from ketlab.engine.dense.kernels.energy import (
    BEST_GRADIENT,
    BEST_POINT,
    GRADIENT,
    MAX_ABS_GRADIENT,
    POINT,
    EncodedProgram,
    EnergyPlan,
    Workspace,
    evaluate_points,
    run_adam_steps,
)
from ketlab.engine.dense.kernels.gf2 import map_masks
from ketlab.engine.dense.lowering import RotationProgram
from ketlab.engine.dense.program import KernelProgram, TileGeometry
from ketlab.engine.dense.scheduling import build_pauli_program
from ketlab.errors import InvalidInputError
from ketlab.jit.decorators import DoubleArray, IntArray, RealArray
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.parallel import parallel_map, split_range

F = TypeVar("F", bound=Callable[..., Any])

_OPCODES = {"add": tape.ADD, "sub": tape.SUB, "neg": tape.SUB, "mul": tape.MUL}
# Costs are in the unit of `KernelProgram.cost`. An objective's cost is that of one energy.
_ITEM_COST_BYTES = 1 << 11
# Up to this cost, distributing a program's passes among threads gains nothing.
_MAX_SINGLE_THREAD_COST_BYTES = 1 << 26
# A state of one tile cannot use threads, so it runs as one kernel up to this higher cost.
_MAX_UNINTERRUPTED_COST_BYTES = 1 << 31
_BATCH_COST_BYTES = 1 << 29
_MAX_NODES_PER_BATCH = 1 << 17  # bounds the memory for a batch's points


class AdamState:
    """The array that the Adam kernel updates in place. The other attributes are views of rows."""

    def __init__(self, symbol_count: int) -> None:
        self.rows = np.zeros((MAX_ABS_GRADIENT + 1, symbol_count))
        self.point = self.rows[POINT]
        self.gradient = self.rows[GRADIENT]
        self.best_point = self.rows[BEST_POINT]  # where the energy was lowest
        self.best_gradient = self.rows[BEST_GRADIENT]
        self.max_abs_gradient = self.rows[MAX_ABS_GRADIENT]  # over all steps


class _ExpressionTape:
    """Angle expressions as the instructions and nodes of `kernels/tape.py`."""

    def __init__(
        self, symbols: Sequence[str], angles: Sequence[Angle], context: ExecutionContext
    ) -> None:
        # These dicts are ordered sets. An expression follows its operands.
        constants: dict[Angle, None] = {0.0: None}
        expressions: dict[Expression, None] = {}

        def collect_nodes(angle: Angle) -> None:
            if not isinstance(angle, Symbol | Expression):
                constants[angle] = None
            elif isinstance(angle, Expression) and angle not in expressions:
                for operand in angle.args:
                    collect_nodes(operand)
                expressions[angle] = None

        for angle in context.iterate_with_checks(angles):
            collect_nodes(angle)
        nodes: list[Angle] = [*map(Symbol, symbols), *constants, *expressions]
        node_indices = {node: index for index, node in enumerate(nodes)}
        instructions = []
        for expression in expressions:
            left, right = (0.0, *expression.args)[-2:]  # neg(a) is 0 - a
            opcode = _OPCODES[expression.operator]
            instructions.append((opcode, node_indices[left], node_indices[right]))
        self.instructions = np.array(instructions, np.int64).reshape(-1, 3)
        self.output_nodes = [node_indices[angle] for angle in angles]
        self.node_values = np.zeros(len(nodes))
        constant_nodes = slice(len(symbols), len(symbols) + len(constants))
        self.node_values[constant_nodes] = [require_numeric(constant) for constant in constants]


def _require_finite(energies: DoubleArray) -> DoubleArray:
    if not np.isfinite(energies).all():
        raise InvalidInputError(
            "A gate angle overflowed to a non-finite value. Use smaller parameter values, or a "
            "smaller learning_rate."
        )
    return energies


class AdjointObjective:
    """⟨ψ|H|ψ⟩ as a function of a point, which holds one value for each symbol.

    The programs are scheduled once, so an evaluation only fills in angles. An evaluation requires
    two state vectors.
    """

    def __init__(
        self,
        rotations: RotationProgram,
        symbols: Sequence[str],
        terms: Sequence[Term],
        precision: str,
        context: ExecutionContext,
    ) -> None:
        self.rotations = rotations
        self._context = context
        mapped_paulis = [
            rotations.frame.map_pauli(term.pauli, rotations.n_bits)
            for term in context.iterate_with_checks(terms)
        ]
        observed_paulis = [(x, z) for x, z, _ in mapped_paulis]
        geometry = self._get_geometry(precision)
        self._scheduled = schedule_program(rotations, observed_paulis, geometry, reversible=True)
        n_bits = self._scheduled.n_bits

        x_masks, z_masks, signs = np.array(mapped_paulis).T.copy()
        x_masks = map_masks(self._scheduled.bit_images, x_masks)
        z_masks = map_masks(self._scheduled.bit_images, z_masks)
        # The schedule may have dropped rotations, and so bits. A term that flips such a bit is 0.
        is_stored = (x_masks >> n_bits) == 0
        x_masks = x_masks * is_stored
        z_masks = (z_masks & ((1 << n_bits) - 1)) * is_stored
        weights = signs * is_stored * np.array([term.coefficient for term in terms], np.float64)

        # Constant terms stay out of the kernels, and the rest are scaled to about 1, so that
        # neither an energy offset nor the choice of units loses digits in single precision.
        is_constant = (x_masks | z_masks) == 0
        energy_offset = float(weights[is_constant].sum())
        weights[is_constant] = 0
        self.energy_scale = float(np.abs(weights).max()) or 1.0
        weights /= self.energy_scale
        # A derivative below this is rounding error, which Adam would normalize to a full step.
        relative_error = float(np.finfo(geometry.dtype).eps * np.linalg.norm(weights))
        self.rounding_error = 2 * relative_error * self.energy_scale

        self._tape = _ExpressionTape(symbols, list(rotations.symbolic_angles.values()), context)
        self._angles = np.array(rotations.weights, np.float64)
        symbolic_items = np.array(list(rotations.symbolic_angles), np.int64)
        programs = self._build_programs(x_masks, z_masks, symbolic_items)
        forward, hamiltonian, overlap, backward = programs
        self._plan = EnergyPlan(
            forward=forward,
            hamiltonian=hamiltonian,
            overlap=overlap,
            backward=backward,
            instructions=self._tape.instructions,
            links=np.stack((symbolic_items, np.array(self._tape.output_nodes, np.int64)), axis=1),
            factors=self._angles[symbolic_items],
            term_weights=weights,
            energy_offset=energy_offset,
            energy_scale=self.energy_scale,
            rounding_error=self.rounding_error,
        )

    def _get_geometry(self, precision: str) -> TileGeometry:
        return TileGeometry.from_precision(precision)

    def _build_programs(
        self, x_masks: IntArray, z_masks: IntArray, symbolic_items: IntArray
    ) -> Sequence[Any]:
        """Return EnergyPlan's four programs for the terms' masks, and choose how they run."""
        geometry = self._scheduled.geometry
        n_bits = self._scheduled.n_bits
        zero_mask = np.zeros(1, np.int64)
        energy_programs = (
            self._scheduled.forward,
            build_pauli_program(geometry, n_bits, x_masks, z_masks, table_format.APPLY),
            build_pauli_program(
                geometry, n_bits, zero_mask, zero_mask, table_format.OVERLAP, paired=True
            ),
        )
        self._programs = (*energy_programs, self._scheduled.build_backward_program(symbolic_items))

        item_count = len(self._angles) + len(x_masks) + len(self._tape.node_values)
        self.cost = sum(program.cost for program in energy_programs)
        self.cost += _ITEM_COST_BYTES * (item_count + 16)  # a call's overhead counts as 16 items
        is_one_tile = geometry.get_block_bits(n_bits) <= geometry.tile_dim
        max_cost = _MAX_UNINTERRUPTED_COST_BYTES if is_one_tile else _MAX_SINGLE_THREAD_COST_BYTES
        self._is_compiled = self.cost <= max_cost
        # The number of evaluations between checks for cancellation.
        self.batch_size = max(_BATCH_COST_BYTES // self.cost, 1) if self._is_compiled else 1
        return [self._wrap_program(program) for program in self._programs]

    def _count_sweeps(self) -> float:
        return count_scheduled_sweeps(*self._scheduled.count_sweeps())

    def predict_seconds(self, precision: str) -> float:
        """Return the predicted time of the circuit's run in one evaluation."""
        return sweep_seconds(self._count_sweeps(), self._scheduled.n_bits, precision, self._context)

    def _wrap_program(self, program: KernelProgram) -> Any:
        """Return `program` in the form that EnergyPlan requires."""
        if self._is_compiled:
            return EncodedProgram(program.mode, *program.records)
        return partial(program.run_passes, context=self._context)

    def _select_implementation(self, kernel: F) -> F:
        """Return `kernel`, or its Python function if this objective runs interpreted."""
        return kernel if self._is_compiled else cast(F, kernel.py_func)  # type: ignore[attr-defined]

    def _allocate_arrays(self) -> Sequence[RealArray]:
        """Return a Workspace's `ket`, `bra`, `tables`, `sums` and `staging`."""
        geometry = self._scheduled.geometry
        passes = np.concatenate([program.records[0] for program in self._programs])
        size_columns = [table_format.TABLES_SIZE, table_format.SUMS_SIZE]
        tables_size, sums_size = passes[:, size_columns].max(axis=0).tolist()
        states = [geometry.allocate_state(self._scheduled.n_bits) for _ in range(2)]
        return [*states, *geometry.get_scratch_arrays(tables_size, sums_size)]

    def _create_workspace(self) -> Workspace:
        ket, bra, tables, sums, staging = self._allocate_arrays()
        return Workspace(
            ket=ket,
            bra=bra,
            node_values=self._tape.node_values.copy(),
            node_gradients=np.empty_like(self._tape.node_values),
            angles=self._angles.copy(),
            overlaps=np.zeros((max(len(self._angles), len(self._plan.term_weights)), 2)),
            tables=tables,
            sums=sums,
            staging=staging,
        )

    @cached_property
    def _workspace(self) -> Workspace:
        return self._create_workspace()

    def compute_energy_and_gradient(self, point: DoubleArray) -> tuple[float, DoubleArray]:
        """Return the energy at `point`, and its derivative with respect to each symbol."""
        energies = np.empty(1)
        gradient = np.empty(len(point))
        points = np.array([point], np.float64)
        evaluate = self._select_implementation(evaluate_points)
        evaluate(self._plan, self._workspace, points, energies, gradient)
        return float(_require_finite(energies)[0]), gradient

    def compute_energies(
        self,
        point_count: int,
        get_points: Callable[[int, int], DoubleArray],
        report_progress: Callable[[float], None] | None = None,
        out: DoubleArray | None = None,
    ) -> DoubleArray:
        """Return the energies at `point_count` points, which `get_points(first, end)` generates.

        If the deadline passes, `out` holds the finished energies, and its other entries are
        unchanged.
        """
        energies = np.empty(point_count) if out is None else out
        batch_size = min(self.batch_size, _MAX_NODES_PER_BATCH // len(self._tape.node_values))
        batches = split_range(point_count, max(batch_size, 1))
        is_parallel = self._is_compiled and len(batches) > 1
        evaluate = self._select_implementation(evaluate_points)

        def evaluate_batch(bounds: tuple[int, int]) -> None:
            workspace = self._create_workspace() if is_parallel else self._workspace
            batch_energies = energies[slice(*bounds)]
            evaluate(self._plan, workspace, get_points(*bounds), batch_energies, np.empty(0))
            _require_finite(batch_energies)

        if is_parallel:
            parallel_map(evaluate_batch, batches, self._context, report_progress)
            return energies
        for bounds in batches:
            self._context.check_deadline()
            if report_progress:
                report_progress(bounds[0] / point_count)
            evaluate_batch(bounds)
        return energies

    def run_adam_steps(
        self,
        adam_state: AdamState,
        completed_steps: int,
        step_count: int,
        learning_rate: float,
        lowest_energy: float,
    ) -> tuple[DoubleArray, float]:
        """Take `step_count` Adam steps, at most `batch_size`, updating `adam_state` in place.

        Return the energy after each step, and the lowest energy so far.
        """
        energies = np.empty(step_count)
        run_steps = self._select_implementation(run_adam_steps)
        lowest_energy = run_steps(
            self._plan, self._workspace, adam_state.rows,
            completed_steps, learning_rate, lowest_energy, energies,
        )  # fmt: skip
        return _require_finite(energies), lowest_energy
