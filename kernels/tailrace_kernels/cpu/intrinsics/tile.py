"""A small matrix of float32 accumulators in registers: the core of matmul and attention.

Each takes one multiply-add for each call of `accumulate`, whatever the tile's shape. So a
row's result does not depend on which rows are computed beside it.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core.datamodel import models

from tailrace_kernels.cpu.intrinsics.compiler import intrinsic
from tailrace_kernels.cpu.intrinsics.memory import BFLOAT16_BITS, FLOAT16_BITS
from tailrace_kernels.cpu.intrinsics.vector import (
    emit_multiply_add,
    emit_shuffle,
    emit_splat,
    emit_store_part,
)

Tile: TypeAlias = Any


class TileType(types.Type):
    def __init__(self, rows: int, panels: int, lanes: int) -> None:
        super().__init__(f"Tile({rows}, {panels}, {lanes})")
        self.rows = rows
        self.panels = panels
        self.lanes = lanes
        self.ir_type = ir.ArrayType(ir.VectorType(ir.FloatType(), lanes), rows * panels)


@extending.register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        models.PrimitiveModel.__init__(self, manager, tile, tile.ir_type)


def _emit_widening_load(builder: Any, address: Any, dtype: Any, lanes: int) -> Any:
    def read(element: Any, count: int) -> Any:
        pointer = builder.bitcast(address, ir.VectorType(element, count).as_pointer())
        return builder.load(pointer, align=2)

    floats = ir.VectorType(ir.FloatType(), lanes)
    if dtype == FLOAT16_BITS:
        return builder.fpext(read(ir.HalfType(), lanes), floats)
    if dtype == BFLOAT16_BITS:
        # Word i holds lanes i and i + lanes / 2, so that a shift and a mask widen them all.
        words = read(ir.IntType(32), lanes // 2)
        low = builder.shl(words, words.type([16] * (lanes // 2)))
        high = builder.and_(words, words.type([0xFFFF0000] * (lanes // 2)))
        return builder.bitcast(emit_shuffle(builder, low, high, list(range(lanes))), floats)
    return read(ir.FloatType(), lanes)


def emit_step(builder: Any, start: Any, stride: Any, steps: int) -> Any:
    return builder.gep(start, [builder.mul(stride, stride.type(steps))])


def emit_outer_product(
    builder: Any, tile: TileType, acc: Any, panel: int, column: Any, row_step: Any, weights: Any
) -> Any:
    """Add each row's number in `column`, times the vector `weights`, to one panel of `acc`."""
    for row in range(tile.rows):
        number = builder.load(emit_step(builder, column, row_step, row))
        factor = emit_splat(builder, number, tile.lanes)
        index = row * tile.panels + panel
        total = emit_multiply_add(builder, factor, weights, builder.extract_value(acc, index))
        acc = builder.insert_value(acc, total, index)
    return acc


@intrinsic
def zero_tile(_: Any, rows: Any, panels: Any, lanes: Any) -> Any:
    """[rows, panels * lanes], all three known at compile time."""
    if not all(isinstance(size, types.IntegerLiteral) for size in (rows, panels, lanes)):
        return None
    tile = TileType(rows.literal_value, panels.literal_value, lanes.literal_value)
    return tile(rows, panels, lanes), lambda *_: tile.ir_type(None)


@intrinsic
def zeroed(_: Any, tile: Any) -> Any:
    """Another tile of the same shape."""
    return tile(tile), lambda *_: tile.ir_type(None)


@intrinsic
def count_panels(_: Any, tile: Any) -> Any:
    return types.int64(tile), lambda *_: ir.IntType(64)(tile.panels)


@intrinsic
def accumulate(
    _: Any, tile: Any, column: Any, row_stride: Any, weights: Any, panel_stride: Any
) -> Any:
    """Add the outer product of `column` [rows] and `weights` [panels, lanes], both strided."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        acc, column_start, row_step, weights_start, panel_step = args
        for panel in range(tile.panels):
            address = emit_step(builder, weights_start, panel_step, panel)
            loaded = _emit_widening_load(builder, address, weights.dtype, tile.lanes)
            acc = emit_outer_product(builder, tile, acc, panel, column_start, row_step, loaded)
        return acc

    return tile(tile, column, types.intp, weights, types.intp), emit


@intrinsic
def load_tile(_: Any, tile: Any, source: Any, row_stride: Any) -> Any:
    """Another tile of the same shape, from where `store_tile` put it."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        acc, start, row_step = args
        for index in range(tile.rows * tile.panels):
            row, panel = divmod(index, tile.panels)
            row_start = emit_step(builder, start, row_step, row)
            address = builder.gep(row_start, [row_step.type(panel * tile.lanes)])
            vector = _emit_widening_load(builder, address, types.float32, tile.lanes)
            acc = builder.insert_value(acc, vector, index)
        return acc

    return tile(tile, source, types.intp), emit


@intrinsic
def store_tile(_: Any, tile: Any, out: Any, row_stride: Any, columns: Any) -> Any:
    """Writes only the first `columns` of each row, if the tile has more."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        acc, start, row_step, count = args

        def write(store: Callable[[Any, Any, int], None]) -> None:
            for row in range(tile.rows):
                row_start = emit_step(builder, start, row_step, row)
                for panel in range(tile.panels):
                    vector = builder.extract_value(acc, row * tile.panels + panel)
                    address = builder.gep(row_start, [row_step.type(panel * tile.lanes)])
                    target = builder.bitcast(address, vector.type.as_pointer())
                    store(vector, target, panel * tile.lanes)

        def store_part(vector: Any, target: Any, first: int) -> None:
            emit_store_part(builder, vector, target, builder.sub(count, count.type(first)))

        is_whole = builder.icmp_signed(">=", count, count.type(tile.panels * tile.lanes))
        with builder.if_else(is_whole, likely=True) as (then, otherwise):
            with then:
                write(lambda vector, target, _: builder.store(vector, target, align=4))
            with otherwise:
                write(store_part)

    return types.void(tile, out, types.intp, types.intp), emit
