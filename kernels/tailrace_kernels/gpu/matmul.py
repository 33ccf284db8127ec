"""A matmul that gives a token the same bits in any batch and under any tiling.

One program computes each output. It goes through the inputs once, in order, into one float32
accumulator, so a tiling decides only which outputs share a program. The weight is the left operand
of the dot: the instruction is then the same for 16 tokens as for 128.
"""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.gpu.activations import activate_rounded, activation_arguments
from tailrace_kernels.gpu.compiler import aligned, ceil_div, kernel, routine
from tailrace_kernels.gpu.matmul_tilings import CUBLAS, MatmulTiling, for_batch
from tailrace_kernels.gpu.pointwise import gate
from tailrace_kernels.linear import Epilogue, LinearShape

_GROUP_TILES = 8  # Tiles of tokens that stay in the L2 cache while the weight streams through.


class DenseLinear:
    def __init__(self, weight: Tensor, epilogue: Epilogue, tilings: Sequence[MatmulTiling]) -> None:
        """`tilings` are by bucket."""
        self._weight = weight
        self._epilogue = epilogue
        self._tilings = tilings

    def __call__(self, rows: Tensor) -> Tensor:
        return matmul(rows, self._weight, self._epilogue, for_batch(self._tilings, len(rows)))

    def lookup(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self._weight)


def matmul(rows: Tensor, weight: Tensor, epilogue: Epilogue, tiling: MatmulTiling) -> Tensor:
    """[tokens, inputs] -> [tokens, outputs]. `weight` must be contiguous."""
    bias, activation = epilogue
    if tiling == CUBLAS:
        out = functional.linear(rows, weight, bias)
        if activation is None:
            return out
        gates, values = out.chunk(2, dim=1)
        return gate(gates, values, activation)
    tokens, inputs = rows.shape
    outputs = LinearShape.of(weight, epilogue).outputs
    out = rows.new_empty(tokens, outputs)
    _matmul[grid(max(ceil_div(tokens, tiling.block_m), 1), ceil_div(outputs, tiling.block_n))](
        rows=aligned(rows),
        weight=weight,
        bias=weight if bias is None else bias,
        out=out,
        tokens=tokens,
        outputs=outputs,
        inputs=inputs,
        biases=0 if bias is None else len(bias),
        WHOLE_TURNS=inputs % tiling.block_k == 0,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **activation_arguments(activation),
    )
    return out


def grid(token_tiles: int, output_tiles: int) -> tuple[int, int, int]:
    """The last axis counts groups of token tiles, and the first the tiles in a group."""
    groups = ceil_div(token_tiles, _GROUP_TILES)
    return ceil_div(token_tiles, groups), output_tiles, groups


@kernel(varying=("tokens", "biases"))
def _matmul(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    outputs: int,
    inputs: int,
    biases: int,
    alpha: float,
    limit: float,
    ACTIVATION: tl.constexpr,
    WHOLE_TURNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile of `out` [tokens, outputs]. Sizes are arguments, so layers share variants."""
    first_token = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M
    if first_token >= tokens:
        return
    token_ids = first_token + tl.arange(0, BLOCK_M)
    output_ids = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    result = compute_tile(
        rows=rows,
        weight=weight,
        bias=bias,
        row_ids=token_ids,
        row_mask=token_ids < tokens,
        output_ids=output_ids,
        outputs=outputs,
        inputs=inputs,
        biases=biases,
        alpha=alpha,
        limit=limit,
        ACTIVATION=ACTIVATION,
        WHOLE_TURNS=WHOLE_TURNS,
        BLOCK_K=BLOCK_K,
    )
    targets = out + token_ids.to(tl.int64)[None, :] * outputs + output_ids[:, None]
    mask = (token_ids < tokens)[None, :] & (output_ids < outputs)[:, None]
    tl.store(targets, result.to(out.dtype.element_ty), mask)


@routine
def compute_tile(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    row_ids: tl.tensor,
    row_mask: tl.tensor,
    output_ids: tl.tensor,
    outputs: int,
    inputs: int,
    biases: int,
    alpha: float,
    limit: float,
    ACTIVATION: tl.constexpr,
    WHOLE_TURNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """float32 [len(output_ids), len(row_ids)], with the epilogue.

    rows: [any, inputs]
    weight: [outputs, inputs], or with an activation the gates' rows and then as many more
    bias: [biases], one for each row of `weight` or none
    """
    input_ids = tl.arange(0, BLOCK_K)
    weight_ids = tl.minimum(output_ids, outputs - 1)  # Past the end, the last row is read again.
    row_pointers = rows + row_ids.to(tl.int64)[None, :] * inputs + input_ids[:, None]
    weight_pointers = weight + weight_ids.to(tl.int64)[:, None] * inputs + input_ids[None, :]
    up_offset = tl.cast(outputs, tl.int64) * inputs

    acc = tl.zeros([output_ids.shape[0], row_ids.shape[0]], tl.float32)
    up = tl.zeros_like(acc)
    for start in range(0, inputs, BLOCK_K):
        input_mask = (input_ids < inputs - start) | WHOLE_TURNS
        row_tile = tl.load(row_pointers, row_mask[None, :] & input_mask[:, None], 0.0)
        weight_tile = tl.load(weight_pointers, input_mask[None, :], 0.0)
        acc = tl.dot(weight_tile, row_tile, acc, input_precision="ieee")
        if ACTIVATION is not None:
            up_tile = tl.load(weight_pointers + up_offset, input_mask[None, :], 0.0)
            up = tl.dot(up_tile, row_tile, up, input_precision="ieee")
        row_pointers += BLOCK_K
        weight_pointers += BLOCK_K

    bias_mask = weight_ids < biases
    acc += tl.load(bias + weight_ids, bias_mask, 0.0).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        up += tl.load(bias + outputs + weight_ids, bias_mask, 0.0).to(tl.float32)[:, None]
        acc = activate_rounded(acc, up, alpha, limit, ACTIVATION, rows.dtype.element_ty)
    return acc
