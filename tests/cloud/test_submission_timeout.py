"""The submission timeout matches the official clients; an ambiguous status is not a rejection."""

import httpx
import pytest

from tests.support.cloud.upstream import JOB, SUBMIT


@pytest.mark.parametrize(
    ("variables", "expected_seconds"),
    [
        ({}, 60),
        ({"TIANYAN_HTTP_TIMEOUT_SECONDS": 2}, 60),
        ({"TIANYAN_HTTP_TIMEOUT_SECONDS": 30}, 120),
    ],
)
async def test_submission_timeout_is_at_least_60_seconds(
    mock_upstream, server, monkeypatch, variables, expected_seconds
):
    send = httpx.AsyncClient.send
    timeouts = []

    async def record_timeout(self, request, **options):
        if request.url.path.endswith("/submit"):
            timeouts.append(request.extensions["timeout"]["read"])
        return await send(self, request, **options)

    monkeypatch.setattr(httpx.AsyncClient, "send", record_timeout)
    async with server(**variables) as tools:
        await tools(SUBMIT, **JOB)
    assert timeouts == [expected_seconds]


@pytest.mark.parametrize(
    "response",
    [
        *((status, "") for status in (301, 302, 303, 307, 308, 408)),
        (302, {"code": 401}),
        (408, {"code": 1, "msg": "no"}),
        (200, {"code": 408}),
        (200, {"code": 1, "msg": "System busy"}),
    ],
    ids=str,
)
async def test_ambiguous_response_is_unknown_outcome(mock_upstream, server, response):
    mock_upstream.replies["submit"] = response
    async with server() as tools:
        for _ in range(2):
            message = await tools.call_expecting_error(
                "SUBMISSION_OUTCOME_UNKNOWN", SUBMIT, **JOB, request_id="once"
            )
            assert "no task was created" not in message
        (entry,) = (await tools("list_quantum_submissions"))["submissions"]
    assert entry["outcome"] == "unknown" and len(mock_upstream.get_requests("submit")) == 1


async def test_body_code_429_is_retryable_rejection(mock_upstream, server):
    mock_upstream.replies["submit"] = [(200, {"code": 429}), mock_upstream.replies["submit"]]
    async with server() as tools:
        await tools.call_expecting_error(
            "SUBMISSION_REJECTED", SUBMIT, retryable=True, **JOB, request_id="r"
        )
        assert (await tools(SUBMIT, **JOB, request_id="r"))["status"] == "submitted"
