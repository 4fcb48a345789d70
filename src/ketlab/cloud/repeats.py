"""Decide whether a call repeats a journaled submission, and whether it may resume that one."""

import hashlib
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyio.to_thread import run_sync

from ketlab.cloud.journal import PARTIAL, Journal, JournalEntry, sort_newest_first
from ketlab.cloud.request import SubmissionRequest
from ketlab.cloud.tianyan.backends import canonicalize_backend_code
from ketlab.errors import CloudError, format_value
from ketlab.formats.loader import FILE_PREFIX
from ketlab.job_protocol import REJECTED, UNKNOWN

_UNHASHED_ARGUMENTS = ("request_id", "allow_hardware", "dry_run")  # they do not affect the tasks


@dataclass(frozen=True)
class Invocation:
    """A tool call's raw arguments, which identify it even after its circuit ids have expired."""

    arguments: Mapping[str, Any]
    arguments_hash: str
    reads_files: bool  # if so, equal arguments can mean different circuits
    start_time: float  # Unix time of the first round, if the call waited for a confirmation
    argument_error_code: str

    @classmethod
    def from_arguments(
        cls, arguments: Mapping[str, Any], start_time: float, argument_error_code: str
    ) -> "Invocation":
        """Hash the `arguments` of a call that arrived at the Unix time `start_time`."""
        hash_input = {
            name: value for name, value in arguments.items() if name not in _UNHASHED_ARGUMENTS
        }
        hash_input["computer_code"] = canonicalize_backend_code(hash_input["computer_code"])
        serialized = json.dumps(hash_input, sort_keys=True)
        digest = hashlib.sha256(serialized.encode()).hexdigest()
        return cls(arguments, digest, FILE_PREFIX in serialized, start_time, argument_error_code)

    @property
    def request_id(self) -> str | None:
        """The caller's idempotency key, if any."""
        return self.arguments.get("request_id")

    def is_concurrent_with(self, entry: JournalEntry) -> bool:
        """Return True if this call arrived before the reply for `entry` was delivered."""
        if entry.delivery_time is None:
            return False
        return self.start_time < entry.delivery_time <= time.time()

    def is_same_call(self, entry: JournalEntry, request: SubmissionRequest | None) -> bool:
        """Return True if `entry` records the same call. `request` is None if it is unreadable."""
        if request is not None and entry.fingerprint in request.variants:
            return True
        if entry.arguments_hash is None:
            return request is None and self._has_recorded_arguments(entry)
        is_hash_conclusive = request is None or not self.reads_files
        return is_hash_conclusive and entry.arguments_hash == self.arguments_hash

    def _has_recorded_arguments(self, entry: JournalEntry) -> bool:
        """Compare the arguments with an entry of journal format 1, which has no arguments hash."""
        arguments = self.arguments
        backend_code = canonicalize_backend_code(arguments["computer_code"])
        circuit_count = len(arguments["circuits"]) if "circuits" in arguments else 1
        # A failed experiment has no query ids, so its count is 0.
        recorded_count = entry.plan["circuit_count"] if entry.plan else len(entry.query_ids)
        return (
            backend_code == canonicalize_backend_code(entry.backend)
            and arguments["name"] == entry.name
            and arguments.get("lab_name") == entry.lab_name
            and arguments.get("shots") in (None, entry.shots)
            and ("observable" in arguments) == (entry.plan is not None)
            and recorded_count in (0, circuit_count)
        )


class SubmissionHistory(NamedTuple):
    """The journal entries that relate to a call."""

    original: JournalEntry | None = None  # the submission that the call repeats
    previous: JournalEntry | None = None  # an identical, finished one that it does not repeat


def _find_by_request_id(
    journal: Journal, request_id: str, invocation: Invocation, request: SubmissionRequest | None
) -> JournalEntry | None:
    entry = journal.find_by_request_id(request_id)
    if entry is None and journal.is_spent_under_another_key(request_id):
        raise CloudError(
            invocation.argument_error_code,
            f"The request_id {format_value(request_id)} was used under another Tianyan key, so its "
            "tasks may exist. Nothing was sent now. With that key, list_quantum_submissions shows "
            "them. A new request_id creates new tasks.",
        )
    if entry is not None and not invocation.is_same_call(entry, request):
        raise CloudError(
            invocation.argument_error_code,
            f"The request_id {format_value(request_id)} was used at {entry.time} for other "
            f"arguments or file contents, with the outcome {entry.outcome!r}. Nothing was sent "
            "now. A new request_id creates new tasks; list_quantum_submissions shows the earlier "
            "ones.",
        )
    return entry


def _is_unfinished(entry: JournalEntry) -> bool:
    return entry.delivery_time is None or entry.outcome == PARTIAL


def _select_original(entries: list[JournalEntry], invocation: Invocation) -> JournalEntry | None:
    """Return the entry that a call without a request_id repeats. `entries` is newest first."""
    if not entries:
        return None
    newest = entries[0]
    for entry in entries:
        # An entry without a request_id can be found in no other way, so a newer one cannot hide it.
        is_eligible = entry is newest or entry.request_id is None
        if is_eligible and (_is_unfinished(entry) or invocation.is_concurrent_with(entry)):
            return entry
    return newest if newest.outcome == UNKNOWN else None


def _find_matches(
    journal: Journal,
    invocation: Invocation,
    request: SubmissionRequest | None,
    *,
    under_other_keys: bool = False,
) -> list[JournalEntry]:
    fingerprints = list(request.variants) if request else []
    candidates = journal.find_by_hash(
        invocation.arguments_hash, fingerprints, under_other_keys=under_other_keys
    )
    return [entry for entry in candidates if invocation.is_same_call(entry, request)]


def _filter_unrejected_entries(entries: list[JournalEntry]) -> list[JournalEntry]:
    """Omit rejected entries, which created no task and must not hide an entry that may have."""
    return [entry for entry in entries if entry.outcome != REJECTED]


def _reject_repeat_under_another_key(
    journal: Journal,
    invocation: Invocation,
    request: SubmissionRequest | None,
    own_matches: list[JournalEntry],
) -> None:
    """Raise CloudError if the call repeats one that a single user made with another Tianyan key."""
    other_matches = _find_matches(journal, invocation, request, under_other_keys=True)
    entries = sort_newest_first(_filter_unrejected_entries(own_matches + other_matches))
    if _select_original(entries, invocation) in other_matches:
        raise CloudError(
            invocation.argument_error_code,
            "The same call was made under another Tianyan key, and its tasks may exist. Nothing "
            "was sent now. With that key, list_quantum_submissions shows its outcome. A new "
            "request_id creates new tasks.",
        )


def _find_history(
    journal: Journal, invocation: Invocation, request: SubmissionRequest | None
) -> SubmissionHistory:
    request_id = invocation.request_id
    if request_id and (original := _find_by_request_id(journal, request_id, invocation, request)):
        return SubmissionHistory(original=original)
    matches = _find_matches(journal, invocation, request)
    unrejected_matches = _filter_unrejected_entries(matches)
    if request_id is None:
        for entries in (unrejected_matches, matches):
            if original := _select_original(entries, invocation):
                return SubmissionHistory(original=original)
        _reject_repeat_under_another_key(journal, invocation, request, matches)
    if unrejected_matches and unrejected_matches[0].query_ids:
        return SubmissionHistory(previous=unrejected_matches[0])
    return SubmissionHistory()


def _get_lock_name(request_id: str | None, call_hash: str) -> tuple[str, str]:
    return ("request_id", request_id) if request_id else ("hash", call_hash)


@asynccontextmanager
async def lock_history(
    journal: Journal, invocation: Invocation, request: SubmissionRequest | None
) -> AsyncIterator[SubmissionHistory]:
    """Wait for any running call that this one repeats, and exclude its repeats during the block.

    An entry is written only under its own lock. One lock is held at a time, so none can deadlock.
    """
    invocation_lock_name = _get_lock_name(invocation.request_id, invocation.arguments_hash)
    lock_name = invocation_lock_name
    while True:
        async with journal.acquire_lock(lock_name):
            history = await run_sync(_find_history, journal, invocation, request)
            required_lock_name = invocation_lock_name
            if entry := history.original:
                call_hash = entry.arguments_hash or entry.fingerprint
                required_lock_name = _get_lock_name(entry.request_id, call_hash)
            if required_lock_name == lock_name:
                yield history
                return
        lock_name = required_lock_name


def can_resume(entry: JournalEntry, invocation: Invocation, request: SubmissionRequest) -> bool:
    """Return True if this call should send the unsent jobs of `entry`, the one it repeats."""
    if not entry.unsent_indices or request.fingerprint != entry.fingerprint:
        return False
    if invocation.is_concurrent_with(entry):  # it was made before the failure, so is not a retry
        return False
    if invocation.request_id:
        return True
    # Without a request_id, only a caller who has received the partial outcome asks for the rest.
    return entry.delivery_time is not None and entry.outcome == PARTIAL
