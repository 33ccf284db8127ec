"""LoRA in one operation for each layer, with float32 sums in a fixed order.

A step's tokens are sorted by slot into bands, each of one tile's rows. A task takes a band through
both matrices of one part, so the product between them never leaves its thread.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.cpu.intrinsics.compiler import ceil_div, routine
from tailrace_kernels.cpu.intrinsics.memory import (
    DType,
    Pointer,
    allocate,
    at,
    itemsize,
    pointer_to,
    prefetch,
)
from tailrace_kernels.cpu.intrinsics.target import PANEL
from tailrace_kernels.cpu.intrinsics.tile import Tile, accumulate, store_tile, zero_tile
from tailrace_kernels.cpu.intrinsics.vector import LANES
from tailrace_kernels.cpu.matmul.strips import TILE_ROWS
from tailrace_kernels.cpu.operation import (
    Address,
    Executor,
    Floats,
    Ints,
    Rows,
    Split,
    Task,
    row_at,
    row_stride,
    share,
    task_kernel,
    unpack,
)
from tailrace_kernels.cpu.pointwise import add_row, scale_row
from tailrace_kernels.lora import LoraMatrices, LoraShape, LoraWeights

_BAND_ROWS = TILE_ROWS
_HALF_BAND_ROWS = _BAND_ROWS // 2
# A band is its slot, its number of tokens, and those tokens.
_SLOT, _COUNT, _TOKENS = range(3)
_BAND_INTS = _TOKENS + _BAND_ROWS
_PREFETCH_BYTES = 4096


class SortArgs(NamedTuple):
    token_slots: Ints  # [tokens]
    bands: Ints  # [tokens or more, _BAND_INTS]
    num_bands: Ints  # [1]
    slots: int


class UpdateArgs(NamedTuple):
    out: Rows  # [tokens, all widths]
    rows: Rows  # [tokens, inputs]
    bands: Ints
    num_bands: Ints
    weights: Address  # [slots, slot_size]
    slot_size: int
    part_starts: Ints  # [parts + 1], columns of `out`
    ranks: Ints  # [parts, slots], 0 where there is no update
    offsets: Ints  # [parts, slots], of A in its slot, in units of `LANES`. B follows it.
    scales: Floats  # [parts, slots]
    parts: int
    slots: int
    inputs: int
    scratch: Rows


class CpuLora:
    """An adapter lies in its slot in the order of its use, without gaps, whatever its rank."""

    def __init__(self, shape: LoraShape, weight_dtype: torch.dtype, executor: Executor) -> None:
        self._shape = shape
        self._executor = executor
        # Most adapters are saved in float32, of which bfloat16 would keep three bits less.
        self._dtype = torch.float32 if weight_dtype == torch.float32 else torch.float16
        slot_size = sum(
            _round_up(shape.max_rank, LANES) * layer.inputs
            + shape.max_rank * _round_up(width, PANEL)
            for layer in shape.layers
            for width in layer.widths
        )
        self._weights = allocate(shape.slots * slot_size, self._dtype).view(shape.slots, -1)
        self.nbytes = self._weights.nbytes
        sizes = [(len(layer.widths), shape.slots) for layer in shape.layers]
        self._ranks = [torch.zeros(size, dtype=torch.int32) for size in sizes]
        self._offsets = [torch.zeros(size, dtype=torch.int32) for size in sizes]
        self._scales = [torch.zeros(size) for size in sizes]
        self._part_starts = [
            torch.tensor([0, *itertools.accumulate(layer.widths)], dtype=torch.int32)
            for layer in shape.layers
        ]
        self._bands = torch.zeros(0, _BAND_INTS, dtype=torch.int32)
        self._num_bands = torch.zeros(1, dtype=torch.int32)

    def load(self, slot: int, weights: LoraWeights) -> None:
        offset = 0
        for layer, parts in enumerate(weights):
            for part, matrices in enumerate(parts):
                self._ranks[layer][part, slot] = len(matrices.a) if matrices else 0
                if matrices:
                    self._offsets[layer][part, slot] = offset // LANES
                    self._scales[layer][part, slot] = matrices.scale
                    offset += _pack(matrices, self._weights[slot, offset:])

    def assign(self, token_slots: Tensor) -> None:
        if len(token_slots) > len(self._bands):
            with self._executor.unchecked():
                self._bands = torch.zeros(len(token_slots), _BAND_INTS, dtype=torch.int32)
        args = SortArgs(token_slots, self._bands, self._num_bands, self._shape.slots)
        self._executor.submit(_sort_into_bands, args)

    def add_update(self, layer: int, rows: Tensor, out: Tensor) -> None:
        inputs, widths = self._shape.layers[layer]
        scratch_row = PANEL + _round_up(self._shape.max_rank, LANES) + inputs
        args = UpdateArgs(
            out=out,
            rows=rows,
            bands=self._bands,
            num_bands=self._num_bands,
            weights=self._weights,
            slot_size=self._weights.shape[1],
            part_starts=self._part_starts[layer],
            ranks=self._ranks[layer],
            offsets=self._offsets[layer],
            scales=self._scales[layer],
            parts=len(widths),
            slots=self._shape.slots,
            inputs=inputs,
            scratch=self._executor.scratch(_BAND_ROWS * scratch_row),
        )
        self._executor.submit(_add_update, args, self._dtype, pieces_per_token=len(widths))


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _pack(matrices: LoraMatrices, target: Tensor) -> int:
    """A as [panels, inputs, LANES], and then B as [panels, rank, PANEL]. Returns their size."""
    size = 0
    for matrix, lanes in [(matrices.a, LANES), (matrices.b, PANEL)]:
        padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % lanes))
        panels = padded.reshape(-1, lanes, matrix.shape[1]).mT
        target[size : size + panels.numel()].view(panels.shape).copy_(panels)
        size += panels.numel()
    return size


@task_kernel(Split.NONE)
def _sort_into_bands(words: Pointer, task: Task) -> None:
    args = unpack(SortArgs, words)
    count = 0
    band = args.bands
    for slot in range(args.slots):
        filled = _BAND_ROWS
        for token in range(task.tokens):
            if args.token_slots[token] == slot:
                if filled == _BAND_ROWS:
                    band = at(args.bands, count * _BAND_INTS)
                    band[_SLOT] = slot
                    count += 1
                    filled = 0
                band[_TOKENS + filled] = token
                filled += 1
                band[_COUNT] = filled
    args.num_bands[0] = count


class _Piece(NamedTuple):
    """One band and one part."""

    tokens: Pointer
    num_tokens: int
    rows: Pointer  # [rows of the tile, inputs]
    stride: int
    inputs: int
    weights: Pointer
    rank: int
    scale: float
    column: int
    width: int
    scratch: Pointer  # For a tile of outputs, and then for `rows @ a.T`.


@task_kernel(Split.BY_PIECES)
def _add_update(words: Pointer, task: Task, dtype: DType) -> None:
    args = unpack(UpdateArgs, words)
    gathered = row_at(args.scratch, task.thread)
    for index in share(task, args.num_bands[0] * args.parts):
        band, part = at(args.bands, index // args.parts * _BAND_INTS), index % args.parts
        entry = part * args.slots + band[_SLOT]
        if args.ranks[entry] == 0:
            continue
        tokens, count = at(band, _TOKENS), band[_COUNT]
        rows, stride = row_at(args.rows, tokens[0]), row_stride(args.rows)
        height = 1 if count == 1 else _HALF_BAND_ROWS if count <= _HALF_BAND_ROWS else _BAND_ROWS
        if count != height or tokens[count - 1] - tokens[0] != count - 1:
            rows, stride = gathered, args.inputs
            for row in range(height):  # The last token fills the rest of the tile.
                source = row_at(args.rows, tokens[min(row, count - 1)])
                scale_row(source, args.inputs, 1.0, at(gathered, row * stride))
        start = band[_SLOT] * args.slot_size + args.offsets[entry] * LANES
        piece = _Piece(
            tokens=tokens,
            num_tokens=count,
            rows=rows,
            stride=stride,
            inputs=args.inputs,
            weights=at(pointer_to(args.weights, dtype), start),
            rank=args.ranks[entry],
            scale=args.scales[entry],
            column=args.part_starts[part],
            width=args.part_starts[part + 1] - args.part_starts[part],
            scratch=at(gathered, _BAND_ROWS * args.inputs),
        )
        # A tile's height must be a constant, for its accumulators to stay in registers.
        if height == 1:
            _update(piece, args.out, zero_tile(1, 1, LANES), zero_tile(1, 1, PANEL))
        elif height == _HALF_BAND_ROWS:
            narrow = zero_tile(_HALF_BAND_ROWS, 1, LANES)
            _update(piece, args.out, narrow, zero_tile(_HALF_BAND_ROWS, 1, PANEL))
        else:
            narrow = zero_tile(_BAND_ROWS, 1, LANES)
            _update(piece, args.out, narrow, zero_tile(_BAND_ROWS, 1, PANEL))


@routine
def _update(piece: _Piece, out: Rows, rank_zeros: Tile, output_zeros: Tile) -> None:
    weights = piece.weights
    ahead = _PREFETCH_BYTES // itemsize(weights)
    padded_rank = ceil_div(piece.rank, LANES) * LANES
    reduced = at(piece.scratch, _BAND_ROWS * PANEL)  # [rows of the tile, padded_rank]
    for first in range(0, padded_rank, LANES):
        acc = rank_zeros
        for k in range(piece.inputs):
            prefetch(at(weights, ahead))
            acc = accumulate(acc, at(piece.rows, k), piece.stride, weights, 0)
            weights = at(weights, LANES)
        store_tile(acc, at(reduced, first), padded_rank, LANES)
    scale_row(reduced, piece.num_tokens * padded_rank, piece.scale, reduced)

    for first in range(0, piece.width, PANEL):
        outputs = output_zeros
        for k in range(piece.rank):
            prefetch(at(weights, ahead))
            outputs = accumulate(outputs, at(reduced, k), padded_rank, weights, 0)
            weights = at(weights, PANEL)
        store_tile(outputs, piece.scratch, PANEL, PANEL)
        for row in range(piece.num_tokens):
            target = at(row_at(out, piece.tokens[row]), piece.column + first)
            add_row(target, at(piece.scratch, row * PANEL), min(piece.width - first, PANEL))
