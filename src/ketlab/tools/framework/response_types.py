"""Response fields that several tools share, and the functions that build them."""

from typing import NotRequired, TypedDict

from ketlab.circuit.analysis import CircuitAnalysis, analyze_circuit
from ketlab.circuit.model import Circuit
from ketlab.compiler.layouts import Layout
from ketlab.compiler.provenance import get_original_source
from ketlab.errors import LimitExceededError
from ketlab.formats.ir.writer import IR_VERSION, compute_content_hash
from ketlab.formats.loader import LoadedCircuit
from ketlab.tools.framework.context import ToolCall


class CircuitIdentity(TypedDict):
    """A circuit's size and content hash."""

    n_qubits: int
    n_instructions: int
    ir_version: str
    content_hash: str


class CircuitSummary(TypedDict):
    """A circuit's identity and analysis."""

    circuit: CircuitIdentity
    analysis: CircuitAnalysis


class CircuitIdResponse(TypedDict):
    """A response with the id of a stored circuit, or None if it is too large to store."""

    circuit_id: str | None


class NewCircuitResponse(CircuitIdResponse):
    """A response with a new circuit. `ir_json` is present if the input was ir or a gate list."""

    ir_json: NotRequired[str]


class OriginalSource(TypedDict):
    """The circuit that a circuit was compiled or routed from, and the layouts between them."""

    circuit_id: str
    initial_layout: Layout
    final_layout: Layout


class ProvenanceFields(TypedDict):
    """Response fields that are present for a compiled or routed circuit."""

    original_source: NotRequired[OriginalSource]


class Accuracy(TypedDict):
    """FlagQuantum's accuracy record."""

    version: str
    metric: str
    value: float | None
    tolerance: float | None
    passed: bool | None


def create_unmeasured_accuracy() -> Accuracy:
    """Return the accuracy record of a run that was not compared with a reference."""
    return {
        "version": "1.0",
        "metric": "not_measured",
        "value": None,
        "tolerance": None,
        "passed": None,
    }


def describe_identity(circuit: Circuit) -> CircuitIdentity:
    """Return the size and content hash of `circuit`."""
    return {
        "n_qubits": circuit.n_wires,
        "n_instructions": len(circuit.ops),
        "ir_version": IR_VERSION,
        "content_hash": compute_content_hash(circuit),
    }


def summarize_circuit(circuit: Circuit) -> CircuitSummary:
    """Return the identity and analysis of `circuit`."""
    return {"circuit": describe_identity(circuit), "analysis": analyze_circuit(circuit)}


def describe_provenance(circuit: Circuit) -> ProvenanceFields:
    """Return the `original_source` field, or no fields if `circuit` has no recorded source."""
    if (source := get_original_source(circuit)) is None:
        return {}
    circuit_id, _, initial_layout, final_layout = source
    return {
        "original_source": {
            "circuit_id": circuit_id,
            "initial_layout": list(initial_layout),
            "final_layout": list(final_layout),
        }
    }


def store_circuit_or_raise(call: ToolCall, circuit: Circuit) -> str:
    """Store a circuit that the response returns only by id. Raise if it is too large to store."""
    if (circuit_id := call.store_circuit(circuit)) is None:
        raise LimitExceededError(
            "The resulting circuit is too large to store. Use fewer gates, or raise "
            "KETLAB_STORE_BYTES on the server."
        )
    return circuit_id


def describe_new_circuit(
    call: ToolCall, source: LoadedCircuit, new_circuit: Circuit
) -> NewCircuitResponse:
    """Store `new_circuit` and return its id, with its ir if `source` was given as JSON."""
    call.context.check_limit("max_gates", len(new_circuit.ops), "Gates in the resulting circuit")
    if source.is_json:
        return {
            "circuit_id": call.store_circuit(new_circuit),
            "ir_json": call.serialize_ir(new_circuit),
        }
    return {"circuit_id": store_circuit_or_raise(call, new_circuit)}
