"""Tools that read results from Tianyan."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, TypedDict

from anyio.to_thread import run_sync
from pydantic import Field, StrictBool, WithJsonSchema

from ketlab import visualization
from ketlab.cloud.estimates import (
    Estimate,
    compute_estimate,
    get_requested_shots,
    load_manifest,
    parse_task_result,
    reconcile_manifest,
)
from ketlab.cloud.journal import ESTIMATE_PREFIX, JournalEntry
from ketlab.cloud.models import COMPLETED, PROCESSING, CloudTask
from ketlab.cloud.polling import TaskState, poll_tasks
from ketlab.cloud.tianyan.backends import HARDWARE, SINGLE_AMPLITUDE_CODE
from ketlab.errors import CloudError, InvalidInputError, format_value
from ketlab.estimator.job_result import JobResult
from ketlab.estimator.manifest_reader import read_manifest
from ketlab.job_protocol import QUERY_ID
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.response_limit import LazyValue, get_top_outcome_count, summarize_counts
from ketlab.tools.framework.responses import ImageFlag, attach_image, get_title_suffix
from ketlab.tools.framework.tool import define_cloud_tool
from ketlab.visualization.estimate_data import build_estimate_plot_data

WaitSeconds = Annotated[
    float, Field(strict=True, ge=0, le=120, description="Seconds to wait for unfinished tasks.")
]
_BIT_ORDER_NOTE = (
    "In `counts` the first of measured_qubits is the leftmost character, as in local results. "
    "In `probability` it is the rightmost, as Tianyan writes it."
)
_NO_IMAGE_WARNING = "There is no result to draw."


class ExperimentResultResponse(TypedDict, total=False):
    """The reply of get_quantum_experiment_result."""

    query_id: str
    status: str
    upstream_status: int | None
    failure: str | None
    experiment_task_id: str | None
    measured_qubits: list[int] | None
    shots: int | None
    requested_shots: int | None
    counts: LazyValue | None
    probability: dict[str, float] | None
    probability_source: str
    readout_corrected: bool | None
    bit_order: str
    result_status: list[list[int]] | None
    raw_result: dict[str, Any]


def _build_lazy_counts(counts: dict[str, int], bit_count: int) -> LazyValue:
    def build_summary() -> dict[str, Any]:
        top_counts = dict(islice(counts.items(), get_top_outcome_count(bit_count)))
        return summarize_counts(top_counts, len(counts), sum(counts.values()))

    min_json_bytes = len(counts) * (bit_count + 5)
    memory_bytes = min_json_bytes + 100 * len(counts)
    return LazyValue(min_json_bytes, memory_bytes, lambda: counts, build_summary)


def _plot_result(call: ToolCall, result: JobResult) -> bytes:
    shots = len(result.rows)
    heights: Mapping[str, float]
    if shots:
        title = "Raw counts"
        heights = result.counts
    else:
        title = "Tianyan's probabilities"
        # Their keys have the opposite bit order to the counts.
        heights = {
            bits[::-1]: probability
            for bits, probability in result.probabilities.items()
            if probability
        }
    if result.qubits:
        bit_labels = [f"Q{qubit}" for qubit in result.qubits]
    else:
        bit_labels = [f"bit {index}" for index in range(len(next(iter(heights))))]
    title += get_title_suffix(call)
    return visualization.plot_histogram(heights, shots or None, len(heights), bit_labels, title)


def _plot_estimates(call: ToolCall, estimates: Sequence[Estimate]) -> bytes:
    plot_data = [build_estimate_plot_data(estimate) for estimate in estimates]
    return visualization.plot_expectations(plot_data, get_title_suffix(call))


def _warn_about_result(call: ToolCall, result: JobResult, requested_shots: int | None) -> None:
    add_warning = call.context.add_warning
    if result.probability_error:
        cause = call.cloud.client.account.redact_secrets(result.probability_error)
        add_warning(
            "Tianyan's probabilities are invalid, so `probability` is the shots' raw "
            f"frequencies. {cause}"
        )
    elif result.platform_probabilities is None:
        add_warning(
            "Tianyan returned no probabilities, so `probability` is the shots' raw frequencies."
        )
    if result.is_rounded:
        add_warning(f"Tianyan rounded `probability`, which sums to {result.platform_sum:.8g}.")
    if result.qubits is None:
        add_warning("Tianyan did not name the measured qubits. Use the circuit's M instructions.")
    if result.is_inconsistent:
        add_warning("Tianyan's `probability` contradicts its own shots. Use only `counts`.")
    returned_shots = len(result.rows)
    if requested_shots not in (None, returned_shots):
        add_warning(
            f"Tianyan returned {returned_shots} shots, but {requested_shots} were requested."
        )


def _describe_completed_task(
    call: ToolCall,
    query_id: str,
    task: CloudTask,
    entry: JournalEntry | None,
    include_rows: bool,
    include_image: bool,
) -> ExperimentResultResponse:
    """Return the result fields of `task`. `entry` is its journal entry, if there is one."""
    client = call.cloud.client
    if entry and entry.backend == SINGLE_AMPLITUDE_CODE:
        call.context.add_warning(
            f"{SINGLE_AMPLITUDE_CODE} returns no distribution. raw_result is its unparsed response."
        )
        redact_secrets = client.account.redact_secrets
        raw_result = {
            redact_secrets(key): redact_secrets(str(value))
            for key, value in task.raw_result.items()
        }
        return {"raw_result": raw_result}
    result = parse_task_result(client, task, "UPSTREAM_INVALID_RESPONSE")
    requested_shots = get_requested_shots(entry).get(query_id) if entry else None
    _warn_about_result(call, result, requested_shots)
    attach_image(call, include_image, lambda: _plot_result(call, result))
    is_readout_corrected: bool | None = False
    if result.platform_probabilities is not None:
        # A result does not name its backend, so only the journal can tell.
        is_readout_corrected = (entry.resource_type == HARDWARE) if entry else None
    rows = result.rows
    return {
        "measured_qubits": result.qubits,
        "shots": len(rows) or None,
        "requested_shots": requested_shots,
        "counts": _build_lazy_counts(result.counts, len(rows[0])) if rows else None,
        "probability": result.probabilities,
        "probability_source": result.source,
        "readout_corrected": is_readout_corrected,
        "bit_order": _BIT_ORDER_NOTE,
        "result_status": [result.qubits, *rows] if include_rows and result.qubits else None,
    }


@define_cloud_tool("Read a Tianyan result", "INVALID_EXPERIMENT_QUERY_ID")
async def get_quantum_experiment_result(
    call: ToolCall,
    query_id: Annotated[
        str, Field(description="The digits that a submission returned, as a string.")
    ],
    include_result_status: Annotated[
        StrictBool, Field(description="Also return every shot.")
    ] = False,
    wait_seconds: WaitSeconds = 0,
    image: ImageFlag = False,
) -> ExperimentResultResponse:
    """Read a submitted task: status is processing, completed, or failed, which is final. `counts`
    are the raw shots, first measured qubit leftmost. `probability` is Tianyan's own, with its keys
    the other way round, and on hardware it is already corrected for readout error."""
    query_id = query_id.strip()
    if not QUERY_ID.fullmatch(query_id):
        raise InvalidInputError(f"query_id must be 1 to 128 digits, got {format_value(query_id)}.")
    states = await poll_tasks(call.cloud.client, [query_id], wait_seconds, call.send_progress)
    task = states[query_id]
    if isinstance(task, CloudError):
        raise task
    reply: ExperimentResultResponse = {
        "query_id": query_id,
        "status": task.status,
        "upstream_status": {COMPLETED: 0, PROCESSING: 1}.get(task.status),
        "failure": task.failure,
        "experiment_task_id": query_id if task.status == COMPLETED else None,
        "measured_qubits": None,
        "shots": None,
        "counts": None,
        "probability": None,
        "result_status": None,
    }
    if task.status == COMPLETED:
        entry = None
        with suppress(CloudError):  # the result is still returned if the journal is unavailable
            entry = await run_sync(call.cloud.journal.find_by_query_id, query_id)
        result_fields = await call.run_in_thread(
            _describe_completed_task, call, query_id, task, entry, include_result_status, image
        )
        reply.update(result_fields)
    elif image:
        call.context.add_warning(_NO_IMAGE_WARNING)
    return reply


async def _poll_jobs(
    call: ToolCall, query_ids: Sequence[str], wait_seconds: float
) -> dict[str, TaskState]:
    """Poll the jobs whose results no earlier call has left in the cache."""
    cache = call.services.task_cache
    cached_tasks = await call.run_in_thread(cache.get_tasks, call.owner, query_ids)
    uncached_ids = [query_id for query_id in query_ids if query_id not in cached_tasks]
    polled_states = await poll_tasks(
        call.cloud.client, uncached_ids, wait_seconds, call.send_progress
    )
    states = {**cached_tasks, **polled_states}
    await call.run_in_thread(cache.update_tasks, call.owner, states)
    return states


class EstimateResultResponse(TypedDict):
    """The reply of get_quantum_expectation_result."""

    results: list[Estimate]
    note: str


@define_cloud_tool("Read a Tianyan estimate", "INVALID_EXPECTATION_MANIFEST")
async def get_quantum_expectation_result(
    call: ToolCall,
    manifest: Annotated[
        Any,
        WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "object"}]}),
        Field(description="An estimate's estimate_id, or its manifest."),
    ],
    wait_seconds: WaitSeconds = 0,
    image: ImageFlag = False,
) -> EstimateResultResponse:
    """Read an estimate: each circuit's mitigated value, standard_error, raw_value and terms. Its
    status is completed, processing, failed, incomplete_submission, query_error or invalid_result;
    only a completed one has a value."""
    client = call.cloud.client
    journal = call.cloud.journal
    context = call.context
    if isinstance(manifest, str) and manifest.strip().startswith(ESTIMATE_PREFIX):
        manifest = await run_sync(load_manifest, manifest.strip(), journal)
    parsed_manifest = await call.run_in_thread(read_manifest, manifest, context)
    parsed_manifest = await run_sync(
        reconcile_manifest, parsed_manifest, journal, context.add_warning
    )
    statuses = parsed_manifest.submission_statuses
    query_ids = [status.query_id for status in statuses if status.query_id]
    poll_start_time = time.monotonic()
    states = await _poll_jobs(call, query_ids, wait_seconds)
    context.extend_deadline(time.monotonic() - poll_start_time)  # the deadline excludes waiting
    estimates = [
        await call.run_in_thread(compute_estimate, client, parsed_manifest, index, states, context)
        for index in range(parsed_manifest.circuit_count)
    ]
    if image and any(estimate["value"] is not None for estimate in estimates):
        await call.run_in_thread(
            attach_image, call, image, lambda: _plot_estimates(call, estimates)
        )
    elif image:
        call.context.add_warning(_NO_IMAGE_WARNING)
    return {
        "results": estimates,
        "note": "standard_error is shot noise alone: it excludes gate errors, the residual bias "
        "of extrapolation, and drift since calibration. raw_value has no mitigation.",
    }
