"""Read QCIS, the line format of the Tianyan cloud. `Q7` is wire 7."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ketlab import validation
from ketlab.circuit import gates
from ketlab.circuit.angles import Angle, Symbol, require_numeric, require_valid_angle
from ketlab.circuit.delays import MAX_TICKS, create_delay, from_ticks
from ketlab.circuit.gates import PI, create_op
from ketlab.circuit.model import BARRIER, MAX_CLASSICAL_BITS, MEASURE, Circuit, Op, Register
from ketlab.circuit.rewrite import require_valid_angles
from ketlab.errors import (
    InvalidInputError,
    KetlabError,
    LimitExceededError,
    UnsupportedError,
    format_count,
    format_value,
    prefix_error,
    suggest_names,
)
from ketlab.formats.qasm.evaluate import ExpressionEvaluator
from ketlab.formats.qasm.lexer import NUMBER_LITERAL
from ketlab.runtime.context import ExecutionContext


class _QcisGate(NamedTuple):
    arity: int
    angle_count: int
    build_ops: Callable[..., list[Op]]  # takes the wires, then the angles


def _wrap_table_gate(gate: gates.Gate) -> _QcisGate:
    return _QcisGate(
        gate.arity,
        len(gate.params),
        lambda *args: [Op(gate.name, args[: gate.arity], args[gate.arity :])],
    )


def _build_rxy(wire: int, axis: Angle, theta: Angle) -> list[Op]:
    """Return a rotation by θ about cos(axis)·X + sin(axis)·Y."""
    return [Op("u3", (wire,), (theta, axis - PI / 2, PI / 2 - axis))]


def _build_ccz(first: int, second: int, target: int) -> list[Op]:
    return [create_op("h", target), create_op("ccx", first, second, target), create_op("h", target)]


def _build_rzx(z_wire: int, x_wire: int, theta: Angle) -> list[Op]:
    rotation = create_op("rzz", z_wire, x_wire, angle=theta)
    return [create_op("h", x_wire), rotation, create_op("h", x_wire)]


def _build_fsim(first: int, second: int, theta: Angle, phi: Angle) -> list[Op]:
    return [
        create_op("rxx", first, second, angle=theta),
        create_op("ryy", first, second, angle=theta),
        create_op("cphase", first, second, angle=-phi),
    ]


_GATES_BY_MNEMONIC: dict[str, _QcisGate] = {
    **{
        name.upper(): _wrap_table_gate(gate)
        for name, gate in gates.GATES_BY_ALIAS.items()
        if not gate.kraus
    },
    "X2P": _QcisGate(1, 0, lambda wire: [create_op("rx", wire, angle=PI / 2)]),
    "X2M": _QcisGate(1, 0, lambda wire: [create_op("rx", wire, angle=-PI / 2)]),
    "Y2P": _QcisGate(1, 0, lambda wire: [create_op("ry", wire, angle=PI / 2)]),
    "Y2M": _QcisGate(1, 0, lambda wire: [create_op("ry", wire, angle=-PI / 2)]),
    "XY": _QcisGate(1, 1, lambda wire, axis: _build_rxy(wire, axis, PI)),
    "XY2P": _QcisGate(1, 1, lambda wire, axis: _build_rxy(wire, axis, PI / 2)),
    "XY2M": _QcisGate(1, 1, lambda wire, axis: _build_rxy(wire, axis, -PI / 2)),
    "RXY": _QcisGate(1, 2, _build_rxy),
    "CCZ": _QcisGate(3, 0, _build_ccz),
    "RZX": _QcisGate(2, 1, _build_rzx),
    "FSIM": _QcisGate(2, 2, _build_fsim),
}
_PULSE_MNEMONICS = ("PLS", "PULSE", "PXY", "PZ", "PZ0", "G", "AACZ")
MNEMONICS = (*_GATES_BY_MNEMONIC, "M", "B", *_PULSE_MNEMONICS)
_RXY_ORDER_WARNING = (
    "RXY was read as `RXY qubit axis angle`, the order of Tianyan and cqlib 1. cqlib 2 writes the "
    "rotation angle first: if it wrote this QCIS, swap the two arguments."
)

_COMMENT = re.compile(r"(?://|#)[^\n]*+|/\*.*?(?:\*/|\Z)", re.DOTALL)
_QUBIT = re.compile(r"[Qq](\d{1,12})")
_COUPLER = re.compile(r"[Gg]\d+")
# Spaces that cannot separate two angles, as in `pi / 2`. `0.5 -0.2` remains two angles.
_SPACE_IN_FORMULA = re.compile(r" ?([*/]) ?| ([-+]) |(\() | (\))")


class _QcisScope(dict[str, Angle]):
    """Resolves every name but pi to a symbol."""

    def __missing__(self, name: str) -> Angle:
        if name.lower() in ("nan", "inf", "infinity") or _QUBIT.fullmatch(name):
            raise InvalidInputError(
                f"{format_value(name)} is not an angle. Qubits come first, then radians."
            )
        return PI if name.lower() in ("pi", "π") else Symbol(name)


class QcisLine(NamedTuple):
    """One instruction: its line number, upper-case mnemonic, leading qubits and other tokens."""

    line_number: int
    mnemonic: str
    qubits: tuple[int, ...]
    arguments: tuple[str, ...]

    @property
    def is_known(self) -> bool:
        """True for a gate, measurement, delay or barrier on qubits. False for a pulse."""
        if self.mnemonic in ("I", "B") and any(map(_COUPLER.fullmatch, self.arguments)):
            return False
        return self.mnemonic in _GATES_BY_MNEMONIC or self.mnemonic in ("M", "B")

    def __str__(self) -> str:
        return " ".join((self.mnemonic, *(f"Q{qubit}" for qubit in self.qubits), *self.arguments))


def split_lines(text: str, context: ExecutionContext) -> Iterator[QcisLine]:
    """Yield the instructions of `text`, unvalidated. A newline or `;` ends each."""
    code = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)
    for line_number, line in enumerate(context.iterate_with_checks(code.split("\n")), 1):
        statements = context.iterate_with_checks(line.split(";")) if ";" in line else (line,)
        for statement in statements:
            if not (tokens := statement.replace(",", " ").split()):
                continue
            qubits = []
            for token in tokens[1:]:
                if not (match := _QUBIT.fullmatch(token)):
                    break
                qubits.append(int(match[1]))
            mnemonic = tokens[0].upper()
            if mnemonic == "RXY":
                context.add_warning(_RXY_ORDER_WARNING)
            yield QcisLine(line_number, mnemonic, tuple(qubits), tuple(tokens[1 + len(qubits) :]))


def _parse_angle(text: str, evaluator: ExpressionEvaluator) -> Angle:
    if NUMBER_LITERAL.fullmatch(text):
        return require_valid_angle(float(text))
    evaluator.charge_steps(4)
    return evaluator.evaluate_formula(text.removeprefix("{").removesuffix("}"), _QcisScope())


def read_arguments(line: QcisLine, evaluator: ExpressionEvaluator) -> list[tuple[str, Angle]]:
    """Validate `line`, and return (text, value) for each of its angles, or for its duration."""
    _, mnemonic, qubits, texts = line
    evaluator.charge_steps(6 + len(qubits) + 3 * len(texts))
    if not line.is_known:
        if mnemonic in MNEMONICS:
            raise UnsupportedError(
                f"{mnemonic} is used as a pulse, which only hardware can run. Use gates."
            )
        suggestion = suggest_names(mnemonic, map(str.lower, MNEMONICS))
        raise InvalidInputError(f"{format_value(mnemonic)} is not a QCIS instruction.{suggestion}")
    if not qubits:
        raise InvalidInputError(
            f"{mnemonic} needs a qubit as its first operand, as in: {mnemonic} Q0"
        )
    validation.require_wire_list(list(qubits), mnemonic)
    if len(texts) > 1:
        joined = _SPACE_IN_FORMULA.sub(lambda match: match[match.lastindex or 0], " ".join(texts))
        texts = tuple(joined.split())
    arity, angle_count, _ = _GATES_BY_MNEMONIC.get(mnemonic, (len(qubits), 0, None))
    gates.check_arity(mnemonic, arity, len(qubits))
    if len(texts) != angle_count and (mnemonic, len(texts)) != ("I", 1):
        raise InvalidInputError(
            f"{mnemonic} takes {format_count(angle_count, 'angle')}, "
            f"but got {format_value(list(texts))}."
        )
    arguments = [(text, _parse_angle(text, evaluator)) for text in texts]
    if mnemonic == "I" and arguments:
        text, ticks = arguments[0]
        if not isinstance(ticks, float) or not 0 <= ticks < MAX_TICKS or not ticks.is_integer():
            raise InvalidInputError(
                f"I takes an integer number of 0.5 ns ticks, got {format_value(text)}. "
                "Example: I Q0 60"
            )
    return arguments


def build_line_ops(line: QcisLine, angles: Sequence[Angle]) -> list[Op]:
    """Return the ops of a validated `line` that is not a measurement."""
    if line.mnemonic == "B":
        return [Op(BARRIER, line.qubits)]
    if line.mnemonic == "I" and angles:
        return [create_delay(line.qubits[0], from_ticks(int(require_numeric(angles[0]))))]
    ops = _GATES_BY_MNEMONIC[line.mnemonic].build_ops(*line.qubits, *angles)
    return list(map(require_valid_angles, ops)) if angles else ops


def build_circuit(
    lines: Iterable[tuple[QcisLine, Sequence[Angle]]], context: ExecutionContext
) -> Circuit:
    """Return the circuit of validated `lines`, each paired with its angles."""
    ops: list[Op] = []
    registers: list[Register] = []
    measurement_counts: Counter[int] = Counter()
    for line, angles in lines:
        try:
            if line.mnemonic != "M":
                ops += build_line_ops(line, angles)
            else:
                for wire in line.qubits:
                    measurement_counts[wire] += 1
                    suffix = f"_{measurement_counts[wire]}" if measurement_counts[wire] > 1 else ""
                    ops.append(Op(MEASURE, (wire,), bit=len(registers)))
                    registers.append(Register(f"Q{wire}{suffix}", None))
            if len(registers) > MAX_CLASSICAL_BITS:
                raise LimitExceededError(
                    f"The program exceeds the limit of {MAX_CLASSICAL_BITS} measurements."
                )
            context.check_limit("max_gates", len(ops), "Gates in the circuit")
        except KetlabError as error:
            raise prefix_error(f"Line {line.line_number}", error) from None
    if not ops:
        raise InvalidInputError("The QCIS has no instructions. Write one per line, as in: H Q0")
    n_wires = max(max(op.wires) for op in ops) + 1
    context.check_limit("max_qubits", n_wires, "Wires in the circuit")
    return Circuit(n_wires, tuple(ops), tuple(registers))


def _parse_lines(text: str, context: ExecutionContext) -> Iterator[tuple[QcisLine, list[Angle]]]:
    evaluator = ExpressionEvaluator(version=2, context=context)
    for line in split_lines(text, context):
        try:
            yield line, [angle for _, angle in read_arguments(line, evaluator)]
        except KetlabError as error:
            raise prefix_error(f"Line {line.line_number}", error) from None


def read_qcis(text: str, context: ExecutionContext) -> Circuit:
    """Return the circuit of the QCIS program `text`."""
    return build_circuit(_parse_lines(text, context), context)
