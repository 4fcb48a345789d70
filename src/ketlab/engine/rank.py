"""The entry point of one rank of a sharded run, started by torchrun.

No rank holds the whole state: rank r holds the amplitudes whose last wires encode r. All ranks
make the same collective calls in the same order, each contributing the result from its own shard.
"""

import pickle
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ketlab.circuit.pauli import Pauli
from ketlab.engine.dense.lowering import FLIPPED_BIT
from ketlab.engine.dense.state import StateVector
from ketlab.engine.methods.sharded.simulator import (
    JOB_FILE_NAME,
    RESULT_FILE_NAME,
    ShardedSimulator,
)
from ketlab.engine.options import TOP_OUTCOME_COUNT
from ketlab.engine.outputs import compute_outputs
from ketlab.engine.precompilation import wait_for_kernels
from ketlab.engine.results import (
    Amplitudes,
    Distribution,
    DistributionSummary,
    ShotSamples,
    Weights,
)
from ketlab.engine.simulator import SimulatorResult
from ketlab.errors import InvalidInputError, KetlabError, LimitExceededError
from ketlab.interop.torch_distributed import RankGroup
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import load_settings

_UNLIMITED_SECONDS = 10**9  # the server enforces the deadline by terminating the ranks


class ShardedState:
    """A SimulatedState distributed over the ranks. Every public method is a collective call."""

    def __init__(
        self, ranks: RankGroup, simulator: ShardedSimulator, context: ExecutionContext
    ) -> None:
        self._ranks = ranks
        self._simulator = simulator
        self._context = context
        wires = list(simulator.site_by_wire)
        rank_bit_count = ranks.rank_count.bit_length() - 1
        if ranks.rank_count != 1 << rank_bit_count:
            raise InvalidInputError(
                f"The server's rank count must be a power of two, got {ranks.rank_count}."
            )
        min_wire_count = rank_bit_count + max((len(op.wires) for op in simulator.ops), default=1)
        if len(wires) < min_wire_count:
            raise InvalidInputError(
                f"The circuit is too narrow to shard: {ranks.rank_count} ranks require "
                f"{min_wire_count} active wires, got {len(wires)}. Omit options.backend."
            )
        local_wire_count = len(wires) - rank_bit_count
        self._local_wires = wires[:local_wire_count]
        self._rank_mask_by_wire = {
            wire: 1 << bit for bit, wire in enumerate(reversed(wires[local_wire_count:]))
        }
        self._shard = ranks.simulate_shard(simulator.ops, len(wires), simulator.precision)
        norms = np.array(ranks.gather_values(self._build_vector(0).squared_norm))
        self._shard_probabilities = norms / norms.sum()

    def _build_vector(self, flip_mask: int) -> StateVector:
        """Return this rank's shard, joined by one extra bit to that of rank ^ `flip_mask`."""
        simulator = self._simulator
        rank = self._ranks.rank
        wires = self._local_wires
        amplitudes = self._shard
        flipped_wires = [wire for wire, mask in self._rank_mask_by_wire.items() if mask & flip_mask]
        if flip_mask:
            wires = [flipped_wires[0], *wires]
            # Unnamed, so that the partner's shard is freed as soon as it has been appended.
            amplitudes = np.append(
                amplitudes, self._ranks.exchange_arrays(amplitudes, rank ^ flip_mask)
            )
        vector = StateVector.from_amplitudes(
            amplitudes, wires, simulator.task.n_wires, simulator.precision, self._context
        )
        for wire in flipped_wires[1:]:  # these only flip together with the first
            vector.frame.x[wire] = 0
            vector.frame.z[wire] = vector.frame.z[flipped_wires[0]]
        for wire, mask in self._rank_mask_by_wire.items():
            if rank & mask:
                vector.frame.z[wire] |= FLIPPED_BIT
        return vector

    @property
    def _local_probability(self) -> float:
        return float(self._shard_probabilities[self._ranks.rank])

    def compute_distribution(self, wires: Sequence[int], *, keep_weights: bool) -> Distribution:
        """Return the marginal on `wires`. Unless `keep` is set, they must cover the rank wires."""
        width = len(wires)
        if not keep_weights and not self._rank_mask_by_wire.keys() <= set(wires):
            raise LimitExceededError(
                f"Sharded probabilities on {width} wires are too many to list, so they must cover "
                "all wires. Request counts instead."
            )
        local_probability = self._local_probability
        local_distribution = None
        if local_probability:
            local_distribution = self._build_vector(0).compute_distribution(
                wires, keep_weights=keep_weights
            )
        columns = [1 << bit for bit in range(width)]
        if keep_weights:
            if local_distribution:
                local_weights = local_distribution.to_dense() * local_probability
            else:
                local_weights = np.zeros(1 << width)
            weights = self._ranks.sum_arrays(local_weights)
            summary = DistributionSummary.from_weights(weights, 0, 0)
            return Distribution.from_summaries(width, columns, 0, weights, [summary])
        top_entries = []
        distinct_count = 0
        if local_distribution:
            distinct_count = local_distribution.distinct_count
            top_entries = [
                (probability * local_probability, int(bitstring, 2))
                for bitstring, probability in local_distribution.top_outcomes.items()
            ]
        summary = DistributionSummary(
            local_probability, distinct_count, top_entries[:TOP_OUTCOME_COUNT]
        )
        summaries = self._ranks.gather_values(summary)
        return Distribution.from_summaries(width, columns, 0, None, summaries)

    def sample_shots(
        self, wires: Sequence[int], shot_count: int, rng: np.random.Generator
    ) -> ShotSamples:
        """Sample `wires`. `rng` must be in the same state on every rank."""
        rank = self._ranks.rank
        local_shot_count = rng.multinomial(shot_count, self._shard_probabilities)[rank]
        local_rows = np.zeros((0, len(wires)), np.uint8)
        if local_shot_count:
            local_rng = rng.spawn(self._ranks.rank_count)[rank]
            samples = self._build_vector(0).sample_shots(wires, local_shot_count, local_rng)
            local_rows = samples.rows[samples.row_indices]
        rows = np.concatenate(self._ranks.gather_values(local_rows))
        return ShotSamples(rows, rng.permutation(shot_count))

    def compute_expectations(self, paulis: Sequence[Pauli]) -> Weights:
        """Return each Pauli's expectation, with one exchange per set of flipped rank wires."""
        indices_by_flip_mask = defaultdict(list)
        for index, pauli in enumerate(paulis):
            flip_mask = sum(
                self._rank_mask_by_wire.get(wire, 0) for wire, letter in pauli if letter != "Z"
            )
            indices_by_flip_mask[flip_mask].append(index)
        expectations = np.zeros(len(paulis))
        for flip_mask, indices in indices_by_flip_mask.items():
            vector = self._build_vector(flip_mask)
            # Both ranks of a pair compute the same values, so each contributes half.
            partner_probability = self._shard_probabilities[self._ranks.rank ^ flip_mask]
            if weight := (self._local_probability + partner_probability) / 2:
                selected_paulis = [paulis[index] for index in indices]
                expectations[indices] = weight * vector.compute_expectations(selected_paulis)
            del vector  # frees it before the next one is allocated
        return self._ranks.sum_arrays(expectations).clip(-1, 1)

    def get_amplitudes(self, bitstrings: Sequence[str] | None) -> Amplitudes:
        """Return the amplitudes of `bitstrings`, or all amplitudes in order if it is None."""
        count = (1 << self._simulator.task.n_wires) if bitstrings is None else len(bitstrings)
        local_amplitudes = np.zeros(count, np.complex128)
        if self._local_probability:
            scale = self._local_probability**0.5
            local_amplitudes = self._build_vector(0).get_amplitudes(bitstrings) * scale
        return self._ranks.sum_arrays(local_amplitudes.view(np.float64)).view(np.complex128)

    def compute_entropy(self, wires: Sequence[int]) -> float:
        """Raise AssertionError: planning rejects this output."""
        raise AssertionError("ShardedSimulator rejects the output 'entropy' when it plans a run.")

    def get_zero_state_probability(self) -> float:
        """Return the probability that every wire is 0."""
        zero_bitstring = "0" * self._simulator.task.n_wires
        return float(abs(self.get_amplitudes([zero_bitstring])[0]) ** 2)


def _run_job(ranks: RankGroup, simulator: ShardedSimulator, max_values: int) -> SimulatorResult:
    overrides = {
        "max_values": max_values,
        "max_seconds": _UNLIMITED_SECONDS,
        "threads": ranks.thread_count,
    }
    settings = load_settings().model_copy(update=overrides)
    ranks.use_device(simulator.options.device)
    seed = simulator.options.seed
    if seed is None:  # all ranks must divide the shots identically
        seed = ranks.broadcast_value(int(np.random.default_rng().integers(1 << 62)))
    context = ExecutionContext.create_standalone(settings)
    wait_for_kernels(simulator.precision, context)
    state = ShardedState(ranks, simulator, context)
    return SimulatorResult(compute_outputs(state, simulator.task.outputs, seed, settings))


def main() -> None:
    """Run the job in the directory `sys.argv[1]`, where rank 0 writes the result or the error."""
    with RankGroup() as ranks:
        job_directory = Path(sys.argv[1]) if ranks.rank == 0 else None
        job_bytes = (job_directory / JOB_FILE_NAME).read_bytes() if job_directory else b""
        simulator, max_values = pickle.loads(ranks.broadcast_value(job_bytes))
        result: SimulatorResult | KetlabError
        try:
            result = _run_job(ranks, simulator, max_values)
        except KetlabError as error:
            result = error
        if job_directory:
            (job_directory / RESULT_FILE_NAME).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main()
