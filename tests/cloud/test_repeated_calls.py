"""A repeated call never creates a duplicate task, and resumes the jobs that were not sent."""

import asyncio
import json
import signal
import sqlite3
import subprocess
from contextlib import asynccontextmanager, closing, suppress

import psutil
import pytest
from fastmcp import Client

from ketlab.cloud.journal import Journal
from ketlab.cloud.locks import NamedLock
from ketlab.identity.modes.direct_sdk import DirectSdkMode
from ketlab.server.app import ServerOptions
from tests.support.chips import make_lattice_config
from tests.support.client import (
    KETLAB_COMMAND,
    ToolClient,
    create_stdio_transport,
    serve_on_loopback,
)
from tests.support.cloud.stored_data import copy_database, load_recording
from tests.support.cloud.submissions import (
    BLOCK,
    EXPIRED_TOKEN,
    GATEWAY_TIMEOUT,
    LIST_SUBMISSIONS,
    THREE_JOB_PLAN,
    THROTTLED,
    MockSubmissions,
    start_proxy,
    wait_until,
)
from tests.support.cloud.tenants import HTTP_COMMAND, connect_tenant
from tests.support.cloud.upstream import (
    CHIP_JOB,
    ESTIMATE,
    HARDWARE_ON,
    JOB,
    KEY,
    READ_ESTIMATE,
    SUBMIT,
    make_success_reply,
)

OUTCOME_UNKNOWN = "SUBMISSION_OUTCOME_UNKNOWN"
INVALID_ARGUMENT = "INVALID_EXPERIMENT_ARGUMENT"
API_KEY = "k" * 32
needs_signals = pytest.mark.skipif(psutil.WINDOWS, reason="Windows cannot deliver SIGTERM")


@pytest.fixture
def upstream(mock_upstream):
    submissions = MockSubmissions(mock_upstream)
    yield submissions
    submissions.release.set()


@pytest.fixture
def lock_conflicts(monkeypatch):
    """The submission locks that servers in this process failed to acquire, one per attempt."""
    conflicts = []
    try_acquire = NamedLock.try_acquire

    def record_conflict(lock):
        if not (is_acquired := try_acquire(lock)):
            conflicts.append(lock)
        return is_acquired

    monkeypatch.setattr(NamedLock, "try_acquire", record_conflict)
    return conflicts


@asynccontextmanager
async def start_stdio_server():
    """Start a stdio server subprocess, and yield its ToolClient and psutil.Process."""
    other_processes = set(psutil.Process().children())
    async with Client(create_stdio_transport()) as client:
        (process,) = set(psutil.Process().children()) - other_processes
        await client.list_tools()
        yield ToolClient(client), process


def send_submit_call(process):
    """Write the handshake and one submission to the stdin of a server process."""
    client_info = {"name": "host", "version": "1"}
    initialize_params = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": client_info,
    }
    messages = [
        {"id": 1, "method": "initialize", "params": initialize_params},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": SUBMIT, "arguments": JOB}},
    ]
    for message in messages:
        process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
    process.stdin.flush()


def get_statuses(reply):
    return [job["status"] for job in reply["manifest"]["jobs"]]


async def test_repeat_after_delivered_success_creates_task_and_reports_previous(
    upstream, server, state_dir
):
    async with server() as tools:
        first, second = [await tools(SUBMIT, **JOB) for _ in range(2)]
        first_estimate, second_estimate = [
            await tools(ESTIMATE, **THREE_JOB_PLAN) for _ in range(2)
        ]
    assert [first["query_id"], second["query_id"]] == upstream.query_ids[:2]
    assert "previous_submission" not in first and not second["repeated"]
    assert second["previous_submission"]["query_ids"] == [first["query_id"]]
    assert first["query_id"] in second["warnings"][0]
    assert second_estimate["previous_submission"]["estimate_id"] == first_estimate["estimate_id"]
    assert len(upstream.query_ids) == 8
    assert not list(state_dir.glob("journal.sqlite3.*.lock"))


@pytest.mark.parametrize("first_request_id", [None, "first"])
async def test_repeat_after_unknown_outcome_needs_new_request_id(
    upstream, server, first_request_id
):
    upstream.faults = [GATEWAY_TIMEOUT]
    async with server() as tools:
        await tools.call_expecting_error(
            OUTCOME_UNKNOWN, SUBMIT, **JOB, request_id=first_request_id
        )
    async with server() as tools:
        for circuit in (JOB["circuit"], JOB["circuit"].lower()):
            message = await tools.call_expecting_error(
                OUTCOME_UNKNOWN, SUBMIT, **JOB | {"circuit": circuit}
            )
            assert "Nothing was sent now" in message and "new request_id" in message
        assert len(upstream.posted_names) == 1
        assert not (await tools(SUBMIT, **JOB, request_id="new"))["repeated"]
    assert len(upstream.posted_names) == 2


@pytest.mark.parametrize(("first_request_id", "rejection_count"), [(None, 1), ("first", 25)])
async def test_rejected_calls_do_not_hide_unknown_outcome(
    upstream, server, first_request_id, rejection_count
):
    upstream.faults = [GATEWAY_TIMEOUT, *[(200, {"code": 1, "msg": "Duplicate"})] * rejection_count]
    async with server() as tools:
        await tools.call_expecting_error(
            OUTCOME_UNKNOWN, SUBMIT, **JOB, request_id=first_request_id
        )
        for index in range(rejection_count):
            await tools.call_expecting_error(
                "SUBMISSION_REJECTED", SUBMIT, **JOB, request_id=f"r{index}"
            )
        assert "Nothing was sent now" in await tools.call_expecting_error(
            OUTCOME_UNKNOWN, SUBMIT, **JOB
        )
    assert len(upstream.posted_names) == 1 + rejection_count


async def test_unknown_outcome_advises_new_request_id(upstream, mock_upstream, server, state_dir):
    copy_database("87aa2ef", "journal.sqlite3", state_dir, mock_upstream.url)
    calls = load_recording("87aa2ef")["single_user"]["calls"]
    (stored_job,) = [call["arguments"] for call in calls if call["arguments"]["name"] == "unknown"]
    upstream.faults = [GATEWAY_TIMEOUT, GATEWAY_TIMEOUT, None, GATEWAY_TIMEOUT]
    async with server() as tools:
        messages = [
            await tools.call_expecting_error(OUTCOME_UNKNOWN, SUBMIT, **job)
            for job in (JOB, stored_job)
        ]
        for name in ("first job unknown", "second job unknown"):
            reply = await tools(ESTIMATE, **THREE_JOB_PLAN | {"name": name})
            messages.append(reply["warnings"][-1])
    for message in messages:
        assert "If the console shows no task" in message and "with a new request_id" in message
        assert "before you repeat" not in message
    assert "pays for every job again" in messages[-1]


@pytest.mark.parametrize("is_stdout_closed", [True, False])
async def test_reply_to_closed_stdout_is_not_marked_delivered(
    upstream, server, state_dir, is_stdout_closed
):
    upstream.faults = [BLOCK]
    with subprocess.Popen(KETLAB_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        send_submit_call(process)
        await wait_until(upstream.blocked.is_set)
        if is_stdout_closed:
            process.stdout.close()
        upstream.release.set()
        await wait_until(lambda: not list(state_dir.glob("journal.sqlite3.*.lock")))
        async with server() as tools:
            reply = await tools(SUBMIT, **JOB)
    assert reply["repeated"] == is_stdout_closed
    assert len(upstream.query_ids) == (1 if is_stdout_closed else 2)


async def test_repeat_after_definite_failure_is_sent(upstream, server):
    upstream.faults = [THROTTLED, (200, {"code": 1, "msg": "No machine time"})]
    async with server() as tools:
        await tools.call_expecting_error("SUBMISSION_REJECTED", SUBMIT, **JOB, retryable=True)
        await tools.call_expecting_error("SUBMISSION_REJECTED", SUBMIT, **JOB)
        assert not (await tools(SUBMIT, **JOB))["repeated"]


@pytest.mark.parametrize("first_request_id", [None, "first"])
async def test_repeat_waits_for_running_call(upstream, server, lock_conflicts, first_request_id):
    upstream.faults = [BLOCK]
    async with server() as tools:
        first = asyncio.create_task(tools(SUBMIT, **JOB, request_id=first_request_id))
        await wait_until(upstream.blocked.is_set)
        repeats = asyncio.gather(*(tools(SUBMIT, **JOB) for _ in range(3)))
        await wait_until(lambda: len(set(lock_conflicts)) >= 3)
        await tools(SUBMIT, **JOB | {"name": "other"})  # a different call does not wait
        upstream.release.set()
        replies = [await first, *await repeats]
    assert [reply["query_id"] for reply in replies] == [upstream.query_ids[0]] * 4
    assert [reply["repeated"] for reply in replies] == [False, True, True, True]
    assert upstream.posted_names == ["job", "other"]


async def test_new_request_id_does_not_wait_for_identical_call(upstream, server):
    upstream.faults = [BLOCK]
    async with server() as tools:
        first = asyncio.create_task(tools(SUBMIT, **JOB))
        await wait_until(upstream.blocked.is_set)
        second = await tools(SUBMIT, **JOB, request_id="new")
        upstream.release.set()
        assert [(await first)["query_id"], second["query_id"]] == upstream.query_ids


async def test_cancellation_during_delivery_write_is_not_marked_delivered(
    upstream, server, monkeypatch
):
    save_entry = Journal.save_entry

    def save_entry_blocking(journal, entry):
        if entry.delivery_time:
            upstream.blocked.set()
            upstream.release.wait(60)
        return save_entry(journal, entry)

    monkeypatch.setattr(Journal, "save_entry", save_entry_blocking)
    async with server(client={"mode": "legacy"}) as tools:
        call = asyncio.create_task(tools(SUBMIT, **JOB))
        await wait_until(upstream.blocked.is_set)
        call.cancel()
        await asyncio.wait([call])
        await tools.client.list_tools()  # the server has now read the cancellation
        upstream.release.set()
        assert (await tools(SUBMIT, **JOB))["repeated"]
    assert len(upstream.query_ids) == 1


async def test_call_reissued_after_broken_http_stream_gets_first_outcome(upstream, state_dir):
    async def call_until_disconnected(url, job, **options):
        with suppress(Exception):
            async with connect_tenant(url, API_KEY, **options) as tools:
                await tools(SUBMIT, **job)

    async def wait_without_answering(*_):
        upstream.blocked.set()
        await asyncio.Event().wait()

    async def drop_stream_during_call(url, job, **options):
        upstream.blocked.clear()
        upstream.release.clear()
        async with start_proxy(url) as (proxy_url, disconnect):
            call = asyncio.create_task(call_until_disconnected(proxy_url, job, **options))
            await wait_until(upstream.blocked.is_set)
            disconnect()
            call.cancel()
            await asyncio.wait([call])
        # After this round trip, the server has detected the disconnection.
        async with connect_tenant(url, API_KEY) as tools:
            await tools(LIST_SUBMISSIONS)
        upstream.release.set()
        await wait_until(lambda: not list(state_dir.glob("journal.sqlite3.*.lock")))

    http_server = serve_on_loopback(
        HTTP_COMMAND, "/healthz", TIANYAN_MCP_API_KEY=API_KEY, **HARDWARE_ON
    )
    async with http_server as (url, _):
        for mode in ("auto", "legacy"):
            job = JOB | {"name": mode}
            upstream.faults = [BLOCK]
            await drop_stream_during_call(url, job, mode=mode)
            async with connect_tenant(url, API_KEY, mode=mode) as tools:
                reissued, intentional_repeat = [await tools(SUBMIT, **job) for _ in range(2)]
            assert (reissued["repeated"], intentional_repeat["repeated"]) == (True, False), mode
            assert [reissued["query_id"], intentional_repeat["query_id"]] == upstream.query_ids[-2:]
        # A disconnection during elicitation releases the call's lock.
        await drop_stream_during_call(
            url, CHIP_JOB, mode="legacy", elicitation_handler=wait_without_answering
        )
    assert upstream.posted_names == ["auto", "auto", "legacy", "legacy"]


async def test_competing_server_waits_for_lock_holder(upstream, server, lock_conflicts):
    async def start_competing_calls(tool, arguments):
        upstream.faults = [BLOCK]
        upstream.blocked.clear()
        upstream.release.clear()
        lock_holder = asyncio.create_task(other_tools.call_unchecked(tool, **arguments))
        await wait_until(upstream.blocked.is_set)
        lock_conflicts.clear()
        waiter = asyncio.create_task(tools.call_unchecked(tool, **arguments))
        await wait_until(lambda: lock_conflicts)
        return lock_holder, waiter

    async with server() as tools, start_stdio_server() as (other_tools, process):
        for request_id in (None, "race"):
            calls = await start_competing_calls(SUBMIT, JOB | {"request_id": request_id})
            upstream.release.set()
            assert [(await call)["query_id"] for call in calls] == upstream.query_ids[-1:] * 2

        plan = THREE_JOB_PLAN | {"request_id": "resume"}
        upstream.faults = [None, THROTTLED]
        await tools(ESTIMATE, **plan)
        lock_holder, waiter = await start_competing_calls(ESTIMATE, plan)
        upstream.release.set()
        assert (await lock_holder)["manifest"] == (await waiter)["manifest"]
        assert (await lock_holder)[
            "resumed_job_count"
        ] == 2 and "resumed_job_count" not in await waiter
        assert len(upstream.query_ids) == 5

        lock_holder, waiter = await start_competing_calls(
            ESTIMATE, THREE_JOB_PLAN | {"request_id": "killed"}
        )
        process.kill()
        reply = await waiter
        await asyncio.gather(lock_holder, return_exceptions=True)
    assert get_statuses(reply) == ["unknown", "submitted", "submitted"]
    assert reply["estimate_id"] == f"estimate:{upstream.query_ids[6]}"
    assert len(upstream.query_ids) == 8


@pytest.mark.parametrize("request_id", [None, "plan"])
@pytest.mark.parametrize("fault", [THROTTLED, EXPIRED_TOKEN, (200, {"code": 1, "msg": "No time"})])
async def test_repeat_sends_only_unsent_jobs(upstream, server, request_id, fault):
    plan = THREE_JOB_PLAN | {"request_id": request_id}
    upstream.faults = [None, fault, None, fault]
    replies = []
    for expected_post_count in (2, 4, 5):
        async with server() as tools:
            replies.append(await tools(ESTIMATE, **plan))
            (entry,) = (await tools(LIST_SUBMISSIONS))["submissions"]
        assert len(upstream.posted_names) == expected_post_count
    assert [reply["outcome"] for reply in replies] == ["partial", "partial", "submitted"]
    assert [reply.get("resumed_job_count") for reply in replies] == [None, 1, 1]
    assert {reply["estimate_id"] for reply in replies} == {entry["estimate_id"]}
    assert [job["query_id"] for job in entry["manifest"]["jobs"]] == upstream.query_ids
    assert "2 unsent jobs" in replies[0]["warnings"][-1]


@pytest.mark.parametrize(
    ("request_id", "last_status"), [(None, "not_submitted"), ("plan", "submitted")]
)
async def test_unknown_job_is_never_resent(upstream, server, request_id, last_status):
    upstream.faults = [None, GATEWAY_TIMEOUT]
    async with server() as tools:
        for _ in range(3):
            reply = await tools(ESTIMATE, **THREE_JOB_PLAN, request_id=request_id)
    assert get_statuses(reply) == ["submitted", "unknown", last_status]
    assert "submit with a new request_id" not in reply["warnings"][-1]
    assert len(set(upstream.posted_names)) == len(upstream.posted_names)


async def test_concurrent_repeat_does_not_retry_failure(upstream, server, lock_conflicts):
    upstream.faults = [BLOCK, THROTTLED]
    async with server() as tools:
        calls = asyncio.gather(*(tools(ESTIMATE, **THREE_JOB_PLAN, request_id="a") for _ in "12"))
        await wait_until(lambda: lock_conflicts)
        upstream.release.set()
        assert [reply["outcome"] for reply in await calls] == ["partial", "partial"]
    assert len(upstream.posted_names) == 2


async def test_cancelled_estimate_without_request_id_is_reported_then_resumed(upstream, server):
    upstream.faults = [BLOCK]
    async with server(client={"mode": "legacy"}) as tools:
        call = asyncio.create_task(tools(ESTIMATE, **THREE_JOB_PLAN))
        await wait_until(upstream.blocked.is_set)
        call.cancel()
        await asyncio.wait([call])
        await tools.client.list_tools()  # the server has now read the cancellation
        upstream.release.set()
        outcomes = [(await tools(ESTIMATE, **THREE_JOB_PLAN))["outcome"] for _ in range(2)]
    assert outcomes == ["partial", "submitted"] and len(upstream.posted_names) == 3


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_resuming_on_hardware_needs_new_consent(sandbox, server, mode):
    prompts = []
    answers = [True, False, True]

    async def handle_elicitation(message, *_):
        prompts.append(message)
        return {"value": answers.pop(0)}

    sandbox.set_switches(faults={"submit": ["none", "429"]}, gate_noise=False)
    client = {"mode": mode, "elicitation_handler": handle_elicitation}
    async with server(client=client, **HARDWARE_ON) as tools:
        chip = await tools("get_quantum_backend", identifier="tianyan176", include_calibration=True)
        plan = THREE_JOB_PLAN | {"computer_code": "tianyan176", "allow_hardware": True}
        plan |= {"device": chip["device_id"], "shots": 1000, "request_id": "plan"}
        estimate_id = (await tools(ESTIMATE, **plan))["estimate_id"]
        for arguments in (plan | {"allow_hardware": False}, plan):
            message = await tools.call_expecting_error(
                "HARDWARE_CONFIRMATION_REQUIRED", ESTIMATE, **arguments
            )
            assert estimate_id in message and len(sandbox.list_tasks()) == 1
        await tools(ESTIMATE, **plan)
        (result,) = (await tools(READ_ESTIMATE, manifest=estimate_id, wait_seconds=60))["results"]
    assert "3 circuits" in prompts[0] and "2 circuits of 1000 shots (2000 in all)" in prompts[2]
    assert len(sandbox.list_tasks()) == 3
    assert result["value"] == pytest.approx(3.0266, abs=0.2)  # sin 0.7 + 0.5 cos 0.7 + 2


@pytest.mark.parametrize(("is_resume", "request_id"), [(False, None), (True, None), (True, "plan")])
async def test_call_confirmed_after_concurrent_call_replied_gets_its_outcome(
    sandbox, server, is_resume, request_id
):
    prompts, calls = [], []

    async def handle_elicitation(message, *_):
        if calls:
            prompts.append(message)
            if len(prompts) == 1:
                await wait_until(lambda: len(prompts) == 2)
            else:
                await wait_until(lambda: any(call.done() for call in calls))
        return {"value": True}

    plan = THREE_JOB_PLAN | {"computer_code": "tianyan176", "allow_hardware": True}
    plan |= {"request_id": request_id}
    async with server(client={"elicitation_handler": handle_elicitation}, **HARDWARE_ON) as tools:
        if is_resume:
            sandbox.set_switches(faults={"submit": ["none", "429", "none", "429"]})
            await tools(ESTIMATE, **plan)
        calls.extend(asyncio.create_task(tools(ESTIMATE, **plan)) for _ in range(2))
        first, second = await asyncio.gather(*calls)
    assert first["manifest"] == second["manifest"]
    assert len(sandbox.list_tasks()) == (2 if is_resume else 3)


async def test_resume_keeps_first_calibration_and_reports_change(
    upstream, mock_upstream, server, rng
):
    plan = THREE_JOB_PLAN | {"computer_code": "tianyan176", "allow_hardware": True}
    upstream.faults = [None, THROTTLED]
    replies = []
    for _ in range(2):
        mock_upstream.replies["tianyan176"] = make_success_reply(
            make_lattice_config(2, 3, rng, disabled_fraction=0)
        )
        async with server(**HARDWARE_ON) as tools:
            replies.append(await tools(ESTIMATE, **plan, request_id="plan"))
    first, resumed = replies
    assert resumed["manifest"]["readout"] == first["manifest"]["readout"] != {}
    assert resumed["outcome"] == "submitted" and "calibration" in resumed["warnings"][-1]


async def test_expired_circuit_id_does_not_block_repeat(upstream, server):
    async def create_circuit_ids(tools):
        sources = JOB["circuit"], THREE_JOB_PLAN["circuit"]
        return [(await tools("serialize_circuit", source))["circuit_id"] for source in sources]

    upstream.faults = [None, GATEWAY_TIMEOUT, None, THROTTLED]
    async with server() as tools:
        job_id, plan_id = await create_circuit_ids(tools)
        job = JOB | {"circuit": job_id, "request_id": "job"}
        unknown_job = JOB | {"circuit": job_id, "name": "unknown"}
        plan = THREE_JOB_PLAN | {"circuit": plan_id, "request_id": "plan"}
        first = await tools(SUBMIT, **job)
        await tools.call_expecting_error(OUTCOME_UNKNOWN, SUBMIT, **unknown_job)
        partial = await tools(ESTIMATE, **plan)
    async with server() as tools:
        repeat = await tools(SUBMIT, **job)
        assert (repeat["query_id"], repeat["repeated"]) == (first["query_id"], True)
        await tools.call_expecting_error(OUTCOME_UNKNOWN, SUBMIT, **unknown_job)
        for change, expected in [({"shots": 11}, "other arg"), ({"request_id": "new"}, "expired")]:
            assert expected in await tools.call_expecting_error(
                INVALID_ARGUMENT, SUBMIT, **job | change
            )
        repeat = await tools(ESTIMATE, **plan)
        assert repeat["manifest"] == partial["manifest"] and "expired" in repeat["warnings"][0]
        assert len(upstream.posted_names) == 4
        await create_circuit_ids(tools)
        assert (await tools(ESTIMATE, **plan))["outcome"] == "submitted"
    assert len(upstream.query_ids) == 4


async def test_changed_file_is_never_resumed(upstream, server, tmp_path):
    path = tmp_path / "state.qcis"
    upstream.faults = [None, THROTTLED]
    plan = THREE_JOB_PLAN | {"circuit": f"file:{path}"}
    async with server(directories=[tmp_path]) as tools:
        path.write_text("RY Q0 0.7")
        partial = await tools(ESTIMATE, **plan, request_id="plan")
        path.write_text("RY Q0 0.8")
        await tools.call_expecting_error(
            "INVALID_EXPECTATION_ARGUMENT", ESTIMATE, **plan, request_id="plan"
        )
        assert len(upstream.posted_names) == 2
        other = await tools(ESTIMATE, **plan)
    assert not other["repeated"] and other["estimate_id"] != partial["estimate_id"]


async def test_jobs_differing_from_journal_are_not_sent(upstream, server, state_dir):
    upstream.faults = [None, THROTTLED]
    async with server() as tools:
        partial = await tools(ESTIMATE, **THREE_JOB_PLAN)
        # Simulate an upgrade that compiles the same arguments to different QCIS.
        with closing(sqlite3.connect(state_dir / "journal.sqlite3")) as connection, connection:
            connection.execute(
                "UPDATE submissions SET entry = json_set(entry, '$.fingerprint', '')"
            )
        repeat = await tools(ESTIMATE, **THREE_JOB_PLAN)
    assert repeat["manifest"] == partial["manifest"] and "measurements" not in repeat
    assert len(upstream.posted_names) == 2


@pytest.mark.parametrize("release", ["2b212c1", "87aa2ef"])
async def test_stored_entries_can_be_resumed_and_found_with_expired_ids(
    release, upstream, mock_upstream, server, state_dir
):
    copy_database(release, "journal.sqlite3", state_dir, mock_upstream.url)
    recorded = load_recording(release)["single_user"]
    calls = {call["arguments"]["request_id"]: call for call in recorded["calls"]}
    job = calls["submitted"]["arguments"] | {"circuit": "circuit:" + "0" * 20}
    plan = calls["partial"]["arguments"]
    async with server() as tools:
        assert (await tools(SUBMIT, **job))["query_id"] == calls["submitted"]["reply"]["query_id"]
        await tools.call_expecting_error(INVALID_ARGUMENT, SUBMIT, **job | {"shots": 11})
        reply = await tools(ESTIMATE, **plan)
        assert len((await tools(LIST_SUBMISSIONS))["submissions"]) == len(recorded["submissions"])
    first_job, *other_jobs = reply["manifest"]["jobs"]
    assert first_job == calls["partial"]["reply"]["manifest"]["jobs"][0]
    assert [job["query_id"] for job in other_jobs] == upstream.query_ids


@pytest.mark.parametrize(
    ("fault", "outcome", "post_count"),
    [(GATEWAY_TIMEOUT, "unknown", 0), (THROTTLED, "submitted", 2)],
)
async def test_estimate_journaled_with_former_default_grouping_is_recognized(
    upstream, server, state_dir, fault, outcome, post_count
):
    plan = THREE_JOB_PLAN | {"observable": "X0 + 0.5 Z0 - Y1"}
    upstream.faults = [None, fault]
    async with server() as tools:
        first = await tools(ESTIMATE, **plan, grouping="none")
        with closing(sqlite3.connect(state_dir / "journal.sqlite3")) as connection, connection:
            connection.execute(  # journal format 1 lacks these keys
                "UPDATE submissions "
                "SET entry = json_remove(entry, '$.arguments_hash', '$.delivery_time')"
            )
        reply = await tools(ESTIMATE, **plan)
        assert reply["repeated"] and reply["outcome"] == outcome
        assert reply["measurements"] == first["measurements"]
        assert len(upstream.posted_names) == 2 + post_count
        for change in ({"circuit": "RY Q0 0.8"}, {"request_id": "new"}):
            reply = await tools(ESTIMATE, **plan | change)
            assert not reply["repeated"] and len(reply["measurements"]) == reply["job_count"] == 2
        assert reply["previous_submission"]["estimate_id"] == first["estimate_id"]


@pytest.mark.parametrize(
    ("faults", "is_refused"),
    [
        ([GATEWAY_TIMEOUT], True),
        ([None, THROTTLED], True),
        ([BLOCK], True),
        ([(200, {"code": 1, "msg": "剩余机时不足"})], False),
        ([], False),
    ],
    ids=["unknown", "partial", "cancelled", "rejected", "submitted"],
)
async def test_unfinished_call_under_another_key_is_not_sent_again(
    upstream, server, faults, is_refused
):
    upstream.faults = list(faults)
    async with server() as tools:
        call = asyncio.create_task(tools(ESTIMATE, **THREE_JOB_PLAN))
        if BLOCK in faults:
            await wait_until(upstream.blocked.is_set)
            call.cancel()
        with suppress(asyncio.CancelledError):
            await call
        await tools(LIST_SUBMISSIONS)  # the server receives the cancellation first
        upstream.release.set()
    post_count = len(upstream.posted_names)
    async with server(TIANYAN_SDK_OPEN_ID="another key") as tools:
        if is_refused:
            message = await tools.call_expecting_error(
                "INVALID_EXPECTATION_ARGUMENT", ESTIMATE, **THREE_JOB_PLAN
            )
            assert "another Tianyan key" in message and len(upstream.posted_names) == post_count
        reply = await tools(ESTIMATE, **THREE_JOB_PLAN, request_id="new" if is_refused else None)
    assert reply["outcome"] == "submitted" and "previous_submission" not in reply


async def test_unknown_outcome_of_another_owner_does_not_block_call(upstream, server):
    variables = DirectSdkMode.generate_secrets()
    variables |= {"TIANYAN_IDENTITY_MODE": "direct_sdk", "TIANYAN_SDK_OPEN_ID": ""}
    upstream.faults = [GATEWAY_TIMEOUT] * 4
    async with (
        serve_on_loopback(HTTP_COMMAND, "/healthz", **variables) as (url, _),
        connect_tenant(url, KEY) as direct_tools,
        server() as single_user_tools,
    ):
        callers = [direct_tools, single_user_tools]
        for name, ordered_callers in (("first", callers), ("second", callers[::-1])):
            for tools in ordered_callers:
                await tools.call_expecting_error(OUTCOME_UNKNOWN, SUBMIT, **JOB | {"name": name})
    assert len(upstream.posted_names) == 4


async def test_request_id_used_under_another_key_is_rejected(upstream, server):
    async with server() as tools:
        query_id = (await tools(SUBMIT, **JOB, request_id="once"))["query_id"]
    async with server(TIANYAN_SDK_OPEN_ID="another key") as tools:
        message = await tools.call_expecting_error(
            INVALID_ARGUMENT, SUBMIT, **JOB, request_id="once"
        )
        assert "another Tianyan key" in message and query_id not in message
        assert (await tools(LIST_SUBMISSIONS))["submissions"] == []
    async with server(TIANYAN_SDK_OPEN_ID=KEY) as tools:
        assert (await tools(SUBMIT, **JOB, request_id="once"))["query_id"] == query_id
    assert upstream.query_ids == [query_id]


async def test_direct_sdk_journal_is_on_disk_and_separate_for_each_caller(
    upstream, mock_upstream, server, tmp_path, monkeypatch
):
    monkeypatch.delenv("KETLAB_STATE_DIR")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    if not psutil.LINUX:  # the default directory cannot be redirected there
        monkeypatch.setenv("KETLAB_STATE_DIR", str(tmp_path / "ketlab"))
    journal_path = copy_database(
        "2b212c1", "journal.sqlite3", tmp_path / "ketlab", mock_upstream.url
    )
    async with server() as tools:
        await tools(SUBMIT, **JOB, request_id="own")
    variables = DirectSdkMode.generate_secrets() | {
        "TIANYAN_IDENTITY_MODE": "direct_sdk",
        "TIANYAN_SDK_OPEN_ID": "",
        "TIANYAN_DATABASE_PATH": str(tmp_path / "tenants.sqlite3"),
    }
    for is_restarted in (False, True):
        async with serve_on_loopback(HTTP_COMMAND, "/healthz", **variables) as (url, _):
            for key in (KEY, "another-key"):
                async with connect_tenant(url, key) as tools:
                    for request_id in ("submitted", "own", "direct"):
                        reply = await tools(SUBMIT, **JOB, request_id=request_id)
                        assert reply["repeated"] == is_restarted
                    assert len((await tools(LIST_SUBMISSIONS))["submissions"]) == 3
    async with server() as tools:
        assert not (await tools(SUBMIT, **JOB, request_id="direct"))["repeated"]
    assert len(upstream.query_ids) == 8 and not (tmp_path / "tenants.sqlite3").exists()
    contents = journal_path.read_bytes()
    assert not any(text in contents for text in (KEY.encode(), b"another-key", b"X Q1"))


async def test_unauthenticated_http_client_never_sees_single_user_entries(server, state_dir):
    copy_database("2b212c1", "journal.sqlite3", state_dir, "sandbox")
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        await tools(SUBMIT, **JOB, request_id="own")
        assert len((await tools(LIST_SUBMISSIONS))["submissions"]) > 1
    http_server = serve_on_loopback([*HTTP_COMMAND, "--cloud", "sandbox"], "/healthz")
    async with http_server as (url, _), connect_tenant(url, None) as tools:
        assert (await tools(LIST_SUBMISSIONS))["submissions"] == []
        for request_id in ("submitted", "own"):
            assert not (await tools(SUBMIT, **JOB, request_id=request_id))["repeated"]


@needs_signals
async def test_sigterm_on_stdio_delivers_query_id_and_starts_no_other_job(upstream, server):
    upstream.faults = [BLOCK]
    async with start_stdio_server() as (tools, process):
        call = asyncio.create_task(tools(ESTIMATE, **THREE_JOB_PLAN))
        await wait_until(upstream.blocked.is_set)
        process.terminate()
        await tools.client.list_tools()  # the server has now handled the signal
        await tools.call_expecting_error("SERVER_STOPPING", SUBMIT, **JOB, retryable=True)
        upstream.release.set()
        reply = await call
        await wait_until(lambda: not process.is_running())
    query_ids = [job["query_id"] for job in reply["manifest"]["jobs"]]
    assert query_ids == [*upstream.query_ids, None, None]
    async with server() as tools:
        assert (await tools(ESTIMATE, **THREE_JOB_PLAN))["outcome"] == "submitted"
    assert len(upstream.posted_names) == 3


@needs_signals
async def test_sigterm_after_stdin_close_keeps_query_id_for_repeat(upstream, server):
    upstream.faults = [BLOCK]
    with subprocess.Popen(
        KETLAB_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as process:
        send_submit_call(process)
        await wait_until(upstream.blocked.is_set)
        process.stdin.close()
        process.terminate()
        await asyncio.sleep(0.5)  # a server that does not drain exits in this time
        upstream.release.set()
    async with server() as tools:
        reply = await tools(SUBMIT, **JOB)
    assert (process.returncode, [reply["query_id"]]) == (0, upstream.query_ids)


@needs_signals
async def test_interrupted_call_command_prints_full_reply(upstream, monkeypatch):
    monkeypatch.setenv("KETLAB_MAX_REPLY_BYTES", "4096")
    upstream.faults = [BLOCK]
    plan = THREE_JOB_PLAN | {"circuit": "RY Q0 0.001\n" * 400}
    command = [*KETLAB_COMMAND, "call", ESTIMATE, json.dumps(plan)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        await wait_until(upstream.blocked.is_set)
        process.send_signal(signal.SIGINT)
        upstream.release.set()
        reply = json.loads(process.stdout.read())
    assert reply["estimate_id"] == f"estimate:{upstream.query_ids[0]}" and "omitted" not in reply
