"""A matmul's weight, in floats or in one of the few narrow formats that backends know."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

Encoding = Literal["int8", "int4", "fp8", "fp4"]
"""What a code stands for.

int8, int4: the unsigned code minus its group's zero point, which by default is 128 or 8
fp8: the float8_e4m3fn with the code's bits, never NaN
fp4: bit 3 is the sign, and the others index `FP4_MAGNITUDES`
"""

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
DEFAULT_ZEROS = {"int8": 128, "int4": 8}


class WeightFormat(NamedTuple):
    """All of a narrow weight, but for its size, that decides which kernels run."""

    encoding: Encoding
    group_size: int | None
    """The inputs that share a scale: a multiple of 16 that divides them, or all."""
    scale_dtype: torch.dtype = torch.float32
    """float32, bfloat16 or float16. With fp4 it is bfloat16, or else float8_e4m3fn."""
    has_zeros: bool = False
    has_row_scales: bool = False
    """Only, and always, with scales in float8_e4m3fn."""
    allows_fp8_inputs: bool = False
    """With fp8: the model is meant to run with its inputs in FP8 too, where that is faster."""


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix, or a stack of them: `decoded code * its group's scale * its row's scale`.

    This is the form in which a layer's weight travels from a loader to a backend, which packs it.
    Tensors may have any strides.

    codes: uint8 [..., rows, inputs], one in each byte
    scales: [..., rows, groups]
    zeros: uint8 [..., rows, groups]
    row_scales: float32 [..., rows]
    """

    format: WeightFormat
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    row_scales: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "QuantizedWeight":
        """Indexes any axes but that of the inputs."""
        return QuantizedWeight(
            format=self.format,
            codes=self.codes[index],
            scales=self.scales[index],
            zeros=None if self.zeros is None else self.zeros[index],
            row_scales=None if self.row_scales is None else self.row_scales[index],
        )

    def to(self, device: torch.device, copy: bool = False) -> "QuantizedWeight":
        return QuantizedWeight(
            format=self.format,
            codes=self.codes.to(device, copy=copy),
            scales=self.scales.to(device, copy=copy),
            zeros=None if self.zeros is None else self.zeros.to(device, copy=copy),
            row_scales=None if self.row_scales is None else self.row_scales.to(device, copy=copy),
        )

    def float(self) -> Tensor:
        """The weights that it stands for."""
        decoded = _decode(self.codes, self.format.encoding)
        grouped = torch.unflatten(decoded, -1, (self.scales.shape[-1], -1))
        if self.zeros is None:
            grouped -= DEFAULT_ZEROS.get(self.format.encoding, 0)
        else:
            grouped -= self.zeros[..., None]
        weights = grouped.mul_(self.scales.float()[..., None]).flatten(-2)
        return weights if self.row_scales is None else weights.mul_(self.row_scales[..., None])


LinearWeight: TypeAlias = Tensor | QuantizedWeight
"""A tensor may have any float type. Both kinds have a `shape`, can be sliced, and have `float`."""


def format_of(weight: LinearWeight) -> WeightFormat | None:
    """None for floats."""
    return weight.format if isinstance(weight, QuantizedWeight) else None


def concatenate_rows(weights: Sequence[LinearWeight]) -> LinearWeight:
    """They must have one format."""
    (weight_format,) = set(map(format_of, weights))
    if weight_format is None:
        return torch.cat([each for each in weights if isinstance(each, Tensor)], dim=-2)
    parts = [each for each in weights if isinstance(each, QuantizedWeight)]
    zeros = [each.zeros for each in parts if each.zeros is not None]
    row_scales = [each.row_scales for each in parts if each.row_scales is not None]
    return QuantizedWeight(
        format=weight_format,
        codes=torch.cat([each.codes for each in parts], dim=-2),
        scales=torch.cat([each.scales for each in parts], dim=-2),
        zeros=torch.cat(zeros, dim=-2) if zeros else None,
        row_scales=torch.cat(row_scales, dim=-1) if row_scales else None,
    )


def _decode(codes: Tensor, encoding: Encoding) -> Tensor:
    if encoding == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    if encoding == "fp4":
        magnitudes = torch.tensor(FP4_MAGNITUDES, device=codes.device)
        return torch.cat([magnitudes, -magnitudes])[codes.int()]
    return codes.float()
