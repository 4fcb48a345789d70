"""Simulation on FlagQuantum and PyTorch, in a worker process that is killed on cancellation."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from ketlab.circuit.light_cone import compact_wires
from ketlab.circuit.model import Op
from ketlab.engine.cost_model import (
    BLOCK_BYTES_PER_SECOND,
    GATE_BYTES_PER_SECOND,
    READOUT_BYTES_PER_SECOND,
    WORKER_STARTUP_SECONDS,
)
from ketlab.engine.options import AMPLITUDE_BYTES, SimulationOptions
from ketlab.engine.outputs import compute_outputs, estimate_output_bytes
from ketlab.engine.passes.block_fusion import fuse_into_blocks
from ketlab.engine.passes.defer_measurements import defer_measurements
from ketlab.engine.results import Amplitudes, SimulatedState
from ketlab.engine.simulator import Simulator, SimulatorResult, describe_entropy_risk
from ketlab.engine.task import SimulationTask
from ketlab.interop.torch_executor import evolve_zero_state, run_on_device
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import Settings

# Peak memory, in copies of the state.
_SDK_STATE_COPIES = 8
_BLOCK_STATE_COPIES = 2  # on the device, and then on the host
_MAX_BLOCK_WIRES = 6


def run_in_torch_worker(
    job: Callable[[Settings], SimulatorResult],
    options: SimulationOptions,
    context: ExecutionContext,
) -> SimulatorResult:
    """Run the picklable `job` in a worker process, with PyTorch set up for `options.device`."""
    settings = context.settings
    return context.run_in_worker_process(
        run_on_device, partial(job, settings), settings.thread_count, options.device
    )


def create_dense_state(
    amplitudes: Amplitudes, wires: Sequence[int], simulator: Simulator, settings: Settings
) -> SimulatedState:
    """Return `amplitudes` as a StateVector. `wires[0]` is their most significant bit."""
    from ketlab.engine.dense.state import StateVector

    context = ExecutionContext.create_standalone(settings)
    n_wires = simulator.task.n_wires
    return StateVector.from_amplitudes(amplitudes, wires, n_wires, simulator.precision, context)


class WorkerSimulator(Simulator):
    """The base class of simulators that are pickled to a worker and compute their state there."""

    backend = "pytorch"
    startup_seconds = WORKER_STARTUP_SECONDS
    _bits_per_site = 1

    def __init__(
        self, task: SimulationTask, options: SimulationOptions, context: ExecutionContext
    ) -> None:
        task = defer_measurements(task, context, reset_by_damping=self.mode == "density_matrix")
        super().__init__(task, options, context)
        self._ops, self._site_by_wire = compact_wires(task.ops, context)
        self._n_bits = len(self._site_by_wire) * self._bits_per_site
        self.reason = f"the options select {'a GPU' if options.device == 'cuda' else 'PyTorch'}"
        self.description = f"Mode {self.mode!r} on {len(self._site_by_wire)} wires"
        if self._uses_block_executor:
            state_copies = _BLOCK_STATE_COPIES
            bytes_per_second = BLOCK_BYTES_PER_SECOND[options.device]
        else:
            state_copies = _SDK_STATE_COPIES
            bytes_per_second = GATE_BYTES_PER_SECOND[options.device]
        self.state_bytes = AMPLITUDE_BYTES[self.precision] << self._n_bits
        self._output_bytes = estimate_output_bytes(
            task.outputs, max(self._n_bits, 20), context.settings
        )
        self.memory_bytes = state_copies * self.state_bytes + self._output_bytes
        capped_bytes = min(self.state_bytes, 1 << 80)  # so that it converts to a float
        gate_seconds = len(self._ops) * capped_bytes / bytes_per_second
        readout_seconds = capped_bytes / READOUT_BYTES_PER_SECOND
        self.predicted_seconds = WORKER_STARTUP_SECONDS + gate_seconds + readout_seconds

    @property
    def _uses_block_executor(self) -> bool:
        return False

    def describe_failure_risk(self) -> str | None:
        """Return a warning if an entropy output may be too wide, or None."""
        return describe_entropy_risk(self.task, is_pure=True)

    def _run_blocks(self, ops: Iterable[Op], settings: Settings) -> tuple[Amplitudes, list[int]]:
        """Fuse and apply `ops`. Return the amplitudes, and the wire of each of their bits."""
        context = ExecutionContext.create_standalone(settings)
        blocks = fuse_into_blocks(ops, _MAX_BLOCK_WIRES, context)
        return evolve_zero_state(blocks, self._n_bits, self.precision, self.options.device)

    @abstractmethod
    def _compute_state(self, settings: Settings) -> SimulatedState:
        """Return the final state. This runs in the worker process."""

    def _compute_result(self, settings: Settings) -> SimulatorResult:
        state = self._compute_state(settings)
        values = compute_outputs(state, self.task.outputs, self.options.seed, settings)
        return SimulatorResult(values)

    def run_task(self, context: ExecutionContext) -> SimulatorResult:
        """Compute the state and its outputs in a worker process."""
        return run_in_torch_worker(self._compute_result, self.options, context)
