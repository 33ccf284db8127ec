"""Narrows 16-bit weights as they load, by rounding each to the nearest code."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.weight import DEFAULT_ZEROS, LinearWeight, QuantizedWeight
from tailrace_workers.models.quantization.groups import groups_of, shard_weight
from tailrace_workers.models.weights import ShardedAxis, Weights
from tailrace_workers.protocol.config import StartupError
from tailrace_workers.protocol.quantization import GROUP_MULTIPLE, NARROWINGS, Scheme

# Their errors go straight to the logits, or to a gate. Published checkpoints leave them out too.
_LEFT_IN_FLOATS = ("lm_head", "shared_expert_gate", "in_proj_a", "in_proj_b")
_LARGEST_FP8 = 448
_PIECE_ELEMENTS = {"cpu": 2**18, "cuda": 2**25}  # On a CPU, a piece stays in the cache.


class NarrowedWeights:
    """Ranks read whole groups, so a weight gets the same code under any tensor parallelism."""

    def __init__(self, floats: Weights, encoding: str) -> None:
        self.dtype = floats.dtype
        self._floats = floats
        self._scheme = NARROWINGS[encoding]

    def has(self, name: str) -> bool:
        return self._floats.has(name)

    def read(self, name: str, *axes: int | ShardedAxis) -> Tensor:
        return self._floats.read(name, *axes)

    def read_matrix(
        self, name: str, *axes: int | ShardedAxis, transposed: bool = False
    ) -> LinearWeight:
        def read(*wider: int | ShardedAxis) -> LinearWeight:
            return self._floats.read_matrix(name, *wider, transposed=transposed)

        if any(module in name for module in _LEFT_IN_FLOATS):
            return read(*axes)
        return self._narrow(name, read, axes)

    def read_stacked(self, names: Sequence[str], *axes: int | ShardedAxis) -> LinearWeight:
        return self._narrow(names[0], lambda *wider: self._floats.read_stacked(names, *wider), axes)

    def _narrow(
        self, name: str, read: Callable[..., LinearWeight], axes: Sequence[int | ShardedAxis]
    ) -> QuantizedWeight:
        inputs = ShardedAxis.of(axes[-1])
        scheme = self._scheme
        if scheme.group_size and inputs.size % GROUP_MULTIPLE:
            scheme = Scheme(scheme.encoding)
        size = scheme.group_size or inputs.size
        groups = groups_of(scheme, inputs).own
        covered = range(groups.start * size, min(groups.stop * size, inputs.size))
        floats = read(*axes[:-1], ShardedAxis(inputs.size, covered))
        assert isinstance(floats, Tensor)
        codes, scales = _quantize(floats, scheme, len(groups), size)
        if not scales.isfinite().all():
            raise StartupError(f"{name} is not finite, so the checkpoint is damaged")
        return shard_weight(scheme, inputs, codes[..., inputs.in_groups(size)[1]], scales)


def _quantize(floats: Tensor, scheme: Scheme, groups: int, size: int) -> tuple[Tensor, Tensor]:
    """[..., rows, inputs] -> codes [..., rows, groups * size], and scales [..., rows, groups]"""
    rows = floats.flatten(0, -2)
    codes = rows.new_empty(len(rows), groups, size, dtype=torch.uint8)
    scales = rows.new_empty(len(rows), groups, 1, dtype=torch.bfloat16)
    step = max(_PIECE_ELEMENTS[rows.device.type] // (groups * size), 1)
    for start in range(0, len(rows), step):
        piece = slice(start, start + step)
        padded = functional.pad(rows[piece].float(), (0, groups * size - rows.shape[1]))
        codes[piece], scales[piece] = _round(torch.unflatten(padded, 1, (groups, size)), scheme)
    return codes.view(*floats.shape[:-1], -1), scales.view(*floats.shape[:-1], -1)


def _round(groups: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(highest > -lowest, highest, lowest)
    # Integers reach further below zero than above, so the scale's sign puts the extreme there.
    zero = DEFAULT_ZEROS.get(scheme.encoding)
    scales = (extreme.abs() / _LARGEST_FP8 if zero is None else extreme / -zero).bfloat16()
    scaled = groups / scales.float().masked_fill_(scales == 0, 1)
    if zero is None:
        fp8 = scaled.clamp_(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn)
        return fp8.view(torch.uint8), scales
    return scaled.round_().add_(zero).clamp_(0, 2 * zero - 1).to(torch.uint8), scales
