"""Argument types and helpers shared by the tools that spend machine time."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Generic, NamedTuple, TypedDict, TypeVar

from pydantic import AfterValidator, Field, StrictBool, StrictInt, StringConstraints

from ketlab.circuit.model import Circuit
from ketlab.cloud.repeats import Invocation
from ketlab.cloud.request import SubmissionRequest
from ketlab.cloud.submission import MAX_NAME_LENGTH, SubmissionCallbacks, SubmissionResult
from ketlab.cloud.tianyan.backends import HARDWARE, SIMULATOR, Backend, infer_resource_type
from ketlab.errors import CloudError, KetlabError, error_context, format_count
from ketlab.formats.loader import load_cloud_source
from ketlab.runtime.context import ExecutionContext
from ketlab.tools.framework.connection import is_client_connected
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.tool import CloudCall

T = TypeVar("T")
_INVALID_NAME_CHARACTER = re.compile(r"[^A-Za-z0-9_\- \u4e00-\u9fff]")


def _validate_name(name: str) -> str:
    if match := _INVALID_NAME_CHARACTER.search(name):
        raise ValueError(
            f"Use only ASCII letters, digits, _, -, spaces and Chinese characters, not {match[0]!r}"
        )
    return name


_Name = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_LENGTH),
    AfterValidator(_validate_name),
]
TaskName = Annotated[
    _Name, Field(description="Task name: ASCII letters, digits, _, -, spaces or Chinese.")
]
LabName = Annotated[_Name | None, Field(description="Tianyan lab to file tasks under.")]
AllowHardwareFlag = Annotated[
    StrictBool, Field(description="Required on real hardware; needs the user's consent.")
]
DryRunFlag = Annotated[StrictBool, Field(description="Preview only; send nothing.")]
CloudShots = Annotated[
    StrictInt, Field(ge=1, description="Shots per job; the default limit is 1,000.")
]
RequestId = Annotated[
    Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=128)] | None,
    Field(
        description="Any text, new for each submission. A repeat gives the first outcome, "
        "and sends only an estimate's unsent jobs."
    ),
]


class SubmissionPreview(TypedDict):
    """The reply fields of a dry run. `needs` lists the unmet requirements of a real run."""

    resource_type: str | None
    checked_against_backend: bool
    needs: list[str]


def build_preview(call: ToolCall, request: SubmissionRequest) -> SubmissionPreview:
    """Return the dry-run fields for `request`, without using the network."""
    resource_type = infer_resource_type(request.computer_code)
    if resource_type == HARDWARE:
        request.check_batches()
    requirements = []
    if resource_type != SIMULATOR:
        prefix = "" if resource_type == HARDWARE else "If the backend proves to be hardware: "
        for requirement in call.cloud.submitter.get_unmet_hardware_requirements(request):
            requirements.append(f"{prefix}{requirement}")
    try:
        call.cloud.client.account.require_key()
    except CloudError as error:
        requirements.append(str(error))
    call.context.add_warning(
        "Nothing was sent. A preview does not check that the backend is running or has these "
        "qubits and couplers; a real run checks that before it submits."
    )
    return {"resource_type": resource_type, "checked_against_backend": False, "needs": requirements}


async def _confirm_hardware(call: CloudCall, request: SubmissionRequest, backend: Backend) -> None:
    shots = request.shots
    shots_text = str(shots) if isinstance(shots, int) else f"{min(shots)} to {max(shots)}"
    qualifier = "paid" if backend.is_paid else "real"
    question = (
        f"Run {format_count(request.circuit_count, 'circuit')} of {shots_text} shots "
        f"({request.total_shots} in all) on the {qualifier} quantum computer {backend.code}, as "
        f'"{request.name}"? This spends machine time and cannot be cancelled.'
    )
    await call.services.confirmations.require_confirmation(
        call.mcp_context,
        " ".join([question, *call.context.warnings]),
        call.owner,
        request.fingerprint,
        call.start_time,
    )


async def submit_request(
    call: CloudCall, request: SubmissionRequest | KetlabError, argument_error_code: str
) -> SubmissionResult:
    """Submit `request`, and hold its lock until the reply of `call` is built.

    `request` is an error if the arguments could not be read; a repeat still gets its outcome.
    """
    cloud = call.cloud
    callbacks = SubmissionCallbacks(
        journal=cloud.journal,
        confirm_hardware=partial(_confirm_hardware, call),
        send_progress=call.send_progress,
        add_warning=call.context.add_warning,
        record_submission=call.caller.record_submission,
        is_client_connected=is_client_connected,
    )
    try:
        invocation = await call.run_in_thread(
            Invocation.from_arguments, call.arguments, call.start_time, argument_error_code
        )
        submission = cloud.submitter.submit_request(invocation, request, callbacks)
        result = await call.exit_stack.enter_async_context(submission)
    except RecursionError:
        if isinstance(request, KetlabError):  # it names the argument that is nested too deeply
            raise request from None
        raise
    cloud.transport.is_sandbox |= result.entry.sandbox
    return result


def describe_repetition(result: SubmissionResult) -> dict[str, Any]:
    """Return the reply fields that relate a call to earlier ones."""
    fields: dict[str, Any] = {"repeated": result.repeated}
    if result.resumed_job_count:
        fields["resumed_job_count"] = result.resumed_job_count
    if entry := result.previous:
        ids = {"estimate_id": entry.estimate_id} if entry.plan else {"query_ids": entry.query_ids}
        fields["previous_submission"] = {"time": entry.time, "request_id": entry.request_id, **ids}
    return fields


class LoadedCloudCircuit(NamedTuple, Generic[T]):
    """One circuit argument. `label` names it in error messages."""

    label: str
    prepared: T  # the job text, or the circuit to compile
    circuit: Circuit | None  # None for QCIS with pulse instructions, which also gets no id
    circuit_id: str | None


def load_cloud_circuits(
    call: ToolCall,
    sources: Sequence[object],
    is_batch: bool,
    prepare_circuit: Callable[[str | Circuit, ExecutionContext], tuple[T, Circuit | None]],
) -> list[LoadedCloudCircuit[T]]:
    """Load each of `sources`, pass it to `prepare_circuit`, and store its local circuit."""
    loaded_circuits = []
    for index, source in enumerate(sources):
        label = f"circuits[{index}]" if is_batch else "circuit"
        with error_context(label):
            qcis_or_circuit = load_cloud_source(source, call.resolver, call.context)
            prepared, circuit = prepare_circuit(qcis_or_circuit, call.context)
        circuit_id = call.store_circuit(circuit) if circuit else None
        loaded_circuits.append(LoadedCloudCircuit(label, prepared, circuit, circuit_id))
    return loaded_circuits


def build_batch_field(key: str, values: Sequence[object], is_batch: bool) -> dict[str, Any]:
    """Return all `values` under the plural of `key` for a batch, or the only one under `key`."""
    return {f"{key}s": list(values)} if is_batch else {key: values[0]}
