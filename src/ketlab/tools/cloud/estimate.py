"""Tools that measure an observable on Tianyan."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from anyio.to_thread import run_sync
from pydantic import Field, StrictBool
from pydantic_core import to_json

from ketlab.cloud.journal import JournalEntry
from ketlab.cloud.request import SubmissionRequest
from ketlab.cloud.submission import SubmissionResult
from ketlab.cloud.tianyan.backends import SINGLE_AMPLITUDE_CODE, canonicalize_backend_code
from ketlab.errors import CloudError, KetlabError, error_context, format_count
from ketlab.estimator.jobs import MAX_CIRCUITS, UNGROUPED
from ketlab.job_protocol import REJECTED, SUBMITTED, UNKNOWN
from ketlab.tools.cloud.backends import BackendName
from ketlab.tools.cloud.common import (
    AllowHardwareFlag,
    CloudShots,
    DryRunFlag,
    LabName,
    RequestId,
    TaskName,
    build_preview,
    describe_repetition,
    submit_request,
)
from ketlab.tools.cloud.estimate_plan import EstimatePlan, EstimateRequest, build_estimate_plan
from ketlab.tools.framework.argument_types import CircuitSource, CircuitSources, HamiltonianArgument
from ketlab.tools.framework.loading import DeviceSource
from ketlab.tools.framework.response_limit import LazyValue
from ketlab.tools.framework.tool import CloudCall, define_cloud_tool

_ARGUMENT_ERROR_CODE = "INVALID_EXPECTATION_ARGUMENT"
_OTHER_FIELDS_BYTES = 4000  # reserved for the fields other than manifest and measurements
GroupingStrategy = Annotated[
    Literal["qubit_wise", "none"],
    Field(description="qubit_wise shares jobs between terms; none gives each a job."),
]
TargetPrecision = Annotated[
    Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)] | None,
    Field(description="Target standard error. Pass either this or shots."),
]
EstimateDevice = Annotated[
    DeviceSource,
    Field(
        description="Chip to compile onto: a device_id from get_quantum_backend, or a "
        "configuration. Without it, wire k is qubit Qk."
    ),
]
ZneFlag = Annotated[
    StrictBool, Field(description="Extrapolate to zero gate noise; 3 times the jobs.")
]


def _describe_incomplete_submission(entry: JournalEntry, has_same_jobs: bool) -> str:
    """Return the warning that says why some jobs were not submitted, and how to proceed."""
    sentences = [f"Only {entry.submitted_count} of {len(entry.posts)} jobs were submitted."]
    unsent_count = len(entry.unsent_indices)
    for name, post in zip(entry.task_names, entry.posts, strict=True):
        if post.status == REJECTED and post.retryable and unsent_count:
            # post.message advises a retry, which is right only if the call has spent nothing.
            sentences.append(
                f"Job {name!r} created no task, because of a transient error ({post.error_code})."
            )
        elif post.status == UNKNOWN and entry.submitted_count:
            # post.message advises only a new request_id, which pays for the submitted jobs again.
            sentences.append(
                f"Job {name!r} has an unknown outcome and is never sent again. Look for that name "
                "in the Tianyan console. If the console shows no task, complete the manifest, or "
                "submit the whole estimate with a new request_id."
            )
        elif post.error_code:
            sentences.append(f"Job {name!r}: {post.reply_message}")
    if entry.failure is None:
        sentences.append("The call was interrupted.")
    is_resumable = unsent_count and (entry.request_id or entry.outcome != UNKNOWN)
    if is_resumable and has_same_jobs:
        request_id = f"request_id {entry.request_id!r}" if entry.request_id else "no request_id"
        sentences.append(
            f"To send only the {format_count(unsent_count, 'unsent job')}, resume with the same "
            f"arguments and {request_id}."
        )
    elif is_resumable:
        sentences.append(
            "Resuming needs arguments that give the same jobs: recreate an expired id with the "
            "call that first returned it."
        )
    if is_resumable or entry.submitted_count:
        sentences.append("A new request_id pays for every job again.")
    if entry.outcome == UNKNOWN:
        sentences.append(
            "To complete the manifest, give each job that lacks a query_id the one from the "
            "console or, if it has no task there, from submit_quantum_experiment with its circuit."
        )
    return " ".join(sentences)


def _with_manifest(reply: dict[str, Any], manifest: Any, max_reply_bytes: int) -> dict[str, Any]:
    """Return `reply` with `manifest`, which is omitted whole or not at all if it is too large.

    A manifest that holds query ids takes priority over the circuits in `measurements`.
    """
    manifest_bytes = len(to_json(manifest))
    if manifest_bytes <= max_reply_bytes // 3:  # a larger field would be omitted first
        return reply | {"manifest": manifest}
    query_ids = [job["query_id"] for job in manifest["jobs"] if job["query_id"]]
    measurements = reply.get("measurements")
    measurements_bytes = len(to_json(measurements))
    available_bytes = max_reply_bytes - _OTHER_FIELDS_BYTES
    fits_only_alone = manifest_bytes <= available_bytes < manifest_bytes + measurements_bytes
    if query_ids and measurements and fits_only_alone:
        # A stated size above the limit forces the field out of the reply.
        omitted = LazyValue(max_reply_bytes + 1, 2 * measurements_bytes, lambda: measurements)
        reply = reply | {"measurements": omitted}
    lazy_manifest = LazyValue(
        manifest_bytes, 8 * manifest_bytes, lambda: manifest, lambda: {"query_ids": query_ids}
    )
    return reply | {"manifest": lazy_manifest}


def _build_journal_fields(call: CloudCall, result: SubmissionResult) -> dict[str, Any]:
    """Return the reply fields that need only the journal entry, and warn if it is incomplete."""
    entry = result.entry
    if entry.outcome != SUBMITTED:
        call.context.add_warning(_describe_incomplete_submission(entry, result.has_same_jobs))
    shots = entry.shots
    job_count = len(entry.posts)
    return {
        "dry_run": False,
        "computer_code": entry.backend,
        "shots_per_job": shots,
        "job_count": job_count,
        "total_shots": shots * job_count if isinstance(shots, int) else sum(shots),
        "estimate_id": entry.estimate_id,
        "outcome": entry.outcome,
        "task_names": entry.task_names,
        **describe_repetition(result),
        "manifest": entry.manifest,
    }


def _build_request(
    estimate: EstimateRequest, plan: EstimatePlan, request_fields: dict[str, Any]
) -> SubmissionRequest:
    return SubmissionRequest(
        computer_code=estimate.computer_code,
        posts=plan.posts,
        argument_error_code=_ARGUMENT_ERROR_CODE,
        plan=plan.manifest,
        device=plan.device,
        **request_fields,
    )


async def _build_ungrouped_plan(
    call: CloudCall, estimate: EstimateRequest, plan: EstimatePlan, name: str
) -> EstimatePlan | None:
    """Return the plan without grouping, if the journal may hold this call in that form.

    Journal format 1 identifies a call only by its jobs, and `grouping` once defaulted to "none".
    """
    ungrouped = replace(estimate, grouping=UNGROUPED)
    if estimate.grouping == UNGROUPED or estimate.precision or ungrouped.manifest_version > 1:
        return None
    if not await run_sync(call.cloud.journal.has_ungrouped_format_1_estimate, name, plan.manifest):
        return None
    with error_context(f"Comparing with the earlier estimate {name!r}, which has grouping 'none'"):
        return await call.run_in_thread(build_estimate_plan, call, ungrouped)


async def _plan_and_submit(
    call: CloudCall, estimate: EstimateRequest, dry_run: bool, **request_fields: Any
) -> dict[str, Any]:
    backend_code = canonicalize_backend_code(estimate.computer_code)
    if backend_code == SINGLE_AMPLITUDE_CODE:
        raise CloudError(
            "UNSUPPORTED_BACKEND", f"{backend_code} returns no samples. Use tianyan_sw."
        )
    try:
        plan = await call.run_in_thread(build_estimate_plan, call, estimate)
    except KetlabError as error:
        if dry_run:
            raise
        return _build_journal_fields(call, await submit_request(call, error, _ARGUMENT_ERROR_CODE))
    request = _build_request(estimate, plan, request_fields)
    reply: dict[str, Any] = {
        "dry_run": dry_run,
        "computer_code": backend_code,
        "shots_per_job": estimate.shots or request.shots,
        "job_count": len(plan.posts),
        "total_shots": request.total_shots,
        **plan.reply_fields,
        "manifest": plan.manifest,
    }
    if dry_run:
        return {**reply, **build_preview(call, request)}
    if not plan.posts:  # a constant observable needs no measurement
        reply.update(estimate_id=None, outcome=SUBMITTED, task_names=[], repeated=False)
        return reply
    if ungrouped_plan := await _build_ungrouped_plan(call, estimate, plan, request.name):
        request = replace(
            request, ungrouped=_build_request(estimate, ungrouped_plan, request_fields)
        )
    result = await submit_request(call, request, _ARGUMENT_ERROR_CODE)
    if ungrouped_plan and result.entry.plan == ungrouped_plan.manifest:
        reply |= ungrouped_plan.reply_fields
    journal_fields = _build_journal_fields(call, result)
    return reply | journal_fields if result.has_same_jobs else journal_fields


async def _run_estimate(
    call: CloudCall, estimate: EstimateRequest, dry_run: bool, **request_fields: Any
) -> dict[str, Any]:
    """Preview or submit `estimate`. `request_fields` are passed to SubmissionRequest."""
    reply = await _plan_and_submit(call, estimate, dry_run, **request_fields)
    manifest = reply.pop("manifest")
    return _with_manifest(reply, manifest, call.settings.max_reply_bytes)


@define_cloud_tool("Estimate an expectation on Tianyan", _ARGUMENT_ERROR_CODE, is_billable=True)
async def estimate_quantum_expectation(
    call: CloudCall,
    computer_code: BackendName,
    circuit: CircuitSource,
    observable: HamiltonianArgument,
    name: TaskName,
    shots: CloudShots | None = None,
    lab_name: LabName = None,
    allow_hardware: AllowHardwareFlag = False,
    dry_run: DryRunFlag = True,
    request_id: RequestId = None,
    precision: TargetPrecision = None,
    device: EstimateDevice = None,
    zne: ZneFlag = False,
    grouping: GroupingStrategy = "qubit_wise",
) -> dict[str, Any]:
    """Measure an observable in the state that a circuit prepares. By default it only previews, with
    the predicted value and error. Show the user the generated circuits, backend, name, job count
    and total shots, get their consent, then repeat with dry_run false, and pass the estimate_id to
    get_quantum_expectation_result. After a success, a repeat without the same request_id creates
    new tasks, which may be charged."""
    estimate = EstimateRequest(
        computer_code=computer_code,
        sources=[circuit],
        is_batch=False,
        observable=observable,
        shots=shots,
        precision=precision,
        device=device,
        zne=zne,
        grouping=grouping,
    )
    return await _run_estimate(
        call, estimate, dry_run, name=name, lab_name=lab_name, allow_hardware=allow_hardware
    )


@define_cloud_tool(
    "Estimate an expectation for several circuits", _ARGUMENT_ERROR_CODE, is_billable=True
)
async def batch_estimate_quantum_expectation(
    call: CloudCall,
    computer_code: BackendName,
    circuits: Annotated[CircuitSources, Field(min_length=1, max_length=MAX_CIRCUITS)],
    observable: HamiltonianArgument,
    name: TaskName,
    shots: CloudShots | None = None,
    lab_name: LabName = None,
    allow_hardware: AllowHardwareFlag = False,
    dry_run: DryRunFlag = True,
    request_id: RequestId = None,
    precision: TargetPrecision = None,
    device: EstimateDevice = None,
    zne: ZneFlag = False,
    grouping: GroupingStrategy = "qubit_wise",
) -> dict[str, Any]:
    """Like estimate_quantum_expectation, for up to 8 circuits that share one observable. By
    default it only previews: show the user the generated circuits, backend, name, job count and
    total shots, and get their consent. After a success, a repeat without the same request_id
    creates new tasks, which may be charged."""
    estimate = EstimateRequest(
        computer_code=computer_code,
        sources=circuits,
        is_batch=True,
        observable=observable,
        shots=shots,
        precision=precision,
        device=device,
        zne=zne,
        grouping=grouping,
    )
    return await _run_estimate(
        call, estimate, dry_run, name=name, lab_name=lab_name, allow_hardware=allow_hardware
    )
