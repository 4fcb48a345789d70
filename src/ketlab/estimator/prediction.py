"""Predict an estimate's value and variances by local simulation, within a cost budget."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ketlab.circuit.light_cone import extract_light_cone
from ketlab.circuit.model import Circuit, Op
from ketlab.circuit.pauli import Pauli, Term, build_basis_change, get_pauli_wires
from ketlab.circuit.static import get_static_ops
from ketlab.engine.dense.lowering import StateTooLargeError, lower_to_rotations
from ketlab.engine.options import SimulationOptions
from ketlab.engine.output_kinds import OutputRequest
from ketlab.engine.passes.to_stim import build_tableau
from ketlab.engine.results import Distribution, OutputValue, ShotSamples
from ketlab.engine.simulate import simulate_circuit
from ketlab.estimator.statistics import (
    Fidelities,
    Moments,
    WeightedOutcomes,
    compute_independent_variance,
    compute_moments,
    compute_unbiased_signs,
)
from ketlab.runtime.context import ExecutionContext

_STATEVECTOR_OPTIONS = SimulationOptions(mode="statevector", precision="complex128", seed=0)
_STABILIZER_OPTIONS = SimulationOptions(mode="stabilizer", seed=0)
_CLIFFORD_CHECK_THRESHOLD_WIRES = 20  # a narrower statevector is too cheap to justify the check
_MAX_ENUMERATED_WIRES = 12  # a wider basis is sampled
_SAMPLE_SHOTS = 1 << _MAX_ENUMERATED_WIRES
# Cost is counted in amplitude updates, not in time, so that a plan is reproducible.
_BUDGET_UPDATES = 1 << 33
_GATE_OVERHEAD_UPDATES = 1 << 15  # Python's overhead for each gate
_RUN_OVERHEAD_GATES = 100  # and for each simulation
_MAX_STATE_BITS = 24
_BYTES_PER_AMPLITUDE = 64  # the state, with a margin for its outputs


class Prediction(NamedTuple):
    """The predicted statistics of one circuit's jobs."""

    value: float | None  # noiseless, and without the constant term; None if too costly
    moments_by_basis: Mapping[Pauli, Moments]
    has_covariance: bool  # False if the terms of a job were treated as independent


class _StatePredictor:
    """Simulates the light cone of `observed_wires`, with its wires renumbered from 0."""

    def __init__(
        self,
        circuit: Circuit,
        observed_wires: set[int],
        budget_updates: int,
        context: ExecutionContext,
    ) -> None:
        ops = extract_light_cone(get_static_ops(circuit), observed_wires)
        used_wires = sorted(observed_wires.union(*(op.wires for op in ops)))
        n_wires = len(used_wires)
        self._index_by_wire = {wire: index for index, wire in enumerate(used_wires)}
        self._ops = self._remap_wires(ops)
        self._budget_updates = budget_updates
        self._context = context
        self._is_stabilizer = (
            n_wires > _CLIFFORD_CHECK_THRESHOLD_WIRES
            and build_tableau(self._ops, n_wires, context) is not None
        )
        try:
            self._state_bits = lower_to_rotations(self._ops, n_wires, context).n_bits
        except StateTooLargeError:
            self._state_bits = n_wires

    def _remap_wires(self, ops: Sequence[Op]) -> list[Op]:
        return [
            op._replace(wires=tuple(self._index_by_wire[wire] for wire in op.wires)) for op in ops
        ]

    def _estimate_cost(self, extra_gate_count: int, extra_bit_count: int) -> float:
        """Return one simulation's cost in amplitude updates, or infinity if it cannot fit."""
        bit_count = 0
        if not self._is_stabilizer:
            bit_count = min(self._state_bits + extra_bit_count, len(self._index_by_wire))
        if (
            bit_count > _MAX_STATE_BITS
            or (_BYTES_PER_AMPLITUDE << bit_count) > self._context.settings.max_memory_bytes
        ):
            return math.inf
        gate_count = len(self._ops) + extra_gate_count + _RUN_OVERHEAD_GATES
        return gate_count * (_GATE_OVERHEAD_UPDATES + (1 << bit_count))

    def _simulate_output(self, basis_change: Sequence[Op], output: OutputRequest) -> OutputValue:
        circuit = Circuit(len(self._index_by_wire), (*self._ops, *self._remap_wires(basis_change)))
        options = _STABILIZER_OPTIONS if self._is_stabilizer else _STATEVECTOR_OPTIONS
        return simulate_circuit(circuit, options, [output], self._context).values[0]

    def compute_means(self, terms: Sequence[Term]) -> dict[Pauli, float] | None:
        """Return the expectation of each term's Pauli string, or None if over the budget."""
        if self._estimate_cost(len(terms), 0) > self._budget_updates:
            return None
        remapped_terms = tuple(
            Term(tuple((self._index_by_wire[wire], letter) for wire, letter in term.pauli))
            for term in terms
        )
        all_wires = tuple(self._index_by_wire.values())
        output = OutputRequest("expectation", all_wires, terms=remapped_terms)
        means = np.asarray(self._simulate_output((), output)).tolist()
        return {term.pauli: mean for term, mean in zip(terms, means, strict=True)}

    def can_measure(self, bases: Sequence[Pauli]) -> bool:
        """Return True if one simulation for each of `bases` is within the budget."""
        rotation_counts = (len(build_basis_change(basis)) for basis in bases)
        cost = sum(self._estimate_cost(count, count) for count in rotation_counts)
        return cost <= self._budget_updates

    def simulate_outcomes(
        self, basis: Pauli, fidelities: Sequence[Fidelities] | None
    ) -> WeightedOutcomes:
        """Return the outcomes of measuring `basis`, with the readout errors of `fidelities`."""
        wires = get_pauli_wires(basis)
        remapped_wires = tuple(self._index_by_wire[wire] for wire in wires)
        basis_change = build_basis_change(basis)
        if len(wires) <= _MAX_ENUMERATED_WIRES and not self._is_stabilizer:
            output = OutputRequest("probabilities", remapped_wires)
            distribution = self._simulate_output(basis_change, output)
            assert isinstance(distribution, Distribution)
            return _enumerate_outcomes(wires, distribution, fidelities)
        output = OutputRequest("sample", remapped_wires, shots=_SAMPLE_SHOTS)
        samples = self._simulate_output(basis_change, output)
        assert isinstance(samples, ShotSamples)
        return _sample_outcomes(wires, samples, fidelities)


def _enumerate_outcomes(
    wires: Sequence[int], ideal: Distribution, fidelities: Sequence[Fidelities] | None
) -> WeightedOutcomes:
    """Return every outcome of `ideal`, after each wire's confusion matrix is applied."""
    probabilities = ideal.to_dense()
    for index, (f0, f1) in enumerate(fidelities or ()):
        confusion_matrix = np.array([[f0, 1 - f1], [1 - f0, f1]])
        probabilities = (confusion_matrix @ probabilities.reshape(1 << index, 2, -1)).ravel()
    bits = np.indices((2,) * len(wires), np.uint8).reshape(len(wires), -1)
    return WeightedOutcomes(wires, bits, probabilities)


def _sample_outcomes(
    wires: Sequence[int], ideal: ShotSamples, fidelities: Sequence[Fidelities] | None
) -> WeightedOutcomes:
    """Return the shots of `ideal`, with readout errors sampled from a fixed seed."""
    bits = ideal.rows[ideal.row_indices].T
    if fidelities:
        bit_fidelities = np.take_along_axis(np.array(fidelities), bits, axis=1)
        bits = bits ^ (np.random.default_rng(1).random(bits.shape) >= bit_fidelities)
    shots = len(ideal.row_indices)
    return WeightedOutcomes(wires, bits, np.full(shots, 1 / shots))


def _compute_independent_moments(
    basis: Pauli,
    terms: Sequence[Term],
    known_means: Mapping[Pauli, float],
    fidelities: Sequence[Fidelities] | None,
) -> Moments:
    """Return moments without covariances. An unknown mean is 0, which maximizes the variance."""
    means = np.array([known_means.get(pauli, 0.0) for pauli, _ in terms])
    mean_squares = np.ones(len(terms))
    if fidelities:
        gains = np.square(compute_unbiased_signs(fidelities)).mean(axis=1)
        gain_by_factor = dict(zip(basis, gains, strict=True))
        mean_squares = np.array(
            [math.prod(map(gain_by_factor.__getitem__, pauli)) for pauli, _ in terms]
        )
    mean = float(means @ [term.coefficient for term in terms])
    variance = compute_independent_variance(terms, mean_squares - np.square(means))
    uniform_variance = compute_independent_variance(terms, mean_squares)
    return Moments(means, mean_squares, mean, variance, uniform_variance)


def predict_moments(
    circuit: Circuit | None,
    groups: Mapping[Pauli, Sequence[Term]],
    fidelities_by_basis: Mapping[Pauli, Sequence[Fidelities] | None],
    circuit_count: int,
    context: ExecutionContext,
) -> Prediction:
    """Predict the moments of each group of terms in the state that `circuit` prepares.

    The `circuit_count` circuits of one call share a budget. Beyond it the prediction omits the
    covariances, and then the means.
    """
    terms = [term for group in groups.values() for term in group]
    if not terms:
        return Prediction(0.0, {}, has_covariance=True)
    wires = {wire for basis in groups for wire, _ in basis}
    budget_updates = _BUDGET_UPDATES // circuit_count
    predictor = _StatePredictor(circuit, wires, budget_updates, context) if circuit else None
    means = predictor.compute_means(terms) if predictor else None
    value = None
    if means is not None:
        value = math.fsum(coefficient * means[pauli] for pauli, coefficient in terms)
    moments_by_basis = {}
    if predictor and predictor.can_measure(list(groups)):
        for basis, group in groups.items():
            fidelities = fidelities_by_basis[basis]
            outcomes = predictor.simulate_outcomes(basis, fidelities)
            moments_by_basis[basis] = compute_moments(outcomes, group, fidelities, context)
        return Prediction(value, moments_by_basis, has_covariance=True)
    for basis, group in context.iterate_with_checks(groups.items()):
        moments_by_basis[basis] = _compute_independent_moments(
            basis, group, means or {}, fidelities_by_basis[basis]
        )
    return Prediction(value, moments_by_basis, has_covariance=len(terms) == len(groups))


def apply_gate_noise(ideal: Moments, success_probability: float) -> Moments:
    """Return the moments under global depolarizing noise, a conservative model.

    With `success_probability` no gate fails; otherwise the outcome is uniformly random.
    """
    failure_probability = 1 - success_probability
    variance = (
        success_probability * (ideal.variance + failure_probability * ideal.mean * ideal.mean)
        + failure_probability * ideal.uniform_variance
    )
    return ideal._replace(mean=success_probability * ideal.mean, variance=variance)
