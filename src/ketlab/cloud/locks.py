"""Named locks for the processes that share a journal. A lock is released if its holder dies."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_GUARD_TIMEOUT_SECONDS = 0.05


def _create_file_lock(path: Path) -> BaseFileLock:
    return FileLock(path, mode=0o600, thread_local=False)


class NamedLock:
    """An empty file beside `database_path`, which exists while the lock is held.

    A guard lock serializes opening and deleting such files. Without it, one process could lock a
    deleted file while another locks its replacement.
    """

    def __init__(self, database_path: Path, name: Sequence[str]) -> None:
        digest = hashlib.sha256(json.dumps(name).encode()).hexdigest()[:32]
        base_path = database_path.resolve()
        self._path = Path(f"{base_path}.{digest}.lock")
        self._lock = _create_file_lock(self._path)
        self._guard_lock = _create_file_lock(Path(f"{base_path}.lock"))

    def try_acquire(self) -> bool:
        """Return True if acquired. Never blocks, so it suits the event loop. May raise OSError."""
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with self._guard_lock.acquire(blocking=False):
                self._lock.acquire(blocking=False)
        except Timeout:
            return False
        return True

    def release_lock(self) -> None:
        """Release the lock and delete its file."""
        # A file that cannot be deleted now is deleted by the lock's next holder.
        with (
            suppress(OSError),
            self._guard_lock.acquire(_GUARD_TIMEOUT_SECONDS, poll_interval=0.001),
        ):
            self._lock.release()
            self._path.unlink(missing_ok=True)
        self._lock.release()
