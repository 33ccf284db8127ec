"""How a matmul is cut into programs: the defaults, and the candidates that tuning tries."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, TypeVar

import torch

from tailrace_kernels.gpu.compiler import ceil_div
from tailrace_kernels.gpu.tilings import Key, Tilings
from tailrace_kernels.linear import LinearShape

BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 4096)
"""A batch gets the tiling of the first that holds its tokens, or else of the last."""

_DEFAULT_SHARED_BYTES = 96 * 1024  # Every GPU since Ampere has this much for a program.
_MAX_STAGES = 8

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
