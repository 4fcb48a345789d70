"""An owner-only SQLite file with numbered migrations, safe across threads and processes."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

_BUSY_TIMEOUT_SECONDS = 5
NEWER_VERSION_MESSAGE = "the database was written by a newer release of Ketlab"


def describe_storage_error(error: OSError | sqlite3.Error) -> str:
    """Return the error's message without the file path, which may be a setting's value."""
    return str(error.strerror if isinstance(error, OSError) else error)


def get_schema_version(connection: sqlite3.Connection) -> int:
    """Return the number of the last applied migration, or 0 if none has been applied."""
    query = "SELECT coalesce(max(version), 0) FROM schema_migrations"
    return int(connection.execute(query).fetchone()[0])


class Database:
    """A SQLite database that is opened and migrated by its first transaction."""

    def __init__(
        self,
        path: Path | None,
        migrations: Sequence[Sequence[str]],
        *,
        use_wal: bool = False,
        upgrade: bool = True,
    ) -> None:
        """Configure the database without opening it.

        Args:
            path: The database file, or None for an in-memory database.
            migrations: `migrations[k]` holds the statements that produce schema version k + 1.
            use_wal: Use a write-ahead log, so reads can run during a write. Requires a local disk.
            upgrade: If False, leave an older schema at its current version.
        """
        self.path = path
        self._migrations = migrations
        self._use_wal = use_wal
        self._upgrade = upgrade
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._writer_lock = threading.Lock()
        self._reader_lock = threading.Lock()

    def _create_connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self.path or ":memory:",
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        connection.row_factory = sqlite3.Row
        return connection

    def _apply_migrations(self, connection: sqlite3.Connection) -> None:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.execute(
                "CREATE TABLE IF NOT EXISTS schema_migrations (version INTEGER PRIMARY KEY)"
            )
            current_version = get_schema_version(connection)
            if current_version > len(self._migrations):
                raise sqlite3.DatabaseError(NEWER_VERSION_MESSAGE)
            pending_migrations = self._migrations[current_version:] if self._upgrade else ()
            for version, statements in enumerate(pending_migrations, current_version + 1):
                for statement in statements:
                    connection.execute(statement)
                connection.execute("INSERT INTO schema_migrations VALUES (?)", (version,))

    def _open_writer(self) -> sqlite3.Connection:
        if self.path is not None:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Never touch an existing file: closing any descriptor of it drops SQLite's locks.
            if not self.path.exists():
                self.path.touch(mode=0o600)
            elif self.path.is_file() and self.path.stat().st_mode & 0o077:
                self.path.chmod(0o600)  # a file restored with cp may be readable by others
        connection = self._create_connection()
        try:
            connection.execute("PRAGMA synchronous = EXTRA")  # commits survive a power failure
            connection.execute("PRAGMA fullfsync = ON")  # the same guarantee on macOS
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA secure_delete = ON")  # deleted rows are overwritten
            self._apply_migrations(connection)
            if self._use_wal:
                connection.execute("PRAGMA journal_mode = WAL")
        except BaseException:
            connection.close()
            raise
        return connection

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that holds the write lock, and commit when the block exits."""
        with self._writer_lock:
            self._writer = self._writer or self._open_writer()
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                yield self._writer

    def read_rows(self, query: str, *parameters: object) -> list[sqlite3.Row]:
        """Run `query` without waiting for writers. Requires an open database with `use_wal`."""
        with self._reader_lock:
            self._reader = self._reader or self._create_connection()
            return self._reader.execute(query, parameters).fetchall()

    def close(self) -> None:
        """Close the connections. The last process to close checkpoints the write-ahead log."""
        with self._writer_lock, self._reader_lock:
            for connection in (self._reader, self._writer):
                if connection is not None:
                    connection.close()
            self._reader = None
            self._writer = None

    def copy_to(self, target: Path) -> None:
        """Write a consistent snapshot of the database to the single file `target`."""
        with (
            closing(self._create_connection()) as source,
            closing(sqlite3.connect(target)) as snapshot,
        ):
            source.backup(snapshot)
            snapshot.execute("PRAGMA journal_mode = DELETE")
