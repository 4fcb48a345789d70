"""Read one instruction of an ir or qir circuit."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ketlab import validation
from ketlab.circuit import conditions, gates
from ketlab.circuit.angles import Angle, Symbolic
from ketlab.circuit.conditions import ALWAYS, NEVER, Condition, StepCharger
from ketlab.circuit.gates import Gate
from ketlab.circuit.model import BARRIER, MAX_CLASSICAL_BITS, MEASURE, RESET, IrExtras, Op
from ketlab.errors import InvalidInputError, LimitExceededError, UnsupportedError, format_value
from ketlab.formats.ir import tagged_values

if TYPE_CHECKING:
    from ketlab.circuit.matrices import Matrix

NON_GATE_OPCODES = (MEASURE, RESET, BARRIER)
_CONDITION_KEY = re.compile(r"(?<![a-zA-Z])condition|Condition|CONDITION|^c_if$")
_MISSING = object()


def read_params(gate: Gate, raw_params: Mapping[str, Any]) -> tuple[Angle, ...]:
    """Return the angles in `raw_params`, in the order of `gate.params`."""
    for name in gate.params:
        if name not in raw_params:
            raise InvalidInputError(
                f"{gate.name} needs the parameter {name!r}. "
                f"Required parameters: {', '.join(gate.params)}."
            )
    return tuple([tagged_values.read_angle(raw_params[name], name) for name in gate.params])


def create_channel_op(gate: Gate, wires: tuple[int, ...], strength: Angle) -> Op:
    """Return the op of the built-in channel `gate`. `strength` must be a number from 0 to 1."""
    from ketlab.circuit.matrices import to_array_2x2

    assert gate.kraus is not None
    if isinstance(strength, Symbolic) or not 0 <= strength <= 1:
        raise InvalidInputError(
            f"The {gate.params[0]} of {gate.name} must be a number from 0 to 1."
        )
    return Op(gate.name, wires, (strength,), kraus=tuple(map(to_array_2x2, gate.kraus(strength))))


def _read_bit_index(value: object, label: str) -> int:
    bit = validation.require_integer(value, label)
    if bit >= MAX_CLASSICAL_BITS:
        raise LimitExceededError(
            f"{label} must be below {MAX_CLASSICAL_BITS}, got {format_value(bit)}."
        )
    return bit


def _read_clause(raw_clause: object, label: str, charge_steps: StepCharger) -> Condition:
    literals = set()
    for pair in validation.require_list(raw_clause, label):
        charge_steps(2)
        if not isinstance(pair, list) or len(pair) != 2 or pair[1] not in (0, 1):
            raise InvalidInputError(
                f"{label} must contain [bit, 0 or 1] pairs, got {format_value(pair)}."
            )
        literals.add((_read_bit_index(pair[0], f"A bit in {label}"), int(pair[1])))
    charge_steps(8)
    return conditions.and_conditions(ALWAYS, (tuple(literals),))


def read_condition(metadata: Mapping[str, Any], charge_steps: StepCharger) -> Condition:
    """Return the condition in an instruction's `metadata`, and reject other condition-like keys."""
    keys = [key for key in metadata if _CONDITION_KEY.search(key)]
    if keys == ["conditions"]:
        return _read_clause(metadata["conditions"], "metadata.conditions", charge_steps)
    if keys == ["condition_clauses"]:
        label = "metadata.condition_clauses"
        raw_clauses = validation.require_list(metadata["condition_clauses"], label)
        condition = NEVER
        for raw_clause in raw_clauses:
            clause = _read_clause(raw_clause, label, charge_steps)
            condition = conditions.or_conditions(condition, clause, charge_steps)
        return condition if raw_clauses else ALWAYS
    if keys:
        raise UnsupportedError(
            f"metadata has the keys {format_value(keys)}, which would be ignored. Write a "
            'condition once, as "conditions": [[bit, value], ...].'
        )
    return ALWAYS


def _build_op(
    name: str,
    wires: tuple[int, ...],
    params: Mapping[str, Any],
    matrix: object,
    metadata: Mapping[str, Any],
    charge_steps: StepCharger,
) -> Op:
    """Return the op that an instruction denotes, without its `extras` or its condition."""
    gate = gates.GATES_BY_ALIAS.get(name)
    has_channel_flag = bool(metadata.get("is_channel"))

    def read_matrices(*, is_channel: bool) -> tuple[Matrix, ...]:
        return tagged_values.read_operators(
            matrix, f"The matrix of {name}", len(wires), charge_steps, is_channel=is_channel
        )

    if gate is not None:
        gates.check_arity(gate.name, gate.arity, len(wires))
    if matrix is not None and (name in NON_GATE_OPCODES or (gate and not gate.kraus)):
        raise InvalidInputError(
            f"{name} is built in and takes no matrix. Remove the matrix, or name the gate 'any'."
        )
    if has_channel_flag and name in NON_GATE_OPCODES:
        raise InvalidInputError(f"{name} is not a channel. Remove is_channel from its metadata.")
    if gate and gate.kraus:
        if matrix is None:
            return create_channel_op(gate, wires, read_params(gate, params)[0])
        channel_params: tuple[Angle, ...] = ()
        if params:
            channel_params = create_channel_op(gate, wires, read_params(gate, params)[0]).params
        return Op(gate.name, wires, channel_params, kraus=read_matrices(is_channel=True))
    if gate:
        kraus = () if has_channel_flag else None
        return Op(gate.name, wires, read_params(gate, params), kraus=kraus)
    if has_channel_flag:
        return Op(name, wires, kraus=() if matrix is None else read_matrices(is_channel=True))
    if matrix is not None:
        return Op(name, wires, matrix=read_matrices(is_channel=False)[0])
    if name in (MEASURE, RESET):
        gates.check_arity(name, 1, len(wires))
    elif name != BARRIER and not metadata.get("is_dynamic"):
        gates.find_gate(name)  # raises, with the closest known names
    bit = None
    if name == MEASURE:
        bit = _read_bit_index(metadata.get("classical_bit", wires[0]), "classical_bit")
    return Op(name, wires, bit=bit)


def read_instruction(
    name: str,
    wires: tuple[int, ...],
    params: Mapping[str, Any],
    matrix: object,
    metadata: Mapping[str, Any],
    charge_steps: StepCharger,
) -> Op:
    """Return an instruction's op, without its condition.

    The op's `extras` store whatever else is needed to reproduce the canonical text.
    """
    op = _build_op(name, wires, params, matrix, metadata, charge_steps)
    angles = dict(zip(gates.GATES[op.name].params, op.params, strict=True)) if op.params else {}
    extra_params = {
        key: tagged_values.normalize_value(value, f"The parameter {format_value(key)}")
        for key, value in params.items()
        if angles.get(key, _MISSING) is not value and not isinstance(angles.get(key), Symbolic)
    }
    if not (extra_params or metadata or matrix is not None or op.kraus is not None):
        return op
    extras = IrExtras(
        extra_params,
        tagged_values.normalize_value(matrix, "The matrix"),
        tagged_values.read_metadata(metadata, "metadata"),
    )
    return op._replace(extras=extras)
