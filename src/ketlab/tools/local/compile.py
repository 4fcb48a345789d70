"""The tool that compiles a circuit for a device."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from ketlab import visualization
from ketlab.circuit.device import Device
from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Term
from ketlab.compiler.layouts import Layout, remap_terms
from ketlab.compiler.physical_reads import explain_logical_observable, validate_observable
from ketlab.compiler.provenance import get_original_source, record_source
from ketlab.errors import InvalidInputError, UnsupportedError, format_value
from ketlab.estimator.manifest import serialize_observable
from ketlab.formats import measurement_requests as requests
from ketlab.formats.export import get_measured_wires, has_measure_ops, with_measurements
from ketlab.formats.hamiltonian.reader import read_hamiltonian
from ketlab.formats.qcis.writer import find_symbol_export_problem, write_qcis
from ketlab.tools.framework.argument_types import (
    CircuitFormat,
    CircuitSource,
    HamiltonianArgument,
    Integer,
    Number,
)
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.loading import DeviceSource, load_device
from ketlab.tools.framework.response_types import (
    NewCircuitResponse,
    ProvenanceFields,
    describe_new_circuit,
    describe_provenance,
)
from ketlab.tools.framework.responses import ImageFlag, attach_image, get_title_suffix
from ketlab.tools.framework.tool import define_local_tool
from ketlab.tools.local.equivalence import describe_equivalence
from ketlab.validation import require_integer

if TYPE_CHECKING:
    from ketlab.compiler.pipeline import CompilationResult


class CompileResponse(NewCircuitResponse, ProvenanceFields):
    """The response of compile_for_device_tool."""

    qcis: str | None
    initial_layout: Layout
    final_layout: Layout
    measured_qubits: list[int]
    two_qubit_gates: int
    pulses: int
    depth: int
    estimated_success: float | None
    error_cost: dict[str, float] | None
    observable: list[dict[str, Any]] | None
    parameter_names: list[str]
    verification: dict[str, Any]
    note: str


def _describe_verification(call: ToolCall, result: "CompilationResult") -> dict[str, Any]:
    fields = describe_equivalence(result.verification) | {"device_check": result.device_check}
    if result.reduced_circuit is None:
        return fields | {"against": "source"}
    reduced_id = call.store_circuit(result.reduced_circuit.with_unknown_phase())
    return fields | {"against": "reduced", "reduced_circuit_id": reduced_id}


def _build_note(result: "CompilationResult", has_observable: bool) -> str:
    sentences = ["Wire k starts on qubit initial_layout[k] and ends on final_layout[k]."]
    if result.reduced_circuit and has_measure_ops(result.circuit) and not has_observable:
        sentences.append("Gates and phases that do not affect the measurements were removed.")
    if result.circuit.symbols:
        sentences.append("Bind circuit_id with bind_parameters_tool before running it.")
    if not (has_measure_ops(result.circuit) or has_observable):
        sentences.append(
            "The circuit has no measurements; to submit it, compile with measure true."
        )
    if result.error_costs is None:
        sentences.append("The device has no calibration, so only CZ gates were minimised.")
    return " ".join(sentences)


def _write_qcis_or_warn(call: ToolCall, compiled: Circuit) -> str | None:
    """Return the QCIS text, or warn and return None if QCIS cannot represent the symbols."""
    if problem := find_symbol_export_problem(compiled, call.context):
        call.context.add_warning(
            f"qcis is null, as {problem}. Bind circuit_id, and use emit_qcis_tool."
        )
        return None
    text = write_qcis(compiled, call.context, keep_symbols=True)
    call.record_inexact_export(text)
    return text


def _draw_layout(call: ToolCall, device: Device, result: "CompilationResult") -> bytes:
    """Draw the device with the qubits and couplers that the compiled circuit uses."""
    ops = result.circuit.ops
    used_qubits = {qubit for op in ops for qubit in op.wires}
    layout = [qubit if qubit in used_qubits else None for qubit in result.initial_layout]
    cz_pairs = [op.wires for op in ops if op.name == "cz"]
    title_suffix = get_title_suffix(call) if device.backend else ""
    return visualization.draw_device_map(device, layout, cz_pairs, title_suffix)


def _round_significant(value: float) -> float:
    return float(f"{value:.6g}")


def _measure_source_wires(circuit: Circuit) -> Circuit:
    """Add measurements: on the final layout, in the source's bit order, if there is a source."""
    source = get_original_source(circuit)
    if source is None or has_measure_ops(circuit) or circuit.measurements:
        return with_measurements(circuit, None)
    return with_measurements(circuit, list(source.qubit_by_wire.values()))


def _read_observable(call: ToolCall, observable: object, circuit: Circuit) -> list[Term]:
    read_terms = partial(
        read_hamiltonian, observable, "observable", context=call.context, allow_any_wire=True
    )
    with explain_logical_observable(circuit, read_terms, "observable"):
        terms = read_terms(circuit.n_wires)
    validate_observable(circuit, terms, "observable", call.context)
    return terms


def _check_requests(call: ToolCall, source: Circuit, measured: Circuit, terms: list[Term]) -> None:
    """Reject postselection, and observables whose value the basis change would alter."""
    requests.reject_postselection(source)
    rotated_wires = requests.get_rotated_wires(source) - requests.get_rotated_wires(measured)
    observed_wires = {wire for term in terms for wire, _ in term.pauli}
    observed_wires.update(wire for observable in source.observables for wire in observable.wires)
    if conflicting_wires := sorted(rotated_wires & observed_wires):
        raise UnsupportedError(
            f"measure=true rotates the wires {format_value(conflicting_wires)} into the basis of "
            "the ir's measurements, which would change the observable on them. Set measure to "
            "false."
        )
    requests.warn_basis_change(source, measured, call.context)


@define_local_tool("Compile for a chip")
def compile_for_device_tool(
    call: ToolCall,
    circuit: CircuitSource,
    device: DeviceSource,
    circuit_format: CircuitFormat = "auto",
    observable: Annotated[
        HamiltonianArgument,
        Field(
            description='A Hamiltonian to be measured later, such as "Z0 Z1". It is returned on '
            "physical qubits, and the whole state is kept."
        ),
    ] = None,
    measure: Annotated[bool, Field(description="Measure every wire, if it measures none.")] = False,
    seed: Annotated[Integer, Field(description="Seeds the layout search.")] = 0,
    effort: Annotated[
        Literal["low", "normal", "high"],
        Field(description="Each level searches about 10 times longer."),
    ] = "normal",
    max_seconds: Annotated[Number | None, Field(description="Time limit of the search.")] = None,
    image: ImageFlag = False,
) -> CompileResponse:
    """Place and route a circuit on a chip's best working qubits, as native QCIS with the least
    estimated error, and verify it. Submit the circuit_id; results keep the source's bit order."""
    from ketlab.compiler.pipeline import compile_for_device

    source = call.load_circuit(circuit, circuit_format)
    logical_circuit = _measure_source_wires(source.circuit) if measure else source.circuit
    target_device = load_device(call, device)
    terms = [] if observable is None else _read_observable(call, observable, logical_circuit)
    _check_requests(call, source.circuit, logical_circuit, terms)
    if max_seconds is not None and max_seconds <= 0:
        raise InvalidInputError(f"max_seconds must be above 0, got {max_seconds:g}.")
    result = compile_for_device(
        logical_circuit,
        target_device,
        call.context,
        observed_wires={wire for term in terms for wire, _ in term.pauli},
        seed=require_integer(seed, "seed"),
        effort=effort,
        search_seconds=max_seconds,
        keep_state=bool(terms),
    )
    call.store_circuit(source.circuit)  # the provenance refers to its id
    compiled = record_source(
        result.circuit, source.circuit, result.initial_layout, result.final_layout
    )
    estimated_success = result.estimated_success
    if estimated_success is not None:
        estimated_success = _round_significant(estimated_success)
    error_costs = result.error_costs
    if error_costs is not None:
        error_costs = {name: _round_significant(cost) for name, cost in error_costs.items()}
    attach_image(call, image, lambda: _draw_layout(call, target_device, result))
    return {
        "qcis": _write_qcis_or_warn(call, compiled),
        "initial_layout": result.initial_layout,
        "final_layout": result.final_layout,
        "measured_qubits": [qubit for qubit in get_measured_wires(compiled) if qubit is not None],
        "two_qubit_gates": result.two_qubit_gate_count,
        "pulses": result.pulse_count,
        "depth": result.depth,
        "estimated_success": estimated_success,
        "error_cost": error_costs,
        "observable": serialize_observable(remap_terms(terms, result.final_layout)) or None,
        "parameter_names": compiled.symbols,
        "verification": _describe_verification(call, result),
        **describe_new_circuit(call, source, compiled),
        **describe_provenance(compiled),
        "note": _build_note(result, bool(terms)),
    }
