"""Limit each caller's open MCP sessions, because the server's session capacity is finite."""

from cachetools import TTLCache
from starlette.datastructures import Headers

from ketlab.identity.caller import HttpError
from ketlab.tools.framework.confirmation import FIRST_STATELESS_REVISION

SESSION_IDLE_TIMEOUT_SECONDS = 1800
_MAX_SESSIONS_PER_CALLER = 200
_MAX_CACHE_ENTRIES = 10_000
_SESSION_ID_HEADER = "mcp-session-id"


class SessionLimiter:
    """Tracks each caller's open sessions from the session id headers of responses."""

    def __init__(self) -> None:
        # Each inner cache is a set of session ids that expire when idle.
        self._sessions_by_owner: TTLCache[str, TTLCache[str, None]] = TTLCache(
            _MAX_CACHE_ENTRIES, SESSION_IDLE_TIMEOUT_SECONDS
        )

    def check_limit(self, owner: str, request_headers: Headers) -> None:
        """Raise HTTP 429 if the request would open a session beyond the limit of `owner`."""
        is_stateless = request_headers.get("mcp-protocol-version", "") >= FIRST_STATELESS_REVISION
        if is_stateless or _SESSION_ID_HEADER in request_headers:
            return
        if len(self._sessions_by_owner.get(owner, ())) >= _MAX_SESSIONS_PER_CALLER:
            raise HttpError(429, "too_many_sessions", retry_after_seconds=60)

    def record_session(self, owner: str, response_headers: Headers, *, is_closed: bool) -> None:
        """Restart the idle timeout of the response's session, or remove it if `is_closed`."""
        session_id = response_headers.get(_SESSION_ID_HEADER)
        if not session_id:
            return
        sessions = self._sessions_by_owner.get(owner)
        if not sessions:
            sessions = TTLCache(_MAX_CACHE_ENTRIES, SESSION_IDLE_TIMEOUT_SECONDS)
        self._sessions_by_owner[owner] = sessions  # assignment restarts the entry's TTL
        sessions[session_id] = None
        if is_closed:
            del sessions[session_id]
