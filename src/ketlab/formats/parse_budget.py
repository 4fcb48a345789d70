"""Bound the work of reading a circuit, so that no input text takes long to read.

Each reader charges steps in proportion to its run time: one step is under 1 µs.
"""

from collections.abc import Iterator, Sequence, Sized
from typing import TypeVar

from ketlab.errors import LimitExceededError
from ketlab.runtime.context import ExecutionContext

T = TypeVar("T")

_STEPS_PER_GATE = 15
_MIN_BUDGET_GATES = 200_000  # a lower max_gates does not reduce the budget
_CHECK_INTERVAL_STEPS = 4000
# A loop's cost is extrapolated once it has been constant for this many iterations and steps.
_MIN_CONSTANT_COST_ITERATIONS = 3
_MIN_CONSTANT_COST_STEPS = 300_000


class StepBudget:
    """The steps that reading one circuit may take."""

    def __init__(self, context: ExecutionContext) -> None:
        self._context = context
        self._max_steps = _STEPS_PER_GATE * max(context.settings.max_gates, _MIN_BUDGET_GATES)
        self._used_steps = 0
        self._next_check_steps = _CHECK_INTERVAL_STEPS
        # Branches resolved while reading. A later loop iteration may resolve them differently.
        self.static_branch_count = 0

    def charge_steps(self, step_count: int) -> None:
        """Add `step_count` to the total. Once the budget is exceeded, every call raises."""
        self._used_steps += step_count
        if self._used_steps > self._next_check_steps:
            self._context.throttle_and_check()
            if self._used_steps > self._max_steps:
                raise LimitExceededError(
                    "The circuit's formulas, loops, definitions, conditions and matrices take over "
                    f"{self._max_steps:,} steps to read. Use fewer, or raise "
                    "FLAGQUANTUM_MCP_MAX_GATES on the server."
                )
            self._next_check_steps = self._used_steps + _CHECK_INTERVAL_STEPS

    def iterate_loop(self, items: Sequence[T], ops: Sized) -> Iterator[T]:
        """Yield the `items` of a loop whose body appends to `ops`.

        Raise early if every iteration has the same cost and the rest would exceed a limit.
        """
        steps_per_iteration = ops_per_iteration = 0
        initial_branch_count = self.static_branch_count
        for iteration_count, item in enumerate(items, 1):
            steps_before = self._used_steps
            ops_before = len(ops)
            yield item
            cost = (self._used_steps - steps_before, len(ops) - ops_before)
            is_constant = iteration_count == 1 or cost == (steps_per_iteration, ops_per_iteration)
            steps_per_iteration, ops_per_iteration = cost if is_constant else (0, 0)
            if (
                iteration_count >= _MIN_CONSTANT_COST_ITERATIONS
                and steps_per_iteration * iteration_count > _MIN_CONSTANT_COST_STEPS
                and self.static_branch_count == initial_branch_count
            ):
                remaining_count = len(items) - iteration_count
                projected_op_count = len(ops) + ops_per_iteration * remaining_count
                self._context.check_limit("max_gates", projected_op_count, "Gates in the circuit")
                remaining_steps = steps_per_iteration * remaining_count
                if self._used_steps + remaining_steps > self._max_steps:
                    self.charge_steps(remaining_steps)
