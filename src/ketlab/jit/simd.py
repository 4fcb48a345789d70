"""Write SIMD code as ordinary Python.

A function marked `@trace_intrinsic` runs once, at compile time, on traced values whose operators
emit LLVM instructions. Its Python loops therefore unroll and its lists live in registers, while
`emit_loop` emits a loop that runs in the kernel. The same source serves every precision and vector
width. A lane is one element of a vector.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ketlab.jit.decorators import VECTOR_BYTES

_I64 = ir.IntType(64)
_I32 = ir.IntType(32)
_CACHE_LINE_BYTES = 64
_FMA_FLAGS = ("contract",)  # allows LLVM to fuse a multiplication and an addition
# x86 can permute the 32-bit words of a vector by a run-time index in one instruction.
_X86_PERMUTE_INTRINSICS = {64: "llvm.x86.avx512.permvar.sf.512", 32: "llvm.x86.avx2.permps"}
_PERMUTE_INTRINSIC = _X86_PERMUTE_INTRINSICS.get(VECTOR_BYTES)


@dataclass
class TracedValue:
    """An LLVM value, with the builder that emits operations on it."""

    builder: Any
    llvm: Any


class TracedInt(TracedValue):
    """A 64-bit integer."""

    def _emit_binary(self, instruction: str, other: TracedInt | int) -> TracedInt:
        operand = other.llvm if isinstance(other, TracedInt) else _I64(other)
        return TracedInt(self.builder, getattr(self.builder, instruction)(self.llvm, operand))

    def __add__(self, other: TracedInt | int) -> TracedInt:
        return self._emit_binary("add", other)

    def __mul__(self, other: TracedInt | int) -> TracedInt:
        return self._emit_binary("mul", other)

    def __xor__(self, other: TracedInt | int) -> TracedInt:
        return self._emit_binary("xor", other)

    def __and__(self, other: TracedInt | int) -> TracedInt:
        return self._emit_binary("and_", other)

    def __rshift__(self, other: TracedInt | int) -> TracedInt:
        return self._emit_binary("lshr", other)

    def to_power_of_two(self) -> TracedInt:
        """Return 1 << self."""
        return TracedInt(self.builder, self.builder.shl(_I64(1), self.llvm))

    def count_trailing_zeros(self) -> TracedInt:
        """Return the position of the lowest set bit, or 64 if the value is 0."""
        return TracedInt(self.builder, self.builder.cttz(self.llvm, ir.IntType(1)(0)))

    def get_parity(self) -> TracedInt:
        """Return the number of set bits, modulo 2."""
        return TracedInt(self.builder, self.builder.ctpop(self.llvm)) & 1

    def _is_nonzero(self) -> Any:
        return self.builder.icmp_unsigned("!=", self.llvm, _I64(0))

    def select_vector(self, if_nonzero: TracedVector, if_zero: TracedVector) -> TracedVector:
        """Return one of the two vectors, depending on this value at run time."""
        selected = self.builder.select(self._is_nonzero(), if_nonzero.llvm, if_zero.llvm)
        return TracedVector(self.builder, selected)

    def emit_if(self) -> Any:
        """Return a context manager for the code that runs if this value is non-zero."""
        return self.builder.if_then(self._is_nonzero())

    def emit_if_else(self) -> Any:
        """Return a context manager that yields two more: the non-zero and the zero branch."""
        return self.builder.if_else(self._is_nonzero())


def _broadcast_scalar(builder: Any, scalar: Any, lane_count: int) -> Any:
    undefined = ir.VectorType(scalar.type, lane_count)(ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, _I32(0))
    return builder.shuffle_vector(first_lane, undefined, ir.VectorType(_I32, lane_count)(None))


class TracedVector(TracedValue):
    """A vector of floating-point numbers."""

    def __add__(self, other: TracedVector) -> TracedVector:
        result = self.builder.fadd(self.llvm, other.llvm, flags=_FMA_FLAGS)
        return TracedVector(self.builder, result)

    def __sub__(self, other: TracedVector) -> TracedVector:
        result = self.builder.fsub(self.llvm, other.llvm, flags=_FMA_FLAGS)
        return TracedVector(self.builder, result)

    def __mul__(self, other: TracedVector) -> TracedVector:
        result = self.builder.fmul(self.llvm, other.llvm, flags=_FMA_FLAGS)
        return TracedVector(self.builder, result)

    def to_precision(self, element_type: Any) -> TracedVector:
        """Return the same lanes as `element_type`, which is LLVM's float or double."""
        convert = self.builder.fpext if element_type == ir.DoubleType() else self.builder.fptrunc
        vector_type = ir.VectorType(element_type, self.llvm.type.count)
        return TracedVector(self.builder, convert(self.llvm, vector_type))

    def permute_lanes(self, permutation: TracedValue) -> TracedVector:
        """Return the vector reordered by a result of `TracedArray.create_lane_permutation`."""
        builder = self.builder
        if isinstance(permutation, TracedInt):  # one fixed shuffle for each bit of the mask
            lane_count = self.llvm.type.count
            result = self
            for bit in range(lane_count.bit_length() - 1):
                source_lanes = [lane ^ (1 << bit) for lane in range(lane_count)]
                pattern = ir.VectorType(_I32, lane_count)(source_lanes)
                swapped = builder.shuffle_vector(result.llvm, result.llvm, pattern)
                is_bit_set = (permutation >> bit) & 1
                result = is_bit_set.select_vector(TracedVector(builder, swapped), result)
            return result
        words_type = ir.VectorType(ir.FloatType(), permutation.llvm.type.count)
        function_type = ir.FunctionType(words_type, [words_type, permutation.llvm.type])
        permute = cgutils.get_or_insert_function(builder.module, function_type, _PERMUTE_INTRINSIC)
        permuted = builder.call(permute, [builder.bitcast(self.llvm, words_type), permutation.llvm])
        return TracedVector(builder, builder.bitcast(permuted, self.llvm.type))


@dataclass
class TracedBlock:
    """A block of complex numbers: a vector of real parts and a vector of imaginary parts."""

    re: TracedVector
    im: TracedVector

    def __add__(self, other: TracedBlock) -> TracedBlock:
        return TracedBlock(self.re + other.re, self.im + other.im)

    def __sub__(self, other: TracedBlock) -> TracedBlock:
        return TracedBlock(self.re - other.re, self.im - other.im)

    def __mul__(self, other: TracedBlock | TracedVector) -> TracedBlock:
        if isinstance(other, TracedVector):
            return TracedBlock(self.re * other, self.im * other)
        return TracedBlock(
            self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re
        )

    def permute_lanes(self, permutation: TracedValue) -> TracedBlock:
        """Return the block reordered by a result of `TracedArray.create_lane_permutation`."""
        return TracedBlock(self.re.permute_lanes(permutation), self.im.permute_lanes(permutation))


class TracedArray:
    """An array, with offsets counted in elements. Its vectors have the state's lane count."""

    def __init__(self, builder: Any, data: Any, element_type: Any, lane_count: int) -> None:
        self.builder = builder
        self.data = data
        self.element_type = element_type
        self.lane_count = lane_count

    @property
    def block_size(self) -> int:
        """The number of elements in a block."""
        return 2 * self.lane_count

    @property
    def lane_bits(self) -> int:
        """log2(lane_count)."""
        return self.lane_count.bit_length() - 1

    def _get_pointer(self, offset: TracedInt | int, pointee_type: Any) -> Any:
        index = offset.llvm if isinstance(offset, TracedInt) else _I64(offset)
        return self.builder.bitcast(self.builder.gep(self.data, [index]), pointee_type.as_pointer())

    def __getitem__(self, offset: TracedInt | int) -> TracedInt:
        return TracedInt(self.builder, self.builder.load(self._get_pointer(offset, _I64)))

    def load_vector(self, offset: TracedInt | int) -> TracedVector:
        """Return the vector that starts at `offset`."""
        pointer = self._get_pointer(offset, ir.VectorType(self.element_type, self.lane_count))
        return TracedVector(self.builder, self.builder.load(pointer, align=4))

    def store_vector(self, offset: TracedInt | int, vector: TracedVector) -> None:
        """Write `vector` at `offset`, converted to the array's precision."""
        converted = vector.to_precision(self.element_type).llvm
        self.builder.store(converted, self._get_pointer(offset, converted.type), align=4)

    def load_block(self, offset: TracedInt | int) -> TracedBlock:
        """Return the block that starts at `offset`."""
        return TracedBlock(self.load_vector(offset), self.load_vector(offset + self.lane_count))

    def store_block(self, offset: TracedInt | int, block: TracedBlock) -> None:
        """Write `block` at `offset`, converted to the array's precision."""
        self.store_vector(offset, block.re)
        self.store_vector(offset + self.lane_count, block.im)

    def prefetch_block(self, offset: TracedInt) -> None:
        """Prefetch the cache lines of a block. An `offset` outside the array is harmless."""
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        module = self.builder.module
        prefetch = cgutils.get_or_insert_function(module, function_type, "llvm.prefetch.p0")
        for line in range(max(2 * VECTOR_BYTES // _CACHE_LINE_BYTES, 1)):
            pointer = self._get_pointer(offset + line * self.lane_count, ir.IntType(8))
            # The constants select a read, locality level 2 and the data cache.
            self.builder.call(prefetch, [pointer, _I32(0), _I32(2), _I32(1)])

    def create_constant(self, value: float) -> TracedVector:
        """Return a vector in the array's precision with `value` in every lane."""
        vector_type = ir.VectorType(self.element_type, self.lane_count)
        return TracedVector(self.builder, vector_type([value] * self.lane_count))

    def compute_lane_signs(self, mask: TracedInt) -> TracedVector:
        """Return a vector with (-1)^parity(lane & mask) in each lane."""
        result = self.create_constant(1.0)
        for bit in range(self.lane_bits):
            signs = [1.0 - 2 * ((lane >> bit) & 1) for lane in range(self.lane_count)]
            pattern = TracedVector(self.builder, result.llvm.type(signs))
            result *= ((mask >> bit) & 1).select_vector(pattern, self.create_constant(1.0))
        return result

    def create_lane_permutation(self, mask: TracedInt) -> TracedValue:
        """Return the argument of `permute_lanes` that moves lane l ^ mask to lane l."""
        if _PERMUTE_INTRINSIC is None:
            return mask
        word_count = VECTOR_BYTES // 4
        word_mask = self.builder.trunc((mask * (word_count // self.lane_count)).llvm, _I32)
        word_masks = _broadcast_scalar(self.builder, word_mask, word_count)
        identity = ir.VectorType(_I32, word_count)(list(range(word_count)))
        return TracedValue(self.builder, self.builder.xor(word_masks, identity))


V = TypeVar("V", TracedInt, TracedVector)


class LoopVariable(Generic[V]):
    """A mutable value, for use across the iterations of `emit_loop` or across a branch."""

    def __init__(self, initial_value: V) -> None:
        self._initial_value: V = initial_value
        self._pointer = cgutils.alloca_once(initial_value.builder, initial_value.llvm.type)
        self.store_value(initial_value)

    def load_value(self) -> V:
        """Return the current value."""
        builder = self._initial_value.builder
        return type(self._initial_value)(builder, builder.load(self._pointer))

    def store_value(self, value: V) -> None:
        """Replace the current value."""
        value.builder.store(value.llvm, self._pointer)


class BlockVariables:
    """A fixed number of mutable blocks, each a pair of loop variables."""

    def __init__(self, initial_blocks: Iterable[TracedBlock]) -> None:
        self._variables = [
            (LoopVariable(block.re), LoopVariable(block.im)) for block in initial_blocks
        ]

    def load_blocks(self) -> list[TracedBlock]:
        """Return the current blocks."""
        return [TracedBlock(re.load_value(), im.load_value()) for re, im in self._variables]

    def store_blocks(self, blocks: Iterable[TracedBlock]) -> None:
        """Replace all the blocks."""
        for (re, im), block in zip(self._variables, blocks, strict=True):
            re.store_value(block.re)
            im.store_value(block.im)


@contextmanager
def emit_loop(count: TracedInt) -> Iterator[TracedInt]:
    """Emit a loop of `count` iterations, and yield its index.

    Unrolling is disabled, because it costs compile time and gains nothing in these loops.
    """
    builder = count.builder
    module = builder.module
    with cgutils.for_range(builder, count.llvm) as loop:
        yield TracedInt(builder, loop.index)
        last_basic_block = builder.basic_block
    disable_unrolling = module.add_metadata(["llvm.loop.unroll.disable"])
    loop_metadata = ir.MDValue(module, [], str(len(module.metadata)))
    # LLVM requires the first operand of a loop's metadata node to be the node itself.
    loop_metadata.operands = (loop_metadata, disable_unrolling)
    last_basic_block.terminator.set_metadata("llvm.loop", loop_metadata)


def trace_intrinsic(body: Callable[..., None]) -> Callable[[tuple[Any, ...]], None]:
    """Make `body` callable from a kernel, which passes the arguments as one tuple.

    The first argument is an array in the state's precision, which sets the lane count. `body`
    receives an array as TracedArray, an integer as TracedInt, and a float as a TracedVector with
    that value in every lane.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        argument_types = signature.args[0].types
        lane_count = VECTOR_BYTES * 8 // argument_types[0].dtype.bitwidth

        def wrap_argument(numba_type: Any, value: Any) -> TracedArray | TracedValue:
            if isinstance(numba_type, types.Array):
                data = context.make_array(numba_type)(context, builder, value).data
                element_type = context.get_data_type(numba_type.dtype)
                return TracedArray(builder, data, element_type, lane_count)
            if isinstance(numba_type, types.Float):
                return TracedVector(builder, _broadcast_scalar(builder, value, lane_count))
            return TracedInt(builder, value)

        body(*map(wrap_argument, argument_types, cgutils.unpack_tuple(builder, args[0])))
        return context.get_dummy_value()

    def resolve_signature(_context: Any, arguments: Any) -> Any:
        return types.none(arguments), generate_code

    return cast(Callable[[tuple[Any, ...]], None], intrinsic(resolve_signature))
