"""Ask the user before hardware time is spent, on the stateless or the session-based protocol."""

import secrets
import time
from typing import Any, NamedTuple

import anyio
from cachetools import TTLCache
from fastmcp import Context
from mcp_types import ElicitRequest, ElicitRequestFormParams, ElicitResult, InputRequiredResult

from ketlab.errors import CloudError
from ketlab.tools.framework.connection import cancel_on_disconnect

FIRST_STATELESS_REVISION = "2026-07-28"
_ANSWER_TIMEOUT_SECONDS = 600
_MAX_OWNERS = 10_000
_MAX_PENDING_PER_OWNER = 64
_ANSWER_FIELD = "value"
_ANSWER_SCHEMA = {
    "type": "object",
    "properties": {_ANSWER_FIELD: {"type": "boolean", "title": "Submit to hardware"}},
    "required": [_ANSWER_FIELD],
}


class ElicitationRequired(Exception):
    """Ends the call with the question in `result`. The client repeats the call with the answer."""

    def __init__(self, result: InputRequiredResult) -> None:
        self.result = result


class _PendingQuestion(NamedTuple):
    fingerprint: str
    call_start_time: float  # Unix time


def _build_confirmation_error(cause: str) -> CloudError:
    return CloudError("HARDWARE_CONFIRMATION_REQUIRED", f"{cause} Nothing was sent.")


class HardwareConfirmations:
    """Elicits confirmations, and tracks one server's unanswered stateless questions."""

    def __init__(self) -> None:
        # Maps owner to nonce to question. The protocol authenticates a question's state but
        # allows it to be replayed, so each nonce is valid once.
        self._pending_by_owner: TTLCache[str, TTLCache[str, _PendingQuestion]] = TTLCache(
            _MAX_OWNERS, _ANSWER_TIMEOUT_SECONDS
        )

    def get_call_start_time(self, mcp_context: Context, owner: str) -> float:
        """Return the Unix time of the call's first round, which is now unless it has an answer."""
        pending = self._pending_by_owner.get(owner)
        nonce = mcp_context.request_state
        asked = pending.get(nonce) if pending and nonce else None
        return asked.call_start_time if asked else time.time()

    def _get_stateless_answer(
        self, mcp_context: Context, question: str, owner: str, fingerprint: str, start_time: float
    ) -> Any:
        """Return the answer that came with the call, or raise ElicitationRequired to ask."""
        pending = self._pending_by_owner.get(owner)
        if not pending:
            pending = TTLCache(_MAX_PENDING_PER_OWNER, _ANSWER_TIMEOUT_SECONDS)
        self._pending_by_owner[owner] = pending  # also renews its time to live
        if mcp_context.request_state is None:  # an unsolicited answer is ignored
            nonce = secrets.token_urlsafe(16)
            pending[nonce] = _PendingQuestion(fingerprint, start_time)
            form = ElicitRequestFormParams(message=question, requested_schema=_ANSWER_SCHEMA)
            input_requests: Any = {"confirm": ElicitRequest(params=form)}
            raise ElicitationRequired(
                InputRequiredResult(input_requests=input_requests, request_state=nonce)
            )
        asked = pending.pop(mcp_context.request_state, None)
        if asked is None or asked.fingerprint != fingerprint:
            raise _build_confirmation_error(
                "That confirmation was used already, has expired, or was for other circuits."
            )
        return (mcp_context.input_responses or {}).get("confirm")

    async def _get_session_answer(self, mcp_context: Context, question: str) -> Any:
        """Ask over the session and return the answer, or None if the client disconnects."""
        answer = None
        try:
            # The call holds a lock, so a client that reconnects must not wait for the timeout.
            with anyio.fail_after(_ANSWER_TIMEOUT_SECONDS):
                async with anyio.create_task_group() as task_group:
                    task_group.start_soon(cancel_on_disconnect, task_group.cancel_scope)
                    answer = await mcp_context.session.elicit(
                        question, _ANSWER_SCHEMA, related_request_id=mcp_context.request_id
                    )
                    task_group.cancel_scope.cancel()
        except Exception:  # a timeout, or a host that failed to ask
            raise _build_confirmation_error(
                "The host did not answer the request for confirmation."
            ) from None
        return answer

    async def require_confirmation(
        self, mcp_context: Context, question: str, owner: str, fingerprint: str, start_time: float
    ) -> None:
        """Raise CloudError unless the user accepts `question`, or the host cannot show a form."""
        capability = getattr(mcp_context.session.client_capabilities, "elicitation", None)
        if capability is None or (capability.form is None and capability.url is not None):
            return
        protocol_version = getattr(mcp_context.request_context, "protocol_version", "")
        if protocol_version >= FIRST_STATELESS_REVISION:
            answer = self._get_stateless_answer(
                mcp_context, question, owner, fingerprint, start_time
            )
        else:
            answer = await self._get_session_answer(mcp_context, question)
        is_accepted = isinstance(answer, ElicitResult) and answer.action == "accept"
        if not (is_accepted and (answer.content or {}).get(_ANSWER_FIELD) is True):
            raise _build_confirmation_error("The user did not confirm this use of hardware.")
