"""End-to-end jobs on the sandbox, which emulates Tianyan."""

import json
import os
import subprocess

import httpx
import numpy as np
import pytest

from ketlab.formats.device.config import read_device_config
from ketlab.sandbox.backends import build_synthetic_config
from ketlab.server.app import ServerOptions
from tests.support import oracle
from tests.support.circuits import QASM3, parse_gates
from tests.support.client import KETLAB_COMMAND
from tests.support.cloud.upstream import (
    CHIP_JOB,
    ESTIMATE,
    HARDWARE_ON,
    JOB,
    PLAN,
    READ_ESTIMATE,
    RESULT,
    SUBMIT,
)

DRY_RUN_PLAN = PLAN | {"dry_run": True, "grouping": "none"}
CQLIB1_PYTHON = os.environ.get("KETLAB_TEST_CQLIB1_PYTHON")


@pytest.fixture
async def sandbox_client(server):
    async with server(setup=ServerOptions(sandbox=True), KETLAB_MAX_CLOUD_SHOTS=50_000) as tools:
        yield tools


async def run_job(tools, **job):
    return await tools(RESULT, query_id=(await tools(SUBMIT, **job))["query_id"], wait_seconds=60)


async def test_embedded_sandbox_marks_every_reply_and_needs_no_key(sandbox_client):
    backend_reply = await sandbox_client("list_available_quantum_backends")
    assert len(backend_reply["backends"]) == 7 and backend_reply["backends"][0]["qubit_count"] == 66
    replies = [
        backend_reply,
        await run_job(sandbox_client, **CHIP_JOB),
        await sandbox_client(ESTIMATE, **DRY_RUN_PLAN),
        await sandbox_client("list_quantum_submissions"),
        await sandbox_client.call_unchecked(SUBMIT, **CHIP_JOB | {"allow_hardware": False}),
        await sandbox_client.call_unchecked(SUBMIT),
        await sandbox_client.call_unchecked(RESULT, query_id="1"),
    ]
    assert all(reply["sandbox"] is True for reply in replies)
    assert [reply["status"] for reply in replies[-3:]] == ["error"] * 3
    assert "sandbox" not in await sandbox_client("analyze_circuit", "H Q0")


async def test_embedded_sandbox_tasks_persist_across_restart(server):
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        first = await run_job(tools, **JOB | {"circuit": "H Q0\nM Q0", "shots": 500})
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        assert await tools(RESULT, query_id=first["query_id"]) == first


async def test_cloud_counts_use_local_bit_order(sandbox_client):
    program = (
        QASM3 + "qubit[3] q; bit[3] c; x q[2]; cx q[2], q[0]; c[0] = measure q[2]; c[2] = measure "
        "q[1]; c[1] = measure q[0];"
    )
    result = await run_job(sandbox_client, **JOB | {"circuit": program})
    assert (
        [result["counts"]]
        == await sandbox_client.simulate_value(program, shots=10)
        == [{"110": 10}]
    )
    assert result["measured_qubits"] == [2, 0, 1]
    assert result["probability"] == {"011": 1}
    assert result["readout_corrected"] is False


async def test_batch_preserves_circuit_order(sandbox_client):
    batch = {key: value for key, value in JOB.items() if key != "circuit"}
    reply = await sandbox_client(
        f"{SUBMIT}_batch",
        circuits=["X Q0\nM Q0", "M Q5", parse_gates("x 1; measure 0; measure 1")],
        **batch,
    )
    counts = [
        (await sandbox_client(RESULT, query_id=query_id, wait_seconds=60))["counts"]
        for query_id in reply["query_ids"]
    ]
    assert counts == [{"1": 10}, {"0": 10}, {"01": 10}]


async def test_chip_applies_and_corrects_configured_readout_error(server):
    config = build_synthetic_config()
    for state, (q0_fidelity, q1_fidelity) in (("0", (0.9, 0.99)), ("1", (0.8, 0.7))):
        config["readout"]["readoutArray"][f"|{state}> readout fidelity"]["param_list"][:2] = (
            q0_fidelity,
            q1_fidelity,
        )
    async with server(
        setup=ServerOptions(sandbox=True, chip=config), KETLAB_MAX_CLOUD_SHOTS=50_000
    ) as tools:
        result = await run_job(tools, **CHIP_JOB | {"shots": 50_000})
    frequencies = {bits: count / 50_000 for bits, count in result["counts"].items()}
    assert frequencies == pytest.approx(
        {"10": 0.7 * 0.9, "11": 0.7 * 0.1, "00": 0.3 * 0.9, "01": 0.3 * 0.1}, abs=0.015
    )
    assert result["probability"]["01"] == pytest.approx(1, abs=0.04) and result["readout_corrected"]


async def test_chip_counts_match_noise_model(sandbox_client):
    circuit = "RY Q0 1.1\nY2M Q6\n" + "CZ Q0 Q6\n" * 21 + "Y2P Q6\nX Q12\nM Q12\nM Q6\nM Q0"
    outputs = [{"kind": "probabilities", "wires": [12, 6, 0]}]
    noise = {"device": build_synthetic_config()}
    reply = await sandbox_client("simulate_circuit", circuit, outputs=outputs, noise=noise)
    result = await run_job(sandbox_client, **CHIP_JOB | {"circuit": circuit, "shots": 20_000})
    oracle.assert_counts_fit(result["counts"], np.array(reply["outputs"][0]["value"]))


@pytest.mark.parametrize(
    "gate_noise, readout_noise, minimum, maximum",
    [(False, False, 1, 1), (False, True, 0.9, 0.99), (True, False, 0.5, 0.9)],
)
async def test_gate_and_readout_noise_have_separate_switches(
    sandbox, server, gate_noise, readout_noise, minimum, maximum
):
    sandbox.set_switches(gate_noise=gate_noise, readout_noise=readout_noise)
    async with server(**HARDWARE_ON) as tools:
        result = await run_job(
            tools, **CHIP_JOB | {"circuit": "X Q0\n" * 151 + "M Q0", "shots": 1000}
        )
    assert minimum <= result["counts"]["1"] / 1000 <= maximum


async def test_noisy_ghz_state_on_all_qubits_completes(sandbox_client):
    chip = read_device_config(build_synthetic_config())
    visited = [0]
    lines = ["H Q0"]
    for qubit in visited:
        for neighbour in chip.get_neighbours(qubit):
            if neighbour not in visited:
                visited.append(neighbour)
                lines += [f"H Q{neighbour}", f"CZ Q{qubit} Q{neighbour}", f"H Q{neighbour}"]
    circuit = "\n".join([*lines, *(f"M Q{qubit}" for qubit in visited)])
    counts = (await run_job(sandbox_client, **CHIP_JOB | {"circuit": circuit, "shots": 300}))[
        "counts"
    ]
    error_free_count = sum(count for bits, count in counts.items() if len(set(bits)) == 1)
    assert len(visited) > 60 and 3 < error_free_count < 100


async def test_single_amplitude_simulator_returns_no_distribution(sandbox_client):
    result = await run_job(sandbox_client, **JOB | {"computer_code": "tianyan_sa"})
    assert result["probability"] is None and "amplitude" in result["raw_result"]
    await sandbox_client.call_expecting_error(
        "UNSUPPORTED_BACKEND", ESTIMATE, **DRY_RUN_PLAN | {"computer_code": "tianyan_sa"}
    )


@pytest.mark.parametrize(
    "switches",
    [
        {
            "success_field": True,
            "expires_in": 3600,
            "message_key": "message",
            "message_form": "plain",
            "numbers_as_text": True,
            "config_as_text": True,
        },
        {
            "probability": "object",
            "rows_as_text": True,
            "task_id_as_text": True,
            "partial_results": False,
            "message_form": "object",
            "failed_status": 0,
        },
        {
            "probability": "absent",
            "login_voids_tokens": True,
            "expiry_status": 403,
            "refuse_repeated_names": True,
            "unknown_ids_wait": True,
        },
    ],
)
async def test_client_accepts_each_response_variant(sandbox, server, switches):
    read_faults = ["504_before", "drop_after", "none"]
    sandbox.set_switches(
        **switches,
        pending_seconds=0.3,
        faults={
            "result": ["expire_token", *read_faults],
            "login": read_faults,
            "list": read_faults,
            "config": read_faults,
        },
    )
    async with server(**HARDWARE_ON) as tools:
        for _ in range(2):
            plan = PLAN | {"computer_code": "tianyan176", "allow_hardware": True, "shots": 1000}
            manifest = (await tools(ESTIMATE, **plan))["manifest"]
        reply = await tools(READ_ESTIMATE, manifest=json.dumps(manifest), wait_seconds=60)
        (row,) = reply["results"]
        assert row["value"] == pytest.approx(3, abs=0.3)
        sandbox.set_switches(**switches, fail_tasks=True)
        manifest = (await tools(ESTIMATE, **PLAN))["manifest"]
        reply = await tools(READ_ESTIMATE, manifest=manifest, wait_seconds=60)
        assert reply["results"][0]["status"] == "failed"
        failed = await tools(RESULT, query_id=manifest["jobs"][0]["query_id"], wait_seconds=60)
        assert failed["status"] == "failed" and "运行失败" in failed["failure"]


async def test_polling_reports_progress_and_stops_at_timeout(sandbox, server):
    reports = []

    async def record_progress(progress, total, message):
        reports.append(message)

    sandbox.set_switches(pending_seconds=600)
    async with server(client={"progress_handler": record_progress}) as tools:
        query_id = (await tools(SUBMIT, **JOB))["query_id"]
        assert (await tools(RESULT, query_id=query_id))["status"] == "processing" and not reports
        assert (await tools(RESULT, query_id=query_id, wait_seconds=0.5))["status"] == "processing"
        await tools.call_expecting_error(
            "INVALID_EXPERIMENT_QUERY_ID", RESULT, query_id=query_id, wait_seconds=121
        )
    assert "0 of 1 finished" in reports[0]


@pytest.mark.parametrize(
    "code, circuits, expected_text",
    [
        ("tianyan176", ["H Q0\nI Q0\nM Q0"], "I gate"),
        ("tianyan176", ["H Q0\nM Q52"], "is not available(row:2)"),
        ("tianyan176", ["CZ Q0 Q1\nM Q0"], "cannot execute the current circuit"),
        ("tianyan176", ["M Q0\nH Q0"], "after M (row:2)"),
        ("tianyan176", ["M Q0", "M Q1"], "参数非法"),
        ("tianyan176", ["CX Q0 Q6\nM Q0"], "CX"),
        ("tianyan_sw", ["H Q0"], "no M"),
        ("tianyan_sw", ["RZ Q0 pi\nM Q0"], "row:1"),
        ("tianyan_s", ["T Q0\nM Q0"], "Clifford"),
        ("tianyan_sw", ["M Q0"] * 51, "50"),
        ("nope", ["M Q0"], "exist"),
    ],
)
def test_sandbox_rejects_same_circuits_as_tianyan(sandbox, code, circuits, expected_text):
    with httpx.Client(base_url=sandbox.url, trust_env=False) as http:
        body = {"circuit": circuits, "language": "qcis", "computerCode": code, "shots": 1}
        expired = http.post("/qccp-quantum/sdk/experiment/submit", json=body)
        assert (expired.status_code, expired.json()["code"]) == (200, 401)
        login = http.post(
            "/qccp-auth/oauth2/sdk/opnId", data={"grant_type": "openId", "openId": "any"}
        )
        reply = http.post(
            "/qccp-quantum/sdk/experiment/submit",
            json=body,
            headers={"basicToken": login.json()["data"]["access_token"]},
        )
    assert (reply.status_code, reply.json()["code"], sandbox.list_tasks()) == (200, 1, [])
    assert expected_text in " ".join(json.loads(reply.json()["msg"]).values())


CQLIB1_SCRIPT = """
import json, sys
from cqlib import TianYanPlatform

class Loopback(TianYanPlatform):
    SCHEME, DOMAIN = sys.argv[1].split("://")

platform = Loopback(login_key="any", machine_name="tianyan176")
text = "X Q7\\nCZ Q7 Q0\\nM Q7\\nM Q0"
ids = platform.submit_experiment(text, name="official", num_shots=2000)
(item,) = platform.query_experiment(ids, max_wait_time=60, sleep_time=0.2)
(recomputed,) = platform.query_experiment(ids, max_wait_time=60, readout_calibration=True)
checks = [platform.qcis_check_regular(circuit) for circuit in (text, "CZ Q0 Q1\\nM Q0")]
print(json.dumps([platform.query_quantum_computer_list(), item, recomputed["probability"], checks]))
"""


@pytest.mark.skipif(
    not CQLIB1_PYTHON, reason="KETLAB_TEST_CQLIB1_PYTHON is not set to a Python with cqlib 1.3.11"
)
def test_official_client_works_against_sandbox(sandbox):
    process = subprocess.run(
        [CQLIB1_PYTHON, "-c", CQLIB1_SCRIPT, sandbox.url],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    machines, item, recomputed, checks = json.loads(process.stdout)
    assert any("tianyan176" in row and "running" in row for row in machines)
    assert checks == [
        True,
        False,
    ]
    assert item["resultStatus"][0] == [7, 0]
    assert len(item["resultStatus"]) == 2001
    assert str(item["experimentTaskId"]) == sandbox.list_tasks()[0]["id"]
    assert json.loads(item["probability"]) == pytest.approx(recomputed, abs=1e-6)
    assert recomputed["01"] > 0.95


def test_call_command_loads_sandbox_chip_from_file(tmp_path):
    config = build_synthetic_config() | {"disabledQubits": "Q1"}
    (tmp_path / "chip.json").write_text(
        json.dumps({"code": 0, "data": json.dumps(config)}), encoding="utf-8-sig"
    )
    arguments = [
        "call",
        SUBMIT,
        "computer_code=tianyan176",
        "circuit=M Q1",
        "name=7",
        "shots=5",
        "allow_hardware=true",
    ]
    result = subprocess.run(
        [*KETLAB_COMMAND, *arguments, "--cloud", "sandbox", "--chip", tmp_path / "chip.json"],
        capture_output=True,
        text=True,
    )
    assert "Q1 is disabled" in json.loads(result.stdout)["error"]["message"]


async def test_estimate_is_exact_without_readout_noise(sandbox, server):
    sandbox.set_switches(gate_noise=False, readout_noise=False)
    async with server(**HARDWARE_ON) as tools:
        submission = await tools(
            ESTIMATE, **CHIP_JOB | {"circuit": "X Q0"}, observable="Z0", dry_run=False
        )
        reply = await tools(READ_ESTIMATE, manifest=submission["estimate_id"], wait_seconds=30)
    assert reply["results"][0]["value"] == -1


async def test_sandbox_reports_job_too_large_to_simulate(server):
    circuit = "".join(f"RY Q{qubit} 1\nM Q{qubit}\n" for qubit in range(36))
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        query_id = (await tools(SUBMIT, **JOB | {"circuit": circuit}))["query_id"]
        reply = await tools(RESULT, query_id=query_id, wait_seconds=20)
    assert reply["status"] == "failed" and "too large for the sandbox" in reply["failure"]
