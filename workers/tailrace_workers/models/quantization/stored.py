"""The tensors in which quantised matrices are stored, and the scheme that they fit."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor

from tailrace_workers.models.quantization.groups import groups_of
from tailrace_workers.models.weights import SafetensorsWeights, ShardedAxis
from tailrace_workers.protocol.config import StartupError
from tailrace_workers.protocol.quantization import GROUP_MULTIPLE, Encoding, Quantization, Scheme

FLOATS = ("BF16", "F16", "F32")
BITS = {"int8": 8, "fp8": 8, "int4": 4, "fp4": 4}


def unpack(words: Tensor, bits: int) -> Tensor:
    """The 4-bit or 8-bit fields of the last axis, from each word's lowest, as uint8."""
    as_bytes = words.reshape(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return as_bytes
    codes = as_bytes.new_empty(*as_bytes.shape, 2)
    torch.bitwise_and(as_bytes, 0xF, out=codes[..., 0])
    torch.bitwise_right_shift(as_bytes, 4, out=codes[..., 1])
    return codes.flatten(-2)


@dataclass(frozen=True)
class StoredMatrices:
    """Weights [*stack, rows, inputs] that are stored alike, such as one of each expert.

    A weight's tensors are named by suffixes of its own name, which a suffix that begins with a dot
    replaces the ".weight" of. All results have a first axis for `names`.
    """

    files: SafetensorsWeights
    quantization: Quantization
    names: Sequence[str]
    stack: tuple[int, ...]
    rows: ShardedAxis
    inputs: ShardedAxis

    def has(self, suffix: str) -> bool:
        return self.files.has(tensor_name(self.names[0], suffix))

    def type_of(self, suffix: str) -> str:
        return self.files.type_of(tensor_name(self.names[0], suffix))

    def shape_of(self, suffix: str) -> tuple[int, ...]:
        return self.files.shape_of(tensor_name(self.names[0], suffix))

    def refuse(self, suffix: str, reason: str) -> NoReturn:
        others = " (or that of another expert)" if len(self.names) > 1 else ""
        raise StartupError(f"{tensor_name(self.names[0], suffix)}{others} {reason}")

    def read(self, suffix: str, types: Collection[str], *axes: int | ShardedAxis) -> Tensor:
        """`axes` follow those of the stack."""
        return self._read(suffix, types, *self.stack, *axes)

    def _read(self, suffix: str, types: Collection[str], *axes: int | ShardedAxis) -> Tensor:
        names = [tensor_name(name, suffix) for name in self.names]
        found = set(map(self.files.type_of, names))
        if len(found) > 1 or not found <= set(types):
            kinds = " and ".join(sorted(found))
            self.refuse(suffix, f"is {kinds}, but config.json implies {' or '.join(types)}")
        return self.files.read_as_stored(names, *axes)

    def scheme(self, encodings: Collection[Encoding], suffix: str, shape: Sequence[int]) -> Scheme:
        """The config's scheme with one of `encodings`, whose scales have the `shape`.

        Where several fit, the result is right for each of them.
        """
        fitting = [
            scheme
            for scheme in self.quantization.schemes
            if scheme.encoding in encodings and self._block_rows(scheme, shape)
        ]
        if not fitting:
            self.refuse(
                suffix,
                f"has the shape {self.shape_of(suffix)}, which for {' or '.join(encodings)} "
                f"weights of {self.rows.size} by {self.inputs.size} fits no scheme in config.json",
            )
        widest = max(fitting, key=lambda scheme: BITS[scheme.encoding])
        if groups_of(widest, self.inputs).size > 1 and self.inputs.size % GROUP_MULTIPLE:
            self.refuse(
                suffix,
                f"has groups among {self.inputs.size} inputs, which is not supported: those must "
                f"be a multiple of {GROUP_MULTIPLE}",
            )
        return replace(
            widest,
            has_zeros=any(scheme.has_zeros for scheme in fitting),
            fp8_inputs=all(scheme.fp8_inputs for scheme in fitting),
        )

    def _block_rows(self, scheme: Scheme, shape: Sequence[int]) -> int | None:
        """The rows that share a scale, if scales of this shape fit. Axes of 1 do not count."""
        heights = [scheme.block_rows]
        if scheme.group_size is None:
            heights.append(self.rows.size)
            if self.names[0].endswith("gate_up_proj"):
                heights.append(self.rows.size // 2)  # Stacked from experts with a scale for each.
        for height in heights:
            blocks = math.ceil(self.rows.size / height)
            implied = (*self.stack, blocks, groups_of(scheme, self.inputs).size)
            if [size for size in shape if size != 1] == [size for size in implied if size != 1]:
                return height
        return None

    def read_by_group(self, suffix: str, types: Collection[str], scheme: Scheme) -> Tensor:
        """Scales or zero points, as [names, *stack, this rank's rows, its groups]."""
        shape, groups = self.shape_of(suffix), groups_of(scheme, self.inputs)
        if shape == (*self.stack, self.rows.size, groups.size):
            return self.read(suffix, types, self.rows, groups)
        if (height := self._block_rows(scheme, shape)) is None:
            self.refuse(suffix, f"has the shape {shape}, which fits no scheme in config.json")
        by_block = self._read(suffix, types, *shape).reshape(
            len(self.names), *self.stack, -1, groups.size
        )
        rows = torch.arange(self.rows.own.start, self.rows.own.stop, device=by_block.device)
        return by_block[..., rows // height, groups.own.start : groups.own.stop]

    def read_by_row(self, suffix: str) -> Tensor:
        """A scale of the whole matrix, as float32 [names, *stack, this rank's rows]."""
        return self.read_by_group(suffix, FLOATS, Scheme("fp4"))[..., 0].float()

    def require_finite(self, suffix: str, scales: Tensor) -> Tensor:
        if not scales.float().isfinite().all():
            self.refuse(suffix, "gives scales that are not finite, so the checkpoint is damaged")
        return scales

    def require_ordered_groups(self, suffix: str, scheme: Scheme) -> None:
        """A checkpoint may list each input's group, which its config need not admit to."""
        if not self.has(suffix) or groups_of(scheme, self.inputs).size == 1:
            return
        groups = self.read(suffix, ("I32", "I64"), self.inputs.size)
        ordered = torch.arange(self.inputs.size, device=groups.device) // (scheme.group_size or 1)
        # compressed-tensors fills a list that it does not use with -1.
        if (groups != ordered).any() and (groups != -1).any():
            self.refuse(suffix, "puts groups in the order of activations, which is not supported")


def tensor_name(weight: str, suffix: str) -> str:
    return (weight.removesuffix(".weight") if suffix.startswith(".") else weight) + suffix
