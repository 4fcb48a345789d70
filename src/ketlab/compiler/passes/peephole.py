"""Cancel, merge and fuse gates. The result equals the source up to a global phase.

No gate moves across a measurement, reset, barrier, channel or conditional instruction on its wires.
"""

from collections.abc import Iterable, Sequence

from ketlab.circuit.angles import (
    Angle,
    cancel_symbols,
    is_within_limits,
    require_numeric,
    to_linear_form,
)
from ketlab.circuit.conditions import ALWAYS
from ketlab.circuit.delays import get_duration
from ketlab.circuit.gates import GATES
from ketlab.circuit.model import Circuit, Op
from ketlab.compiler.passes.single_qubit_synthesis import (
    FIXED_ROTATION_ANGLES,
    fuse_gates,
    is_period_multiple,
    synthesize_rotation,
)
from ketlab.runtime.context import ExecutionContext

_MAX_LOOKBACK_OPS = 24  # on each wire
_MAX_SUMMAND_RADIANS = 1e4  # above it, a sum would round away digits of the smaller angle


def _is_optimizable(op: Op) -> bool:
    """Return True for an unconditional, unitary gate of the gate table that is not a delay."""
    is_delay = op.extras is not None and get_duration(op) is not None
    return op.name in GATES and op.kraus is None and op.condition == ALWAYS and not is_delay


def _is_identity(op: Op) -> bool:
    if op.name == "i":
        return True
    if op.name == "u3" and not op.is_symbolic:
        return is_period_multiple(op.params[0]) and not fuse_gates([op])
    period = GATES[op.name].period
    return period is not None and is_period_multiple(cancel_symbols(op.params[0]), period)


def _commutes_on_wire(op: Op, other: Op, wire: int) -> bool:
    """Return True if both commute with the same Pauli on `wire`. `op` must be optimizable."""
    axis = GATES[op.name].axes[op.wires.index(wire)]
    return (
        axis != "."
        and _is_optimizable(other)
        and axis == GATES[other.name].axes[other.wires.index(wire)]
    )


def _has_same_wires(op: Op, other: Op) -> bool:
    """Return True if the wires are equal, up to exchanging the symmetric wires of `op`."""
    if op.wires == other.wires:
        return True
    symmetric_slice = GATES[op.name].symmetric_wires
    if symmetric_slice is None:
        return False
    exchanged_wires = list(op.wires)
    exchanged_wires[symmetric_slice] = op.wires[symmetric_slice][::-1]
    return tuple(exchanged_wires) == other.wires


def _get_rotation_angle(op: Op) -> Angle | None:
    return op.params[0] if GATES[op.name].period else FIXED_ROTATION_ANGLES.get(op.name)


def _merge_gates(first: Op, second: Op, keep_gate_set: bool) -> list[Op] | None:
    """Return at most one gate equal to two consecutive gates, or None if they do not merge."""
    if not _has_same_wires(first, second):
        return None
    first_gate = GATES[first.name]
    second_gate = GATES[second.name]
    if first_gate.inverse == second_gate.name:
        return []
    first_angle = _get_rotation_angle(first)
    second_angle = _get_rotation_angle(second)
    if first_angle is None or second_angle is None:
        return None
    is_same_rotation = first_gate is second_gate and first_gate.period
    has_same_axis = first_gate.arity == 1 and first_gate.axes == second_gate.axes
    if not (is_same_rotation or (has_same_axis and not keep_gate_set)):
        return None
    total_angle = cancel_symbols(first_angle + second_angle)
    if total_angle != 0 and any(
        abs(to_linear_form(angle).get(None, 0)) > _MAX_SUMMAND_RADIANS
        for angle in (first_angle, second_angle)
    ):
        return None
    if not (first_gate.period or second_gate.period):
        return synthesize_rotation(first_gate.axes, require_numeric(total_angle), first.wires)
    if not is_within_limits(total_angle):
        return None
    merged = Op(first.name if first_gate.period else second.name, first.wires, (total_angle,))
    return [] if _is_identity(merged) else [merged]


class _PeepholePass:
    """Takes instructions in order, and simplifies each against the earlier ones on its wires."""

    def __init__(self, n_wires: int, keep_gate_set: bool) -> None:
        self._keep_gate_set = keep_gate_set
        self.ops: dict[int, Op] = {}  # by position
        self._positions_by_wire: list[list[int]] = [[] for _ in range(n_wires)]
        self._next_position = 0

    def _append_op(self, op: Op) -> None:
        self.ops[self._next_position] = op
        for wire in op.wires:
            self._positions_by_wire[wire].append(self._next_position)
        self._next_position += 1

    def _remove_op(self, position: int) -> None:
        for wire in self.ops.pop(position).wires:
            positions = self._positions_by_wire[wire]
            del positions[positions.index(position, -_MAX_LOOKBACK_OPS)]

    def _replace_op(self, position: int, replacement: Sequence[Op]) -> None:
        """Replace the instruction at `position` with zero or one gate on the same wires."""
        if replacement:
            self.ops[position] = replacement[0]
        else:
            self._remove_op(position)

    def _commutes_back_to(self, op: Op, target_position: int, wire: int) -> bool:
        """Return True if `op` commutes with everything on `wire` after `target_position`."""
        for position in self._positions_by_wire[wire][: -_MAX_LOOKBACK_OPS - 1 : -1]:
            if position == target_position:
                return True
            if not _commutes_on_wire(op, self.ops[position], wire):
                return False
        return False

    def _try_merge(self, op: Op) -> bool:
        """Merge `op` into an earlier gate that it commutes back to. Return True on success."""
        first_wire = op.wires[0]
        for position in self._positions_by_wire[first_wire][: -_MAX_LOOKBACK_OPS - 1 : -1]:
            earlier_op = self.ops[position]
            if len(earlier_op.wires) == len(op.wires) and _is_optimizable(earlier_op):
                replacement = _merge_gates(earlier_op, op, self._keep_gate_set)
                if replacement is not None and all(
                    self._commutes_back_to(op, position, wire) for wire in op.wires[1:]
                ):
                    self._replace_op(position, replacement)
                    return True
            if not _commutes_on_wire(op, earlier_op, first_wire):
                break
        return False

    def _try_absorb_hadamard(self, wire: int) -> bool:
        """Absorb an h on `wire` by h · cx · h = cz or h · cz · h = cx. Return True on success."""
        positions = self._positions_by_wire[wire]
        if len(positions) < 2:
            return False
        hadamard = self.ops[positions[-2]]
        controlled = self.ops[positions[-1]]
        is_target = controlled.name == "cz" or (
            controlled.name == "cx" and controlled.wires[-1] == wire
        )
        if hadamard.name != "h" or not is_target:
            return False
        if not (_is_optimizable(hadamard) and _is_optimizable(controlled)):
            return False
        control = controlled.wires[1] if controlled.wires[0] == wire else controlled.wires[0]
        conjugated_name = "cx" if controlled.name == "cz" else "cz"
        self.ops[positions[-1]] = Op(conjugated_name, (control, wire))
        self._remove_op(positions[-2])
        return True

    def fuse_trailing_run(self, wire: int) -> None:
        """Fuse the run of numeric single-qubit gates at the end of `wire`."""
        if self._keep_gate_set:
            return
        positions = self._positions_by_wire[wire]
        run_length = 0
        for position in reversed(positions):
            op = self.ops[position]
            if len(op.wires) > 1 or not _is_optimizable(op) or (op.params and op.is_symbolic):
                break
            run_length += 1
        if run_length < 2:
            return
        run = [self.ops[position] for position in positions[-run_length:]]
        replacement = fuse_gates(run)
        # Two simple gates are more readable than one u3, and cost no more on hardware.
        is_u3 = replacement and replacement[0].name == "u3"
        if run_length == 2 and is_u3 and all(len(op.params) < 2 for op in run):
            return
        for _ in range(run_length - 1):
            self._remove_op(positions[-1])
        self._replace_op(positions[-1], replacement)

    def add_op(self, op: Op) -> None:
        """Drop, merge or append the next instruction."""
        is_optimizable = _is_optimizable(op)
        if is_optimizable and _is_identity(op):
            return
        if len(op.wires) > 1 or not is_optimizable or (op.params and op.is_symbolic):
            for wire in op.wires:
                self.fuse_trailing_run(wire)
        if is_optimizable:
            if self._try_merge(op):
                return
            can_absorb = op.name == "h" and not self._keep_gate_set
            if can_absorb and self._try_absorb_hadamard(op.wires[0]):
                return
        self._append_op(op)


def simplify_ops(
    ops: Iterable[Op], n_wires: int, context: ExecutionContext, *, keep_gate_set: bool
) -> list[Op]:
    """Apply the peephole rules until a fixed point. `keep_gate_set` forbids new gate types."""
    current_ops = list(ops)
    while True:
        peephole = _PeepholePass(n_wires, keep_gate_set)
        for op in context.iterate_with_checks(current_ops):
            peephole.add_op(op)
        for wire in range(n_wires):
            peephole.fuse_trailing_run(wire)
        if len(peephole.ops) == len(current_ops):  # every rule removes a gate
            return current_ops
        current_ops = list(peephole.ops.values())


def optimize_circuit(
    circuit: Circuit, context: ExecutionContext, *, keep_gate_set: bool = False
) -> Circuit:
    """Return `circuit` with `simplify_ops` applied, or the same object if no rule applies."""
    ops = simplify_ops(circuit.ops, circuit.n_wires, context, keep_gate_set=keep_gate_set)
    return circuit if len(ops) == len(circuit.ops) else circuit.with_ops(ops).with_unknown_phase()
