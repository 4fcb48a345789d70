"""A shutdown never interrupts a POST, and answers every call that it does interrupt."""

import asyncio
import threading
from contextlib import suppress

import pytest

from ketlab.server.shutdown import drain_calls
from tests.support.client import serve_on_loopback
from tests.support.cloud.http_server import serve_in_process
from tests.support.cloud.tenants import HTTP_COMMAND, connect_tenant
from tests.support.cloud.upstream import ESTIMATE, JOB, PLAN, QUERY_ID, SUBMIT

API_KEY = "s" * 32


@pytest.mark.parametrize(("mode", "delay_seconds"), [("auto", 8), ("legacy", 1)])
async def test_shutdown_waits_for_submission_to_reach_journal_and_caller(
    mock_upstream, server, mode, delay_seconds
):
    release = threading.Event()

    class BlockingResponse(dict):
        def items(self):  # json.dumps calls this, so the response blocks until release
            release.wait(30)
            return super().items()

    mock_upstream.replies["submit"] = 200, BlockingResponse(code=0, data={"query_ids": [QUERY_ID]})
    secret = "s" * 32
    replies = []

    async def submit_job(url):
        with suppress(Exception):  # the server exits before the session is closed
            async with connect_tenant(url, secret, mode=mode) as tools:
                await tools.client.list_tools()
                replies.append(await tools.call_unchecked(SUBMIT, **JOB))

    http_server = serve_on_loopback(HTTP_COMMAND, "/healthz", TIANYAN_MCP_API_KEY=secret)
    async with http_server as (url, process):
        call = asyncio.create_task(submit_job(url))
        while not mock_upstream.get_requests("submit"):
            await asyncio.sleep(0.02)
        process.terminate()
        await asyncio.sleep(delay_seconds)  # 8 s exceeds the grace period of other calls
        assert process.poll() is None
        release.set()
        await asyncio.to_thread(process.wait, 20)
        call.cancel()
    assert [reply["query_id"] for reply in replies] == [QUERY_ID]
    async with server() as tools:
        (entry,) = (await tools("list_quantum_submissions"))["submissions"]
    assert (entry["outcome"], entry["query_ids"]) == ("submitted", [QUERY_ID])


class Blocker:
    """A callable that blocks its thread, without checking for cancellation, until released."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def __call__(self, *_, **__):
        self.entered.set()
        self.released.wait(30)
        return 503, ""

    async def wait_until_entered(self):
        assert await asyncio.to_thread(self.entered.wait, 15)


@pytest.fixture
def blocker(monkeypatch):
    monkeypatch.setenv("TIANYAN_MCP_API_KEY", API_KEY)
    monkeypatch.setattr("ketlab.server.shutdown._DRAIN_TIMEOUT_SECONDS", 0.1)
    blocker = Blocker()
    yield blocker
    blocker.released.set()


async def interrupt_call(blocker, tool, mode="auto", **arguments):
    """Shut down while the call is in `blocker`, and return the error of its reply."""
    async with (
        serve_in_process() as (url, services),
        connect_tenant(url, API_KEY, mode=mode) as tools,
    ):
        call = asyncio.create_task(tools.call_unchecked(tool, **arguments))
        await blocker.wait_until_entered()
        await drain_calls(services)
        return (await asyncio.wait_for(call, 10))["error"]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_interrupted_local_call_is_retryable(blocker, monkeypatch, mode):
    monkeypatch.setattr("ketlab.tools.framework.tool.build_success_result", blocker)
    error = await interrupt_call(blocker, "analyze_circuit", mode, circuit="H Q0")
    assert (error["code"], error["retryable"]) == ("SERVER_STOPPING", True)


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [("list_available_quantum_backends", {}), (SUBMIT, JOB), (ESTIMATE, PLAN)],
)
async def test_cloud_call_interrupted_before_any_post_is_retryable(
    blocker, mock_upstream, tool, arguments
):
    mock_upstream.replies["user"] = blocker
    error = await interrupt_call(blocker, tool, **arguments)
    assert (error["code"], error["retryable"]) == ("SERVER_STOPPING", True)
    assert not mock_upstream.get_requests("submit")


async def test_interrupted_preview_is_retryable(blocker, mock_upstream, monkeypatch):
    monkeypatch.setattr("ketlab.tools.framework.tool.build_success_result", blocker)
    arguments = {name: value for name, value in PLAN.items() if name != "dry_run"}
    error = await interrupt_call(blocker, ESTIMATE, **arguments)
    assert (error["code"], error["retryable"]) == ("SERVER_STOPPING", True)


async def test_call_interrupted_after_its_post_is_not_retryable(
    blocker, mock_upstream, monkeypatch, server
):
    with monkeypatch.context() as patch:
        patch.setattr("ketlab.tools.framework.tool.build_success_result", blocker)
        error = await interrupt_call(blocker, SUBMIT, **JOB)
    assert (error["code"], error["retryable"]) == ("SUBMISSION_OUTCOME_UNKNOWN", False)
    assert "Do not resubmit" in error["message"]
    async with server() as tools:  # a client that repeats the call anyway spends nothing
        assert (await tools(SUBMIT, **JOB))["query_id"] == QUERY_ID
    assert len(mock_upstream.get_requests("submit")) == 1
