"""Functions that the OpenQASM and QCIS writers share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from ketlab import validation
from ketlab.circuit.conditions import ALWAYS
from ketlab.circuit.gates import is_unitary
from ketlab.circuit.model import MEASURE, Circuit, Op, Register
from ketlab.circuit.pauli import build_basis_change
from ketlab.circuit.rewrite import decompose_until
from ketlab.errors import InvalidInputError, UnsupportedError, format_value
from ketlab.formats import measurement_requests as requests
from ketlab.formats.ir.instructions import NON_GATE_OPCODES
from ketlab.runtime.context import ExecutionContext


def has_measure_ops(circuit: Circuit) -> bool:
    """Return True if `circuit` contains a `measure` op."""
    return any(op.name == MEASURE for op in circuit.ops)


def with_measurements(circuit: Circuit, wires: Sequence[int] | None) -> Circuit:
    """Return `circuit` with its final measurements replaced by measurements of `wires`.

    If `wires` is None, a circuit keeps its `measure` ops. Without any, it measures the wires of
    its measurement requests, or else all wires. A wire that is requested in X or Y is rotated to
    Z first, and the requests are rebased to match.
    """
    requests.reject_postselection(circuit)
    if wires is None and has_measure_ops(circuit):
        if rotated_wires := requests.get_rotated_wires(circuit):
            raise UnsupportedError(
                f"The ir's measurements read the wires {format_value(sorted(rotated_wires))} in "
                "the X or Y basis, but the circuit has `measure` instructions of its own. Remove "
                "one of the two."
            )
        return circuit
    body, _ = circuit.split_final_measurements()
    if any(op.name == MEASURE or op.condition != ALWAYS for op in body):
        raise UnsupportedError(
            "The circuit's conditions or mid-circuit measurements use classical bits that new "
            "measurements would replace. Add `measure` instructions to the circuit, and omit "
            "result_wires."
        )
    if wires is None:
        requests.reject_state_requests(circuit)
        requested_wires = (wire for request in circuit.measurements for wire in request.wires)
        wires = list(dict.fromkeys(requested_wires)) or range(circuit.n_wires)
    try:
        measured_wires = validation.require_wire_list(list(wires), "result_wires", circuit.n_wires)
    except InvalidInputError as error:
        raise UnsupportedError(str(error)) from None
    measure_ops = (Op(MEASURE, (wire,), bit=bit) for bit, wire in enumerate(measured_wires))
    rotations = build_basis_change(requests.merge_bases(circuit, set(measured_wires)))
    if rotations:
        rotated_wires = {rotation.wires[0] for rotation in rotations}
        rebased_requests = tuple(
            requests.rebase_request(request, rotated_wires) for request in circuit.measurements
        )
        circuit = replace(circuit, measurements=rebased_requests)
    ops = (*body, *rotations, *measure_ops)
    return replace(circuit, ops=ops, registers=(Register("c", len(measured_wires)),))


def get_measured_wires(circuit: Circuit) -> list[int | None]:
    """Return the wire last measured into each classical bit, or None for an unwritten bit."""
    wires: list[int | None] = [None] * len(circuit.bit_labels)
    for op in circuit.ops:
        if op.bit is not None:
            wires[op.bit] = op.wires[0]
    return wires


def reject_symbols(circuit: Circuit, format_name: str) -> None:
    """Raise UnsupportedError if `circuit` has unbound symbols."""
    if any(op.is_symbolic for op in circuit.ops if op.params):
        raise UnsupportedError(
            f"{format_name} cannot represent the symbols {format_value(circuit.symbols)}. "
            "Bind them with bind_parameters_tool, or export OpenQASM 3."
        )


def decompose_for_export(
    ops: Sequence[Op],
    format_name: str,
    is_supported: Callable[[Op], bool],
    context: ExecutionContext,
) -> Iterator[Op]:
    """Decompose `ops` until `is_supported` accepts each. Reject channels and undefined ops."""
    for op in ops:
        if not is_unitary(op) and op.name not in NON_GATE_OPCODES:
            kind = "an instruction with no definition" if op.kraus is None else "a noise channel"
            raise UnsupportedError(
                f"{format_value(op.name)} on wire {op.wires[0]} is {kind}, which {format_name} "
                "cannot represent. Remove it."
            )
    return context.iterate_with_checks(
        decompose_until(ops, is_supported, context, minimize_cx=True)
    )


def join_within_limit(
    lines: Iterable[str], label: str, context: ExecutionContext, separator: str = "\n"
) -> str:
    """Join `lines`, and raise as soon as they exceed max_export_chars. Errors call them `label`."""
    collected_lines = []
    char_count = -len(separator)
    max_chars = context.settings.max_export_chars
    for line in lines:
        collected_lines.append(line)
        char_count += len(line) + len(separator)
        if char_count > max_chars:
            context.check_limit("max_export_chars", char_count, f"Characters of {label}")
    return separator.join(collected_lines)
