"""The tool that optimizes a circuit."""

from typing import Annotated

from pydantic import Field

from ketlab.circuit.model import Circuit
from ketlab.compiler.passes.peephole import optimize_circuit
from ketlab.formats.loader import LoadedCircuit
from ketlab.tools.framework.argument_types import CircuitFormat, CircuitSource
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.response_types import (
    CircuitIdentity,
    CircuitSummary,
    NewCircuitResponse,
    describe_new_circuit,
    summarize_circuit,
)
from ketlab.tools.framework.tool import define_local_tool


class TransformResponse(CircuitIdentity, NewCircuitResponse):
    """The response of a tool that transforms a circuit."""

    before: CircuitSummary
    after: CircuitSummary
    instruction_delta: int
    content_hash_changed: bool
    transformation: str
    note: str


def describe_transformation(
    call: ToolCall, source: LoadedCircuit, transformed: Circuit, transformation: str, note: str
) -> TransformResponse:
    """Store `transformed` and return a response that compares it with `source`."""
    new_circuit_fields = describe_new_circuit(call, source, transformed)
    before = summarize_circuit(source.circuit)
    after = summarize_circuit(transformed)
    has_new_hash = before["circuit"]["content_hash"] != after["circuit"]["content_hash"]
    return {
        "transformation": transformation,
        "before": before,
        "after": after,
        "instruction_delta": len(transformed.ops) - len(source.circuit.ops),
        "content_hash_changed": has_new_hash,
        **after["circuit"],
        **new_circuit_fields,
        "note": note,
    }


@define_local_tool("Optimize a circuit")
def optimize_circuit_tool(
    call: ToolCall,
    circuit: CircuitSource,
    circuit_format: CircuitFormat = "auto",
    keep_gate_set: Annotated[
        bool, Field(description="Never introduce another kind of gate.")
    ] = False,
) -> TransformResponse:
    """Shorten a circuit: cancel inverse gates, merge rotations (symbols too) and fuse runs of
    one-wire gates. Nothing moves across a barrier, measurement, reset, condition or channel."""
    source = call.load_circuit(circuit, circuit_format)
    optimized = optimize_circuit(source.circuit, call.context, keep_gate_set=keep_gate_set)
    return describe_transformation(
        call, source, optimized, "optimize", "Equal to the source up to a global phase."
    )
