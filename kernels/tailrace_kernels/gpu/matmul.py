"""A matmul that gives a token the same bits in any batch and under any tiling.

One program computes each output. It goes through the inputs once, in order, into one float32
accumulator, so a tiling decides only which outputs share a program. The weight is the left operand
of the dot: the instruction is then the same for 16 tokens as for 128.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, TypeVar

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.gpu.activations import activate_rounded, activation_arguments
from tailrace_kernels.gpu.compiler import aligned, ceil_div, kernel, routine
from tailrace_kernels.gpu.pointwise import gate
from tailrace_kernels.gpu.tilings import Key, Tilings
from tailrace_kernels.linear import Epilogue, LinearShape

BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 4096)
"""A batch gets the tiling of the first that holds its tokens, or else of the last."""

_DEFAULT_SHARED_BYTES = 96 * 1024  # Every GPU since Ampere has this much for a program.
_MAX_STAGES = 8
_GROUP_TILES = 8  # Tiles of tokens that stay in the L2 cache while the weight streams through.

T = TypeVar("T")


class MatmulTiling(NamedTuple):
    block_m: int  # Tokens.
    block_n: int  # Outputs. A gated layer reads two rows of the weight for each.
    block_k: int  # Inputs in each turn of the loop.
    num_warps: int
    num_stages: int
    splits: int = 1  # Programs that share a tile's inputs. Only for a narrow weight.


CUBLAS = MatmulTiling(0, 0, 0, 0, 0)
"""In place of a tiling: torch does the matmul, in an order that changes with the batch."""


class MatmulCase(NamedTuple):
    """All that a tiling is chosen by."""

    shape: LinearShape
    dtype: torch.dtype
    tokens: int  # One of `BUCKETS`.
    batch_invariant: bool

    @property
    def key(self) -> Key:
        shape, dtype = self.shape, str(self.dtype).removeprefix("torch.")
        epilogue = "gated" if shape.gated else "plain"
        mode = "invariant" if self.batch_invariant else "default"
        return dtype, shape.outputs, shape.inputs, epilogue, self.tokens, mode

    @property
    def suits_large_tiles(self) -> bool:
        """float32 has no tensor cores, and unaligned rows take a register for each element."""
        return self.dtype.itemsize == 2 and self.shape.inputs % 16 == 0

    def weight_rows(self, block_n: int) -> int:
        return 2 * block_n if self.shape.gated else block_n

    def stage_bytes(self, block_m: int, block_n: int, block_k: int) -> int:
        """The shared memory that each stage of the pipeline takes."""
        return (block_m + self.weight_rows(block_n)) * block_k * self.dtype.itemsize

    def fills(self, num_sms: int, block_m: int, block_n: int) -> bool:
        """Whether three of four multiprocessors get a program."""
        programs = ceil_div(self.tokens, block_m) * ceil_div(self.shape.outputs, block_n)
        return programs >= 0.75 * num_sms


def default_tiling(case: MatmulCase, num_sms: int) -> MatmulTiling:
    """Unmeasured, the kernel replaces cuBLAS only where it must, or has the least to lose.

    That is a gated layer in a small batch: reading the weight takes all the time, there are
    programs enough without splitting the inputs, and the activation needs no launch of its own.
    """
    tiling = _largest_filling(case, num_sms)
    is_small_and_gated = case.shape.gated and case.tokens == BUCKETS[0] and case.suits_large_tiles
    fills = case.fills(num_sms, tiling.block_m, tiling.block_n)
    return tiling if case.batch_invariant or (is_small_and_gated and fills) else CUBLAS


def _largest_filling(case: MatmulCase, num_sms: int) -> MatmulTiling:
    """With 64 outputs or more, and four warps, all these use one tensor-core instruction."""
    if not case.suits_large_tiles:
        block_m = 16 if case.tokens <= 32 or case.shape.gated else 64
        return MatmulTiling(block_m=block_m, block_n=64, block_k=16, num_warps=4, num_stages=2)
    tiles = [(128, 64), (64, 64), (32, 64), (16, 64)]
    if case.shape.outputs % 16:  # Each element then needs its own address, and 128 tokens spill.
        tiles.pop(0)
    elif not case.shape.gated:
        tiles.insert(0, (128, 128))
    filling = (tile for tile in tiles if tile[0] <= case.tokens and case.fills(num_sms, *tile))
    block_m, block_n = next(filling, tiles[-1])
    return pipelined(case, block_m, block_n, block_k=64)


def pipelined(
    case: MatmulCase,
    block_m: int,
    block_n: int,
    block_k: int,
    shared_bytes: int = _DEFAULT_SHARED_BYTES,
) -> MatmulTiling:
    """With as many stages as fit, and at most 128 accumulators for a thread."""
    stages = min(shared_bytes // case.stage_bytes(block_m, block_n, block_k), _MAX_STAGES)
    warps = 8 if block_m * case.weight_rows(block_n) > 128 * 128 else 4
    return MatmulTiling(block_m, block_n, block_k, num_warps=warps, num_stages=stages)


def candidate_tilings(case: MatmulCase, num_sms: int, shared_bytes: int) -> list[MatmulTiling]:
    """The default first. `shared_bytes` is the most that the card gives a program."""
    candidates = [default_tiling(case, num_sms), _largest_filling(case, num_sms)]
    if not case.batch_invariant:
        candidates.append(CUBLAS)
    if case.suits_large_tiles:
        whole = shared_bytes - 1024  # Blackwell keeps its barriers there too.
        budgets = min(_DEFAULT_SHARED_BYTES, whole), whole  # Two programs to an H100's SM, or one.
        tilings = (pipelined(case, *tile, size) for tile, size in product(_tiles(case), budgets))
        candidates += (tiling for tiling in tilings if tiling.num_stages >= 3)
    return list(dict.fromkeys(candidates))


def _tiles(case: MatmulCase) -> list[tuple[int, int, int]]:
    """(block_m, block_n, block_k). Few, since each is compiled for every epilogue."""
    widest = 64 if case.shape.gated else 128
    small = [(16, 64, 64), (16, 64, 128), (16, 64, 256), (32, 64, 128), (64, 64, 128)]
    large = [(64, 64, 64), (64, widest, 64), (128, 64, 64), (128, widest, 64), (256, widest, 64)]
    large.append((128, 2 * widest, 64))
    # More programs for a weight of few outputs. From Hopper on these use an older instruction,
    # which rounds alike. NVIDIA does not promise that, so start-up compares the bits.
    narrow = [(16, 16, 256), (16, 32, 256), (32, 32, 128)]
    least = min(case.tokens // 4, 64)
    return [tile for tile in (*narrow, *small, *large) if least <= tile[0] <= case.tokens]


def choose_tilings(
    shape: LinearShape, dtype: torch.dtype, batch_invariant: bool, tilings: Tilings, num_sms: int
) -> list[MatmulTiling]:
    """One for each of `BUCKETS`."""
    chosen = []
    for tokens in BUCKETS:
        case = MatmulCase(shape, dtype, tokens, batch_invariant)
        default = default_tiling(case, num_sms)
        tiling = tilings.choose("matmul", case.key, default)
        chosen.append(default if batch_invariant and tiling == CUBLAS else tiling)
    return chosen


def for_batch(by_bucket: Sequence[T], tokens: int) -> T:
    """The last also serves all larger batches."""
    return by_bucket[min(bisect_left(BUCKETS, tokens), len(by_bucket) - 1)]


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
