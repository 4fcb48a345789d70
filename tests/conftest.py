import os
from contextlib import asynccontextmanager

os.environ.update(FASTMCP_ENV_FILE=os.devnull, FASTMCP_CHECK_FOR_UPDATES="off")
# No test may reach the real Tianyan or use a real key, even if the environment sets one.
os.environ.update(
    KETLAB_TIANYAN_URL="http://127.0.0.1:9", TIANYAN_SDK_OPEN_ID="", TIANYAN_MCP_API_KEY=""
)
os.environ.update(TIANYAN_ALLOW_HARDWARE_SUBMISSION="", TIANYAN_IDENTITY_MODE="")

import numpy as np
import pytest
from fastmcp import Client
from hypothesis import HealthCheck, settings

from ketlab.formats.files import AllowedDirectories
from ketlab.runtime.context import ExecutionContext
from ketlab.server.app import ServerOptions, build_app
from ketlab.settings import load_settings

pytest.register_assert_rewrite("tests.support")
from tests.support.client import KETLAB_COMMAND, ToolClient, serve_on_loopback  # noqa: E402
from tests.support.cloud.upstream import KEY, MockUpstream, SandboxController  # noqa: E402

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
async def tools():
    """A real MCP client on a server with default settings."""
    async with Client(build_app(load_settings(), ServerOptions(toolsets=["local"]))) as client:
        yield ToolClient(client)


@pytest.fixture(autouse=True)
def state_dir(monkeypatch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("state") / "ketlab"
    monkeypatch.setenv("KETLAB_STATE_DIR", str(directory))
    return directory


@pytest.fixture
def server(monkeypatch):
    """Start a server with the given environment variables and allowed directories."""

    @asynccontextmanager
    async def start_server(directories=(), setup=None, client=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        allowed = (
            AllowedDirectories.from_stdio_options(directories)
            if directories
            else AllowedDirectories()
        )
        app = build_app(load_settings(), setup or ServerOptions(allowed))
        async with Client(app, **client or {}) as connected_client:
            yield ToolClient(connected_client)

    return start_server


@pytest.fixture(scope="session")
async def sandbox_url():
    command = [*KETLAB_COMMAND, "sandbox", "--seed", "1"]
    async with serve_on_loopback(command, "/sandbox/tasks") as (url, _):
        yield url


@pytest.fixture
def sandbox(sandbox_url, monkeypatch):
    """A sandbox process with its switches reset, which new servers use as their upstream."""
    monkeypatch.setenv("KETLAB_TIANYAN_URL", sandbox_url)
    monkeypatch.setenv("TIANYAN_SDK_OPEN_ID", KEY)
    return SandboxController(sandbox_url)


@pytest.fixture
def mock_upstream(monkeypatch):
    """A loopback upstream whose replies the test sets."""
    with MockUpstream() as upstream:
        monkeypatch.setenv("KETLAB_TIANYAN_URL", upstream.url)
        monkeypatch.setenv("TIANYAN_SDK_OPEN_ID", KEY)
        monkeypatch.setattr("ketlab.cloud.tianyan.transport._RETRY_SECONDS", (0, 0))
        yield upstream


@pytest.fixture
def rng():
    return np.random.default_rng(2027)


@pytest.fixture
def context():
    return ExecutionContext.create_standalone(load_settings())
