"""Simulate a noiseless task as one state vector on the dense kernels."""

import cmath
from collections.abc import Sequence
from contextlib import suppress
from itertools import product

from ketlab.engine.cost_model import (
    count_scheduled_sweeps,
    count_unscheduled_sweeps,
)
from ketlab.engine.dense.lowering import RotationProgram, StateTooLargeError, lower_to_rotations
from ketlab.engine.methods.dense_simulator import DenseSimulator
from ketlab.engine.options import MAX_ENTROPY_BITS, SimulationOptions
from ketlab.engine.output_kinds import OutputRequest
from ketlab.engine.outputs import compute_outputs, estimate_output_bytes
from ketlab.engine.passes.defer_measurements import defer_measurements
from ketlab.engine.passes.kak_fusion import convert_cx_to_cz, fuse_two_qubit_runs
from ketlab.engine.precompilation import wait_for_kernels
from ketlab.engine.simulator import (
    SimulatorResult,
    describe_entropy_risk,
    get_memory_limit,
)
from ketlab.engine.task import SimulationTask
from ketlab.runtime.context import ExecutionContext

MIN_FUSION_BITS = 21  # on a smaller state, gate fusion takes more time than it saves


def _collect_observed_paulis(
    program: RotationProgram, outputs: Sequence[OutputRequest]
) -> list[tuple[int, int]]:
    """Return (x, z) masks on stored bits that generate every Pauli that `outputs` depend on."""
    factors: set[tuple[int, str]] = set()
    for output in outputs:
        if paulis := output.paulis:
            factors.update(*paulis)
        else:
            letters = "Z" if output.readout.is_diagonal else "XZ"
            factors.update(product(output.wires, letters))
    frame = program.frame
    stored_mask = (1 << program.n_bits) - 1
    return [
        (
            0 if letter == "Z" else frame.x[wire] & stored_mask,
            0 if letter == "X" else frame.z[wire] & stored_mask,
        )
        for wire, letter in factors
    ]


def _lower_with_optional_fusion(task: SimulationTask, context: ExecutionContext) -> RotationProgram:
    """Lower the fused gates, which run faster, unless they require a larger state."""
    ops = task.ops
    n_wires = task.n_wires
    unfused = lower_to_rotations(
        ops, n_wires, context, stop_at_bit_count=max(n_wires, MIN_FUSION_BITS)
    )
    if unfused.n_bits < MIN_FUSION_BITS:
        return unfused
    if not any(op.is_symbolic for op in ops if op.params):
        fused_ops, global_phase = fuse_two_qubit_runs(ops, context)
        with suppress(StateTooLargeError):
            fused = lower_to_rotations(convert_cx_to_cz(fused_ops, context), n_wires, context)
            if fused.n_bits <= unfused.n_bits:
                fused.global_phase *= cmath.rect(1, global_phase)
                return fused
    if unfused.n_bits < n_wires:
        return unfused
    return lower_to_rotations(ops, n_wires, context)  # `unfused` stopped at stop_at_bit_count


class StatevectorSimulator(DenseSimulator):
    """Exact simulation of a pure state. Mid-circuit measurements are deferred."""

    mode = "statevector"

    def __init__(
        self, task: SimulationTask, options: SimulationOptions, context: ExecutionContext
    ) -> None:
        self.reason = (
            "one state holds every outcome of the mid-circuit measurements"
            if task.is_dynamic
            else "the gates are noiseless"
        )
        task = defer_measurements(task, context)
        super().__init__(task, options, context)
        settings = context.settings
        self._program = _lower_with_optional_fusion(task, context)
        n_bits = self._program.n_bits
        self.description = f"A state of 2^{n_bits} amplitudes"
        self._plan_memory(n_bits, estimate_output_bytes(task.outputs, n_bits, settings), context)
        sweep_count = count_unscheduled_sweeps(self._program.x_masks, task.outputs)
        self.predicted_seconds = self._predict_seconds(sweep_count, n_bits, context)
        limit_bytes, _ = get_memory_limit(options, settings)
        if self.predicted_seconds > settings.max_seconds and self.memory_bytes <= limit_bytes:
            self.predicted_seconds = self._predict_from_schedule(context)

    def _predict_from_schedule(self, context: ExecutionContext) -> float:
        """Return a tighter prediction, at the cost of loading numba.

        The schedule drops some rotations, and runs others on a smaller state.
        """
        wait_for_kernels(self.precision, context)
        from ketlab.engine.dense.evolution import schedule_program
        from ketlab.engine.dense.program import TileGeometry

        observed_paulis = _collect_observed_paulis(self._program, self.task.outputs)
        geometry = TileGeometry.from_precision(self.precision)
        scheduled_circuit = schedule_program(self._program, observed_paulis, geometry)
        sweep_count = count_scheduled_sweeps(*scheduled_circuit.count_sweeps(), self.task.outputs)
        return self._predict_seconds(sweep_count, scheduled_circuit.n_bits, context)

    def describe_failure_risk(self) -> str | None:
        """Return a warning if an entropy output may be too wide, or None."""
        if self._program.n_bits <= 2 * MAX_ENTROPY_BITS:
            return None
        return describe_entropy_risk(self.task, is_pure=True)

    def run_task(self, context: ExecutionContext) -> SimulatorResult:
        """Evolve the state, and compute the outputs from it."""
        outputs = self.task.outputs
        observed_paulis = _collect_observed_paulis(self._program, outputs)
        with self._compute_final_state(self._program, observed_paulis, context) as state:
            values = compute_outputs(state, outputs, self.options.seed, context.settings)
            return SimulatorResult(values)
