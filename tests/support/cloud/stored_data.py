"""Record and load the journals, tenant databases and manifests that a release wrote.

To record a release, pass its commit and the `src` directory of a checkout of it:

    python -m tests.support.cloud.stored_data 87aa2ef ../release/src

Every key, tenant and task in the fixtures is synthetic.
"""

import asyncio
import itertools
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from fastmcp import Client

from ketlab.identity.keys import generate_tenant_secrets
from tests.support.chips import make_lattice_config
from tests.support.client import (
    KETLAB_COMMAND,
    ToolClient,
    create_stdio_transport,
    serve_on_loopback,
)
from tests.support.cloud.tenants import HTTP_COMMAND, bind_credential, connect_tenant
from tests.support.cloud.upstream import (
    ESTIMATE,
    HARDWARE_ON,
    JOB,
    KEY,
    PLAN,
    READ_ESTIMATE,
    SUBMIT,
    MockUpstream,
    make_result_reply,
    make_success_reply,
)

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "stored"
_BATCH_JOB = {"computer_code": "tianyan_sw", "name": "batch", "shots": 10}
_PLAN = {**PLAN, "circuit": "RY Q0 0.7\nRX Q1 1.9", "shots": 20}
_CHIP_PLAN = {**_PLAN, "computer_code": "tianyan176", "allow_hardware": True}
_REJECTION = 200, {"code": 1, "msg": "The circuit is too wide"}
# request_id: the tool, its arguments, and the upstream's fault for each POST (None accepts it).
_CALLS = {
    "submitted": (SUBMIT, {**JOB, "lab_name": "实验室"}, [None]),
    "batch": (f"{SUBMIT}_batch", {**_BATCH_JOB, "circuits": ["X Q0\nM Q0", "H Q1\nM Q1"]}, [None]),
    "unknown": (SUBMIT, {**JOB, "name": "unknown"}, [(504, "")]),
    "rejected": (SUBMIT, {**JOB, "name": "rejected"}, [_REJECTION]),
    "not-submitted": (SUBMIT, {**JOB, "name": "throttled"}, [(429, "")]),
    "estimate": (ESTIMATE, {**_PLAN, "name": "estimate"}, []),
    "partial": (ESTIMATE, {**_PLAN, "name": "partial"}, [None, (429, "")]),
    "ungrouped": (ESTIMATE, {**_PLAN, "name": "ungrouped", "grouping": "none"}, []),
    "chip-estimate": (ESTIMATE, {**_CHIP_PLAN, "name": "chip"}, []),
}


def load_recording(release):
    """The calls, replies and settings that were recorded with the release's databases."""
    return json.loads((FIXTURE_DIRECTORY / release / "recording.json").read_text("utf-8"))


def copy_database(release, name, directory, upstream_url):
    """Copy a stored database, and point its entries at the test's upstream, whose port varies."""
    directory.mkdir(parents=True, exist_ok=True)
    path = Path(shutil.copy(FIXTURE_DIRECTORY / release / name, directory))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE submissions SET upstream = ?", (upstream_url,))
    return path


def serve_results(upstream, results):
    """Make the upstream answer result queries from `results`, which is keyed by query id."""
    upstream.replies["find"] = lambda body: make_result_reply(
        results[json.loads(body)["query_ids"][0]]
    )


class _RecordingUpstream(MockUpstream):
    """Accepts submissions unless `faults` says otherwise, and draws seeded shots for each."""

    def __init__(self):
        super().__init__()
        self.faults, self.results = [], {}
        self._rng = np.random.default_rng(7)
        self._query_ids = map(str, itertools.count(2080000000000000101))
        self.replies["tianyan176"] = make_success_reply(
            make_lattice_config(2, 3, self._rng, disabled_fraction=0)
        )
        self.replies["submit"] = self._handle_submission
        serve_results(self, self.results)

    def _handle_submission(self, body):
        if self.faults and (fault := self.faults.pop(0)):
            return fault
        request = json.loads(body)
        query_ids = [self._create_task(text, request["shots"]) for text in request["circuit"]]
        return make_success_reply({"query_ids": query_ids})

    def _create_task(self, qcis, shots):
        qubits = [int(line[3:]) for line in qcis.splitlines() if line.startswith("M Q")]
        rows = (self._rng.random((shots, len(qubits))) < 0.3).astype(int).tolist()
        query_id = next(self._query_ids)
        result = {"experimentTaskId": int(query_id), "resultStatus": [qubits, *rows]}
        self.results[query_id] = result
        return query_id


async def _record_calls(tools, upstream):
    calls = []
    for request_id, (tool, arguments, faults) in _CALLS.items():
        upstream.faults = list(faults)
        arguments = {**arguments, "request_id": request_id}
        reply = await tools.call_unchecked(tool, **arguments)
        if reply.get("error", {}).get("code") == "INVALID_INPUT":
            continue  # the release does not have one of the arguments
        call = {"tool": tool, "arguments": arguments, "reply": reply}
        if "manifest" in reply:
            call["result"] = await tools.call_unchecked(READ_ESTIMATE, manifest=reply["manifest"])
        calls.append(call)
    return {"calls": calls, **await tools("list_quantum_submissions")}


def _create_tenant(name, variables):
    command = [*KETLAB_COMMAND, "admin", "create-user", "--name", name]
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    return dict(line.split(": ", 1) for line in output.splitlines())


async def record_release(release, source_directory, state_directory):
    with _RecordingUpstream() as upstream:
        variables = {
            "PYTHONPATH": str(Path(source_directory).resolve()),
            "KETLAB_TIANYAN_URL": upstream.url,
            "KETLAB_STATE_DIR": str(state_directory),
            **HARDWARE_ON,
        }
        async with Client(create_stdio_transport(**variables, TIANYAN_SDK_OPEN_ID=KEY)) as client:
            single_user = await _record_calls(ToolClient(client), upstream)

        secrets = generate_tenant_secrets(1)
        variables |= secrets | {
            "TIANYAN_IDENTITY_MODE": "multi_tenant",
            "TIANYAN_DATABASE_PATH": str(state_directory / "tenants.sqlite3"),
        }
        owner, other = (_create_tenant(name, variables) for name in ("Ada 李", "Unbound"))
        async with serve_on_loopback(HTTP_COMMAND, "/healthz", **variables) as (url, _):
            bind_credential(url, owner["api_key"], KEY)
            async with connect_tenant(url, owner["api_key"]) as tools:
                owner |= await _record_calls(tools, upstream)

    output_directory = FIXTURE_DIRECTORY / release
    output_directory.mkdir(parents=True)
    for name in ("journal.sqlite3", "tenants.sqlite3"):
        with closing(sqlite3.connect(state_directory / name)) as connection:
            connection.execute("VACUUM INTO ?", (str(output_directory / name),))
    recording = {
        "single_user": single_user,
        "secrets": secrets,
        "tenant": owner,
        "unbound_tenant": other,
        "results": upstream.results,
    }
    text = json.dumps(recording, ensure_ascii=False, separators=(",", ":"))
    (output_directory / "recording.json").write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(record_release(sys.argv[1], sys.argv[2], Path(temporary)))
