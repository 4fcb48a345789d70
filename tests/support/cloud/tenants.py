"""A multi_tenant server's environment, its admin command, and clients for its tenants."""

import io
import os
from contextlib import asynccontextmanager, redirect_stdout
from unittest import mock

import httpx
from fastmcp import Client

from ketlab.cli import admin
from ketlab.cli.flags import build_parser
from ketlab.identity.keys import generate_tenant_secrets
from ketlab.settings import load_settings
from tests.support.client import KETLAB_COMMAND, ToolClient, serve_on_loopback

HTTP_COMMAND = [*KETLAB_COMMAND, "--transport", "http"]
ACCOUNT_PATH = "/account/sdk-credential"


class TenantDeployment:
    def __init__(self, directory, **variables):
        self.database = directory / "tenants.sqlite3"
        self.variables = {
            "TIANYAN_IDENTITY_MODE": "multi_tenant",
            "TIANYAN_DATABASE_PATH": str(self.database),
            "TIANYAN_SDK_OPEN_ID": "",
            "KETLAB_STATE_DIR": str(directory),
            **generate_tenant_secrets(1),
            **variables,
        }

    def run_admin(self, *argv, status=0):
        """Run an admin command, and return its `name: value` output lines as a dict."""
        args = build_parser().parse_args(["admin", *map(str, argv)])
        with mock.patch.dict(os.environ, self.variables), redirect_stdout(io.StringIO()) as stdout:
            assert admin.run_command(args, load_settings()) == status
        return dict(line.split(": ", 1) for line in stdout.getvalue().splitlines())

    def create_tenant(self, name="someone"):
        """Create a tenant, and return its id and API key."""
        return tuple(self.run_admin("create-user", "--name", name).values())

    def start_server(self, *flags, **options):
        return serve_on_loopback([*HTTP_COMMAND, *flags], "/healthz", **self.variables, **options)


def make_bearer_header(key):
    return {"Authorization": f"Bearer {key}"}


def request_account(url, key, method="GET", **request):
    return httpx.request(
        method, url + ACCOUNT_PATH, headers=make_bearer_header(key), trust_env=False, **request
    )


def bind_credential(url, key, open_id):
    return request_account(url, key, "PUT", json={"sdk_open_id": open_id}).raise_for_status().json()


@asynccontextmanager
async def connect_tenant(url, key, **options):
    async with Client(f"{url}/mcp", auth=key, **options) as client:
        yield ToolClient(client)
