"""A minimal MCP client over HTTP. It uses little CPU, and can disconnect at any moment."""

import asyncio
import json
from collections import Counter
from contextlib import suppress

import httpx

LEGACY_REVISION = "2025-11-25"
MODERN_REVISION = "2026-07-28"
_CLIENT_INFO = {"name": "soak", "version": "1"}
_REQUEST_META = {
    "io.modelcontextprotocol/protocolVersion": MODERN_REVISION,
    "io.modelcontextprotocol/clientInfo": _CLIENT_INFO,
    "io.modelcontextprotocol/clientCapabilities": {},
}
_ABANDON_PROBABILITY = 0.03  # of all calls


class CallAbandonedError(Exception):
    """The client cancelled the call or disconnected, or the server returned a retryable limit."""


class SoakClient:
    def __init__(self, url, key, revision, rng, counts: Counter):
        self._url, self._key, self._revision = f"{url}/mcp", key, revision
        self.rng, self._counts, self._request_id = rng, counts, 0

    async def open_session(self):
        headers = {
            "Authorization": f"Bearer {self._key}",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": self._revision,
        }
        self._http = httpx.AsyncClient(headers=headers, timeout=120, trust_env=False, verify=False)
        if self._revision == LEGACY_REVISION:
            params = {
                "protocolVersion": LEGACY_REVISION,
                "capabilities": {},
                "clientInfo": _CLIENT_INFO,
            }
            response = await self._post_message(id=0, method="initialize", params=params)
            self._http.headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
            await self._post_message(method="notifications/initialized")
            self._listener = asyncio.create_task(self._http.get(self._url, timeout=None))

    async def close_session(self, *, graceful=True):
        if self._revision == LEGACY_REVISION:
            self._listener.cancel()
            await asyncio.wait([self._listener])
            if graceful:
                (await self._http.delete(self._url)).raise_for_status()
        await self._http.aclose()

    async def _post_message(self, headers=None, **message):
        body = {"jsonrpc": "2.0", **message}
        return (await self._http.post(self._url, json=body, headers=headers)).raise_for_status()

    async def send_request(self, method, **params):
        self._request_id += 1
        headers, params["_meta"] = {}, {"progressToken": self._request_id}
        if self._revision == MODERN_REVISION:
            params["_meta"] |= _REQUEST_META
            name = params.get("name") or params.get("uri")
            headers = {"Mcp-Method": method} | ({"Mcp-Name": name} if name else {})
        text = (
            await self._post_message(headers, id=self._request_id, method=method, params=params)
        ).text
        events = [line[5:] for line in text.split("\n") if line.startswith("data:")]
        message = json.loads(events[-1] if events else text)
        assert "result" in message, message
        return message["result"]

    async def _abandon_call(self, call, *, must_stop):
        """Abandon `call`. Its work stops on a notification (legacy) or a disconnect (modern)."""
        sends_cancellation = self._revision == LEGACY_REVISION and (
            must_stop or self.rng.random() < 0.5
        )
        if sends_cancellation:
            await self._post_message(
                method="notifications/cancelled", params={"requestId": self._request_id}
            )
        call.cancel()
        with suppress(asyncio.CancelledError, AssertionError, json.JSONDecodeError):
            await call  # a cancelled call's stream ends with an error, or with nothing
        self._counts["cancelled" if sends_cancellation else "disconnected"] += 1
        raise CallAbandonedError

    async def __call__(self, tool, *, expected_error=None, timeout=None, **arguments):
        """Return the reply. A call that never finishes is cancelled after `timeout` seconds."""
        name = tool if "quantum" in tool else f"{tool}_tool"
        must_stop = timeout is not None
        self._counts["calls"] += 1
        self._counts[name] += 1
        if not must_stop and self.rng.random() < _ABANDON_PROBABILITY:
            timeout = self.rng.exponential(0.05)
        call = asyncio.create_task(self.send_request("tools/call", name=name, arguments=arguments))
        if not (await asyncio.wait([call], timeout=timeout))[0]:
            await self._abandon_call(call, must_stop=must_stop)
        reply = call.result()["structuredContent"]
        error = reply.get("error", {})
        if error.get("retryable") and error["code"] == "LIMIT_EXCEEDED":
            self._counts["throttled"] += 1
            raise CallAbandonedError
        assert error.get("code") == expected_error, (name, reply)
        return reply
