"""Describe a simulation plan: Ketlab's estimate and, for small circuits, FlagQuantum's plan."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from ketlab.circuit.analysis import CircuitAnalysis
from ketlab.circuit.model import Circuit
from ketlab.circuit.static import get_static_ops
from ketlab.engine.options import SimulationOptions
from ketlab.engine.output_kinds import OutputRequest
from ketlab.errors import SdkUnavailableError
from ketlab.interop import flagquantum_planner
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.local.simulate.arguments import Options

if TYPE_CHECKING:
    from ketlab.engine.selection import Selection

_SDK_MODES = ("statevector", "mps", "tensor_network", "density_matrix")
# Above these sizes, FlagQuantum's planner takes seconds.
_SDK_MAX_GATES = 2000
_SDK_MAX_WIRES = 64
_SDK_FIELDS = ("schema_version", "identity", "program_fingerprint")
_SDK_PLAN_NOTE = (
    "`estimate` is the cost on this server. `summary` and `plan_json` are FlagQuantum's plan, "
    "whose depth and counts are of the optimized circuit; `source` is the input circuit."
)
_NO_SDK_PLAN_NOTE = (
    "`estimate` is the cost on this server. FlagQuantum's plan is built only for small, static "
    "circuits in its modes, so there is no `plan_json`, and `summary` is of the input circuit."
)


class ResourceEstimate(TypedDict):
    """The simulator that a run would use, its memory and time, and whether it fits the limits."""

    mode: str
    backend: str | None
    precision: str | None
    reason: str
    state_bytes: int | None
    memory_bytes: int | None
    seconds: float | None
    fits: bool


class PlanDescription(NamedTuple):
    """The response fields that describe a plan. `plan_json` is None without FlagQuantum's plan."""

    plan: dict[str, Any]
    summary: dict[str, Any]
    plan_json: str | None
    note: str


def _describe_missing_gpu(call: ToolCall) -> str | None:
    """Return why CUDA is unavailable, or None if it is available."""
    from ketlab.interop import torch_executor

    try:
        call.context.run_in_worker_process(
            torch_executor.prepare_device, call.settings.thread_count, "cuda"
        )
    except SdkUnavailableError as error:
        return str(error)
    return None


def _describe_run_error(
    call: ToolCall, selection: "Selection", request_error: str | None
) -> str | None:
    """Return why simulate_circuit_tool would or could reject the run, or None."""
    if selection.error or selection.plan is None:
        return request_error or selection.reason
    reason = request_error or selection.plan.describe_failure_risk(call.settings)
    simulator = selection.plan.main_simulator
    if not reason and simulator.options.device == "cuda" and simulator.backend == "pytorch":
        return _describe_missing_gpu(call)
    return reason


def estimate_resources(
    call: ToolCall, selection: "Selection", request_error: str | None
) -> ResourceEstimate:
    """Return the estimate for `selection`.

    `request_error` is the error that simulate_circuit_tool would raise outside the engine, if any.
    """
    plan = selection.plan
    run_error = _describe_run_error(call, selection, request_error)
    if plan and not run_error and plan.predicted_seconds > call.settings.max_seconds:
        call.context.add_warning(
            f"The predicted time exceeds the deadline of {call.settings.max_seconds} s, so expect "
            "a partial result with the shots completed by then."
        )
    return {
        "mode": selection.mode,
        "backend": plan.main_simulator.backend if plan else None,
        "precision": plan.main_simulator.precision if plan else None,
        "reason": run_error or selection.reason,
        "state_bytes": plan.main_simulator.state_bytes if plan else None,
        "memory_bytes": plan.memory_bytes if plan else None,
        "seconds": float(f"{max(plan.predicted_seconds, 1e-3):.2g}") if plan else None,
        "fits": run_error is None,
    }


def _can_plan_with_sdk(
    circuit: Circuit, options: SimulationOptions, estimate: ResourceEstimate
) -> bool:
    return (
        estimate["mode"] in _SDK_MODES
        and estimate["backend"] != "sharded"
        and options.noise is None
        and circuit.first_dynamic_index is None
        and options.device != "cuda"
        and len(circuit.ops) <= _SDK_MAX_GATES
        and circuit.n_wires <= _SDK_MAX_WIRES
    )


def describe_plan(
    call: ToolCall,
    circuit: Circuit,
    analysis: CircuitAnalysis,
    options: SimulationOptions,
    requested_options: Options,
    outputs: Sequence[OutputRequest],
    estimate: ResourceEstimate,
) -> PlanDescription:
    """Describe the plan, using FlagQuantum's planner if it supports the run.

    Only the fields that the caller set in `requested_options` are forwarded to that planner.
    """
    mode = estimate["mode"]
    precision = options.precision or circuit.dtype
    if estimate["precision"] == "complex128" and mode != "mps":  # selected for accuracy
        precision = "complex128"
    plan = dict.fromkeys(_SDK_FIELDS) | {
        "mode": mode,
        "device": "cuda" if options.device == "cuda" else "cpu",
        "precision": precision,
        "is_distributed": estimate["backend"] == "sharded",
        "backend": estimate["backend"],
    }
    if not _can_plan_with_sdk(circuit, options, estimate):
        summary: dict[str, Any] = {
            "n_wires": circuit.n_wires,
            "n_instructions": len(circuit.ops),
            "depth": analysis["depth"],
            "state_bytes": estimate["state_bytes"],
        }
        return PlanDescription(plan, summary, None, _NO_SDK_PLAN_NOTE)
    sampled_output = next((output for output in outputs if output.is_sampled), None)
    sdk_options = requested_options.model_dump(exclude_unset=True)
    shots = sampled_output.shots if sampled_output else None
    sdk_options |= {"mode": mode, "backend": None, "shots": shots}
    sampled_wires = tuple(dict.fromkeys(sampled_output.wires)) if sampled_output else ()
    summary, plan_json = call.context.run_in_worker_process(
        flagquantum_planner.plan_with_flagquantum,
        get_static_ops(circuit),
        circuit.n_wires,
        precision,
        sdk_options,
        sampled_wires,
    )
    if mode == "mps":
        summary["state_bytes"] = estimate["state_bytes"]
    plan |= {key: summary[key] for key in _SDK_FIELDS}
    return PlanDescription(plan, summary, plan_json, _SDK_PLAN_NOTE)
