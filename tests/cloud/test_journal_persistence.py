"""The journal is separate for each Tianyan key and persists across restarts."""

import psutil
import pytest

from ketlab.identity.modes.direct_sdk import DirectSdkMode
from tests.support.client import serve_on_loopback
from tests.support.cloud.tenants import HTTP_COMMAND, connect_tenant
from tests.support.cloud.upstream import ESTIMATE, JOB, KEY, PLAN, SUBMIT


async def test_each_tianyan_key_has_separate_journal(sandbox, server):
    query_ids = []
    for key in ("first key", "second key", "first key"):
        async with server(TIANYAN_SDK_OPEN_ID=key) as tools:
            query_ids.append((await tools(SUBMIT, **JOB, request_id=key))["query_id"])
            entries = (await tools("list_quantum_submissions"))["submissions"]
            assert [entry["query_ids"] for entry in entries] == [[query_ids[-1]]]
    assert query_ids[0] == query_ids[2] != query_ids[1]


@pytest.mark.parametrize(
    ("tool", "arguments"), [(SUBMIT, JOB), (ESTIMATE, PLAN | {"observable": "Z0"})]
)
@pytest.mark.parametrize(("code", "cause"), [(1, "参数非法"), (1, "timeout"), (500, "error")])
async def test_journal_omits_circuit_text_quoted_by_tianyan(
    mock_upstream, server, state_dir, tool, arguments, code, cause
):
    mock_upstream.replies["submit"] = 200, {"code": code, "msg": f"{cause} at RY Q0 0.987654"}
    async with server() as tools:
        first, repeat = [
            str(await tools.call_unchecked(tool, **arguments, request_id="once")) for _ in range(2)
        ]
    assert "RY Q0 0.987654" in first and "0.987654" not in repeat
    assert ("The arguments are invalid" in repeat) == (cause == "参数非法")
    assert not any(b"0.987654" in path.read_bytes() for path in state_dir.glob("journal*"))


async def test_direct_sdk_keeps_request_ids_across_restart_and_stores_no_key(sandbox, state_dir):
    variables = {"TIANYAN_IDENTITY_MODE": "direct_sdk", "TIANYAN_SDK_OPEN_ID": ""}
    variables |= DirectSdkMode.generate_secrets()
    for is_repeated in (False, True):
        http_server = serve_on_loopback(HTTP_COMMAND, "/healthz", **variables)
        async with http_server as (url, process), connect_tenant(url, KEY) as tools:
            assert (await tools(SUBMIT, **JOB, request_id="once"))["repeated"] == is_repeated
        assert process.returncode == 0 or psutil.WINDOWS  # SIGTERM leads to a clean exit
    assert len(sandbox.list_tasks()) == 1
    assert KEY.encode() not in (state_dir / "journal.sqlite3").read_bytes()
