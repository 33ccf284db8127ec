"""One tile of a matmul with a narrow weight, for dense layers and for experts.

The weight is the left operand, as in the dense matmul. A gated layer's tile has 8 gates and their
8 values in turn. A thread then holds both of a pair, and one accumulator serves the two.
"""

import triton.language as tl

from tailrace_kernels.gpu import fp8
from tailrace_kernels.gpu.activations import activate_rounded
from tailrace_kernels.gpu.compiler import routine
from tailrace_kernels.gpu.unpacking import load_tile

_FP8_BLOCK = tl.constexpr(fp8.BLOCK)


@routine
def weight_ids_of(
    tile: tl.tensor, outputs: int, GATED: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Which of the weight's rows each of the tile's is, and whether that exists."""
    ids = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    if GATED:
        output_ids = ids // 16 * 8 + ids % 8
        weight_ids = output_ids + ids // 8 % 2 * outputs
    else:
        output_ids, weight_ids = ids, ids
    return weight_ids, output_ids < outputs


@routine
def panels_of(
    tile: tl.tensor, expert: tl.tensor, outputs: int, GATED: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tl.tensor:
    """Past the end, the last panel is read again."""
    count = tl.cdiv(outputs, 8 if GATED else 16)
    own = tl.minimum(tile * (BLOCK_ROWS // 16) + tl.arange(0, BLOCK_ROWS // 16), count - 1)
    return (expert * count + own).to(tl.int64)


@routine
def sum_products(
    rows: tl.tensor,
    input_scales: tl.tensor,
    scale_stride: int,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    expert: tl.tensor,
    row_ids: tl.tensor,
    row_mask: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    outputs: int,
    inputs: int,
    GATED: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """float32 [BLOCK_ROWS, len(row_ids)], over the inputs from `start` to `stop`, in order.

    The second axis of the grid counts tiles of the weight. `start` is a multiple of `BLOCK_K`.
    rows: [any, inputs], in FP8 if there are `input_scales` [blocks, scale_stride]
    """
    tile, input_ids = tl.program_id(1), tl.arange(0, BLOCK_K)
    row_pointers = rows + row_ids.to(tl.int64)[None, :] * inputs + input_ids[:, None]
    if input_scales is None:
        panels = panels_of(tile, expert, outputs, GATED, BLOCK_ROWS)
    else:
        tl.static_assert(BLOCK_K == _FP8_BLOCK)
        weight_ids, exists = weight_ids_of(tile, outputs, GATED, BLOCK_ROWS)
        weight_rows = 2 * outputs if GATED else outputs
        first_row = tl.cast(expert, tl.int64) * weight_rows
        code_pointers = codes + (first_row + weight_ids)[:, None] * inputs + input_ids[None, :]

    acc = tl.zeros([BLOCK_ROWS, row_ids.shape[0]], tl.float32)
    for turn in range(start // BLOCK_K, tl.cdiv(stop, BLOCK_K)):
        first = turn * BLOCK_K
        input_mask = input_ids < inputs - first
        row_tile = tl.load(row_pointers + first, row_mask[None, :] & input_mask[:, None], 0.0)
        if input_scales is None:
            weight_tile = load_tile(
                codes=codes,
                scales=scales,
                zeros=zeros,
                panels=panels,
                start=first,
                inputs=inputs,
                DTYPE=rows.dtype.element_ty,
                ENCODING=ENCODING,
                GROUP=GROUP,
                RUN=RUN,
                BLOCK_K=BLOCK_K,
            )
            acc = tl.dot(weight_tile, row_tile, acc, input_precision="ieee")
        else:
            weight_tile = tl.load(code_pointers + first, exists[:, None] & input_mask[None, :], 0.0)
            factors = tl.load(input_scales + turn * scale_stride + row_ids, row_mask, 0.0)[None, :]
            if GROUP:
                group_scales = scales + first_row * (inputs // GROUP) + turn * weight_rows
                factors *= tl.load(group_scales + weight_ids, exists, 0.0)[:, None]
            # Tensor cores keep few bits of a sum of FP8 products, so each block starts from zero.
            acc = tl.fma(tl.dot(weight_tile, row_tile), factors, acc)
    return acc


@routine
def finish(
    acc: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    outputs: int,
    biases: int,
    alpha: float,
    limit: float,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """The rows' scales and the epilogue: [weight's rows, tokens] -> [outputs, tokens]

    bias: [experts, biases] in the activations' type, one for each row of the weight or none
    """
    ROWS: tl.constexpr = acc.shape[0]
    TOKENS: tl.constexpr = acc.shape[1]
    weight_ids, exists = weight_ids_of(tl.program_id(1), outputs, ACTIVATION is not None, ROWS)
    weight_rows = outputs if ACTIVATION is None else 2 * outputs
    factors = tl.load(row_scales + expert * weight_rows + weight_ids, exists, 0.0)
    addends = tl.load(bias + expert * biases + weight_ids, exists & (biases > 0), 0.0)
    result = tl.fma(acc, factors[:, None], addends.to(tl.float32)[:, None])
    if ACTIVATION is not None:
        pairs = result.reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1)
        gates, values = tl.split(pairs.reshape(ROWS // 2, TOKENS, 2))
        result = activate_rounded(gates, values, alpha, limit, ACTIVATION, bias.dtype.element_ty)
    return result
