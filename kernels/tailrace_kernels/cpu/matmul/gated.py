"""A gated layer's matmul with its bias and activation, while the products are in the cache.

The weight's strips alternate: one of gates, and then that of their values.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.cpu.activation import ActivationArgs, gate_row
from tailrace_kernels.cpu.intrinsics.compiler import ceil_div, routine
from tailrace_kernels.cpu.intrinsics.memory import Pointer, at, is_null
from tailrace_kernels.cpu.intrinsics.vector import padded_stride
from tailrace_kernels.cpu.matmul.strips import STRIP_WIDTH, Band, Strips, multiply_strips
from tailrace_kernels.cpu.operation import Floats
from tailrace_kernels.cpu.pointwise import add_row
from tailrace_kernels.linear import Activation

_PAIR_WIDTH = 2 * STRIP_WIDTH
_PAIRS_AT_ONCE = 2  # A narrow weight's matmul wants four strips for one row.
PRODUCTS_WIDTH = padded_stride(_PAIRS_AT_ONCE * _PAIR_WIDTH)


class Gating(NamedTuple):
    bias: Floats  # [matrices, pairs of strips, _PAIR_WIDTH], or null
    activation: ActivationArgs
    units: int

    @classmethod
    def of(cls, bias: Tensor | None, activation: Activation, units: int) -> "Gating":
        """`bias` is [..., 2 * units], the gates' and then the values'."""
        if bias is not None:
            halves = functional.pad(bias.float().reshape(-1, 2, units), (0, -units % STRIP_WIDTH))
            bias = torch.unflatten(halves, 2, (-1, STRIP_WIDTH)).transpose(1, 2).contiguous()
        return cls(bias, ActivationArgs.of(activation), units)


@routine
def multiply_gated(
    weight: Strips,
    gating: Gating,
    matrix: int,
    pairs: range,
    band: Band,
    products: Pointer,
    out: Pointer,
    out_stride: int,
) -> None:
    """The units of some `pairs` of strips of one matrix of a stack.

    products: room for [rows of the band, PRODUCTS_WIDTH]
    out: [rows of the band, units]
    """
    for pair in range(pairs.start, pairs.stop, _PAIRS_AT_ONCE):
        count = min(_PAIRS_AT_ONCE, pairs.stop - pair)
        first_strip = 2 * (matrix * ceil_div(gating.units, STRIP_WIDTH) + pair)
        multiply_strips(weight, first_strip, band, products, PRODUCTS_WIDTH, count * _PAIR_WIDTH)
        for row in range(band.rows):
            gate_up = at(products, row * PRODUCTS_WIDTH)
            if not is_null(gating.bias):
                add_row(gate_up, at(gating.bias, first_strip * STRIP_WIDTH), count * _PAIR_WIDTH)
            for index in range(count):
                gates, unit = at(gate_up, index * _PAIR_WIDTH), (pair + index) * STRIP_WIDTH
                width, target = (
                    min(STRIP_WIDTH, gating.units - unit),
                    at(out, row * out_stride + unit),
                )
                gate_row(gating.activation, gates, at(gates, STRIP_WIDTH), width, target)
