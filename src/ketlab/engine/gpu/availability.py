"""Find out whether the GPU engine can run, without loading it on a server that lacks it."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec


@cache
def has_gpu_engine() -> bool:
    """Return True if numba-cuda loads, and finds a GPU and its compiler."""
    if find_spec("numba_cuda") is None:
        return False
    try:
        from numba import cuda

        import_module("numba.cuda.np.arrayobj")  # raises AttributeError with numpy 2.5
    except (ImportError, AttributeError):
        return False
    return bool(cuda.is_available())
