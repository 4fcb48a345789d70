"""Arrays for the kernels. Page faults can cost as much as a run, so small arrays are reused."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import DTypeLike

from ketlab.jit.decorators import RealArray

_ALIGNMENT_BYTES = 64
_MAX_POOLED_BYTES = 1 << 26  # a larger state is freed as soon as its call ends
_buffer_pool: deque[RealArray] = deque(maxlen=1)


def allocate_aligned(count: int, dtype: DTypeLike) -> RealArray:
    """Return an uninitialized array of `count` elements that starts on a cache line."""
    byte_count = count * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
    padding = -buffer.ctypes.data % _ALIGNMENT_BYTES
    return buffer[padding : padding + byte_count].view(dtype)


@contextmanager
def acquire_buffer(count: int, dtype: DTypeLike) -> Iterator[RealArray]:
    """Yield an aligned, uninitialized array, which must not be used after the `with` statement."""
    byte_count = count * np.dtype(dtype).itemsize
    buffer = np.empty(0, np.uint8)
    with suppress(IndexError):
        buffer = _buffer_pool.pop()
    if len(buffer) < byte_count:
        buffer = allocate_aligned(byte_count, np.uint8)
    yield buffer[:byte_count].view(dtype)
    if len(buffer) <= _MAX_POOLED_BYTES:
        _buffer_pool.append(buffer)


class _ScratchArrays(threading.local):
    """Each thread's scratch arrays, by name and dtype."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[str, DTypeLike], RealArray] = {}

    def get_array(self, name: str, count: int, dtype: DTypeLike) -> RealArray:
        """Return `count` uninitialized elements of this thread's array `name`."""
        array = self._arrays.get((name, dtype))
        if array is None or len(array) < count:
            array = allocate_aligned(count, dtype)
            self._arrays[name, dtype] = array
        return array[:count]


scratch_arrays = _ScratchArrays()
