"""A dense layer with a narrow weight.

A small batch has too few tiles to fill a GPU, so the inputs are cut into segments, each with a
program of its own. The last to finish adds their sums, from first to last. Under `batch_invariant`,
a program that takes all inputs restarts its sums at the same places, and so gets the same bits.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from tailrace_kernels.gpu import fp8, matmul, matmul_tilings
from tailrace_kernels.gpu.activations import activation_arguments
from tailrace_kernels.gpu.compiler import aligned, ceil_div, kernel, routine
from tailrace_kernels.gpu.matmul_tilings import CUBLAS, MatmulTiling
from tailrace_kernels.gpu.packing import PackedWeight
from tailrace_kernels.gpu.pointwise import gate
from tailrace_kernels.gpu.quantized_tile import finish, panels_of, sum_products, weight_ids_of
from tailrace_kernels.gpu.quantized_tilings import MAX_SPLIT_TOKENS, segment_inputs
from tailrace_kernels.gpu.unpacking import load_tile
from tailrace_kernels.linear import Epilogue

_WIDEN_ROWS, _WIDEN_INPUTS = 64, 128


class QuantizedLinear:
    def __init__(
        self,
        weight: PackedWeight,
        epilogue: Epilogue,
        tilings: Sequence[MatmulTiling],
        segments: int = 1,
    ) -> None:
        """`tilings` are by bucket. Those that do not split sum in `segments` parts."""
        self._weight = weight
        self._epilogue = epilogue
        self._tilings = tilings
        self._segments = segments
        tiles = [self._tiles(MAX_SPLIT_TOKENS, each) for each in tilings if each.splits > 1]
        counters = max((down * across for down, across in tiles), default=1)
        self._arrivals = weight.row_scales.new_zeros(counters, dtype=torch.int32)

    def __call__(self, rows: Tensor) -> Tensor:
        tiling = matmul_tilings.for_batch(self._tilings, len(rows))
        if tiling != CUBLAS:
            return self._launch(rows, tiling)
        if self._weight.layout.has_fp8_inputs:
            return _scaled_mm(rows, self._weight, self._epilogue)
        return matmul.matmul(rows, widen(self._weight, rows.dtype), self._epilogue, CUBLAS)

    def lookup(self, ids: Tensor) -> Tensor:
        raise TypeError("Embeddings must be in floats")

    def _tiles(self, tokens: int, tiling: MatmulTiling) -> tuple[int, int]:
        outputs = self._weight.shape.outputs
        return max(ceil_div(tokens, tiling.block_m), 1), ceil_div(outputs, tiling.block_n)

    def _launch(self, rows: Tensor, tiling: MatmulTiling) -> Tensor:
        shape, tokens, is_split = self._weight.shape, len(rows), tiling.splits > 1
        out = rows.new_empty(tokens, shape.outputs)
        segment = segment_inputs(shape.inputs, tiling.splits if is_split else self._segments)
        token_tiles, output_tiles = self._tiles(tokens, tiling)
        grid, partials = matmul.grid(token_tiles, output_tiles), None
        if is_split:
            assert tokens <= MAX_SPLIT_TOKENS
            grid = token_tiles, output_tiles, ceil_div(shape.inputs, segment)
            width = output_tiles * tiling.block_n * (2 if shape.gated else 1)
            partials = rows.new_empty(tokens, grid[2], width, dtype=torch.float32)
        _quantized_matmul[grid](
            out=out,
            partials=partials,
            arrivals=self._arrivals,
            tokens=tokens,
            segment=segment,
            RESTARTS=not is_split and self._segments > 1,
            **tile_arguments(rows, self._weight, self._epilogue, tiling),
        )
        return out


def tile_arguments(
    rows: Tensor, weight: PackedWeight, epilogue: Epilogue, tiling: MatmulTiling
) -> dict[str, Any]:
    """For a kernel that calls `sum_products` and `finish`. It may launch the inputs' quantising."""
    bias, activation = epilogue
    quantized = fp8.quantize_rows(rows, by_block=True) if weight.layout.has_fp8_inputs else None
    return {
        "rows": quantized.codes if quantized else aligned(rows),
        "input_scales": quantized.scales if quantized else None,
        "scale_stride": quantized.scales.shape[1] if quantized else 0,
        # Without one, a tensor of the same type and alignment, so that nothing compiles anew.
        "bias": weight.row_scales.view(rows.dtype) if bias is None else bias,
        "biases": 0 if bias is None else bias.shape[-1],
        "BLOCK_M": tiling.block_m,
        "BLOCK_N": tiling.block_n,
        "BLOCK_K": tiling.block_k,
        "num_warps": tiling.num_warps,
        "num_stages": tiling.num_stages,
        **weight.arguments(),
        **activation_arguments(activation),
    }


def _scaled_mm(rows: Tensor, weight: PackedWeight, epilogue: Epilogue) -> Tensor:
    """torch tells scales by row from scales by block by their shapes and strides."""
    inputs = fp8.quantize_rows(rows, by_block=weight.scales is not None)
    out = torch._scaled_mm(
        inputs.codes,
        weight.codes[0].T,
        scale_a=inputs.scales.view(-1, 1) if weight.scales is None else inputs.scales.T,
        scale_b=weight.row_scales if weight.scales is None else weight.scales[0],
        out_dtype=rows.dtype,
    )[: len(rows)]
    if epilogue.bias is not None:
        out += epilogue.bias
    if epilogue.activation is None:
        return out
    gates, values = out.chunk(2, dim=1)
    return gate(gates, values, epilogue.activation)


def widen(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """[rows, inputs], for one matmul of so many tokens that this takes little of its time."""
    shape, rows = weight.shape, weight.row_scales.shape[1]
    out = weight.row_scales.new_empty(rows, shape.inputs, dtype=dtype)
    panels = weight.codes.shape[1]
    _widen[(ceil_div(shape.inputs, _WIDEN_INPUTS), ceil_div(16 * panels, _WIDEN_ROWS))](
        out=out,
        GATED=shape.gated,
        BLOCK_ROWS=_WIDEN_ROWS,
        BLOCK_K=_WIDEN_INPUTS,
        **weight.arguments(),
    )
    return out


@kernel(varying=("tokens", "biases", "scale_stride", "segment"))
def _quantized_matmul(
    rows: tl.tensor,
    input_scales: tl.tensor,
    scale_stride: int,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    tokens: int,
    outputs: int,
    inputs: int,
    biases: int,
    segment: int,
    alpha: float,
    limit: float,
    ACTIVATION: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    RESTARTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One tile of `out` [tokens, outputs], or with `partials` one segment's part of it.

    partials: float32 [tokens, segments, the rows of all tiles], or None
    arrivals: [tiles], each tile's finished segments; 0 between launches
    """
    BLOCK_ROWS: tl.constexpr = BLOCK_N if ACTIVATION is None else 2 * BLOCK_N
    if partials is None:
        first_token = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M
        first_input = 0
    else:
        first_token, first_input = tl.program_id(0) * BLOCK_M, tl.program_id(2) * segment
    if first_token >= tokens:
        return
    token_ids = first_token + tl.arange(0, BLOCK_M)

    acc = tl.zeros([BLOCK_ROWS, BLOCK_M], tl.float32)
    for index in range(tl.cdiv(inputs, segment) if RESTARTS else 1):
        start = first_input + index * segment
        sums = sum_products(
            rows=rows,
            input_scales=input_scales,
            scale_stride=scale_stride,
            codes=codes,
            scales=scales,
            zeros=zeros,
            expert=0,
            row_ids=token_ids,
            row_mask=token_ids < tokens,
            start=start,
            stop=tl.minimum(start + segment, inputs),
            outputs=outputs,
            inputs=inputs,
            GATED=ACTIVATION is not None,
            ENCODING=ENCODING,
            GROUP=GROUP,
            RUN=RUN,
            BLOCK_ROWS=BLOCK_ROWS,
            BLOCK_K=BLOCK_K,
        )
        acc = acc + sums if RESTARTS else sums

    if partials is not None:
        width, splits = tl.num_programs(1) * BLOCK_ROWS, tl.num_programs(2)
        columns = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        slots = partials + token_ids[None, :] * splits * width + columns
        tl.store(slots + tl.program_id(2) * width, acc, token_ids[None, :] < tokens)
        tl.debug_barrier()  # One thread counts, after the stores of all.
        counter = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") < splits - 1:
            return
        tl.store(counter, 0)
        acc = _sum_splits(slots, token_ids[None, :] < tokens, splits, width)

    result = finish(acc, row_scales, bias, 0, outputs, biases, alpha, limit, ACTIVATION)
    output_ids = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    targets = out + token_ids.to(tl.int64)[None, :] * outputs + output_ids[:, None]
    mask = (token_ids < tokens)[None, :] & (output_ids < outputs)[:, None]
    tl.store(targets, result.to(out.dtype.element_ty), mask)


@routine
def _sum_splits(slots: tl.tensor, mask: tl.tensor, splits: tl.tensor, width: int) -> tl.tensor:
    """Other multiprocessors wrote them, so the loads go past this one's cache."""
    UNROLL: tl.constexpr = 8 if slots.numel <= 1024 else 2  # So that the loads overlap.
    total = tl.zeros(slots.shape, tl.float32)
    for base in range(0, splits, UNROLL):
        for ahead in tl.static_range(UNROLL):
            exists = mask & (base + ahead < splits)
            total += tl.load(slots + (base + ahead) * width, exists, 0.0, cache_modifier=".cg")
    return total


@kernel()
def _widen(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    outputs: int,
    inputs: int,
    GATED: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    start, tile = tl.program_id(0) * BLOCK_K, tl.program_id(1)
    weights = load_tile(
        codes=codes,
        scales=scales,
        zeros=zeros,
        panels=panels_of(tile, 0, outputs, GATED, BLOCK_ROWS),
        start=start,
        inputs=inputs,
        DTYPE=out.dtype.element_ty,
        ENCODING=ENCODING,
        GROUP=GROUP,
        RUN=RUN,
        BLOCK_K=BLOCK_K,
    )
    weight_ids, exists = weight_ids_of(tile, outputs, GATED, BLOCK_ROWS)
    scaled = weights.to(tl.float32) * tl.load(row_scales + weight_ids, exists, 0.0)[:, None]
    input_ids = start + tl.arange(0, BLOCK_K)[None, :]
    targets = out + weight_ids.to(tl.int64)[:, None] * inputs + input_ids
    tl.store(targets, scaled.to(out.dtype.element_ty), exists[:, None] & (input_ids < inputs))
