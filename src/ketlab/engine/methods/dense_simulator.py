"""The part of a simulator on the dense engine that depends on the device: the CPU or a GPU."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from ketlab.engine.cost_model import predict_gpu_seconds, predict_run_seconds
from ketlab.engine.dense.lowering import RotationProgram
from ketlab.engine.gpu.capacity import check_state_fits
from ketlab.engine.options import AMPLITUDE_BYTES
from ketlab.engine.simulator import Simulator
from ketlab.runtime.context import ExecutionContext

if TYPE_CHECKING:
    from ketlab.engine.dense.evolution import ObservedPaulis
    from ketlab.engine.dense.framed_state import FramedState


class DenseSimulator(Simulator):
    """The base class of simulators that run one RotationProgram on one state.

    Its methods import the executors, so that numba loads only when a run or a GPU requires it.
    """

    monitors_rate = True

    @property
    def _is_on_gpu(self) -> bool:
        return self.options.device == "cuda"

    def _plan_memory(self, n_bits: int, output_bytes: int, context: ExecutionContext) -> None:
        """Set `state_bytes`, and `memory_bytes`, which counts only the host's memory."""
        self.state_bytes = AMPLITUDE_BYTES[self.precision] << n_bits
        self.memory_bytes = output_bytes + (0 if self._is_on_gpu else self.state_bytes)
        check_state_fits(self.state_bytes, self.description, self.options.device, context)

    def _predict_seconds(self, sweep_count: float, n_bits: int, context: ExecutionContext) -> float:
        if self._is_on_gpu:
            return predict_gpu_seconds(sweep_count, n_bits, self.precision)
        return predict_run_seconds(sweep_count, n_bits, self.precision, context)

    def _compute_final_state(
        self, program: RotationProgram, observed_paulis: "ObservedPaulis", context: ExecutionContext
    ) -> "AbstractContextManager[FramedState]":
        """Run `program` on |0…0⟩. The state is valid only in the `with` statement."""
        if self._is_on_gpu:
            from ketlab.engine.gpu.self_check import check_device
            from ketlab.engine.gpu.state import compute_device_state

            check_device(self.precision, context)
            return compute_device_state(program, observed_paulis, self.precision, context)
        from ketlab.engine.dense.evolution import compute_final_state

        return compute_final_state(program, observed_paulis, self.precision, context)
