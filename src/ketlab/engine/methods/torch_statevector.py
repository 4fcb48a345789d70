"""Statevector simulation on PyTorch, in a worker process."""

from ketlab.engine.methods.worker_simulator import WorkerSimulator, create_dense_state
from ketlab.engine.results import SimulatedState
from ketlab.interop.flagquantum_simulators import simulate_statevector
from ketlab.settings import Settings


class TorchStatevectorSimulator(WorkerSimulator):
    """Uses FlagQuantum's executor on the CPU, and the block executor on a GPU."""

    mode = "statevector"

    @property
    def _uses_block_executor(self) -> bool:
        return self.options.device == "cuda"

    def _compute_state(self, settings: Settings) -> SimulatedState:
        wires = list(self._site_by_wire)
        if self._uses_block_executor:
            amplitudes, site_order = self._run_blocks(self._ops, settings)
            wires = [wires[site] for site in site_order]
        else:
            amplitudes = simulate_statevector(self._ops, len(wires), self.precision)
        return create_dense_state(amplitudes, wires, self, settings)
