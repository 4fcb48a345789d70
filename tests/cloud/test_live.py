"""Tests against the real Tianyan, enabled by TIANYAN_LIVE_TEST=1. They never log in or submit."""

import os

import pytest

from ketlab.settings import Settings

pytestmark = pytest.mark.skipif(
    os.environ.get("TIANYAN_LIVE_TEST") != "1", reason="TIANYAN_LIVE_TEST is not 1"
)


@pytest.fixture
async def live_client(server):
    async with server(KETLAB_TIANYAN_URL=Settings.model_fields["upstream_url"].default) as tools:
        yield tools


async def test_running_backends_are_listed(live_client):
    reply = await live_client("list_available_quantum_backends")
    assert reply["total"] == len(reply["backends"]) > 0 and "sandbox" not in reply


async def test_listed_backend_is_found_by_code_and_by_id(live_client):
    backend = (await live_client("list_available_quantum_backends"))["backends"][0]
    for identifier in (backend["code"], backend["id"]):
        assert (await live_client("get_quantum_backend", identifier=identifier))["code"] == backend[
            "code"
        ]
