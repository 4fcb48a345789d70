"""Density-matrix simulation on PyTorch, in a worker process."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ketlab.circuit.matrices import get_op_matrix
from ketlab.circuit.model import Op
from ketlab.circuit.pauli import Pauli
from ketlab.engine.methods.site_state import PAULI_MATRICES, SiteState, untyped_einsum
from ketlab.engine.methods.worker_simulator import WorkerSimulator
from ketlab.engine.noise.channels import build_superoperator
from ketlab.engine.options import SimulationOptions
from ketlab.engine.passes.block_fusion import to_matrix_op
from ketlab.engine.results import Amplitudes, SimulatedState, Weights, compute_entropy
from ketlab.engine.simulator import UnsupportedTaskError
from ketlab.engine.task import SimulationTask
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import Settings

_MAX_CHANNEL_WIRES = 3


class DensityTensorState(SiteState):
    """A density matrix as a tensor: an axis for each site's row bit, then for each column bit."""

    mode = "density_matrix"

    def __init__(self, tensor: Amplitudes, site_by_wire: Mapping[int, int], precision: str) -> None:
        super().__init__(site_by_wire, precision)
        self._tensor = tensor
        self._all_sites = list(range(len(site_by_wire)))
        self._trace = self._extract_diagonal(()).sum().real
        # Unlike in a state vector, rounding errors are not squared here.
        self._noise_floor = float(np.finfo(precision).eps) / 2 ** len(site_by_wire)

    def _extract_diagonal(self, flipped_sites: Sequence[int]) -> Amplitudes:
        """Return, by column, the entries whose row and column differ on exactly `flipped_sites`."""
        flipped_tensor = np.flip(self._tensor, tuple(flipped_sites))
        entries = untyped_einsum(flipped_tensor, self._all_sites * 2, self._all_sites)
        return np.array(entries, np.complex128)

    def _compute_marginal(self, sites: Sequence[int]) -> Weights:
        diagonal = self._extract_diagonal(()).real
        return np.ravel(untyped_einsum(diagonal, self._all_sites, sites) / self._trace)

    def _compute_expectation(self, pauli: Pauli) -> float:
        entries = self._extract_diagonal([site for site, letter in pauli if letter != "Z"])
        for site, letter in pauli:
            entries.swapaxes(site, -1)[:] *= PAULI_MATRICES[letter].sum(axis=1)
        return float(entries.sum().real / self._trace)

    def compute_entropy(self, wires: Sequence[int]) -> float:
        """Return the entropy in bits of `wires`, by a partial trace over the other sites."""
        _, sites = self._find_sites(wires)
        site_count = len(self._all_sites)
        column_labels = [site_count + site if site in sites else site for site in self._all_sites]
        output_labels = [*sites, *(site_count + site for site in sites)]
        reduced = untyped_einsum(
            self._tensor, self._all_sites + column_labels, output_labels, dtype=np.complex128
        )
        return compute_entropy(reduced.reshape(1 << len(sites), -1))

    def get_zero_state_probability(self) -> float:
        """Return the probability that every wire is 0."""
        return max(float(self._compute_marginal(self._all_sites)[0]), 0.0)


class TorchDensityMatrixSimulator(WorkerSimulator):
    """Evolves the density matrix as a vector with a row bit and a column bit for each site."""

    mode = "density_matrix"
    needs_kernels = False
    _bits_per_site = 2

    def __init__(
        self, task: SimulationTask, options: SimulationOptions, context: ExecutionContext
    ) -> None:
        super().__init__(task, options, context)
        for op in self._ops:
            if op.kraus is not None and len(op.wires) > _MAX_CHANNEL_WIRES:
                raise UnsupportedTaskError(
                    f"A noise channel may act on at most {_MAX_CHANNEL_WIRES} wires, got "
                    f"{len(op.wires)}."
                )

    @property
    def _uses_block_executor(self) -> bool:
        return True

    def _iterate_vectorized_ops(self) -> Iterator[Op]:
        """Yield U on the row bits and its conjugate on the column bits, or a superoperator."""
        for op in self._ops:
            column_bits = tuple(len(self._site_by_wire) + site for site in op.wires)
            if op.kraus is not None:
                yield Op("any", op.wires + column_bits, matrix=build_superoperator(op))
            else:
                gate = to_matrix_op(op)
                yield gate
                yield Op("any", column_bits, matrix=get_op_matrix(gate).conj())

    def _compute_state(self, settings: Settings) -> SimulatedState:
        entries, bit_order = self._run_blocks(self._iterate_vectorized_ops(), settings)
        tensor = entries.reshape((2,) * len(bit_order)).transpose(np.argsort(bit_order))
        return DensityTensorState(tensor, self._site_by_wire, self.precision)
