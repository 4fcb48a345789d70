"""Hardware submissions require consent, no job is submitted twice, and no query ID is lost."""

import asyncio
import random
import sqlite3
import stat
from collections import Counter

import psutil
import pytest
from fastmcp import Client
from fastmcp.client.elicitation import ElicitResult
from mcp_types import ElicitResult as ProtocolElicitResult

from ketlab.server.app import ServerOptions
from tests.support.circuits import QASM2, TELEPORT, parse_gates
from tests.support.client import ToolClient, create_stdio_transport
from tests.support.cloud.submissions import BLOCK, LIST_SUBMISSIONS, MockSubmissions, wait_until
from tests.support.cloud.upstream import (
    CHIP_JOB,
    ESTIMATE,
    HARDWARE_ON,
    JOB,
    PLAN,
    READ_ESTIMATE,
    SUBMIT,
)

SUBMIT_BATCH = f"{SUBMIT}_batch"
INVALID_ARGUMENT = "INVALID_EXPERIMENT_ARGUMENT"
CONFIRMATION_REQUIRED = "HARDWARE_CONFIRMATION_REQUIRED"
THREE_TERM_PLAN = PLAN | {"observable": "X0 + 0.5 Z0 - Y0 + 2"}
CHIP_PLAN = THREE_TERM_PLAN | {"computer_code": "tianyan176", "allow_hardware": True}


async def test_hardware_rejections_and_dry_runs_send_no_requests(mock_upstream, server):
    async with server() as tools:
        for tool, job in ((SUBMIT, CHIP_JOB), (ESTIMATE, CHIP_PLAN)):
            await tools.call_expecting_error("HARDWARE_SUBMISSION_DISABLED", tool, **job)
            preview = await tools(
                tool,
                **job | {"dry_run": True, "allow_hardware": False, "computer_code": "Tianyan-176"},
            )
            assert len(preview["needs"]) == 2
            assert not preview["checked_against_backend"]
            assert "tianyan176" in preview.values()
        default_plan = {key: value for key, value in PLAN.items() if key != "dry_run"}
        assert (await tools(ESTIMATE, **default_plan))["dry_run"]
    async with server(**HARDWARE_ON) as tools:
        await tools.call_expecting_error(
            CONFIRMATION_REQUIRED, SUBMIT, **CHIP_JOB | {"allow_hardware": False}
        )
        assert (await tools(LIST_SUBMISSIONS))["submissions"] == []
    assert not mock_upstream.requests


@pytest.mark.parametrize(
    "change, expected_text",
    [
        ({"shots": "100"}, "shots"),
        ({"shots": True}, "shots"),
        ({"shots": 0}, "shots"),
        ({"shots": 1001}, "KETLAB_MAX_CLOUD_SHOTS"),
        ({"allow_hardware": "true"}, "allow_hardware"),
        ({"allow_hardware": 1}, "allow_hardware"),
        ({"name": "H2 (0.74 Å)"}, "'('"),
        ({"lab_name": " "}, "lab_name"),
        ({"name": "n" * 101}, "100"),
        ({"circuit": " "}, "not a circuit"),
        ({"circuit": "H Q0"}, "measures nothing"),
        ({"circuit": parse_gates("h 0")}, "measures nothing"),
        ({"circuit": "M Q0\n\nX Q0"}, "Line 3"),
        ({"circuit": "M Q0\nM Q0"}, "already measured"),
        ({"circuit": "I Q0\nM Q0"}, "duration"),
        ({"circuit": "RZ Q0 a\nM Q0"}, "symbol"),
        ({"circuit": "H Q0\nPLS Q0 \0\nM Q0"}, "control"),
        ({"circuit": "H Q0\n" * 5000}, "KETLAB_MAX_CLOUD_CHARS"),
        ({"circuit": TELEPORT}, "conditions"),
        ({"url": "http://x"}, "no argument 'url'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_invalid_argument_is_named_and_sends_no_request(
    mock_upstream, server, change, expected_text
):
    async with server() as tools:
        assert expected_text in await tools.call_expecting_error(
            INVALID_ARGUMENT, SUBMIT, **JOB | change
        )
    assert not mock_upstream.requests


async def test_circuit_is_validated_against_chip_before_submission(sandbox, server):
    batch = {key: value for key, value in CHIP_JOB.items() if key != "circuit"}
    async with server(**HARDWARE_ON) as tools:
        for circuit, expected_texts in [
            ("H Q0\n\nCZ Q0 Q1\nM Q0", ["Line 3", "Q0: Q6, Q7", "Q1: Q7, Q8"]),
            ("M Q52", ["Q52 is disabled", "Q51"]),
            ("M Q66", ["does not exist"]),
            ("CX Q0 Q6\nM Q0", ["Y2M"]),
            (
                QASM2 + "qreg q[2]; creg c[2]; cx q[0], q[1]; measure q -> c;",
                ["Line 2 of the converted QCIS", "coupler"],
            ),
        ]:
            message = await tools.call_expecting_error(
                INVALID_ARGUMENT, SUBMIT, **CHIP_JOB | {"circuit": circuit}
            )
            assert all(text in message for text in expected_texts), message
        assert "same order" in await tools.call_expecting_error(
            INVALID_ARGUMENT, SUBMIT_BATCH, circuits=["M Q0 Q1", "M Q1 Q0"], **batch
        )
        assert "circuits[1]" in await tools.call_expecting_error(
            INVALID_ARGUMENT, SUBMIT_BATCH, circuits=["M Q0", "X Q52\nM Q0"], **batch
        )
        await tools.call_expecting_error(
            INVALID_ARGUMENT, SUBMIT_BATCH, circuits=["M Q0"] * 21, **batch
        )
        assert "Q52" in await tools.call_expecting_error(
            "INVALID_EXPECTATION_ARGUMENT", ESTIMATE, **CHIP_PLAN | {"observable": "Z0 + Z52"}
        )
    assert sandbox.list_tasks() == []


@pytest.mark.parametrize("mode", ["legacy", "auto"])
@pytest.mark.parametrize("answer", [True, False, "decline", "cancel"])
async def test_elicitation_is_requested_once_per_plan(sandbox, server, mode, answer):
    prompts = []

    async def handle_elicitation(message, *_):
        prompts.append(message)
        return ElicitResult(action=answer) if isinstance(answer, str) else {"value": answer}

    async with server(
        client={"mode": mode, "elicitation_handler": handle_elicitation}, **HARDWARE_ON
    ) as tools:
        await tools(SUBMIT, **JOB)
        for _ in range(2 if answer is True else 1):
            reply = await tools.call_unchecked(ESTIMATE, **CHIP_PLAN, request_id="plan")
    (prompt,) = prompts
    assert all(text in prompt for text in ("tianyan176", "3 circuits", "30 in all"))
    assert len(sandbox.list_tasks()) == (4 if answer is True else 1)
    assert answer is True or reply["error"]["code"] == CONFIRMATION_REQUIRED


async def test_confirmation_is_single_use_and_bound_to_its_request(sandbox, server):
    async with server(client={"elicitation_handler": lambda *_: None}, **HARDWARE_ON) as tools:

        def call_submit(**options):
            return tools.client.session.call_tool(
                SUBMIT, CHIP_JOB, allow_input_required=True, **options
            )

        acceptance = {"confirm": ProtocolElicitResult(action="accept", content={"value": True})}
        input_required = await call_submit(input_responses=acceptance)
        assert input_required.input_requests and sandbox.list_tasks() == []
        first, replayed = [
            await call_submit(
                input_responses=acceptance, request_state=input_required.request_state
            )
            for _ in range(2)
        ]
    assert first.structured_content["status"] == "submitted" and len(sandbox.list_tasks()) == 1
    assert replayed.structured_content["error"]["code"] == CONFIRMATION_REQUIRED


async def test_request_id_returns_first_outcome_across_restart(sandbox, server, state_dir):
    async with server() as tools:
        await tools(SUBMIT, **JOB, request_id="a", dry_run=True)
        await tools.call_expecting_error(
            "HARDWARE_SUBMISSION_DISABLED", SUBMIT, **CHIP_JOB, request_id="a"
        )
        replies = await asyncio.gather(*(tools(SUBMIT, **JOB, request_id="a") for _ in range(6)))
        assert "other arguments" in await tools.call_expecting_error(
            INVALID_ARGUMENT, SUBMIT, **JOB | {"shots": 11}, request_id="a"
        )
    async with server() as tools:
        replies.append(
            await tools(SUBMIT, **JOB | {"circuit": JOB["circuit"].lower()}, request_id="a")
        )
    (task,) = sandbox.list_tasks()
    assert {reply["query_id"] for reply in replies} == {task["id"]}
    assert all(reply["sandbox"] for reply in replies)
    assert [reply["repeated"] for reply in replies].count(False) == 1
    assert stat.S_IMODE((state_dir / "journal.sqlite3").stat().st_mode) == 0o600


async def test_sandbox_journal_is_separate_from_other_upstreams(sandbox, server):
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        await tools(SUBMIT, **JOB, request_id="a")
    async with server() as tools:
        assert (await tools(LIST_SUBMISSIONS))["submissions"] == []
        assert not (await tools(SUBMIT, **JOB, request_id="a"))["repeated"]


async def test_plan_stops_at_first_failure_and_keeps_query_ids(sandbox, server):
    sandbox.set_switches(faults={"submit": ["none", "504_after"]})
    async with server() as tools:
        reply = await tools(ESTIMATE, **THREE_TERM_PLAN, request_id="p")
        manifest = reply["manifest"]
        assert [job["status"] for job in manifest["jobs"]] == [
            "submitted",
            "unknown",
            "not_submitted",
        ]
        assert "1 of 3" in reply["warnings"][0]
        (entry,) = (await tools(LIST_SUBMISSIONS, status="unknown"))["submissions"]
        assert entry["manifest"] == manifest
        assert entry["task_names"][:2] == [task["name"] for task in sandbox.list_tasks()]
        (row,) = (await tools(READ_ESTIMATE, manifest=manifest))["results"]
        assert (row["status"], row["value"]) == ("incomplete_submission", None)
        assert (await tools(LIST_SUBMISSIONS, status="submitted"))["submissions"] == []


async def test_unavailable_journal_blocks_submission(sandbox, server, state_dir):
    state_dir.mkdir()
    with sqlite3.connect(state_dir / "journal.sqlite3") as connection:
        connection.execute("CREATE TABLE schema_migrations AS SELECT 99 AS version")
    for directory, expected_text in [
        (state_dir, "newer release"),
        (state_dir / "journal.sqlite3" / "below", "directory"),
    ]:
        async with server(KETLAB_STATE_DIR=directory) as tools:
            assert expected_text in await tools.call_expecting_error(
                "JOURNAL_UNAVAILABLE", SUBMIT, **JOB
            )
    assert sandbox.list_tasks() == []


async def test_cancelled_estimate_records_query_id_and_is_resumed(mock_upstream, server):
    upstream = MockSubmissions(mock_upstream)
    upstream.faults = [BLOCK]
    async with server(client={"mode": "legacy"}) as tools:
        call = asyncio.create_task(tools(ESTIMATE, **THREE_TERM_PLAN, request_id="c"))
        await wait_until(upstream.blocked.is_set)
        call.cancel()
        await asyncio.wait([call])
        await tools.client.list_tools()  # the server has now read the cancellation
        upstream.release.set()
        reply = await tools(ESTIMATE, **THREE_TERM_PLAN, request_id="c")
    assert [job["query_id"] for job in reply["manifest"]["jobs"]] == upstream.query_ids
    assert reply["resumed_job_count"] == 2 and len(mock_upstream.get_requests("submit")) == 3


async def test_server_killed_during_submission_records_unknown_and_never_resends(sandbox, server):
    sandbox.set_switches(faults={"submit": ["hang_after"]}, hang_seconds=20)
    existing_children = set(psutil.Process().children())
    async with Client(create_stdio_transport()) as client:
        (process,) = set(psutil.Process().children()) - existing_children
        call = asyncio.create_task(client.call_tool(SUBMIT, JOB | {"request_id": "k"}))
        await wait_until(sandbox.list_tasks)
        process.kill()
        assert isinstance((await asyncio.gather(call, return_exceptions=True))[0], Exception)
    async with server() as tools:
        assert [entry["outcome"] for entry in (await tools(LIST_SUBMISSIONS))["submissions"]] == [
            "unknown"
        ]
        await tools.call_expecting_error(
            "SUBMISSION_OUTCOME_UNKNOWN", SUBMIT, **JOB, request_id="k"
        )
    assert len(sandbox.list_tasks()) == 1


async def test_submissions_under_faults_are_neither_duplicated_nor_lost(sandbox, server):
    generator = random.Random(3)
    fault_kinds = [
        f"{fault}_{timing}"
        for fault in ("504", "drop", "garble", "hang")
        for timing in ("before", "after")
    ]
    fault_kinds += ["expire_token", "429", "none"]
    faults = {
        "submit": generator.choices(fault_kinds, [4, 4, 4, 4, 4, 4, 1, 1, 5, 2, 67], k=3000),
        "login": generator.choices(["504_before", "none"], [1, 4], k=300),
    }
    sandbox.set_switches(faults=faults, hang_seconds=4)
    named_replies = []
    semaphore = asyncio.Semaphore(20)

    async def submit_with_retry(tools, job):
        """Repeat the same call while its error is retryable, as a well-behaved agent does."""
        for _ in range(6):
            reply = await tools.call_unchecked(SUBMIT, **job)
            named_replies.append((job["name"], reply))
            if not reply.get("error", {}).get("retryable"):
                return

    async def run_submission(index, servers):
        job = JOB | {"name": f"job {index}", "request_id": f"r{index}"}
        async with semaphore:
            if index % 7 == 0:
                cancelled_call = asyncio.create_task(submit_with_retry(servers[0], job))
                await asyncio.sleep(generator.uniform(0, 0.3))
                cancelled_call.cancel()
            await asyncio.gather(
                *(
                    submit_with_retry(generator.choice(servers), job)
                    for _ in range(3 if index % 5 == 0 else 1)
                )
            )

    # Two processes share one journal, like two windows of one MCP host.
    async with (
        server(TIANYAN_HTTP_TIMEOUT_SECONDS=0.5) as first_client,
        Client(create_stdio_transport(), mode="legacy") as stdio_client,
    ):
        await asyncio.gather(
            *(
                run_submission(index, [first_client, ToolClient(stdio_client)])
                for index in range(1000)
            )
        )
        entries = await first_client.get_full_field(
            await first_client(LIST_SUBMISSIONS, limit=10_000), "submissions"
        )

    task_counts = Counter(task["name"] for task in sandbox.list_tasks())
    assert max(task_counts.values()) == 1 and len(task_counts) > 600
    journal = {entry["name"]: entry for entry in entries if entry["outcome"] != "not_submitted"}
    task_ids = {task["name"]: task["id"] for task in sandbox.list_tasks()}
    for name, task_id in task_ids.items():
        assert journal[name]["outcome"] == "unknown" or journal[name]["query_ids"] == [task_id]
    for name, reply in named_replies:
        assert reply.get("query_id") in (None, task_ids.get(name))
        assert reply.get("error", {}).get("code") != "INTERNAL_ERROR"
    assert {entry["outcome"] for entry in entries} >= {"submitted", "unknown", "not_submitted"}


async def test_partial_estimate_advises_resuming_only_unsent_job(sandbox, server):
    sandbox.set_switches(faults={"submit": ["none", "expire_token"]})
    async with server() as tools:
        reply = await tools(ESTIMATE, **PLAN)
    (warning,) = reply["warnings"]
    assert "Try again" not in warning and "only the 1 unsent job" in warning
    assert reply["task_names"][1] in warning


@pytest.mark.parametrize(
    ("reply", "code", "retryable"),
    [
        ((401, {"code": 401}), "SUBMISSION_REJECTED", True),
        ((200, {"code": 1, "msg": "量子计算机校准中"}), "SUBMISSION_REJECTED", True),
        ((200, {"code": 500, "msg": "系统繁忙"}), "SUBMISSION_OUTCOME_UNKNOWN", False),
        ((200, {"code": 500, "msg": "Read timed out"}), "SUBMISSION_OUTCOME_UNKNOWN", False),
    ],
)
async def test_request_id_is_released_only_by_definite_transient_rejection(
    mock_upstream, server, reply, code, retryable
):
    mock_upstream.replies["submit"] = [reply, mock_upstream.replies["submit"]]
    async with server() as tools:
        await tools.call_expecting_error(code, SUBMIT, retryable=retryable, **JOB, request_id="a")
        await tools.call_unchecked(SUBMIT, **JOB, request_id="a")
    assert len(mock_upstream.get_requests("submit")) == 1 + retryable


async def test_submission_warns_when_result_omits_classical_bits(server):
    circuit = QASM2 + "qreg q[3]; creg c[3]; x q[0]; measure q[0] -> c[2]; measure q[1] -> c[0];"
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        reply = await tools(SUBMIT, **JOB | {"circuit": circuit})
    assert "['c[0]', 'c[2]']" in reply["warnings"][0]


async def test_mistyped_simulator_name_is_not_treated_as_hardware(server):
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        for name in ("tianyan-sw", "tianyan_sx"):
            job = JOB | {"computer_code": name}
            assert "'tianyan_sw'" in await tools.call_expecting_error(
                "UNSUPPORTED_BACKEND", SUBMIT, **job
            )
