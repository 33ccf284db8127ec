"""One matmul for all experts, each on the pairs of a token and a choice that were routed to it.

It gets as many tiles as any routing could need, and each program finds its expert from the counts.
It sums as a dense layer does, so a pair's bits depend neither on the tiling nor on the other pairs.
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from tailrace_kernels.gpu import matmul
from tailrace_kernels.gpu.activations import activation_arguments
from tailrace_kernels.gpu.compiler import aligned, ceil_div, kernel, next_power_of_2, routine
from tailrace_kernels.gpu.matmul import compute_tile
from tailrace_kernels.gpu.matmul_tilings import MatmulTiling
from tailrace_kernels.gpu.packing import PackedWeight
from tailrace_kernels.gpu.quantized_matmul import tile_arguments
from tailrace_kernels.gpu.quantized_tile import finish, sum_products
from tailrace_kernels.gpu.routing import Assignment
from tailrace_kernels.linear import NO_EPILOGUE, Epilogue, LinearShape

_VARYING = ("tokens", "pairs_per_row", "experts", "biases")


class GroupedLinear(NamedTuple):
    """weight: [experts, rows, inputs], contiguous or packed. The bias is [experts, rows]."""

    weight: Tensor | PackedWeight
    epilogue: Epilogue = NO_EPILOGUE

    def __call__(self, rows: Tensor, assignment: Assignment, tiling: MatmulTiling) -> Tensor:
        """[tokens or pairs, inputs] -> [pairs, outputs]"""
        if isinstance(self.weight, PackedWeight):
            launch, experts = _quantized_grouped_matmul, len(self.weight.codes)
            arguments = tile_arguments(rows, self.weight, self.epilogue, tiling)
        else:
            launch, experts = _grouped_matmul, len(self.weight)
            arguments = _float_arguments(rows, self.weight, self.epilogue, tiling)
        pairs, block_m, outputs = assignment.shares.numel(), tiling.block_m, arguments["outputs"]
        out = rows.new_empty(pairs, outputs)
        # Each expert that has a pair may end in a tile that holds only one.
        most_tiles = (pairs + min(experts, pairs) * (block_m - 1)) // block_m
        launch[matmul.grid(most_tiles, ceil_div(outputs, tiling.block_n))](
            out=out,
            counts=assignment.counts,
            pairs=assignment.pairs,
            tokens=len(assignment.shares),
            pairs_per_row=pairs // len(rows),
            experts=experts,
            EXPERTS_PADDED=next_power_of_2(experts),
            **arguments,
        )
        return out


def _float_arguments(
    rows: Tensor, weight: Tensor, epilogue: Epilogue, tiling: MatmulTiling
) -> dict[str, Any]:
    bias, shape = epilogue.bias, LinearShape.of(weight[0], epilogue)
    return {
        "rows": aligned(rows),
        "weight": weight,
        "bias": weight if bias is None else bias,
        "outputs": shape.outputs,
        "inputs": shape.inputs,
        "biases": 0 if bias is None else bias.shape[1],
        "BLOCK_M": tiling.block_m,
        "BLOCK_N": tiling.block_n,
        "BLOCK_K": tiling.block_k,
        "num_warps": tiling.num_warps,
        "num_stages": tiling.num_stages,
        **activation_arguments(epilogue.activation),
    }


@routine
def _find_tile(
    counts: tl.tensor, experts: int, EXPERTS_PADDED: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's expert, which may be past the last, and its places among that one's pairs."""
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    ids = tl.arange(0, EXPERTS_PADDED)
    tiles = (tl.load(counts + ids, ids < experts, 0) + BLOCK_M - 1) // BLOCK_M
    is_earlier = tl.cumsum(tiles, 0) <= tile
    first_tile = tl.sum(tl.where(is_earlier, tiles, 0))
    return tl.sum(is_earlier.to(tl.int32)), (tile - first_tile) * BLOCK_M + tl.arange(0, BLOCK_M)


@routine
def _store_tile(
    out: tl.tensor, result: tl.tensor, own_pairs: tl.tensor, pair_mask: tl.tensor, outputs: int
) -> None:
    output_ids = tl.program_id(1) * result.shape[0] + tl.arange(0, result.shape[0])
    # Loaded again, so as not to hold registers meanwhile. ".ca" keeps Triton from seeing that.
    pair_ids = tl.load(own_pairs, pair_mask, 0, cache_modifier=".ca").to(tl.int64)
    targets = out + pair_ids[None, :] * outputs + output_ids[:, None]
    mask = pair_mask[None, :] & (output_ids < outputs)[:, None]
    tl.store(targets, result.to(out.dtype.element_ty), mask)


@kernel(varying=_VARYING)
def _grouped_matmul(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    tokens: int,
    pairs_per_row: int,
    experts: int,
    outputs: int,
    inputs: int,
    biases: int,
    alpha: float,
    limit: float,
    ACTIVATION: tl.constexpr,
    EXPERTS_PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Some outputs for a tile of one expert's pairs. Tiles are numbered through all experts.

    No size of the weight is a constant, so the start-up check compiles this on small ones.
    """
    expert, places = _find_tile(counts, experts, EXPERTS_PADDED, BLOCK_M)
    if expert >= experts:
        return
    own_pairs, pair_mask = pairs + expert * tokens + places, places < tl.load(counts + expert)
    weight_rows = outputs if ACTIVATION is None else 2 * outputs
    result = compute_tile(
        rows=rows,
        weight=weight + expert.to(tl.int64) * weight_rows * inputs,
        bias=bias + expert * biases,
        row_ids=tl.load(own_pairs, pair_mask, 0) // pairs_per_row,
        row_mask=pair_mask,
        output_ids=tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N),
        outputs=outputs,
        inputs=inputs,
        biases=biases,
        alpha=alpha,
        limit=limit,
        ACTIVATION=ACTIVATION,
        WHOLE_TURNS=False,
        BLOCK_K=BLOCK_K,
    )
    _store_tile(out, result, own_pairs, pair_mask, outputs)


@kernel(varying=(*_VARYING, "scale_stride"))
def _quantized_grouped_matmul(
    rows: tl.tensor,
    input_scales: tl.tensor,
    scale_stride: int,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    tokens: int,
    pairs_per_row: int,
    experts: int,
    outputs: int,
    inputs: int,
    biases: int,
    alpha: float,
    limit: float,
    ACTIVATION: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    EXPERTS_PADDED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The same, with a narrow weight."""
    expert, places = _find_tile(counts, experts, EXPERTS_PADDED, BLOCK_M)
    if expert >= experts:
        return
    own_pairs, pair_mask = pairs + expert * tokens + places, places < tl.load(counts + expert)
    acc = sum_products(
        rows=rows,
        input_scales=input_scales,
        scale_stride=scale_stride,
        codes=codes,
        scales=scales,
        zeros=zeros,
        expert=expert,
        row_ids=tl.load(own_pairs, pair_mask, 0) // pairs_per_row,
        row_mask=pair_mask,
        start=0,
        stop=inputs,
        outputs=outputs,
        inputs=inputs,
        GATED=ACTIVATION is not None,
        ENCODING=ENCODING,
        GROUP=GROUP,
        RUN=RUN,
        BLOCK_ROWS=BLOCK_N if ACTIVATION is None else 2 * BLOCK_N,
        BLOCK_K=BLOCK_K,
    )
    result = finish(acc, row_scales, bias, expert, outputs, biases, alpha, limit, ACTIVATION)
    _store_tile(out, result, own_pairs, pair_mask, outputs)
