"""What all weight formats share: a matmul of a band of inputs with strips of a packed weight.

A weight's outputs are packed in panels of `PANEL`, and neighbouring panels form a strip. Each
format's matmul is compiled once and called by address, so its callers are the same for all formats.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from tailrace_kernels.cpu.intrinsics.compiler import (
    CompiledFunction,
    call_address,
    ceil_div,
    compile_function,
    routine,
)
from tailrace_kernels.cpu.intrinsics.memory import Pointer, at, pointer_to
from tailrace_kernels.cpu.intrinsics.target import PANEL
from tailrace_kernels.cpu.operation import Address

STRIP_WIDTH = 32  # What one row needs at once to hide the latency of a multiply-add.
STRIP_PANELS = STRIP_WIDTH // PANEL
BAND_ROWS = 72  # Rows that stay in the cache while the weights stream through.
MAX_BAND_ROWS = 256  # bfloat16 arithmetic is so fast that more rows must share a read.
# Six rows fill AVX2's sixteen registers: twelve accumulators, two weights, an input and a mask.
TILE_ROWS = 8 if PANEL == 32 else 6


class Strips(NamedTuple):
    """A packed weight as an operation's argument."""

    matmul: int  # The address of its format's matmul.
    data: Address
    strip_bytes: int
    group_size: int
    dot_products: int  # Their address, if the inputs are pairs of bfloat16, and otherwise 0.


class Band(NamedTuple):
    """Some rows of inputs: floats, or pairs of bfloat16."""

    inputs: Pointer
    stride: int
    rows: int
    in_features: int


class Product(NamedTuple):
    """The argument of a format's matmul: a band times as many strips as `columns` need."""

    band: Band
    strips: Pointer  # Bytes.
    strip_bytes: int
    group_size: int
    dot_products: int
    out: Pointer  # [rows of the band, columns]
    out_stride: int
    columns: int


def compile_matmul(function: Callable[..., None], layout: Any, name: str) -> CompiledFunction:
    """`function` takes a `product`, and a `layout` of this Numba type to be specialised on."""
    floats, size = types.CPointer(types.float32), types.int64
    band = types.BaseTuple.from_types([floats, size, size, size], Band)
    fields = [band, types.CPointer(types.uint8), size, size, size, floats, size, size]
    parameters = {"product": types.BaseTuple.from_types(fields, Product), "layout": layout}
    return compile_function(function, parameters, f"{function.__name__}_{name}")


@routine
def strip_at(weight: Strips, strip: int) -> Pointer:
    return at(pointer_to(weight.data, np.uint8), strip * weight.strip_bytes)


@routine
def multiply_strips(
    weight: Strips, first_strip: int, band: Band, out: Pointer, out_stride: int, columns: int
) -> None:
    """Write the band's products with `columns` outputs, from the start of `first_strip` on."""
    product = Product(
        band=band,
        strips=strip_at(weight, first_strip),
        strip_bytes=weight.strip_bytes,
        group_size=weight.group_size,
        dot_products=weight.dot_products,
        out=out,
        out_stride=out_stride,
        columns=columns,
    )
    call_address(weight.matmul, (product, None))  # A layout has no value at run time.


@routine
def bands_of(pieces: range, strips: int) -> range:
    """The bands that `pieces` touch, if these count through the `strips` of each band in turn."""
    first = pieces.start // strips
    return range(first, ceil_div(pieces.stop, strips) if len(pieces) else first)


@routine
def strips_of(pieces: range, strips: int, band: int) -> range:
    """The strips of one of those bands that are among `pieces`."""
    return range(max(pieces.start - band * strips, 0), min(pieces.stop - band * strips, strips))
