"""The admin command, and the tenant database's backups, migrations and crash recovery."""

import asyncio
import os
import sqlite3
import stat
import subprocess
from contextlib import closing, suppress

import httpx
import pytest

from ketlab.cli import admin, serve
from ketlab.cli.flags import build_parser
from ketlab.cloud.journal import MIGRATIONS as JOURNAL_MIGRATIONS
from ketlab.errors import SettingError, UsageError
from ketlab.identity import tenants
from ketlab.identity.keys import API_KEY_PATTERN, TenantSettings, generate_tenant_secrets
from ketlab.identity.modes import MODE_NAMES, load_mode_class
from ketlab.identity.schema import MIGRATIONS
from ketlab.server.app import ServerOptions, build_services
from ketlab.settings import load_from_environment, load_settings
from ketlab.storage import Database
from tests.support.client import KETLAB_COMMAND
from tests.support.cloud.tenants import ACCOUNT_PATH, TenantDeployment, make_bearer_header

KEY_V1_VARIABLE = "TIANYAN_CREDENTIAL_ENCRYPTION_KEY_V1"


@pytest.fixture
def deployment(tmp_path):
    return TenantDeployment(tmp_path)


@pytest.fixture
def store(deployment, monkeypatch):
    with monkeypatch.context() as patch:
        for name, value in deployment.variables.items():
            patch.setenv(name, value)
        return tenants.TenantStore.from_settings(load_from_environment(TenantSettings))


def run_query(path, query):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(query).fetchall()


def test_admin_command_output_and_exit_codes_match_documentation(deployment):
    def run_admin_process(*arguments, **variables):
        environment = {**os.environ, **deployment.variables, **variables}
        result = subprocess.run(
            [*KETLAB_COMMAND, "admin", *arguments],
            env=environment,
            capture_output=True,
            encoding="utf-8",
        )
        return result.returncode, result.stdout

    assert (
        run_admin_process("revoke-key", "--tenant-id", "x") == (2, "")
        and not deployment.database.exists()
    )
    status, text = run_admin_process("create-user", "--name", " 李 Wei ")
    (_, tenant), (_, key) = (line.split(": ") for line in text.splitlines())
    assert status == 0 and API_KEY_PATTERN.fullmatch(key)
    assert run_admin_process("disable-user", "--tenant-id", tenant, "--confirm")[0] == 0
    assert run_admin_process("list-users", PYTHONIOENCODING="cp1252") == (
        0,
        f"tenant_id: {tenant} name: 李 Wei status: disabled auth_revision: 2\n",
    )
    assert run_admin_process("revoke-key", "--tenant-id", "x", "--confirm") == (2, "")
    assert run_admin_process("list-users", TIANYAN_IDENTITY_MODE="direct_sdk") == (1, "")
    deployment.variables |= dict(
        line.split("=", 1) for line in run_admin_process("generate-secrets")[1].splitlines()
    )
    assert run_admin_process("list-users")[0] == 0
    assert "PEPPER" not in run_admin_process("generate-secrets", "--key-version", "2")[1]
    assert run_admin_process("generate-secrets", "--mode", "direct_sdk", "--key-version", "2") == (
        2,
        "",
    )


@pytest.mark.parametrize("name", [" ", "a" * 129, "a\nb", f"my tymcp_{'0' * 16}_{'A' * 43}"])
def test_invalid_name_creates_no_user(deployment, name):
    with pytest.raises(UsageError, match="--name"):
        deployment.create_tenant(name)
    assert deployment.run_admin("list-users") == {}


@pytest.mark.parametrize("mode", MODE_NAMES)
def test_generated_secrets_suffice_to_start_each_mode(mode, deployment, monkeypatch, capsys):
    admin.run_command(
        build_parser().parse_args(["admin", "generate-secrets", "--mode", mode]), None
    )
    monkeypatch.setenv("TIANYAN_DATABASE_PATH", str(deployment.database))
    for line in capsys.readouterr().out.splitlines():
        monkeypatch.setenv(*line.split("=", 1))
    identity_mode = build_services(load_settings(), ServerOptions()).mode
    assert type(identity_mode) is load_mode_class(mode) and identity_mode.authenticates_callers
    identity_mode.close()
    if identity_mode.has_many_callers:
        monkeypatch.delenv("TIANYAN_IDENTITY_MODE")
        with pytest.raises(SettingError, match=r"TIANYAN_IDENTITY_MODE.*must be set"):
            serve.run_command(build_parser().parse_args(["--transport", "http"]), load_settings())


def test_files_are_private_and_backup_never_overwrites(deployment, store, tmp_path):
    store.set_credential(deployment.create_tenant()[0], "my-tianyan-key", None)
    backup = tmp_path / "copy"
    link = tmp_path / "link"
    link.symlink_to(tmp_path / "nowhere")
    deployment.run_admin("backup", "--output", backup, "--confirm")
    files = [backup, *tmp_path.glob("tenants.*")]
    assert len(files) == 4 and {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    for target in (backup, link, deployment.database, f"{deployment.database}-journal", "relative"):
        with pytest.raises(UsageError, match="--output"):
            deployment.run_admin("backup", "--output", target, "--confirm")
    backup_bytes = backup.read_bytes()
    report = deployment.run_admin("verify-backup", "--input", backup)
    assert (report["result"], report["tenants"], report["credentials"]) == ("ok", "1", "1")
    assert backup.read_bytes() == backup_bytes

    backup.write_bytes(backup_bytes[: len(backup_bytes) // 2])
    assert deployment.run_admin("verify-backup", "--input", backup, status=1)["result"] == "damaged"
    backup.write_bytes(backup_bytes)
    deployment.variables[KEY_V1_VARIABLE] = generate_tenant_secrets(1)[KEY_V1_VARIABLE]
    assert deployment.run_admin("verify-backup", "--input", backup, status=1)["result"] == "damaged"


def test_backup_is_verified_against_pepper(deployment, capsys):
    tenant = deployment.create_tenant()[0]
    deployment.variables["TIANYAN_API_KEY_PEPPER"] = "another pepper, and one that is long enough"
    assert (
        deployment.run_admin("verify-backup", "--input", deployment.database, status=1)["result"]
        == "damaged"
    )
    assert f"{tenant} was issued under another pepper" in capsys.readouterr().err
    deployment.run_admin("rotate-key", "--tenant-id", tenant, "--confirm")
    assert deployment.run_admin("verify-backup", "--input", deployment.database)["result"] == "ok"


def test_backup_neither_creates_nor_upgrades_database(deployment, tmp_path):
    with pytest.raises(SettingError, match="no database"):
        deployment.run_admin("backup", "--output", tmp_path / "copy", "--confirm")
    with Database(deployment.database, MIGRATIONS[:1]).open_transaction():
        pass
    deployment.run_admin("backup", "--output", tmp_path / "copy", "--confirm")
    assert (
        deployment.run_admin("verify-backup", "--input", tmp_path / "copy")["schema_version"] == "1"
    )


def test_old_encryption_key_can_be_removed_after_reencryption(deployment, store):
    for index in range(3):
        store.set_credential(deployment.create_tenant()[0], f"key-{index}", None)
    deployment.variables |= generate_tenant_secrets(2)
    old_key = deployment.variables.pop(KEY_V1_VARIABLE)
    assert deployment.run_admin("reencrypt", "--confirm", status=1)["reencrypted"] == "0"
    deployment.variables[KEY_V1_VARIABLE] = old_key
    assert deployment.run_admin("reencrypt", "--confirm")["reencrypted"] == "3"
    del deployment.variables[KEY_V1_VARIABLE]
    assert deployment.run_admin("verify-backup", "--input", deployment.database)["result"] == "ok"


def test_migrations_are_atomic_and_reject_newer_schema(deployment):
    with Database(deployment.database, MIGRATIONS[:1]).open_transaction() as connection:
        connection.execute("INSERT INTO tenants VALUES ('t', 'old', 'active', 1, 0, '', '')")
    invalid_database = Database(deployment.database, [*MIGRATIONS, ["not SQL"]])
    with pytest.raises(sqlite3.Error), invalid_database.open_transaction():
        pass
    assert run_query(deployment.database, "SELECT * FROM schema_migrations") == [(1,)]
    assert deployment.run_admin("list-users") == {
        "tenant_id": "t name: old status: active auth_revision: 1"
    }
    assert all(migration in MIGRATIONS for migration in JOURNAL_MIGRATIONS)
    run_query(deployment.database, "INSERT INTO schema_migrations VALUES (99)")
    with pytest.raises(SettingError, match="newer release"):
        deployment.run_admin("list-users")


def test_audit_log_is_bounded_per_event_type(deployment, store, monkeypatch):
    monkeypatch.setattr(tenants, "MAX_AUDIT_EVENTS_PER_TYPE", 10)
    deployment.create_tenant()
    for _ in range(255):
        store.record_audit_event("mcp_auth_failed", "denied")
    event_counts = run_query(
        deployment.database, "SELECT event_type, count(*) FROM audit_events GROUP BY 1"
    )
    assert event_counts == [("mcp_auth_failed", 10), ("tenant_created", 1)]


async def test_database_is_consistent_after_kill_during_writes(deployment):
    keys = [deployment.create_tenant()[1] for _ in range(8)]
    responses = []

    async def put_credentials(http, url, key):
        with suppress(httpx.TransportError):
            while True:
                body = {"sdk_open_id": "k" * 4000}
                responses.append(
                    await http.put(url + ACCOUNT_PATH, headers=make_bearer_header(key), json=body)
                )

    async with (
        deployment.start_server() as (url, process),
        httpx.AsyncClient(trust_env=False) as http,
    ):
        writers = asyncio.gather(*(put_credentials(http, url, key) for key in keys))
        while len(responses) < 100:
            await asyncio.sleep(0.001)
        process.kill()
        await writers
    assert deployment.run_admin("list-users")
    assert (
        deployment.run_admin("verify-backup", "--input", deployment.database)["credentials"] == "8"
    )
    ((revision_count,),) = run_query(
        deployment.database, "SELECT sum(credential_revision) FROM tenants"
    )
    audit_rows = run_query(
        deployment.database, "SELECT 1 FROM audit_events WHERE event_type LIKE 'credential%'"
    )
    assert len(responses) <= revision_count == len(audit_rows)
