"""Tools that describe gates and circuits."""

from collections.abc import Iterable
from typing import Annotated, NotRequired, TypedDict

from pydantic import Field

from ketlab.circuit.analysis import compute_layers
from ketlab.circuit.angles import Symbolic, iterate_symbols
from ketlab.circuit.conditions import ALWAYS, Condition
from ketlab.circuit.gates import GATES, GATES_BY_ALIAS, find_gate
from ketlab.circuit.model import Circuit, Op
from ketlab.tools.framework.argument_types import CircuitFormat, CircuitSource, StringList
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.response_types import (
    CircuitIdentity,
    CircuitIdResponse,
    CircuitSummary,
    ProvenanceFields,
    describe_identity,
    describe_provenance,
    summarize_circuit,
)
from ketlab.tools.framework.tool import define_local_tool


class GateRecord(TypedDict):
    """The description of one gate."""

    opcode: str
    aliases: list[str]
    arity: int
    parameters: list[str]
    differentiable: bool
    semantic_kind: str
    meaning: str


class GateSetResponse(TypedDict):
    """The response of describe_gate_set_tool."""

    n_gates: int
    n_names: int
    gates: list[GateRecord]
    note: str


def describe_gates(names: Iterable[str] | None) -> GateSetResponse:
    """Describe the gates with these names or aliases, or all gates if `names` is None."""
    if names is None:
        names = sorted(GATES)
    gates = [find_gate(name.strip().lower()) for name in names]
    records: list[GateRecord] = [
        {
            "opcode": gate.name,
            "aliases": sorted(gate.aliases),
            "arity": gate.arity,
            "parameters": list(gate.params),
            "differentiable": bool(gate.params) and gate.kraus is None,
            "semantic_kind": "channel" if gate.kraus else "unitary",
            "meaning": gate.description,
        }
        for gate in gates
    ]
    note = (
        'In a gate list: {"name": "rz", "index": [0], "parameters": {"theta": 0.5}}. Angles are '
        'radians; a symbol is {"$parameter": "a"}. A matrix is {"name": "any", "index": [0], '
        '"gate": [[0, 1], [1, 0]]}. measure, reset and barrier are also valid names.'
    )
    return {"n_gates": len(GATES), "n_names": len(GATES_BY_ALIAS), "gates": records, "note": note}


@define_local_tool("Describe the gate set")
def describe_gate_set_tool(
    call: ToolCall,
    gates: Annotated[
        StringList, Field(description="Gate names or aliases; all by default.")
    ] = None,
) -> GateSetResponse:
    """List the gates of gate lists and ir, with their aliases, wires, parameters and meaning."""
    call.context.check_limit("max_gates", len(gates or ()), "Names in gates")
    return describe_gates(gates)


class AnalyzeResponse(CircuitSummary, CircuitIdResponse, ProvenanceFields):
    """The response of analyze_circuit_tool."""

    is_dynamic: bool
    bits: list[str]


@define_local_tool("Analyse a circuit")
def analyze_circuit_tool(
    call: ToolCall, circuit: CircuitSource, circuit_format: CircuitFormat = "auto"
) -> AnalyzeResponse:
    """Check a circuit and report its width, depth, gate counts and classical bits. Like every
    circuit tool it returns a circuit_id: pass that to later calls instead of the text."""
    source = call.load_circuit(circuit, circuit_format).circuit
    return {
        **summarize_circuit(source),
        "is_dynamic": source.first_dynamic_index is not None,
        "bits": source.bit_labels,
        **describe_provenance(source),
        "circuit_id": call.store_circuit(source),
    }


class LayerInstruction(TypedDict):
    """One instruction of a layer."""

    name: str
    wires: list[int]
    bit: NotRequired[str]
    condition: NotRequired[list[dict[str, int]]]


class LayerRecord(TypedDict):
    """Instructions that can run at the same time, and the wires they use."""

    index: int
    gates: list[LayerInstruction]
    wires: list[int]


class LayersResponse(CircuitIdResponse):
    """The response of describe_layers_tool."""

    n_layers: int
    layers: list[LayerRecord]
    circuit: CircuitIdentity
    note: str


def _describe_condition(condition: Condition, bit_labels: list[str]) -> list[dict[str, int]]:
    return [{bit_labels[bit]: value for bit, value in clause} for clause in condition]


def _describe_instruction(op: Op, circuit: Circuit) -> LayerInstruction:
    instruction: LayerInstruction = {"name": op.name, "wires": list(op.wires)}
    if op.bit is not None:
        instruction["bit"] = circuit.bit_labels[op.bit]
    if op.condition != ALWAYS:
        instruction["condition"] = _describe_condition(op.condition, circuit.bit_labels)
    return instruction


@define_local_tool("Describe a circuit's layers")
def describe_layers_tool(
    call: ToolCall, circuit: CircuitSource, circuit_format: CircuitFormat = "auto"
) -> LayersResponse:
    """Group a circuit's instructions into layers that can run at the same time."""
    source = call.load_circuit(circuit, circuit_format).circuit
    layers: list[LayerRecord] = [
        {
            "index": index,
            "gates": [_describe_instruction(op, source) for op in layer],
            "wires": sorted([wire for op in layer for wire in op.wires]),
        }
        for index, layer in enumerate(call.context.iterate_with_checks(compute_layers(source)))
    ]
    return {
        "n_layers": len(layers),
        "layers": layers,
        "circuit": describe_identity(source),
        "circuit_id": call.store_circuit(source),
        "note": "Each instruction is in the earliest layer that its wires, bits and barriers "
        "allow.",
    }


class SymbolOccurrence(TypedDict):
    """One use of a symbol, in a gate's angle or an observable's coefficient."""

    parameter: str
    gate: str
    wires: list[int]
    argument: str
    instruction_index: int | None
    observable_index: NotRequired[int]


class ParametersResponse(CircuitIdResponse):
    """The response of inspect_parameters_tool."""

    is_parameterized: bool
    parameter_names: list[str]
    n_parameters: int
    occurrences: list[SymbolOccurrence]
    circuit: CircuitIdentity
    note: str


def _find_symbol_occurrences(circuit: Circuit) -> list[SymbolOccurrence]:
    occurrences: list[SymbolOccurrence] = [
        {
            "parameter": symbol_name,
            "gate": op.name,
            "wires": list(op.wires),
            "argument": argument,
            "instruction_index": index,
        }
        for index, op in enumerate(circuit.ops)
        if op.params
        for argument, angle in zip(GATES[op.name].params, op.params, strict=True)
        for symbol_name in dict.fromkeys(iterate_symbols(angle))
    ]
    for index, (observable_name, wires, coefficient, _) in enumerate(circuit.observables):
        if not isinstance(coefficient, Symbolic):
            continue
        for symbol_name in dict.fromkeys(iterate_symbols(coefficient)):
            occurrences.append(
                {
                    "parameter": symbol_name,
                    "gate": observable_name,
                    "wires": list(wires),
                    "argument": "coefficient",
                    "instruction_index": None,
                    "observable_index": index,
                }
            )
    return occurrences


@define_local_tool("Inspect a circuit's symbols")
def inspect_parameters_tool(
    call: ToolCall, circuit: CircuitSource, circuit_format: CircuitFormat = "auto"
) -> ParametersResponse:
    """List a circuit's symbols and every occurrence of each."""
    source = call.load_circuit(circuit, circuit_format).circuit
    if source.symbols:
        note = "Bind the symbols with `values` when simulating, or with bind_parameters_tool."
    else:
        note = "The circuit has no symbols."
    return {
        "is_parameterized": bool(source.symbols),
        "parameter_names": source.symbols,
        "n_parameters": len(source.symbols),
        "occurrences": _find_symbol_occurrences(source),
        "circuit": describe_identity(source),
        "circuit_id": call.store_circuit(source),
        "note": note,
    }
