"""Tools that write a circuit as OpenQASM, QCIS or a diagram."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from ketlab import visualization
from ketlab.circuit.model import Circuit
from ketlab.circuit.rewrite import build_global_phase
from ketlab.compiler.physical_reads import require_full_state, validate_wires
from ketlab.errors import InvalidInputError, UnsupportedError, format_value
from ketlab.formats.export import (
    get_measured_wires,
    has_measure_ops,
    join_within_limit,
    with_measurements,
)
from ketlab.formats.ir.writer import compute_content_hash
from ketlab.formats.measurement_requests import reject_postselection, warn_basis_change
from ketlab.formats.qasm.writer import write_qasm
from ketlab.formats.qcis.writer import write_qcis
from ketlab.tools.framework.argument_types import (
    CircuitFormat,
    CircuitSource,
    Integer,
    Number,
    Wires,
)
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.response_types import CircuitIdResponse
from ketlab.tools.framework.responses import ImageFlag, attach_image
from ketlab.tools.framework.tool import define_local_tool
from ketlab.visualization.circuit.columns import DiagramStyle
from ketlab.visualization.circuit.diagram import PNG_PAGE, SVG_PAGE, PageFormat, build_circuit_scene
from ketlab.visualization.circuit.measurement_requests import append_request_labels
from ketlab.visualization.circuit.scene import Scene, render_svg_lines
from ketlab.visualization.circuit.text import render_text_lines

_MAX_DECIMALS = 100
ResultWires = Annotated[
    Wires, Field(description="Wires to measure, in the order of the result's bits.")
]


class RenderedCircuitResponse(CircuitIdResponse):
    """The fields common to the export and drawing responses."""

    format: str
    n_lines: int
    n_qubits: int
    content_hash: str


def _describe_rendered_circuit(
    call: ToolCall, circuit: Circuit, format_name: str, text: str
) -> RenderedCircuitResponse:
    return {
        "format": format_name,
        "n_lines": text.count("\n") + 1 if text else 0,
        "n_qubits": circuit.n_wires,
        "content_hash": compute_content_hash(circuit),
        "circuit_id": call.store_circuit(circuit),
    }


def _warn_omitted_observables(call: ToolCall, circuit: Circuit) -> None:
    has_expectation_requests = any(
        request.kind.startswith("expectation") for request in circuit.measurements
    )
    if circuit.observables or has_expectation_requests:
        call.context.add_warning(
            "The export format cannot represent the IR's observables or expectation requests."
        )


def _measure_result_wires(
    call: ToolCall, circuit: Circuit, result_wires: list[int] | None
) -> Circuit:
    measured = with_measurements(circuit, result_wires)
    if result_wires is not None:
        validate_wires(circuit, result_wires, "result_wires", call.context)
    return measured


def _prepare_unmeasured_export(
    call: ToolCall, circuit: Circuit, result_wires: list[int] | None
) -> Circuit:
    """Return `circuit` with no added measurements, and with its recorded phase as gates."""
    if result_wires is not None:
        raise InvalidInputError(
            "result_wires requests measurements, but measure is false. Remove one of the two."
        )
    reject_postselection(circuit)
    if circuit.measurements:
        call.context.add_warning("The IR's measurements are not written, as measure is false.")
    if not circuit.omitted_phase:
        return circuit
    ops = (*build_global_phase(circuit.omitted_phase, 0), *circuit.ops)
    return replace(circuit, ops=ops, omitted_phase=0.0)


class ExportResponse(RenderedCircuitResponse):
    """The response of emit_qcis_tool, and the base of the OpenQASM response."""

    text: str
    measured_wires: list[int | None]


class QasmExportResponse(ExportResponse):
    """The response of emit_openqasm_tool."""

    version: str
    renamed: dict[str, str]


@define_local_tool("Export OpenQASM")
def emit_openqasm_tool(
    call: ToolCall,
    circuit: CircuitSource,
    circuit_format: CircuitFormat = "auto",
    version: Annotated[Number, Field(description="2 or 3. Only 3 supports symbols.")] = 3.0,
    result_wires: ResultWires = None,
    measure: Annotated[
        bool, Field(description="false adds no measurements; the circuit's own stay.")
    ] = True,
) -> QasmExportResponse:
    """Write a circuit as OpenQASM that strict parsers load. It keeps its own measurements,
    barriers, resets and conditions; one that measures nothing ends by measuring every wire."""
    source = call.load_circuit(circuit, circuit_format).circuit
    if version not in (2, 3):
        raise UnsupportedError(f"version must be 2 or 3, got {version:g}.")
    if measure:
        measured = _measure_result_wires(call, source, result_wires)
    else:
        measured = _prepare_unmeasured_export(call, source, result_wires)
    measured_wires = get_measured_wires(measured)
    is_whole_register = (
        measure
        and measured is not source
        and result_wires is None
        and measured_wires == list(range(source.n_wires))
    )
    text, renamed = write_qasm(
        measured, int(version), call.context, whole_register=is_whole_register
    )
    if measured.omitted_phase != 0:
        call.record_inexact_export(text)
    warn_basis_change(source, measured, call.context)
    _warn_omitted_observables(call, source)
    return {
        **_describe_rendered_circuit(call, source, "openqasm", text),
        "version": str(int(version)),
        "text": text,
        "measured_wires": measured_wires,
        "renamed": renamed,
    }


@define_local_tool("Export QCIS")
def emit_qcis_tool(
    call: ToolCall,
    circuit: CircuitSource,
    circuit_format: CircuitFormat = "auto",
    measure: Annotated[
        bool | None, Field(description="true adds M lines; false drops final ones.")
    ] = None,
    result_wires: ResultWires = None,
) -> ExportResponse:
    """Write a circuit as Tianyan's QCIS in native gates (X2P X2M Y2P Y2M RZ CZ), wire k as Qk,
    with no routing. It has M lines if the circuit measures, or if you ask for them."""
    source = call.load_circuit(circuit, circuit_format).circuit
    exported = source
    if measure is False:
        if result_wires is not None:
            raise InvalidInputError(
                "result_wires requests M lines, but measure is false. Remove one of the two."
            )
        require_full_state(source, "an export with measure=false")
        exported = source.with_ops(source.split_final_measurements()[0])
    elif measure or result_wires is not None:
        exported = _measure_result_wires(call, source, result_wires)
    elif source.measurements and has_measure_ops(source):
        exported = with_measurements(source, None)
    elif source.measurements:
        call.context.add_warning(
            "The IR's measurements are not written. Set measure to true for M lines."
        )
    text = write_qcis(exported, call.context)
    call.record_inexact_export(text)
    warn_basis_change(source, exported, call.context)
    _warn_omitted_observables(call, source)
    return {
        **_describe_rendered_circuit(call, source, "qcis", text),
        "text": text,
        "measured_wires": [wire for wire in get_measured_wires(exported) if wire is not None],
    }


class DrawResponse(RenderedCircuitResponse):
    """The response of draw_circuit_tool."""

    diagram: str


@define_local_tool("Draw a circuit")
def draw_circuit_tool(
    call: ToolCall,
    circuit: CircuitSource,
    circuit_format: CircuitFormat = "auto",
    decimals: Annotated[Integer, Field(description="Decimal places of angles, 0 to 100.")] = 3,
    line_width: Annotated[Integer, Field(description="Characters per line of text.")] = 100,
    show_all_wires: Annotated[bool, Field(description="Include idle wires.")] = False,
    show_initial_state: Annotated[bool, Field(description="Start each wire with |0⟩.")] = False,
    format: Annotated[Literal["text", "svg"], Field(description="Format of the diagram.")] = "text",
    image: ImageFlag = False,
) -> DrawResponse:
    """Draw a circuit, one row for each wire in use. In text, ● is a control and ┼ a wire that a
    gate only crosses; show it in a monospaced block."""
    source = call.load_circuit(circuit, circuit_format).circuit
    if not 0 <= decimals <= _MAX_DECIMALS:
        raise UnsupportedError(
            f"decimals must be from 0 to {_MAX_DECIMALS}, got {format_value(decimals)}."
        )
    if line_width < 1:
        raise UnsupportedError(f"line_width must be at least 1, got {format_value(line_width)}.")
    style = DiagramStyle(decimals, line_width, show_all_wires, show_initial_state)
    labelled_circuit = append_request_labels(source, call.context)

    def build_scene(page: PageFormat, output_name: str) -> Scene:
        scene = build_circuit_scene(labelled_circuit, style, page, call.context)
        if scene.truncation_note:
            call.context.add_warning(f"The {output_name} shows only {scene.truncation_note}.")
        return scene

    lines = (
        render_text_lines(labelled_circuit, style, call.context)
        if format == "text"
        else render_svg_lines(build_scene(SVG_PAGE, "SVG"))
    )
    diagram = join_within_limit(lines, "the diagram", call.context)
    attach_image(call, image, lambda: visualization.render_png(build_scene(PNG_PAGE, "image")))
    return {**_describe_rendered_circuit(call, source, format, diagram), "diagram": diagram}
