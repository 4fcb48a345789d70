"""The router's input and output types, and the commutation-aware dependencies between steps."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Axis: TypeAlias = tuple[float, float, float]  # a unit vector on the Bloch sphere

WINDOW_SIZE = 62  # two-qubit steps that the router considers, from the earliest unexecuted one
_WINDOW_MASK = (1 << WINDOW_SIZE) - 1


def are_parallel(a: Axis | None, b: Axis | None, tolerance: float = 0.0) -> bool:
    """Return True if both axes exist and their cross product is zero within `tolerance`."""
    if a is None or b is None:
        return False
    cross_product = a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
    return max(map(abs, cross_product)) < max(tolerance, 1e-11)


class RoutingStep(NamedTuple):
    """An instruction, reduced to the data that the router needs."""

    operands: tuple[int, ...]  # its wires, then any classical bits
    axes: Sequence[Axis | None]  # steps with parallel axes on an operand commute on it
    cz_count: int = 0  # nonzero for a two-qubit step, which needs a coupler
    swap_cz_count: int = 3  # additional CZ gates to swap its wires immediately after it


class PlacedStep(NamedTuple):
    """A step on physical qubits. With `has_swap`, a swap of those qubits follows it."""

    step_index: int | None  # None for a standalone swap
    qubits: tuple[int, ...]
    has_swap: bool = False


@dataclass(frozen=True, eq=False)
class RoutingTask:
    """A circuit to lay out and route."""

    steps: Sequence[RoutingStep]
    n_wires: int
    active_wires: Collection[int]  # each must be assigned a qubit
    measured_wires: Collection[int]  # their readout errors are part of the cost

    def count_cz_gates(self, placed_step: PlacedStep) -> int:
        """Return the CZ count of `placed_step`, including its swap."""
        if placed_step.step_index is None:
            return 3
        step = self.steps[placed_step.step_index]
        if placed_step.has_swap:
            return step.cz_count + step.swap_cz_count
        return step.cz_count


@dataclass(frozen=True)
class RoutingResult:
    """The routing of the cheapest candidate task. Layouts map wires to qubits."""

    task_index: int
    placed_steps: list[PlacedStep]
    initial_layout: dict[int, int]
    final_layout: dict[int, int]
    timed_out: bool


class DependencyGraph:
    """Partitions the steps on each operand into consecutive groups that commute on it.

    A step depends on every step in the earlier groups of its operands.
    """

    def __init__(self, steps: Sequence[RoutingStep]) -> None:
        self.steps = steps
        self.commutation_groups: dict[int, list[list[int]]] = defaultdict(list)  # by operand
        self._group_indices: list[list[int]] = []  # by step, one for each of its operands
        self._layers: list[int] = []  # by step, its two-qubit depth
        group_axes: dict[int, Axis | None] = {}
        depths: dict[int, int] = defaultdict(int)
        groups = self.commutation_groups
        for step_index, (operands, axes, cz_count, _) in enumerate(steps):
            layer = max(depths[operand] for operand in operands)
            if cz_count:
                layer += 1
            for operand, axis in zip(operands, axes, strict=True):
                if not are_parallel(axis, group_axes.get(operand)):
                    groups[operand].append([])
                    group_axes[operand] = axis
                groups[operand][-1].append(step_index)
                depths[operand] = layer
            self._group_indices.append([len(groups[operand]) - 1 for operand in operands])
            self._layers.append(layer)

    def sort_steps(self, *, by_layer: bool) -> list[int]:
        """Return all step indices, in as-soon-as-possible order if `by_layer`, else as written."""
        indices = range(len(self.steps))
        return sorted(indices, key=self._layers.__getitem__) if by_layer else list(indices)

    def compute_dependency_masks(self, step_order: Sequence[int]) -> NDArray[np.int64]:
        """Return, for each two-qubit step, a bit mask of the two-qubit steps that it depends on.

        `step_order` is a result of `sort_steps`, or its reverse. Bit WINDOW_SIZE - d is the
        two-qubit step d positions earlier in that order.
        """
        masks: list[int] = []
        # By operand: its current group, the mask of the steps before that group, the mask that
        # also includes the group, and len(masks) when the two were computed.
        operand_states: dict[int, tuple[int, int, int, int]] = {}
        for step_index in step_order:
            step = self.steps[step_index]
            dependency_mask = 0
            updates = []
            for operand, group in zip(step.operands, self._group_indices[step_index], strict=True):
                operand_state = operand_states.get(operand, (-1, 0, 0, 0))
                previous_group, exclusive_mask, inclusive_mask, mask_count = operand_state
                shift = len(masks) - mask_count
                exclusive_mask >>= shift
                inclusive_mask >>= shift
                if group != previous_group:
                    exclusive_mask = inclusive_mask
                dependency_mask |= exclusive_mask
                updates.append((operand, group, exclusive_mask, inclusive_mask))
            step_mask = dependency_mask
            if step.cz_count:
                step_mask |= 1 << WINDOW_SIZE
            for operand, group, exclusive_mask, inclusive_mask in updates:
                inclusive_mask |= step_mask
                operand_states[operand] = group, exclusive_mask, inclusive_mask, len(masks)
            if step.cz_count:
                masks.append(dependency_mask & _WINDOW_MASK)
        return np.array(masks, np.int64)


class ReadyQueue:
    """Yields each step that needs no coupler as soon as its dependencies have executed."""

    def __init__(self, dependencies: DependencyGraph) -> None:
        self._steps = dependencies.steps
        self._groups = {
            operand: iter(groups) for operand, groups in dependencies.commutation_groups.items()
        }
        # By operand, the unexecuted steps of its current group.
        self._pending_counts = dict.fromkeys(self._groups, 1)
        self._blocked_operand_counts = [len(step.operands) for step in dependencies.steps]

    def release_initial_steps(self) -> Iterator[int]:
        """Yield the indices of the steps that depend on no two-qubit step."""
        return self._advance_operands(list(self._groups))

    def release_successors(self, step_index: int) -> Iterator[int]:
        """Mark the two-qubit step `step_index` as executed, and yield the steps it unblocks."""
        return self._advance_operands(list(self._steps[step_index].operands))

    def _advance_operands(self, worklist: list[int]) -> Iterator[int]:
        for operand in worklist:
            self._pending_counts[operand] -= 1
            if self._pending_counts[operand]:
                continue
            group = next(self._groups[operand], [])
            self._pending_counts[operand] = len(group)
            for index in group:
                self._blocked_operand_counts[index] -= 1
                if not (self._blocked_operand_counts[index] or self._steps[index].cz_count):
                    yield index
                    worklist.extend(self._steps[index].operands)
