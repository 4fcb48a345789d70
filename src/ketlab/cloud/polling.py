"""Poll tasks until they are final or the caller's timeout expires."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

import anyio

from ketlab.cloud.models import PROCESSING, CloudTask
from ketlab.cloud.tianyan.client import TianyanClient, TransientError
from ketlab.errors import CloudError

TaskState: TypeAlias = CloudTask | CloudError
ProgressReporter: TypeAlias = Callable[[float, float, str], Awaitable[None]]

NOT_READ = CloudTask(PROCESSING)  # compared by identity: the timeout expired before any response
_FIRST_INTERVAL_SECONDS = 0.25
_MAX_INTERVAL_SECONDS = 5.0
_BACKOFF_FACTOR = 1.6
_LAST_ROUND_SECONDS = 1.0  # for the round that starts as wait_seconds expires
_PROGRESS_INTERVAL_SECONDS = 1.0
_MAX_CONCURRENT_QUERIES = 8
_NO_WAIT_TIMEOUT_FACTOR = 4  # read timeouts for the single round of wait_seconds=0


def is_final(state: TaskState) -> bool:
    """Return True if `state` is a finished task or an error that is not retryable."""
    return not state.retryable if isinstance(state, CloudError) else state.status != PROCESSING


class _Poller:
    """Queries every pending task once per round, with exponential backoff between rounds."""

    def __init__(
        self,
        client: TianyanClient,
        query_ids: Sequence[str],
        wait_seconds: float,
        send_progress: ProgressReporter,
    ) -> None:
        self.states: dict[str, TaskState] = dict.fromkeys(query_ids, NOT_READ)
        self._client = client
        self._send_progress = send_progress
        self._pending_ids = dict.fromkeys(query_ids)  # an ordered set
        self._started_at = self._reported_at = self._resume_at = anyio.current_time()
        self._deadline = self._started_at + wait_seconds
        read_timeout = client.transport.timeout_seconds
        if wait_seconds:  # even a short wait allows a request its full timeout
            self._first_round_seconds = max(wait_seconds, read_timeout)
        else:
            self._first_round_seconds = _NO_WAIT_TIMEOUT_FACTOR * read_timeout
        self._limiter = anyio.CapacityLimiter(_MAX_CONCURRENT_QUERIES)

    async def poll_until_deadline(self) -> None:
        """Update `states` until no task is pending or the deadline passes."""
        await self._run_round(self._started_at + self._first_round_seconds)
        interval_seconds = _FIRST_INTERVAL_SECONDS
        while self._pending_ids and (seconds_left := self._deadline - anyio.current_time()) > 0:
            await self._report_progress()
            await anyio.sleep(min(interval_seconds, seconds_left))
            await self._run_round(self._deadline + _LAST_ROUND_SECONDS)
            interval_seconds = min(interval_seconds * _BACKOFF_FACTOR, _MAX_INTERVAL_SECONDS)

    async def _run_round(self, deadline: float) -> None:
        with anyio.CancelScope(deadline=deadline) as round_scope:
            async with anyio.create_task_group() as task_group:
                for query_id in list(self._pending_ids):
                    task_group.start_soon(self._query_task, query_id, round_scope)

    async def _query_task(self, query_id: str, round_scope: anyio.CancelScope) -> None:
        async with self._limiter:
            if self._resume_at > min(round_scope.deadline, self._deadline + _LAST_ROUND_SECONDS):
                return
            await anyio.sleep_until(self._resume_at)
            state: TaskState
            try:
                state = await self._client.query_task(query_id)
            except CloudError as error:
                state = error
        self._record_state(query_id, state, round_scope)
        if anyio.current_time() - self._reported_at >= _PROGRESS_INTERVAL_SECONDS:
            await self._report_progress()

    def _record_state(
        self, query_id: str, state: TaskState, round_scope: anyio.CancelScope
    ) -> None:
        previous_state = self.states[query_id]
        self.states[query_id] = state
        if isinstance(state, TransientError) and state.retry_after:
            self._resume_at = max(self._resume_at, anyio.current_time() + state.retry_after)
        if not is_final(state):
            return
        if isinstance(state, CloudError) and state.code.startswith("SDK_"):
            # The key is rejected for every task, so further logins would be rejected too.
            self.states.update(dict.fromkeys(self._pending_ids, state))
            self._pending_ids.clear()
            round_scope.cancel()
            return
        # Tianyan's error messages are undocumented, so an error ends the wait only if it repeats.
        is_repeated_error = isinstance(previous_state, CloudError) and is_final(previous_state)
        if isinstance(state, CloudTask) or is_repeated_error:
            self._pending_ids.pop(query_id, None)

    async def _report_progress(self) -> None:
        self._reported_at = anyio.current_time()
        total_seconds = self._first_round_seconds
        task_count = len(self.states)
        finished_count = task_count - len(self._pending_ids)
        await self._send_progress(
            min(self._reported_at - self._started_at, total_seconds),
            total_seconds,
            f"Waiting for Tianyan: {finished_count} of {task_count} finished",
        )


async def poll_tasks(
    client: TianyanClient,
    query_ids: Sequence[str],
    wait_seconds: float,
    send_progress: ProgressReporter,
) -> dict[str, TaskState]:
    """Return each task's latest state, or NOT_READ if the timeout expired before its response."""
    if not query_ids:
        return {}
    client.account.require_key()
    poller = _Poller(client, query_ids, wait_seconds, send_progress)
    await poller.poll_until_deadline()
    if any(state is not NOT_READ for state in poller.states.values()):
        return poller.states
    message = "Tianyan did not respond in time. Try again."
    timeout_error = CloudError("EXPERIMENT_QUERY_UNAVAILABLE", message, retryable=True)
    return dict.fromkeys(query_ids, timeout_error)
