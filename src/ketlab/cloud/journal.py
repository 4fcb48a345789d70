"""The write-ahead journal: each submission is recorded before its POST, so no crash loses one."""

import json
import sqlite3
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import anyio

from ketlab.cloud.locks import NamedLock
from ketlab.cloud.models import SubmissionOutcome, update_stored_advice
from ketlab.cloud.tianyan.backends import SIMULATOR
from ketlab.errors import CloudError
from ketlab.estimator.manifest import JobSubmissionStatus, complete_manifest
from ketlab.job_protocol import NOT_SUBMITTED, REJECTED, SUBMITTED, UNKNOWN
from ketlab.runtime.admission import POLL_SECONDS
from ketlab.storage import Database, describe_storage_error

PARTIAL = "partial"
ESTIMATE_PREFIX = "estimate:"
# A single user's entries are owned by a hash of the Tianyan key with this many digits, which no
# other owner has. Those whose key was not recorded are owned by SINGLE_USER.
SINGLE_USER = "single_user"
SINGLE_USER_HASH_LENGTH = 32
_MAX_HASH_MATCHES = 20
_TEST_ENTRY_BYTES = 8192  # more than a page, so the entry cannot fit in space that is in use
# The tenant database has these tables too, so add each new migration to identity/schema.py.
MIGRATIONS = [
    [
        """CREATE TABLE submissions (
            id INTEGER PRIMARY KEY,
            owner TEXT NOT NULL,
            upstream TEXT NOT NULL,
            spent_request_id TEXT,
            outcome TEXT NOT NULL,
            entry TEXT NOT NULL,
            UNIQUE (owner, upstream, spent_request_id)
        )""",
        "CREATE INDEX submissions_by_time ON submissions (owner, upstream, id)",
        """CREATE TABLE query_ids (
            query_id TEXT NOT NULL,
            submission INTEGER NOT NULL REFERENCES submissions,
            PRIMARY KEY (query_id, submission)
        )""",
    ],
    [  # entries may also have the keys arguments_hash and delivery_time
        "CREATE INDEX submissions_by_request_id ON submissions (spent_request_id)",
        """CREATE INDEX submissions_by_fingerprint
            ON submissions (json_extract(entry, '$.fingerprint'))""",
        """CREATE INDEX submissions_by_arguments_hash
            ON submissions (json_extract(entry, '$.arguments_hash'))""",
    ],
]


@dataclass(frozen=True)
class JournalEntry:
    """One call's submission, with an outcome for each POST, sent or not. It holds no circuit."""

    time: str
    request_id: str | None
    fingerprint: str
    backend: str
    resource_type: str
    name: str
    lab_name: str | None
    shots: int | list[int]  # per circuit; a list has a count for each POST
    sandbox: bool
    task_names: list[str]
    posts: list[SubmissionOutcome]
    plan: dict[str, Any] | None  # an estimate's manifest before anything was sent
    readout: dict[str, list[float]] = field(default_factory=dict)  # fidelities by measured qubit
    arguments_hash: str | None = None
    # Unix time of the reply that gave the outcome, None before it, and 0 if it was not recorded.
    delivery_time: float | None = 0.0
    row_id: int | None = None  # None until the entry is saved

    @property
    def failure(self) -> SubmissionOutcome | None:
        """The first POST that has an error code, if any."""
        return next((post for post in self.posts if post.error_code), None)

    @property
    def query_ids(self) -> list[str]:
        """The query ids of all POSTs, in order."""
        return [query_id for post in self.posts for query_id in post.query_ids]

    @property
    def outcome(self) -> str:
        """The overall outcome. A retryable rejection counts as not submitted."""
        statuses = {post.status for post in self.posts}
        if UNKNOWN in statuses:
            return UNKNOWN
        if SUBMITTED in statuses:
            return SUBMITTED if len(statuses) == 1 else PARTIAL
        return REJECTED if self.failure and not self.failure.retryable else NOT_SUBMITTED

    @property
    def submitted_count(self) -> int:
        """The number of POSTs that Tianyan accepted."""
        return sum(post.status == SUBMITTED for post in self.posts)

    @property
    def unsent_indices(self) -> list[int]:
        """The indices of the POSTs that certainly created no task, if another POST may have."""
        if self.outcome not in (PARTIAL, UNKNOWN):
            return []
        return [
            index
            for index, post in enumerate(self.posts)
            if post.status in (NOT_SUBMITTED, REJECTED)
        ]

    @property
    def manifest(self) -> dict[str, Any] | None:
        """The estimate's manifest with the current job statuses, or None for an experiment."""
        if self.plan is None:
            return None
        statuses = []
        for post in self.posts:
            query_id = post.query_ids[0] if post.status == SUBMITTED else None
            statuses.append(JobSubmissionStatus(post.status, query_id, post.error_code))
        return complete_manifest(self.plan, statuses, self.resource_type == SIMULATOR, self.readout)

    @property
    def estimate_id(self) -> str | None:
        """A short reference to the manifest, made of the first submitted job's query id."""
        first_post = next((post for post in self.posts if post.status == SUBMITTED), None)
        if first_post is None or self.plan is None:
            return None
        return ESTIMATE_PREFIX + first_post.query_ids[0]

    def with_post(self, index: int, outcome: SubmissionOutcome) -> "JournalEntry":
        """Return a copy in which the POST at `index` has `outcome`."""
        return replace(self, posts=[*self.posts[:index], outcome, *self.posts[index + 1 :]])


def sort_newest_first(entries: Sequence[JournalEntry]) -> list[JournalEntry]:
    """Return the saved `entries` in reverse order of insertion."""
    return sorted(entries, key=lambda entry: entry.row_id or 0, reverse=True)


def _serialize_entry(entry: JournalEntry) -> str:
    """Return the stored JSON. Its keys are part of the journal format and must not change."""
    posts = [
        {
            "status": post.status,
            "query_ids": post.query_ids,
            "error_code": post.error_code,
            "message": post.message,
            "retryable": post.retryable,
        }
        for post in entry.posts
    ]
    return json.dumps(
        {
            "time": entry.time,
            "request_id": entry.request_id,
            "fingerprint": entry.fingerprint,
            "backend": entry.backend,
            "resource_type": entry.resource_type,
            "name": entry.name,
            "lab_name": entry.lab_name,
            "shots": entry.shots,
            "sandbox": entry.sandbox,
            "task_names": entry.task_names,
            "posts": posts,
            "plan": entry.plan,
            "readout": entry.readout,
            "arguments_hash": entry.arguments_hash,
            "delivery_time": entry.delivery_time,
        }
    )


def _deserialize_entry(row: sqlite3.Row) -> JournalEntry:
    """Read a stored entry. The keys that have defaults are absent from some format 1 entries."""
    stored = json.loads(row["entry"])
    posts = [
        SubmissionOutcome(
            status=post["status"],
            query_ids=tuple(post["query_ids"]),
            error_code=post["error_code"],
            message=post["message"] and update_stored_advice(post["message"]),
            retryable=post["retryable"],
        )
        for post in stored["posts"]
    ]
    return JournalEntry(
        time=stored["time"],
        request_id=stored["request_id"],
        fingerprint=stored["fingerprint"],
        backend=stored["backend"],
        resource_type=stored["resource_type"],
        name=stored["name"],
        lab_name=stored["lab_name"],
        shots=stored["shots"],
        sandbox=stored["sandbox"],
        task_names=stored["task_names"],
        posts=posts,
        plan=stored["plan"],
        readout=stored.get("readout", {}),
        arguments_hash=stored.get("arguments_hash"),
        delivery_time=stored.get("delivery_time", 0.0),
        row_id=row["id"],
    )


def open_journal_database(directory: Path) -> Database:
    """Return the journal database in `directory`."""
    return Database(directory / "journal.sqlite3", MIGRATIONS)


def check_journal_writable(database: Database) -> None:
    """Take a lock and commit a write as a submission does, but leave no entry.

    Raise OSError or sqlite3.Error if that fails. Blocks on disk I/O.
    """
    assert database.path is not None
    lock = NamedLock(database.path, ("write_check",))
    if lock.try_acquire():  # otherwise another process has just created it
        lock.release_lock()
    parameters = (NOT_SUBMITTED, json.dumps({"name": " " * _TEST_ENTRY_BYTES}))
    with database.open_transaction() as connection:
        database.path.stat()  # with a write-ahead log, writes to a deleted file succeed
        connection.execute("PRAGMA shrink_memory")  # cached pages would hide a corrupt file
        statement = "INSERT INTO submissions VALUES (NULL, '', '', NULL, ?, ?)"
        row_id = connection.execute(statement, parameters).lastrowid
        connection.execute("INSERT INTO query_ids VALUES ('', ?)", (row_id,))
        connection.execute(
            "DELETE FROM query_ids WHERE query_id = '' AND submission = ?", (row_id,)
        )
        connection.execute("DELETE FROM submissions WHERE id = ?", (row_id,))
        connection.commit()
        # Pages that stayed in a write-ahead log would also hide it from the next check.
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


@contextmanager
def _translate_storage_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise CloudError(
            "JOURNAL_UNAVAILABLE",
            f"The journal is unavailable ({describe_storage_error(error)}), and nothing is "
            "submitted without it. Check the server's KETLAB_STATE_DIR or tenant database.",
        ) from None


class Journal:
    """One caller's submissions to one upstream. Its synchronous methods block on disk I/O."""

    def __init__(
        self, database: Database, owner: str, upstream: str, *, is_single_user: bool = False
    ) -> None:
        self._database = database
        self._owner = owner
        self._upstream = upstream
        self._is_single_user = is_single_user
        # A single user has one set of request ids, regardless of the Tianyan key.
        self._namespace = SINGLE_USER if is_single_user else owner

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with _translate_storage_errors(), self._database.open_transaction() as connection:
            yield connection

    @asynccontextmanager
    async def acquire_lock(self, name: Sequence[str]) -> AsyncIterator[None]:
        """Exclude this caller's other calls that use `name`, in every process."""
        assert self._database.path is not None
        with _translate_storage_errors():
            lock = NamedLock(self._database.path, (self._namespace, self._upstream, *name))
            while not lock.try_acquire():
                await anyio.sleep(POLL_SECONDS)
        try:
            yield
        finally:
            lock.release_lock()

    def _select_entries(
        self, clause: str, *clause_parameters: object, under_other_keys: bool = False
    ) -> list[JournalEntry]:
        owner_clause = "owner IN (?, ?)"
        if under_other_keys:
            if not self._is_single_user:
                return []
            owner_clause = f"owner NOT IN (?, ?) AND length(owner) = {SINGLE_USER_HASH_LENGTH}"
        query = f"SELECT id, entry FROM submissions WHERE {owner_clause} AND upstream = ? {clause}"
        parameters = (self._owner, self._namespace, self._upstream, *clause_parameters)
        with self._open_transaction() as connection:
            return list(map(_deserialize_entry, connection.execute(query, parameters)))

    def _select_newest_entry(self, clause: str, parameter: str) -> JournalEntry | None:
        entries = self._select_entries(f"{clause} ORDER BY id DESC", parameter)
        return entries[0] if entries else None

    def find_by_request_id(self, request_id: str) -> JournalEntry | None:
        """Return the entry that spent `request_id`, if any."""
        return self._select_newest_entry("AND spent_request_id = ?", request_id)

    def is_spent_under_another_key(self, request_id: str) -> bool:
        """Return True if a single user spent `request_id` with a different Tianyan key."""
        clause = "AND spent_request_id = ?"
        return bool(self._select_entries(clause, request_id, under_other_keys=True))

    def find_by_hash(
        self, arguments_hash: str, fingerprints: Sequence[str], *, under_other_keys: bool = False
    ) -> list[JournalEntry]:
        """Return recent entries with any of the hashes, newest first, except not_submitted ones.

        `under_other_keys` searches only a single user's other Tianyan keys, whose entries must
        never appear in a reply.
        """
        clause = """AND id IN (
            SELECT id FROM submissions WHERE json_extract(entry, '$.arguments_hash') = ?
            UNION SELECT id FROM submissions WHERE json_extract(entry, '$.fingerprint')
                IN (SELECT value FROM json_each(?))
        ) AND outcome IN (SELECT value FROM json_each(?)) ORDER BY id DESC LIMIT ?"""
        entries = []
        # Rejected entries have a separate limit, so that they never displace one with a task.
        for outcomes in ([SUBMITTED, PARTIAL, UNKNOWN], [REJECTED]):
            entries += self._select_entries(
                clause,
                arguments_hash,
                json.dumps(fingerprints),
                json.dumps(outcomes),
                _MAX_HASH_MATCHES,
                under_other_keys=under_other_keys,
            )
        return sort_newest_first(entries)

    def has_ungrouped_format_1_estimate(self, name: str, plan: dict[str, Any]) -> bool:
        """Return True if format 1 recorded an ungrouped estimate with `name` and `plan`'s terms."""
        clause = """AND json_extract(entry, '$.arguments_hash') IS NULL
            AND json_extract(entry, '$.name') = ? AND json_extract(entry, '$.plan.version') = 1"""
        return any(
            entry.plan
            and all(entry.plan[key] == plan[key] for key in ("observable", "circuit_count"))
            for entry in self._select_entries(clause, name)
        )

    def find_by_query_id(self, query_id: str) -> JournalEntry | None:
        """Return the newest entry that has `query_id`, if any."""
        return self._select_newest_entry(
            "AND id IN (SELECT submission FROM query_ids WHERE query_id = ?)", query_id
        )

    def list_newest(self, limit: int, outcome: str | None) -> list[JournalEntry]:
        """Return up to `limit` entries, newest first, filtered by `outcome` unless it is None."""
        clause = "AND outcome = coalesce(?, outcome) ORDER BY id DESC LIMIT ?"
        return self._select_entries(clause, outcome, limit)

    def save_entry(self, entry: JournalEntry) -> JournalEntry:
        """Insert or update `entry`, and return it with its row id. The caller holds its lock."""
        outcome = entry.outcome
        spent_request_id = None if outcome == NOT_SUBMITTED else entry.request_id
        text = _serialize_entry(entry)
        statement = """INSERT INTO submissions VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
            SET spent_request_id = excluded.spent_request_id, outcome = excluded.outcome,
                entry = excluded.entry"""
        parameters = (entry.row_id, self._owner, self._upstream, spent_request_id, outcome, text)
        with self._open_transaction() as connection:
            inserted_row_id = connection.execute(statement, parameters).lastrowid
            row_id = entry.row_id or inserted_row_id
            query_id_rows = [(query_id, row_id) for query_id in entry.query_ids]
            connection.executemany("INSERT OR IGNORE INTO query_ids VALUES (?, ?)", query_id_rows)
        return replace(entry, row_id=row_id)
