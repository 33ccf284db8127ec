"""Arrays for weights and caches, and the raw pointers through which kernels walk them."""

import contextlib
import ctypes
import mmap
import os
import threading
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from tailrace_kernels.cpu.intrinsics.compiler import intrinsic

Array: TypeAlias = NDArray[Any]
Pointer: TypeAlias = Any
DType: TypeAlias = Any
"""An element type as an argument of compiled code, which is specialised on it."""

# Numba has no 16-bit floats, so two integer types stand for their bits.
BFLOAT16_BITS = types.uint16
FLOAT16_BITS = types.int16
_ELEMENT_TYPES = {
    torch.float32: types.float32,
    torch.bfloat16: BFLOAT16_BITS,
    torch.float16: FLOAT16_BITS,
}

CACHE_LINE_BYTES = 64
_LARGEST_FLOAT16 = 65504.0
_MADV_POPULATE_WRITE = 23
_PREFAULT_BYTES = 2**21


def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Page-aligned zeros that take memory only once they are written."""
    pages = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)


def prefault_in_background(tensors: list[torch.Tensor]) -> None:
    """Have Linux fault in the pages of allocations, lowest offsets first, on idle cores.

    Their contents stay as they are, so they may be in use meanwhile.
    """

    def prefault() -> None:
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            advise = ctypes.CDLL(None).madvise  # Unlike mmap's own, this releases the GIL.
            advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
            for start in range(0, max(tensor.nbytes for tensor in tensors), _PREFAULT_BYTES):
                for tensor in tensors:
                    if (size := min(tensor.nbytes - start, _PREFAULT_BYTES)) > 0:
                        advise(tensor.data_ptr() + start, size, _MADV_POPULATE_WRITE)

    threading.Thread(target=prefault, name="memory", daemon=True).start()


def numba_dtype(dtype: torch.dtype) -> Any:
    """The Numba type of a `DType` argument."""
    return types.DType(_ELEMENT_TYPES[dtype])


@intrinsic
def itemsize(_: Any, pointer: Any) -> Any:
    def emit(context: Any, *_: Any) -> Any:
        return context.get_constant(types.intp, pointer.dtype.bitwidth // 8)

    return types.intp(pointer), emit


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """A pointer `offset` elements into a contiguous array, or past another pointer."""
    is_array = isinstance(base, types.Array)
    if is_array and base.layout != "C":
        return None

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start = context.make_array(base)(context, builder, args[0]).data if is_array else args[0]
        return builder.gep(start, [args[1]])

    return types.CPointer(base.dtype)(base, types.intp), emit


@intrinsic
def pointer_to(_: Any, address: Any, dtype: Any) -> Any:
    """An address as a pointer to elements of a `DType` or a NumPy scalar type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(types.int64, dtype), emit


@intrinsic
def on_stack(_: Any, count: Any, dtype: Any) -> Any:
    """Uninitialised elements that last until the routine returns. `count` is a constant."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        room = cgutils.alloca_once(
            builder, context.get_value_type(dtype.dtype), count.literal_value
        )
        room.align = CACHE_LINE_BYTES
        return room

    return types.CPointer(dtype.dtype)(count, dtype), emit


@intrinsic
def cast_pointer(_: Any, pointer: Any, dtype: Any) -> Any:
    """The same address, as a pointer to elements of a `DType`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(pointer, dtype), emit


@intrinsic
def is_null(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return cgutils.is_null(builder, args[0])

    return types.boolean(pointer), emit


@intrinsic
def as_bytes(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], cgutils.voidptr_t)

    return types.CPointer(types.uint8)(pointer), emit


@intrinsic
def load_float(_: Any, pointer: Any) -> Any:
    """Load a float of any type as a float32."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        number = builder.load(args[0])
        word = ir.IntType(32)
        if pointer.dtype == FLOAT16_BITS:
            return builder.fpext(builder.bitcast(number, ir.HalfType()), ir.FloatType())
        if pointer.dtype == BFLOAT16_BITS:
            return builder.bitcast(
                builder.shl(builder.zext(number, word), word(16)), ir.FloatType()
            )
        return number

    return types.float32(pointer), emit


@intrinsic
def store_float(_: Any, pointer: Any, value: Any) -> Any:
    """Store a float32, saturating if the target is float16."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        address, number = args
        if pointer.dtype == FLOAT16_BITS:
            for beyond, limit in ((">", _LARGEST_FLOAT16), ("<", -_LARGEST_FLOAT16)):
                bound = ir.FloatType()(limit)
                number = builder.select(builder.fcmp_ordered(beyond, number, bound), bound, number)
            number = builder.bitcast(builder.fptrunc(number, ir.HalfType()), ir.IntType(16))
        builder.store(number, address)

    return types.void(pointer, types.float32), emit


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start to read a cache line. The address need not be valid."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        word = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        for_reading = word(0)
        into_l2 = word(2)
        as_data = word(1)
        address = builder.bitcast(args[0], cgutils.voidptr_t)
        builder.call(function, [address, for_reading, into_l2, as_data])

    return types.void(pointer), emit
