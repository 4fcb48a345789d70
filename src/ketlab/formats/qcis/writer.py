"""Write QCIS in native gates. The result equals the circuit up to a global phase."""

import cmath
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from ketlab.circuit.angles import Angle, Symbolic, format_infix, iterate_symbols
from ketlab.circuit.conditions import ALWAYS
from ketlab.circuit.delays import get_duration, to_ticks
from ketlab.circuit.gates import GATES, PI, get_gate_matrix
from ketlab.circuit.model import BARRIER, MEASURE, RESET, Circuit, Op
from ketlab.errors import KetlabError, UnsupportedError, format_value
from ketlab.formats.export import decompose_for_export, join_within_limit, reject_symbols
from ketlab.formats.qcis.reader import read_qcis
from ketlab.runtime.context import ExecutionContext

_DEFAULT_IDLE_TICKS = 60
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
# Each template is formatted with the op's wires.
_TEMPLATE_BY_NAME = {
    "x": "X2P Q{0}\nX2P Q{0}",
    "y": "Y2P Q{0}\nY2P Q{0}",
    "h": f"Y2M Q{{0}}\nRZ Q{{0}} {PI!r}",
    "sx": "X2P Q{0}",
    "sxdg": "X2M Q{0}",
    "cz": "CZ Q{0} Q{1}",
    "cx": "Y2M Q{1}\nCZ Q{0} Q{1}\nY2P Q{1}",
    "cy": "X2P Q{1}\nCZ Q{0} Q{1}\nX2M Q{1}",
    MEASURE: "M Q{0}",
}
# A rotation about X or Y is an RZ between two π/2 rotations about the other of those axes.
_BASIS_CHANGES = {"rx": ("Y2M", "Y2P"), "ry": ("X2P", "X2M")}
_SUPPORTED_NAMES = {
    *_TEMPLATE_BY_NAME,
    *_BASIS_CHANGES,
    "i",
    *(gate.name for gate in GATES.values() if gate.axes == "z"),
}


def _wrap_angle(angle: float) -> float:
    """Return the equivalent angle in [-π, π]."""
    return angle if abs(angle) <= PI else math.atan2(math.sin(angle), math.cos(angle))


def format_fixed_point(value: float) -> str:
    """Return `value` with every digit and no exponent, which Tianyan is not known to accept."""
    digits = repr(value)
    return format(Decimal(digits), "f") if "e" in digits else digits


def _format_rz(wire: int, angle: Angle) -> str:
    if isinstance(angle, Symbolic):  # a space would start another angle
        return f"RZ Q{wire} {format_infix(angle, format_fixed_point, str).replace(' ', '')}"
    return f"RZ Q{wire} {format_fixed_point(_wrap_angle(angle))}"


def _format_op(op: Op) -> Iterator[str]:
    name = op.name
    wire = op.wires[0]
    if name in _TEMPLATE_BY_NAME:
        yield _TEMPLATE_BY_NAME[name].format(*op.wires)
    elif name == BARRIER:
        yield "B " + " ".join(f"Q{wire}" for wire in op.wires)
    elif name == "i":
        duration = get_duration(op)
        ticks = to_ticks(duration) if duration else _DEFAULT_IDLE_TICKS
        if ticks is None:
            raise UnsupportedError(
                f"QCIS cannot represent a delay of {duration}. Use a multiple of 0.5 ns."
            )
        if ticks:  # Tianyan rejects a delay of 0 ticks
            yield f"I Q{wire} {ticks}"
    elif name not in _BASIS_CHANGES:  # a diagonal gate
        phase = op.params[0] if op.params else cmath.phase(get_gate_matrix(name)[3])
        yield _format_rz(wire, phase)
    elif (angle := op.params[0]) in (PI / 2, -PI / 2):
        axis = name[1].upper()
        sign = "P" if angle == PI / 2 else "M"
        yield f"{axis}2{sign} Q{wire}"
    else:
        before, after = _BASIS_CHANGES[name]
        yield f"{before} Q{wire}\n{_format_rz(wire, angle)}\n{after} Q{wire}"


def _sort_final_measurements(circuit: Circuit) -> list[Op]:
    """Return the ops with measurements in bit order: a result's columns follow the M lines."""
    body, final_measurements = circuit.split_final_measurements()
    last_measurement_by_bit = {op.bit: op for op in final_measurements}
    ops = body + sorted(last_measurement_by_bit.values(), key=lambda op: op.bit or 0)
    bits = [op.bit for op in ops if op.bit is not None]
    if bits != sorted(set(bits)):
        raise UnsupportedError(
            "QCIS orders results by its M lines, so mid-circuit measurements must write their "
            "bits once each and in order. Reorder the bits, or export OpenQASM."
        )
    return ops


def find_symbol_export_problem(circuit: Circuit, context: ExecutionContext) -> str | None:
    """Return why the symbols of `circuit` would not round-trip through QCIS, or None."""
    ops = [op for op in circuit.ops if op.is_symbolic]
    names = {name for op in ops for angle in op.params for name in iterate_symbols(angle)}
    invalid_names = {name for name in names if not _IDENTIFIER.fullmatch(name)}
    if ops and not invalid_names:
        try:
            invalid_names = names - set(read_qcis(write_native_ops(ops, context), context).symbols)
        except KetlabError:
            context.check_deadline()
            return "a symbol is named like a qubit or a number, or an angle's formula is too long"
    if invalid_names:
        return f"the symbols {format_value(sorted(invalid_names))} are not valid QCIS names"
    return None


def write_qcis(circuit: Circuit, context: ExecutionContext, *, keep_symbols: bool = False) -> str:
    """Return `circuit` in QCIS.

    Set `keep_symbols` only if `find_symbol_export_problem` returns None. Tianyan runs no symbols.
    """
    if not keep_symbols:
        reject_symbols(circuit, "QCIS")
    for index, op in enumerate(circuit.ops):
        if op.condition != ALWAYS or (
            op.name == RESET and index not in circuit.initial_reset_indices
        ):
            feature = "reset" if op.name == RESET else "classical conditions"
            raise UnsupportedError(
                f"Instruction {index}: QCIS has no {feature}. Export OpenQASM instead."
            )
    ops = [op for op in _sort_final_measurements(circuit) if op.name != RESET]
    return write_native_ops(ops, context)


def write_native_ops(ops: Sequence[Op], context: ExecutionContext) -> str:
    """Return `ops` in native QCIS instructions, in order. They must have no reset or condition."""
    supported_ops = decompose_for_export(
        ops, "QCIS", lambda op: op.name in _SUPPORTED_NAMES, context
    )
    lines = (line for op in supported_ops for line in _format_op(op))
    return join_within_limit(lines, "QCIS", context)
