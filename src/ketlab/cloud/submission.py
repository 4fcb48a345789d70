"""The only code path that submits to Tianyan.

In order: look for a repeat, check the backend and circuits, obtain consent for hardware, write the
journal, and send each POST once.
"""

import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

import anyio
import anyio.lowlevel
from anyio.to_thread import run_sync

from ketlab.circuit.device import Device
from ketlab.cloud.calibration import fetch_submission_device
from ketlab.cloud.journal import Journal, JournalEntry
from ketlab.cloud.models import SubmissionOutcome
from ketlab.cloud.repeats import Invocation, SubmissionHistory, can_resume, lock_history
from ketlab.cloud.request import SubmissionRequest
from ketlab.cloud.tianyan.backends import (
    HARDWARE,
    SINGLE_AMPLITUDE_LABEL,
    Backend,
    infer_resource_type,
    is_documented,
    resolve_backend,
)
from ketlab.cloud.tianyan.client import TianyanClient
from ketlab.cloud.tianyan.validation import check_circuit
from ketlab.errors import (
    CloudError,
    KetlabError,
    error_context,
    format_count,
    format_value,
    translate_error_code,
)
from ketlab.estimator.manifest import select_readout_fidelities
from ketlab.job_protocol import NOT_SUBMITTED, REJECTED, SUBMITTED
from ketlab.runtime.admission import POLL_SECONDS
from ketlab.runtime.cancellation import CancellationGroup

MAX_NAME_LENGTH = 100
# Journaled before each POST, so that it is the outcome if the process dies.
_IN_FLIGHT_OUTCOME = SubmissionOutcome.create_unknown(
    "The server stopped before it recorded Tianyan's response."
)


@dataclass(frozen=True)
class SubmissionCallbacks:
    """The caller's journal, and the steps of a submission that the tool layer performs."""

    journal: Journal
    confirm_hardware: Callable[[SubmissionRequest, Backend], Awaitable[None]]
    send_progress: Callable[[int, int, str], Awaitable[None]]
    add_warning: Callable[[str], None]
    record_submission: Callable[[str], None] | None  # receives the status of each POST
    is_client_connected: Callable[[], Awaitable[bool]]


class SubmissionResult(NamedTuple):
    """The journal entry that answers a call, and its relation to earlier calls."""

    entry: JournalEntry
    repeated: bool  # an earlier call created `entry`
    resumed_job_count: int = 0  # jobs that this call added to that entry
    previous: JournalEntry | None = None  # an identical submission that this one is in addition to
    has_same_jobs: bool = True  # the call's arguments were read, and give the jobs of `entry`


async def _record_delivery(entry: JournalEntry, callbacks: SubmissionCallbacks) -> None:
    """Record the reply as delivered, unless the call is cancelled or its client disconnected."""
    if entry.delivery_time is not None or entry.outcome == NOT_SUBMITTED:
        return
    if not await callbacks.is_client_connected():
        return
    with suppress(CloudError):  # the reply holds the ids, so a journal failure must not replace it
        is_deliverable = False
        try:
            await run_sync(callbacks.journal.save_entry, replace(entry, delivery_time=time.time()))
            await anyio.lowlevel.checkpoint()  # the stream may have broken during the write
            is_deliverable = await callbacks.is_client_connected()
        finally:
            if not is_deliverable:
                with anyio.CancelScope(shield=True), suppress(CloudError):
                    await run_sync(callbacks.journal.save_entry, entry)


def _describe_progress(entry: JournalEntry) -> str:
    id_suffix = f", as {entry.estimate_id}" if entry.estimate_id else ""
    return (
        f"The call at {entry.time} submitted {entry.submitted_count} of {len(entry.posts)} "
        f"jobs{id_suffix}."
    )


def _generate_task_names(request: SubmissionRequest) -> list[str]:
    """Return a name for each POST. Tianyan may reject duplicates, so an estimate's are unique."""
    if request.plan is None:
        return [request.name]
    random_tag = secrets.token_hex(4)
    suffixes = (f"-{random_tag}-{number}" for number in range(1, len(request.posts) + 1))
    return [request.name[: MAX_NAME_LENGTH - len(suffix)] + suffix for suffix in suffixes]


class InFlightSubmissions:
    """Counts one server's POSTs in flight, so that a shutdown can wait for them."""

    def __init__(self) -> None:
        self.post_count = 0
        self.preflight_checks = CancellationGroup()

    @property
    def is_stopping(self) -> bool:
        """True once a shutdown has begun."""
        return self.preflight_checks.is_cancelled

    @contextmanager
    def track_post(self) -> Iterator[None]:
        """Count the block as a POST in flight, and shield it from cancellation."""
        self.post_count += 1
        try:
            with anyio.CancelScope(shield=True):
                yield
        finally:
            self.post_count -= 1

    def require_running(self) -> None:
        """Raise a retryable CloudError if the server is shutting down."""
        if self.is_stopping:
            message = "The server is stopping, so this request created no task. Try again."
            raise CloudError("SERVER_STOPPING", message, retryable=True)

    async def drain_submissions(self) -> None:
        """Reject new POSTs, and wait until the outcomes of those in flight are in the journal."""
        self.preflight_checks.cancel_scopes()
        while self.post_count:
            await anyio.sleep(POLL_SECONDS)


class Submitter:
    """Checks, journals and sends one caller's submissions.

    The embedded sandbox spends nothing, so it needs neither `is_hardware_enabled` nor the user's
    confirmation.
    """

    def __init__(
        self,
        client: TianyanClient,
        in_flight: InFlightSubmissions,
        *,
        is_hardware_enabled: bool,
        is_embedded_sandbox: bool,
    ) -> None:
        self._client = client
        self._in_flight = in_flight
        self._is_hardware_enabled = is_hardware_enabled
        self._is_embedded_sandbox = is_embedded_sandbox

    def get_unmet_hardware_requirements(self, request: SubmissionRequest) -> list[CloudError]:
        """Return an error for each opt-in that `request` lacks for running on hardware."""
        quoted_code = format_value(request.computer_code)
        errors = []
        if not (self._is_hardware_enabled or self._is_embedded_sandbox):
            message = (
                f"{quoted_code} is hardware, and this server has hardware submission disabled. Its "
                "operator can set TIANYAN_ALLOW_HARDWARE_SUBMISSION=true; simulators do not need "
                "it."
            )
            errors.append(CloudError("HARDWARE_SUBMISSION_DISABLED", message))
        if not request.allow_hardware:
            message = (
                f"{quoted_code} is hardware and may cost money. Ask the user, then set "
                "allow_hardware to true."
            )
            errors.append(CloudError("HARDWARE_CONFIRMATION_REQUIRED", message))
        return errors

    def _enforce_hardware_requirements(self, request: SubmissionRequest) -> None:
        if errors := self.get_unmet_hardware_requirements(request):
            raise errors[0]
        request.check_batches()

    async def _resolve_and_check_backend(self, request: SubmissionRequest) -> Backend:
        expected_type = infer_resource_type(request.computer_code)
        if expected_type == HARDWARE:  # before any use of the network
            self._enforce_hardware_requirements(request)
        if is_documented(request.computer_code):
            self._client.account.require_key()
        try:
            backend = resolve_backend(request.computer_code, await self._client.list_backends())
        except CloudError as error:
            if error.code.startswith("RESOURCE_") and not is_documented(request.computer_code):
                raise CloudError("UNSUPPORTED_BACKEND", str(error)) from None
            raise
        if expected_type not in (None, backend.resource_type):
            raise CloudError(
                "BACKEND_POLICY_MISMATCH",
                f"The code {backend.code} implies a {expected_type}, but Tianyan lists it as a "
                f"{backend.resource_type}. Nothing was sent.",
            )
        if backend.resource_type == HARDWARE:
            self._enforce_hardware_requirements(request)
        if request.plan is not None and backend.label == SINGLE_AMPLITUDE_LABEL:
            raise CloudError(
                "UNSUPPORTED_BACKEND", f"{backend.code} returns no samples. Use tianyan_sw."
            )
        if backend.operational_status != "running":
            message = (
                f"{backend.code} is not running ({backend.operational_status}). Try later, or "
                "choose another backend."
            )
            raise CloudError("BACKEND_UNAVAILABLE", message, retryable=True)
        return backend

    async def _check_circuits(
        self, request: SubmissionRequest, backend: Backend, callbacks: SubmissionCallbacks
    ) -> Device | None:
        """Check every circuit against `backend`, and return the device that was used, if any."""
        device = None
        if backend.resource_type == HARDWARE:
            device = await fetch_submission_device(
                self._client, backend, request.plan, callbacks.add_warning
            )
        label_suffix = ""
        if device and request.device and replace(request.device, backend=device.backend) != device:
            label_suffix = f", compiled for a device that differs from the current {backend.code}"
            callbacks.add_warning(
                f"`device` differs from the current {backend.code}, so better qubits may exist. "
                "Readout correction uses the backend's own calibration."
            )
        with translate_error_code(request.argument_error_code):
            for post in request.posts:
                await anyio.lowlevel.checkpoint()
                for label, circuit in post.circuits:
                    with error_context(label + label_suffix):
                        check_circuit(circuit, post.shots, backend, device)
        return device

    async def _run_preflight_checks(
        self, request: SubmissionRequest, callbacks: SubmissionCallbacks
    ) -> tuple[Backend, Device | None]:
        """Check the backend, the circuits and the key, and then obtain consent for hardware."""
        # The call has sent nothing yet, so a shutdown can end it here with a retryable error.
        with self._in_flight.preflight_checks.open_scope():
            backend = await self._resolve_and_check_backend(request)
            device = await self._check_circuits(request, backend, callbacks)
            await self._client.account.get_token()  # an invalid key fails before the user is asked
            if backend.resource_type == HARDWARE and not self._is_embedded_sandbox:
                await callbacks.confirm_hardware(request, backend)
        self._in_flight.require_running()
        return backend, device

    @asynccontextmanager
    async def submit_request(
        self,
        invocation: Invocation,
        request: SubmissionRequest | KetlabError,
        callbacks: SubmissionCallbacks,
    ) -> AsyncIterator[SubmissionResult]:
        """Submit `request`, or find the submission that it repeats, and yield the result.

        The block builds the reply, or raises the outcome as a CloudError; repeats wait for it.
        `request` is an error if the arguments could not be read. That error is raised unless the
        call repeats an earlier one.
        """
        parsed_request = request if isinstance(request, SubmissionRequest) else None
        async with lock_history(callbacks.journal, invocation, parsed_request) as history:
            if original := history.original:
                result = await self._repeat_submission(original, invocation, request, callbacks)
            elif isinstance(request, SubmissionRequest):
                result = await self._start_submission(history, invocation, request, callbacks)
            else:
                raise request
            try:
                yield result
            except CloudError:
                await _record_delivery(result.entry, callbacks)
                raise
            await _record_delivery(result.entry, callbacks)

    async def _start_submission(
        self,
        history: SubmissionHistory,
        invocation: Invocation,
        request: SubmissionRequest,
        callbacks: SubmissionCallbacks,
    ) -> SubmissionResult:
        previous = history.previous
        if previous and invocation.request_id is None:
            callbacks.add_warning(
                f"The same submission was made at {previous.time}, as "
                f"{previous.estimate_id or ', '.join(previous.query_ids)}. This one is additional."
            )
        backend, device = await self._run_preflight_checks(request, callbacks)
        readout = {}
        if request.plan and device:
            readout = select_readout_fidelities(request.plan, device.readout_fidelities)
        entry = JournalEntry(
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            request_id=invocation.request_id,
            fingerprint=request.fingerprint,
            backend=backend.code,
            resource_type=backend.resource_type or "",
            name=request.name,
            lab_name=request.lab_name,
            shots=request.shots,
            sandbox=self._client.transport.is_sandbox,
            task_names=_generate_task_names(request),
            posts=[SubmissionOutcome(NOT_SUBMITTED)] * len(request.posts),
            plan=request.plan,
            readout=readout,
            arguments_hash=invocation.arguments_hash,
        )
        entry = await self._send_posts(request, entry, range(len(request.posts)), callbacks)
        return SubmissionResult(entry, repeated=False, previous=previous)

    async def _repeat_submission(
        self,
        entry: JournalEntry,
        invocation: Invocation,
        request: SubmissionRequest | KetlabError,
        callbacks: SubmissionCallbacks,
    ) -> SubmissionResult:
        """Resume `entry` if that is allowed; otherwise return its outcome and send nothing."""
        if isinstance(request, SubmissionRequest):
            request = request.variants.get(entry.fingerprint, request)
        has_same_jobs = (
            isinstance(request, SubmissionRequest) and request.fingerprint == entry.fingerprint
        )
        if isinstance(request, KetlabError):
            callbacks.add_warning(
                "This reply comes from the journal, and nothing was sent, because the arguments "
                f"cannot be read now: {request}"
            )
        elif not has_same_jobs:
            callbacks.add_warning(
                "This reply comes from the journal, and nothing was sent, because the arguments "
                "now give jobs that do not match the journal's hash. The submission cannot be "
                "resumed."
            )
        elif can_resume(entry, invocation, request):
            return await self._resume_submission(entry, request, callbacks)
        if invocation.request_id is None:
            callbacks.add_warning(
                f"Nothing was sent: this is the outcome of the identical call at {entry.time}. A "
                "new request_id creates new tasks."
            )
        return SubmissionResult(entry, repeated=True, has_same_jobs=has_same_jobs)

    async def _resume_submission(
        self, entry: JournalEntry, request: SubmissionRequest, callbacks: SubmissionCallbacks
    ) -> SubmissionResult:
        """Send the POSTs of `entry` that certainly created no task."""
        indices = entry.unsent_indices
        progress = _describe_progress(entry)
        callbacks.add_warning(
            f"{progress} This call is only for the {format_count(len(indices), 'unsent job')}."
        )
        try:
            # The checks and the user's consent cover only the jobs that will be sent.
            unsent_request = replace(request, posts=[request.posts[index] for index in indices])
            _, device = await self._run_preflight_checks(unsent_request, callbacks)
            resumed_entry = await self._send_posts(request, entry, indices, callbacks)
        except CloudError as error:
            message = f"{progress} This call added none: {error}"
            raise CloudError(error.code, message, retryable=error.retryable) from None
        if entry.plan and device:
            current_readout = select_readout_fidelities(entry.plan, device.readout_fidelities)
            if current_readout != entry.readout:
                callbacks.add_warning(
                    f"The readout calibration of {entry.backend} has changed since {entry.time}. "
                    "All jobs are corrected with the earlier one, which can bias the value."
                )
        added_count = resumed_entry.submitted_count - entry.submitted_count
        return SubmissionResult(resumed_entry, repeated=True, resumed_job_count=added_count)

    async def _send_posts(
        self,
        request: SubmissionRequest,
        entry: JournalEntry,
        indices: Sequence[int],
        callbacks: SubmissionCallbacks,
    ) -> JournalEntry:
        """Send the POSTs at `indices`, stop at the first failure, and return the updated entry."""
        save_entry = callbacks.journal.save_entry
        entry = replace(entry, delivery_time=None)
        for sent_count, index in enumerate(indices):
            if sent_count:
                await callbacks.send_progress(sent_count, len(indices), "Submitting")
            await anyio.lowlevel.checkpoint()
            # Between the two journal writes, a cancellation or a shutdown must wait.
            with self._in_flight.track_post():
                try:
                    token = await self._client.account.get_token()
                    self._in_flight.require_running()
                    entry = await run_sync(save_entry, entry.with_post(index, _IN_FLIGHT_OUTCOME))
                except CloudError as error:
                    if not sent_count:
                        raise
                    outcome = SubmissionOutcome(
                        REJECTED, (), error.code, str(error), error.retryable
                    )
                else:
                    outcome = await self._send_post(request, entry, index, token)
                entry = entry.with_post(index, outcome)
                try:
                    await run_sync(save_entry, entry)
                except CloudError:
                    callbacks.add_warning(
                        "The journal could not be updated. Keep the ids in this reply."
                    )
                if callbacks.record_submission:
                    await run_sync(callbacks.record_submission, outcome.status)
            if outcome.status != SUBMITTED:
                break
        return entry

    async def _send_post(
        self, request: SubmissionRequest, entry: JournalEntry, index: int, token: str
    ) -> SubmissionOutcome:
        post = request.posts[index]
        task_name = entry.task_names[index]
        try:
            outcome = await self._client.submit_circuits(
                token, entry.backend, post.texts, post.shots, task_name, entry.lab_name
            )
        except Exception:  # the request may have been sent before the error
            return SubmissionOutcome.create_unknown("An unexpected error interrupted the request.")
        if set(outcome.query_ids) & set(entry.query_ids):
            return SubmissionOutcome.create_unknown("Tianyan returned an earlier job's query id.")
        return outcome
