"""Translate gates to the native set, with the minimum pulse count.

A pulse is a ±π/2 rotation about X or Y. rz is virtual, and costs no pulse.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ketlab.circuit.angles import require_numeric
from ketlab.circuit.gates import (
    GATES,
    PI,
    Matrix2x2,
    compute_euler_angles,
    create_op,
    get_gate_matrix,
    multiply_2x2,
)
from ketlab.circuit.model import MEASURE, Op
from ketlab.circuit.rewrite import decompose_until
from ketlab.runtime.context import ExecutionContext

_TOLERANCE = 1e-10
_X = get_gate_matrix("x")
_Z = get_gate_matrix("z")
# Entry k is ry(π/2) between rz(-k·π/2) and rz(k·π/2).
_PULSES = (("ry", PI / 2), ("rx", PI / 2), ("ry", -PI / 2), ("rx", -PI / 2))
_BASIS_GATES = ("cz", "rz", "ry", "phase")


@dataclass
class _SingleQubitRun:
    """The product of consecutive numeric gates on one wire."""

    matrix: Matrix2x2 = (1, 0, 0, 1)

    @property
    def is_antidiagonal(self) -> bool:
        return abs(self.matrix[0]) < _TOLERANCE


@dataclass
class _RunBoundary:
    """An instruction that ends one run and starts another on each of its wires."""

    op: Op
    runs_before: list[_SingleQubitRun]
    runs_after: list[_SingleQubitRun]

    def propagate_x(self, operand: int, *, forward: bool) -> None:
        """Move the X of an antidiagonal run on `op.wires[operand]` across a cz or an rz."""
        source_runs = self.runs_before if forward else self.runs_after
        if not source_runs[operand].is_antidiagonal:
            return
        if self.op.name == "cz":
            other_run = self.runs_after[1 - operand]
            other_run.matrix = multiply_2x2(other_run.matrix, _Z)
        elif self.op.name == "rz":
            self.op = self.op._replace(params=(-self.op.params[0],))
        else:
            return
        self.runs_before[operand].matrix = multiply_2x2(_X, self.runs_before[operand].matrix)
        self.runs_after[operand].matrix = multiply_2x2(self.runs_after[operand].matrix, _X)


def _is_numeric_single_qubit_gate(op: Op) -> bool:
    gate = GATES.get(op.name)
    if not (gate and gate.build_matrix):
        return False
    is_delay = op.name == "i" and op.extras
    return not (op.is_symbolic or is_delay)


def _emit_rz(wire: int, angle: float) -> Iterator[Op]:
    """Yield an rz, unless `angle` is a multiple of 2π."""
    angle = math.remainder(angle, 2 * PI)
    if abs(angle) > _TOLERANCE:
        yield create_op("rz", wire, angle=angle)


def _append_pulses(wire: int, matrix: Matrix2x2, phase: float, native_ops: list[Op]) -> float:
    """Append matrix · rz(phase) to `native_ops`, except a trailing rz. Return that rz's angle."""
    _, phi, theta, lam = compute_euler_angles(matrix)  # rz(phi) · ry(theta) · rz(lam)
    phase += lam
    if theta < _TOLERANCE:
        return phase + phi
    # Unless θ = π/2, ry(θ) is two pulses with rz(θ) between them.
    is_single_pulse = abs(theta - PI / 2) < _TOLERANCE
    phase_offsets = (0.0,) if is_single_pulse else (PI / 2, theta - PI)
    for offset in phase_offsets:
        quadrant = round((phase + offset) / (PI / 2))
        native_ops += _emit_rz(wire, phase + offset - quadrant * PI / 2)
        name, angle = _PULSES[quadrant % 4]
        native_ops.append(create_op(name, wire, angle=angle))
        phase = quadrant * PI / 2
    return phase + phi + (0 if is_single_pulse else PI / 2)


def _lower_ops(ops: Iterable[Op], context: ExecutionContext) -> Iterator[Op]:
    """Yield `ops` with the gates as cz, numeric single-qubit gates and symbolic rz."""

    def is_basis_gate(op: Op) -> bool:
        return op.name in _BASIS_GATES or _is_numeric_single_qubit_gate(op)

    for op in decompose_until(ops, is_basis_gate, context):
        if op.name == "cx":
            yield create_op("h", op.wires[1])
            yield create_op("cz", *op.wires)
            yield create_op("h", op.wires[1])
        elif not op.is_symbolic:
            yield op
        elif op.name == "ry":
            yield create_op("sx", *op.wires)
            yield create_op("rz", *op.wires, angle=op.params[0])
            yield create_op("sxdg", *op.wires)
        else:
            yield create_op("rz", *op.wires, angle=op.params[0])


def synthesize_pulses(
    ops: Sequence[Op], context: ExecutionContext
) -> tuple[list[Op], dict[int, float]]:
    """Return native gates and, by wire, the angle of a trailing rz that they omit."""
    runs: dict[int, _SingleQubitRun] = defaultdict(_SingleQubitRun)
    boundaries = []
    for op in context.iterate_with_checks(_lower_ops(ops, context)):
        if _is_numeric_single_qubit_gate(op):
            run = runs[op.wires[0]]
            matrix = get_gate_matrix(op.name, *map(require_numeric, op.params))
            run.matrix = multiply_2x2(matrix, run.matrix)
        else:
            runs_before = [runs[wire] for wire in op.wires]
            runs_after = [_SingleQubitRun() for _ in op.wires]
            boundaries.append(_RunBoundary(op, runs_before, runs_after))
            runs.update(zip(op.wires, runs_after, strict=True))

    # An isolated X costs two pulses, but none in a run that already has a pulse.
    for forward in (True, False):
        ordered_boundaries = boundaries if forward else reversed(boundaries)
        for boundary in context.iterate_with_checks(ordered_boundaries):
            for operand in range(len(boundary.runs_before)):
                boundary.propagate_x(operand, forward=forward)

    native_ops: list[Op] = []
    phases: dict[int, float] = defaultdict(float)
    for boundary in context.iterate_with_checks(boundaries):
        for wire, run in zip(boundary.op.wires, boundary.runs_before, strict=True):
            phases[wire] = _append_pulses(wire, run.matrix, phases[wire], native_ops)
            if boundary.op.name == MEASURE:
                phases[wire] = 0
        native_ops.append(boundary.op)
    trailing_phases = {}
    for wire in sorted(runs):
        trailing_phases[wire] = _append_pulses(wire, runs[wire].matrix, phases[wire], native_ops)
    return native_ops, trailing_phases


def create_phase_gates(phases: Iterable[tuple[int, float]]) -> list[Op]:
    """Return an rz for each (wire, angle) whose angle is not a multiple of 2π."""
    return [op for wire, angle in phases for op in _emit_rz(wire, angle)]


def minimize_pulses(
    ops: Sequence[Op], context: ExecutionContext, *, measured: Collection[int] = ()
) -> list[Op]:
    """Return native gates equal to `ops` up to a global phase and an rz on each `measured` wire."""
    native_ops, trailing_phases = synthesize_pulses(ops, context)
    return native_ops + create_phase_gates(
        (wire, angle) for wire, angle in trailing_phases.items() if wire not in measured
    )
