"""Simulate a weakly entangled task as a FlagQuantum matrix product state (MPS)."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ketlab.engine.cost_model import MPS_READOUT_SECONDS, SVD_SECONDS, WORKER_STARTUP_SECONDS
from ketlab.engine.methods.mps.site_routing import SiteRouting, TooManyStepsError
from ketlab.engine.methods.mps.state import MAX_BATCH_ELEMENTS, MatrixProductState
from ketlab.engine.methods.worker_simulator import create_dense_state, run_in_torch_worker
from ketlab.engine.options import EXACT_DISCARDED_WEIGHT, SimulationOptions
from ketlab.engine.output_kinds import Readout
from ketlab.engine.outputs import compute_outputs, estimate_output_bytes
from ketlab.engine.passes.defer_measurements import defer_measurements
from ketlab.engine.results import Amplitudes, SimulatedState
from ketlab.engine.simulator import (
    SamplingRequiredError,
    Simulator,
    SimulatorResult,
    UnsupportedTaskError,
    get_memory_limit,
)
from ketlab.engine.task import SimulationTask
from ketlab.interop import flagquantum_simulators
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import Settings

_MAX_DENSE_SITES = 22  # an MPS up to this length is contracted to a state vector for readout
_MAX_EXACT_MARGINAL_WIRES = 12  # for a longer MPS, wider probabilities are estimated from shots
_DEADLINE_FRACTION = 0.6
_TENSOR_COPIES = 2
_SVD_WORKSPACE_BYTES = 512  # per bond²
_CANDIDATE_BONDS = sorted({round(2 ** (k / 4)) for k in range(53)}, reverse=True)


def _contract_tensors(tensors: Sequence[Amplitudes]) -> Amplitudes:
    amplitudes = np.ones((1, 1), np.complex128)
    for tensor in tensors:
        amplitudes = np.tensordot(amplitudes, tensor, 1).reshape(-1, tensor.shape[2])
    return amplitudes.ravel()


class MpsSimulator(Simulator):
    """Caps bonds at the largest dimension whose worst case fits the memory and the deadline."""

    mode = "mps"
    backend = "pytorch"
    startup_seconds = WORKER_STARTUP_SECONDS

    def __init__(
        self, task: SimulationTask, options: SimulationOptions, context: ExecutionContext
    ) -> None:
        task = defer_measurements(task, context)
        super().__init__(task, options, context)
        self.precision = "complex128"  # required by the singular value cutoff
        budget_seconds = context.settings.max_seconds * _DEADLINE_FRACTION
        self._svd_fixed_seconds, self._svd_cubic_seconds = SVD_SECONDS[options.device]
        max_step_count = int(budget_seconds / self._svd_fixed_seconds)
        try:
            self._routing = SiteRouting(task.ops, max_step_count, context)
        except TooManyStepsError:
            raise UnsupportedTaskError(
                "The gates are too many, or too far apart along the chain: with swaps, they "
                f"exceed {max_step_count:,} two-site steps."
            ) from None
        site_count = len(self._routing.wires)
        self._is_dense = site_count <= _MAX_DENSE_SITES
        self.needs_kernels = self._is_dense
        marginal_widths = [
            len(output.wires) for output in task.outputs if output.readout is Readout.PROBABILITIES
        ]
        if not self._is_dense and max(marginal_widths, default=0) > _MAX_EXACT_MARGINAL_WIRES:
            raise SamplingRequiredError
        # A marginal sweeps the chain once for each outcome on half of its wires.
        self._marginal_sweep_count = sum(1 << ((width + 1) // 2) for width in marginal_widths)
        self._svd_count_by_bond_bits = Counter(self._routing.step_bond_bits)

        output_bytes = estimate_output_bytes(task.outputs, site_count, context.settings)
        if self._is_dense:
            output_bytes += 48 << site_count
        limit_bytes, _ = get_memory_limit(options, context.settings)
        affordable_bond = self._find_max_bond(limit_bytes - output_bytes, budget_seconds)
        exact_bond = 1 << max(self._routing.peak_bond_bits)
        self.max_bond = min(affordable_bond, exact_bond)
        self.may_truncate = self.max_bond < exact_bond
        self.reason = (
            f"no other simulator fits as well; it is exact if its bonds stay within {self.max_bond}"
            if self.may_truncate
            else f"the circuit is lightly entangled: no bond can exceed {exact_bond}"
        )
        self.description = f"An MPS on {site_count} wires"
        self.state_bytes = self._estimate_tensor_bytes(self.max_bond)
        self.memory_bytes = self._estimate_peak_bytes(self.max_bond) + output_bytes
        self.predicted_seconds = WORKER_STARTUP_SECONDS + self._predict_seconds(self.max_bond)

    def describe_failure_risk(self) -> str | None:
        """Return a warning about truncation, or about an output that may be too large, or None."""
        if self.may_truncate and not self.options.allow_approximate:
            return (
                f"The run is rejected if a bond exceeds {self.max_bond}, which only the run can "
                "determine. Set options.allow_approximate to accept a truncated result."
            )
        if self._is_dense:
            return None
        for output in self.task.outputs:
            if output.readout is Readout.AMPLITUDES and output.bitstrings is None:
                return (
                    f"An MPS on over {_MAX_DENSE_SITES} wires requires `bitstrings` for amplitudes."
                )
            if output.readout is Readout.ENTROPY and not self._is_entropy_bounded(output.wires):
                return (
                    "The entropy across this cut of an MPS is rejected if the state is too "
                    "entangled. Request fewer wires, or a range of wires from one end."
                )
        return None

    def _is_entropy_bounded(self, wires: Sequence[int]) -> bool:
        """Apply the size check of MatrixProductState.compute_entropy to the worst-case bonds."""
        subsystem = set(wires)
        sides = [wire in subsystem for wire in self._routing.wires]
        last_side = sides[-1]
        while sides and sides[-1] == last_side:
            sides.pop()
        ranks = [1, 1]  # indexed by side
        for side, right_bond in zip(sides, self._get_bonds(self.max_bond)[1:], strict=False):
            if ranks[0] * ranks[1] * 2 * right_bond > MAX_BATCH_ELEMENTS:
                return False
            ranks[side] = min(2 * ranks[side], ranks[not side] * right_bond)
        return True

    def _find_max_bond(self, budget_bytes: int, budget_seconds: float) -> int:
        for bond in _CANDIDATE_BONDS:
            fits_memory = self._estimate_peak_bytes(bond) <= budget_bytes
            if fits_memory and self._predict_seconds(bond) <= budget_seconds:
                return bond
        return 1

    def _get_bonds(self, max_bond: int) -> list[int]:
        """Return the worst-case bond dimension at each cut."""
        return [min(1 << bits, max_bond) for bits in self._routing.peak_bond_bits]

    def _estimate_tensor_bytes(self, max_bond: int) -> int:
        return sum(32 * left * right for left, right in pairwise(self._get_bonds(max_bond)))

    def _estimate_peak_bytes(self, max_bond: int) -> int:
        bond = min(1 << max(self._routing.peak_bond_bits), max_bond)
        readout_elements = min(2 * self.task.shots * bond + 2 * bond**4, MAX_BATCH_ELEMENTS)
        readout_elements += 2 * self._marginal_sweep_count * bond**2
        readout_bytes = 0 if self._is_dense else 64 * readout_elements
        workspace_bytes = max(_SVD_WORKSPACE_BYTES * bond**2, readout_bytes)
        return _TENSOR_COPIES * self._estimate_tensor_bytes(max_bond) + workspace_bytes

    def _predict_seconds(self, max_bond: int) -> float:
        svd_seconds = sum(
            svd_count
            * (self._svd_fixed_seconds + self._svd_cubic_seconds * min(1 << bits, max_bond) ** 3)
            for bits, svd_count in self._svd_count_by_bond_bits.items()
        )
        if self._is_dense:
            return svd_seconds
        outputs = self.task.outputs
        bonds = np.array(self._get_bonds(max_bond), float)
        shot_count = self.task.shots if outputs[0].is_sampled else 0
        sweep_count = self._marginal_sweep_count + sum(len(output.paulis) for output in outputs)
        readout_seconds = MPS_READOUT_SECONDS * (shot_count * bonds**2 + sweep_count * bonds**3)
        return svd_seconds + float(readout_seconds.sum())

    def _compute_result(self, settings: Settings) -> SimulatorResult:
        wires = self._routing.wires
        options = self.options
        max_discarded_weight = 1.0 if options.allow_approximate else EXACT_DISCARDED_WEIGHT
        tensors, discarded_weight = flagquantum_simulators.simulate_mps(
            self._routing.steps, len(wires), self.max_bond, max_discarded_weight, options.device
        )
        if discarded_weight > max_discarded_weight:
            return SimulatorResult([], discarded_weight)
        state: SimulatedState
        if self._is_dense:
            state = create_dense_state(_contract_tensors(tensors), wires, self, settings)
        else:
            state = MatrixProductState(tensors, {wire: site for site, wire in enumerate(wires)})
        values = compute_outputs(state, self.task.outputs, options.seed, settings)
        return SimulatorResult(values, discarded_weight)

    def run_task(self, context: ExecutionContext) -> SimulatorResult:
        """Run in a worker process. The result has no values if it discards too much weight."""
        return run_in_torch_worker(self._compute_result, self.options, context)
