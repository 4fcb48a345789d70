"""Decide whether two circuits are equal up to a global phase, given layouts and ancillas."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ketlab.circuit.gates import is_unitary
from ketlab.circuit.model import BARRIER, MEASURE, RESET, Circuit, Op, collect_wires
from ketlab.compiler.equivalence.angle_sampling import AngleSampler, AngleValues, bind_angles
from ketlab.compiler.equivalence.measurement_bases import expand_readouts
from ketlab.compiler.equivalence.miter import Miter
from ketlab.compiler.equivalence.random_states import (
    PROBABILITY_TOLERANCE,
    RandomStateTester,
    SimulationBudgetError,
)
from ketlab.compiler.layouts import Layout
from ketlab.engine.passes.to_stim import build_tableau
from ketlab.errors import InvalidInputError, UnsupportedError, format_value
from ketlab.formats.export import get_measured_wires, has_measure_ops
from ketlab.runtime.context import ExecutionContext

EQUIVALENT = "equivalent"
DIFFERENT = "different"
UNDECIDED = "undecided"
# Up to this width the whole miter is simulated, which shares no code with the compiler's passes.
MAX_DIRECT_WIRE_COUNT = 16


@dataclass(frozen=True)
class EquivalenceResult:
    """A verdict (EQUIVALENT, DIFFERENT or UNDECIDED), with its method and evidence."""

    verdict: str
    method: str
    tolerance: float
    witness: Mapping[str, Any] | None = None
    reason: str | None = None
    same_measurements: bool | None = None


def _validate_layouts(
    circuit: Circuit, initial_layout: Layout, final_layout: Layout, context: ExecutionContext
) -> dict[int, tuple[int, int]]:
    """Return (initial qubit, final qubit) for each wire that the layouts map."""
    for name, layout in (("initial_layout", initial_layout), ("final_layout", final_layout)):
        qubits = [qubit for qubit in layout if qubit is not None]
        if len(layout) < circuit.n_wires or len(layout) != len(initial_layout):
            expected_length = max(circuit.n_wires, len(initial_layout))
            raise InvalidInputError(
                f"{name} has {len(layout)} entries, expected {expected_length}: for each wire of "
                "`circuit`, the corresponding wire of `other`."
            )
        if len(set(qubits)) < len(qubits) or min(qubits, default=0) < 0:
            raise InvalidInputError(
                f"{name} must contain distinct, non-negative wires, got "
                f"{format_value(list(layout))}."
            )
        wire_count = max(len(layout), max(qubits, default=0) + 1)
        context.check_limit("max_qubits", wire_count, f"Wire count of {name}")
    endpoints = {}
    for wire, (start, end) in enumerate(zip(initial_layout, final_layout, strict=True)):
        if start is not None and end is not None:
            endpoints[wire] = start, end
        elif start != end:
            raise InvalidInputError(
                f"Entry {wire} is null in only one of initial_layout and final_layout. Set it in "
                "both or in neither."
            )
    return endpoints


def _describe_non_unitary_op(circuit: Circuit) -> str | None:
    """Return a noun phrase for an instruction that makes `circuit` non-unitary, if it has one."""
    if circuit.first_dynamic_index is not None:
        return "a mid-circuit measurement, reset or condition"
    for op in circuit.ops:
        if op.name not in (BARRIER, MEASURE, RESET) and not is_unitary(op):
            return f"the non-unitary instruction {format_value(op.name)}"
    return None


def _extract_gates(circuit: Circuit) -> list[Op]:
    return [op for op in circuit.ops if op.name not in (BARRIER, MEASURE, RESET, "i")]


def _build_miter(
    circuit: list[Op],
    other: list[Op],
    endpoints: Mapping[int, tuple[int, int]],
    data_wire_count: int,
) -> Miter:
    """Relabel `other` so that data wire k starts on wire k, with its ancillas after the data."""
    wire_by_qubit = {start: wire for wire, (start, _) in endpoints.items()}
    used_qubits = {*collect_wires(other), *(end for _, end in endpoints.values())}
    ancillas = sorted(used_qubits - wire_by_qubit.keys())
    wire_by_qubit |= {qubit: data_wire_count + index for index, qubit in enumerate(ancillas)}
    relabelled = [
        op._replace(wires=tuple(wire_by_qubit[qubit] for qubit in op.wires)) for op in other
    ]
    final_layout = {wire: wire_by_qubit[end] for wire, (_, end) in endpoints.items()}
    n_wires = max((data_wire_count - 1, *wire_by_qubit.values())) + 1
    return Miter(circuit, relabelled, final_layout, data_wire_count, n_wires)


def _check_with_tableau(miter: Miter, context: ExecutionContext) -> EquivalenceResult | None:
    """Check a Clifford miter exactly. Return None if it is not Clifford.

    Ignoring Z factors on ancillas, each data Pauli must map to itself, and each ancilla's Z to I.
    """
    tableau = build_tableau(miter.build_gates(), miter.n_wires, context)
    if tableau is None:
        return None
    data_wire_count = miter.data_wire_count
    for wire in context.iterate_with_checks(range(miter.n_wires)):
        is_data_wire = wire < data_wire_count
        for letter in "ZX" if is_data_wire else "Z":
            image = tableau.x_output(wire) if letter == "X" else tableau.z_output(wire)
            all_factors = [(k, "_XYZ"[image[k]]) for k in image.pauli_indices()]
            factors = [(k, name) for k, name in all_factors if k < data_wire_count or name != "Z"]
            expected_factors = [(wire, letter)] if is_data_wire else []
            if image.sign == 1 and factors == expected_factors:
                continue
            sign = "+" if image.sign == 1 else "-"
            image_text = " ".join(
                f"{name}{k}" if k < data_wire_count else f"{name}(ancilla)" for k, name in factors
            )
            witness = {
                "pauli": f"{letter}{wire}" if is_data_wire else "Z(ancilla)",
                "becomes": sign + (image_text or "I"),
            }
            reason = "Applying `other` and then the inverse of `circuit` changes this Pauli."
            return EquivalenceResult(DIFFERENT, "stabilizer", 0.0, witness, reason)
    return EquivalenceResult(EQUIVALENT, "stabilizer", 0.0)


def _check_with_random_states(
    miter: Miter, tester: RandomStateTester, context: ExecutionContext
) -> EquivalenceResult:
    """Simulate the miter, after gate cancellation if it is wider than MAX_DIRECT_WIRE_COUNT."""
    gates = miter.build_gates()
    if len(collect_wires(gates)) > MAX_DIRECT_WIRE_COUNT:
        gates = miter.build_residual_gates(context)
        if not gates:
            return EquivalenceResult(EQUIVALENT, "cancellation", PROBABILITY_TOLERANCE)
    try:
        witness = tester.find_witness(gates)
    except SimulationBudgetError:
        reason = (
            f"The gates that do not cancel are not Clifford and span {len(collect_wires(gates))} "
            "wires, too many to simulate. No difference was found."
        )
        return EquivalenceResult(UNDECIDED, "cancellation", PROBABILITY_TOLERANCE, reason=reason)
    if witness is None:
        return EquivalenceResult(EQUIVALENT, "random_states", PROBABILITY_TOLERANCE)
    reason = (
        "After the `start` gates, `other`, and the inverses of `circuit` and `start`, `wire` is "
        "measured as 1 with probability `chance`. For equivalent circuits it is always 0."
    )
    return EquivalenceResult(DIFFERENT, "random_states", PROBABILITY_TOLERANCE, witness, reason)


class _MiterChecker:
    """Tests whether a miter is the identity for all values of its symbols."""

    def __init__(
        self, miter: Miter, symbols: Sequence[str], budget_seconds: float, context: ExecutionContext
    ) -> None:
        self._miter = miter
        self._symbols = symbols
        self._budget_seconds = budget_seconds
        self._context = context
        self._sampler = AngleSampler(miter.circuit, miter.other, context)
        self._rng = np.random.default_rng(0)
        self._witness_angles: AngleValues = {}

    def _bind_miter(self, angles: AngleValues) -> Miter:
        circuit = bind_angles(self._miter.circuit, angles)
        other = bind_angles(self._miter.other, angles)
        return replace(self._miter, circuit=circuit, other=other)

    def _create_tester(self) -> RandomStateTester:
        miter = self._miter
        budget_seconds = min(self._budget_seconds, self._context.remaining_seconds / 2)
        return RandomStateTester(
            miter.data_wire_count, miter.n_wires, self._rng, budget_seconds, self._context
        )

    def _check_sample(self, angles: AngleValues, tester: RandomStateTester) -> EquivalenceResult:
        miter = self._bind_miter(angles)
        tableau_result = _check_with_tableau(miter, self._context)
        return tableau_result or _check_with_random_states(miter, tester, self._context)

    def _check_generic_samples(self, *, split_scales: bool) -> EquivalenceResult:
        # One sample misses a difference with a probability of about 1e-5, when it falls on a
        # multiple of the period. A narrow miter is cheap enough for a second sample.
        tester = self._create_tester()
        draw_sample = partial(self._sampler.draw_generic_sample, split_scales=split_scales)
        result = self._check_sample(draw_sample(), tester)
        is_narrow = self._miter.n_wires <= MAX_DIRECT_WIRE_COUNT
        if result.verdict == EQUIVALENT and self._sampler.has_symbols and is_narrow:
            second_result = self._check_sample(draw_sample(), tester)
            return second_result if second_result.verdict == DIFFERENT else result
        return result

    def check_identity(self) -> EquivalenceResult:
        """Return the result. A symbolic miter is DIFFERENT only with a witness sample."""
        result = self._check_generic_samples(split_scales=False)
        if result.verdict != EQUIVALENT and self._sampler.has_multiple_scales:
            result = self._check_generic_samples(split_scales=True)
        if result.verdict != DIFFERENT or not self._sampler.has_symbols:
            return result
        tester = self._create_tester()
        for values, angles in self._sampler.draw_witness_samples():
            sample_result = self._check_sample(angles, tester)
            if sample_result.witness:
                self._witness_angles = angles
                values = {name: values.get(name, 1.0) for name in self._symbols}
                return replace(sample_result, witness={**sample_result.witness, "values": values})
        reason = (
            "The circuits differ when the terms of their angles vary independently, but no symbol "
            "values were found that reproduce the difference above floating-point rounding. Bind "
            "the symbols to the values of interest, and compare the bound circuits."
        )
        return EquivalenceResult(UNDECIDED, result.method, PROBABILITY_TOLERANCE, reason=reason)

    def compare_measurements(self, wires: Sequence[int]) -> bool | None:
        """Return whether `wires` give the same distribution for all symbol values, if known."""
        tester = self._create_tester()

        def compare_sample(angles: AngleValues) -> bool | None:
            miter = self._bind_miter(angles)
            return tester.compare_distributions(
                miter.circuit, miter.other_with_restored_layout, wires
            )

        is_same = compare_sample(self._sampler.draw_generic_sample(split_scales=True))
        if is_same is False and self._sampler.has_multiple_scales:
            return False if compare_sample(self._witness_angles) is False else None
        return is_same


def _compare_measurement_maps(
    circuit: Circuit, other: Circuit, final_layout: Layout
) -> EquivalenceResult | None:
    """Return a DIFFERENT result if both circuits measure, but map wires to bits differently."""
    expected_wires = [
        None if wire is None else final_layout[wire] for wire in get_measured_wires(circuit)
    ]
    actual_wires = get_measured_wires(other)
    # QCIS has only measured bits, so unmeasured ones are compared only if both circuits have some.
    are_bits_compared = None in expected_wires and None in actual_wires

    def list_measurements(wires: Sequence[int | None]) -> list[object]:
        if are_bits_compared:
            return [(bit, wire) for bit, wire in enumerate(wires) if wire is not None]
        return [wire for wire in wires if wire is not None]

    expected = list_measurements(expected_wires)
    actual = list_measurements(actual_wires)
    if not (expected and actual) or expected == actual:
        return None
    witness = {"measured_wires": actual_wires, "expected": expected_wires}
    reason = "Under final_layout, `other` measures different wires, or writes different bits."
    return EquivalenceResult(DIFFERENT, "measurements", 0.0, witness, reason)


def _compute_fingerprint(circuit: Circuit) -> list[object]:
    """Return the instructions as values that `==` can compare, without their ir extras."""
    arrays = (op.kraus or op.matrix for op in circuit.ops)
    return [*(op[:5] for op in circuit.ops), *(np.asarray(array).tolist() for array in arrays)]


def check_equivalence(
    circuit: Circuit,
    other: Circuit,
    initial_layout: Layout,
    final_layout: Layout,
    context: ExecutionContext,
    budget_seconds: float = math.inf,
    data_wire_count: int | None = None,
) -> EquivalenceResult:
    """Check whether `other` implements `circuit`, up to a global phase.

    Wire k of `circuit` starts on wire initial_layout[k] of `other`, and ends on final_layout[k].
    The remaining wires of `other` are ancillas, which must map |0⟩ to |0⟩, as are the wires of
    `circuit` from `data_wire_count` up. Simulation that would exceed `budget_seconds` is skipped.
    """
    endpoints = _validate_layouts(circuit, initial_layout, final_layout, context)
    try:
        circuit, other = expand_readouts(circuit, other, final_layout, context)
    except UnsupportedError as error:
        reason = f"The circuits request different measurements, which cannot be compared: {error}"
        return EquivalenceResult(UNDECIDED, "measurements", 0.0, reason=reason)
    active_wires = collect_wires([op for op in circuit.ops if op.name != BARRIER])
    if unmapped_wires := active_wires - endpoints.keys():
        raise InvalidInputError(
            f"`circuit` uses wire {min(unmapped_wires)}, so its entries in initial_layout and "
            "final_layout cannot be null."
        )
    if non_unitary := _describe_non_unitary_op(circuit) or _describe_non_unitary_op(other):
        is_trivial_layout = all(qubits == (wire, wire) for wire, qubits in endpoints.items())
        if is_trivial_layout and _compute_fingerprint(circuit) == _compute_fingerprint(other):
            return EquivalenceResult(EQUIVALENT, "identical", 0.0)
        reason = (
            f"A circuit contains {non_unitary}. Such circuits are checked only for identical "
            "instructions."
        )
        return EquivalenceResult(UNDECIDED, "identical", 0.0, reason=reason)
    if mismatch := _compare_measurement_maps(circuit, other, final_layout):
        return mismatch

    miter = _build_miter(
        _extract_gates(circuit), _extract_gates(other), endpoints, len(initial_layout)
    )
    if data_wire_count is not None:
        miter = replace(miter, data_wire_count=data_wire_count)
    symbols = sorted({*circuit.symbols, *other.symbols})
    checker = _MiterChecker(miter, symbols, budget_seconds, context)
    result = checker.check_identity()
    if result.verdict == DIFFERENT and has_measure_ops(circuit) and has_measure_ops(other):
        measured_wires = [wire for wire in get_measured_wires(circuit) if wire is not None]
        result = replace(result, same_measurements=checker.compare_measurements(measured_wires))
    return result
