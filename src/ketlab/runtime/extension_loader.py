"""Open every extension module's shared library on a thread that never exits.

Tools run in `thread_pool`, but FastMCP and anyio also run our code on threads that expire. Only
the library's load-time initializers move to the pool: a module's init function imports other
modules, and on another thread it would deadlock on the import locks that its importer holds.
"""

import ctypes
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import ModuleType

from ketlab.runtime.thread_pool import submit_job


class _ExtensionLoader(ExtensionFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        flags = getattr(sys, "getdlopenflags", int)()  # Windows has none
        # The import below reports an OSError as an ImportError. RuntimeError means that the
        # interpreter is exiting and starts no more threads.
        with suppress(OSError, RuntimeError):
            submit_job(partial(ctypes.CDLL, self.path, flags)).result()
        return super().create_module(spec)


class _ExtensionFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and type(spec.loader) is ExtensionFileLoader:
            spec.loader = _ExtensionLoader(name, spec.loader.path)
        return spec


_FINDER = _ExtensionFinder()


def install_extension_loader() -> None:
    """Apply to all later imports in this process. It loads no library itself."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _FINDER)
