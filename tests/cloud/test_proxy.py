"""Proxy settings from the environment."""

from tests.support.cloud.upstream import JOB, SUBMIT


async def test_invalid_proxy_setting_is_reported_without_its_value(
    mock_upstream, server, monkeypatch
):
    monkeypatch.setattr("ketlab.cloud.tianyan.transport.is_loopback", lambda _: False)
    async with server(all_proxy="socks://me:hunter2@127.0.0.1:9", no_proxy="x.test") as tools:
        message = await tools.call_expecting_error("UPSTREAM_UNAVAILABLE", SUBMIT, **JOB)
    assert "ALL_PROXY" in message and "hunter2" not in message and not mock_upstream.requests
