"""Conversions to and from float8_e4m3fn, and the quantisation of a matmul's inputs.

On a card without the type, such numbers are held as uint8, and converted by their bits.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tailrace_kernels.gpu.compiler import aligned, ceil_div, kernel, next_power_of_2, routine

BLOCK = 128
"""The inputs that share a scale, unless a token has only one."""

_LARGEST = tl.constexpr(448.0)
_TOKEN_MULTIPLE = 16  # cuBLAS needs each block's scales to start at a multiple of 16 bytes.
_BLOCKS_PER_PROGRAM = 8
_FLOAT32_EXPONENT = tl.constexpr(0x7F800000)
_BITS_OF_2_TO_14 = tl.constexpr(0x46800000)


@routine
def to_fp8(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From float32 to the nearest, ties to even, and never past the largest finite number."""
    if DTYPE.is_fp8():
        result = values.to(DTYPE)
    else:
        magnitude = tl.minimum(tl.abs(values), _LARGEST)
        bits = magnitude.to(tl.int32, bitcast=True)
        # 20 bits of the mantissa are rounded off, and the exponent's bias falls from 127 to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Beside 2^14, a float32's last bit is worth 2^-9, as is a subnormal's.
        subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) - _BITS_OF_2_TO_14
        sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        result = (sign | tl.where(magnitude < 2.0**-6, subnormal, normal)).to(tl.uint8)
    return result


@routine
def widened(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Exactly. `values` may have `DTYPE` already."""
    if values.dtype.is_uint8():
        # Placed at the low end of a wider exponent, subnormals stay right. Only the bias differs.
        bits = values.to(tl.uint16)
        sign, magnitude = (bits & 0x80) << 8, bits & 0x7F
        if DTYPE.is_bf16():
            values = (sign | (magnitude << 4)).to(tl.bfloat16, bitcast=True) * 2.0**120
        else:
            values = (sign | (magnitude << 7)).to(tl.float16, bitcast=True) * 2.0**8
    return values.to(DTYPE)


class QuantizedRows(NamedTuple):
    """The tokens are padded with zeros.

    codes: float8_e4m3fn [padded tokens, inputs]
    scales: float32 [blocks, padded tokens]
    """

    codes: Tensor
    scales: Tensor


def quantize_rows(rows: Tensor, by_block: bool) -> QuantizedRows:
    """With a scale for each token, or for each `BLOCK` of its inputs."""
    tokens, inputs = rows.shape
    padded = _TOKEN_MULTIPLE * max(ceil_div(tokens, _TOKEN_MULTIPLE), 1)
    blocks, width = (_BLOCKS_PER_PROGRAM, BLOCK) if by_block else (1, next_power_of_2(inputs))
    codes = rows.new_empty(padded, inputs, dtype=torch.float8_e4m3fn)
    scales = rows.new_empty(ceil_div(inputs, width), padded, dtype=torch.float32)
    _quantize_rows[(padded, ceil_div(len(scales), blocks))](
        rows=aligned(rows),
        codes=codes,
        scales=scales,
        tokens=tokens,
        inputs=inputs,
        BLOCKS=blocks,
        WIDTH=width,
        num_warps=min(max(blocks * width // 512, 1), 16),
    )
    return QuantizedRows(codes, scales)


@kernel(varying=("tokens",))
def _quantize_rows(
    rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    inputs: int,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Some blocks of one token. Scales are powers of two, so only the conversion rounds."""
    token = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    columns = blocks * WIDTH + tl.arange(0, WIDTH)[None, :]
    mask = columns < inputs
    values = tl.load(rows + token * inputs + columns, mask & (token < tokens), 0.0).to(tl.float32)
    least = tl.maximum(tl.max(tl.abs(values), 1)[:, None] * (1 / _LARGEST), 2.0**-100)
    rounded_up = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & _FLOAT32_EXPONENT
    scale = rounded_up.to(tl.float32, bitcast=True)
    narrow = to_fp8(values * tl.div_rn(1.0, scale), codes.dtype.element_ty)
    tl.store(codes + token * inputs + columns, narrow, mask)
    tl.store(scales + blocks * tl.num_programs(0) + token, scale, blocks * WIDTH < inputs)
