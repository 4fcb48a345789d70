"""FlagQuantum's simulators. In their results, wire 0 is the most significant bit."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.model import Op
from ketlab.circuit.pauli import Pauli
from ketlab.interop.flagquantum_ir import to_flagquantum_ir, translate_sdk_errors

ComplexArray = NDArray[np.complex128]
_MPS_CUTOFF = 1e-10  # a smaller Schmidt value has less weight than the rounding error


def to_numpy(tensor: Any) -> ComplexArray:
    """Return a torch tensor as a host array, without FlagQuantum's leading batch axis."""
    array: ComplexArray = tensor.detach().resolve_conj().cpu().numpy()[0]
    return array


def simulate_statevector(ops: Sequence[Op], n_wires: int, precision: str) -> ComplexArray:
    """Return the final amplitudes of `ops`, computed on the CPU."""
    with translate_sdk_errors():
        import torch

        # Not `fq.run`, whose optimizer loses precision and takes more time than it saves.
        from flagquantum.simulation.statevector.local import run_local_statevector

        program = to_flagquantum_ir(ops, n_wires, precision)
        dtype = getattr(torch, precision)
        cpu = torch.device("cpu")
        return to_numpy(run_local_statevector(program, batch_size=1, device=cpu, dtype=dtype))


def simulate_mps(
    steps: Sequence[tuple[int, ComplexArray]],
    site_count: int,
    max_bond: int,
    max_discarded_weight: float,
    device: str,
) -> tuple[list[ComplexArray], float]:
    """Return the tensors (left, 2, right), with the norm on the first, and the discarded weight.

    A step is (site, matrix), acting on that site or on it and the next. Return no tensors as soon
    as the discarded weight exceeds `max_discarded_weight`.

    FlagQuantum's own loop truncates away from the orthogonality center, where the singular values
    are not Schmidt values and their sum does not bound the error.
    """
    with translate_sdk_errors():
        import torch
        from flagquantum.simulation.mps.models import MPSConfig
        from flagquantum.simulation.mps.state import MPSState

        config = MPSConfig(max_bond=max_bond, cutoff=_MPS_CUTOFF)
        state = MPSState.zero(site_count, dtype=torch.complex128, device=device, config=config)
        discarded_weight = 0.0
        for site, matrix in steps:
            gate = torch.tensor(matrix, device=device)
            if len(matrix) == 2:
                state.apply_one(gate, site)
                continue
            state.move_orthogonality_center(min(max(state.orthogonality_center, site), site + 1))
            state.apply_two(gate, site)
            if state.truncation_errors:
                truncation_error = state.truncation_errors.pop()
                state.tensors[site + 1] /= math.sqrt(1 - truncation_error)
                discarded_weight += (1 - discarded_weight) * truncation_error
            if discarded_weight > max_discarded_weight:
                return [], discarded_weight
        state.move_orthogonality_center(0)
        return [to_numpy(tensor) for tensor in state.tensors], discarded_weight


class NetworkContractor(NamedTuple):
    """Contracts circuits as tensor networks, with no intermediate over `max_tensor_bytes`."""

    precision: str
    max_tensor_bytes: int
    device: str

    def _build_network(self, ops: Sequence[Op], n_wires: int) -> Any:
        import torch
        from flagquantum.simulation.tensor_network.entrypoints import run_tensor_network

        return run_tensor_network(
            to_flagquantum_ir(ops, n_wires, self.precision),
            dtype=getattr(torch, self.precision),
            device=self.device,
            max_intermediate_bytes=self.max_tensor_bytes,
        )

    def compute_statevector(self, ops: Sequence[Op], n_wires: int) -> ComplexArray:
        """Return the final amplitudes of `ops`."""
        with translate_sdk_errors():
            return to_numpy(self._build_network(ops, n_wires).state())

    def compute_expectation(self, ops: Sequence[Op], n_wires: int, pauli: Pauli) -> float:
        """Return the expectation of `pauli` after `ops`."""
        wires_by_axis = {
            axis.lower(): [wire for wire, letter in pauli if letter == axis] for axis in "XYZ"
        }
        with translate_sdk_errors():
            return float(self._build_network(ops, n_wires).expectation_ps(**wires_by_axis).real)
