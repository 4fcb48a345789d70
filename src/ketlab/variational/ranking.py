"""Rank a circuit's outcomes by probability, and by cost under a diagonal Hamiltonian."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from ketlab.circuit.light_cone import extract_light_cone
from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Term
from ketlab.circuit.static import get_static_ops
from ketlab.compiler.passes.measurement_reduction import get_preserved_qubits
from ketlab.engine.dense.lowering import RotationProgram, lower_to_rotations
from ketlab.engine.results import Distribution
from ketlab.runtime.context import ExecutionContext
from ketlab.solvers.spectrum import RealVector

_MAX_LISTED_BITSTRINGS = 4
_MIN_PROBABILITY = 1e-4  # such an outcome is expected within some thousands of shots
_MIN_RELATIVE_PROBABILITY = 1e-2  # of the most probable outcome, when that is itself rare
_MAX_FULL_READOUT_WIRES = 16  # cheap to simulate, even if the Hamiltonian acts on fewer


class RankedBitstring(TypedDict):
    """An outcome, its probability, and its energy under the Hamiltonian."""

    bitstring: str
    probability: float
    cost: float


class BitstringRanking(NamedTuple):
    """The most probable outcomes on `wires`, and the candidate with the best cost."""

    wires: list[int]
    most_probable: list[RankedBitstring]
    best: RankedBitstring


def _compute_distribution(
    program: RotationProgram, wires: list[int], precision: str, context: ExecutionContext
) -> Distribution:
    from ketlab.engine.dense.evolution import compute_final_state

    memory_bytes = program.get_state_bytes(precision) + (9 << min(program.n_bits, len(wires)))
    pauli_masks = [program.frame.map_pauli(((wire, "Z"),), program.n_bits)[:2] for wire in wires]
    seconds = program.estimate_seconds(1)
    with (
        context.reserve_resources(memory_bytes, "Ranking the bitstrings", seconds=seconds),
        compute_final_state(program, pauli_masks, precision, context) as state,
    ):
        return state.compute_distribution(wires, keep_weights=True)


def _select_candidates(distribution: Distribution, context: ExecutionContext) -> dict[str, float]:
    """Return probabilities by bitstring: the top outcomes in order, then others that are probable.

    An unconverged optimization leaves residual outcomes that are too rare to be sampled.
    """
    assert distribution.weights is not None
    top_outcomes = distribution.top_outcomes
    threshold = min(_MIN_PROBABILITY, _MIN_RELATIVE_PROBABILITY * max(top_outcomes.values()))
    candidates = {
        bitstring: probability
        for bitstring, probability in top_outcomes.items()
        if probability >= threshold
    }
    indices = np.flatnonzero(distribution.weights >= _MIN_PROBABILITY * distribution.total)
    for index in context.iterate_with_checks(indices.tolist()):
        bitstring = distribution.get_bitstring(index)
        candidates.setdefault(bitstring, distribution.weights[index] / distribution.total)
    return candidates


def _compute_costs(
    bitstrings: list[str], wires: list[int], terms: Sequence[Term], context: ExecutionContext
) -> RealVector:
    characters = np.frombuffer("".join(bitstrings).encode(), np.uint8).reshape(len(bitstrings), -1)
    bits_by_wire = dict(zip(wires, np.ascontiguousarray(ord("1") == characters.T), strict=True))
    costs = np.zeros(len(bitstrings))
    for pauli, coefficient in context.iterate_with_checks(terms):
        parities = np.logical_xor.reduce([bits_by_wire[wire] for wire, _ in pauli])
        costs += np.where(parities, -coefficient, coefficient)
    return costs


def rank_bitstrings(
    circuit: Circuit,
    terms: Sequence[Term],
    precision: str,
    maximize: bool,
    context: ExecutionContext,
) -> BitstringRanking:
    """Rank the outcomes of a bound circuit. A wide one is measured only on the wires of `terms`."""
    wires = sorted({wire for term in terms for wire, _ in term.pauli})
    if circuit.n_wires <= max(_MAX_FULL_READOUT_WIRES, len(wires) + 2):
        wires = sorted(get_preserved_qubits(circuit) or range(circuit.n_wires))
    ops = extract_light_cone(get_static_ops(circuit), wires)
    program = lower_to_rotations(ops, circuit.n_wires, context)
    probabilities = _select_candidates(
        _compute_distribution(program, wires, precision, context), context
    )
    bitstrings = list(probabilities)
    costs = _compute_costs(bitstrings, wires, terms, context)

    def describe_outcome(index: int) -> RankedBitstring:
        bitstring = bitstrings[index]
        return {
            "bitstring": bitstring,
            "probability": float(f"{probabilities[bitstring]:.4g}"),
            "cost": float(f"{costs[index]:.14g}"),
        }

    signed_costs = -costs if maximize else costs
    tolerance = 1e-12 * np.abs(costs).max()
    tied_indices = np.flatnonzero(signed_costs <= signed_costs.min() + tolerance).tolist()
    best_index = max(tied_indices, key=lambda index: probabilities[bitstrings[index]])
    listed_count = min(_MAX_LISTED_BITSTRINGS, len(costs))
    most_probable = [describe_outcome(index) for index in range(listed_count)]
    return BitstringRanking(wires, most_probable, describe_outcome(best_index))
