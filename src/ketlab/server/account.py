"""The HTTP route with which a tenant manages its Tianyan key. No response contains the key."""

import sqlite3
from typing import Annotated, Any

from anyio.to_thread import run_sync
from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from ketlab.cloud.tianyan.auth import MAX_KEY_LENGTH
from ketlab.identity.caller import CredentialBinding, HttpError
from ketlab.server.middleware import build_error_response
from ketlab.tools.framework.context import CALLER_KEY

_MAX_BODY_BYTES = 65_536


class _CredentialPayload(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    sdk_open_id: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_KEY_LENGTH)
    ]


def _check_body_size(byte_count: int) -> None:
    if byte_count > _MAX_BODY_BYTES:
        raise HttpError(413, "credential_body_too_large")


async def _read_open_id(request: Request) -> str:
    _check_body_size(int(request.headers.get("content-length", 0)))
    body = b""
    try:
        async for chunk in request.stream():
            body += chunk
            _check_body_size(len(body))
        return _CredentialPayload.model_validate_json(body).sdk_open_id
    except (ValidationError, ClientDisconnect):
        raise HttpError(400, "invalid_credential_payload") from None


async def _run_credential_operation(request: Request, binding: CredentialBinding) -> dict[str, Any]:
    try:
        if request.method in ("GET", "HEAD"):
            return await run_sync(binding.get_status)
        open_id = await _read_open_id(request) if request.method == "PUT" else None
        return await run_sync(binding.set_credential, open_id)
    except sqlite3.Error:
        raise HttpError(500, "credential_operation_failed") from None


async def handle_credential_request(request: Request) -> Response:
    """Report on (GET), store (PUT) or delete (DELETE) the calling tenant's Tianyan key."""
    try:
        caller = request.scope.get(CALLER_KEY)
        if caller is None or caller.binding is None:
            raise HttpError(404, "not_found")
        credential_status = await _run_credential_operation(request, caller.binding)
    except HttpError as error:
        return build_error_response(error)
    return JSONResponse(credential_status, headers={"Cache-Control": "no-store"})
