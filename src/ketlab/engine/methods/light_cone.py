"""Compute each expectation of a wide noisy circuit from the density matrix of its light cone."""

from collections import defaultdict

import numpy as np

from ketlab.circuit.light_cone import extract_light_cone
from ketlab.circuit.pauli import Term
from ketlab.engine.methods.density_matrix.simulator import DensityMatrixSimulator
from ketlab.engine.options import SimulationOptions
from ketlab.engine.output_kinds import OutputRequest
from ketlab.engine.simulator import (
    Simulator,
    SimulatorResult,
    UnsupportedTaskError,
    get_memory_limit,
)
from ketlab.engine.task import SimulationTask
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.deadlines import ProgressMonitor

_MAX_TOTAL_OPS = 200_000  # summed over all the light cones


class LightConeSimulator(Simulator):
    """Runs one DensityMatrixSimulator for each distinct support of the Pauli terms."""

    mode = "density_matrix"
    reason = "each term's light cone is small enough for an exact density matrix"
    monitors_rate = True

    def __init__(
        self, task: SimulationTask, options: SimulationOptions, context: ExecutionContext
    ) -> None:
        super().__init__(task, options, context)
        if not all(output.paulis for output in task.outputs):
            raise UnsupportedTaskError(
                "Only expectations can be computed term by term, on their light cones."
            )
        terms_by_support: dict[tuple[int, ...], list[Term]] = defaultdict(list)
        for pauli in dict.fromkeys(pauli for output in task.outputs for pauli in output.paulis):
            terms_by_support[tuple(wire for wire, _ in pauli)].append(Term(pauli))
        self._paulis = [term.pauli for terms in terms_by_support.values() for term in terms]

        limit_bytes, _ = get_memory_limit(options, context.settings)
        self._simulators: list[DensityMatrixSimulator] = []
        total_op_count = 0
        for wires, terms in terms_by_support.items():
            context.throttle_and_check()
            ops = extract_light_cone(task.ops, wires)
            total_op_count += len(ops)
            if total_op_count > _MAX_TOTAL_OPS:
                raise UnsupportedTaskError(
                    f"The light cones of the terms exceed {_MAX_TOTAL_OPS:,} ops in total."
                )
            output = OutputRequest("expectation", wires, terms=tuple(terms))
            cone_task = task._replace(ops=ops, outputs=[output])
            simulator = DensityMatrixSimulator(cone_task, options, context)
            self._simulators.append(simulator)
            if simulator.memory_bytes > limit_bytes:
                break  # the plan will be rejected
        largest = max(self._simulators, key=lambda simulator: simulator.memory_bytes)
        self.description = f"{largest.description}, for one term,"
        self.state_bytes = largest.state_bytes
        self.memory_bytes = largest.memory_bytes
        self.predicted_seconds = sum(simulator.predicted_seconds for simulator in self._simulators)

    def run_task(self, context: ExecutionContext) -> SimulatorResult:
        """Simulate the light cones in sequence, and collect each output's expectations."""
        expectations: list[float] = []
        monitor = ProgressMonitor(context, "Simulating", "Use fewer terms or gates")
        completed_seconds = 0.0  # as predicted
        for simulator in self._simulators:
            context.throttle_and_check()
            monitor.check_projection(completed_seconds / self.predicted_seconds)
            completed_seconds += simulator.predicted_seconds
            expectations += np.asarray(simulator.run_task(context).values[0]).tolist()
        expectation_by_pauli = dict(zip(self._paulis, expectations, strict=True))
        return SimulatorResult(
            [
                np.array([expectation_by_pauli[pauli] for pauli in output.paulis])
                for output in self.task.outputs
            ]
        )
