"""Build the plan of an estimate from the tool's arguments, without using the network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ketlab.circuit.device import Device
from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Pauli, Term
from ketlab.cloud.request import PostPayload
from ketlab.cloud.tianyan.backends import (
    HARDWARE,
    SIMULATOR,
    canonicalize_backend_code,
    infer_resource_type,
)
from ketlab.compiler.physical_reads import (
    explain_logical_observable,
    validate_observable,
    validate_shared_observable,
)
from ketlab.errors import InvalidInputError, error_context, format_count
from ketlab.estimator.grouping import group_terms
from ketlab.estimator.jobs import (
    UNFOLDED_FACTORS,
    UNGROUPED,
    ZNE_FOLD_FACTORS,
    get_constant_term,
    normalize_observable,
)
from ketlab.estimator.manifest import JobSubmissionStatus, Manifest, serialize_job
from ketlab.estimator.measurement_circuits import CompiledPreparation, VerbatimPreparation
from ketlab.estimator.planner import CircuitPlan, PreparedState, SamplingTarget, plan_jobs
from ketlab.formats.hamiltonian.reader import read_hamiltonian
from ketlab.formats.qcis.job import build_preparation_job, extract_state_preparation
from ketlab.formats.qcis.reader import read_qcis
from ketlab.runtime.context import ExecutionContext
from ketlab.tools.cloud.common import LoadedCloudCircuit, build_batch_field, load_cloud_circuits
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.loading import load_device

# The other simulators return, or may return, the same sample when a circuit is submitted again.
_INDEPENDENT_SAMPLING_SIMULATOR = "tianyan_sw"


@dataclass(frozen=True)
class EstimateRequest:
    """The arguments of an estimate tool that determine its jobs."""

    computer_code: str
    sources: Sequence[object]
    is_batch: bool
    observable: object
    shots: int | None
    precision: float | None
    device: object
    zne: bool
    grouping: str

    @property
    def folds(self) -> Sequence[int]:
        """The noise scale factors at which each basis is measured."""
        return ZNE_FOLD_FACTORS if self.zne else UNFOLDED_FACTORS

    @property
    def manifest_version(self) -> int:
        """The lowest manifest version that can describe the jobs."""
        return 1 if self.grouping == UNGROUPED and self.device is None and not self.zne else 2


class EstimatePlan(NamedTuple):
    """An estimate that is ready to submit."""

    posts: list[PostPayload]
    manifest: dict[str, Any]
    device: Device | None
    reply_fields: dict[str, Any]


def _prepare_logical_circuit(
    source: str | Circuit, context: ExecutionContext
) -> tuple[Circuit, Circuit]:
    """Return the state preparation to compile, and the whole circuit."""
    circuit = read_qcis(source, context) if isinstance(source, str) else source
    return extract_state_preparation(circuit, context), circuit


def _count_wires(loaded: LoadedCloudCircuit[Any]) -> int:
    """Return the length that a dense Pauli string must have for this circuit."""
    if loaded.circuit:
        return loaded.circuit.n_wires
    highest_qubit: int = max(loaded.prepared.qubits, default=0)
    return highest_qubit + 1


def _read_observable(
    source: object, loaded_circuits: Sequence[LoadedCloudCircuit[Any]], context: ExecutionContext
) -> list[Term]:
    read_terms = partial(
        read_hamiltonian, source, "observable", context=context, allow_any_wire=True
    )
    only_circuit = loaded_circuits[0].circuit if len(loaded_circuits) == 1 else None
    n_wires = max(map(_count_wires, loaded_circuits))
    with explain_logical_observable(only_circuit, read_terms, "observable"):
        observable = normalize_observable(read_terms(n_wires))
    circuits = {loaded.label: loaded.circuit for loaded in loaded_circuits if loaded.circuit}
    validate_shared_observable(circuits, observable)
    for label, circuit in circuits.items():
        with error_context(label):
            validate_observable(circuit, observable, "observable", context)
    return observable


def _check_shots(request: EstimateRequest, context: ExecutionContext) -> None:
    if (request.shots is None) == (request.precision is None):
        raise InvalidInputError(
            "Pass either shots (per job) or precision (the target standard error), but not both."
        )
    context.check_limit("max_cloud_shots", request.shots or 0, "Shots")


def _check_job_count(request: EstimateRequest, group_count: int, context: ExecutionContext) -> None:
    circuit_count = len(request.sources)
    group_noun = "term" if request.grouping == UNGROUPED else "group"
    label = (
        f"Jobs for {format_count(circuit_count, 'circuit')} and "
        f"{format_count(group_count, group_noun)}"
    )
    if request.zne:
        label += f", at {len(ZNE_FOLD_FACTORS)} noise levels"
    context.check_limit("max_cloud_jobs", circuit_count * group_count * len(request.folds), label)


def _build_sampling_target(
    request: EstimateRequest, device: Device | None, context: ExecutionContext
) -> SamplingTarget:
    resource_type = infer_resource_type(request.computer_code)
    is_simulator = resource_type == SIMULATOR
    readout = device.readout_fidelities if device and not is_simulator else None
    if is_simulator and request.zne:
        context.add_warning("On a simulator without gate noise, zne only adds jobs and error.")
    if not is_simulator and request.precision and not readout:
        context.add_warning(
            "With no calibrated `device` the shots are allocated for a noiseless chip, so the "
            "actual standard error will be larger than `precision`."
        )
    has_independent_samples = (
        resource_type == HARDWARE
        or canonicalize_backend_code(request.computer_code) == _INDEPENDENT_SAMPLING_SIMULATOR
    )
    can_repeat_jobs = has_independent_samples and request.manifest_version > 1
    return SamplingTarget(request.shots, request.precision, request.folds, can_repeat_jobs, readout)


def _compile_states(
    loaded_circuits: Sequence[LoadedCloudCircuit[Circuit]],
    device: Device,
    groups: Mapping[Pauli, Sequence[Term]],
    context: ExecutionContext,
) -> tuple[list[PreparedState], list[dict[str, Any]]]:
    """Return each circuit compiled for `device`, and a summary of each compilation."""
    observed_wires = {wire for basis in groups for wire, _ in basis}
    states = []
    summaries = []
    for loaded in loaded_circuits:
        with error_context(loaded.label):
            preparation = CompiledPreparation(loaded.prepared, device, observed_wires, context)
        compiled = preparation.compiled
        states.append(PreparedState(loaded.label, preparation, loaded.circuit))
        summaries.append(
            {
                "final_layout": list(compiled.final_layout),
                "two_qubit_gates": compiled.two_qubit_gate_count,
                "depth": compiled.depth,
                "estimated_success": compiled.estimated_success,
                "verification": compiled.verification.verdict,
                "device_check": compiled.device_check,
            }
        )
    return states, summaries


def _describe_predictions(
    plans: Sequence[CircuitPlan], constant: float, is_batch: bool
) -> dict[str, Any]:
    values = [
        None if plan.predicted_value is None else constant + plan.predicted_value for plan in plans
    ]
    standard_errors = [plan.standard_error for plan in plans]
    return {
        **build_batch_field("predicted_value", values, is_batch),
        **build_batch_field("predicted_standard_error", standard_errors, is_batch),
    }


def build_estimate_plan(call: ToolCall, request: EstimateRequest) -> EstimatePlan:
    """Load and optionally compile the circuits, group the observable, and allocate the shots."""
    context = call.context
    is_batch = request.is_batch
    _check_shots(request, context)
    device = None if request.device is None else load_device(call, request.device)
    prepare_circuit: Any = _prepare_logical_circuit if device else build_preparation_job
    loaded_circuits: list[LoadedCloudCircuit[Any]] = load_cloud_circuits(
        call, request.sources, is_batch, prepare_circuit
    )
    observable = _read_observable(request.observable, loaded_circuits, context)
    groups = dict(group_terms(observable, request.grouping, context))
    _check_job_count(request, len(groups), context)

    circuit_ids = [loaded.circuit_id for loaded in loaded_circuits]
    reply_fields = build_batch_field("circuit_id", circuit_ids, is_batch)
    if device:
        states, summaries = _compile_states(loaded_circuits, device, groups, context)
        reply_fields |= build_batch_field("compilation", summaries, is_batch)
    else:
        states = [
            PreparedState(loaded.label, VerbatimPreparation(loaded.prepared), loaded.circuit)
            for loaded in loaded_circuits
        ]

    plans = plan_jobs(states, groups, _build_sampling_target(request, device, context), context)
    jobs = [job for plan in plans for job in plan.jobs]
    job_texts = [job_text for plan in plans for job_text in plan.job_texts]
    # With `precision` the shots vary by job, and only version 2 has a field for them.
    reply_version = 2 if request.precision else request.manifest_version
    measurements = []
    posts = []
    for job, job_text in zip(jobs, job_texts, strict=True):
        measurements.append(serialize_job(job, reply_version) | {"circuit": job_text.text})
        posts.append(PostPayload([(states[job.circuit_index].label, job_text)], job.shots))
    reply_fields |= _describe_predictions(plans, get_constant_term(observable), is_batch)
    reply_fields["measurements"] = measurements
    manifest = Manifest(
        version=request.manifest_version,
        observable=observable,
        circuit_count=len(states),
        grouping=request.grouping,
        groups=groups,
        jobs=jobs,
        submission_statuses=[JobSubmissionStatus()] * len(jobs),
    )
    return EstimatePlan(posts, manifest.to_json(), device, reply_fields)
