"""Read qir: a JSON list of gates."""

from typing import Any

from ketlab import validation
from ketlab.circuit import gates
from ketlab.circuit.conditions import StepCharger
from ketlab.circuit.model import MEASURE, Circuit, Op, Register
from ketlab.errors import InvalidInputError, KetlabError, prefix_error
from ketlab.formats.ir.instructions import (
    NON_GATE_OPCODES,
    create_channel_op,
    read_instruction,
    read_params,
)
from ketlab.formats.parse_budget import StepBudget
from ketlab.runtime.context import ExecutionContext

GATE_LIST_EXAMPLE = '[{"name": "h", "index": [0]}, {"name": "cx", "index": [0, 1]}]'

_GATE_KEYS = ("name", "index", "parameters", "gate")
_GATE_KEY_SET = frozenset(_GATE_KEYS)
_GATE_KEY_BY_IR_KEY = {"opcode": "name", "wires": "index", "params": "parameters", "matrix": "gate"}


def _check_keys(entry: dict[str, Any]) -> None:
    """Reject unknown keys. An ir key is accepted only beside an equal gate list key."""
    for ir_key, key in _GATE_KEY_BY_IR_KEY.items():
        if ir_key in entry and (key not in entry or entry[key] != entry[ir_key]):
            raise InvalidInputError(f"{ir_key!r} is an ir key; a gate list uses {key!r}.")
    other_keys = {key: None for key in entry if key not in _GATE_KEY_BY_IR_KEY}
    validation.reject_unknown_keys(other_keys, "A gate", _GATE_KEYS)


def _read_gate(entry: dict[str, Any], charge_steps: StepCharger) -> Op:
    if not entry.keys() <= _GATE_KEY_SET:
        _check_keys(entry)
    name = validation.require_string(entry.get("name"), "name").strip().lower()
    index = entry.get("index")
    matrix = entry.get("gate")
    wires = validation.require_wire_list([index] if type(index) is int else index, "index")
    raw_params = entry.get("parameters")
    params = {} if raw_params is None else validation.require_object(raw_params, "parameters")
    if matrix is not None:
        if name in gates.GATES_BY_ALIAS or not name:
            raise InvalidInputError(
                f"A matrix cannot be named {name!r}. Remove `gate`, or name it 'any'."
            )
        return read_instruction(name, wires, params, matrix, {}, charge_steps)
    gate = None if name in NON_GATE_OPCODES else gates.find_gate(name)
    if params:
        validation.reject_unknown_keys(
            params, f"`parameters` of {name}", gate.params if gate else ()
        )
    if gate is None or dict in map(type, params.values()):  # not a gate, or has tagged values
        op = read_instruction(name, wires, params, None, {}, charge_steps)
        return op._replace(extras=None) if op.kraus else op
    gates.check_arity(gate.name, gate.arity, len(wires))
    angles = read_params(gate, params) if gate.params else ()
    return create_channel_op(gate, wires, angles[0]) if gate.kraus else Op(gate.name, wires, angles)


def read_gate_list(document: object, context: ExecutionContext) -> Circuit:
    """Return the circuit of the decoded gate list `document`."""
    if not isinstance(document, list) or not document:
        raise InvalidInputError(
            f"A qir circuit is a non-empty list of gates, such as {GATE_LIST_EXAMPLE}."
        )
    context.check_limit("max_gates", len(document), "Gates in the circuit")
    charge_steps = StepBudget(context).charge_steps
    ops = []
    bit_count = 0
    for index, entry in enumerate(context.iterate_with_checks(document)):
        try:
            op = _read_gate(validation.require_object(entry, "A gate"), charge_steps)
        except KetlabError as error:
            raise prefix_error(f"Gate {index}", error) from None
        if op.name == MEASURE:  # each measurement writes the next bit
            op = op._replace(bit=bit_count)
            bit_count += 1
        ops.append(op)
    n_wires = max([max(op.wires) for op in ops]) + 1
    context.check_limit("max_qubits", n_wires, "Wires in the circuit")
    return Circuit(n_wires, tuple(ops), (Register("c", bit_count),) if bit_count else ())
