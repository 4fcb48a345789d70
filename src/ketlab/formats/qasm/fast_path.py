"""Read runs of simple statements, such as `rx(0.5) q[1];`, without building syntax trees.

Any other statement is left to the full reader, which also produces every error message.
"""

import re
from contextlib import suppress
from math import isfinite

from ketlab.circuit.angles import Angle
from ketlab.circuit.delays import DURATION_PATTERN, create_delay
from ketlab.circuit.model import BARRIER, MEASURE, RESET, Op
from ketlab.errors import InvalidInputError, KetlabError
from ketlab.formats.qasm.evaluate import ExpressionEvaluator
from ketlab.formats.qasm.gate_calls import GateDefinition, GateExpander
from ketlab.formats.qasm.lexer import TRIVIA_PATTERN
from ketlab.formats.qasm.scopes import GlobalScope

_FIRST_WORD = re.compile(rf"{TRIVIA_PATTERN}(\w++)(.*)", re.DOTALL)
_LABEL = r"\s*+([\w$\[\]]++)\s*+"
_MEASUREMENT = re.compile(
    rf"{TRIVIA_PATTERN}(?:measure\s{_LABEL}->{_LABEL}|{_LABEL}=\s*+measure\s{_LABEL})"
)
_DELAY_OPERANDS = re.compile(
    rf"\[(?P<duration>{DURATION_PATTERN.pattern})\](?P<qubits>.*)", re.DOTALL
)
_MAX_BATCH_CHARS = 4096
_MAX_BATCH_STATEMENTS = 64


class FastPathReader:
    """Reads simple top-level statements by string splitting, with caches keyed by their text."""

    def __init__(
        self,
        scope: GlobalScope,
        gates: dict[str, GateDefinition],
        evaluator: ExpressionEvaluator,
        expander: GateExpander,
    ) -> None:
        self._scope = scope
        self._gates = gates
        self._evaluator = evaluator
        self._expander = expander
        self._ops_by_statement: dict[str, list[Op]] = {}
        # Primitive gates with one angle, by the text before the opening bracket.
        self._rotation_by_head: dict[str, GateDefinition] = {}
        self._wires_by_operands: dict[str, tuple[int, ...]] = {}

    def clear_caches(self) -> None:
        """Discard the cached statements and formulas. Call this when a name is redefined."""
        self._ops_by_statement.clear()
        self._rotation_by_head.clear()
        self._evaluator.formula_cache.clear()

    def read_batch(self, text: str, offset: int, max_op_count: int) -> tuple[list[Op], int]:
        """Return up to `max_op_count` ops from the statements at `offset`, and their end offset."""
        ops: list[Op] = []
        *statements, _ = text[offset : offset + _MAX_BATCH_CHARS].split(";", _MAX_BATCH_STATEMENTS)
        with suppress(KetlabError):
            for statement in statements:
                head, bracket, tail = statement.partition("(")
                if bracket and (rotation := self._rotation_by_head.get(head)):
                    angle_text, _, operands = tail.rpartition(")")
                    wires = self._wires_by_operands.get(operands) or self._parse_wires(operands)
                    if len(wires) != len(rotation.qubits) or len(ops) == max_op_count:
                        break
                    ops.append(Op(rotation.name, wires, (self._parse_angle(angle_text),)))
                else:
                    new_ops = self._ops_by_statement.get(statement) or self._read_ops(statement)
                    if not 0 < len(new_ops) <= max_op_count - len(ops):
                        break
                    self._ops_by_statement[statement] = new_ops
                    ops += new_ops
                offset += len(statement) + 1
        return ops, offset

    def _read_ops(self, statement: str) -> list[Op]:
        """Return the ops of `statement`, or [] if it needs the full reader."""
        head, bracket, tail = statement.partition("(")
        if not (match := _FIRST_WORD.match(head)):
            return []
        name, after_name = match.groups()
        if not bracket:
            return self._read_without_angles(statement, name, after_name)
        angle_list, _, operands = tail.rpartition(")")
        if after_name.strip() or not (gate := self._gates.get(name)):
            return []
        angles = tuple(map(self._parse_angle, angle_list.split(",")))
        ops = self._expand_call(gate, angles, operands)
        if ops and gate.body is None and len(gate.params) == 1:
            self._rotation_by_head[head] = gate
        return ops

    def _parse_angle(self, text: str) -> Angle:
        if text.isascii() and "_" not in text:  # float() accepts more literals than OpenQASM does
            try:
                if isfinite(angle := float(text)):
                    return angle
            except ValueError:
                pass
        if "//" in text:
            raise InvalidInputError("An angle that contains a comment needs the full reader.")
        return self._evaluator.evaluate_formula(text, self._scope)

    def _parse_wires(self, operands: str) -> tuple[int, ...]:
        """Return the wires of `operands`, or () unless they are distinct single qubits."""
        wire_by_label = self._scope.wire_by_label
        wires = tuple([wire_by_label.get(label.strip(), -1) for label in operands.split(",")])
        if -1 in wires or len(set(wires)) < len(wires):
            return ()
        return self._wires_by_operands.setdefault(operands, wires)

    def _expand_call(
        self, gate: GateDefinition, angles: tuple[Angle, ...], operands: str
    ) -> list[Op]:
        wires = self._wires_by_operands.get(operands) or self._parse_wires(operands)
        if not wires or len(wires) != len(gate.qubits) or len(angles) != len(gate.params):
            return []
        return self._expander.expand_gate(gate, angles, wires)

    def _read_without_angles(self, statement: str, name: str, operands: str) -> list[Op]:
        if name in (RESET, BARRIER):
            wires = self._parse_wires(operands)
            return [Op(name, wires)] if len(wires) == 1 or (wires and name == BARRIER) else []
        is_delay = name == "delay" and name not in self._gates
        if is_delay and (match := _DELAY_OPERANDS.match(operands)):
            wires = self._parse_wires(match["qubits"])
            return [create_delay(wire, match["duration"]) for wire in wires]
        if MEASURE in statement and (match := _MEASUREMENT.fullmatch(statement)):
            wire = self._scope.wire_by_label.get(match[1] or match[4])
            bit = self._scope.bit_by_label.get(match[2] or match[3])
            return [] if wire is None or bit is None else [Op(MEASURE, (wire,), bit=bit)]
        return self._expand_call(self._gates[name], (), operands) if name in self._gates else []
