"""Tools that submit circuits to Tianyan."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from ketlab.cloud.models import SubmissionOutcome
from ketlab.cloud.request import PostPayload, SubmissionRequest
from ketlab.cloud.submission import SubmissionResult
from ketlab.cloud.tianyan.backends import canonicalize_backend_code
from ketlab.errors import CloudError, KetlabError
from ketlab.formats.qcis.job import build_experiment_job
from ketlab.job_protocol import REJECTED, SUBMITTED
from ketlab.tools.cloud.backends import BackendName
from ketlab.tools.cloud.common import (
    AllowHardwareFlag,
    CloudShots,
    DryRunFlag,
    LabName,
    RequestId,
    TaskName,
    build_batch_field,
    build_preview,
    describe_repetition,
    load_cloud_circuits,
    submit_request,
)
from ketlab.tools.framework.argument_types import CircuitSource, CircuitSources
from ketlab.tools.framework.tool import CloudCall, define_cloud_tool

_ARGUMENT_ERROR_CODE = "INVALID_EXPERIMENT_ARGUMENT"


def _describe_failure(
    failure: SubmissionOutcome, result: SubmissionResult, has_request_id: bool
) -> str:
    message = failure.reply_message
    if failure.query_ids:
        message += f" Tianyan returned the ids {', '.join(failure.query_ids)}."
    if result.repeated:
        subject = "This request_id was used" if has_request_id else "The same call was made"
        message = f"Nothing was sent now. {subject} before, with this outcome: {message}"
    if result.entry.outcome == REJECTED and has_request_id:
        message += " To try again, use a new request_id."
    return message


def _build_reply(call: CloudCall, result: SubmissionResult, is_batch: bool) -> dict[str, Any]:
    """Return the reply for a successful submission, or raise its failure as a CloudError."""
    entry = result.entry
    if failure := entry.failure:
        message = _describe_failure(failure, result, bool(call.arguments.get("request_id")))
        raise CloudError(failure.error_code or "", message, retryable=failure.retryable)
    return {
        "status": SUBMITTED,
        **build_batch_field("query_id", entry.query_ids, is_batch),
        "backend_code": entry.backend,
        "resource_type": entry.resource_type,
        "shots": entry.shots,
        "name": entry.name,
        "lab_name": entry.lab_name,
        "dry_run": False,
        **build_batch_field("circuit_id", [None] * len(entry.query_ids), is_batch),
        **describe_repetition(result),
    }


async def _submit_experiments(
    call: CloudCall,
    sources: Sequence[object],
    dry_run: bool,
    *,
    is_batch: bool,
    shots: int,
    **request_fields: Any,
) -> dict[str, Any]:
    """Preview or submit `sources` as one POST. `request_fields` go to SubmissionRequest."""
    try:
        call.context.check_limit("max_cloud_shots", shots, "Shots")
        call.context.check_limit("max_cloud_batch", len(sources), "Circuits in the batch")
        loaded_circuits = await call.run_in_thread(
            load_cloud_circuits, call, sources, is_batch, build_experiment_job
        )
    except KetlabError as error:
        if dry_run:
            raise
        return _build_reply(call, await submit_request(call, error, _ARGUMENT_ERROR_CODE), is_batch)
    post = PostPayload([(loaded.label, loaded.prepared) for loaded in loaded_circuits], shots)
    request = SubmissionRequest(
        posts=[post], argument_error_code=_ARGUMENT_ERROR_CODE, **request_fields
    )
    circuit_ids = [loaded.circuit_id for loaded in loaded_circuits]
    circuit_id_field = build_batch_field("circuit_id", circuit_ids, is_batch)
    if not dry_run:
        result = await submit_request(call, request, _ARGUMENT_ERROR_CODE)
        return _build_reply(call, result, is_batch) | circuit_id_field
    return {
        "status": "preview",
        "backend_code": canonicalize_backend_code(request.computer_code),
        "shots": request.shots,
        "name": request.name,
        "lab_name": request.lab_name,
        "dry_run": True,
        **circuit_id_field,
        **build_batch_field("circuit", post.texts, is_batch),
        "total_shots": request.total_shots,
        **build_preview(call, request),
    }


@define_cloud_tool("Submit a circuit to Tianyan", _ARGUMENT_ERROR_CODE, is_billable=True)
async def submit_quantum_experiment(
    call: CloudCall,
    computer_code: BackendName,
    circuit: CircuitSource,
    name: TaskName,
    shots: CloudShots,
    lab_name: LabName = None,
    allow_hardware: AllowHardwareFlag = False,
    dry_run: DryRunFlag = False,
    request_id: RequestId = None,
) -> dict[str, Any]:
    """Run one circuit, which must measure, on a Tianyan backend; returns a query_id for
    get_quantum_experiment_result. Wire k is physical qubit Qk, and nothing is routed. It spends
    machine time: first show the user the backend, circuit, name, lab name and shots (dry_run
    previews them) and get their consent. Hardware also needs allow_hardware. After a success, a
    repeat without the same request_id creates a new task, which may be charged."""
    return await _submit_experiments(
        call,
        [circuit],
        dry_run,
        is_batch=False,
        computer_code=computer_code,
        name=name,
        shots=shots,
        lab_name=lab_name,
        allow_hardware=allow_hardware,
    )


@define_cloud_tool("Submit several circuits to Tianyan", _ARGUMENT_ERROR_CODE, is_billable=True)
async def submit_quantum_experiment_batch(
    call: CloudCall,
    computer_code: BackendName,
    circuits: Annotated[CircuitSources, Field(min_length=2)],
    name: TaskName,
    shots: CloudShots,
    lab_name: LabName = None,
    allow_hardware: AllowHardwareFlag = False,
    dry_run: DryRunFlag = False,
    request_id: RequestId = None,
) -> dict[str, Any]:
    """Like submit_quantum_experiment, for 2 to 20 circuits in one request; query_ids follow their
    order. On hardware all must measure the same qubits in the same order. It spends machine time:
    first show the user the backend, circuits, name, lab name and shots, and get their consent.
    After a success, a repeat without the same request_id creates new tasks, which may be
    charged."""
    return await _submit_experiments(
        call,
        circuits,
        dry_run,
        is_batch=True,
        computer_code=computer_code,
        name=name,
        shots=shots,
        lab_name=lab_name,
        allow_hardware=allow_hardware,
    )
