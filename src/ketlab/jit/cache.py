"""The files of the kernel cache: their directories, and checksummed reads and atomic writes."""

import hashlib
import os
import secrets
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from ketlab.settings import load_settings

# A server sets this environment variable to a temporary directory for its child processes. Entries
# are written there when the cache directory is full or read-only.
FALLBACK_VARIABLE = "_KETLAB_FALLBACK_CACHE_DIR"
LOCK_NAME = "lock"
# Every file whose code or constants numba compiles into a kernel, relative to the package.
SOURCE_PATTERNS = (
    "jit/decorators.py",
    "jit/simd.py",
    "engine/dense/kernels/*.py",
    "compiler/routing/beam_kernel.py",
    "compiler/routing/dependencies.py",
)
_NUMBA_VARIABLES = ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT", "BOUNDSCHECK")
_CHECKSUM_BYTES = 4


def list_kernel_sources(package_directory: Path) -> list[Path]:
    """Return the sorted paths under `package_directory` that match SOURCE_PATTERNS."""
    return sorted(path for pattern in SOURCE_PATTERNS for path in package_directory.glob(pattern))


def compute_cache_key(package_directory: Path) -> str:
    """Return a hash of the kernel sources, the Python and numba versions and numba's options.

    Paths and modification times are excluded, so that a copied installation keeps its cache.
    """
    options = [os.environ.get(f"NUMBA_{name}") for name in _NUMBA_VARIABLES]
    digest = hashlib.sha256(f"{sys.version} {version('numba')} {options}".encode())
    for source in list_kernel_sources(package_directory):
        digest.update(source.name.encode() + source.read_bytes())
    return digest.hexdigest()[:16]


@cache
def get_cache_directory() -> Path:
    """Return the cache directory for this installation's cache key."""
    cache_key = compute_cache_key(Path(__file__).parents[1])
    return load_settings().cache_dir / f"kernels-{cache_key}"


def _get_directories() -> list[Path]:
    """Return the cache directory, followed by the fallback directory if one is set."""
    directories = [get_cache_directory()]
    if fallback_directory := os.environ.get(FALLBACK_VARIABLE):
        directories.append(Path(fallback_directory))
    return directories


def _compute_checksum(name: str, payload: bytes) -> bytes:
    """Return a CRC: every start verifies the whole cache, and only against accidental damage."""
    return zlib.crc32(payload, zlib.crc32(os.fsencode(name))).to_bytes(_CHECKSUM_BYTES)


def _read_verified(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum = content[:_CHECKSUM_BYTES]
    payload = content[_CHECKSUM_BYTES:]
    return payload if checksum == _compute_checksum(path.name, payload) else None


def read_copies(name: str) -> Iterator[bytes]:
    """Yield the payload of each intact copy of the entry `name`."""
    for directory in _get_directories():
        if (payload := _read_verified(directory / name)) is not None:
            yield payload


def read_entry(name: str) -> bytes | None:
    """Return the payload of the entry `name`, or None if it is missing or damaged."""
    return next(read_copies(name), None)


def _write_atomically(path: Path, payload: bytes) -> None:
    temporary_path = path.with_name(f"{secrets.token_hex(8)}.tmp")
    try:
        temporary_path.write_bytes(_compute_checksum(path.name, payload) + payload)
        temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_entry(name: str, payload: bytes) -> None:
    """Store the entry `name`. Raises OSError if neither directory is writable."""
    directory, *fallback_directories = _get_directories()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        _write_atomically(directory / name, payload)
    except OSError:
        if not fallback_directories:
            raise
        # The fallback directory is never created here, because the server that owns it removes it.
        _write_atomically(fallback_directories[0] / name, payload)


def remove_damaged_entries() -> None:
    """Delete the files that fail their checksum, including a killed process's temporary files."""
    with suppress(OSError):
        for path in list(get_cache_directory().iterdir()):
            if path.name != LOCK_NAME and _read_verified(path) is None:
                with suppress(OSError):
                    path.unlink()
