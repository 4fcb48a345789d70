"""The sandbox's HTTP app: Tianyan's paths and envelope, fault injection, and control routes."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import anyio
from anyio.to_thread import run_sync
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from ketlab.errors import KetlabError
from ketlab.job_protocol import SANDBOX_HEADER
from ketlab.runtime.admission import AdmissionController
from ketlab.sandbox.backends import SandboxBackends
from ketlab.sandbox.service import ACCOUNT_FIELD, RequestFields, SandboxService
from ketlab.sandbox.switches import RouteKind, Switches
from ketlab.sandbox.tasks import SandboxTaskStore
from ketlab.sandbox.validation import SandboxApiError
from ketlab.settings import Settings

_SANDBOX_HEADERS = {SANDBOX_HEADER: "true"}
_PUBLIC_PREFIX = "/qccp-quantum/experiments/quantum/computer"  # needs no token; success is code 200
_SDK_PREFIX = "/qccp-quantum/sdk"  # needs a token; success is code 0
_EXPERIMENT_PREFIX = f"{_SDK_PREFIX}/experiment"


class _Endpoint(NamedTuple):
    method: str
    path: str
    kind: RouteKind
    handler: Callable[[SandboxService, RequestFields], Any]


_ENDPOINTS = (
    _Endpoint("POST", "/qccp-auth/oauth2/sdk/opnId", "login", SandboxService.log_in),
    _Endpoint("GET", f"{_PUBLIC_PREFIX}/by/user", "list", SandboxService.list_backend_details),
    _Endpoint("GET", f"{_PUBLIC_PREFIX}/config", "other", SandboxService.get_topology),
    _Endpoint(
        "GET", f"{_SDK_PREFIX}/quantumComputer/list", "list", SandboxService.list_backend_summaries
    ),
    _Endpoint("POST", f"{_EXPERIMENT_PREFIX}/submit", "submit", SandboxService.submit_tasks),
    _Endpoint(
        "POST", f"{_EXPERIMENT_PREFIX}/result/findStatus", "status", SandboxService.get_status
    ),
    _Endpoint("POST", f"{_EXPERIMENT_PREFIX}/result/find", "result", SandboxService.get_results),
    _Endpoint(
        "GET", f"{_EXPERIMENT_PREFIX}/download/config/{{code}}", "config", SandboxService.get_config
    ),
    _Endpoint(
        "POST", f"{_EXPERIMENT_PREFIX}/qcis/rule/verify", "other", SandboxService.verify_circuit
    ),
    _Endpoint(
        "POST", f"{_EXPERIMENT_PREFIX}/getQcis/by/taskIds", "other", SandboxService.get_circuits
    ),
)


def _build_envelope_response(
    switches: Switches, code: int, data: Any = None, error: SandboxApiError | None = None
) -> Response:
    """Return `data` or `error` in Tianyan's envelope. `code` is the body's code, not HTTP's."""
    if error is None:
        messages = {"CN": "成功", "EN": "OK"}
    else:
        messages = {"CN": error.chinese_message, "EN": error.english_message}
    message_by_form = {
        "json_text": json.dumps(messages, ensure_ascii=False),
        "object": messages,
        "plain": messages["CN"],
    }
    body = {
        "code": code,
        switches.message_key: message_by_form[switches.message_form],
        "data": data,
        "sandbox": True,
    }
    if switches.success_field:
        body["success"] = error is None
    status_code = switches.expiry_status if code == 401 else 200
    return JSONResponse(body, status_code, _SANDBOX_HEADERS)


def _build_api_error_response(switches: Switches, error: SandboxApiError) -> Response:
    return _build_envelope_response(switches, error.code, error=error)


def _parse_request_fields(endpoint: _Endpoint, request: Request, body: bytes) -> RequestFields:
    if endpoint.method == "GET":
        return {**request.query_params, **request.path_params}
    try:
        fields = dict(parse_qsl(body.decode())) if endpoint.kind == "login" else json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise SandboxApiError("The body cannot be parsed")
    return fields


async def _call_endpoint(
    service: SandboxService, endpoint: _Endpoint, request: Request, body: bytes
) -> Response:
    bearer_token = request.headers.get("authorization", "").removeprefix("Bearer ")
    token = request.headers.get("basicToken") or bearer_token
    try:
        if endpoint.path.startswith(_SDK_PREFIX) and token not in service.account_by_token:
            raise SandboxApiError("The token is invalid", "令牌失效", code=401)
        fields = {
            **_parse_request_fields(endpoint, request, body),
            ACCOUNT_FIELD: service.account_by_token.get(token),
        }
        if endpoint.kind == "login":
            data = service.log_in(fields)  # the token cache is modified only on the event loop
        else:
            data = await run_sync(endpoint.handler, service, fields)
    except SandboxApiError as error:
        return _build_api_error_response(service.switches, error)
    except KetlabError as error:
        return _build_api_error_response(service.switches, SandboxApiError(str(error)))
    success_code = 200 if endpoint.path.startswith(_PUBLIC_PREFIX) else 0
    return _build_envelope_response(service.switches, success_code, data)


async def _stream_truncated_body() -> AsyncIterator[bytes]:
    yield b'{"code"'


async def _build_fault_response(fault_type: str, switches: Switches) -> Response:
    """Return the response for a `Fault` value without its "_before" or "_after" suffix."""
    if fault_type == "drop":  # a body shorter than Content-Length closes the connection
        headers = _SANDBOX_HEADERS | {"content-length": "1000"}
        return StreamingResponse(_stream_truncated_body(), headers=headers)
    if fault_type == "garble":
        return Response(b'{"code": 0, "data": {"query_ids": ["20\xff', headers=_SANDBOX_HEADERS)
    if fault_type == "429":
        return Response("Too Many Requests", 429, _SANDBOX_HEADERS | {"retry-after": "1"})
    if fault_type in ("302", "408"):
        return Response(status_code=int(fault_type), headers=_SANDBOX_HEADERS)
    if fault_type == "busy":
        error = SandboxApiError("The system is busy", "系统繁忙")
        return _build_api_error_response(switches, error)
    if fault_type in ("code500", "code429"):
        error = SandboxApiError("System error", "系统异常", int(fault_type.removeprefix("code")))
        return _build_api_error_response(switches, error)
    if fault_type == "html":
        return Response("<html>Welcome</html>", 200, _SANDBOX_HEADERS, "text/html")
    if fault_type == "null":
        return _build_envelope_response(switches, 0)
    await anyio.sleep(switches.hang_seconds if fault_type == "hang" else 0)
    return Response("<html>504 Gateway Time-out</html>", 504, _SANDBOX_HEADERS, "text/html")


def _create_route(service: SandboxService, endpoint: _Endpoint) -> Route:
    """Return a route that serves `endpoint`, injecting the next queued fault of its kind."""

    async def handle_request(request: Request) -> Response:
        body = await request.body()
        fault_queue = service.switches.faults.get(endpoint.kind)
        fault = fault_queue.pop(0) if fault_queue else "none"
        if fault == "expire_token":
            service.account_by_token.clear()
        if fault in ("none", "expire_token"):
            return await _call_endpoint(service, endpoint, request, body)
        fault_type, _, timing = fault.partition("_")
        if timing == "after":
            await _call_endpoint(service, endpoint, request, body)
        return await _build_fault_response(fault_type, service.switches)

    return Route(endpoint.path, handle_request, methods=[endpoint.method])


def build_sandbox_app(
    settings: Settings,
    admission: AdmissionController,
    *,
    config: Mapping[str, Any] | None = None,
    tasks_file: Path | None = None,
    seed: int | None = None,
    switches: Switches | None = None,
) -> Starlette:
    """Create the sandbox's ASGI app.

    `config` is a Tianyan chip configuration, and defaults to a synthetic one. Tasks are stored in
    the SQLite file `tasks_file`, or in memory if it is None.
    """
    backends = SandboxBackends(config)
    task_store = SandboxTaskStore(tasks_file, backends.chip, settings, admission, seed)
    service = SandboxService(backends, task_store, switches or Switches())

    async def set_switches(request: Request) -> Response:
        try:
            service.switches = Switches.model_validate_json(await request.body())
        except ValidationError as error:
            return JSONResponse({"error": str(error), "sandbox": True}, 400, _SANDBOX_HEADERS)
        return _build_envelope_response(Switches(), 0, service.switches.model_dump())

    async def list_tasks(_: Request) -> Response:
        return _build_envelope_response(Switches(), 0, await run_sync(task_store.list_tasks))

    routes = [_create_route(service, endpoint) for endpoint in _ENDPOINTS]
    routes += [
        Route("/sandbox/switches", set_switches, methods=["PUT"]),
        Route("/sandbox/tasks", list_tasks),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1"])],
    )
