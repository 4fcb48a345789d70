"""Requests that the Tianyan client sends, and its handling of each upstream response."""

import asyncio
import json
import logging
import socket
from urllib.parse import parse_qs, quote, quote_plus

import pytest

from tests.support.client import SHARED, needs_shared
from tests.support.cloud.upstream import (
    CHIP_JOB,
    ESTIMATE,
    HARDWARE_ON,
    JOB,
    KEY,
    PLAN,
    QUERY_ID,
    READ_ESTIMATE,
    RESULT,
    SUBMIT,
    TOKEN,
    make_backend_entry,
    make_result_reply,
    make_success_reply,
)

LIST_BACKENDS = "list_available_quantum_backends"
GET_BACKEND = "get_quantum_backend"
OUTCOME_UNKNOWN = "SUBMISSION_OUTCOME_UNKNOWN"
REJECTED = "SUBMISSION_REJECTED"
INVALID_RESPONSE = "UPSTREAM_INVALID_RESPONSE"
RESULT_ITEM = {
    "experimentTaskId": int(QUERY_ID),
    "resultStatus": [[7, 2], [1, 0], [1, 0], [1, 1]],
    "probability": '{"01": 0.75, "11": 0.25}',
}
EXPIRED_TOKEN = 200, {"code": 401, "msg": '{"CN":"令牌失效","EN":"The token is invalid"}'}
LONG_KEY = "8f3Kq+Zr7/xVb2Lm9+TtY0cW/uHs4NdE1pGaJ6oXiRk="


@pytest.fixture
async def client(mock_upstream, server):
    async with server(**HARDWARE_ON) as tools:
        yield tools


def build_manifest(pauli, qubits):
    job = {
        "circuit_index": 0,
        "pauli": pauli,
        "qubits": qubits,
        "status": "submitted",
        "query_id": QUERY_ID,
        "error_code": None,
    }
    return {
        "version": 1,
        "circuit_count": 1,
        "observable": [{"pauli": pauli, "coefficient": 1.0}],
        "jobs": [job],
    }


async def test_backend_list_is_parsed_leniently_without_login(client, mock_upstream):
    chip = make_backend_entry(
        "tianyan-287",
        1,
        "0",
        isToll="2",
        qubitNum="105",
        tone="",
        czError="1.5",
        disabledQubits="Q90, Q35",
        baseGate=[{"qcis": "RZ"}, None],
        derivativeGate=[{"qcis": "H"}],
    )
    backends = [
        None,
        {"code": "no id"},
        chip,
        make_backend_entry("tianyan_sw", "3", bitWidth=36),
        make_backend_entry("tianyan24", "1", 2),
        make_backend_entry("tianyan-p2000", "9"),
    ]
    mock_upstream.replies["user"] = make_success_reply(backends, 200)
    reply = await client(LIST_BACKENDS)
    rows = [
        (backend["code"], backend["is_paid"], backend["qubit_count"], backend["max_qubit_count"])
        for backend in reply["backends"]
    ]
    assert rows == [("tianyan-287", True, 105, None), ("tianyan_sw", None, None, 36)]
    assert "sandbox" not in reply
    assert (await client(LIST_BACKENDS, backend_type="simulator"))["total"] == 1
    for identifier in (" TIANYAN287 ", chip["id"]):
        details = (await client(GET_BACKEND, identifier=identifier))["specifications"]
        assert details["disabled_qubits"] == ["Q90", "Q35"]
        assert details["supported_gates"] == ["H", "RZ"]
        assert details["coherence_time_us"]["t1"] is None
        assert details["error_rates_percent"]["two_qubit_gate"] == 1.5
    assert (await client(GET_BACKEND, identifier="tianyan-24"))[
        "operational_status"
    ] == "maintenance"
    await client.call_expecting_error("RESOURCE_NOT_FOUND", GET_BACKEND, identifier="tianyan")
    await client.call_expecting_error(
        "RESOURCE_TYPE_UNSUPPORTED", GET_BACKEND, identifier="tianyan-p2000"
    )
    assert not mock_upstream.get_requests("opnId")


@pytest.mark.parametrize(
    "reply, code, attempt_count",
    [
        ((504, "<html>"), "UPSTREAM_UNAVAILABLE", 3),
        ((302, ""), "UPSTREAM_REJECTED", 1),
        ((200, "<html>"), "UPSTREAM_UNAVAILABLE", 3),
        (make_success_reply([{"id": "1"}], 200), INVALID_RESPONSE, 1),
        (make_success_reply({}, 200), INVALID_RESPONSE, 1),
    ],
)
async def test_invalid_backend_list_response_is_reported(
    client, mock_upstream, reply, code, attempt_count
):
    mock_upstream.replies["user"] = reply
    await client.call_expecting_error(code, LIST_BACKENDS, retryable=attempt_count > 1)
    assert len(mock_upstream.requests) == attempt_count


async def test_submission_sends_credentials_and_normalized_qcis(client, mock_upstream):
    text = (
        "# title\nh q1 // note\n\nrz Q1 pi/2\nRX Q1 1e-7\nRY Q1 0.50\nPLS q1 g5 -3E6\nI G5 "
        "100\nM q1 Q0"
    )
    reply = await client(
        SUBMIT,
        **JOB
        | {"circuit": text, "computer_code": "TIANYAN_SW", "name": " 氢 H2 ", "lab_name": "lab"},
    )
    assert reply["status"] == "submitted"
    assert reply["query_id"] == QUERY_ID
    assert reply["backend_code"] == "tianyan_sw"
    (login,) = mock_upstream.get_requests("opnId")
    (submission,) = mock_upstream.get_requests("submit")
    assert "?" not in login["path"]
    assert parse_qs(login["body"]) == {
        "grant_type": ["openId"],
        "openId": [KEY],
        "account_type": ["member"],
    }
    assert submission["headers"]["authorization"] == f"Bearer {TOKEN}"
    assert submission["headers"]["basicToken"] == TOKEN
    assert json.loads(submission["body"]) == {
        "circuit": [
            "H Q1\nRZ Q1 1.5707963267948966\nRX Q1 0.0000001\nRY Q1 0.50\nPLS Q1 G5 -3E6\nI G5 "
            "100\nM Q1 Q0"
        ],
        "language": "qcis",
        "computerCode": "tianyan_sw",
        "shots": 10,
        "name": "氢 H2",
        "lab_id": "",
        "lab_name": "lab",
        "priority": 0,
        "is_verify": True,
    }


@pytest.mark.parametrize(
    "reply, code, expected_text",
    [
        ((504, "<html>"), OUTCOME_UNKNOWN, "504"),
        ((401, ""), OUTCOME_UNKNOWN, "401"),
        ((200, "{oops"), OUTCOME_UNKNOWN, "console"),
        ((200, {"data": None}), OUTCOME_UNKNOWN, "console"),
        (make_success_reply({"query_ids": []}), OUTCOME_UNKNOWN, "console"),
        (make_success_reply({"query_ids": [QUERY_ID, "5"]}), OUTCOME_UNKNOWN, QUERY_ID),
        (make_success_reply({"query_ids": [2.08e18]}), OUTCOME_UNKNOWN, "console"),
        (make_success_reply({"query_ids": [QUERY_ID]}, code=1), OUTCOME_UNKNOWN, QUERY_ID),
        ((200, {"code": 500, "msg": "系统异常"}), OUTCOME_UNKNOWN, "error code 500"),
        ((307, ""), OUTCOME_UNKNOWN, "307"),
        ((400, ""), REJECTED, "400"),
        ((200, {"code": 1, "msg": "剩余机时不足"}), REJECTED, "no machine time left"),
        (
            (200, {"code": 1, "message": {"CN": "机时包最大比特数不支持本任务"}}),
            REJECTED,
            "wider than the account's plan",
        ),
    ],
)
async def test_failed_submission_is_never_resent(client, mock_upstream, reply, code, expected_text):
    mock_upstream.replies["submit"] = reply
    for _ in range(2):
        assert expected_text in await client.call_expecting_error(
            code, SUBMIT, **JOB, request_id="once"
        )
    assert len(mock_upstream.get_requests("submit")) == 1
    (entry,) = (await client("list_quantum_submissions"))["submissions"]
    assert entry["outcome"] == "unknown" if code == OUTCOME_UNKNOWN else "rejected"
    assert entry["error_code"] == code


async def test_expired_token_at_submission_is_retryable_rejection(client, mock_upstream):
    mock_upstream.replies["submit"] = [
        EXPIRED_TOKEN,
        make_success_reply({"query_ids": [int(QUERY_ID)]}),
    ]
    await client.call_expecting_error(REJECTED, SUBMIT, **JOB, request_id="r", retryable=True)
    assert len(mock_upstream.get_requests("submit")) == 1
    assert (await client(SUBMIT, **JOB, request_id="r"))["query_id"] == QUERY_ID
    assert len(mock_upstream.get_requests("opnId")) == 2


async def test_refused_connection_is_not_unknown_outcome(client, mock_upstream, monkeypatch):
    from ketlab.cloud.tianyan.transport import HttpTransport

    send_once = HttpTransport.send_once
    with socket.socket() as unlistening_socket, monkeypatch.context() as patch:
        unlistening_socket.bind(("127.0.0.1", 0))
        closed_port_url = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}/"

        def send_to_closed_port(self, method, path, *arguments, **request):
            target = closed_port_url if "submit" in path else path
            return send_once(self, method, target, *arguments, **request)

        patch.setattr(HttpTransport, "send_once", send_to_closed_port)
        assert "no task was created" in await client.call_expecting_error(
            "UPSTREAM_UNAVAILABLE", SUBMIT, **JOB, request_id="r", retryable=True
        )
    assert not (await client(SUBMIT, **JOB, request_id="r"))["repeated"]


@pytest.mark.parametrize("fault", [EXPIRED_TOKEN, (401, ""), (403, "")])
async def test_query_logs_in_again_once_after_token_expiry(client, mock_upstream, fault):
    mock_upstream.replies["find"] = [fault, (504, ""), make_result_reply(RESULT_ITEM)]
    assert (await client(RESULT, query_id=QUERY_ID))["status"] == "completed"
    mock_upstream.replies["find"] = fault
    await client.call_expecting_error("SDK_AUTH_FAILED", RESULT, query_id=QUERY_ID)
    assert len(mock_upstream.get_requests("opnId")) == 3


@pytest.mark.parametrize("lifetime_seconds, login_count", [(None, 1), ("7200", 1), (30, 2)])
async def test_token_is_reused_until_60_seconds_before_expiry(
    client, mock_upstream, lifetime_seconds, login_count
):
    mock_upstream.replies |= {
        "opnId": [
            (504, ""),
            make_success_reply({"access_token": TOKEN, "expires_in": lifetime_seconds}),
        ],
        "find": make_result_reply(),
    }
    for _ in range(2):
        assert (await client(RESULT, query_id=QUERY_ID))["status"] == "processing"
    assert len(mock_upstream.get_requests("opnId")) == 1 + login_count


async def test_concurrent_calls_share_one_login(client, mock_upstream):
    mock_upstream.replies["find"] = make_result_reply()
    await asyncio.gather(*(client(RESULT, query_id=QUERY_ID) for _ in range(5)))
    assert len(mock_upstream.get_requests("opnId")) == 1


@pytest.mark.parametrize(
    "reply, code",
    [
        ((200, {"code": 1}), "SDK_AUTH_FAILED"),
        ((504, ""), "SDK_AUTH_UNAVAILABLE"),
        (make_success_reply({}), "SDK_AUTH_UNAVAILABLE"),
        (make_success_reply({"access_token": "a\r\nb: c"}), "SDK_AUTH_UNAVAILABLE"),
    ],
)
async def test_failed_login_sends_no_submission(client, mock_upstream, reply, code):
    mock_upstream.replies["opnId"] = reply
    await client.call_expecting_error(code, SUBMIT, **JOB, retryable="UNAVAILABLE" in code)
    assert not mock_upstream.get_requests("submit")


async def test_missing_key_fails_only_tools_that_need_login(mock_upstream, server):
    async with server(TIANYAN_SDK_OPEN_ID=" ") as tools:
        for tool, arguments in [(SUBMIT, JOB), (ESTIMATE, PLAN), (RESULT, {"query_id": QUERY_ID})]:
            message = await tools.call_expecting_error("SDK_AUTH_FAILED", tool, **arguments)
            assert "TIANYAN_SDK_OPEN_ID" in message and "--cloud sandbox" in message
        assert (
            "TIANYAN_SDK_OPEN_ID" in (await tools(ESTIMATE, **PLAN | {"dry_run": True}))["needs"][0]
        )
        assert not mock_upstream.requests
        assert (await tools(LIST_BACKENDS))["total"] == 2


async def test_result_reports_qubit_order_of_bitstrings(client, mock_upstream):
    mock_upstream.replies["find"] = make_result_reply(RESULT_ITEM)
    reply = await client(RESULT, query_id=f" {QUERY_ID} ")
    assert reply["measured_qubits"] == [7, 2]
    assert reply["shots"] == 3
    assert reply["experiment_task_id"] == QUERY_ID
    assert reply["counts"] == {"10": 2, "11": 1}
    assert reply["probability"] == {"01": 0.75, "11": 0.25}
    assert reply["result_status"] is None
    assert json.loads(mock_upstream.get_requests("find")[0]["body"]) == {"query_ids": [QUERY_ID]}
    reply = await client(RESULT, query_id=QUERY_ID, include_result_status=True)
    assert reply["result_status"] == RESULT_ITEM["resultStatus"]


@pytest.mark.parametrize("empty_value", [None, "", {}, "{}"])
async def test_missing_probabilities_are_computed_from_shots(client, mock_upstream, empty_value):
    mock_upstream.replies["find"] = make_result_reply(RESULT_ITEM | {"probability": empty_value})
    reply = await client(RESULT, query_id=QUERY_ID)
    assert reply["probability"] == {"01": 2 / 3, "11": 1 / 3}
    assert reply["probability_source"] == "shot_rows"


async def test_large_result_returns_top_counts_and_omits_full_counts(client, mock_upstream, rng):
    rows = [list(range(30)), *rng.integers(2, size=(5000, 30)).tolist()]
    mock_upstream.replies["find"] = make_result_reply(
        {"experimentTaskId": QUERY_ID, "resultStatus": rows}
    )
    reply = await client(RESULT, query_id=QUERY_ID)
    counts = await client.read_omitted_field(reply, "counts")
    assert reply["distinct"] == len(counts)
    assert reply["top"].items() <= counts.items()
    assert reply["shots"] == 5000


@pytest.mark.parametrize(
    "change",
    [
        {"experimentTaskId": int(QUERY_ID) + 1},
        {"experimentTaskId": float(QUERY_ID)},
        {"probability": '{"01": 0.7}', "resultStatus": [[7, 2]]},
        {"resultStatus": [[7, 7], [0, 0]]},
        {"resultStatus": [[7, 2], [0]]},
        {"resultStatus": [[7, 2], [0, 2]]},
        {"resultStatus": [[7, 2], [0, True]]},
        {"resultStatus": 5},
        {"resultStatus": [[7, 2]], "probability": None},
    ],
    ids=str,
)
async def test_malformed_result_yields_error_and_no_value(client, mock_upstream, change):
    mock_upstream.replies["find"] = make_result_reply(RESULT_ITEM | change)
    await client.call_expecting_error(INVALID_RESPONSE, RESULT, query_id=QUERY_ID)
    (row,) = (await client(READ_ESTIMATE, manifest=build_manifest("Z2 Z7", [2, 7])))["results"]
    assert row["value"] is row["raw_value"] is None
    assert row["error_code"] in (
        INVALID_RESPONSE,
        "INVALID_MEASUREMENT_RESULT",
    )


async def test_estimate_rejects_result_for_other_qubits(client, mock_upstream):
    for item in (RESULT_ITEM, {**RESULT_ITEM, "resultStatus": None}):
        mock_upstream.replies["find"] = make_result_reply(item)
        reply = await client(READ_ESTIMATE, manifest=build_manifest("Z2 Z3", [2, 3]))
        assert reply["results"][0]["status"] == "invalid_result"


@pytest.mark.parametrize(
    "reply, code",
    [
        ((200, {"code": 1, "msg": "no"}), "EXPERIMENT_QUERY_REJECTED"),
        ((404, ""), "EXPERIMENT_QUERY_REJECTED"),
        ((502, ""), "EXPERIMENT_QUERY_UNAVAILABLE"),
        (make_success_reply([]), INVALID_RESPONSE),
        (make_result_reply(RESULT_ITEM, RESULT_ITEM), INVALID_RESPONSE),
        ((200, "[" * 100_000), "EXPERIMENT_QUERY_UNAVAILABLE"),
    ],
)
async def test_failed_query_maps_to_error_code(client, mock_upstream, reply, code):
    mock_upstream.replies["find"] = reply
    await client.call_expecting_error(
        code, RESULT, query_id=QUERY_ID, retryable="UNAVAILABLE" in code
    )


@pytest.mark.parametrize("query_id", [int(QUERY_ID), "", "12a", "١٢", "1" * 129])
async def test_query_id_must_be_digit_string(client, query_id):
    await client.call_expecting_error("INVALID_EXPERIMENT_QUERY_ID", RESULT, query_id=query_id)


async def test_secrets_and_internal_details_are_redacted(client, mock_upstream, caplog, state_dir):
    caplog.set_level(logging.DEBUG)
    details = [
        "/opt/app/keys",
        "https://inner.test/x",
        "java.lang.NullPointerException",
        "at a.b.C.run(C.java:1)",
        "server.pem",
        "C:\\keys\\a",
        "10.0.0.7:80",
    ]
    sensitive_text = " ".join(
        [KEY, quote_plus(KEY), TOKEN, f"{KEY[:4]}\0{KEY[4:]}", *details, "x " * 400]
    )
    mock_upstream.replies |= dict.fromkeys(
        ("submit", "find"), (200, {"code": 1, "msg": sensitive_text})
    )
    replies = [
        await client.call_unchecked(SUBMIT, **JOB),
        await client.call_unchecked(ESTIMATE, **PLAN),
        await client.call_unchecked(RESULT, query_id=QUERY_ID),
    ]
    for mock_upstream.replies["find"] in [
        (200, {"code": 1, "msg": f"运行失败 {sensitive_text}"}),
        make_result_reply(RESULT_ITEM | {"resultStatus": [TOKEN + KEY]}),
    ]:
        replies.append(await client.call_unchecked(RESULT, query_id=QUERY_ID))
    mock_upstream.replies |= {
        "find": EXPIRED_TOKEN,
        "opnId": (200, {"code": 1, "msg": sensitive_text}),
    }
    replies += [
        await client.call_unchecked(RESULT, query_id=QUERY_ID),
        await client.call_unchecked("list_quantum_submissions"),
    ]
    all_output = (
        str(replies)
        + caplog.text
        + (state_dir / "journal.sqlite3").read_bytes().decode(errors="ignore")
    )
    assert "[redacted]" in all_output
    assert replies[3]["status"] == "failed"
    assert len(replies[3]["failure"]) == 300
    assert [
        secret for secret in (KEY, quote_plus(KEY), TOKEN, *details) if secret in all_output
    ] == []


async def test_upstream_backend_list_determines_hardware_status(client, mock_upstream):
    backends = [
        make_backend_entry("tianyan_new", "1"),
        make_backend_entry("tianyan24", "1", 1),
        make_backend_entry("other", "1", disabledQubits="Q1"),
        make_backend_entry("photon", "9"),
    ]
    mock_upstream.replies["user"] = make_success_reply(backends, 200)
    for code, name in [
        ("BACKEND_POLICY_MISMATCH", "tianyan_new"),
        ("HARDWARE_CONFIRMATION_REQUIRED", "other"),
        ("HARDWARE_CONFIRMATION_REQUIRED", backends[0]["id"]),
        ("UNSUPPORTED_BACKEND", "photon"),
        ("UNSUPPORTED_BACKEND", "tianyan-ion12"),
    ]:
        await client.call_expecting_error(code, SUBMIT, **JOB | {"computer_code": name})
    await client.call_expecting_error(
        "BACKEND_UNAVAILABLE", SUBMIT, **CHIP_JOB | {"computer_code": "tianyan24"}, retryable=True
    )
    assert "Q1 is disabled" in await client.call_expecting_error(
        "INVALID_EXPERIMENT_ARGUMENT", SUBMIT, **CHIP_JOB | {"computer_code": "other"}
    )
    assert not mock_upstream.get_requests("submit")
    reply = await client(SUBMIT, **CHIP_JOB | {"computer_code": "other", "circuit": "M Q0"})
    assert "not checked" in reply["warnings"][0]


async def test_malformed_chip_configuration_blocks_submission(client, mock_upstream):
    mock_upstream.replies["tianyan176"] = make_success_reply(
        {"overview": {"qubits": ["Q0"], "coupler_map": {"G0": ["Q0"]}}}
    )
    await client.call_expecting_error(INVALID_RESPONSE, SUBMIT, **CHIP_JOB)
    assert not mock_upstream.get_requests("submit")


@needs_shared
async def test_recorded_results_match_expected_values(client, mock_upstream):
    cases = json.loads((SHARED / "data" / "tianyan" / "results.json").read_text(encoding="utf-8"))
    assert len(cases) == 16
    for case in cases:
        item = {"resultStatus": [case["header"]], **case["item"]}
        expected = case["expected"]
        header = case["header"]
        mock_upstream.replies["find"] = make_result_reply(item)
        query_id = str(item["experimentTaskId"])
        reply = await client(RESULT, query_id=query_id)
        assert reply["measured_qubits"] == header
        for term, value in expected["z_from_probability"].items():
            indices = [header.index(int(factor[1:])) for factor in term.split()]
            signed_probabilities = (
                probability * (-1) ** sum(int(bits[-1 - index]) for index in indices)
                for bits, probability in reply["probability"].items()
            )
            assert sum(signed_probabilities) == pytest.approx(value, abs=1e-9)
        if counts := expected.get("counts_keyed_like_probability"):
            assert reply["counts"] == {bits[::-1]: count for bits, count in counts.items()}
            assert reply["shots"] == case["shots"]
        term = max(expected["z_from_probability"], key=len)
        manifest = build_manifest(" ".join(f"Z{qubit}" for qubit in sorted(header)), sorted(header))
        manifest["jobs"][0]["query_id"] = query_id
        (row,) = (await client(READ_ESTIMATE, manifest=manifest))["results"]
        assert row["value"] == pytest.approx(expected["z_from_probability"][term], abs=1e-9)
        assert row["raw_value"] == pytest.approx(
            expected.get("z_from_rows", {}).get(term), abs=1e-9
        )


@pytest.mark.parametrize(
    "echoed_key",
    [LONG_KEY.replace("+", " "), quote(LONG_KEY, safe="").lower(), LONG_KEY[:24], LONG_KEY[30:]],
)
async def test_truncated_or_reencoded_key_is_redacted(mock_upstream, server, state_dir, echoed_key):
    mock_upstream.replies["submit"] = 200, {"code": 1, "msg": f"bad openId {echoed_key} here"}
    async with server(TIANYAN_SDK_OPEN_ID=LONG_KEY) as tools:
        message = await tools.call_expecting_error("SUBMISSION_REJECTED", SUBMIT, **JOB)
    assert '"bad openId [redacted] here"' in message
    assert not any(echoed_key[-8:].encode() in file.read_bytes() for file in state_dir.iterdir())


async def test_invalid_calibration_value_is_tolerated_and_missing_q0_is_rejected(
    mock_upstream, server
):
    backends = [
        make_backend_entry("tianyan176", "1", disabledQubits="\ud800"),
        make_backend_entry("tianyan-287", "1"),
    ]
    table = {"qubit_used": ["Q0"], "param_list": ["N/A"]}
    config = {
        "overview": {"qubits": ["Q0", "Q1"], "coupler_map": {}},
        "qubit": {"singleQubit": {"gate error": table}},
    }
    mock_upstream.replies |= {
        "user": make_success_reply(backends, 200),
        "tianyan176": make_success_reply(json.dumps(config)),
    }
    async with server(**HARDWARE_ON) as tools:
        assert (await tools(SUBMIT, **CHIP_JOB))["query_id"] == QUERY_ID
        assert (await tools("get_quantum_backend", identifier="tianyan176"))["available"]
        job = CHIP_JOB | {"computer_code": "tianyan287"}
        assert "start at Q1" in await tools.call_expecting_error(
            "INVALID_EXPERIMENT_ARGUMENT", SUBMIT, **job
        )


async def test_public_topology_is_used_when_configuration_is_denied(mock_upstream, server):
    topology = {"qubits": ["Q0", "Q1", "Q2"], "coupler_map": {"G0": ["Q0", "Q2"]}}
    mock_upstream.replies["config"] = make_success_reply(
        topology | {"disabled_qubits": "", "disabled_couplers": ""}, 200
    )
    async with server(**HARDWARE_ON) as tools:
        job = CHIP_JOB | {"circuit": "CZ Q0 Q1\nM Q0"}
        assert "Q0: Q2" in await tools.call_expecting_error(
            "INVALID_EXPERIMENT_ARGUMENT", SUBMIT, **job
        )
