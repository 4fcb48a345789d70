"""The tenant store. Each change is committed in the same transaction as its audit event."""

import hmac
import secrets
import sqlite3
import uuid
from datetime import UTC, datetime
from typing import Any

from ketlab.errors import SettingError, UsageError
from ketlab.identity.keys import API_KEY_PATTERN, DecryptionError, Keyring, TenantSettings
from ketlab.identity.schema import MIGRATIONS
from ketlab.storage import Database, describe_storage_error

# The limit is per event type, so that a flood of one type cannot evict events of another.
MAX_AUDIT_EVENTS_PER_TYPE = 20_000
_PRUNE_INTERVAL_EVENTS = 256
_SELECT_KEY_RECORD = """
    SELECT k.id, k.tenant_id, k.verification_tag, t.credential_revision, c.ciphertext, c.nonce,
           c.key_version, k.revoked_at IS NULL AND t.status = 'active' AS live
    FROM api_keys k JOIN tenants t ON t.id = k.tenant_id
    LEFT JOIN sdk_credentials c ON c.tenant_id = k.tenant_id WHERE k.id = ?"""
_DELETE_OLD_EVENTS = """
    DELETE FROM audit_events WHERE event_type = ?1 AND id <= (
        SELECT id FROM audit_events WHERE event_type = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)"""


def _get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _insert_audit_event(
    connection: sqlite3.Connection,
    event_type: str,
    outcome: str = "success",
    *,
    tenant_id: str | None = None,
    key_id: str | None = None,
    request_id: str | None = None,
) -> None:
    event_id = connection.execute(
        "INSERT INTO audit_events VALUES (NULL, ?, ?, ?, ?, ?, ?)",
        (_get_timestamp(), tenant_id, key_id, event_type, outcome, request_id),
    ).lastrowid
    if event_id and event_id % _PRUNE_INTERVAL_EVENTS == 0:
        rows = connection.execute("SELECT DISTINCT event_type FROM audit_events").fetchall()
        connection.executemany(
            _DELETE_OLD_EVENTS, [(row["event_type"], MAX_AUDIT_EVENTS_PER_TYPE) for row in rows]
        )


def _increment_revision(connection: sqlite3.Connection, tenant_id: str, column: str) -> sqlite3.Row:
    """Add 1 to the tenant's revision `column`, and return the updated row."""
    update = f"UPDATE tenants SET {column} = {column} + 1, updated_at = ? WHERE id = ?"
    if (
        not tenant_id.isprintable()
        or connection.execute(update, (_get_timestamp(), tenant_id)).rowcount == 0
    ):
        raise UsageError("--tenant-id matches no tenant; run list-users to see the ids")
    query = "SELECT * FROM tenants WHERE id = ?"
    row: sqlite3.Row = connection.execute(query, (tenant_id,)).fetchone()
    return row


def _revoke_active_key(connection: sqlite3.Connection, tenant_id: str) -> str | None:
    """Revoke the tenant's API key and return its id, or None if the tenant has no active key."""
    condition = "tenant_id = ? AND revoked_at IS NULL"
    row = connection.execute(f"SELECT id FROM api_keys WHERE {condition}", (tenant_id,)).fetchone()
    connection.execute(
        f"UPDATE api_keys SET revoked_at = ? WHERE {condition}", (_get_timestamp(), tenant_id)
    )
    return row["id"] if row else None


class TenantStore:
    """Tenants, their hashed API keys, their encrypted Tianyan keys and the audit log."""

    def __init__(self, database: Database, keyring: Keyring) -> None:
        self.database = database
        self.keyring = keyring

    @classmethod
    def from_settings(cls, settings: TenantSettings, *, upgrade: bool = True) -> "TenantStore":
        """Open the store, applying pending migrations unless `upgrade` is False."""
        database = Database(settings.database, MIGRATIONS, use_wal=True, upgrade=upgrade)
        store = cls(database, Keyring(settings))
        try:
            with database.open_transaction():  # the first transaction opens and migrates the file
                return store
        except (OSError, sqlite3.Error) as error:
            raise SettingError(
                settings.get_variable_name("database"),
                f"cannot be opened: {describe_storage_error(error)}",
            ) from None

    def record_audit_event(self, event_type: str, outcome: str, **subject_ids: str | None) -> None:
        """Append an audit event. `subject_ids` may be `tenant_id`, `key_id` and `request_id`."""
        with self.database.open_transaction() as connection:
            _insert_audit_event(connection, event_type, outcome, **subject_ids)

    def find_key_record(self, api_key: str) -> sqlite3.Row | None:
        """Return the key's row joined with its tenant's encrypted Tianyan key, or None if unknown.

        The `live` column is false if the key is revoked or the tenant is disabled.
        """
        match = API_KEY_PATTERN.fullmatch(api_key)
        if match is None:
            return None
        key_hash = self.keyring.hash_api_key(api_key)
        rows = self.database.read_rows(_SELECT_KEY_RECORD, match[1])
        # Compare even if the key id is unknown, so that both cases do the same work.
        stored_hash = rows[0]["verification_tag"] if rows else bytes(32)
        is_hash_equal = hmac.compare_digest(key_hash, stored_hash)
        return rows[0] if rows and is_hash_equal else None

    def record_key_use(self, key_record: sqlite3.Row, request_id: str) -> None:
        """Update the key's `last_used_at`, and audit the successful authentication."""
        with self.database.open_transaction() as connection:
            connection.execute(
                "UPDATE api_keys SET last_used_at = ? WHERE id = ?",
                (_get_timestamp(), key_record["id"]),
            )
            _insert_audit_event(
                connection,
                "mcp_authenticated",
                tenant_id=key_record["tenant_id"],
                key_id=key_record["id"],
                request_id=request_id,
            )

    def _create_api_key(
        self, connection: sqlite3.Connection, tenant_id: str, event_type: str
    ) -> str:
        key_id = secrets.token_hex(8)
        api_key = f"tymcp_{key_id}_{secrets.token_urlsafe(32)}"
        key_hash = self.keyring.hash_api_key(api_key)
        pepper_tag = self.keyring.compute_pepper_tag(key_id)
        connection.execute(
            "INSERT INTO api_keys VALUES (?, ?, ?, ?, NULL, NULL, ?)",
            (key_id, tenant_id, key_hash, _get_timestamp(), pepper_tag),
        )
        _insert_audit_event(connection, event_type, tenant_id=tenant_id, key_id=key_id)
        return api_key

    def create_tenant(self, display_name: str) -> tuple[str, str]:
        """Create a tenant, and return its id and its API key. Only the key's hash is stored."""
        tenant_id = str(uuid.uuid4())
        with self.database.open_transaction() as connection:
            connection.execute(
                "INSERT INTO tenants VALUES (?1, ?2, 'active', 1, 0, ?3, ?3)",
                (tenant_id, display_name, _get_timestamp()),
            )
            return tenant_id, self._create_api_key(connection, tenant_id, "tenant_created")

    def list_tenants(self) -> list[sqlite3.Row]:
        """Return every tenant's row, oldest first."""
        return self.database.read_rows("SELECT * FROM tenants ORDER BY created_at, rowid")

    def set_status(self, tenant_id: str, status: str) -> None:
        """Set the tenant's status to "active" or "disabled"."""
        with self.database.open_transaction() as connection:
            _increment_revision(connection, tenant_id, "auth_revision")
            connection.execute("UPDATE tenants SET status = ? WHERE id = ?", (status, tenant_id))
            _insert_audit_event(connection, "tenant_status_changed", tenant_id=tenant_id)

    def rotate_key(self, tenant_id: str) -> str:
        """Revoke the tenant's API key, and return a new one."""
        with self.database.open_transaction() as connection:
            _increment_revision(connection, tenant_id, "auth_revision")
            _revoke_active_key(connection, tenant_id)
            return self._create_api_key(connection, tenant_id, "api_key_rotated")

    def revoke_key(self, tenant_id: str) -> None:
        """Revoke the tenant's API key without issuing a new one."""
        with self.database.open_transaction() as connection:
            _increment_revision(connection, tenant_id, "auth_revision")
            key_id = _revoke_active_key(connection, tenant_id)
            _insert_audit_event(connection, "api_key_revoked", tenant_id=tenant_id, key_id=key_id)

    def get_credential_status(self, tenant_id: str) -> dict[str, Any]:
        """Return whether the tenant has a stored Tianyan key, and when it was last updated."""
        query = "SELECT updated_at FROM sdk_credentials WHERE tenant_id = ?"
        rows = self.database.read_rows(query, tenant_id)
        return {"configured": bool(rows), "updated_at": rows[0]["updated_at"] if rows else None}

    def set_credential(
        self, tenant_id: str, open_id: str | None, request_id: str | None
    ) -> dict[str, Any]:
        """Store the tenant's Tianyan key, or delete it if `open_id` is None. Return the status."""
        with self.database.open_transaction() as connection:
            tenant_row = _increment_revision(connection, tenant_id, "credential_revision")
            revision = tenant_row["credential_revision"]
            updated_at = tenant_row["updated_at"]
            connection.execute("DELETE FROM sdk_credentials WHERE tenant_id = ?", (tenant_id,))
            if open_id is not None:
                encrypted = self.keyring.encrypt_credential(tenant_id, open_id)
                connection.execute(
                    "INSERT INTO sdk_credentials VALUES (?, ?, ?, ?, ?, ?)",
                    (tenant_id, *encrypted, revision, updated_at),
                )
            event_type = "credential_deleted" if open_id is None else "credential_updated"
            _insert_audit_event(connection, event_type, tenant_id=tenant_id, request_id=request_id)
        return {
            "configured": open_id is not None,
            "credential_revision": revision,
            "updated_at": updated_at,
        }

    def reencrypt_credentials(self) -> tuple[int, list[str]]:
        """Re-encrypt every Tianyan key that is not at the current key version.

        Return the number re-encrypted, and the ids of the tenants whose keys cannot be decrypted.
        """
        reencrypted_count = 0
        failed_tenant_ids = []
        update = (
            "UPDATE sdk_credentials SET ciphertext = ?, nonce = ?, key_version = ? "
            "WHERE tenant_id = ?"
        )
        with self.database.open_transaction() as connection:
            for row in connection.execute("SELECT * FROM sdk_credentials").fetchall():
                tenant_id = row["tenant_id"]
                try:
                    open_id = self.keyring.decrypt_credential(row)
                except DecryptionError:
                    failed_tenant_ids.append(tenant_id)
                    continue
                if row["key_version"] != self.keyring.current_version:
                    encrypted = self.keyring.encrypt_credential(tenant_id, open_id)
                    connection.execute(update, (*encrypted, tenant_id))
                    _insert_audit_event(connection, "credential_reencrypted", tenant_id=tenant_id)
                    reencrypted_count += 1
        return reencrypted_count, failed_tenant_ids
