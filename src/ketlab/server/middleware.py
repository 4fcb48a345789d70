"""The outermost HTTP middleware: Host, Origin and authentication checks, and the request log."""

import logging
import re
import secrets
import time
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

from fastmcp.server.auth import AccessToken
from mcp.server.auth.middleware.auth_context import AuthContextMiddleware
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ketlab.identity.caller import Caller, HttpError, IdentityMode
from ketlab.server.metrics import ServerMetrics
from ketlab.server.sessions import SessionLimiter
from ketlab.server.tracing import TRACE_FIELDS_KEY, read_trace_fields
from ketlab.settings import is_loopback
from ketlab.tools.framework.context import CALLER_KEY

logger = logging.getLogger("ketlab")
MCP_PATH = "/mcp"
ACCOUNT_PATH = "/account/sdk-credential"
HEALTH_PATH = "/healthz"
READINESS_PATH = "/readyz"
METRICS_PATH = "/metrics"
_LOGGED_METHODS = ("GET", "POST", "PUT", "DELETE", "HEAD", "OPTIONS")
_LOGGED_PATHS = (MCP_PATH, ACCOUNT_PATH, METRICS_PATH)
# Group 1 is a bracketed IPv6 address, and group 2 is any other host name.
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\s:\[\]/@]+))(?::[0-9]*)?")
_BEARER_PATTERN = re.compile(r"(?i:Bearer) (\S(?:.*\S)?)")


def _parse_host_name(host_header: str) -> str | None:
    """Return the lower-case host name without port or brackets, or None if it is malformed."""
    match = _HOST_PATTERN.fullmatch(host_header.lower())
    return (match[1] or match[2]) if match else None


def build_error_response(error: HttpError) -> JSONResponse:
    """Return the JSON response for `error`, with WWW-Authenticate or Retry-After if applicable."""
    body = {"error": error.error_code}
    headers = {}
    if error.status_code == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if error.retry_after_seconds is not None:
        body["retryable"] = "true"
        headers["Retry-After"] = str(error.retry_after_seconds)
    return JSONResponse(body, error.status_code, headers)


def _parse_bearer_token(headers: Headers) -> str | None:
    """Return the token, "" if malformed, or None without exactly one Authorization header."""
    authorization_headers = headers.getlist("authorization")
    if len(authorization_headers) != 1:
        return None
    match = _BEARER_PATTERN.fullmatch(authorization_headers[0])
    return match[1] if match else ""


def _to_authenticated_user(caller: Caller) -> AuthenticatedUser:
    """Return the subject to which MCP binds sessions and confirmations. It contains no secret."""
    owner = caller.owner
    return AuthenticatedUser(AccessToken(token=owner, client_id=owner, subject=owner, scopes=[]))


class AuthenticationMiddleware:
    """Checks, logs and counts every HTTP request except health and readiness checks.

    It stores the request's caller and its gateway's ids in `scope`. An id that quotes one of
    `server_secrets` is dropped.
    """

    def __init__(
        self,
        app: ASGIApp,
        mode: IdentityMode,
        allowed_hosts: Collection[str],
        allowed_origins: Collection[str],
        metrics: ServerMetrics,
        server_secrets: Collection[str],
    ) -> None:
        self._app: ASGIApp = AuthContextMiddleware(app)
        self._mode = mode
        self._metrics = metrics
        self._server_secrets = server_secrets
        # An IPv6 address without brackets, such as ::1, does not parse as a Host header.
        self._allowed_hosts = {_parse_host_name(host) or host.lower() for host in allowed_hosts}
        self._allowed_origins = set(allowed_origins)
        self._session_limiter = SessionLimiter() if mode.has_many_callers else None

    def _is_origin_allowed(self, origin: str, host: str) -> bool:
        if origin in self._allowed_origins:
            return True
        if self._mode.authenticates_callers:
            return False
        # Without authentication, allow loopback origins, so a local debugger needs no settings.
        try:
            return is_loopback(host) and is_loopback(urlsplit(origin).hostname or "")
        except ValueError:
            return False

    async def _check_request(self, scope: Scope, request_id: str) -> Caller | None:
        """Return the caller, or None for an unprotected path. Raise HttpError to reject."""
        headers = Headers(scope=scope)
        host_headers = headers.getlist("host")
        if len(host_headers) != 1:
            raise HttpError(421, "host_not_allowed")
        host = _parse_host_name(host_headers[0]) or ""
        if host not in self._allowed_hosts:
            raise HttpError(421, "host_not_allowed")
        origins = headers.getlist("origin")
        if origins and (len(origins) > 1 or not self._is_origin_allowed(origins[0], host)):
            raise HttpError(403, "origin_forbidden")
        if not self._mode.is_protected_path(scope["path"]):
            return None
        caller = await self._mode.authenticate_request(_parse_bearer_token(headers), request_id)
        if self._session_limiter and scope["path"] == MCP_PATH:
            self._session_limiter.check_limit(caller.owner, headers)
        return caller

    def _read_trace_fields(self, scope: Scope, caller: Caller) -> dict[str, str]:
        """Return the gateway's ids. Only an authenticated caller's keys are known to exclude."""
        if scope["path"] not in (MCP_PATH, METRICS_PATH):  # the account route receives new keys
            return {}
        headers = Headers(scope=scope)
        bearer_token = _parse_bearer_token(headers) or ""
        known_secrets = [bearer_token, *caller.account.list_secrets(), *self._server_secrets]
        return read_trace_fields(headers, known_secrets)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in (HEALTH_PATH, READINESS_PATH):
            return await self._app(scope, receive, send)
        start_time = time.monotonic()
        request_id = secrets.token_hex(8)
        # Any other method or path is caller-supplied text, which may contain a key.
        log_fields: dict[str, Any] = {
            "request_id": request_id,
            "method": scope["method"] if scope["method"] in _LOGGED_METHODS else "other",
            "path": scope["path"] if scope["path"] in _LOGGED_PATHS else "other",
        }

        async def send_and_record(message: Message) -> None:
            """Add the request id to the response, and record its status and session."""
            if message["type"] == "http.response.start":
                log_fields["status"] = message["status"]
                headers = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
                message = {**message, "headers": headers}
                if self._session_limiter and CALLER_KEY in scope and message["status"] < 400:
                    self._session_limiter.record_session(
                        scope[CALLER_KEY].owner,
                        Headers(raw=headers),
                        is_closed=scope["method"] == "DELETE",
                    )
            await send(message)

        try:
            try:
                caller = await self._check_request(scope, request_id)
            except HttpError as error:
                log_fields["error"] = error.error_code
                response = build_error_response(error)
                return await response(scope, receive, send_and_record)
            if caller is not None:
                log_fields["caller"] = caller.log_name
                scope[CALLER_KEY] = caller
                scope[TRACE_FIELDS_KEY] = self._read_trace_fields(scope, caller)
                log_fields.update(scope[TRACE_FIELDS_KEY])
                scope["user"] = _to_authenticated_user(caller)
            await self._app(scope, receive, send_and_record)
        finally:
            log_fields["ms"] = round(1000 * (time.monotonic() - start_time), 1)
            logger.info("request", extra={"fields": log_fields})
            self._metrics.record_request(
                log_fields["method"], log_fields["path"], log_fields.get("status")
            )
