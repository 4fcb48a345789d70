"""Tools that plan and run circuits on this computer."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, TypedDict

from pydantic import Field

from ketlab.circuit.analysis import CircuitAnalysis, analyze_circuit
from ketlab.circuit.model import Circuit
from ketlab.cloud.tianyan.simulators import append_simulator_advice
from ketlab.engine.options import EXACT_DISCARDED_WEIGHT, SimulationOptions
from ketlab.engine.output_kinds import (
    OutputRequest,
    Readout,
    ValueFormat,
)
from ketlab.errors import (
    InvalidInputError,
    LimitExceededError,
    SimulationTooLargeError,
    UnsupportedError,
)
from ketlab.tools.framework.argument_types import (
    CircuitFormat,
    CircuitSource,
    JsonObject,
    JsonObjects,
    OptionalSymbolValues,
)
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.response_limit import LazyValue
from ketlab.tools.framework.response_types import (
    Accuracy,
    CircuitIdResponse,
    create_unmeasured_accuracy,
)
from ketlab.tools.framework.responses import ImageFlag
from ketlab.tools.framework.tool import define_local_tool
from ketlab.tools.local.simulate.arguments import (
    Options,
    OptionsArgument,
    OutputEntry,
    OutputsArgument,
    parse_outputs,
)
from ketlab.tools.local.simulate.noise import NoiseArgument, describe_noise, read_noise
from ketlab.tools.local.simulate.plan import ResourceEstimate, describe_plan, estimate_resources
from ketlab.tools.local.simulate.requests import (
    replace_unsupported_requests,
    resolve_options,
    resolve_outputs,
)

if TYPE_CHECKING:
    from ketlab.engine.simulate import SimulationResult
    from ketlab.tools.local.simulate.output_rows import ExpectationTotal, OutputRow

_AS_IN_SIMULATE = Field(description="As in simulate_circuit_tool.")
_PROVIDER_BY_BACKEND = {"ketlab": "numba", "sharded": "pytorch"}
# Replaces an unbound symbol when planning. It is not a multiple of π/2, so the plan assumes no
# Clifford simplification.
_PLACEHOLDER_ANGLE_RADIANS = 0.7


class SimulationExecution(TypedDict):
    """The `execution` field of a simulation response."""

    execution_path: str
    platform_provider: str
    simulation_engine: str
    mode: str
    device: str
    accuracy: Accuracy
    backend: str
    precision: str
    reason: str
    exactness: str
    bit_order: str
    discarded_weight: NotRequired[float]
    noise: NotRequired[str]
    requested_shots: NotRequired[int]
    completed_shots: NotRequired[int]


class SimulateResponse(CircuitIdResponse):
    """The response of simulate_circuit_tool."""

    outputs: "list[OutputRow] | LazyValue"
    expectations: "NotRequired[list[ExpectationTotal]]"
    execution: SimulationExecution
    partial: NotRequired[bool]


def _classify_exactness(result: "SimulationResult") -> str:
    from ketlab.engine.results import SampledEstimate, ShotSamples

    if result.discarded_weight > EXACT_DISCARDED_WEIGHT:
        return "truncated"
    if any(isinstance(value, ShotSamples | SampledEstimate) for value in result.values):
        return "sampled"
    return "exact"


def _describe_execution(
    result: "SimulationResult", options: SimulationOptions
) -> SimulationExecution:
    assert result.selection.plan is not None
    simulator = result.selection.plan.main_simulator
    mode = simulator.mode
    backend = simulator.backend
    device = simulator.options.device
    locality = "distributed" if backend == "sharded" else "local"
    execution: SimulationExecution = {
        "execution_path": f"{locality}_{mode}",
        "platform_provider": f"{_PROVIDER_BY_BACKEND.get(backend, backend)}_{device}",
        "simulation_engine": f"{backend}_{mode}",
        "mode": mode,
        "device": device,
        "accuracy": create_unmeasured_accuracy(),
        "backend": backend,
        "precision": simulator.precision,
        "reason": result.selection.reason,
        "exactness": _classify_exactness(result),
        "bit_order": "A row's first wire or bit is leftmost and most significant (Qiskit's is "
        "rightmost).",
    }
    if mode == "mps":
        execution["discarded_weight"] = result.discarded_weight
    if options.noise:
        execution["noise"] = describe_noise(options.noise)
    return execution


def _check_result_size(
    call: ToolCall,
    outputs: Sequence[OutputRequest],
    batch_size: int,
    *,
    worst_case: bool = False,
) -> None:
    """Check the count of numbers in the result against `max_values`.

    With `worst_case`, every shot of a counts output is assumed to be a distinct outcome.
    """
    from ketlab.engine.output_kinds import can_list_probabilities

    # If the operator set max_values, wide probabilities are rejected. Under the default limit
    # they are reduced to their top entries.
    is_limit_explicit = call.settings.is_set("max_values")
    value_count = 0
    for output in outputs:
        if output.readout is Readout.PROBABILITIES and (
            is_limit_explicit or can_list_probabilities(output, call.settings)
        ):
            value_count += 1 << len(output.wires)
        elif output.definition.value_format is ValueFormat.COUNTS and worst_case:
            value_count += min(output.shots or 0, 1 << len(output.wires))
        else:
            value_count += output.definition.count_values(output)
    call.context.check_limit("max_values", value_count * batch_size, "Numbers in the result")


@define_local_tool("Simulate a circuit")
def simulate_circuit_tool(
    call: ToolCall,
    circuit: CircuitSource,
    circuit_format: CircuitFormat = "auto",
    options: OptionsArgument = None,
    outputs: OutputsArgument = None,
    values: OptionalSymbolValues = None,
    noise: NoiseArgument = None,
    image: ImageFlag = False,
) -> SimulateResponse:
    """Run a circuit on this computer; it costs nothing and contacts no service. It selects the
    simulator itself, also for noise, mid-circuit measurement and thousands of wires. With no
    `outputs`, a circuit that measures gives counts over its classical bits (1,024 shots by
    default), and any other gives probabilities. Wire 0, or the first bit, is leftmost: the reverse
    of Qiskit. An expectation gives one unweighted row for each term, and its total in
    `expectations`. A large value is replaced by `top`, and `omitted` says where to read all of
    it."""
    from ketlab.engine.simulate import simulate_circuit
    from ketlab.tools.local.simulate.output_plots import attach_output_plots
    from ketlab.tools.local.simulate.output_rows import OutputRowBuilder

    source = call.load_circuit(circuit, circuit_format).circuit
    noise_model = read_noise(noise, call)
    requested_options = Options.parse_argument(options, "options")
    run_options = resolve_options(requested_options, noise_model, source, call)
    bound_circuit = source.bind_symbols(values or {})
    entries = parse_outputs(outputs, call.context)
    requested_outputs = resolve_outputs(entries, bound_circuit, run_options, call)
    _check_result_size(call, requested_outputs, run_options.batch_size)
    try:
        result = simulate_circuit(
            bound_circuit, run_options, requested_outputs, call.context, allow_partial=True
        )
    except SimulationTooLargeError as error:
        message = append_simulator_advice(
            str(error), source, has_noise_model=bool(run_options.noise)
        )
        raise SimulationTooLargeError(message) from None

    execution = _describe_execution(result, run_options)
    row_builder = OutputRowBuilder(execution["precision"], run_options.batch_size, call.context)
    output_values = list(zip(requested_outputs, result.values, strict=True))
    deferred_rows = None if image else row_builder.defer_term_rows(output_values)  # plots read rows
    rows = deferred_rows or row_builder.build_rows(output_values)
    call.context.check_limit("max_values", row_builder.value_count, "Numbers in the result")
    if run_options.shots and execution["exactness"] == "exact":
        call.context.add_warning("The outputs are exact, so options.shots was not needed.")
    response: SimulateResponse = {
        "outputs": rows,
        "execution": execution,
        "circuit_id": call.store_circuit(source),
    }
    if result.partial_shots is not None:
        response["partial"] = True
        execution["requested_shots"] = result.requested_shots
        execution["completed_shots"] = result.partial_shots
        call.context.add_warning(
            f"Partial result: {result.partial_shots:,} of {result.requested_shots:,} shots "
            "finished by the deadline. They are an unbiased sample; repeat with another seed for "
            "more."
        )
    totals = [
        row_builder.compute_total(output, value) for output, value in output_values if output.terms
    ]
    if totals:
        response["expectations"] = totals
    if image and isinstance(rows, list):
        attach_output_plots(call, output_values, rows, totals)
    return response


class PlanResponse(CircuitIdResponse):
    """The response of plan_execution_tool."""

    plan: dict[str, Any]
    estimate: ResourceEstimate
    summary: dict[str, Any]
    source: CircuitAnalysis
    plan_json: str | None
    note: str


def _check_target(
    options: SimulationOptions,
    circuit: Circuit,
    outputs: Sequence[OutputRequest],
    has_outputs_argument: bool,
) -> None:
    """Reject an `options.target` that no output corresponds to."""
    if options.target in ("auto", "state"):
        return
    has_explicit_output = has_outputs_argument or circuit.measurements or circuit.observables
    has_sampled_output = any(output.is_sampled for output in outputs)
    if not (has_explicit_output or has_sampled_output):
        raise InvalidInputError(
            f"options.target={options.target!r} requires an output. Add one to `outputs`."
        )


def _describe_request_error(
    call: ToolCall,
    circuit: Circuit,
    options: SimulationOptions,
    entries: Sequence[OutputEntry],
    outputs: Sequence[OutputRequest],
) -> str | None:
    """Return the error that simulate_circuit_tool could raise outside the engine, or None."""
    try:
        if circuit.measurements or circuit.observables:  # `outputs` may hold placeholders for them
            outputs = resolve_outputs(entries, circuit, options, call)
        _check_result_size(call, outputs, options.batch_size, worst_case=True)
    except (InvalidInputError, LimitExceededError, UnsupportedError) as error:
        return str(error)
    return None


@define_local_tool("Plan a simulation")
def plan_execution_tool(
    call: ToolCall,
    circuit: CircuitSource,
    circuit_format: CircuitFormat = "auto",
    options: Annotated[JsonObject, _AS_IN_SIMULATE] = None,
    outputs: Annotated[JsonObjects, _AS_IN_SIMULATE] = None,
    noise: Annotated[JsonObject, _AS_IN_SIMULATE] = None,
) -> PlanResponse:
    """Report, without running anything, which simulator simulate_circuit_tool would use, its
    memory and time, and whether that fits. Symbols may be unbound."""
    from ketlab.engine.simulate import plan_simulation

    source = call.load_circuit(circuit, circuit_format).circuit
    noise_model = read_noise(noise, call)
    requested_options = Options.parse_argument(options, "options")
    run_options = resolve_options(requested_options, noise_model, source, call)
    entries = parse_outputs(outputs, call.context)
    requested_outputs = resolve_outputs(
        entries, replace_unsupported_requests(source), run_options, call
    )
    _check_target(run_options, source, requested_outputs, bool(outputs))
    placeholder_angles = {
        name: _PLACEHOLDER_ANGLE_RADIANS / math.sqrt(index)
        for index, name in enumerate(source.symbols, 1)
    }
    bound_circuit = source.bind_symbols(placeholder_angles)
    request_error = _describe_request_error(
        call, bound_circuit, run_options, entries, requested_outputs
    )
    selection = plan_simulation(bound_circuit, run_options, requested_outputs, call.context)
    if selection.error:
        reason = append_simulator_advice(
            selection.reason, source, has_noise_model=bool(run_options.noise)
        )
        selection = selection._replace(reason=reason)
    estimate = estimate_resources(call, selection, request_error)
    analysis = analyze_circuit(source)
    description = describe_plan(
        call, source, analysis, run_options, requested_options, requested_outputs, estimate
    )
    return {
        "plan": description.plan,
        "estimate": estimate,
        "summary": description.summary,
        "source": analysis,
        "plan_json": description.plan_json,
        "circuit_id": call.store_circuit(source),
        "note": description.note,
    }
