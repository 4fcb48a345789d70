"""Plan a Clifford task for stim."""

import time
from contextlib import suppress
from functools import partial

from ketlab.circuit.conditions import ALWAYS
from ketlab.circuit.light_cone import compact_wires
from ketlab.circuit.model import Op
from ketlab.engine.cost_model import StabilizerCost
from ketlab.engine.dense.lowering import StateTooLargeError
from ketlab.engine.methods.shot_rounds import plan_rounds
from ketlab.engine.noise.channels import get_channel_strength
from ketlab.engine.options import SimulationOptions
from ketlab.engine.output_kinds import Readout
from ketlab.engine.outputs import estimate_output_bytes
from ketlab.engine.passes.defer_measurements import defer_measurements
from ketlab.engine.passes.to_stim import NotCliffordError, StimTranslator
from ketlab.engine.simulator import (
    SamplingRequiredError,
    Simulator,
    SimulatorResult,
    UnsupportedTaskError,
    check_estimable,
)
from ketlab.engine.task import SimulationTask
from ketlab.errors import format_value
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.deadlines import copy_with_grace

_MAX_PROBABILITY_WIRES = 1000  # on more, the probability of one outcome may underflow a float
_MAX_IN_PROCESS_SECONDS = 0.2  # stim holds the GIL and cannot be cancelled
# The strengths that mix fully. stim's detector error models reject larger ones.
_MAX_DEPOLARIZING_STRENGTH = {"DEPOLARIZE1": 3 / 4, "DEPOLARIZE2": 15 / 16}


def _translate_task(
    task: SimulationTask, context: ExecutionContext
) -> tuple[list[Op], dict[int, int]]:
    """Return the task's stim instructions, and the site of each active wire."""
    ops, site_by_wire = compact_wires(task.ops, context)
    output_wires = {wire for output in task.outputs for wire in output.wires}
    paulis = (pauli for output in task.outputs for pauli in output.paulis)
    phase_sensitive_wires = {wire for pauli in paulis for wire, letter in pauli if letter != "Z"}
    translator = StimTranslator()
    try:
        for op in context.iterate_with_checks(ops):
            translator.append_op(op)
        for wire in sorted(output_wires & site_by_wire.keys()):
            keep_phase = wire not in phase_sensitive_wires
            translator.flush_pending_gate(site_by_wire[wire], keep_phase=keep_phase)
    except NotCliffordError as error:
        wire_by_site = {site: wire for wire, site in site_by_wire.items()}
        wires = [wire_by_site[site] for site in error.wires]
        raise UnsupportedTaskError(
            "Only Clifford gates (angles in multiples of π/2) and Pauli noise are supported; the "
            f"ops on wires {format_value(wires)} are not."
        ) from None
    return translator.instructions, site_by_wire


def _is_supported_by_sampler(instruction: Op) -> bool:
    """Return True unless it has an asymmetric readout error, or a condition beyond feedback."""
    if instruction.condition == ALWAYS:
        return instruction.name != "M" or instruction.params[0] == instruction.params[1]
    clause_lengths = [len(clause) for clause in instruction.condition]
    return instruction.name in ("X", "Y", "Z") and clause_lengths == [1]


def _is_over_mixing(instruction: Op) -> bool:
    max_strength = _MAX_DEPOLARIZING_STRENGTH.get(instruction.name)
    return max_strength is not None and get_channel_strength(instruction) > max_strength


class StabilizerSimulator(Simulator):
    """Simulates Clifford gates and Pauli noise on a stim tableau."""

    mode = "stabilizer"
    backend = "stim"
    reason = "every gate is a Clifford gate"
    needs_kernels = False

    def __init__(
        self, task: SimulationTask, options: SimulationOptions, context: ExecutionContext
    ) -> None:
        super().__init__(task, options, context)
        self.precision = "exact"
        for output in task.outputs:
            if output.readout is Readout.AMPLITUDES or (
                output.readout is Readout.ENTROPY and task.is_noisy
            ):
                raise UnsupportedTaskError(f"A tableau cannot provide the output {output.kind!r}.")
            if output.readout is Readout.PROBABILITIES and (
                task.is_noisy or len(output.wires) > _MAX_PROBABILITY_WIRES
            ):
                raise SamplingRequiredError
        self._instructions, self._site_by_wire = _translate_task(task, context)
        is_sample_only = all(output.is_sampled for output in task.outputs)
        if task.is_dynamic and not is_sample_only:  # a static equivalent has exact expectations
            with suppress(UnsupportedTaskError, StateTooLargeError):
                static_task = defer_measurements(task, context)
                self._instructions, self._site_by_wire = _translate_task(static_task, context)
                self.task = static_task
        if is_sample_only:
            self._needs_branching = not all(map(_is_supported_by_sampler, self._instructions))
        else:
            self._needs_branching = self.task.is_dynamic or any(
                map(_is_over_mixing, self._instructions)
            )
        if self._needs_branching:
            check_estimable(task)
        self.is_exact = is_sample_only or not self._needs_branching
        self._predict_resources(context)

    def _predict_resources(self, context: ExecutionContext) -> None:
        """Set the predicted memory and time, and divide the shots into rounds."""
        task = self.task
        n = len(self._site_by_wire)  # the tableau is 2n × 2n bits
        instruction_count = len(self._instructions)
        collapse_count = sum(op.name in ("M", "R") for op in self._instructions)
        noise_count = sum(bool(op.params) for op in self._instructions)
        term_count = sum(len(output.paulis) for output in task.outputs)

        self.description = f"A tableau on {n} wires"
        self.state_bytes = max(n, 256) ** 2 // 2
        self.memory_bytes = (
            self.state_bytes * (16 + task.shots.bit_length())
            + estimate_output_bytes(task.outputs, task.shots.bit_length(), context.settings)
            + term_count * noise_count
        )

        cost = StabilizerCost(n, instruction_count, collapse_count, noise_count, term_count)
        setup_seconds = 0.0 if self._needs_branching else cost.predict_setup_seconds()
        uses_shots = self._needs_branching or task.outputs[0].is_sampled

        def predict_round_seconds(shot_count: int) -> float:
            if not uses_shots:
                return 0.0
            if not self._needs_branching:
                return cost.predict_sampling_seconds(shot_count)
            leaf_count = shot_count if task.is_noisy else min(shot_count, 1 << collapse_count)
            return cost.predict_branching_seconds(shot_count, leaf_count)

        deadline_seconds = context.settings.max_seconds
        self._round_sizes = plan_rounds(task.shots, predict_round_seconds, deadline_seconds)
        self.predicted_seconds = setup_seconds + predict_round_seconds(task.shots)
        first_round_seconds = setup_seconds + predict_round_seconds(self._round_sizes[0])
        self.returns_partial = uses_shots and first_round_seconds <= deadline_seconds

    def run_task(self, context: ExecutionContext) -> SimulatorResult:
        """Run a short task in this process, and a longer one in a worker process."""
        # Imported here so that stim loads on the first run.
        from ketlab.engine.methods.stabilizer.executor import (
            ShotSchedule,
            run_branching,
            run_unbranched,
        )

        stop_time = time.monotonic() + context.remaining_seconds
        job = partial(
            run_branching if self._needs_branching else run_unbranched,
            self._instructions,
            self._site_by_wire,
            self.task.outputs,
            self.options.seed,
            ShotSchedule(self._round_sizes, context.settings, stop_time),
        )
        if self.predicted_seconds < _MAX_IN_PROCESS_SECONDS:
            return job()
        worker_context = copy_with_grace(context) if self.returns_partial else context
        return worker_context.run_in_worker_process(job)
