"""Compile a circuit for a device, and verify the result."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ketlab.circuit.analysis import compute_layers
from ketlab.circuit.angles import Expression, Symbol
from ketlab.circuit.delays import get_duration
from ketlab.circuit.device import Device, compute_error_costs
from ketlab.circuit.gates import create_op, is_unitary
from ketlab.circuit.model import BARRIER, MEASURE, RESET, Circuit, Op
from ketlab.circuit.static import reject_dynamic_circuit
from ketlab.compiler.equivalence.checker import (
    DIFFERENT,
    MAX_DIRECT_WIRE_COUNT,
    UNDECIDED,
    EquivalenceResult,
    check_equivalence,
)
from ketlab.compiler.layouts import Layout, remap_requests
from ketlab.compiler.passes.measurement_reduction import mark_as_reduced
from ketlab.compiler.pipeline_worker import PassPipelineResult, run_pass_pipeline
from ketlab.compiler.routing.search_budget import (
    SearchBudget,
    estimate_search_bytes,
    estimate_search_seconds,
    warn_search_timeout,
)
from ketlab.errors import DeadlineExceededError, KetlabError, UnsupportedError, format_value
from ketlab.formats.qcis.writer import write_native_ops
from ketlab.interop.cqlib_validation import validate_native_ops
from ketlab.runtime.context import ExecutionContext

_MAX_VERIFICATION_SECONDS = 3.0  # of simulation; check_equivalence_tool can run a longer check


@dataclass(frozen=True)
class CompilationResult:
    """A circuit of native gates on physical qubits, with its layouts and its verification.

    The circuit has passed cqlib's device check, which raises instead of returning a verdict.
    """

    circuit: Circuit  # wire k is qubit k
    initial_layout: Layout
    final_layout: Layout
    reduced_circuit: Circuit | None  # the verification's reference, if that is not the source
    verification: EquivalenceResult
    error_costs: dict[str, float] | None  # -ln(success probability) of pulses, CZ and readout
    device_check: ClassVar[str] = "passed"

    @property
    def two_qubit_gate_count(self) -> int:
        """The number of CZ gates."""
        return sum(op.name == "cz" for op in self.circuit.ops)

    @property
    def pulse_count(self) -> int:
        """The number of ±π/2 rotations about X or Y."""
        return sum(map(_is_pulse, self.circuit.ops))

    @property
    def depth(self) -> int:
        """The number of layers."""
        return len(compute_layers(self.circuit))

    @property
    def estimated_success(self) -> float | None:
        """The probability of a shot with no error, or None if calibration data is missing."""
        return None if self.error_costs is None else math.exp(-sum(self.error_costs.values()))


def _is_pulse(op: Op) -> bool:
    return op.name in ("rx", "ry")


def _split_executable_circuit(
    circuit: Circuit, context: ExecutionContext
) -> tuple[list[Op], list[Op]]:
    """Return the gates, and the final measurements in bit order.

    Raises UnsupportedError if Tianyan cannot execute the circuit.
    """
    reject_dynamic_circuit(
        circuit, "Tianyan does not support resets, conditions or gates after a measurement."
    )
    body, final_measure_ops = circuit.split_final_measurements()
    gates = [op for op in body if op.name != RESET]
    for op in gates:
        if op.name != BARRIER and not is_unitary(op):
            kind = "a noise channel" if op.kraus else "an instruction with no definition"
            raise UnsupportedError(
                f"{format_value(op.name)} on wire {op.wires[0]} is {kind}, which a device cannot "
                "execute. Remove it."
            )
    delays = list(filter(get_duration, gates))
    write_native_ops(delays, context)  # raises for a duration that QCIS cannot represent
    last_measure_by_bit = {op.bit: op for op in final_measure_ops}
    measure_ops = sorted(last_measure_by_bit.values(), key=lambda op: op.bit or 0)
    if len({op.wires for op in measure_ops}) < len(measure_ops):
        raise UnsupportedError(
            "A wire is measured into two classical bits, but Tianyan measures each qubit only once."
        )
    return gates, measure_ops


def _sum_error_costs(
    ops: Sequence[Op], measured_qubits: Collection[int], device: Device
) -> dict[str, float] | None:
    if device.missing_tables:
        return None
    pulse_costs = compute_error_costs(device.gate_errors)
    cz_costs = compute_error_costs(device.cz_errors)
    readout_costs = compute_error_costs(device.readout_errors)
    return {
        "pulses": math.fsum(pulse_costs[op.wires[0]] for op in ops if _is_pulse(op)),
        "cz": math.fsum(cz_costs[min(op.wires), max(op.wires)] for op in ops if op.name == "cz"),
        "readout": math.fsum(readout_costs[qubit] for qubit in measured_qubits),
    }


def _restore_eliminated_symbols(compiled: Circuit, symbols: Sequence[str], qubit: int) -> Circuit:
    """Prepend rz(0 · symbol) on `qubit` for each eliminated symbol, so it can still be bound."""
    eliminated_symbols = sorted(set(symbols) - set(compiled.symbols))
    if not eliminated_symbols:
        return compiled
    zero_rotations = [
        create_op("rz", qubit, angle=Expression("mul", (0.0, Symbol(name))))
        for name in eliminated_symbols
    ]
    return compiled.with_ops((*zero_rotations, *compiled.ops))


def _verify_compiled_circuit(
    expected: Circuit, compiled: Circuit, pass_result: PassPipelineResult, context: ExecutionContext
) -> EquivalenceResult:
    """Check `compiled` against `expected`, and raise KetlabError if they differ."""
    # The check gets half of the remaining time, so that a timeout never loses the compiled circuit.
    verification_context = context.with_timeout(context.remaining_seconds / 2)
    compiled = replace(compiled, measurements=())  # `expected` has no requests either
    try:
        verification = check_equivalence(
            expected,
            compiled,
            pass_result.initial_layout,
            pass_result.final_layout,
            verification_context,
            _MAX_VERIFICATION_SECONDS,
        )
    except DeadlineExceededError:
        context.check_deadline()
        reason = "The equivalence check timed out. Use check_equivalence_tool to complete it."
        return EquivalenceResult(UNDECIDED, "none", 0.0, reason=reason)
    if verification.verdict == DIFFERENT:
        raise KetlabError(
            "The compiled circuit failed the equivalence check against its source, so it was not "
            "returned."
        )
    return verification


def compile_for_device(
    circuit: Circuit,
    device: Device,
    context: ExecutionContext,
    *,
    observed_wires: Collection[int] = (),
    seed: int = 0,
    effort: str = "normal",
    search_seconds: float | None = None,
    keep_state: bool = False,
) -> CompilationResult:
    """Compile `circuit` to native gates on the qubits of `device`, and verify the result.

    `observed_wires` are the wires of an observable that will be measured. If there are none and
    `keep_state` is False, a circuit that ends in measurements preserves only their statistics.
    `effort` is "low", "normal" or "high", and `search_seconds` is the routing search's timeout.
    """
    gates, measure_ops = _split_executable_circuit(circuit, context)
    requested_wires = set(observed_wires).union(
        *(observable.wires for observable in circuit.observables),
        *(request.wires for request in circuit.measurements),
    )
    measured_wires = requested_wires | {op.wires[0] for op in measure_ops}
    n_wires = max(circuit.n_wires, max(measured_wires, default=0) + 1)
    context.check_limit("max_qubits", n_wires, "Wire count of the circuit and its observable")
    measurements_only = bool(measure_ops) and not (requested_wires or keep_state)

    estimated_seconds = estimate_search_seconds(len(gates), effort, search_seconds)
    estimated_bytes = estimate_search_bytes(device, len(gates))
    with context.reserve_resources(estimated_bytes, "Compiling", seconds=estimated_seconds):
        budget = SearchBudget.from_effort(effort, seed, search_seconds, context)
        pass_result = context.run_in_worker_process(
            run_pass_pipeline, gates, n_wires, device, measured_wires, measurements_only, budget
        )
    if pass_result.timed_out:
        warn_search_timeout(context)

    initial_layout = pass_result.initial_layout
    final_layout = pass_result.final_layout
    initial_qubits = [qubit for qubit in initial_layout if qubit is not None]
    qubit_by_wire = {wire: qubit for wire, qubit in enumerate(final_layout) if qubit is not None}
    physical_measure_ops = [
        Op(MEASURE, (qubit_by_wire[op.wires[0]],), bit=op.bit) for op in measure_ops
    ]
    ops = (*pass_result.native_ops, *physical_measure_ops)
    used_qubits = [qubit for op in ops for qubit in op.wires]
    qubit_count = max((*used_qubits, *qubit_by_wire.values(), *initial_qubits)) + 1
    compiled = remap_requests(circuit, qubit_by_wire)
    compiled = replace(compiled, n_wires=qubit_count, ops=ops, shape=None)
    lowest_qubit = min(used_qubits or qubit_by_wire.values())
    compiled = _restore_eliminated_symbols(compiled, circuit.symbols, lowest_qubit)
    if measurements_only:
        compiled = mark_as_reduced(compiled)
    context.check_limit("max_gates", len(compiled.ops), "Gate count of the compiled circuit")
    validate_native_ops(compiled.ops, device, context)

    # Wide circuits are verified by cancellation, which needs the compiler's Toffoli decomposition.
    is_wide_with_toffolis = n_wires > MAX_DIRECT_WIRE_COUNT and any(
        len(op.wires) == 3 for op in gates
    )
    is_reference_reduced = measurements_only or is_wide_with_toffolis
    reference_ops = pass_result.reduced_ops if is_reference_reduced else gates
    expected = Circuit(n_wires, (*reference_ops, *measure_ops), circuit.registers, circuit.dtype)
    verification = _verify_compiled_circuit(expected, compiled, pass_result, context)
    measured_qubits = [qubit_by_wire[wire] for wire in measured_wires]
    error_costs = _sum_error_costs(pass_result.native_ops, measured_qubits, device)
    reduced_circuit = None
    if is_reference_reduced:
        reduced_circuit = mark_as_reduced(expected) if measurements_only else expected
    return CompilationResult(
        compiled, initial_layout, final_layout, reduced_circuit, verification, error_costs
    )
