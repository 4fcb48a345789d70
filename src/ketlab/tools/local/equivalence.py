"""The tool that checks two circuits for equivalence."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from ketlab.circuit.model import Circuit, collect_wires
from ketlab.compiler.alignment import PHYSICAL
from ketlab.compiler.passes.measurement_reduction import get_preserved_qubits
from ketlab.compiler.provenance import get_original_source
from ketlab.errors import error_context, format_value
from ketlab.formats.export import has_measure_ops
from ketlab.tools.framework.argument_types import CircuitSource, JsonDocument, LayoutArgument
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.tool import define_local_tool

if TYPE_CHECKING:
    from ketlab.compiler.equivalence.checker import EquivalenceResult


def describe_equivalence(result: "EquivalenceResult") -> dict[str, Any]:
    """Return the response fields of `result`, without those that are None."""
    fields = {
        "verdict": result.verdict,
        "method": result.method,
        "tolerance": result.tolerance,
        "witness": result.witness,
        "reason": result.reason,
        "same_measurements": result.same_measurements,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _load_circuit_argument(call: ToolCall, source: object, argument_name: str) -> Circuit:
    with error_context(argument_name):
        return call.load_circuit(source, "auto").circuit


@define_local_tool("Check two circuits for equivalence")
def check_equivalence_tool(
    call: ToolCall,
    circuit: CircuitSource,
    other: Annotated[JsonDocument, Field(description="A circuit, in any of the same forms.")],
    initial_layout: Annotated[
        LayoutArgument,
        Field(description="Entry k is where wire k starts in `other`; k by default."),
    ] = None,
    final_layout: Annotated[
        LayoutArgument,
        Field(description="Entry k is where wire k ends; by default where it starts."),
    ] = None,
) -> dict[str, Any]:
    """Check whether two circuits act identically on every input, up to a global phase: equivalent,
    different (with a witness) or undecided. Further wires of `other` are ancillas, which must take
    |0⟩ to |0⟩. A compiled or routed id supplies its own layouts. Exact for Clifford circuits of any
    width; symbols may be unbound."""
    from ketlab.compiler.equivalence.aligned import compare_with_provenance
    from ketlab.compiler.equivalence.checker import EQUIVALENT, check_equivalence

    first = _load_circuit_argument(call, circuit, "circuit")
    second = _load_circuit_argument(call, other, "other")
    numbering_fields = {}
    if initial_layout is None and final_layout is None:
        result, alignment, initial_qubits = compare_with_provenance(first, second, call.context)
        has_layout = alignment != PHYSICAL
        if get_original_source(first) or get_original_source(second):
            numbering_fields = {"numbering": "logical" if has_layout else "physical"}
    else:
        identity_layout = range(len(final_layout) if final_layout else first.n_wires)
        initial_qubits = identity_layout if initial_layout is None else initial_layout
        final_qubits = initial_qubits if final_layout is None else final_layout
        result = check_equivalence(first, second, initial_qubits, final_qubits, call.context)
        has_layout = True
    if first.initial_reset_indices or second.initial_reset_indices:
        call.context.add_warning(
            "Resets before a wire's first gate were ignored, since the wire starts in |0⟩."
        )
    if has_measure_ops(first) != has_measure_ops(second) and result.same_measurements is None:
        call.context.add_warning(
            "Only one of the circuits measures, so its final measurements were ignored."
        )
    if result.same_measurements:
        call.context.add_warning(
            "The circuits differ only in operations that do not affect their measurements, so "
            "they give the same results from any initial state."
        )
    is_reduced = get_preserved_qubits(first) is not None or get_preserved_qubits(second) is not None
    if is_reduced and result.verdict != EQUIVALENT:
        call.context.add_warning(
            "A circuit was compiled to preserve only its measurement results, so its unitary may "
            "differ from its source's. same_measurements compares those results."
        )
    ancillas = sorted(collect_wires(second.ops) - set(initial_qubits))
    if ancillas and result.verdict == EQUIVALENT and not has_layout:
        call.context.add_warning(
            f"`other` is wider, so its wires {format_value(ancillas)} were treated as ancillas "
            "that start in |0⟩. To compare all their states too, exchange the two circuits."
        )
    return describe_equivalence(result) | {
        "ancillas": ancillas,
        **numbering_fields,
        "circuit_id": call.store_circuit(first),
        "other_circuit_id": call.store_circuit(second),
    }
