"""A value of 16 float32 lanes for Numba code. LLVM maps it onto AVX2, AVX-512 or NEON.

Nothing here lets the compiler reorder arithmetic, so a sum's order is the one written down.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.datamodel import models

from tailrace_kernels.cpu.intrinsics.compiler import intrinsic, routine
from tailrace_kernels.cpu.intrinsics.memory import Pointer

LANES = 16
Vector: TypeAlias = Any

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORD = ir.IntType(32)
_WORDS = ir.VectorType(_WORD, LANES)
_ALIGNMENT = _WORD(4)


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("Vector")


@extending.register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        models.PrimitiveModel.__init__(self, manager, numba_type, _FLOATS)


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_WORD, len(lanes))(lanes))


def emit_splat(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _WORD(0))
    return emit_shuffle(builder, single, single, [0] * lanes)


def emit_multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    name = f"llvm.fmuladd.v{addend.type.count}f32"
    return emit_call(builder, name, addend.type, first, second, addend)


def emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _as_vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    return [
        arg
        if kind == _VECTOR
        else emit_splat(builder, context.cast(builder, arg, kind, types.float32), LANES)
        for kind, arg in zip(signature.args, args, strict=True)
    ]


def _lanewise(operation: Callable[..., Any], *operands: Any) -> Any:
    """The typing of an operation on vectors, in which a number stands for 16 copies of itself."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return operation(builder, *_as_vectors(context, builder, signature, args))

    return _VECTOR(*operands), emit


def _emit_maximum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _emit_minimum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", first, second), first, second)


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _lanewise(lambda builder, vector: vector, number)


@intrinsic
def add(_: Any, first: Any, second: Any) -> Any:
    return _lanewise(ir.IRBuilder.fadd, first, second)


@intrinsic
def subtract(_: Any, first: Any, second: Any) -> Any:
    return _lanewise(ir.IRBuilder.fsub, first, second)


@intrinsic
def multiply(_: Any, first: Any, second: Any) -> Any:
    return _lanewise(ir.IRBuilder.fmul, first, second)


@intrinsic
def divide(_: Any, first: Any, second: Any) -> Any:
    return _lanewise(ir.IRBuilder.fdiv, first, second)


@intrinsic
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    return _lanewise(emit_multiply_add, first, second, addend)


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """Gives `second` where either is NaN."""
    return _lanewise(_emit_maximum, first, second)


@intrinsic
def minimum(_: Any, first: Any, second: Any) -> Any:
    """Gives `second` where either is NaN."""
    return _lanewise(_emit_minimum, first, second)


@intrinsic
def zero_below(_: Any, keys: Any, threshold: Any, values: Any) -> Any:
    """`values` where `keys` reach `threshold`, and zero elsewhere."""

    def operation(builder: Any, keys: Any, threshold: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", keys, threshold), values, _FLOATS(None))

    return _lanewise(operation, keys, threshold, values)


@intrinsic
def _power_of_two(_: Any, biased: Any) -> Any:
    """Move the low bits of each lane into the exponent."""

    def operation(builder: Any, vector: Any) -> Any:
        shifted = builder.shl(builder.bitcast(vector, _WORDS), _WORDS([23] * LANES))
        return builder.bitcast(shifted, _FLOATS)

    return _lanewise(operation, biased)


def _reduction(operation: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        (vector,) = args
        while (half := vector.type.count // 2) > 0:
            low = emit_shuffle(builder, vector, vector, list(range(half)))
            high = emit_shuffle(builder, vector, vector, list(range(half, 2 * half)))
            vector = operation(builder, low, high)
        return builder.extract_element(vector, _WORD(0))

    return types.float32(_VECTOR), emit


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    return _reduction(ir.IRBuilder.fadd)


@intrinsic
def lane_maximum(_: Any, vector: Any) -> Any:
    return _reduction(_emit_maximum)


def _emit_mask(builder: Any, count: Any, lanes: int) -> Any:
    limit = emit_splat(builder, builder.trunc(count, _WORD), lanes)
    return builder.icmp_signed("<", limit.type(list(range(lanes))), limit)


def emit_store_part(builder: Any, vector: Any, address: Any, count: Any) -> None:
    lanes = vector.type.count
    name = f"llvm.masked.store.v{lanes}f32.p0"
    mask = _emit_mask(builder, count, lanes)
    emit_call(builder, name, ir.VoidType(), vector, address, _ALIGNMENT, mask)


def _emit_by_length(
    builder: Any, count: Any, whole: Callable[[], None], part: Callable[[Any], None]
) -> None:
    """Masked moves are slow on some processors, so only an array's last lanes use them."""
    is_whole = builder.icmp_signed(">=", count, count.type(LANES))
    with builder.if_else(is_whole, likely=True) as (then, otherwise):
        with then:
            whole()
        with otherwise:
            part(count)


@intrinsic
def load(_: Any, pointer: Any, index: Any, length: Any, other: Any) -> Any:
    """Read `pointer[index:index + 16]`, with `other` in place of what lies past `length`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start, offset, end, number = args
        address = builder.bitcast(builder.gep(start, [offset]), _FLOATS.as_pointer())
        result = cgutils.alloca_once(builder, _FLOATS)

        def part(count: Any) -> None:
            mask = _emit_mask(builder, count, LANES)
            others = emit_splat(builder, number, LANES)
            name = "llvm.masked.load.v16f32.p0"
            vector = emit_call(builder, name, _FLOATS, address, _ALIGNMENT, mask, others)
            builder.store(vector, result)

        def whole() -> None:
            builder.store(builder.load(address, align=4), result)

        _emit_by_length(builder, builder.sub(end, offset), whole, part)
        return builder.load(result)

    return _VECTOR(pointer, types.intp, types.intp, types.float32), emit


@intrinsic
def store(_: Any, pointer: Any, index: Any, length: Any, vector: Any) -> Any:
    """Write `pointer[index:index + 16]`, except for what lies past `length`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        start, offset, end, value = args
        address = builder.bitcast(builder.gep(start, [offset]), _FLOATS.as_pointer())

        def part(count: Any) -> None:
            emit_store_part(builder, value, address, count)

        def whole() -> None:
            builder.store(value, address, align=4)

        _emit_by_length(builder, builder.sub(end, offset), whole, part)

    return types.void(pointer, types.intp, types.intp, _VECTOR), emit


_LN2_HIGH = 355 / 512  # So few bits that its product with a whole exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # Adding it rounds, and leaves a biased exponent in the low bits.
_TAYLOR_TERMS = tuple(1 / math.factorial(power) for power in range(6, -1, -1))


@routine
def exp(x: Vector) -> Vector:
    """Within 3e-7 relative for x <= 88. Zero below -60, where products would become denormal."""
    biased = multiply_add(x, 1 / math.log(2), _ROUNDER)
    whole = subtract(biased, _ROUNDER)
    rest = multiply_add(whole, -_LN2_LOW, multiply_add(whole, -_LN2_HIGH, x))
    series = splat(_TAYLOR_TERMS[0])
    for term in _TAYLOR_TERMS[1:]:
        series = multiply_add(series, rest, term)
    return zero_below(x, -60.0, multiply(series, _power_of_two(biased)))


@routine
def reduce_max(values: Pointer, length: int) -> float:
    best = splat(-math.inf)
    for index in range(0, length, LANES):
        best = maximum(load(values, index, length, -math.inf), best)
    row_max: float = lane_maximum(best)
    return row_max


@routine
def exp_and_sum(values: Pointer, length: int, row_max: float, scale: float, out: Pointer) -> float:
    """Write `exp((values - row_max) * scale)` to `out`, and return its sum."""
    acc = splat(0.0)
    for index in range(0, length, LANES):
        exps = exp(multiply(subtract(load(values, index, length, -math.inf), row_max), scale))
        store(out, index, length, exps)
        acc = add(acc, exps)
    row_sum: float = lane_sum(acc)
    return row_sum


@extending.register_jitable
def padded_stride(floats: int) -> int:
    """An odd number of cache lines, so that adjacent rows do not compete for one cache set."""
    return ((floats + LANES - 1) // LANES | 1) * LANES
