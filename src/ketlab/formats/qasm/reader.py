"""Execute an OpenQASM program's declarations, loops and calls to produce a flat circuit."""

import re
from collections.abc import Iterator, MutableMapping, Sequence
from functools import cached_property, partial
from itertools import count
from operator import attrgetter

from ketlab.circuit.angles import Expression, Symbol, Symbolic
from ketlab.circuit.conditions import (
    ALWAYS,
    NEVER,
    and_conditions,
    count_literals,
    get_condition_bits,
    negate_condition,
)
from ketlab.circuit.delays import MAX_TICKS, create_delay
from ketlab.circuit.model import BARRIER, MAX_CLASSICAL_BITS, MEASURE, RESET, Circuit, Op, Register
from ketlab.circuit.rewrite import GLOBAL_PHASE, build_global_phase
from ketlab.errors import (
    InvalidInputError,
    KetlabError,
    LimitExceededError,
    UnsupportedError,
    format_value,
    prefix_error,
)
from ketlab.formats.qasm import statements as syntax
from ketlab.formats.qasm.boxes import add_box_barriers
from ketlab.formats.qasm.evaluate import (
    CONSTANTS,
    BitsValue,
    ExpressionEvaluator,
    QubitsValue,
    Value,
    to_condition,
)
from ketlab.formats.qasm.expressions import CallNode, NameNode, SetNode, parse_name
from ketlab.formats.qasm.fast_path import FastPathReader
from ketlab.formats.qasm.gate_calls import (
    GateDefinition,
    GateExpander,
    define_gate,
    load_builtin_gates,
    require_gate,
)
from ketlab.formats.qasm.lexer import TRIVIA_PATTERN, TokenStream
from ketlab.formats.qasm.library import KNOWN_INCLUDES
from ketlab.formats.qasm.pragmas import read_pragma
from ketlab.formats.qasm.scopes import BlockScope, GlobalScope
from ketlab.formats.qasm.u_phase import get_specification_u, infer_u
from ketlab.runtime.context import ExecutionContext

_HEADER = re.compile(rf"{TRIVIA_PATTERN}(?i:OPENQASM)\s++([0-9.]*+)")
# Qiskit writes version 2 delays as numbered opaque gates.
_OPAQUE_DELAY_NAME = re.compile(r"delay(_[0-9]+)?")
_HARDWARE_QUBIT = re.compile(r"(?://|\bpragma\b)[^\n]*+|/\*.*?\*/|(\$[0-9]{1,11}+)", re.DOTALL)
MutableScope = MutableMapping[str, Value]


def _lower_global_phase(op: Op) -> list[Op]:
    """Replace gphase with gates on wire 0."""
    return build_global_phase(op.params[0], 0) if op.name == GLOBAL_PHASE else [op]


class _SpecificationUError(Exception):
    """The program defines a standard gate with the specification's `U`, and must be read again."""


class _QasmReader:
    """One pass over a program."""

    def __init__(
        self,
        evaluator: ExpressionEvaluator,
        context: ExecutionContext,
        *,
        has_specification_u: bool,
    ) -> None:
        self.evaluator = evaluator
        self.context = context
        self.has_specification_u = has_specification_u
        self.charge_steps = evaluator.charge_steps
        self.tokens = TokenStream("", evaluator.version, self.charge_steps)
        self.statement_offset: int | None = None  # of the executing statement; None while parsing
        self.ops: list[Op] = []
        self.registers: list[Register] = []
        self.qubit_count = 0
        self.bit_count = 0
        self.global_scope = GlobalScope()
        self.gates = dict(load_builtin_gates())
        if has_specification_u:
            self.gates["U"] = get_specification_u()
        self.defined_gate_names: set[str] = set()
        self.condition = ALWAYS
        self.has_symbols = False
        self.expander = GateExpander(evaluator, context, merge_phases=has_specification_u)
        self.fast_path = FastPathReader(self.global_scope, self.gates, evaluator, self.expander)

    def read_circuit(self) -> Circuit:
        """Execute the remaining statements, and return the circuit."""
        while self.tokens.current:
            self._read_simple_statements()
            if self.tokens.current:
                self._run_block(syntax.parse_statement(self.tokens), self.global_scope)
            self.statement_offset = None
        if self.qubit_count and self.global_scope.hardware_wire_count:
            raise UnsupportedError("The program mixes declared qubits with $ qubits. Use one kind.")
        n_wires = self.qubit_count or self.global_scope.hardware_wire_count
        if not n_wires:
            raise InvalidInputError("The program has no qubits. Declare some, as in: qreg q[2];")
        self.context.check_limit("max_qubits", n_wires, "Wires in the circuit")
        return Circuit(n_wires, tuple(self.ops), tuple(self._assign_register_names()))

    def _assign_register_names(self) -> Iterator[Register]:
        """Yield the registers. That of a bare `measure` gets a name that no declaration has."""
        suffix = -1
        for index, (name, size) in enumerate(self.registers):
            if not name:
                suffix = max(index, suffix + 1)
                while f"m{suffix}" in self.global_scope:
                    suffix += 1
            yield Register(name or f"m{suffix}", size)

    def _read_simple_statements(self) -> None:
        tokens = self.tokens
        while True:
            max_op_count = self.context.settings.max_gates - len(self.ops)
            ops, end_offset = self.fast_path.read_batch(tokens.text, tokens.offset, max_op_count)
            self.charge_steps(10 + len(ops) + (end_offset - tokens.offset) // 16)
            if not ops:
                return
            self._emit_ops(ops)
            tokens.move_to_offset(end_offset)

    def _emit_ops(self, ops: list[Op]) -> None:
        """Append `ops` to the circuit, under the condition of the enclosing `if` statements."""
        if GLOBAL_PHASE in map(attrgetter("name"), ops):
            self.charge_steps(2 * len(ops))
            ops = [part for op in ops for part in _lower_global_phase(op)]
        if self.has_symbols:  # an expression is shared here, but serialized for every gate
            sizes = [
                angle.size for op in ops for angle in op.params if isinstance(angle, Expression)
            ]
            self.charge_steps(1 + 4 * (sum(sizes) - 2 * len(sizes)))
        if (condition := self.condition) != ALWAYS:
            self.charge_steps((2 + count_literals(condition)) * len(ops))
            ops = [op if op.name == BARRIER else op._replace(condition=condition) for op in ops]
        self.ops += ops
        self.context.check_limit("max_gates", len(self.ops), "Gates in the circuit")

    def _run_block(self, block: list[syntax.Statement], scope: MutableScope) -> None:
        for statement in block:
            self._run_statement(statement, scope)

    def _run_statement(self, statement: syntax.Statement, scope: MutableScope) -> None:
        self.statement_offset = statement.offset
        self.charge_steps(statement.step_count)
        match statement:
            case syntax.CallStatement():
                self._run_call(statement, scope)
            case syntax.MeasureStatement():
                self._run_measurement(statement, scope)
            case syntax.VariableDeclaration():
                self._declare_variable(statement, scope)
            case syntax.GateDeclaration():
                self._declare_gate(statement)
            case syntax.IfStatement():
                self._run_if_statement(statement, scope)
            case syntax.BoxStatement():
                self._run_box(statement, scope)
            case syntax.ForStatement(variable, iterable, body):
                items: Sequence[Value]
                if isinstance(iterable, SetNode):
                    items = [self.evaluator.evaluate_node(item, scope) for item in iterable.items]
                else:
                    items = self.evaluator.evaluate_range(iterable, scope)
                self.charge_steps(4)
                for item in self.evaluator.budget.iterate_loop(items if body else (), self.ops):
                    loop_scope = BlockScope(scope)
                    loop_scope[variable] = item
                    self._run_block(body, loop_scope)
            case syntax.PragmaStatement(text):
                self.charge_steps(4 + len(text) // 16)
                parse_wires = partial(self._parse_wires, scope)
                self._emit_ops(read_pragma(text, parse_wires, self.charge_steps, self.context))
            case syntax.IncludeStatement(path) if path not in KNOWN_INCLUDES:
                raise UnsupportedError(
                    f"The include {format_value(path)} is never read; only "
                    f"{' and '.join(KNOWN_INCLUDES)} are known. Paste its gate definitions into "
                    "the program."
                )

    def _run_box(self, box: syntax.BoxStatement, scope: MutableScope) -> None:
        if box.duration:
            self.context.add_warning(
                "The duration of a box was ignored. Use `delay` for idle time."
            )
        if box.is_verbatim:
            self.context.add_warning(
                "A verbatim box was read as its gates with barriers between them, so none are "
                "merged or cancelled. Routing and compiling still choose qubits and native gates."
            )
        start_index = len(self.ops)
        self._run_block(box.body, BlockScope(scope))
        self.statement_offset = box.offset
        body = self.ops[start_index:]
        steps_per_wire = 3 if box.is_verbatim else 1
        self.charge_steps(8 + steps_per_wire * sum(len(op.wires) for op in body))
        extra_wires = self._list_all_wires() if box.is_verbatim or box.duration else ()
        self.ops[start_index:] = add_box_barriers(body, extra_wires, is_verbatim=box.is_verbatim)
        self.context.check_limit("max_gates", len(self.ops), "Gates in the circuit")

    @cached_property
    def _hardware_operands(self) -> list[NameNode]:
        """Every $ qubit of the program, including those that only later statements use."""
        matches = self.context.iterate_with_checks(_HARDWARE_QUBIT.finditer(self.tokens.text))
        wires = {int(match[1][1:]) for match in matches if match[1]}
        return [NameNode(f"${wire}") for wire in sorted(wires)]

    def _list_all_wires(self) -> Sequence[int]:
        """Return the qubits declared so far, or else the program's $ qubits."""
        if not self.qubit_count:
            return self._resolve_wires(self._hardware_operands, self.global_scope)
        self.charge_steps(self.qubit_count)
        return range(self.qubit_count)

    def _parse_wires(self, scope: MutableScope, operand_text: str) -> list[int]:
        tokens = TokenStream(operand_text.rstrip("; "), self.tokens.version, self.charge_steps)
        operands = []
        while tokens.current:
            operands.append(parse_name(tokens, "a qubit"))
            tokens.accept_token(",")
        return self._resolve_wires(operands, scope)

    def _resolve_wires(self, operands: list[NameNode], scope: MutableScope) -> list[int]:
        wires = [
            wire
            for operand in operands
            for wire in self.expander.resolve_qubits(operand, scope).indices
        ]
        self.context.check_limit("max_gates", len(wires), "Gates in the circuit")
        self.charge_steps(4 + len(wires))
        return wires

    def _run_call(self, call: syntax.CallStatement, scope: MutableScope) -> None:
        if call.name == BARRIER and not call.operands:
            n_wires = self.qubit_count or max(self._list_all_wires(), default=-1) + 1
            self.context.check_limit("max_qubits", n_wires, "Wires in the circuit")
            self.charge_steps(n_wires // 8)
            self._emit_ops([Op(BARRIER, tuple(range(n_wires)))] if n_wires else [])
        elif call.name == RESET:
            if not call.operands:
                raise InvalidInputError("reset needs a qubit or a register, as in: reset q[0];")
            self._emit_ops(
                [Op(RESET, (wire,)) for wire in self._resolve_wires(call.operands, scope)]
            )
        elif call.duration or (
            call.name not in self.gates and _OPAQUE_DELAY_NAME.fullmatch(call.name)
        ):
            self._run_delay(call, scope)
        else:
            gate = require_gate(call.name, self.gates)
            self._emit_ops(self.expander.expand_call(call, gate, scope))

    def _run_delay(self, call: syntax.CallStatement, scope: MutableScope) -> None:
        duration = call.duration or self._evaluate_opaque_duration(call, scope)
        wires = (
            self._resolve_wires(call.operands, scope) if call.operands else self._list_all_wires()
        )
        if not wires:
            raise InvalidInputError("The delay precedes every qubit. Declare the qubits first.")
        self._emit_ops([create_delay(wire, duration) for wire in wires])

    def _evaluate_opaque_duration(self, call: syntax.CallStatement, scope: MutableScope) -> str:
        ticks = [self.evaluator.evaluate_integer(arg, scope, "A delay") for arg in call.args]
        if call.modifiers or len(ticks) != 1 or not 0 <= ticks[0] < MAX_TICKS:
            raise InvalidInputError("A delay needs a duration, as in: delay[100ns] q[0];")
        return f"{ticks[0]}dt"

    def _run_measurement(self, statement: syntax.MeasureStatement, scope: MutableScope) -> None:
        wires = self.expander.resolve_qubits(statement.source, scope).indices
        if statement.target is None:
            target: Value = self._allocate_bits("", len(wires)) if wires else BitsValue(())
        else:
            target = self.evaluator.evaluate_node(statement.target, scope)
        if not isinstance(target, BitsValue) or len(target.indices) != len(wires):
            raise InvalidInputError(
                f"Measuring {len(wires)} qubit(s) needs as many classical bits, as in: "
                "measure q[0] -> c[0];"
            )
        self.charge_steps(6)
        pairs = zip(wires, target.indices, strict=True)
        self._emit_ops([Op(MEASURE, (wire,), bit=bit) for wire, bit in pairs])

    def _allocate_bits(self, name: str, size: int | None) -> BitsValue:
        first_bit = self.bit_count
        self.bit_count += size or 1
        if self.bit_count > MAX_CLASSICAL_BITS:
            raise LimitExceededError(
                f"The program exceeds the limit of {MAX_CLASSICAL_BITS} classical bits."
            )
        register = Register(name, size)
        self.registers.append(register)
        if name:
            self.global_scope.bit_by_label.update(zip(register.labels, count(first_bit)))
        return BitsValue(range(first_bit, self.bit_count), is_scalar=size is None)

    def _allocate_qubits(self, name: str, size: int | None) -> QubitsValue:
        first_wire = self.qubit_count
        self.qubit_count += size or 1
        self.context.check_limit("max_qubits", self.qubit_count, "Wires in the circuit")
        self.global_scope.wire_by_label.update(zip(Register(name, size).labels, count(first_wire)))
        return QubitsValue(range(first_wire, self.qubit_count), is_scalar=size is None)

    def _declare_variable(
        self, declaration: syntax.VariableDeclaration, scope: MutableScope
    ) -> None:
        kind = declaration.kind
        name = declaration.name
        is_global = scope is self.global_scope
        is_redeclared = is_global and name in scope
        if is_redeclared:
            # Version 2 reserves only pi, so a program may redefine the other constants once.
            is_unreserved = self.tokens.version == 2 and name != "pi" and name in CONSTANTS
            if not (is_unreserved and scope[name] is CONSTANTS[name]):
                raise InvalidInputError(
                    f"{format_value(name)} is already declared. Choose another name."
                )
        if kind in ("qubit", "bit", "input") and not is_global:
            raise UnsupportedError(
                f"Declare {format_value(name)} at the top level, outside any block."
            )
        self.charge_steps(3)
        if is_redeclared:
            self.fast_path.clear_caches()
        if kind == "input":
            scope[name] = Symbol(name)
            self.has_symbols = True
        elif kind in ("qubit", "bit"):
            scope[name] = self._allocate_register(declaration, scope)
        else:
            scope[name] = self._evaluate_initializer(declaration, scope)

    def _allocate_register(
        self, declaration: syntax.VariableDeclaration, scope: MutableScope
    ) -> Value:
        name = declaration.name
        size = None
        if declaration.size is not None:
            size = self.evaluator.evaluate_integer(declaration.size, scope, "A size")
            if size < 1:
                raise InvalidInputError(
                    f"The register {format_value(name)} needs a size of at least 1, "
                    f"got {format_value(size)}."
                )
        initializer = declaration.initializer
        if initializer is not None and self.evaluator.evaluate_node(initializer, scope) != 0:
            raise UnsupportedError(
                f"{format_value(name)} must start at zero. Only measurements set bits."
            )
        if declaration.kind == "qubit":
            return self._allocate_qubits(name, size)
        return self._allocate_bits(name, size)

    def _evaluate_initializer(
        self, declaration: syntax.VariableDeclaration, scope: MutableScope
    ) -> Value:
        kind = declaration.kind
        if declaration.initializer is None:
            raise UnsupportedError(
                f"{format_value(declaration.name)} needs an initial value, as in: "
                f"const {kind} {declaration.name} = 1;"
            )
        if kind == "let":
            return self.evaluator.evaluate_node(declaration.initializer, scope)
        cast = CallNode(kind, (declaration.initializer,))
        value = self.evaluator.evaluate_node(cast, scope, integer_division=kind in ("int", "uint"))
        if not isinstance(value, int | float | Symbolic):
            raise UnsupportedError("A variable cannot store measured bits. Test the bits in `if`.")
        return value

    def _declare_gate(self, declaration: syntax.GateDeclaration) -> None:
        name = declaration.name
        if name in self.defined_gate_names or name in (RESET, BARRIER, MEASURE):
            raise InvalidInputError(
                f"{format_value(name)} is already defined. Choose another name."
            )
        if declaration.body is not None:  # an opaque gate stays unknown unless it is built in
            self.charge_steps(10 + 4 * len(declaration.body))
            known_gates = self._select_known_gates(declaration)
            self.gates[name] = define_gate(declaration, known_gates, self.global_scope)
            self.defined_gate_names.add(name)
            self.fast_path.clear_caches()

    def _select_known_gates(self, declaration: syntax.GateDeclaration) -> dict[str, GateDefinition]:
        """Return the known gates, with the `U` that makes `declaration` a standard gate, if any.

        Each definition is inferred separately, as stdgates.inc itself defines CX with Qiskit's `U`.
        """
        if self.tokens.version == 2 or "U" in self.defined_gate_names:
            return self.gates
        inferred_u = infer_u(declaration, self.gates, self.global_scope, self.expander)
        if inferred_u is get_specification_u() and not self.has_specification_u:
            raise _SpecificationUError
        return self.gates if inferred_u is None else self.gates | {"U": inferred_u}

    def _run_if_statement(self, statement: syntax.IfStatement, scope: MutableScope) -> None:
        charge_steps = self.charge_steps
        charge_steps(8)
        value = self.evaluator.evaluate_node(statement.predicate, scope, integer_division=True)
        predicate = to_condition(value, charge_steps)
        if predicate in (ALWAYS, NEVER):
            self.evaluator.budget.static_branch_count += 1
        outer_condition = self.condition
        start_index = len(self.ops)
        branches = [(predicate, statement.then_body)]
        if statement.else_body:
            branches.append((negate_condition(predicate, charge_steps), statement.else_body))
        for condition, body in branches:
            self.condition = and_conditions(outer_condition, condition, charge_steps)
            if self.condition != NEVER:
                self._run_block(body, BlockScope(scope))
        self.condition = outer_condition
        # Each op carries the condition, so no op may follow a write to the tested bits.
        tested_bits = get_condition_bits(predicate)
        if not tested_bits:
            return
        written_bits = [op.bit for op in self.ops[start_index:] if op.name != BARRIER]
        if not tested_bits.isdisjoint(written_bits[:-1]):
            self.statement_offset = statement.offset
            raise UnsupportedError("This `if` measures into a bit that it tests. Use another bit.")


def _run_reader(reader: _QasmReader, text: str, header: re.Match[str] | None) -> Circuit:
    """Read `text`, and prefix any error with its line number."""
    tokens = reader.tokens
    try:
        tokens.text = text
        tokens.move_to_offset(header.end() if header else 0)
        if header:
            tokens.expect_token(";")
        return reader.read_circuit()
    except KetlabError as error:
        offset = tokens.offset if reader.statement_offset is None else reader.statement_offset
        raise prefix_error(f"Line {tokens.get_line_number(offset)}", error) from None


def _detect_version(text: str, header: re.Match[str] | None) -> int:
    if not header:
        return 2 if "qreg" in text else 3
    major_version = header[1].split(".")[0]
    if major_version not in ("2", "3"):
        line_number = text.count("\n", 0, header.end()) + 1
        raise UnsupportedError(
            f'Line {line_number}: start with "OPENQASM 2.0;" or "OPENQASM 3.0;".'
        )
    return int(major_version)


def read_qasm(text: str, context: ExecutionContext) -> Circuit:
    """Return the circuit of the OpenQASM 2 or 3 program `text`."""
    header = _HEADER.match(text)
    # Both passes share the evaluator, and therefore one step budget.
    evaluator = ExpressionEvaluator(_detect_version(text, header), context)
    try:
        return _run_reader(_QasmReader(evaluator, context, has_specification_u=False), text, header)
    except _SpecificationUError:
        evaluator.formula_cache.clear()
    context.add_warning(
        "The program defines standard gates as the OpenQASM 3 specification does, so U(θ, φ, λ) "
        "was read with the specification's global phase: exp(iθ/2) times Qiskit's U."
    )
    return _run_reader(_QasmReader(evaluator, context, has_specification_u=True), text, header)
