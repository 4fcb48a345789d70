"""Result polling tolerates transient responses, rounded probabilities and missing shots."""

import anyio
import numpy as np
import pytest

from ketlab.cloud.models import COMPLETED, CloudTask
from ketlab.cloud.tianyan.client import TianyanClient
from ketlab.cloud.tianyan.transport import HttpTransport, UpstreamResponse
from ketlab.errors import InvalidInputError
from ketlab.estimator.probabilities import parse_probabilities
from ketlab.sandbox.backends import build_synthetic_config
from tests.support.cloud.upstream import (
    CHIP_JOB,
    ESTIMATE,
    HARDWARE_ON,
    JOB,
    PLAN,
    QUERY_ID,
    READ_ESTIMATE,
    RESULT,
    SUBMIT,
    make_result_reply,
    make_success_reply,
)

SHOT_ROWS = [[7, 2], [0, 0], [1, 0], [1, 1]]
RESULT_ITEM = {"experimentTaskId": QUERY_ID, "resultStatus": SHOT_ROWS}
CHIP_PLAN = CHIP_JOB | {"circuit": "X Q0", "observable": "Z0", "dry_run": False}
TRANSIENT_RESPONSES = [
    (200, {"code": 500, "msg": "系统异常"}),
    (200, {"code": "429"}),
    (200, {"code": 1, "msg": "系统繁忙"}),
    (200, "<html>Welcome</html>"),
    (200, '{"code": 0, "da'),
    (408, ""),
    make_success_reply(None),
]


def build_manifest(job_count=1):
    """Return a version 1 manifest: Z7 if `job_count` is 1, otherwise one Z term per qubit."""
    qubits = [7] if job_count == 1 else range(job_count)
    jobs = [
        {
            "circuit_index": 0,
            "pauli": f"Z{qubit}",
            "qubits": [qubit],
            "status": "submitted",
            "query_id": str(int(QUERY_ID) + index),
            "error_code": None,
        }
        for index, qubit in enumerate(qubits)
    ]
    observable = [{"pauli": job["pauli"], "coefficient": 1.0} for job in jobs]
    return {"version": 1, "circuit_count": 1, "observable": observable, "jobs": jobs}


@pytest.fixture
async def client(mock_upstream, server, monkeypatch):
    monkeypatch.setattr("ketlab.cloud.polling._FIRST_INTERVAL_SECONDS", 0.01)
    async with server(**HARDWARE_ON) as tools:
        yield tools


@pytest.mark.parametrize(
    ("probability", "expected"),
    [
        ('{"01": 1.0000000000000002, "11": -1e-17}', {"01": 1.0, "11": 0.0}),
        (dict.fromkeys(("00", "01", "11"), 0.3333), dict.fromkeys(("00", "01", "11"), 0.3333)),
        ({"00": "0.34", "01": 0.34, "11": 0.33}, {"00": 0.34, "01": 0.34, "11": 0.33}),
    ],
)
async def test_rounded_probabilities_are_accepted(client, mock_upstream, probability, expected):
    mock_upstream.replies["find"] = make_result_reply(RESULT_ITEM | {"probability": probability})
    reply = await client(RESULT, query_id=QUERY_ID)
    assert reply["counts"] == {"00": 1, "10": 1, "11": 1}
    assert reply["probability"] == expected
    assert reply["probability_source"] == "platform_probabilities"


@pytest.mark.parametrize(
    "probability",
    [
        '{"01": 0.7}',
        {"01": 0.5, "11": 0.4},
        {"01": 0.25, "11": 0.7471234567},
        {"1": 1},
        {"01": 1.5, "11": -0.5},
        '{"01": NaN}',
        {"0x": 1},
        {"01": True},
        [1],
        "{",
    ],
    ids=str,
)
async def test_invalid_probabilities_are_discarded_and_shots_kept(
    client, mock_upstream, probability
):
    mock_upstream.replies["find"] = make_result_reply(RESULT_ITEM | {"probability": probability})
    reply = await client(RESULT, query_id=QUERY_ID)
    assert reply["probability"] == dict.fromkeys(("00", "01", "11"), 1 / 3)
    assert reply["probability_source"] == "shot_rows" and "invalid" in reply["warnings"][0]
    mock_upstream.replies["find"] = make_result_reply(
        RESULT_ITEM | {"probability": probability, "resultStatus": SHOT_ROWS[:1]}
    )
    await client.call_expecting_error("UPSTREAM_INVALID_RESPONSE", RESULT, query_id=QUERY_ID)


@pytest.mark.parametrize("probability", [{"0": 0.3333, "1": 0.6667}, {"0": 0.333, "1": 0.666}])
async def test_estimate_from_shots_tolerates_rounded_probabilities(
    client, mock_upstream, probability
):
    item = RESULT_ITEM | {"resultStatus": [[7], [0], [1], [1]]}
    mock_upstream.replies["find"] = make_result_reply(item | {"probability": probability})
    (row,) = (await client(READ_ESTIMATE, manifest=build_manifest()))["results"]
    assert row["value"] == pytest.approx(-1 / 3, abs=1e-12)
    assert row["standard_error"] == pytest.approx(row["raw_standard_error"])


@pytest.mark.parametrize("number_format", [".2f", ".4f", ".6f", ".3g", ".4g", ".7g"])
def test_parser_accepts_rounded_and_rejects_scaled_distribution(rng, number_format):
    for _ in range(100):
        exact = rng.dirichlet(np.full(4, 0.5))
        rounded, scaled = (
            {
                f"{outcome:02b}": float(format(probability * scale, number_format))
                for outcome, probability in enumerate(exact)
            }
            for scale in (1, 0.95)
        )
        assert parse_probabilities(rounded, 2).by_outcome == rounded
        with pytest.raises(InvalidInputError, match="sum to"):
            parse_probabilities(scaled, 2)


@pytest.mark.parametrize("response", TRANSIENT_RESPONSES, ids=str)
async def test_transient_response_does_not_stop_polling(client, mock_upstream, response):
    mock_upstream.replies["find"] = [
        make_result_reply(),
        *[response] * 7,
        make_result_reply(RESULT_ITEM),
    ]
    assert (await client(RESULT, query_id=QUERY_ID, wait_seconds=30))["status"] == "completed"
    mock_upstream.replies["find"] = response
    await client.call_expecting_error(
        "EXPERIMENT_QUERY_UNAVAILABLE", RESULT, query_id=QUERY_ID, retryable=True
    )


async def test_null_result_list_means_processing(client, mock_upstream):
    mock_upstream.replies["find"] = [
        *[make_success_reply({"experimentResultModelList": None})] * 3,
        make_result_reply(RESULT_ITEM),
    ]
    assert (await client(RESULT, query_id=QUERY_ID))["status"] == "processing"
    assert (await client(RESULT, query_id=QUERY_ID, wait_seconds=30))["status"] == "completed"


@pytest.mark.parametrize("response", [(404, "<html>"), (200, {"code": 1, "msg": "?"})], ids=str)
async def test_unrecognized_error_stops_polling_only_when_repeated(client, mock_upstream, response):
    mock_upstream.replies["find"] = [
        response,
        make_result_reply(),
        response,
        make_result_reply(RESULT_ITEM),
        response,
    ]
    assert (await client(RESULT, query_id=QUERY_ID, wait_seconds=30))["status"] == "completed"
    await client.call_expecting_error(
        "EXPERIMENT_QUERY_REJECTED", RESULT, query_id=QUERY_ID, wait_seconds=30
    )
    assert len(mock_upstream.get_requests("find")) == 4 + 2


async def test_failed_task_is_final_regardless_of_error_code(client, mock_upstream):
    mock_upstream.replies["find"] = 200, {"code": 500, "msg": "任务运行失败: 超时"}
    assert (await client(RESULT, query_id=QUERY_ID, wait_seconds=30))["status"] == "failed"
    assert len(mock_upstream.get_requests("find")) == 1


@pytest.mark.parametrize("response", [*TRANSIENT_RESPONSES, (404, {"code": 404})], ids=str)
async def test_login_outage_is_not_reported_as_invalid_key(client, mock_upstream, response):
    mock_upstream.replies |= {
        "opnId": [*[response] * 4, mock_upstream.replies["opnId"]],
        "find": make_result_reply(RESULT_ITEM),
    }
    message = await client.call_expecting_error(
        "SDK_AUTH_UNAVAILABLE", RESULT, query_id=QUERY_ID, retryable=True
    )
    assert "key" not in message
    assert (await client(RESULT, query_id=QUERY_ID, wait_seconds=30))["status"] == "completed"


async def test_rejected_key_stops_polling_of_all_jobs(client, mock_upstream):
    mock_upstream.replies["opnId"] = 200, {"code": 1}
    reply = await client(READ_ESTIMATE, manifest=build_manifest(32), wait_seconds=30)
    assert reply["results"][0]["error_code"] == "SDK_AUTH_FAILED"
    assert len(mock_upstream.get_requests("opnId")) <= 2


@pytest.mark.parametrize("response", [*TRANSIENT_RESPONSES, (200, {"code": 1})], ids=str)
async def test_configuration_read_is_retried_and_standard_error_kept(
    client, mock_upstream, response
):
    item = RESULT_ITEM | {"resultStatus": [[0], [0], *[[1]] * 9], "probability": {"1": 1}}
    mock_upstream.replies |= {
        "tianyan176": [response, make_success_reply(build_synthetic_config())],
        "find": make_result_reply(item),
    }
    estimate_id = (await client(ESTIMATE, **CHIP_PLAN))["estimate_id"]
    (row,) = (await client(READ_ESTIMATE, manifest=estimate_id))["results"]
    assert row["mitigation"] == ["readout"] and row["standard_error"] > 0


@pytest.mark.parametrize("response", TRANSIENT_RESPONSES, ids=str)
async def test_configuration_outage_submits_nothing(client, mock_upstream, response):
    topology = make_success_reply(build_synthetic_config()["overview"], 200)
    mock_upstream.replies |= {"tianyan176": response, "config": topology}
    await client.call_expecting_error("UPSTREAM_UNAVAILABLE", ESTIMATE, retryable=True, **CHIP_PLAN)
    assert not mock_upstream.get_requests("submit")


async def test_missing_shots_are_reported(sandbox, server):
    sandbox.set_switches(max_rows=6, probability_decimals=4)
    async with server() as tools:
        query_id = (await tools(SUBMIT, **JOB))["query_id"]
        reply = await tools(RESULT, query_id=query_id, wait_seconds=60)
        assert (reply["shots"], reply["requested_shots"]) == (6, 10)
        assert "returned 6 shots, but 10 were requested" in reply["warnings"][0]
        for grouping, expected_text in (("qubit_wise", "12 of 20"), ("none", "18 of 30")):
            estimate_id = (await tools(ESTIMATE, **PLAN, grouping=grouping))["estimate_id"]
            reply = await tools(READ_ESTIMATE, manifest=estimate_id, wait_seconds=60)
            assert expected_text in reply["warnings"][0]


async def test_repeated_jobs_are_weighted_by_received_shots(client, mock_upstream, monkeypatch):
    query_ids = [QUERY_ID, str(int(QUERY_ID) + 1)]
    query_task = TianyanClient.query_task
    manifest = build_manifest() | {"version": 2, "grouping": "none", "simulator": True}
    job = manifest["jobs"][0] | {"fold": 1, "shots": 9}
    manifest |= {"readout": {}, "jobs": [job | {"query_id": query_id} for query_id in query_ids]}
    lock = anyio.Lock()

    async def query_scripted_task(self, query_id):
        rows = [[0]] * 9 if query_id == QUERY_ID else [[1]]
        async with lock:
            item = {"experimentTaskId": query_id, "resultStatus": [[7], *rows]}
            mock_upstream.replies["find"] = make_result_reply(item)
            return await query_task(self, query_id)

    monkeypatch.setattr(TianyanClient, "query_task", query_scripted_task)
    (row,) = (await client(READ_ESTIMATE, manifest=manifest))["results"]
    assert (row["value"], row["shots"]) == (pytest.approx(0.8), 10)


async def test_sandbox_faults_do_not_stop_polling(sandbox, server, monkeypatch):
    monkeypatch.setattr("ketlab.cloud.tianyan.transport._RETRY_SECONDS", (0, 0))
    faults = ["busy", "code500", "code429", "html", "null", "408_before", "302_before"]
    sandbox.set_switches(
        faults={"result": faults, "login": ["code500"], "submit": ["none", "408_after"]}
    )
    async with server() as tools:
        query_id = (await tools(SUBMIT, **JOB))["query_id"]
        assert (await tools(RESULT, query_id=query_id, wait_seconds=60))["counts"] == {"10": 10}
        await tools.call_expecting_error(
            "SUBMISSION_OUTCOME_UNKNOWN", SUBMIT, **JOB | {"name": "second"}
        )
    assert len(sandbox.list_tasks()) == 2


async def test_large_estimate_stops_at_timeout_and_resumes(mock_upstream, server, monkeypatch):
    queried_ids = []

    async def query_slow_task(self, query_id):
        await anyio.sleep(0.1)
        queried_ids.append(query_id)
        return CloudTask(COMPLETED, {"resultStatus": [[int(query_id) - int(QUERY_ID)], [1]]})

    monkeypatch.setattr(TianyanClient, "query_task", query_slow_task)
    manifest = build_manifest(64)
    async with server(TIANYAN_HTTP_TIMEOUT_SECONDS=0.5) as tools:
        (row,) = (await tools(READ_ESTIMATE, manifest=manifest, wait_seconds=0.5))["results"]
        assert row["status"] == "processing" and row["value"] is None
        assert f"{64 - len(queried_ids)} of 64 jobs were not read" in row["message"]
        (row,) = (await tools(READ_ESTIMATE, manifest=manifest, wait_seconds=60))["results"]
    assert row["value"] == -64
    assert sorted(queried_ids) == [job["query_id"] for job in manifest["jobs"]]


async def test_long_retry_after_is_honoured(client, mock_upstream, monkeypatch):
    send_once = HttpTransport.send_once
    query_count = 0

    async def send_rate_limited(self, method, path, *arguments, **request):
        nonlocal query_count
        if not path.endswith("/find"):
            return await send_once(self, method, path, *arguments, **request)
        query_count += 1
        return UpstreamResponse(429, None, retry_after=60)

    monkeypatch.setattr(HttpTransport, "send_once", send_rate_limited)
    await client.call_expecting_error(
        "EXPERIMENT_QUERY_UNAVAILABLE", RESULT, query_id=QUERY_ID, wait_seconds=0.3, retryable=True
    )
    assert query_count == 1


async def test_probabilities_contradicting_shots_produce_warning(mock_upstream, server):
    item = {"experimentTaskId": QUERY_ID, "resultStatus": [[1, 0]] + [[1, 0]] * 5}
    mock_upstream.replies["find"] = [
        make_result_reply(item | {"probability": {key: 1}}) for key in ("10", "01")
    ]
    async with server() as tools:
        assert "contradicts" in (await tools(RESULT, query_id=QUERY_ID))["warnings"][0]
        assert "warnings" not in await tools(RESULT, query_id=QUERY_ID)


async def test_unresponsive_upstream_yields_query_error_for_estimate(sandbox, server):
    terms = " + ".join(f"Z{qubit}" for qubit in range(16))
    async with server(TIANYAN_HTTP_TIMEOUT_SECONDS=0.5) as tools:
        plan = PLAN | {"observable": terms, "grouping": "none"}
        manifest = (await tools(ESTIMATE, **plan))["manifest"]
        sandbox.set_switches(faults={"result": ["hang_before"] * 40}, hang_seconds=1)
        (result,) = (await tools(READ_ESTIMATE, manifest=manifest))["results"]
        assert (result["status"], result["value"]) == ("query_error", None)
