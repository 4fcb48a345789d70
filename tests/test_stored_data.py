"""Journals, tenant databases and manifests from earlier releases load without data loss."""

from urllib.parse import parse_qs

import pytest

from tests.support.cloud.stored_data import copy_database, load_recording, serve_results
from tests.support.cloud.tenants import TenantDeployment, connect_tenant, request_account
from tests.support.cloud.upstream import HARDWARE_ON, JOB, KEY, READ_ESTIMATE, SUBMIT

RELEASES = ("2b212c1", "87aa2ef")
# Repeating these may resubmit, because Tianyan is known to have created no task for some job.
RESENDABLE_REQUEST_IDS = ("not-submitted", "partial")


async def assert_journal_matches_recording(tools, upstream, recorded):
    rows = (await tools("list_quantum_submissions"))["submissions"]
    for row, expected in zip(rows, recorded["submissions"], strict=True):
        assert {key: row[key] for key in expected} == expected
    for call in recorded["calls"]:
        if call["arguments"]["request_id"] in RESENDABLE_REQUEST_IDS:
            continue
        reply = await tools.call_unchecked(call["tool"], **call["arguments"])
        expected = call["reply"]
        assert reply.get("error", {}).get("code") == expected.get("error", {}).get("code")
        for key in expected.keys() & {"query_id", "query_ids", "manifest", "measurements"}:
            assert reply[key] == expected[key]
    assert upstream.get_requests("submit") == []


@pytest.mark.parametrize("release", RELEASES)
async def test_journal_keeps_entries_and_request_ids(release, server, mock_upstream, state_dir):
    copy_database(release, "journal.sqlite3", state_dir, mock_upstream.url)
    async with server(**HARDWARE_ON) as tools:
        await assert_journal_matches_recording(
            tools, mock_upstream, load_recording(release)["single_user"]
        )


@pytest.mark.parametrize("release", RELEASES)
async def test_tenant_database_keeps_keys_credentials_and_journal(release, mock_upstream, tmp_path):
    recording = load_recording(release)
    copy_database(release, "tenants.sqlite3", tmp_path, mock_upstream.url)
    deployment = TenantDeployment(tmp_path, **recording["secrets"], **HARDWARE_ON)
    async with deployment.start_server() as (url, _):
        async with connect_tenant(url, recording["tenant"]["api_key"]) as tools:
            await assert_journal_matches_recording(tools, mock_upstream, recording["tenant"])
            await tools(SUBMIT, **JOB | {"name": "new"})
        other_key = recording["unbound_tenant"]["api_key"]
        assert request_account(url, other_key).json()["configured"] is False
        async with connect_tenant(url, other_key) as tools:
            assert (await tools("list_quantum_submissions"))["submissions"] == []
    login_body = mock_upstream.get_requests("opnId")[0]["body"]
    assert parse_qs(login_body)["openId"] == [KEY]


@pytest.mark.parametrize(("release", "versions"), [("2b212c1", {1}), ("87aa2ef", {1, 2})])
async def test_manifests_return_recorded_values(release, versions, server, mock_upstream):
    recording = load_recording(release)
    serve_results(mock_upstream, recording["results"])
    calls = [call for call in recording["single_user"]["calls"] if "result" in call]
    assert {call["reply"]["manifest"]["version"] for call in calls} == versions
    async with server() as tools:
        for call in calls:
            reply = await tools(READ_ESTIMATE, manifest=call["reply"]["manifest"])
            (result,), (expected,) = reply["results"], call["result"]["results"]
            for key in expected.keys() & {"status", "value", "raw_value", "standard_error"}:
                assert result[key] == pytest.approx(expected[key])
            assert result["query_ids"] == expected["query_ids"]
