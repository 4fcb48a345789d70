"""Each identity mode authenticates only its own callers and isolates them from each other."""

import asyncio
import json
import socket
import sqlite3
from contextlib import closing

import httpx
import pytest
from mcp.shared.exceptions import MCPError

from tests.support.client import INVALID_INPUT, serve_on_loopback
from tests.support.cloud.submissions import LIST_SUBMISSIONS
from tests.support.cloud.tenants import (
    ACCOUNT_PATH,
    HTTP_COMMAND,
    TenantDeployment,
    bind_credential,
    connect_tenant,
    make_bearer_header,
    request_account,
)
from tests.support.cloud.upstream import (
    CHIP_JOB,
    HARDWARE_ON,
    JOB,
    RESULT,
    SUBMIT,
    TOKEN,
    make_success_reply,
)

API_KEY = "s" * 32
DIRECT_SDK_VARIABLES = {
    "TIANYAN_IDENTITY_MODE": "direct_sdk",
    "TIANYAN_DIRECT_SDK_FINGERPRINT_KEY": "f" * 32,
    "TIANYAN_SDK_OPEN_ID": "",
}
INITIALIZE_REQUEST = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}


def post_mcp(url, *headers, body=INITIALIZE_REQUEST):
    all_headers = [("Accept", "application/json, text/event-stream"), *headers]
    return httpx.post(f"{url}/mcp", headers=all_headers, json=body, trust_env=False)


def get_outcome(response):
    """Return (status code, error name), and assert that a 401 has a Bearer challenge."""
    if response.status_code == 401:
        assert response.headers["WWW-Authenticate"] == "Bearer"
    return response.status_code, response.json()["error"] if response.is_error else None


def make_auth_header(value):
    return "Authorization", value.encode()


@pytest.fixture(scope="module")
async def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    deployment = TenantDeployment(directory, TIANYAN_MCP_ALLOWED_ORIGINS="https://app.test")
    deployment.log = directory / "log"
    with deployment.log.open("w") as log:
        async with deployment.start_server("--cloud", "sandbox", log=log) as (deployment.url, _):
            yield deployment


async def test_single_user_rejects_missing_or_invalid_token():
    http_server = serve_on_loopback(HTTP_COMMAND, "/healthz", TIANYAN_MCP_API_KEY=f" {API_KEY}\n")
    async with http_server as (url, _):
        valid_header = make_auth_header(f"Bearer {API_KEY}")
        assert get_outcome(post_mcp(url, valid_header)) == (200, None)
        for headers in ([], [valid_header, valid_header]):
            assert get_outcome(post_mcp(url, *headers)) == (401, "authentication_required")
        for value in (f"Basic {API_KEY}", "Bearer é", f"Bearer {API_KEY}x", "Bearer"):
            assert get_outcome(post_mcp(url, make_auth_header(value))) == (401, "invalid_token")
        assert httpx.get(url + ACCOUNT_PATH, trust_env=False).status_code == 404


def test_host_and_origin_are_checked_before_api_key(deployment):
    valid_header = make_auth_header(f"Bearer {deployment.create_tenant()[1]}")
    assert get_outcome(post_mcp(deployment.url, ("Host", "other.test"))) == (
        421,
        "host_not_allowed",
    )
    assert get_outcome(post_mcp(deployment.url, valid_header, ("Host", "LOCALHOST:9"))) == (
        200,
        None,
    )
    allowed_origin = ("Origin", "https://app.test")
    assert get_outcome(post_mcp(deployment.url, valid_header, allowed_origin)) == (200, None)
    for origins in (
        [("Origin", deployment.url)],
        [("Origin", "https://app.test.x")],
        [allowed_origin] * 2,
    ):
        assert get_outcome(post_mcp(deployment.url, *origins)) == (403, "origin_forbidden")
    with socket.create_connection(("127.0.0.1", httpx.URL(deployment.url).port)) as connection:
        connection.sendall(b"GET /mcp HTTP/1.0\r\n\r\n")
        assert connection.recv(12).endswith(b" 421")
    health = httpx.get(f"{deployment.url}/healthz", headers={"Host": "x"}, trust_env=False)
    assert health.json() == {"status": "ok"}


def test_invalid_tenant_keys_get_same_error_and_admin_changes_apply_immediately(deployment):
    tenant, key = deployment.create_tenant()
    rejection = 401, "invalid_mcp_api_key"
    valid_header = make_auth_header(f"Bearer {key}")
    forged_key = key[:-1] + "AB"[key[-1] == "A"]
    for headers in (
        [],
        [valid_header, valid_header],
        *([make_auth_header(f"Bearer {value}")] for value in (f" {key}", key * 3, forged_key, "é")),
    ):
        assert get_outcome(post_mcp(deployment.url, *headers)) == rejection
    assert httpx.get(f"{deployment.url}/other", trust_env=False).status_code == 401
    for action, expected in [
        ("disable-user", rejection),
        ("enable-user", (200, None)),
        ("revoke-key", rejection),
    ]:
        deployment.run_admin(action, "--tenant-id", tenant, "--confirm")
        assert get_outcome(post_mcp(deployment.url, valid_header)) == expected
    new_key = deployment.run_admin("rotate-key", "--tenant-id", tenant, "--confirm")["api_key"]
    assert [request_account(deployment.url, api_key).status_code for api_key in (key, new_key)] == [
        401,
        200,
    ]


def test_account_route_sets_validates_and_removes_credential(deployment):
    key = deployment.create_tenant()[1]
    assert request_account(deployment.url, key).json() == {"configured": False, "updated_at": None}
    binding = bind_credential(deployment.url, key, " my-tianyan-key ")
    assert (binding["configured"], binding["credential_revision"]) == (True, 1)
    assert request_account(deployment.url, key).json() == {
        "configured": True,
        "updated_at": binding["updated_at"],
    }
    bodies = [{"sdk_open_id": value} for value in (" ", 1, "\ud800", "a" * 4097)]
    for body in ("", "[]", '{"sdk_open_id": "a", "b": 1}', *map(json.dumps, bodies)):
        response = request_account(deployment.url, key, "PUT", content=body)
        assert get_outcome(response) == (400, "invalid_credential_payload")
    for body in (b" " * 65_537, iter([b" " * 40_000] * 2)):
        response = request_account(deployment.url, key, "PUT", content=body)
        assert get_outcome(response) == (413, "credential_body_too_large")
    removals = [request_account(deployment.url, key, "DELETE").json() for _ in range(2)]
    assert [(removal["configured"], removal["credential_revision"]) for removal in removals] == [
        (False, 2),
        (False, 3),
    ]


def test_session_is_accessible_only_to_its_tenant(deployment):
    owner_header, other_header = (
        make_auth_header(f"Bearer {deployment.create_tenant()[1]}") for _ in range(2)
    )
    session = "Mcp-Session-Id", post_mcp(deployment.url, owner_header).headers["Mcp-Session-Id"]
    ping = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
    assert post_mcp(deployment.url, other_header, session, body=ping).status_code == 404
    assert post_mcp(deployment.url, owner_header, session, body=ping).status_code == 200


def test_session_count_is_limited_per_tenant(deployment):
    headers = {
        "Accept": "application/json, text/event-stream",
        **make_bearer_header(deployment.create_tenant()[1]),
    }
    with httpx.Client(headers=headers, trust_env=False) as http:
        responses = [
            http.post(f"{deployment.url}/mcp", json=INITIALIZE_REQUEST) for _ in range(201)
        ]
        assert [get_outcome(response) for response in responses[-2:]] == [
            (200, None),
            (429, "too_many_sessions"),
        ]
        assert get_outcome(
            post_mcp(deployment.url, make_auth_header(f"Bearer {deployment.create_tenant()[1]}"))
        ) == (200, None)
        http.delete(
            f"{deployment.url}/mcp",
            headers={"Mcp-Session-Id": responses[0].headers["Mcp-Session-Id"]},
        )
        assert http.post(f"{deployment.url}/mcp", json=INITIALIZE_REQUEST).status_code == 200


async def test_concurrent_tenants_are_isolated(deployment):
    keys = [deployment.create_tenant(f"tenant {index}")[1] for index in range(50)]
    created_ids = {}
    barrier = asyncio.Barrier(len(keys))

    async def run_tenant(index, key, http):
        await http.put(
            deployment.url + ACCOUNT_PATH,
            headers=make_bearer_header(key),
            json={"sdk_open_id": f"open-id-{index}"},
        )
        bits = f"{index:06b}"
        circuit = "".join(
            f"X Q{qubit}\n" * int(bit) + f"M Q{qubit}\n" for qubit, bit in enumerate(bits)
        )
        async with connect_tenant(deployment.url, key, mode=("auto", "legacy")[index % 2]) as tools:
            submission = await tools(SUBMIT, **JOB | {"circuit": circuit, "request_id": "same"})
            large_reply = await tools(
                "simulate_circuit", f"OPENQASM 3.0; qubit[14] q; ry({index}.5) q;"
            )
            created_ids[index] = (
                submission["query_id"],
                submission["circuit_id"],
                large_reply["omitted"][0]["resource"],
            )
            await barrier.wait()
            result = await tools(RESULT, query_id=created_ids[index][0], wait_seconds=60)
            assert result["counts"] == {bits: 10}
            journal = (await tools(LIST_SUBMISSIONS))["submissions"]
            assert [entry["query_ids"] for entry in journal] == [[created_ids[index][0]]]
            assert await tools.client.read_resource(created_ids[index][2])
            query_id, circuit_id, resource = created_ids[(index + 1) % len(keys)]
            await tools.call_expecting_error("EXPERIMENT_QUERY_REJECTED", RESULT, query_id=query_id)
            await tools.call_expecting_error(INVALID_INPUT, "analyze_circuit", circuit_id)
            with pytest.raises(MCPError, match="unknown"):
                await tools.client.read_resource(resource)

    async with httpx.AsyncClient(trust_env=False, timeout=60) as http, asyncio.TaskGroup() as group:
        for index, key in enumerate(keys):
            group.create_task(run_tenant(index, key, http))
    stored_text = deployment.log.read_text() + "".join(
        file.read_text("latin-1") for file in deployment.database.parent.glob("tenants.*")
    )
    assert not [text for text in (*keys, "open-id-", "qubit[14]", "M Q0") if text in stored_text]
    entries = [json.loads(line) for line in deployment.log.read_text().splitlines()]
    calls = [entry for entry in entries if entry["event"] == "tool_call"]
    callers = {
        entry["request_id"]: entry.get("caller") for entry in entries if entry["event"] == "request"
    }
    assert len(calls) >= 300 and all(
        callers[call["request_id"]] == call["caller"] for call in calls
    )


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_tenant_logs_in_only_with_its_current_credential(mock_upstream, tmp_path, mode):
    deployment = TenantDeployment(tmp_path, **HARDWARE_ON, KETLAB_MAX_TENANT_REQUESTS="40")
    (tenant, key) = deployment.create_tenant()
    (other_tenant, other_key) = deployment.create_tenant()
    async with deployment.start_server() as (url, _):
        async with connect_tenant(url, key, mode=mode) as tools:
            await tools.call_expecting_error("SDK_CREDENTIAL_NOT_CONFIGURED", SUBMIT, **JOB)
            for open_id in ("first", "second"):
                bind_credential(url, key, open_id)
                await tools(SUBMIT, **JOB)
                await tools(SUBMIT, **CHIP_JOB)
        logins = [
            httpx.QueryParams(request["body"])["openId"]
            for request in mock_upstream.get_requests("opnId")
        ]
        assert logins == ["first", "second"]
        assert key not in str([dict(request["headers"]) for request in mock_upstream.requests])

        with closing(sqlite3.connect(deployment.database)) as connection, connection:
            connection.execute("UPDATE sdk_credentials SET tenant_id = ?", (other_tenant,))
            audit_query = "SELECT count(*) FROM audit_events WHERE event_type = ? AND tenant_id = ?"
            assert connection.execute(audit_query, ("experiment_submitted", tenant)).fetchone() == (
                4,
            )
            assert connection.execute(audit_query, ("mcp_authenticated", tenant)).fetchone() == (1,)
        async with connect_tenant(url, other_key, mode=mode) as tools:
            assert "decrypt" in await tools.call_expecting_error("SDK_AUTH_FAILED", SUBMIT, **JOB)

        with httpx.Client(trust_env=False) as http:
            statuses = [
                http.get(url + ACCOUNT_PATH, headers=make_bearer_header(key)).status_code
                for _ in range(40)
            ]
        assert statuses[-1] == 429 and request_account(url, other_key).status_code == 200


async def test_direct_sdk_verifies_keys_within_rate_limits(mock_upstream):
    limits = {
        "TIANYAN_DIRECT_SDK_MAX_VERIFY_ATTEMPTS": "2",
        "TIANYAN_DIRECT_SDK_RATE_LIMIT_MAX_REQUESTS": "12",
        "KETLAB_MAX_UNPROVEN_LOGINS": "5",
    }
    rejection = 401, "invalid_sdk_credential"
    async with serve_on_loopback(HTTP_COMMAND, "/healthz", **DIRECT_SDK_VARIABLES, **limits) as (
        url,
        _,
    ):
        valid_header = make_auth_header("Bearer real-key")
        for headers in (
            [],
            [valid_header] * 2,
            *(
                [make_auth_header(f"Bearer{suffix}")]
                for suffix in ("", "  a", " a\tb", " " + "a" * 4097)
            ),
        ):
            assert get_outcome(post_mcp(url, *headers)) == rejection
        async with connect_tenant(url, "real-key") as tools:
            await tools(SUBMIT, **JOB)
            assert len((await tools(LIST_SUBMISSIONS))["submissions"]) == 1
        async with connect_tenant(url, "other-key") as tools:
            assert (await tools(LIST_SUBMISSIONS))["submissions"] == []
        assert request_account(url, "real-key").status_code == 404
        assert len(mock_upstream.get_requests("opnId")) == 2

        mock_upstream.replies["opnId"] = 200, "garbled"
        response = post_mcp(url, make_auth_header("Bearer new-key"))
        assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
        assert response.json() == {"error": "sdk_auth_unavailable", "retryable": "true"}
        assert {
            post_mcp(url, make_auth_header("Bearer new-key")).status_code for _ in range(5)
        } == {503}

        mock_upstream.replies["opnId"] = 200, {"code": 1}
        assert [get_outcome(post_mcp(url, make_auth_header("Bearer false"))) for _ in range(4)] == [
            rejection
        ] * 4
        statuses = [
            post_mcp(url, make_auth_header(f"Bearer false-{index}")).status_code
            for index in range(4)
        ]
        # Logins: 2 for verified keys, 5 for unverified keys, 2 retries after the malformed reply.
        assert statuses == [401, 401, 429, 429]
        assert len(mock_upstream.get_requests("opnId")) == 2 + 5 + 2

        assert get_outcome(post_mcp(url, valid_header)) == (200, None)
        last_response = [post_mcp(url, valid_header) for _ in range(12)][-1]
        assert (
            get_outcome(last_response) == (429, "rate_limited")
            and int(last_response.headers["Retry-After"]) <= 60
        )


async def test_shadow_mode_warns_and_allows_local_tools_with_invalid_key(mock_upstream, tmp_path):
    mock_upstream.replies["opnId"] = [(200, {"code": 1})] * 50 + [
        make_success_reply({"access_token": TOKEN})
    ]
    variables = DIRECT_SDK_VARIABLES | {"TIANYAN_DIRECT_SDK_AUTH_ENFORCEMENT": "shadow"}
    with (tmp_path / "log").open("w") as log:
        async with (
            serve_on_loopback(HTTP_COMMAND, "/healthz", log, **variables) as (url, _),
            connect_tenant(url, "false-key") as tools,
        ):
            await tools("analyze_circuit", "H Q0")
            await tools.call_expecting_error("SDK_AUTH_FAILED", SUBMIT, **JOB)
    text = (tmp_path / "log").read_text()
    assert "AUTH_ENFORCEMENT" in text and "shadow_refusal" in text and "false-key" not in text
