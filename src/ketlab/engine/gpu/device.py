"""Exclusive use of the GPU, its memory, and kernel launches."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numba import cuda

from ketlab.engine.gpu.geometry import DeviceGeometry
from ketlab.engine.gpu.intrinsics import IS_SIMULATED
from ketlab.errors import SdkUnavailableError, ServerBusyError
from ketlab.runtime.admission import POLL_SECONDS
from ketlab.runtime.context import ExecutionContext, format_bytes

DeviceArray: TypeAlias = Any

_WORKSPACE_BYTES = 1 << 28  # for a run's records, tables and outputs, besides its state
_THREADS_PER_BLOCK = 1 if IS_SIMULATED else 256
_MAX_BLOCKS = 1 if IS_SIMULATED else 1 << 14
_DRIVER_MODULES = ("cuda.", "numba.cuda.cudadrv.")
_device_lock = threading.RLock()

# A state of few tiles cannot fill the GPU.
warnings.filterwarnings("ignore", "(?s).*Grid size .* under-utilization")


@contextmanager
def _translate_driver_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(_DRIVER_MODULES):
            raise
        cause = str(error).strip()[:200].partition("\n")[0]
        raise SdkUnavailableError(f"The GPU failed: {cause}. Use device 'cpu'.") from error


@contextmanager
def lock_device(context: ExecutionContext) -> Iterator[None]:
    """Wait until no other call uses the GPU. A driver's error becomes SdkUnavailableError."""
    while not _device_lock.acquire(timeout=POLL_SECONDS):
        context.check_deadline()
    try:
        with _translate_driver_errors():
            yield
    finally:
        _device_lock.release()


def get_capacity_bytes() -> float:
    """Return the size of the largest state that the GPU holds when nothing else uses it."""
    with _translate_driver_errors():
        return float(cuda.current_context().get_memory_info().total - _WORKSPACE_BYTES)


@contextmanager
def allocate_state(
    geometry: DeviceGeometry, n_bits: int, context: ExecutionContext
) -> Iterator[DeviceArray]:
    """Lock the GPU, and yield an uninitialized state that is freed after the `with` statement."""
    real_count = 2 << geometry.pad_bits(n_bits)
    required_bytes = real_count * np.dtype(geometry.dtype).itemsize + _WORKSPACE_BYTES
    with lock_device(context):
        free_bytes = cuda.current_context().get_memory_info().free
        if required_bytes > free_bytes:
            raise ServerBusyError(
                f"The run needs {format_bytes(required_bytes)} on the GPU, which has "
                f"{format_bytes(free_bytes)} free. Retry later, or use fewer wires."
            )
        state = cuda.device_array(real_count, geometry.dtype)
        try:
            yield state
        finally:
            if not IS_SIMULATED:
                # numba would defer the release, and a traceback may still reference the array.
                state.gpu_data.free()
                cuda.current_context().memory_manager.deallocations.clear()


def launch_kernel(kernel: Any, thread_count: int, *arguments: Any) -> None:
    """Start `kernel`, which strides over its grid, with at most about `thread_count` threads."""
    block_count = min(-(-thread_count // _THREADS_PER_BLOCK), _MAX_BLOCKS)
    if block_count:
        kernel[block_count, _THREADS_PER_BLOCK](*arguments)


def wait_for_device(context: ExecutionContext) -> None:
    """Wait for the started kernels, and raise if the call was cancelled or is past its deadline."""
    cuda.synchronize()
    context.check_deadline()
