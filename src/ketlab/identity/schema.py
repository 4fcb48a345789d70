"""Migrations of the tenant database. Append new entries; never edit an existing one."""

from ketlab.cloud.journal import MIGRATIONS as JOURNAL_MIGRATIONS

MIGRATIONS = [
    [
        """CREATE TABLE tenants (
            id TEXT PRIMARY KEY,
            display_name TEXT NOT NULL,
            status TEXT NOT NULL CHECK (status IN ('active', 'disabled')),
            auth_revision INTEGER NOT NULL,
            credential_revision INTEGER NOT NULL,
            created_at TEXT NOT NULL,
            updated_at TEXT NOT NULL
        )""",
        """CREATE TABLE api_keys (
            id TEXT PRIMARY KEY,
            tenant_id TEXT NOT NULL REFERENCES tenants,
            verification_tag BLOB NOT NULL,
            created_at TEXT NOT NULL,
            last_used_at TEXT,
            revoked_at TEXT
        )""",
        "CREATE UNIQUE INDEX one_live_key ON api_keys (tenant_id) WHERE revoked_at IS NULL",
        """CREATE TABLE sdk_credentials (
            tenant_id TEXT PRIMARY KEY REFERENCES tenants,
            ciphertext BLOB NOT NULL,
            nonce BLOB NOT NULL,
            key_version INTEGER NOT NULL,
            credential_revision INTEGER NOT NULL,
            updated_at TEXT NOT NULL
        )""",
        """CREATE TABLE audit_events (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            occurred_at TEXT NOT NULL,
            tenant_id TEXT,
            key_id TEXT,
            event_type TEXT NOT NULL,
            outcome TEXT NOT NULL,
            request_id TEXT
        )""",
        "CREATE INDEX audit_by_type ON audit_events (event_type, id)",
    ],
    JOURNAL_MIGRATIONS[0],
    ["ALTER TABLE api_keys ADD COLUMN pepper_tag BLOB"],
    JOURNAL_MIGRATIONS[1],
]
