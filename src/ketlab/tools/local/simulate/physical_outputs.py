"""Apply the layout of a compiled or routed circuit to the outputs of a simulation."""

from ketlab.circuit.model import BARRIER, Circuit
from ketlab.circuit.pauli import Term
from ketlab.compiler.alignment import PHYSICAL, Alignment, align_reference, find_alignments
from ketlab.compiler.physical_reads import require_full_state, validate_observable, validate_wires
from ketlab.compiler.provenance import get_original_source
from ketlab.engine.output_kinds import OutputRequest
from ketlab.errors import InvalidInputError, error_context, format_value
from ketlab.runtime.context import ExecutionContext

_PROBE_SECONDS = 1.0  # simulation time for each alignment of an ambiguous fidelity


def validate_output(circuit: Circuit, output: OutputRequest, context: ExecutionContext) -> None:
    """Reject an output that reads an idle qubit, or a state that the compiler discarded."""
    if output.terms:
        validate_observable(circuit, output.terms, "The observable", context)
        return
    if output.basis:
        validate_observable(circuit, [Term(output.basis)], "The measurement basis", context)
    if not output.definition.is_z_basis:
        require_full_state(circuit, f"the output kind {output.kind!r}")
    if any(letter != "Z" for _, letter in output.basis):
        require_full_state(circuit, "a measurement in the X or Y basis")
    if output.reference_circuit is None:
        validate_wires(circuit, output.wires, "wires", context)


def _remove_final_measurements(circuit: Circuit) -> Circuit:
    return circuit.with_ops(circuit.split_final_measurements()[0])


def _is_equivalent(
    circuit: Circuit, reference: Circuit, alignment: Alignment, context: ExecutionContext
) -> bool:
    from ketlab.compiler.equivalence.aligned import compare_aligned
    from ketlab.compiler.equivalence.checker import EQUIVALENT

    first = _remove_final_measurements(circuit)
    second = _remove_final_measurements(reference)
    result = compare_aligned(first, second, alignment, context, _PROBE_SECONDS)
    return result.equivalence.verdict == EQUIVALENT


def _infer_alignment(circuit: Circuit, reference: Circuit, context: ExecutionContext) -> Alignment:
    """Choose how the wires of `reference` map to those of `circuit`, or raise if ambiguous."""
    alignments = find_alignments(circuit, reference)
    if len(alignments) == 1:
        return alignments[0]
    distinct_wire_sequences = set()
    for alignment in alignments:
        relabelled = align_reference(circuit, reference, alignment).reference
        distinct_wire_sequences.add(tuple(op.wires for op in relabelled.ops if op.name != BARRIER))
    if len(distinct_wire_sequences) == 1:
        return alignments[0]
    for alignment in alignments:
        if _is_equivalent(circuit, reference, alignment, context):
            if alignment == PHYSICAL:
                context.add_warning(
                    "The fidelity compares physical qubits, on which the circuits agree."
                )
            return alignment
    has_unmapped_circuit = not (get_original_source(circuit) and get_original_source(reference))
    if has_unmapped_circuit and PHYSICAL not in alignments:
        return alignments[0]  # an intermediate source's numbering applies only on a match
    source = alignments[0].first or alignments[0].second
    assert source is not None
    raise InvalidInputError(
        "One circuit is compiled or routed, with "
        f"final_layout={format_value(list(source.final_layout))}, and the other is not its "
        "source, so the other's wire numbers are ambiguous. Add "
        '"numbering": "logical" to compare the source\'s wires, or "physical" to compare qubits.'
    )


def build_fidelity_output(
    kind: str,
    circuit: Circuit,
    reference: Circuit,
    numbering: str | None,
    name: str | None,
    context: ExecutionContext,
) -> OutputRequest:
    """Return the output for the fidelity between the states of `circuit` and `reference`.

    `numbering` is "logical" or "physical"; None infers it from the circuits' provenance.
    """
    require_full_state(circuit, "a fidelity")
    with error_context("circuit"):
        require_full_state(reference, "a fidelity")
    if numbering is None:
        alignment = _infer_alignment(circuit, reference, context)
    elif numbering == "logical":
        alignment = Alignment(get_original_source(circuit), get_original_source(reference))
    else:
        alignment = PHYSICAL
    aligned = align_reference(circuit, reference, alignment)
    return OutputRequest(kind, aligned.qubits, name, reference_circuit=aligned.reference)
