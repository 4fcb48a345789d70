"""Call tools as an MCP host does, and check the envelope of every reply."""

import json
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from fastmcp.client.transports import StdioTransport

INVALID_INPUT = "INVALID_INPUT"
UNSUPPORTED_FORMAT = "UNSUPPORTED_FORMAT"
LIMIT_EXCEEDED = "LIMIT_EXCEEDED"
ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
KETLAB_COMMAND = [sys.executable, "-m", "ketlab"]
DOUBLE_PRECISION = {"precision": "complex128"}

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared data directory is absent")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@asynccontextmanager
async def serve_on_loopback(command, probe_path, log=subprocess.DEVNULL, port=None, **variables):
    """Start a server command on a free port, and yield its URL and process."""
    port = port or find_free_port()
    url = f"http://127.0.0.1:{port}"
    environment = {**os.environ, **variables}
    with subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=log, env=environment
    ) as process:
        try:
            async with httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(retries=8)) as http:
                await http.get(url + probe_path)
            yield url, process
        finally:
            process.terminate()


def create_stdio_transport(*flags, cwd=None, **variables):
    environment = {**os.environ, **variables}
    return StdioTransport(
        KETLAB_COMMAND[0], [*KETLAB_COMMAND[1:], *flags], environment, cwd, keep_alive=False
    )


class ToolClient:
    def __init__(self, client):
        self.client = client

    async def call_unchecked(self, tool, circuit=None, **arguments):
        if circuit is not None:
            arguments["circuit"] = circuit
        name = tool if "quantum" in tool else f"{tool}_tool"  # the cloud tools have no suffix
        result = await self.client.call_tool(name, arguments, raise_on_error=False)
        reply = result.structured_content
        assert json.loads(result.content[0].text) == reply
        assert result.is_error == (reply["status"] == "error")
        return reply

    async def __call__(self, tool, circuit=None, **arguments):
        reply = await self.call_unchecked(tool, circuit, **arguments)
        assert reply["status"] != "error", reply
        return reply

    async def call_expecting_error(self, code, tool, circuit=None, retryable=False, **arguments):
        """Assert that the call fails with `code`, and return the error message."""
        reply = await self.call_unchecked(tool, circuit, **arguments)
        assert reply.get("error", {}).get("code") == code, reply
        assert reply["error"]["retryable"] is retryable
        return reply["error"]["message"]

    async def read_omitted_field(self, reply, field):
        (entry,) = (entry for entry in reply["omitted"] if entry["field"] == field)
        return json.loads((await self.client.read_resource(entry["resource"]))[0].text)

    async def get_full_field(self, reply, field):
        return reply[field] if field in reply else await self.read_omitted_field(reply, field)

    async def simulate_value(self, circuit, output=None, **options):
        """Return the first output's value, reading its resource if the reply omitted it."""
        outputs = [output] if output else None
        reply = await self("simulate_circuit", circuit, outputs=outputs, options=options)
        row = reply["outputs"][0]
        if "value" in row:
            return row["value"]
        return await self.read_omitted_field(reply, "outputs[0].value")

    async def simulate_unitary(self, circuit):
        pairs = await self.simulate_value(circuit, {"kind": "unitary"}, **DOUBLE_PRECISION)
        return np.array(pairs) @ [1, 1j]

    async def get_instructions(self, circuit):
        reply = await self("serialize_circuit", circuit)
        return json.loads(await self.get_full_field(reply, "ir_json"))["instructions"]
