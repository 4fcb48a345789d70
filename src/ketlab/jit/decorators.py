"""The decorators that compile kernels, the target CPU's parameters, and bit intrinsics."""

import platform
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

from ketlab.jit.persistence import KernelCache

F = TypeVar("F", bound=Callable[..., Any])
IntArray: TypeAlias = NDArray[np.int64]
DoubleArray: TypeAlias = NDArray[np.float64]
BoolArray: TypeAlias = NDArray[np.bool_]
RealArray: TypeAlias = NDArray[Any]  # float32 or float64

_numba_config: Any = numba.config

FEATURES = set(
    (
        get_host_cpu_features()
        if _numba_config.CPU_FEATURES is None
        else _numba_config.CPU_FEATURES
    ).split(",")
)
VECTOR_BYTES = 64 if "+avx512f" in FEATURES else 32 if "+avx2" in FEATURES else 16
# 64-bit ARM always has 32 vector registers, though LLVM lists its features on only some systems.
_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
# The number k of cross-block x masks that a row applies with one load and store of each amplitude.
# Their 2^k blocks, of two vectors each, must fit in the vector registers.
MAX_CROSS_BLOCK_SLOTS = 3 if _IS_ARM or "+avx512f" in FEATURES else 2


def jit_kernel(function: F) -> F:
    """Compile `function` as an entry point, which is cached on disk and runs without the GIL."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher: Any = numba.njit(function, **options)
    dispatcher._cache = KernelCache(function)
    return cast(F, dispatcher)


def jit_helper(function: F) -> F:
    """Make `function` callable from kernels, with no Python wrapper and no reference counts.

    `njit` would compile the function again for each constant that a caller passes.
    """
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
    return cast(F, register_jitable(**options)(function))


def _create_bit_intrinsic(emit: Callable[[Any, Any], Any]) -> Callable[[Any], int]:
    """Return an int64 -> int64 intrinsic whose LLVM code is `emit(builder, value)`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return emit(builder, args[0])

    def resolve_signature(_context: Any, _value: Any) -> Any:
        return numba.int64(numba.int64), generate_code

    return cast(Callable[[Any], int], intrinsic(resolve_signature))


_ZERO_IS_DEFINED = ir.IntType(1)(0)  # the is_zero_poison argument of LLVM's cttz and ctlz
get_parity = _create_bit_intrinsic(
    lambda builder, value: builder.and_(builder.ctpop(value), value.type(1))
)
count_trailing_zeros = _create_bit_intrinsic(
    lambda builder, value: builder.cttz(value, _ZERO_IS_DEFINED)
)
get_bit_length = _create_bit_intrinsic(
    lambda builder, value: builder.sub(value.type(64), builder.ctlz(value, _ZERO_IS_DEFINED))
)
