"""Run stages on batches of states. Shots share a state while their histories are identical."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.pauli import Pauli
from ketlab.engine.dense import sampling
from ketlab.engine.dense.buffers import allocate_aligned
from ketlab.engine.dense.kernels.table_format import OVERLAP
from ketlab.engine.dense.lowering import MAX_BITS, ParityFrame
from ketlab.engine.dense.program import TileGeometry
from ketlab.engine.dense.scheduling import build_pauli_program
from ketlab.engine.methods.shot_rounds import ShotGroup, run_rounds
from ketlab.engine.methods.trajectories.lowering import StagedProgram
from ketlab.engine.methods.trajectories.stage_program import ShotBranches, StageProgram
from ketlab.engine.outputs import ShotAccumulator
from ketlab.engine.simulator import SimulatorResult
from ketlab.engine.task import SimulationTask
from ketlab.jit.decorators import DoubleArray, IntArray, RealArray
from ketlab.runtime.context import ExecutionContext


class _PendingBatch(NamedTuple):
    """Branches waiting to run a stage. Each starts from its row of `states`."""

    stage_index: int
    states: RealArray
    branches: ShotBranches


class _BatchExpectationEvaluator:
    """Computes Pauli expectations in the final states of the last stage."""

    def __init__(
        self,
        paulis: Sequence[Pauli],
        frame: ParityFrame,
        last_stage: StageProgram,
        context: ExecutionContext,
    ) -> None:
        # An error may act on bits that the stored state does not have, so keep the full masks.
        mapped_paulis = [
            frame.map_pauli(pauli, MAX_BITS) for pauli in context.iterate_with_checks(paulis)
        ]
        mapped_paulis.append((0, 0, 1))  # the identity, for the norm
        self._x_masks, self._z_masks, signs = np.array(mapped_paulis).T.copy()
        is_stored = (self._x_masks >> last_stage.n_bits) == 0  # otherwise the expectation is 0
        self._signs = signs * is_stored
        self._context = context
        self._program = build_pauli_program(
            last_stage.geometry,
            last_stage.n_bits,
            self._x_masks * is_stored,
            self._z_masks * is_stored,
            OVERLAP,
        )

    def compute_expectations(self, states: RealArray, pauli_frames: IntArray) -> DoubleArray:
        """Return a row of expectations for each state, corrected for its Pauli frame."""
        overlaps = self._program.run_batch(states, np.empty((len(states), 0)), self._context)
        frame_x = pauli_frames[:, :1]
        frame_z = pauli_frames[:, 1:]
        anticommutes = np.bitwise_count((self._z_masks & frame_x) ^ (self._x_masks & frame_z)) & 1
        expectations = np.where(anticommutes, -overlaps, overlaps) * self._signs / overlaps[:, -1:]
        return np.asarray(expectations[:, :-1].clip(-1, 1))


class TrajectoryExecutor:
    """Traverses the tree of shot histories, running up to `batch_size` states at a time."""

    def __init__(
        self,
        program: StagedProgram,
        precision: str,
        batch_size: int,
        seed: int | None,
        context: ExecutionContext,
    ) -> None:
        self._frame = program.frame
        self._batch_size = batch_size
        self._context = context
        self._geometry = TileGeometry.from_precision(precision)
        self._rng = np.random.default_rng(seed)
        measurements = [stage.measurement.op for stage in program.stages if stage.measurement]
        bits = {bit for op in measurements for bit in (op.bit, ~op.wires[0]) if bit is not None}
        self._column_by_bit = {bit: column for column, bit in enumerate(bits)}
        self._stages: list[StageProgram] = []
        for stage in program.stages:
            context.throttle_and_check()
            input_bit_count = self._stages[-1].n_bits if self._stages else 0
            self._stages.append(
                StageProgram(program, stage, self._geometry, input_bit_count, self._column_by_bit)
            )

    def _copy_states(
        self, stage: StageProgram, states: RealArray, state_indices: IntArray
    ) -> RealArray:
        """Copy the selected rows of `states` into rows that are long enough for `stage`."""
        state_size = self._geometry.get_state_size(stage.n_bits)
        buffer = allocate_aligned(len(state_indices) * state_size, self._geometry.dtype)
        copies = buffer.reshape(-1, state_size)
        np.take(states, state_indices, axis=0, out=copies[:, : states.shape[1]], mode="clip")
        return copies

    def _run_with_jumps(
        self, stage: StageProgram, input_states: RealArray, branches: ShotBranches
    ) -> tuple[RealArray, IntArray, DoubleArray]:
        """Rejection-sample each shot's errors, accepting them with the squared norm they give."""

        def run_proposal(selected: ShotBranches) -> tuple[RealArray, IntArray, DoubleArray]:
            copies = self._copy_states(stage, input_states, selected.state_indices)
            error_events = stage.sample_error_events(len(copies), self._rng)
            proposal = selected._replace(error_events=error_events)
            return copies, *stage.run_batch(copies, proposal, self._context)

        states, pauli_frames, overlaps = run_proposal(branches)
        rejected = np.arange(len(states))
        while True:
            rejected = rejected[self._rng.random(len(rejected)) >= overlaps[rejected, 0]]
            if not len(rejected):
                return states, pauli_frames, overlaps
            states[rejected], pauli_frames[rejected], overlaps[rejected] = run_proposal(
                branches.select_rows(rejected)
            )

    def _run_stage(self, batch: _PendingBatch, is_last_use: bool) -> tuple[RealArray, ShotBranches]:
        """Run and measure one stage. With `is_last_use`, `batch.states` may be overwritten."""
        stage_index, states, branches = batch
        stage = self._stages[stage_index]
        if stage.has_jumps:
            states, pauli_frames, overlaps = self._run_with_jumps(stage, states, branches)
        else:
            output_shape = (len(branches.shot_counts), self._geometry.get_state_size(stage.n_bits))
            can_reuse_states = (
                is_last_use
                and states.shape == output_shape
                and (branches.state_indices == range(len(states))).all()
            )
            if not can_reuse_states:
                states = self._copy_states(stage, states, branches.state_indices)
            pauli_frames, overlaps = stage.run_batch(states, branches, self._context)
        branches = branches._replace(
            state_indices=np.arange(len(states)), pauli_frames=pauli_frames
        )
        return states, stage.split_by_outcome(branches, overlaps, self._rng)

    def _iterate_leaves(self, shot_count: int) -> Iterator[tuple[RealArray, ShotBranches]]:
        """Yield the final batches, depth first and fewest shots first, to keep the stack short."""
        initial_state = self._geometry.allocate_state(0).reshape(1, -1)
        initial_state[:] = 0
        initial_state[0, 0] = 1
        root = ShotBranches.create_root(shot_count, len(self._column_by_bit))
        stack = [_PendingBatch(0, initial_state, self._stages[0].split_by_errors(root, self._rng))]
        while stack:
            self._context.throttle_and_check()
            batch = stack.pop()
            branch_count = len(batch.branches.shot_counts)
            deferred_count = (branch_count - 1) // self._batch_size * self._batch_size
            if deferred_count:
                deferred_branches = batch.branches.select_rows(slice(deferred_count))
                current_branches = batch.branches.select_rows(slice(deferred_count, None))
                stack.append(batch._replace(branches=deferred_branches))
                batch = batch._replace(branches=current_branches)
            states, branches = self._run_stage(batch, is_last_use=not deferred_count)
            next_index = batch.stage_index + 1
            if next_index < len(self._stages):
                branches = self._stages[next_index].split_by_errors(branches, self._rng)
                stack.append(_PendingBatch(next_index, states, branches))
            else:
                yield states, branches

    def _sample_rows(
        self, states: RealArray, branches: ShotBranches, wires: tuple[int, ...]
    ) -> NDArray[np.uint8]:
        """Return a row of bits for each shot. A negative wire ~b is the classical bit b."""
        branch_by_shot = np.repeat(np.arange(len(states)), branches.shot_counts)
        indices = sampling.sample_each_state(states, branch_by_shot, self._rng, self._context)
        z_masks = [self._frame.z[wire] if wire >= 0 else 0 for wire in wires]
        corrected_indices = indices ^ branches.pauli_frames[branch_by_shot, 0]
        rows = sampling.indices_to_bits(corrected_indices, z_masks, self._context)
        output_columns = [
            column for column, wire in enumerate(wires) if wire < 0 and ~wire in self._column_by_bit
        ]
        bit_columns = [self._column_by_bit[~wires[column]] for column in output_columns]
        rows[:, output_columns] = branches.classical_bits[:, bit_columns][branch_by_shot]
        return rows

    def run_shots(self, task: SimulationTask, round_sizes: Sequence[int]) -> SimulatorResult:
        """Run the rounds of `round_sizes` shots, and return the values of the task's outputs."""
        paulis = ShotAccumulator(task.outputs).paulis
        sample_output = next((output for output in task.outputs if output.is_sampled), None)
        evaluator = _BatchExpectationEvaluator(paulis, self._frame, self._stages[-1], self._context)

        def run_round(shot_count: int, completed_shots: int) -> Iterator[ShotGroup]:
            for states, branches in self._iterate_leaves(shot_count):
                rows = None
                if sample_output:
                    rows = self._sample_rows(states, branches, sample_output.wires)
                expectations = None
                if paulis:
                    expectations = evaluator.compute_expectations(states, branches.pauli_frames)
                yield rows, expectations, branches.shot_counts
                completed_shots += int(branches.shot_counts.sum())
                self._context.report_progress(completed_shots, task.shots, "Running shots")

        return run_rounds(round_sizes, run_round, task.outputs, self._rng)
