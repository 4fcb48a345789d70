"""Tensor-network contraction on FlagQuantum, in a worker process."""

from collections.abc import Mapping, Sequence

from ketlab.circuit.light_cone import compact_wires, extract_light_cone
from ketlab.circuit.model import Op
from ketlab.circuit.pauli import Pauli
from ketlab.engine.methods.site_state import SiteState
from ketlab.engine.methods.worker_simulator import WorkerSimulator, create_dense_state
from ketlab.engine.options import SimulationOptions
from ketlab.engine.passes.block_fusion import fuse_into_blocks
from ketlab.engine.results import SimulatedState
from ketlab.engine.simulator import get_memory_limit
from ketlab.engine.task import SimulationTask
from ketlab.interop.flagquantum_simulators import NetworkContractor
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import Settings

_MAX_DENSE_SITES = 22  # a network up to this width is contracted to a state vector for readout


class TensorNetworkState(SiteState):
    """Provides only expectations, each by contracting the network of its light cone."""

    mode = "tensor_network"

    def __init__(
        self,
        ops: Sequence[Op],
        site_by_wire: Mapping[int, int],
        contractor: NetworkContractor,
        context: ExecutionContext,
    ) -> None:
        super().__init__(site_by_wire, contractor.precision)
        self._ops = ops
        self._contractor = contractor
        self._context = context

    def _compute_expectation(self, pauli: Pauli) -> float:
        light_cone = extract_light_cone(self._ops, [site for site, _ in pauli])
        ops, index_by_site = compact_wires(light_cone, self._context)
        compact_pauli = tuple((index_by_site[site], letter) for site, letter in pauli)
        blocks = fuse_into_blocks(ops, 2, self._context)
        return self._contractor.compute_expectation(blocks, len(index_by_site), compact_pauli)


class TensorNetworkSimulator(WorkerSimulator):
    """Contracts to a state vector or, for the expectations of a wide circuit, term by term."""

    mode = "tensor_network"

    def __init__(
        self, task: SimulationTask, options: SimulationOptions, context: ExecutionContext
    ) -> None:
        super().__init__(task, options, context)
        has_only_expectations = all(output.paulis for output in task.outputs)
        self._is_dense = len(self._site_by_wire) <= _MAX_DENSE_SITES or not has_only_expectations
        self.needs_kernels = self._is_dense
        if not self._is_dense:  # the worst case is rare, so cap the predictions at the limits
            limit_bytes, _ = get_memory_limit(options, context.settings)
            self.memory_bytes = min(self.memory_bytes, limit_bytes // 2 + self._output_bytes)
            self.predicted_seconds = min(self.predicted_seconds, context.settings.max_seconds)

    def describe_failure_risk(self) -> str | None:
        """Return a warning if the cost is unknown or an entropy may be too wide, or None."""
        if self._is_dense:
            return super().describe_failure_risk()
        return (
            f"The cost of a tensor network on over {_MAX_DENSE_SITES} wires is unknown until its "
            "contraction order is found, so the run may exceed the memory limit or the deadline."
        )

    def _compute_state(self, settings: Settings) -> SimulatedState:
        context = ExecutionContext.create_standalone(settings)
        max_tensor_bytes = max(self.memory_bytes // 4, 1 << 24)
        contractor = NetworkContractor(self.precision, max_tensor_bytes, self.options.device)
        if not self._is_dense:
            return TensorNetworkState(self._ops, self._site_by_wire, contractor, context)
        # Fuse first: the search for a contraction order is quadratic in the tensor count.
        blocks = fuse_into_blocks(self._ops, 2, context)
        amplitudes = contractor.compute_statevector(blocks, len(self._site_by_wire))
        return create_dense_state(amplitudes, list(self._site_by_wire), self, settings)
