"""Reads FP8 and MXFP4 weights by widening them, so that backends see only plain floats."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace_workers.models.weights import SafetensorsWeights, ShardedAxis, read_floats
from tailrace_workers.protocol.config import StartupError
from tailrace_workers.protocol.model_shape import Quantization

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MXFP4_GROUP = 32
_MXFP4_EXPONENT_BIAS = 127


class WidenedWeights:
    def __init__(
        self, stored: SafetensorsWeights, quantization: Quantization, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self._stored = stored
        self._quantization = quantization

    def has(self, name: str) -> bool:
        return self._stored.has(name)

    def read(self, name: str, *axes: int | ShardedAxis) -> Tensor:
        if self._quantization.method == "mxfp4" and self.has(f"{name}_blocks"):
            return self._read_mxfp4(name, *map(ShardedAxis.of, axes))
        if self._is_fp8(name):
            return self._read_fp8([name], *map(ShardedAxis.of, axes))[0]
        return self._stored.read(name, *axes)

    def read_matrix(self, name: str, *axes: int | ShardedAxis, transposed: bool = False) -> Tensor:
        return read_floats(self, name, axes, transposed)

    def read_stacked(self, names: Sequence[str], *axes: int | ShardedAxis) -> Tensor:
        if all(map(self._is_fp8, names)):
            return self._read_fp8(names, *map(ShardedAxis.of, axes))
        return self._stored.read_stacked(names, *axes)

    def _is_fp8(self, name: str) -> bool:
        return self._quantization.method == "fp8" and self._stored.type_of(name) == "F8_E4M3"

    def _read_fp8(self, names: Sequence[str], *axes: ShardedAxis) -> Tensor:
        """[names, *axes]. Each tensor is a matrix, or a stack of them."""
        if len(axes) < 2:
            raise StartupError(f"{names[0]} is in FP8, which only matrices may be")
        *stack, rows, columns = axes
        # Despite its name, the first of these multiplies too.
        suffix = "_scale_inv" if self.has(f"{names[0]}_scale_inv") else "_scale"
        scale_names = [name + suffix for name in names]
        stored_shape = self._stored.shape_of(scale_names[0])
        scales = self._stored.read_stacked(scale_names, *stored_shape).float()
        matrices = len(names) * (stack[0].size if stack else 1)
        height, width = self._fp8_block(scale_names[0], scales.numel() // matrices, rows, columns)
        scales = scales.view(matrices, rows.in_groups(height)[0].size, -1)
        row_blocks = torch.tensor(rows.own, device=scales.device) // height
        column_blocks = torch.tensor(columns.own, device=scales.device) // width

        values = self._stored.read_as_stored(names, *axes)
        widened = torch.empty_like(values, dtype=self.dtype)
        for out, matrix, blocks in zip(
            widened.flatten(0, -3), values.flatten(0, -3), scales, strict=True
        ):
            out.copy_(matrix.float() * blocks[row_blocks][:, column_blocks])
        return widened

    def _fp8_block(
        self, name: str, scales: int, rows: ShardedAxis, columns: ShardedAxis
    ) -> tuple[int, int]:
        """The rows and columns that share each of a matrix's `scales`."""
        stated = self._quantization.block_size
        for height, width in [stated] if stated else [(rows.size, columns.size), (1, columns.size)]:
            if scales == rows.in_groups(height)[0].size * columns.in_groups(width)[0].size:
                return height, width
        raise StartupError(f"{name} does not fit the weight_block_size in config.json, {stated}")

    def _read_mxfp4(self, name: str, *axes: ShardedAxis) -> Tensor:
        """[experts, inputs, outputs], which is stored as [experts, outputs, groups of inputs]"""
        experts, inputs, outputs = axes
        groups, own = inputs.in_groups(_MXFP4_GROUP)
        read = self._stored.read_as_stored
        (packed,) = read([f"{name}_blocks"], experts, outputs, groups, _MXFP4_GROUP // 2)
        (exponents,) = read([f"{name}_scales"], experts, outputs, groups)
        if packed.dtype != torch.uint8 or exponents.dtype != torch.uint8:
            raise StartupError(f"the blocks and scales of {name} must be bytes")
        magnitudes = torch.tensor(_FP4_MAGNITUDES, device=packed.device)
        by_nibble = torch.cat([magnitudes, -magnitudes])
        by_byte = torch.cartesian_prod(by_nibble, by_nibble).flip(1)  # The low nibble is first.
        size = (len(experts.own), len(outputs.own), len(inputs.own))
        widened = torch.empty(size, dtype=self.dtype, device=packed.device)
        for expert, out in enumerate(widened):
            scales = torch.exp2(exponents[expert].float() - _MXFP4_EXPONENT_BIAS)
            values = by_byte[packed[expert].int()].flatten(2) * scales[..., None]
            out.copy_(values.flatten(1)[:, own])
        return widened.transpose(1, 2)
