"""Tools that serialize and deserialize ir, and bind symbols."""

import json
from typing import Annotated

from pydantic import Field

from ketlab.circuit.analysis import CircuitAnalysis, analyze_circuit
from ketlab.circuit.model import Circuit
from ketlab.errors import InvalidInputError, LimitExceededError, format_value
from ketlab.formats.export import join_within_limit
from ketlab.formats.ir.writer import compute_content_hash, write_ir
from ketlab.formats.loader import FILE_PREFIX
from ketlab.tools.framework.argument_types import (
    CircuitFormat,
    CircuitSource,
    Indent,
    JsonDocument,
    SymbolValues,
)
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.response_types import (
    CircuitIdentity,
    NewCircuitResponse,
    describe_identity,
    describe_new_circuit,
)
from ketlab.tools.framework.tool import define_local_tool

_MAX_INDENT = 256


class SerializeResponse(CircuitIdentity, NewCircuitResponse):
    """The response of serialize_circuit_tool."""

    format: str


class DeserializeResponse(SerializeResponse):
    """The response of deserialize_circuit_tool."""

    round_trip_stable: bool


def _serialize_circuit(call: ToolCall, circuit: Circuit, indent: int | None) -> SerializeResponse:
    text = write_ir(circuit)
    if indent is not None:
        if indent > _MAX_INDENT:
            raise LimitExceededError(
                f"indent must be at most {_MAX_INDENT}, got {format_value(indent)}."
            )
        chunks = json.JSONEncoder(indent=max(indent, 0)).iterencode(json.loads(text))
        text = join_within_limit(
            call.context.iterate_with_checks(chunks),
            "the indented ir_json",
            call.context,
            separator="",
        )
    return {
        "format": "ir",
        "ir_json": call.serialize_ir(circuit, text),
        **describe_identity(circuit),
        "circuit_id": call.store_circuit(circuit),
    }


@define_local_tool("Serialize a circuit")
def serialize_circuit_tool(
    call: ToolCall,
    circuit: CircuitSource,
    circuit_format: CircuitFormat = "auto",
    indent: Indent = None,
) -> SerializeResponse:
    """Convert any circuit to FlagQuantum's canonical ir JSON, with its content hash. Use it to
    save a circuit; between calls a circuit_id is shorter."""
    source = call.load_circuit(circuit, circuit_format).circuit
    return _serialize_circuit(call, source, indent)


@define_local_tool("Deserialize a circuit")
def deserialize_circuit_tool(
    call: ToolCall,
    ir_json: Annotated[JsonDocument, Field(description='ir JSON, a circuit_id, or "file:<path>".')],
    indent: Indent = None,
) -> DeserializeResponse:
    """Check saved ir JSON and return it in canonical form. round_trip_stable says whether it
    already was, byte for byte. For other formats use serialize_circuit_tool."""
    is_file = isinstance(ir_json, str) and ir_json.lstrip().startswith(FILE_PREFIX)
    circuit = call.load_circuit(ir_json, "auto" if is_file else "ir").circuit
    return {
        **_serialize_circuit(call, circuit, indent),
        "round_trip_stable": ir_json == write_ir(circuit),
    }


class BindResponse(NewCircuitResponse):
    """The response of bind_parameters_tool."""

    bound_parameters: dict[str, float]
    is_parameterized: bool
    before: CircuitIdentity
    after: CircuitIdentity
    analysis: CircuitAnalysis
    content_hash: str


@define_local_tool("Bind a circuit's symbols")
def bind_parameters_tool(
    call: ToolCall,
    circuit: CircuitSource,
    values: SymbolValues,
    circuit_format: CircuitFormat = "auto",
    partial: Annotated[bool, Field(description="Keep the symbols that values omits.")] = False,
) -> BindResponse:
    """Bind symbols to numbers and return the resulting circuit. To bind for one run only,
    pass `values` to simulate_circuit_tool instead."""
    source = call.load_circuit(circuit, circuit_format)
    if not source.circuit.symbols:
        raise InvalidInputError("The circuit has no symbols to bind. Use it unchanged.")
    bound_circuit = source.circuit.bind_symbols(values, partial=partial)
    return {
        "bound_parameters": dict(sorted(values.items())),
        "is_parameterized": bool(bound_circuit.symbols),
        "before": describe_identity(source.circuit),
        "after": describe_identity(bound_circuit),
        "analysis": analyze_circuit(bound_circuit),
        "content_hash": compute_content_hash(bound_circuit),
        **describe_new_circuit(call, source, bound_circuit),
    }
