"""Compute an estimate from polled tasks, and check its manifest against the journal."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeGuard

from ketlab.cloud.journal import ESTIMATE_PREFIX, Journal, JournalEntry
from ketlab.cloud.models import COMPLETED, FAILED, PROCESSING, CloudTask
from ketlab.cloud.polling import NOT_READ, TaskState
from ketlab.cloud.tianyan.backends import SIMULATOR
from ketlab.cloud.tianyan.client import TianyanClient
from ketlab.cloud.tianyan.results import parse_result
from ketlab.errors import CloudError, InvalidInputError, KetlabError, format_count, format_value
from ketlab.estimator.aggregation import NULL_ESTIMATE_FIELDS, aggregate_results
from ketlab.estimator.job_result import JobResult
from ketlab.estimator.jobs import MeasurementJob
from ketlab.estimator.manifest import Manifest, serialize_job, serialize_observable
from ketlab.job_protocol import QUERY_ID
from ketlab.runtime.context import ExecutionContext

Estimate: TypeAlias = dict[str, Any]

_INVALID_RESULT_CODE = "INVALID_MEASUREMENT_RESULT"
_ORIGINAL_MANIFEST_ADVICE = "list_quantum_submissions has the original and its estimate_id."


def parse_task_result(client: TianyanClient, task: CloudTask, error_code: str) -> JobResult:
    """Return the measurements of a completed `task`, or raise CloudError with `error_code`."""
    try:
        return parse_result(task.raw_result)
    except KetlabError as error:
        cause = client.account.redact_secrets(str(error))
        raise CloudError(error_code, f"Tianyan's result is invalid. {cause}") from None


def _has_failed(state: TaskState | None) -> TypeGuard[CloudTask]:
    return isinstance(state, CloudTask) and state.status == FAILED


def _build_empty_estimate(
    status: str, error_code: str | None = None, message: str | None = None
) -> Estimate:
    return {"status": status, "error_code": error_code, "message": message, **NULL_ESTIMATE_FIELDS}


def _parse_job_result(client: TianyanClient, job: MeasurementJob, task: CloudTask) -> JobResult:
    result = parse_task_result(client, task, _INVALID_RESULT_CODE)
    if sorted(result.qubits or ()) != sorted(job.qubits):
        raise CloudError(
            _INVALID_RESULT_CODE,
            f"A job should have measured qubits {format_value(list(job.qubits))}, but its result "
            f"has {format_value(result.qubits)}.",
        )
    return result


def _warn_about_results(
    client: TianyanClient,
    results: Sequence[tuple[MeasurementJob, JobResult]],
    context: ExecutionContext,
) -> None:
    # A job with no shots at all is read from its probabilities, which has its own warning.
    incomplete = [(job, result) for job, result in results if 0 < len(result.rows) < job.shots]
    if incomplete:
        first_job, _ = incomplete[0]
        returned_shots = sum(len(result.rows) for _, result in incomplete)
        requested_shots = sum(job.shots for job, _ in incomplete)
        context.add_warning(
            "Tianyan returned fewer shots than requested for "
            f"{format_count(len(incomplete), 'job')} of circuit {first_job.circuit_index}: "
            f"{returned_shots} of {requested_shots}. `value` and `standard_error` use the shots "
            "that were returned."
        )
    errors = [result.probability_error for _, result in results if result.probability_error]
    if errors:
        context.add_warning(
            f"Tianyan's probabilities are invalid for {format_count(len(errors), 'job')}, so only "
            f"the shots were used. {client.account.redact_secrets(errors[0])}"
        )


def _evaluate_tasks(
    client: TianyanClient,
    manifest: Manifest,
    job_states: Sequence[tuple[MeasurementJob, TaskState | None]],
    context: ExecutionContext,
) -> Estimate:
    """Return the estimate for one circuit's jobs. A job with no query id has the state None."""
    states = [state for _, state in job_states]
    for state in states:
        if _has_failed(state):  # final, regardless of the other jobs
            return _build_empty_estimate(FAILED, message=state.failure)
    if errors := [state for state in states if isinstance(state, CloudError)]:
        reported_error = min(errors, key=lambda error: error.retryable)  # prefer a final error
        return _build_empty_estimate("query_error", reported_error.code, str(reported_error))
    try:
        results = [
            (job, _parse_job_result(client, job, state))
            for job, state in job_states
            if isinstance(state, CloudTask) and state.status == COMPLETED
        ]
    except CloudError as error:
        return _build_empty_estimate("invalid_result", error.code, str(error))
    if any(state is None for state in states):
        return _build_empty_estimate("incomplete_submission")
    if unread_count := sum(state is NOT_READ for state in states):
        message = (
            f"{unread_count} of {len(states)} jobs were not read within the timeout. Call "
            "get_quantum_expectation_result again, with wait_seconds up to 120; this server keeps "
            "the results that it has read."
        )
        return _build_empty_estimate(PROCESSING, message=message)
    if len(results) < len(states):
        return _build_empty_estimate(PROCESSING)
    _warn_about_results(client, results, context)
    return _build_empty_estimate(COMPLETED) | aggregate_results(manifest, results, context)


def compute_estimate(
    client: TianyanClient,
    manifest: Manifest,
    circuit_index: int,
    states_by_id: Mapping[str, TaskState],
    context: ExecutionContext,
) -> Estimate:
    """Return one circuit's estimate. It has a value only if every job has a valid result."""
    job_states = []
    query_ids = []
    for job, status in zip(manifest.jobs, manifest.submission_statuses, strict=True):
        if job.circuit_index != circuit_index:
            continue
        job_states.append((job, states_by_id[status.query_id] if status.query_id else None))
        if status.query_id:
            query_ids.append(status.query_id)
    estimate = {
        "circuit_index": circuit_index,
        **_evaluate_tasks(client, manifest, job_states, context),
        "query_ids": query_ids,
    }
    if estimate["status"] == FAILED:
        estimate["failed_query_ids"] = [
            query_id for query_id in query_ids if _has_failed(states_by_id[query_id])
        ]
    return estimate


def load_manifest(estimate_id: str, journal: Journal) -> dict[str, Any] | None:
    """Return the manifest that `journal` holds for `estimate_id`, or raise InvalidInputError."""
    query_id = estimate_id.removeprefix(ESTIMATE_PREFIX)
    entry = journal.find_by_query_id(query_id) if QUERY_ID.fullmatch(query_id) else None
    if entry is None or entry.estimate_id != estimate_id:
        raise InvalidInputError(
            f"The journal has no {format_value(estimate_id)}. Use an estimate_id from "
            "list_quantum_submissions, or pass the manifest itself."
        )
    return entry.manifest


def get_requested_shots(entry: JournalEntry) -> dict[str, int]:
    """Return the shots that were requested for each query id of `entry`."""
    shots = entry.shots if isinstance(entry.shots, list) else [entry.shots] * len(entry.posts)
    return {
        query_id: shot_count
        for post, shot_count in zip(entry.posts, shots, strict=True)
        for query_id in post.query_ids
    }


def _with_requested_shots(manifest: Manifest, entries: list[JournalEntry]) -> Manifest:
    """Use the journal's shots: version 1 records none, and a resubmitted job's may differ."""
    shots_by_id: dict[str | None, int] = {}
    for entry in entries:
        shots_by_id.update(get_requested_shots(entry).items())
    jobs = [
        job._replace(shots=shots_by_id.get(status.query_id, job.shots))
        for job, status in zip(manifest.jobs, manifest.submission_statuses, strict=True)
    ]
    return replace(manifest, jobs=jobs)


def _find_journal_entries(manifest: Manifest, journal: Journal) -> list[JournalEntry]:
    """Return the entries of the manifest's jobs. One entry usually covers all of them."""
    entries = []
    covered_ids: set[str] = set()
    for status in manifest.submission_statuses:
        if status.query_id is None or status.query_id in covered_ids:
            continue
        if entry := journal.find_by_query_id(status.query_id):
            entries.append(entry)
            covered_ids.update(entry.query_ids)
    return entries


def _check_jobs(manifest: Manifest, original: dict[str, Any]) -> None:
    """Reject swapped query ids in a retyped manifest, which would give a plausible wrong value."""
    submitted_jobs = {job["query_id"]: job for job in original["jobs"] if job["query_id"]}
    compared_keys = ["pauli", "qubits", "fold"]
    if original["circuit_count"] == manifest.circuit_count > 1:
        compared_keys.append("circuit_index")
    for job, status in zip(manifest.jobs, manifest.submission_statuses, strict=True):
        stated = serialize_job(job, version=2)
        submitted = {"fold": 1, **submitted_jobs.get(status.query_id, stated)}
        for key in compared_keys:
            if submitted[key] != stated[key]:
                raise InvalidInputError(
                    f"The task {status.query_id} measured {submitted['pauli']} with {key} "
                    f"{format_value(submitted[key])}, but the manifest has "
                    f"{format_value(stated[key])}. {_ORIGINAL_MANIFEST_ADVICE}"
                )


def reconcile_manifest(
    manifest: Manifest, journal: Journal, add_warning: Callable[[str], None]
) -> Manifest:
    """Check `manifest` against `journal`, and fill in the fields that version 1 lacks."""
    try:
        entries = _find_journal_entries(manifest, journal)
    except CloudError:
        return manifest
    estimate_entries = [(entry, original) for entry in entries if (original := entry.manifest)]
    for _, original in estimate_entries:
        _check_jobs(manifest, original)
    manifest = _with_requested_shots(manifest, entries)
    if not estimate_entries:
        return manifest
    backend_codes = {entry.backend for entry in entries}
    if len(backend_codes) > 1:
        raise InvalidInputError(
            f"The manifest's jobs ran on different backends: {', '.join(sorted(backend_codes))}."
        )
    main_entry, original = max(estimate_entries, key=lambda pair: len(pair[0].posts))
    readout = {int(qubit): (f0, f1) for qubit, (f0, f1) in main_entry.readout.items()}
    is_simulator = main_entry.resource_type == SIMULATOR
    if original["observable"] != serialize_observable(manifest.observable):
        add_warning(
            f"This observable is not the one that was submitted. {_ORIGINAL_MANIFEST_ADVICE}"
        )
    if manifest.version == 1:
        return replace(manifest, simulator=is_simulator, readout=readout)
    if manifest.simulator != is_simulator or manifest.readout != readout:
        add_warning(
            f"This readout calibration differs from the submission's. {_ORIGINAL_MANIFEST_ADVICE}"
        )
    return manifest
