"""The device operations that numba's CUDA simulator lacks, each with its simulated equivalent."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import cuda

F = TypeVar("F", bound=Callable[..., Any])

IS_SIMULATED = bool(cuda.config.ENABLE_CUDASIM)
WARP_SIZE = 1 if IS_SIMULATED else 32  # the simulator's threads cannot exchange registers
PAIR_ALIGNMENT = None if IS_SIMULATED else 16  # in bytes, for `load_pair` and `store_pair`


def jit_device_kernel(function: Callable[..., None], max_registers: int | None = None) -> Any:
    """Compile `function` as a kernel, on its first launch with each set of argument types."""
    return cuda.jit(function, **({} if IS_SIMULATED else {"max_registers": max_registers}))


def jit_device_function(function: F) -> F:
    """Inline `function` into the kernels that call it, so that its arrays stay in registers."""
    return function if IS_SIMULATED else cast(F, cuda.jit(device=True, forceinline=True)(function))


def load_pair(array: Any, index: int) -> tuple[Any, Any]:
    """Return the real and imaginary parts of element `index`, with one aligned vector load."""
    return array[2 * index], array[2 * index + 1]


def store_pair(array: Any, index: int, re: Any, im: Any) -> None:
    """Write the real and imaginary parts of element `index`, with one aligned vector store."""
    array[2 * index] = re
    array[2 * index + 1] = im


def compute_parity(mask: int) -> int:
    """Return the parity of the non-negative `mask`."""
    return int(mask).bit_count() & 1


def _get_pair_pointer(context: Any, builder: Any, array_type: Any, args: Any) -> Any:
    data = context.make_array(array_type)(context, builder, args[0]).data
    pair_type = ir.VectorType(context.get_data_type(array_type.dtype), 2)
    return builder.gep(builder.bitcast(data, pair_type.as_pointer()), [args[1]], inbounds=True)


def _define_load_pair(_typing_context: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _get_pair_pointer(context, builder, array, args)
        pair = builder.load(pointer, align=array.dtype.bitwidth // 4)
        parts = [builder.extract_element(pair, ir.IntType(32)(k)) for k in range(2)]
        return context.make_tuple(builder, signature.return_type, parts)

    return cuda.types.UniTuple(array.dtype, 2)(array, cuda.types.int64), generate_code


def _define_store_pair(_typing_context: Any, array: Any, index: Any, re: Any, im: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer = _get_pair_pointer(context, builder, array, args)
        pair = ir.Constant(pointer.type.pointee, ir.Undefined)
        for k in range(2):
            pair = builder.insert_element(pair, args[2 + k], ir.IntType(32)(k))
        builder.store(pair, pointer, align=array.dtype.bitwidth // 4)
        return context.get_dummy_value()

    return cuda.types.none(array, cuda.types.int64, array.dtype, array.dtype), generate_code


def _compute_device_parity(mask: int) -> Any:
    # Fold to 32 bits first, because a population count has a low throughput.
    return cuda.popc(cuda.types.uint32(mask ^ (mask >> 32))) & 1


if not IS_SIMULATED:
    from numba.cuda.extending import intrinsic

    load_pair = intrinsic(_define_load_pair)
    store_pair = intrinsic(_define_store_pair)
    compute_parity = jit_device_function(_compute_device_parity)


@jit_device_function
def sum_over_warp(value: float) -> float:
    """Return the sum of `value` over the warp, all of whose threads must call this."""
    distance = WARP_SIZE >> 1
    while distance:
        value += cuda.shfl_xor_sync(-1, value, distance)
        distance >>= 1
    return value
