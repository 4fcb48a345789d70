"""Plan a noisy or dynamic task as state vectors that branch when their shots diverge."""

import math
from functools import cache, partial

from ketlab.engine.cost_model import (
    SECONDS_PER_BATCH,
    SECONDS_PER_ITEM,
    SECONDS_PER_STAGE,
    STAGE_OVERHEAD_SWEEPS,
    count_rotation_sweeps,
    sweep_seconds,
)
from ketlab.engine.methods.shot_rounds import plan_rounds
from ketlab.engine.methods.trajectories.lowering import lower_to_stages
from ketlab.engine.options import SimulationOptions
from ketlab.engine.outputs import ShotAccumulator, estimate_output_bytes
from ketlab.engine.simulator import Simulator, SimulatorResult, check_estimable
from ketlab.engine.task import SimulationTask
from ketlab.runtime.context import ExecutionContext

_BATCH_BYTES = 1 << 21  # of the states that one thread runs together; they should fit its cache
_MAX_BATCH_VALUES = 1 << 18  # angles, bits or terms of a whole batch
_MIN_STATE_BYTES = 128


class TrajectorySimulator(Simulator):
    """Monte Carlo simulation, in which shots with the same errors and outcomes share a state."""

    def __init__(
        self, task: SimulationTask, options: SimulationOptions, context: ExecutionContext
    ) -> None:
        super().__init__(task, options, context)
        check_estimable(task)
        settings = context.settings
        is_trajectory_mode = task.is_noisy or options.mode == "trajectories"
        self.mode = "trajectories" if is_trajectory_mode else "statevector"
        self.reason = (
            "sampling the errors of each shot costs less than a density matrix"
            if task.is_noisy
            else "shots share a state until a mid-circuit measurement splits them"
        )
        self._program = lower_to_stages(task.ops, task.n_wires, context)
        stages = self._program.stages
        n_bits = self._program.count_active_bits()
        term_count = len(ShotAccumulator(task.outputs).paulis)
        self.is_exact = not term_count or not task.is_mixed

        state_bytes = self._program.get_state_bytes(self.precision, n_bits)
        self.state_bytes = max(state_bytes, _MIN_STATE_BYTES)
        max_item_count = max(stage.end - stage.start for stage in stages)
        values_per_state = max(term_count, len(stages), max_item_count)
        cached_state_count = _BATCH_BYTES * settings.thread_count // self.state_bytes
        batch_size = min(cached_state_count, _MAX_BATCH_VALUES // values_per_state, task.shots)
        self._batch_size = max(batch_size, 1)
        # A batch stays on the stack only if it has over twice the shots of the next one.
        stack_depth = min(len(stages), task.shots.bit_length()) + 1
        max_stage_errors = max(stage.expected_errors for stage in stages)
        self.description = f"Keeping {stack_depth} states of 2^{n_bits} amplitudes"
        self.memory_bytes = (
            self._batch_size * (stack_depth * self.state_bytes + 64 * values_per_state)
            + task.shots * int(128 + 96 * max_stage_errors + 2 * len(stages))
            + estimate_output_bytes(task.outputs, task.shots.bit_length(), settings)
        )

        predict_seconds = cache(partial(self._predict_seconds, n_bits, term_count, context))
        self._round_sizes = plan_rounds(task.shots, predict_seconds, settings.max_seconds)
        self.predicted_seconds = predict_seconds(task.shots)
        self.returns_partial = predict_seconds(self._round_sizes[0]) <= settings.max_seconds

    def _predict_seconds(
        self, n_bits: int, term_count: int, context: ExecutionContext, shot_count: int
    ) -> float:
        """Return the predicted duration of a round, from the distinct states in each stage."""
        seconds = 0.0
        expected_errors = 0.0
        outcome_histories = 1.0
        error_patterns = 1.0
        for stage in self._program.stages:
            expected_errors += stage.expected_errors
            generator_count = sum(len(location.generators) for location in stage.error_locations)
            error_patterns = min(error_patterns * 2.0 ** min(generator_count, 64), shot_count)
            if stage.expected_jumps:  # every shot then has its own state
                outcome_histories = shot_count
            shots_with_errors = -shot_count * math.expm1(-expected_errors)
            state_count = min(
                outcome_histories + shots_with_errors,
                outcome_histories * error_patterns,
                shot_count,
            )
            run_count = state_count * math.exp(stage.expected_jumps)  # with rejected proposals
            x_masks = self._program.x_masks[stage.start : stage.end]
            sweep_count = count_rotation_sweeps(x_masks) + STAGE_OVERHEAD_SWEEPS
            seconds += SECONDS_PER_STAGE + run_count / self._batch_size * SECONDS_PER_BATCH
            seconds += run_count * (len(x_masks) + STAGE_OVERHEAD_SWEEPS) * SECONDS_PER_ITEM
            seconds += sweep_seconds(run_count * sweep_count, n_bits, self.precision, context)
            if stage.measurement:
                outcome_histories = min(2 * outcome_histories, shot_count)
        return seconds + sweep_seconds(run_count * term_count, n_bits, self.precision, context)

    def run_task(self, context: ExecutionContext) -> SimulatorResult:
        """Run the shots in rounds. At the deadline, return the completed rounds."""
        # Imported here so that numba loads on the first run.
        from ketlab.engine.methods.trajectories.executor import TrajectoryExecutor

        executor = TrajectoryExecutor(
            self._program, self.precision, self._batch_size, self.options.seed, context
        )
        return executor.run_shots(self.task, self._round_sizes)
