"""Back up a tenant database while it is in use, and verify a backup without modifying it."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from ketlab.errors import UsageError
from ketlab.identity.keys import DecryptionError, Keyring
from ketlab.identity.schema import MIGRATIONS
from ketlab.identity.tenants import TenantStore
from ketlab.storage import NEWER_VERSION_MESSAGE, describe_storage_error, get_schema_version

_DATABASE_FILE_SUFFIXES = ("", "-wal", "-shm", "-journal")
# Maps each reported count to its FROM clause, which starts with the table name.
_COUNTED_ROW_SETS = {
    "tenants": "tenants",
    "disabled_tenants": "tenants WHERE status = 'disabled'",
    "live_keys": "api_keys WHERE revoked_at IS NULL",
    "revoked_keys": "api_keys WHERE revoked_at IS NOT NULL",
    "credentials": "sdk_credentials",
    "audit_events": "audit_events",
    "submissions": "submissions",
}


def create_backup(store: TenantStore, output_path: Path) -> None:
    """Copy the database to `output_path`, which must be absolute and must not exist."""
    if not output_path.is_absolute():
        raise UsageError("--output must be an absolute path")
    database_path = store.database.path
    assert database_path is not None
    database_files = [
        Path(f"{database_path.resolve()}{suffix}") for suffix in _DATABASE_FILE_SUFFIXES
    ]
    if Path(os.path.realpath(output_path)) in database_files:
        raise UsageError("--output must not be the database or its -wal, -shm or -journal file")
    try:  # O_EXCL also rejects a symbolic link, even a dangling one
        os.close(os.open(output_path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except OSError as error:
        raise UsageError(f"--output must be a new file: {describe_storage_error(error)}") from None
    try:
        store.database.copy_to(output_path)
        store.record_audit_event("backup_created", "success")
    except BaseException:
        output_path.unlink()
        raise


def _find_integrity_errors(connection: sqlite3.Connection) -> list[str]:
    errors = [row[0] for row in connection.execute("PRAGMA integrity_check") if row[0] != "ok"]
    for row in connection.execute("PRAGMA foreign_key_check"):
        errors.append(f"a row of table {row[0]} violates a foreign key constraint")
    return errors


def _find_decryption_errors(connection: sqlite3.Connection, keyring: Keyring) -> list[str]:
    errors = []
    for row in connection.execute("SELECT * FROM sdk_credentials"):
        try:
            keyring.decrypt_credential(row)
        except DecryptionError:
            errors.append(
                f"the Tianyan key of tenant {row['tenant_id']} cannot be decrypted (encryption "
                f"key version {row['key_version']})"
            )
    return errors


def _find_pepper_mismatches(connection: sqlite3.Connection, keyring: Keyring) -> list[str]:
    errors = []
    for row in connection.execute("SELECT * FROM api_keys WHERE revoked_at IS NULL"):
        pepper_tag = dict(row).get("pepper_tag")  # None for a key issued before schema version 3
        if pepper_tag not in (None, keyring.compute_pepper_tag(row["id"])):
            errors.append(
                f"the API key of tenant {row['tenant_id']} was issued under another pepper"
            )
    return errors


def verify_backup(path: Path, keyring: Keyring) -> tuple[dict[str, int], list[str]]:
    """Return the backup's schema version and row counts, and a message for each error found."""
    if not path.is_file():
        raise UsageError("--input must be an existing file")
    summary: dict[str, int] = {}
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            connection.row_factory = sqlite3.Row
            errors = _find_integrity_errors(connection)
            version = get_schema_version(connection)
            summary["schema_version"] = version
            if version > len(MIGRATIONS):
                return summary, [*errors, NEWER_VERSION_MESSAGE]
            tables = {row[0] for row in connection.execute("SELECT name FROM sqlite_master")}
            for name, from_clause in _COUNTED_ROW_SETS.items():
                table = from_clause.split()[0]
                if version == len(MIGRATIONS) or table in tables:  # older schemas lack some tables
                    query = f"SELECT count(*) FROM {from_clause}"
                    summary[name] = connection.execute(query).fetchone()[0]
            errors += _find_decryption_errors(connection, keyring)
            errors += _find_pepper_mismatches(connection, keyring)
            return summary, errors
    except sqlite3.Error as error:
        return summary, [f"the backup cannot be read: {error}"]
