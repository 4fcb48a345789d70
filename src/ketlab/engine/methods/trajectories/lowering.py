"""Lower a noisy or dynamic circuit once, into stages that all shots share.

Shots differ only in their angles. A Pauli error is tracked in a frame and never applied: it negates
each later rotation that it anticommutes with, and flips the final measured bits. A conditional gate
becomes rotations whose angles are 0 where its condition is false. A stage ends at a measurement,
or once enough shots have had an error that they should stop sharing a state.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ketlab.circuit.conditions import ALWAYS, Condition, and_conditions
from ketlab.circuit.gates import PI, Matrix2x2, compute_euler_angles, create_op
from ketlab.circuit.model import MEASURE, RESET, Op
from ketlab.circuit.rewrite import decompose_until
from ketlab.engine.dense.lowering import FLIPPED_BIT, RotationProgram
from ketlab.engine.noise.channels import PAULI_GENERATORS, get_channel_strength
from ketlab.engine.noise.models import AMPLITUDE_DAMPING, DEPOLARIZING
from ketlab.runtime.context import ExecutionContext

# An item is one rotation or scaling of the program. Every stage starts with these two scalings.
COLLAPSE_ITEM = 0  # projects onto the outcome of the previous stage's measurement
NORMALIZATION_ITEM = 1
# Expected errors per shot. A later stage may have as many as all the stages before it.
_FIRST_STAGE_ERRORS = 0.25
_MAX_STAGE_ERRORS = 8.0  # bounds the memory for sampling them
_MAX_STAGE_JUMPS = 0.25  # at this value, about a fifth of a stage's shots are rejected and rerun
_TOLERANCE_RADIANS = 1e-15


class ErrorLocation(NamedTuple):
    """A possible error: a product of `generators`, or a quantum jump from |1⟩ to |0⟩."""

    item_index: int  # of the next item, counted from the start of the stage
    probability: float
    generators: list[tuple[int, int]]  # (x, z) masks
    is_jump: bool
    condition: Condition


class StageMeasurement(NamedTuple):
    """The measurement that ends a stage. Its true outcome also goes to bit ~wire, for a reset."""

    z_mask: int
    op: Op


@dataclass
class Stage:
    """The items of a StagedProgram from `start` to `end`, with their errors and conditions."""

    start: int
    end: int = 0
    error_locations: list[ErrorLocation] = field(default_factory=list)
    conditional_items: list[tuple[slice, Condition]] = field(default_factory=list)
    measurement: StageMeasurement | None = None
    expected_errors: float = 0.0  # per shot
    expected_jumps: float = 0.0  # included in `expected_errors`


class StagedProgram(RotationProgram):
    """A RotationProgram that also accepts measurements, resets, channels and conditions."""

    def __init__(self, n_wires: int) -> None:
        super().__init__(n_wires)
        self.stages: list[Stage] = []
        self._earlier_expected_errors = 0.0
        self._measured_wires: set[int] = set()  # with no op since their measurement
        self._is_in_conditional = False
        self._start_stage(0)

    @property
    def _stage_item_count(self) -> int:
        return len(self.x_masks) - self.stages[-1].start

    def _start_stage(self, collapse_z_mask: int) -> None:
        if self.stages:
            self.stages[-1].end = len(self.x_masks)
            self._earlier_expected_errors += self.stages[-1].expected_errors
        self.stages.append(Stage(len(self.x_masks)))
        self._emit_scaling(collapse_z_mask, 1.0)
        self.scale_all(1.0)

    def append_instruction(self, op: Op) -> None:
        """Lower a named gate, a standard channel, a measurement or a reset."""
        stage = self.stages[-1]
        max_errors = min(max(_FIRST_STAGE_ERRORS, self._earlier_expected_errors), _MAX_STAGE_ERRORS)
        if stage.expected_jumps > _MAX_STAGE_JUMPS or stage.expected_errors > max_errors:
            self._start_stage(0)
        if op.name == MEASURE:
            self._append_measurement(op)
            return
        if op.name == RESET:
            self._append_reset(op)
        elif op.name == AMPLITUDE_DAMPING:
            self._append_damping(op.wires[0], get_channel_strength(op), op.condition)
        elif op.kraus is not None:
            self._append_pauli_channel(op)
        elif op.condition != ALWAYS:
            self._append_conditional_gate(op._replace(condition=ALWAYS), op.condition)
        else:
            self.append_op(op)
        self._measured_wires.difference_update(op.wires)

    def flush_pending_gates(self) -> None:
        """Emit all pending gates, and close the last stage."""
        super().flush_pending_gates()
        self.stages[-1].end = len(self.x_masks)

    def _append_measurement(self, op: Op) -> None:
        z_mask = self._get_parity_mask(op.wires)
        self.stages[-1].measurement = StageMeasurement(z_mask, op)
        self._start_stage(z_mask)
        if op.condition == ALWAYS:
            self._measured_wires.update(op.wires)

    def _append_reset(self, op: Op) -> None:
        wire = op.wires[0]
        if wire not in self._measured_wires:
            self._append_measurement(op._replace(params=(0.0, 0.0)))
        outcome_is_one = (((~wire, 1),),)
        flip = create_op("ry", wire, angle=PI)
        self._append_conditional_gate(flip, and_conditions(op.condition, outcome_is_one))

    def _add_error_location(
        self,
        probability: float,
        generators: list[tuple[int, int]],
        condition: Condition,
        *,
        is_jump: bool,
    ) -> None:
        stage = self.stages[-1]
        stage.error_locations.append(
            ErrorLocation(self._stage_item_count, probability, generators, is_jump, condition)
        )
        stage.expected_errors += probability
        if is_jump:
            stage.expected_jumps += probability

    def _append_pauli_channel(self, op: Op) -> None:
        letters = PAULI_GENERATORS[op.name]
        generators = []
        for wire in op.wires:
            if op.name != DEPOLARIZING:  # which commutes with every gate on its wires
                self._flush_pending_gate(wire, for_control=letters == "Z")
            if "X" in letters:
                generators.append((self.get_flip_mask(wire), 0))
            if "Z" in letters:
                generators.append((0, self.frame.z[wire] & ~FLIPPED_BIT))
        self._add_error_location(get_channel_strength(op), generators, op.condition, is_jump=False)

    def _append_damping(self, wire: int, gamma: float, condition: Condition) -> None:
        """Propose a jump at odds of `gamma` to 1. The executor accepts shots by their norm."""
        self._flush_pending_gate(wire, for_control=True)
        flip_mask = self.get_flip_mask(wire)
        start = self._stage_item_count
        self._emit_scaling(self.frame.z[wire], math.sqrt(1 - gamma))
        self._add_error_location(gamma / (1 + gamma), [(flip_mask, 0)], condition, is_jump=True)
        if condition != ALWAYS:
            self._mark_conditional(start, condition)

    def _append_conditional_gate(self, op: Op, condition: Condition) -> None:
        for wire in op.wires:
            self._flush_pending_gate(wire)
        start = self._stage_item_count
        self._is_in_conditional = True
        self.append_op(op)
        self._is_in_conditional = False
        self._mark_conditional(start, condition)

    def _mark_conditional(self, start: int, condition: Condition) -> None:
        """Make the stage's items from `start` onwards depend on `condition`."""
        self.stages[-1].conditional_items.append((slice(start, self._stage_item_count), condition))

    # A conditional gate can neither stay pending nor change the parity frame, so these overrides
    # lower all of it to rotations.

    def _merge_pending_gate(self, wire: int, matrix: Matrix2x2) -> None:
        if not self._is_in_conditional:
            super()._merge_pending_gate(wire, matrix)
            return
        _, phi, theta, lam = compute_euler_angles(matrix)
        self._emit_phase(self.frame.z[wire], lam)
        if theta > _TOLERANCE_RADIANS:
            self._emit_rotation(wire, theta)
        self._emit_phase(self.frame.z[wire], phi)

    def _apply_cx(self, control: int, target: int) -> None:
        if not self._is_in_conditional:
            super()._apply_cx(control, target)
            return
        self._emit_controlled_phase((control, target), PI)  # X = ry(π) · Z
        self.rotate_conditionally(control, 1, target, PI)

    def _apply_swap(self, wire_a: int, wire_b: int) -> None:
        if not self._is_in_conditional:
            super()._apply_swap(wire_a, wire_b)
            return
        self._apply_cx(wire_a, wire_b)
        self._apply_cx(wire_b, wire_a)
        self._apply_cx(wire_a, wire_b)


def lower_to_stages(ops: Sequence[Op], n_wires: int, context: ExecutionContext) -> StagedProgram:
    """Return the StagedProgram of `ops`, whose channels must be standard ones."""
    program = StagedProgram(n_wires)
    named_ops = decompose_until(ops, lambda op: op.matrix is None, context)
    for op in context.iterate_with_checks(named_ops):
        program.append_instruction(op)
    program.flush_pending_gates()
    return program
