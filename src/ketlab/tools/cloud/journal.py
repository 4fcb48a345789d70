"""The tool that lists the caller's journaled submissions."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from anyio.to_thread import run_sync
from pydantic import Field, StrictInt
from pydantic_core import to_json

from ketlab.cloud.journal import JournalEntry
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.tool import define_cloud_tool


class SubmissionSummary(TypedDict):
    """One journal entry. A large manifest is replaced by `manifest_resource`."""

    time: str
    backend: str
    name: str
    task_names: list[str]
    shots: int | list[int]
    outcome: str
    query_ids: list[str]
    request_id: str | None
    error_code: str | None
    estimate_id: str | None
    manifest: NotRequired[dict[str, Any] | None]
    manifest_resource: NotRequired[str | None]


class SubmissionListResponse(TypedDict):
    """The reply of list_quantum_submissions."""

    submissions: list[SubmissionSummary]


def _summarize_entry(entry: JournalEntry) -> SubmissionSummary:
    return {
        "time": entry.time,
        "backend": entry.backend,
        "name": entry.name,
        "task_names": entry.task_names,
        "shots": entry.shots,
        "outcome": entry.outcome,
        "query_ids": entry.query_ids,
        "request_id": entry.request_id,
        "error_code": entry.failure.error_code if entry.failure else None,
        "estimate_id": entry.estimate_id,
        "manifest": entry.manifest,
    }


def _summarize_entries(call: ToolCall, entries: Sequence[JournalEntry]) -> list[SubmissionSummary]:
    """Return the summaries. Manifests get a third of the reply, so they never displace the ids."""
    summaries = [_summarize_entry(entry) for entry in call.context.iterate_with_checks(entries)]
    available_bytes = call.settings.max_reply_bytes // 3
    for summary in summaries:
        manifest_json = to_json(summary["manifest"]) if summary["manifest"] else b""
        manifest_bytes = len(manifest_json)
        if manifest_bytes <= available_bytes:
            available_bytes -= manifest_bytes
        else:
            del summary["manifest"]
            render_manifest = partial(bytes, manifest_json)
            summary["manifest_resource"] = call.store_result(render_manifest, manifest_bytes)
    return summaries


@define_cloud_tool("List your submissions", uses_network=False)
async def list_quantum_submissions(
    call: ToolCall,
    limit: Annotated[
        StrictInt, Field(ge=1, le=10_000, description="Maximum number of entries.")
    ] = 20,
    status: Annotated[
        Literal["submitted", "partial", "unknown", "rejected", "not_submitted"] | None,
        Field(description="List only this status; all by default."),
    ] = None,
) -> SubmissionListResponse:
    """List your submissions from this server's journal, newest first, with their query ids,
    estimate ids and manifests. Use it to recover ids after a crash, a time-out or a cancelled call.
    `unknown` means that the task may exist: look for its name in the Tianyan console."""
    cloud = call.cloud
    entries = await run_sync(cloud.journal.list_newest, limit, status)
    cloud.transport.is_sandbox |= any(entry.sandbox for entry in entries)
    return {"submissions": await call.run_in_thread(_summarize_entries, call, entries)}
