"""Expand a gate call, with its definitions and modifiers, into gates of the gate table."""

import cmath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from ketlab.circuit.angles import Angle, Symbolic, require_numeric, require_valid_angle
from ketlab.circuit.conditions import ignore_steps
from ketlab.circuit.gates import GATES, check_arity, create_op
from ketlab.circuit.model import BARRIER, Op
from ketlab.circuit.rewrite import GLOBAL_PHASE, control_op, invert_ops, require_valid_angles
from ketlab.errors import (
    InvalidInputError,
    LimitExceededError,
    UnsupportedError,
    format_count,
    format_value,
    suggest_names,
)
from ketlab.formats.qasm.evaluate import CONSTANTS, ExpressionEvaluator, QubitsValue, Scope
from ketlab.formats.qasm.expressions import NameNode
from ketlab.formats.qasm.lexer import TokenStream
from ketlab.formats.qasm.library import BUILTIN_GATE_SOURCE, TABLE_GATES
from ketlab.formats.qasm.scopes import GateScope
from ketlab.formats.qasm.statements import CallStatement, GateDeclaration, parse_statement
from ketlab.runtime.context import ExecutionContext

_MAX_DEFINITION_DEPTH = 64
_MAX_FRACTIONAL_POWER_WIRES = 4


class _BoundCall(NamedTuple):
    """A call in a gate's body, bound to the callee that its name had when the gate was defined."""

    call: CallStatement
    callee: "GateDefinition"
    # The index of each operand among the gate's qubits. Empty if the call needs further checks.
    operand_indices: list[int]


@dataclass(frozen=True)
class GateDefinition:
    """A gate that a program can call. A primitive gate has no `body`."""

    name: str
    params: Sequence[str]
    qubits: Sequence[str]
    body: Sequence[_BoundCall] | None = None
    scope: Scope | None = None
    op_count: int = 1  # after expansion, not counting modifiers
    depth: int = 0


def _define_primitive(name: str, param_count: int, arity: int) -> GateDefinition:
    return GateDefinition(name, [""] * param_count, [""] * arity)


def _bind_call(
    call: CallStatement, callee: GateDefinition, index_by_qubit: dict[str, int]
) -> _BoundCall:
    indices = [
        index_by_qubit.get(name, -1) if selector is None else -1 for name, selector in call.operands
    ]
    is_simple = (
        not call.modifiers
        and len(call.args) == len(callee.params)
        and len(indices) == len(set(indices) - {-1}) == len(callee.qubits)
    )
    return _BoundCall(call, callee, indices if is_simple else [])


def define_gate(
    declaration: GateDeclaration, known_gates: dict[str, GateDefinition], scope: Scope
) -> GateDefinition:
    """Validate `declaration`, and bind the calls in its body to `known_gates`."""
    name = declaration.name
    argument_names = [*declaration.params, *declaration.qubits]
    if len(set(argument_names)) < len(argument_names):
        raise InvalidInputError(f"The gate {format_value(name)} repeats an argument's name.")
    index_by_qubit = {qubit: index for index, qubit in enumerate(declaration.qubits)}
    body = []
    for call in declaration.body or ():
        if not isinstance(call, CallStatement) or call.name == "reset" or call.duration:
            raise UnsupportedError(
                f"The body of {format_value(name)} may contain only gates and barriers."
            )
        if call.name == BARRIER and not call.operands:
            call = replace(call, operands=list(map(NameNode, declaration.qubits)))
        body.append(_bind_call(call, require_gate(call.name, known_gates), index_by_qubit))
    depth = 1 + max((bound_call.callee.depth for bound_call in body), default=0)
    if depth > _MAX_DEFINITION_DEPTH:
        raise LimitExceededError(
            f"Gate definitions nest over {_MAX_DEFINITION_DEPTH} deep. Flatten them."
        )
    op_count = max(sum(bound_call.callee.op_count for bound_call in body), 1)
    return GateDefinition(
        name, declaration.params, declaration.qubits, body, scope, op_count, depth
    )


@cache
def load_builtin_gates() -> dict[str, GateDefinition]:
    """Return the gates that need no definition, by name. The result is shared: do not modify it."""
    gates = {
        name: _define_primitive(gate.name, len(gate.params), gate.arity)
        for name, gate in TABLE_GATES.items()
    }
    gates[GLOBAL_PHASE] = _define_primitive(GLOBAL_PHASE, 1, 0)
    gates[BARRIER] = _define_primitive(BARRIER, 0, 0)
    tokens = TokenStream(BUILTIN_GATE_SOURCE, version=3, charge_steps=ignore_steps)
    while tokens.current:
        (declaration,) = parse_statement(tokens)
        assert isinstance(declaration, GateDeclaration)
        gates[declaration.name] = define_gate(declaration, gates, CONSTANTS)
    return gates


def require_gate(name: str, known_gates: dict[str, GateDefinition]) -> GateDefinition:
    """Return the gate `name`, or raise InvalidInputError with the closest known names."""
    if name not in known_gates:
        raise InvalidInputError(
            f"{format_value(name)} is not a known gate.{suggest_names(name, known_gates)} "
            "Define a custom gate with `gate` before its first use."
        )
    return known_gates[name]


def _merge_global_phases(ops: list[Op]) -> list[Op]:
    """Sum the numeric global phases, so that those which cancel add no gates."""
    merged_ops = []
    total_phase = 0.0
    for op in ops:
        if op.name == GLOBAL_PHASE and not op.is_symbolic:
            total_phase += require_numeric(op.params[0])
        else:
            merged_ops.append(op)
    if total_phase:
        merged_ops.append(create_op(GLOBAL_PHASE, angle=require_valid_angle(total_phase)))
    return merged_ops


class GateExpander:
    """Expands gate calls into ops, within the gate limit and the step budget."""

    def __init__(
        self,
        evaluator: ExpressionEvaluator,
        context: ExecutionContext,
        *,
        merge_phases: bool = False,
    ) -> None:
        self._evaluator = evaluator
        self._context = context
        self._merge_phases = merge_phases

    def resolve_qubits(self, operand: NameNode, scope: Scope) -> QubitsValue:
        """Return the qubits that `operand` names."""
        value = self._evaluator.evaluate_node(operand, scope)
        if not isinstance(value, QubitsValue):
            raise InvalidInputError(f"{format_value(operand.name)} is not a qubit.")
        self._evaluator.charge_steps(1 + len(value.indices))
        return value

    def _check_op_count(self, op_count: int) -> None:
        self._context.check_limit("max_gates", op_count, "Gates in the circuit")

    def _collect_ops(self, ops: Iterable[Op]) -> list[Op]:
        collected = []
        for op in ops:
            collected.append(op)
            self._evaluator.charge_steps(4)
            self._check_op_count(len(collected))
        return collected

    def expand_call(self, call: CallStatement, gate: GateDefinition, scope: Scope) -> list[Op]:
        """Return the ops of `call`. Register operands broadcast: one call for each index."""
        evaluator = self._evaluator
        evaluator.charge_steps(4)
        operands = [self.resolve_qubits(operand, scope) for operand in call.operands]
        if gate.name == BARRIER and gate.body is None:
            wires = tuple(dict.fromkeys(wire for operand in operands for wire in operand.indices))
            return [Op(BARRIER, wires)] if wires else []
        if len(call.args) != len(gate.params):
            raise InvalidInputError(
                f"{call.name} takes {format_count(len(gate.params), 'angle')} "
                f"but got {len(call.args)}."
            )
        angles = tuple([evaluator.evaluate_angle(arg, scope) for arg in call.args])
        modifiers, control_count = (
            self._evaluate_modifiers(call, scope) if call.modifiers else ([], 0)
        )
        arity = len(gate.qubits) + control_count
        if gate.qubits or len(operands) < arity:  # gphase may name qubits that it does not need
            check_arity(call.name, arity, len(operands))
        sizes = {len(operand.indices) for operand in operands if not operand.is_scalar} or {1}
        if len(sizes) > 1:
            raise InvalidInputError(
                f"{call.name} got registers of different sizes: {sorted(sizes)}."
            )
        broadcast_size = sizes.pop() if arity else 1
        self._check_op_count(broadcast_size * gate.op_count)
        ops: list[Op] = []
        for index in range(broadcast_size):
            wires = tuple(
                [operand.indices[0 if operand.is_scalar else index] for operand in operands[:arity]]
            )
            if len(set(wires)) < len(wires):
                raise InvalidInputError(
                    f"{call.name} got the same qubit twice. Use distinct qubits."
                )
            if modifiers:
                ops += self._expand_modified_gate(gate, angles, wires, modifiers)
            else:
                ops += self.expand_gate(gate, angles, wires)
            self._check_op_count(len(ops))
        return ops

    def _evaluate_modifiers(
        self, call: CallStatement, scope: Scope
    ) -> tuple[list[tuple[str, Angle]], int]:
        """Return (kind, argument) for each modifier, and the number of controls that they add."""
        evaluator = self._evaluator
        modifiers: list[tuple[str, Angle]] = []
        control_counts = []
        for kind, node in call.modifiers:
            if kind == "pow" and node is not None:
                modifiers.append((kind, evaluator.evaluate_angle(node, scope)))
                continue
            count = 1
            if node is not None:
                count = evaluator.evaluate_integer(node, scope, "A control count")
            modifiers.append((kind, count))
            if kind in ("ctrl", "negctrl"):
                control_counts.append(count)
        self._context.check_limit("max_qubits", sum(control_counts), "Controls of one gate")
        if min(control_counts, default=1) < 1:
            raise InvalidInputError(
                f"A control count must be at least 1, got {format_value(min(control_counts))}."
            )
        evaluator.charge_steps(4)
        return modifiers, sum(control_counts)

    def expand_gate(
        self, gate: GateDefinition, angles: tuple[Angle, ...], wires: tuple[int, ...]
    ) -> list[Op]:
        """Return the ops of `gate`. The caller checks the counts, and that `wires` are distinct."""
        if gate.body is None:
            return [Op(gate.name, wires, angles)]
        self._check_op_count(gate.op_count)
        evaluator = self._evaluator
        scope = GateScope(gate.scope or {})
        evaluator.charge_steps(2 + len(angles) // 4 + len(wires))
        scope.update(zip(gate.params, angles, strict=True))
        for name, wire in zip(gate.qubits, wires, strict=True):
            scope[name] = QubitsValue((wire,), True)
        ops: list[Op] = []
        for call, callee, operand_indices in gate.body:
            evaluator.charge_steps(1 + call.step_count)
            if operand_indices:
                callee_angles = tuple([evaluator.evaluate_angle(arg, scope) for arg in call.args])
                callee_wires = tuple([wires[index] for index in operand_indices])
                ops += self.expand_gate(callee, callee_angles, callee_wires)
            else:
                ops += self.expand_call(call, callee, scope)
            self._check_op_count(len(ops))
        if self._merge_phases:
            evaluator.charge_steps(len(ops))
            return _merge_global_phases(ops)
        return ops

    def _expand_modified_gate(
        self,
        gate: GateDefinition,
        angles: tuple[Angle, ...],
        wires: tuple[int, ...],
        modifiers: list[tuple[str, Angle]],
    ) -> list[Op]:
        """Apply `modifiers` innermost first. Each control takes the wires before the targets."""
        target_start = len(wires) - len(gate.qubits)
        ops = self.expand_gate(gate, angles, wires[target_start:])
        for kind, argument in reversed(modifiers):
            self._evaluator.charge_steps(2 + len(ops))
            if kind == "inv":
                ops = invert_ops(ops)
            elif kind == "pow":
                ops = self._apply_power(ops, argument, wires[target_start:])
            else:
                control_start = target_start - int(require_numeric(argument))
                controls = wires[control_start:target_start]
                target_start = control_start
                x_gates = [create_op("x", wire) for wire in controls if kind == "negctrl"]
                controlled_ops = (part for op in ops for part in control_op(op, controls))
                ops = x_gates + self._collect_ops(controlled_ops) + x_gates
        return list(map(require_valid_angles, ops))

    def _apply_power(self, ops: list[Op], exponent: Angle, wires: tuple[int, ...]) -> list[Op]:
        is_rotation = len(ops) == 1 and (
            ops[0].name == GLOBAL_PHASE or getattr(GATES.get(ops[0].name), "period", None)
        )
        if is_rotation:
            return [ops[0]._replace(params=(ops[0].params[0] * exponent,))]
        if not isinstance(exponent, Symbolic) and float(exponent).is_integer():
            repeat_count = abs(int(exponent))
            self._check_op_count(len(ops) * repeat_count)
            if not ops:
                return []
            return (ops if exponent > 0 else invert_ops(ops)) * repeat_count
        if (
            isinstance(exponent, Symbolic)
            or any(op.is_symbolic for op in ops)
            or not 0 < len(wires) <= _MAX_FRACTIONAL_POWER_WIRES
        ):
            raise UnsupportedError(
                "A fractional power needs a rotation, or a gate on at most "
                f"{_MAX_FRACTIONAL_POWER_WIRES} qubits with no symbols."
            )
        from ketlab.circuit import matrices, synthesis

        self._evaluator.charge_steps(150 * len(ops) + 30 * 4 ** len(wires))
        phase = sum(require_numeric(op.params[0]) for op in ops if op.name == GLOBAL_PHASE)
        unitary = matrices.compute_unitary([op for op in ops if op.name in GATES], wires)
        power = matrices.compute_unitary_power(unitary * cmath.rect(1, phase), exponent)
        return synthesis.synthesize_unitary(power, wires)
