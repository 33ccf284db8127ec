"""LoRA in two launches for each layer, whose sizes depend only on the number of tokens.

A tile is up to 16 tokens of one slot. The first launch multiplies tiles by A, with the inputs split
so that a small batch has programs enough. The second adds the splits in order, multiplies by B and
adds to the layer's output. Tiles and splits depend on the model alone, and so do a token's bits.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.gpu.compiler import (
    aligned,
    ceil_div,
    kernel,
    next_power_of_2,
    routine,
    row_stride,
)
from tailrace_kernels.lora import LoraLayer, LoraShape, LoraWeights

_BLOCK_TOKENS = tl.constexpr(16)
_BLOCK_RANK = tl.constexpr(16)
_BLOCK_INPUTS = tl.constexpr(128)
_BLOCK_OUTPUTS = tl.constexpr(256)
_BLOCK_SORT = tl.constexpr(1024)
_MIN_SPLIT_INPUTS = 512
_MAX_SPLITS = 8  # Every program of the second launch reads all of them.


class _LayerSlots(NamedTuple):
    """Ranks are padded with zeros to whole blocks."""

    a: Tensor  # [slots, parts, max_rank, inputs]
    b: Tensor  # [slots, max_rank * all widths]: [max_rank, width] for each part in turn
    ranks: Tensor  # int32 [slots, parts], 0 where there is no update
    scales: Tensor  # float32 [slots, parts]
    part_starts: Tensor  # int32 [parts + 1], in units of `_alignment`


def _alignment(layer: LoraLayer) -> int:
    """The compiler must know it to read several outputs at once."""
    return 1 if any(width % 16 for width in layer.widths) else 16


class TritonLora:
    def __init__(self, shape: LoraShape, device: torch.device, dtype: torch.dtype) -> None:
        self._shape = shape
        self._device = device
        self._dtype = dtype
        self._max_rank = shape.max_rank + -shape.max_rank % _BLOCK_RANK.value
        self._layers = [self._allocate(layer) for layer in shape.layers]
        self.nbytes = sum(tensor.nbytes for layer in self._layers for tensor in layer)
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._slot_tokens = self._counts = torch.empty(0)

    def _allocate(self, layer: LoraLayer) -> _LayerSlots:
        def zeros(dtype: torch.dtype, *size: int) -> Tensor:
            return torch.zeros(self._shape.slots, *size, dtype=dtype, device=self._device)

        parts = len(layer.widths)
        starts = [each // _alignment(layer) for each in (0, *itertools.accumulate(layer.widths))]
        return _LayerSlots(
            a=zeros(self._dtype, parts, self._max_rank, layer.inputs),
            b=zeros(self._dtype, self._max_rank * sum(layer.widths)),
            ranks=zeros(torch.int32, parts),
            scales=zeros(torch.float32, parts),
            part_starts=torch.tensor(starts, dtype=torch.int32, device=self._device),
        )

    def load(self, slot: int, weights: LoraWeights) -> None:
        """Each copy is contiguous and of one type, so it takes no memory or kernel on the GPU."""
        with self._beside_steps():
            for layer, target, parts in zip(self._shape.layers, self._layers, weights, strict=True):
                b_parts = torch.split(target.b[slot], [self._max_rank * w for w in layer.widths])
                for a, b, matrices in zip(target.a[slot], b_parts, parts, strict=True):
                    if matrices:
                        self._copy_padded(matrices.a, a)
                        self._copy_padded(matrices.b.T, b.view(self._max_rank, -1))
                ranks = [len(each.a) if each else 0 for each in parts]
                scales = [each.scale if each else 0.0 for each in parts]
                target.ranks[slot].copy_(torch.tensor(ranks, dtype=torch.int32, device="cpu"))
                target.scales[slot].copy_(torch.tensor(scales, dtype=torch.float32, device="cpu"))

    @contextmanager
    def _beside_steps(self) -> Iterator[None]:
        """A blocking copy waits for its own stream alone, and no step waits for that."""
        if self._copy_stream:
            self._copy_stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(self._copy_stream):
                yield
        else:
            yield

    def _copy_padded(self, matrix: Tensor, target: Tensor) -> None:
        padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % _BLOCK_RANK.value))
        target[: len(padded)].copy_(padded.to(self._dtype).contiguous())

    def assign(self, token_slots: Tensor) -> None:
        slots, tokens = self._shape.slots, len(token_slots)
        self._slot_tokens = token_slots.new_empty(slots, tokens)
        self._counts = token_slots.new_empty(slots)
        _lora_sort[(slots,)](
            token_slots=token_slots,
            slot_tokens=self._slot_tokens,
            counts=self._counts,
            tokens=tokens,
        )

    def add_update(self, layer: int, rows: Tensor, out: Tensor) -> None:
        shape, weights, slots = self._shape.layers[layer], self._layers[layer], self._shape.slots
        tokens, parts = len(rows), len(shape.widths)
        blocks = ceil_div(ceil_div(shape.inputs, _MAX_SPLITS), _BLOCK_INPUTS.value)
        split_inputs = max(blocks * _BLOCK_INPUTS.value, _MIN_SPLIT_INPUTS)
        splits = ceil_div(shape.inputs, split_inputs)
        # As many as any assignment could need: a slot's first token begins a tile.
        tiles = min(slots, tokens) + max(tokens - slots, 0) // _BLOCK_TOKENS.value
        shared = {
            "reduced": rows.new_empty(tokens, parts, splits, self._max_rank, dtype=torch.float32),
            "slot_tokens": self._slot_tokens,
            "counts": self._counts,
            "ranks": weights.ranks,
            "tokens": tokens,
            "slots": slots,
            "parts": parts,
            "splits": splits,
            "max_rank": self._max_rank,
            "BLOCK_SLOTS": next_power_of_2(slots, at_least=32),
        }
        _lora_shrink[tiles, splits, parts * self._max_rank // _BLOCK_RANK.value](
            rows=aligned(rows),
            a=weights.a,
            inputs=shape.inputs,
            split_inputs=split_inputs,
            **shared,
        )
        _lora_expand[tiles, ceil_div(max(shape.widths), _BLOCK_OUTPUTS.value), parts](
            out=out,
            b=weights.b,
            scales=weights.scales,
            part_starts=weights.part_starts,
            outputs=out.shape[1],
            out_stride=row_stride(out),
            ALIGNMENT=_alignment(shape),
            **shared,
        )


@kernel(varying=("tokens",))
def _lora_sort(
    token_slots: tl.tensor, slot_tokens: tl.tensor, counts: tl.tensor, tokens: int
) -> None:
    """Lists one slot's tokens in its row of `slot_tokens` [slots, tokens]."""
    slot = tl.program_id(0)
    count = 0
    for first in range(0, tokens, _BLOCK_SORT):
        token_ids = first + tl.arange(0, _BLOCK_SORT)
        is_own = tl.load(token_slots + token_ids, token_ids < tokens, -1) == slot
        places = count + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(slot_tokens + slot * tokens + places, token_ids, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + slot, count)


@routine
def _find_tile(
    slot_tokens: tl.tensor, counts: tl.tensor, tokens: int, slots: int, BLOCK_SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's slot, its tokens and their mask. An idle one gets a slot past the last."""
    slot_ids = tl.arange(0, BLOCK_SLOTS)
    all_counts = tl.load(counts + slot_ids, slot_ids < slots, 0)
    tiles = (all_counts + _BLOCK_TOKENS - 1) // _BLOCK_TOKENS
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    slot = tl.sum(is_earlier.to(tl.int32))
    tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))
    places = tile * _BLOCK_TOKENS + tl.arange(0, _BLOCK_TOKENS)
    mask = places < tl.load(counts + slot, slot < slots, 0)
    return slot, tl.load(slot_tokens + slot * tokens + places, mask, 0).to(tl.int64), mask


@kernel(varying=("tokens", "slots", "parts", "splits"))
def _lora_shrink(
    rows: tl.tensor,
    a: tl.tensor,
    reduced: tl.tensor,
    slot_tokens: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    tokens: int,
    slots: int,
    parts: int,
    splits: int,
    max_rank: int,
    inputs: int,
    split_inputs: int,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    """A tile's share of `reduced` [tokens, parts, splits, max_rank], for one block of the rank."""
    slot, token_ids, token_mask = _find_tile(slot_tokens, counts, tokens, slots, BLOCK_SLOTS)
    split, part = tl.program_id(1), tl.program_id(2) % parts
    first_rank = tl.program_id(2) // parts * _BLOCK_RANK
    if first_rank >= tl.load(ranks + slot * parts + part, slot < slots, 0):
        return
    rank_ids = first_rank + tl.arange(0, _BLOCK_RANK)
    a_rows = (slot * parts + part).to(tl.int64) * max_rank + rank_ids
    acc = tl.zeros([_BLOCK_TOKENS, _BLOCK_RANK], tl.float32)
    start = split * split_inputs
    for offset in range(0, tl.minimum(split_inputs, inputs - start), _BLOCK_INPUTS):
        input_ids = start + offset + tl.arange(0, _BLOCK_INPUTS)
        input_mask = input_ids < inputs
        row_mask = token_mask[:, None] & input_mask[None, :]
        row_tile = tl.load(rows + token_ids[:, None] * inputs + input_ids[None, :], row_mask, 0.0)
        a_pointers = a + a_rows[None, :] * inputs + input_ids[:, None]
        a_tile = tl.load(a_pointers, input_mask[:, None], 0.0)
        acc = tl.dot(row_tile, a_tile, acc, input_precision="ieee")
    targets = reduced + ((token_ids * parts + part) * splits + split) * max_rank
    tl.store(targets[:, None] + rank_ids[None, :], acc, token_mask[:, None])


@kernel(varying=("tokens", "slots", "parts", "splits"))
def _lora_expand(
    out: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    part_starts: tl.tensor,
    reduced: tl.tensor,
    slot_tokens: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    tokens: int,
    slots: int,
    parts: int,
    splits: int,
    max_rank: int,
    outputs: int,
    out_stride: int,
    ALIGNMENT: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    """Updates one block of one part's outputs, for a tile."""
    slot, token_ids, token_mask = _find_tile(slot_tokens, counts, tokens, slots, BLOCK_SLOTS)
    part, first_output = tl.program_id(2), tl.program_id(1) * _BLOCK_OUTPUTS
    rank = tl.load(ranks + slot * parts + part, slot < slots, 0)
    start = tl.load(part_starts + part) * ALIGNMENT
    width = tl.load(part_starts + part + 1) * ALIGNMENT - start
    if (rank == 0) | (first_output >= width):
        return
    output_ids = first_output + tl.arange(0, _BLOCK_OUTPUTS)
    output_mask = output_ids < width
    sources = reduced + (token_ids * parts + part) * splits * max_rank
    own_b = b + (slot.to(tl.int64) * outputs + start) * max_rank
    acc = tl.zeros([_BLOCK_TOKENS, _BLOCK_OUTPUTS], tl.float32)
    for first_rank in range(0, rank, _BLOCK_RANK):
        rank_ids = first_rank + tl.arange(0, _BLOCK_RANK)
        total = tl.zeros([_BLOCK_TOKENS, _BLOCK_RANK], tl.float32)
        for split in range(splits):
            pointers = sources[:, None] + split * max_rank + rank_ids[None, :]
            total += tl.load(pointers, token_mask[:, None], 0.0)
        b_pointers = own_b + rank_ids[:, None] * width + output_ids[None, :]
        b_tile = tl.load(b_pointers, output_mask[None, :], 0.0)
        acc = tl.dot(total.to(b_tile.dtype), b_tile, acc, input_precision="ieee")
    targets = out + token_ids[:, None] * out_stride + start + output_ids[None, :]
    mask = token_mask[:, None] & output_mask[None, :]
    base = tl.load(targets, mask, 0.0).to(tl.float32)
    updated = tl.fma(acc, tl.load(scales + slot * parts + part), base)
    tl.store(targets, updated.to(out.dtype.element_ty), mask)
