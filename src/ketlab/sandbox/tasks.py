"""The sandbox's task store. A task runs when it is first polled, and its result is stored."""

import json
import random
import secrets
import sqlite3
import threading
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

from ketlab.circuit.device import Device
from ketlab.errors import LimitExceededError, ServerBusyError
from ketlab.runtime.admission import AdmissionController
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.thread_pool import submit_job
from ketlab.sandbox.switches import Switches
from ketlab.sandbox.validation import SandboxApiError
from ketlab.settings import Settings
from ketlab.storage import Database

_MAX_STORED_TASKS = 10_000
_MIGRATIONS = [
    [
        """CREATE TABLE tasks (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            name TEXT NOT NULL,
            backend TEXT NOT NULL,
            qcis TEXT NOT NULL,
            shots INTEGER NOT NULL,
            seed INTEGER NOT NULL,
            ready_at REAL NOT NULL,
            failed NOT NULL,  -- 0, 1, or the reason
            account TEXT NOT NULL,
            result BLOB
        )""",
        "CREATE INDEX tasks_by_name ON tasks (name)",
    ]
]


class TaskFailedError(SandboxApiError):
    """A queried task was accepted but failed to run."""


class SandboxTaskStore:
    """Stores the most recent tasks in SQLite, and runs each in a worker thread on demand."""

    def __init__(
        self,
        path: Path | None,
        chip: Device,
        settings: Settings,
        admission: AdmissionController,
        seed: int | None,
    ) -> None:
        self._database = Database(path, _MIGRATIONS)
        self._chip = chip
        self._settings = settings
        self._admission = admission
        self._seed_generator = random.Random(seed)
        self._futures_by_task_id: dict[str, Future[None]] = {}
        self._futures_lock = threading.Lock()

    def create_context(self) -> ExecutionContext:
        """Return a new execution context for validating or running a task."""
        return ExecutionContext(self._settings, self._admission)

    def add_tasks(
        self,
        circuits: Sequence[str],
        backend_code: str,
        shots: int,
        name: str,
        account: str,
        switches: Switches,
    ) -> list[str]:
        """Store one task per QCIS circuit, evict the oldest tasks, and return the new ids."""
        # Ids have 19 digits, like Tianyan's.
        task_ids = [str(2 * 10**18 + secrets.randbelow(10**18)) for _ in circuits]
        ready_at = time.time() + switches.pending_seconds
        with self._database.open_transaction() as connection:
            if name and switches.refuse_repeated_names:
                query = "SELECT 1 FROM tasks WHERE name = ? AND account = ?"
                if connection.execute(query, (name, account)).fetchone():
                    raise SandboxApiError("The experiment name already exists")
            for task_id, qcis in zip(task_ids, circuits, strict=True):
                seed = self._seed_generator.getrandbits(62)
                is_failed = switches.fail_tasks
                connection.execute(
                    "INSERT INTO tasks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL)",
                    (task_id, name, backend_code, qcis, shots, seed, ready_at, is_failed, account),
                )
            connection.execute(
                "DELETE FROM tasks WHERE number <= last_insert_rowid() - ?", (_MAX_STORED_TASKS,)
            )
        return task_ids

    def list_tasks(self) -> list[dict[str, Any]]:
        """Return the tasks of all accounts, oldest first, without their results."""
        query = "SELECT id, name, backend, qcis, shots FROM tasks ORDER BY number"
        with self._database.open_transaction() as connection:
            return [dict(row) for row in connection.execute(query)]

    def find_task(self, task_id: str, account: str) -> sqlite3.Row | None:
        """Return the task's row, or None if `account` has no such task."""
        query = "SELECT * FROM tasks WHERE id = ? AND account = ?"
        with self._database.open_transaction() as connection:
            row: sqlite3.Row | None = connection.execute(query, (task_id, account)).fetchone()
        return row

    def _run_and_store(self, task: sqlite3.Row, switches: Switches) -> None:
        from ketlab.sandbox.executor import run_task  # defers loading the engine to the first task

        compressed_result = None
        failure: bool | str = False  # the `failed` column: a flag, or the reason
        try:
            result = run_task(
                qcis=task["qcis"],
                backend_code=task["backend"],
                shots=task["shots"],
                seed=task["seed"],
                switches=switches,
                chip=self._chip,
                context=self.create_context(),
            )
            compressed_result = zlib.compress(json.dumps(result).encode())
        except ServerBusyError:  # the task stays pending, and the next poll runs it again
            return
        except LimitExceededError as error:  # Tianyan might have run the task, so give the reason
            failure = f"too large for the sandbox. {error}"
        except Exception:  # as on Tianyan, any other error fails the task without a reason
            failure = True
        with self._database.open_transaction() as connection:
            update = "UPDATE tasks SET result = ?, failed = ? WHERE id = ? AND result IS NULL"
            connection.execute(update, (compressed_result, failure, task["id"]))

    def _start_task(self, task: sqlite3.Row, switches: Switches) -> Future[None]:
        """Start `task` unless it is already running, and return its future."""
        with self._futures_lock:
            self._futures_by_task_id = {
                task_id: future
                for task_id, future in self._futures_by_task_id.items()
                if not future.done()
            }
            if task["id"] not in self._futures_by_task_id:
                job = partial(self._run_and_store, task, switches)
                self._futures_by_task_id[task["id"]] = submit_job(job)
            return self._futures_by_task_id[task["id"]]

    def poll_result(self, task: sqlite3.Row, switches: Switches) -> dict[str, Any] | None:
        """Return the task's result, or None if it is pending. Raise TaskFailedError on failure."""
        if time.time() < task["ready_at"]:
            return None
        if task["result"] is None and not task["failed"]:
            future = self._start_task(task, switches)
            # Wait for half of the client's timeout, so that a short task needs no second query.
            wait([future], timeout=self._settings.upstream_timeout_seconds / 2)
            task = self.find_task(task["id"], task["account"]) or task
        if task["failed"]:
            reason = f", {task['failed']}" if isinstance(task["failed"], str) else ""
            raise TaskFailedError(
                f"Run failure: tasks have failed: {task['id']}{reason}", f"任务{task['id']}运行失败"
            )
        return dict(json.loads(zlib.decompress(task["result"]))) if task["result"] else None
