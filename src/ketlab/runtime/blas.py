"""Limit the OpenBLAS of NumPy and of scipy to one thread for small dense operations.

Its threads spin while they wait for one another. When other runs occupy the cores, diagonalizing a
512 x 512 matrix takes ten times as long on two threads as on one.

threadpoolctl is not used: it scans the loaded libraries through a Python callback while it holds a
lock of the dynamic loader, which another thread's import can wait for while it holds the GIL.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module

_lock = threading.Lock()
_user_count = 0  # the thread count is process-wide, so the last user restores it


@cache
def _load_openblas() -> tuple[ctypes.CDLL, int] | None:
    """Return the library and its default thread count, or None if NumPy uses another BLAS."""
    with suppress(OSError, AttributeError):
        library = ctypes.CDLL(import_module("numpy.linalg._umath_linalg").__file__)
        return library, library.scipy_openblas_get_num_threads64_()
    return None


def _update_user_count(change: int) -> None:
    global _user_count
    with _lock:
        _user_count += change
        if openblas := _load_openblas():
            library, default_count = openblas
            library.scipy_openblas_set_num_threads64_(1 if _user_count else default_count)


@contextmanager
def limit_blas_threads(*, enabled: bool = True) -> Iterator[None]:
    """Use one OpenBLAS thread during the block, if `enabled`."""
    _update_user_count(int(enabled))
    try:
        yield
    finally:
        _update_user_count(-int(enabled))


@cache
def disable_scipy_blas_threads() -> bool:
    """Limit scipy's OpenBLAS to one thread for good. Return False if scipy uses another BLAS.

    Ketlab passes no large dense matrix to scipy, and waking every thread for each small solve in
    L-BFGS can take many times as long as the energy evaluation.
    """
    with suppress(OSError, AttributeError):
        library = ctypes.CDLL(import_module("scipy.linalg.cython_blas").__file__)
        library.scipy_openblas_set_num_threads(1)
        return True
    return False
