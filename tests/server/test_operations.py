"""Readiness, metrics and a gateway's ids, over HTTP in every identity mode."""

import asyncio
import logging
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
from fastmcp import Client
from fastmcp.client.transports import StreamableHttpTransport
from prometheus_client.parser import text_string_to_metric_families

from ketlab.server import readiness
from tests.support.cloud.http_server import serve_in_process
from tests.support.cloud.tenants import (
    ACCOUNT_PATH,
    TenantDeployment,
    connect_tenant,
    make_bearer_header,
)
from tests.support.cloud.upstream import JOB, SUBMIT

# These secrets have the syntax of a request id or trace id, so only their values identify them.
API_KEY = "5d41402abc4b2a76b9719d911017c592"
TIANYAN_KEY = "7d793037a0760186574b0282f2f435e7"
SERVER_SECRET = "9e107d9d372bb6826bd81d3542a419d6"
REQUEST_ID = "f47ac10b-58cc-4372-a567-0e02b2c3d479"
TRACE_ID, SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
GATEWAY_HEADERS = {"X-Request-ID": REQUEST_ID, "traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01"}
TRACE_FIELDS = {"gateway_request_id": REQUEST_ID, "trace_id": TRACE_ID, "parent_span_id": SPAN_ID}
READY, NOT_READY = (200, {"status": "ok"}), (503, {"error": "journal_unavailable"})
in_every_mode = pytest.mark.parametrize(
    "endpoint", ["anonymous", "single_user", "multi_tenant", "direct_sdk"], indirect=True
)
# The tenant database has a write-ahead log, and the other modes' journal does not.
with_each_database = pytest.mark.parametrize(
    "endpoint", ["single_user", "multi_tenant"], indirect=True
)


@pytest.fixture
async def endpoint(request, mock_upstream, monkeypatch, tmp_path, caplog):
    """A server in the parametrized identity mode, with a client and its bearer token."""
    mode = getattr(request, "param", "single_user")
    variables, token = {"TIANYAN_SDK_OPEN_ID": ""}, API_KEY
    if mode == "single_user":
        variables = {"TIANYAN_MCP_API_KEY": API_KEY, "TIANYAN_SDK_OPEN_ID": TIANYAN_KEY}
    elif mode == "multi_tenant":
        deployment = TenantDeployment(tmp_path, TIANYAN_API_KEY_PEPPER=SERVER_SECRET)
        variables, token = deployment.variables, deployment.create_tenant()[1]
    elif mode == "direct_sdk":
        variables["TIANYAN_IDENTITY_MODE"] = mode
        variables["TIANYAN_DIRECT_SDK_FINGERPRINT_KEY"] = SERVER_SECRET
        token = TIANYAN_KEY
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(readiness, "_CACHE_SECONDS", 0)
    caplog.set_level(logging.INFO, "ketlab")
    async with (
        serve_in_process() as (url, services),
        httpx.AsyncClient(base_url=url, trust_env=False, verify=False) as http,
    ):
        auth = make_bearer_header(token)
        if mode == "multi_tenant":
            await http.put(ACCOUNT_PATH, headers=auth, json={"sdk_open_id": TIANYAN_KEY})
        yield SimpleNamespace(
            mode=mode,
            url=url,
            http=http,
            token=token,
            auth=auth,
            services=services,
            journal=services.mode.journal,
        )


async def get_readiness(http):
    response = await http.get("/readyz", headers={"Host": "pod.test"})
    return response.status_code, response.json()


def execute_on_journal(endpoint, statement):
    with endpoint.journal.open_transaction() as connection:
        return connection.execute(statement).fetchall()


@in_every_mode
async def test_readiness_needs_no_key_leaves_no_entry_and_fails_during_shutdown(endpoint):
    assert await get_readiness(endpoint.http) == READY
    assert not execute_on_journal(endpoint, "SELECT * FROM submissions")
    await endpoint.services.submissions.drain_submissions()
    assert await get_readiness(endpoint.http) == (503, {"error": "server_stopping"})
    assert (await endpoint.http.get("/healthz")).status_code == 200


@pytest.mark.parametrize(
    ("endpoint", "fault"),
    [
        ("single_user", "corrupt"),
        ("multi_tenant", "corrupt"),
        ("multi_tenant", "deleted"),
        ("direct_sdk", "lock_file"),
    ],
    indirect=["endpoint"],
)
async def test_readiness_fails_when_journal_files_are_damaged(endpoint, caplog, fault):
    assert await get_readiness(endpoint.http) == READY
    path = endpoint.journal.path
    if fault == "corrupt":  # the first page is intact, so SQLite's cache would appear valid
        with path.open("r+b") as file:
            file.seek(4096)
            file.write(b"\xa5" * (path.stat().st_size - 4096))
    elif fault == "deleted":
        path.unlink()
    else:
        guard_path = path.with_name(f"{path.name}.lock")
        guard_path.unlink(missing_ok=True)
        guard_path.mkdir()
    assert await get_readiness(endpoint.http) == NOT_READY
    (record,) = (record for record in caplog.records if record.msg == "journal_unavailable")
    assert path.name not in record.fields["error"]


@with_each_database
async def test_readiness_fails_while_journal_is_full_or_read_only(endpoint):
    execute_on_journal(endpoint, "PRAGMA max_page_count = 1")  # rounded up to the current size
    assert await get_readiness(endpoint.http) == NOT_READY
    execute_on_journal(endpoint, "PRAGMA max_page_count = 1000")
    with endpoint.journal.open_transaction() as connection:
        pass
    connection.execute("PRAGMA query_only = ON")  # file permissions do not restrict root
    assert await get_readiness(endpoint.http) == NOT_READY
    connection.execute("PRAGMA query_only = OFF")
    assert await get_readiness(endpoint.http) == READY


@with_each_database
async def test_readiness_fails_while_journal_is_locked(endpoint, monkeypatch):
    assert await get_readiness(endpoint.http) == READY
    with (
        closing(sqlite3.connect(endpoint.journal.path)) as connection,
        monkeypatch.context() as patch,
    ):
        patch.setattr(readiness, "_WRITE_TIMEOUT_SECONDS", 0.1)
        connection.execute("BEGIN IMMEDIATE")
        assert await get_readiness(endpoint.http) == NOT_READY
    async with asyncio.timeout(10):
        while await get_readiness(endpoint.http) != READY:
            await asyncio.sleep(0.02)


@with_each_database
async def test_readiness_fails_while_no_file_can_grow(endpoint):
    resource = pytest.importorskip("resource")
    assert await get_readiness(endpoint.http) == READY
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        outcome = await get_readiness(endpoint.http)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome == NOT_READY
    assert await get_readiness(endpoint.http) == READY


async def test_readiness_requests_share_one_write(endpoint, monkeypatch):
    writes = []
    monkeypatch.setattr(readiness, "check_journal_writable", writes.append)
    monkeypatch.setattr(readiness, "_CACHE_SECONDS", 600)
    for _ in range(3):
        assert (
            await asyncio.gather(*(get_readiness(endpoint.http) for _ in range(10))) == [READY] * 10
        )
    assert len(writes) == 1


@in_every_mode
async def test_metrics_are_authenticated_like_mcp(endpoint, mock_upstream):
    mock_upstream.replies["opnId"] = [(200, {"code": 1})]
    for headers in ({}, make_bearer_header("wrong"), {"Host": "x"}, {"Origin": "https://x.test"}):
        mcp_response = await endpoint.http.get("/mcp", headers=headers)
        for path in ("/metrics", "/metrics%0A", "/mcp%0A"):
            response = await endpoint.http.get(path, headers=headers)
            if endpoint.mode == "anonymous" and mcp_response.status_code not in (403, 421):
                assert response.status_code in (200, 404)
            else:
                assert response.is_client_error
                assert (response.status_code, response.text) == (
                    mcp_response.status_code,
                    mcp_response.text,
                )


@pytest.mark.parametrize("endpoint", ["anonymous", "direct_sdk"], indirect=True)
async def test_metrics_count_calls_without_callers_text(endpoint, mock_upstream):
    mock_upstream.replies["submit"] = 500, "private"
    async with connect_tenant(endpoint.url, endpoint.token) as tools:
        await tools("analyze_circuit", "H Q0")
        await tools.call_unchecked("analyze_circuit", "private")
        await tools.call_unchecked("private")
        await tools.call_unchecked(SUBMIT, **JOB | {"name": "private"})
    await endpoint.http.request("PATCH", "/private?private", headers=endpoint.auth)
    text = (await endpoint.http.get("/metrics", headers=endpoint.auth)).raise_for_status().text
    samples = {
        (sample.name.removeprefix("ketlab_"), *sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    submit_outcome = (
        "SDK_AUTH_FAILED" if endpoint.mode == "anonymous" else "SUBMISSION_OUTCOME_UNKNOWN"
    )
    assert {key[1:]: value for key, value in samples.items() if key[0] == "tool_calls_total"} == {
        (("outcome", outcome), ("tool", tool)): 1
        for tool, outcome in [
            ("analyze_circuit_tool", "success"),
            ("analyze_circuit_tool", "error"),
            ("other", "error"),
            (SUBMIT, submit_outcome),
        ]
    }
    assert samples["tool_call_duration_seconds_count", ("tool", "analyze_circuit_tool")] == 2
    assert samples["http_requests_total", ("method", "other"), ("path", "other"), ("status", "404")]
    assert samples["tool_calls_in_progress",] == samples["submissions_in_flight",] == 0
    label_names = {name for key in samples for name, _ in key[1:]}
    assert label_names == {"method", "path", "status", "tool", "outcome", "le"}
    assert "private" not in text and endpoint.token not in text


def test_stdio_server_does_not_import_prometheus_client():
    command = [sys.executable, "-X", "importtime", "-m", "ketlab"]
    imports = subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr
    assert "ketlab.server.app" in imports and "prometheus" not in imports


async def get_logged_ids(endpoint, caplog, headers, method="GET", path="/metrics"):
    """Send a request, and return the gateway's ids in its log entry."""
    response = await endpoint.http.request(method, path, headers=headers)
    async with asyncio.timeout(10):
        while True:
            for record in caplog.records:
                fields = getattr(record, "fields", {})
                if fields.get("request_id") == response.headers["X-Request-ID"]:
                    return {name: fields[name] for name in TRACE_FIELDS if name in fields}
            await asyncio.sleep(0.01)


@in_every_mode
async def test_gateway_ids_are_logged_unless_they_may_quote_a_key(endpoint, caplog):
    assert await get_logged_ids(endpoint, caplog, endpoint.auth | GATEWAY_HEADERS) == TRACE_FIELDS
    for protocol_mode in ("auto", "legacy"):
        caplog.clear()
        transport = StreamableHttpTransport(
            f"{endpoint.url}/mcp", headers=endpoint.auth | GATEWAY_HEADERS
        )
        async with Client(transport, mode=protocol_mode) as client:
            await client.call_tool("analyze_circuit_tool", {"circuit": "H Q0"})
        (fields,) = (record.fields for record in caplog.records if record.msg == "tool_call")
        assert fields.items() >= TRACE_FIELDS.items() and len(fields["request_id"]) == 16

    keys = {
        "anonymous": [API_KEY],
        "single_user": [API_KEY, TIANYAN_KEY],
        "multi_tenant": [endpoint.token, TIANYAN_KEY, SERVER_SECRET],
        "direct_sdk": [TIANYAN_KEY, SERVER_SECRET],
    }[endpoint.mode]
    for key in keys:
        for header in (
            *(
                {"X-Request-ID": value}
                for value in (key, key.upper(), f"a-{key[8:14]}.{key[14:20]}")
            ),
            {"traceparent": f"00-{key}-{SPAN_ID}-01"},
            {"traceparent": f"00-{TRACE_ID}-{key[6:22]}-01"},
        ):
            assert not await get_logged_ids(endpoint, caplog, endpoint.auth | header), header
    # In these requests, the server does not know which key the sender holds.
    assert not await get_logged_ids(
        endpoint, caplog, endpoint.auth | GATEWAY_HEADERS, "PUT", ACCOUNT_PATH
    )
    if endpoint.mode != "anonymous":
        assert not await get_logged_ids(endpoint, caplog, GATEWAY_HEADERS)


async def test_only_well_formed_gateway_ids_are_logged(endpoint, caplog):
    for request_id in ("gw-123", TRACE_ID.upper(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"):
        logged_ids = await get_logged_ids(
            endpoint, caplog, endpoint.auth | {"X-Request-ID": request_id}
        )
        assert logged_ids == {"gateway_request_id": request_id}
    later_version = {"traceparent": f"01-{TRACE_ID}-{SPAN_ID}-01-private"}
    logged_ids = await get_logged_ids(endpoint, caplog, endpoint.auth | later_version)
    assert logged_ids == {"trace_id": TRACE_ID, "parent_span_id": SPAN_ID}
    request_ids = ["", "a b", 'a"}', "${a}", "-a", "\xe9", "z" * 27, "a" * 33, "a" * 5000]
    traceparents = [
        f"ff-{TRACE_ID}-{SPAN_ID}-01",
        f"00-{TRACE_ID}-{SPAN_ID}-01-private",
        f"00-{TRACE_ID.upper()}-{SPAN_ID}-01",
        f"00-{'0' * 32}-{SPAN_ID}-01",
        f"00-{TRACE_ID}-{'0' * 16}-01",
        f"00-{TRACE_ID}-{SPAN_ID}",
    ]
    for headers in (
        *([("X-Request-ID", value.encode())] for value in request_ids),
        *([("traceparent", value)] for value in traceparents),
        [*GATEWAY_HEADERS.items()] * 2,
    ):
        assert not await get_logged_ids(endpoint, caplog, [*endpoint.auth.items(), *headers]), (
            headers
        )
