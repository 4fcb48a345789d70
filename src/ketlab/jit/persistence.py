"""Save and load compiled kernels, in place of numba's own disk cache.

numba's cache links the machine code that it reads without verifying it, raises on a damaged index
or a full disk, and ignores a read-only directory. This one has a checksummed file for each
signature and no shared index, so that concurrent writers cannot conflict.
"""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from ketlab.jit.cache import read_entry, write_entry

# The entries that this process has requested. `ketlab warm` lists them in a group's index.
requested_entries: set[str] = set()


class KernelCache(NullCache):  # type: ignore[misc]
    """The cache that a numba dispatcher calls before and after it compiles `function`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._module = function.__module__
        self._name = function.__qualname__

    def _get_entry_name(self, argument_types: Sequence[Any], codegen: Any) -> str:
        key = (self._module, [*map(str, argument_types)], codegen.magic_tuple())
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return f"{self._module.rpartition('.')[2]}.{self._name}-{digest}.nbc"

    def load_overload(self, sig: Sequence[Any], target_context: Any) -> Any:
        """Return the cached compilation for the signature `sig`, or None if there is none."""
        target_context.refresh()
        name = self._get_entry_name(sig, target_context.codegen())
        requested_entries.add(name)
        if (payload := read_entry(name)) is None:
            return None
        return CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, sig: Sequence[Any], cres: Any) -> None:
        """Store the compilation `cres` for the signature `sig`."""
        if cres.library.has_dynamic_globals:  # the code holds addresses valid only in this process
            return
        with suppress(OSError):  # the kernel is in memory; the next process compiles it again
            write_entry(self._get_entry_name(sig, cres.codegen), dumps(cres._reduce()))
