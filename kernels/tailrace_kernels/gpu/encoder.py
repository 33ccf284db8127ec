"""What only encoders need: the layer norm, the exact GELU, and attention without a cache.

Tiles depend on the model alone, and start at a sequence's first token. So these give a token the
same bits in any batch.
"""

import math

import triton.language as tl
from torch import Tensor

from tailrace_kernels.backend import LayerNormWeights, WholeSequences
from tailrace_kernels.gpu.compiler import ceil_div, kernel, next_power_of_2, row_stride

_GELU_TILE = 1024
_QUERY_TILE, _KEY_TILE = 32, 32
_ROOT_OF_HALF = tl.constexpr(math.sqrt(0.5))


def add_layer_norm(rows: Tensor, update: Tensor, norm: LayerNormWeights) -> Tensor:
    tokens, width = rows.shape
    out, tile = rows.new_empty(tokens, width), next_power_of_2(width)
    _add_layer_norm[(tokens,)](
        rows=rows,
        update=update,
        weight=norm.weight,
        bias=norm.bias,
        out=out,
        stride=row_stride(rows),
        update_stride=row_stride(update),
        eps=float(norm.eps),
        WIDTH=width,
        TILE=tile,
        num_warps=min(max(tile // 512, 1), 16),
    )
    return out


def gelu(rows: Tensor) -> None:
    tokens, width = rows.shape
    grid = tokens, ceil_div(width, _GELU_TILE)
    _gelu[grid](rows=rows, width=width, stride=row_stride(rows), TILE=_GELU_TILE)


def attend_whole(qkv: Tensor, sequences: WholeSequences, heads: int) -> Tensor:
    head_size = qkv.shape[1] // 3 // heads
    out = qkv.new_empty(len(qkv), heads * head_size)
    grid = len(sequences.starts) - 1, heads, ceil_div(sequences.longest, _QUERY_TILE)
    _attend_whole[grid](
        qkv=qkv,
        starts=sequences.starts,
        out=out,
        stride=row_stride(qkv),
        scale=head_size**-0.5,
        HEADS=heads,
        HEAD_SIZE=head_size,
        HEAD_TILE=next_power_of_2(head_size, at_least=16),
        QUERY_TILE=_QUERY_TILE,
        KEY_TILE=_KEY_TILE,
        num_warps=8 if qkv.itemsize == 4 else 4,
    )
    return out


@kernel()
def _add_layer_norm(
    rows: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    stride: int,
    update_stride: int,
    eps: float,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    mask = columns < WIDTH
    values = tl.load(rows + token * stride + columns, mask, 0.0).to(tl.float32)
    values += tl.load(update + token * update_stride + columns, mask, 0.0).to(tl.float32)
    values = tl.where(mask, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    values = values * tl.load(weight + columns, mask, 0.0) + tl.load(bias + columns, mask, 0.0)
    tl.store(out + token * WIDTH + columns, values.to(out.dtype.element_ty), mask)


@kernel()
def _gelu(rows: tl.tensor, width: int, stride: int, TILE: tl.constexpr) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    targets = rows + tl.program_id(0).to(tl.int64) * stride + columns
    values = tl.load(targets, columns < width, 0.0).to(tl.float32)
    values *= 0.5 + 0.5 * tl.erf(values * _ROOT_OF_HALF)
    tl.store(targets, values.to(rows.dtype.element_ty), columns < width)


@kernel(varying=("starts",))
def _attend_whole(
    qkv: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    stride: int,
    scale: float,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """A program has one tile of queries, in one head of one sequence."""
    first, stop = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    first_query = first + tl.program_id(2) * QUERY_TILE
    if first_query >= stop:
        return
    width = HEADS * HEAD_SIZE
    in_head = (tl.arange(0, HEAD_TILE) < HEAD_SIZE)[None, :]
    columns = (tl.program_id(1) * HEAD_SIZE + tl.arange(0, HEAD_TILE))[None, :]
    tokens = (first_query + tl.arange(0, QUERY_TILE)).to(tl.int64)[:, None]
    queries = tl.load(qkv + tokens * stride + columns, (tokens < stop) & in_head, 0.0)
    row_max = tl.full([QUERY_TILE], -float("inf"), tl.float32)
    row_sum = tl.zeros([QUERY_TILE], tl.float32)
    acc = tl.zeros([QUERY_TILE, HEAD_TILE], tl.float32)
    for start in range(first, stop, KEY_TILE):
        others = (start + tl.arange(0, KEY_TILE)).to(tl.int64)
        sources = qkv + others[:, None] * stride + columns
        mask = (others < stop)[:, None] & in_head
        keys = tl.load(sources + width, mask, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where((others < stop)[None, :], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        alpha, probs = tl.exp(row_max - new_max), tl.exp(scores - new_max[:, None])
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(probs, 1)
        values = tl.load(sources + 2 * width, mask, 0.0)
        acc = tl.dot(probs.to(values.dtype), values, acc * alpha[:, None], input_precision="ieee")
    result = (acc / row_sum[:, None]).to(out.dtype.element_ty)
    tl.store(out + tokens * width + columns, result, (tokens < stop) & in_head)
