"""FlagQuantum's execution plans."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from ketlab.circuit.model import Op
from ketlab.interop.flagquantum_ir import to_flagquantum_ir, translate_sdk_errors


class SdkPlan(NamedTuple):
    """A FlagQuantum execution plan: its summary, and the whole plan as JSON text."""

    summary: dict[str, Any]
    json_text: str


def plan_with_flagquantum(
    ops: Sequence[Op],
    n_wires: int,
    precision: str,
    options: Mapping[str, Any],
    sampled_wires: Sequence[int],
) -> SdkPlan:
    """Return FlagQuantum's plan for `ops`.

    The planner's choices do not depend on the outputs, so the plan has one measurement, and only if
    `options` require it: counts on `sampled_wires`, or else ⟨Z⟩ on wire 0.
    """
    with translate_sdk_errors():
        import flagquantum as fq
        from flagquantum.core.ir import MeasurementNode

        program = to_flagquantum_ir(ops, n_wires, precision)
        if sampled_wires:
            measurement = MeasurementNode("counts", sampled_wires, options["shots"])
            program = replace(program, measurements=(measurement,))
        elif options.get("target") not in (None, "auto", "state"):
            program = replace(program, measurements=(MeasurementNode("expectation_z", (0,)),))
        plan = fq.plan(program, options=fq.ExecutionOptions(**options))
        # summary() calls to_dict() a dozen times, and each call validates the whole plan.
        vars(plan)["to_dict"] = cache(plan.to_dict)
        return SdkPlan(dict(plan.summary()), plan.to_json())
