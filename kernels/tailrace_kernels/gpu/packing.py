"""Lays a narrow weight out for the kernels, once, while it loads. `unpacking.py` reads it.

For arithmetic in 16 or 32 bits, codes lie as a warp holds the left operand of a tensor core. So a
thread loads 16 bytes at once, and widens them in its own registers, two with each instruction:

- A panel is 16 rows, and is contiguous. In a gated layer, that is 8 gates and then their 8 values.
- A chunk of a panel is 4 words of 32 bits for each of a warp's 32 threads. Thread `4 * r + t` has
  the rows `r` and `r + 8` in turn, and of their inputs every fourth run, from the `t`th on.
- A word's even codes are in its low half, and its odd codes in its high half.

For arithmetic in FP8, codes stay a plain matrix, which torch can read too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.gpu import fp8
from tailrace_kernels.gpu.card import Card
from tailrace_kernels.linear import LinearShape
from tailrace_kernels.weight import DEFAULT_ZEROS, QuantizedWeight

_NVFP4_GROUP = 16
_SLAB_CODES = 2**28  # Experts are packed a few at a time, which bounds the copies.
_EXPONENT_BIASES = {"fp4": 1, "fp8": 7, torch.float16: 15, torch.bfloat16: 127}


class Layout(NamedTuple):
    """All of a weight, but for its size, that decides which kernels run."""

    encoding: str
    """An `Encoding`, or nvfp4: fp4 whose scales stay in 8 bits."""
    group_size: int
    """0 if a row has one scale."""
    has_zeros: bool
    has_fp8_inputs: bool
    run: int
    """The adjacent inputs that one thread holds: 2 for `wgmma`, and 4 for `mma.sync`."""

    @classmethod
    def of(cls, shape: LinearShape, dtype: torch.dtype, card: Card) -> "Layout":
        assert shape.format
        encoding: str = shape.format.encoding
        group_size = shape.format.group_size or 0
        if shape.format.scale_dtype == torch.float8_e4m3fn and group_size == _NVFP4_GROUP:
            encoding = "nvfp4"
        has_fp8_inputs = (
            shape.format.allows_fp8_inputs
            and card.has_fp8
            and dtype.itemsize == 2
            and group_size in (0, fp8.BLOCK)
            and shape.inputs % 16 == 0
        )
        run = 2 if card.capability == 90 else 4
        return cls(encoding, group_size, shape.format.has_zeros, has_fp8_inputs, run)

    @property
    def bits(self) -> int:
        return 8 if self.encoding in ("int8", "fp8") else 4

    @property
    def name(self) -> str:
        """For the keys of tilings."""
        groups = f", groups of {self.group_size}" if self.group_size else ""
        zeros = ", zeros" if self.has_zeros else ""
        return f"{self.encoding}{groups}{zeros}{', fp8 inputs' if self.has_fp8_inputs else ''}"


class PackedWeight(NamedTuple):
    """Each tensor has a first axis of experts, which for a dense layer is 1.

                in panels                              with FP8 inputs
    codes       int32 [panels, chunks, 32, 4]          float8 [rows, inputs]
    scales      [panels, groups, 8, 2], or None        float32 [groups, rows], or None
    zeros       like the scales, or None               None
    row_scales  float32 [rows], in the weight's order  the same

    The scales and zeros of panels are viewed as int32, since Triton pipelines no smaller loads.
    """

    layout: Layout
    shape: LinearShape
    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor

    def arguments(self) -> dict[str, Any]:
        """For a kernel that reads it."""
        return {
            "codes": self.codes,
            "scales": self.scales,
            "zeros": self.zeros,
            "row_scales": self.row_scales,
            "outputs": self.shape.outputs,
            "inputs": self.shape.inputs,
            "ENCODING": self.layout.encoding,
            "GROUP": self.layout.group_size,
            "RUN": self.layout.run,
        }


def pack(
    weight: QuantizedWeight,
    shape: LinearShape,
    dtype: torch.dtype,
    device: torch.device,
    card: Card,
) -> PackedWeight:
    """`weight` is a matrix of `shape`, or a stack of them. `dtype` is the activations'."""
    layout, rows = Layout.of(shape, dtype, card), weight.shape[-2]

    def stacked(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, rows, tensor.shape[-1])

    codes, scales = stacked(weight.codes), stacked(weight.scales).to(device)
    row_scales = torch.ones(len(codes), rows, dtype=torch.float32, device=device)
    if weight.row_scales is not None:
        row_scales *= weight.row_scales.to(device)
    group_scales = zeros = None
    if not layout.group_size:
        row_scales *= scales[..., 0].float()
    elif layout.has_fp8_inputs:
        group_scales = _copy(scales.mT, torch.float32, device)
    elif layout.encoding == "nvfp4":
        row_scales *= 2.0**8  # The kernel takes this out of the scales, which puts them below 2.
        group_scales = _pack_byte_scales(_in_panels(scales.view(torch.uint8), shape.gated))
    else:
        # A power of two moves to the row, so that 16 bits hold a group's scale and its weights.
        powers = _powers_of_two_below(scales.float().abs().amax(-1))
        row_scales *= powers
        scaled = scales.float() / powers[..., None] * _bias_factor(layout.encoding, dtype)
        group_scales = _pack_by_group(_in_panels(scaled.to(dtype), shape.gated))
    if layout.has_fp8_inputs:
        plain = _copy(codes, torch.uint8, device).view(torch.float8_e4m3fn)
        return PackedWeight(layout, shape, plain, group_scales, None, row_scales)
    if weight.zeros is not None:
        assert layout.encoding in DEFAULT_ZEROS
        carrier = _carrier(layout.encoding, dtype)
        biased = stacked(weight.zeros).to(device, carrier) + 1 / torch.finfo(carrier).eps
        zeros = _pack_by_group(_in_panels(biased, shape.gated))
    slabs = torch.split(codes, max(_SLAB_CODES // (rows * shape.inputs), 1))
    words = [_pack_codes(_in_panels(slab.to(device), shape.gated), layout) for slab in slabs]
    return PackedWeight(layout, shape, torch.cat(words), group_scales, zeros, row_scales)


def _copy(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor)


def _carrier(encoding: str, dtype: torch.dtype) -> torch.dtype:
    """The type into whose bits the kernel puts a code. bfloat16's mantissa cannot hold 8."""
    return dtype if dtype == torch.bfloat16 and encoding != "int8" else torch.float16


def _bias_factor(encoding: str, dtype: torch.dtype) -> float:
    """A float's code, read in the carrier's bits, is too small by this factor."""
    if encoding in DEFAULT_ZEROS:
        return 1.0
    return 2.0 ** (_EXPONENT_BIASES[_carrier(encoding, dtype)] - _EXPONENT_BIASES[encoding])


def _powers_of_two_below(values: Tensor) -> Tensor:
    exponents = values.view(torch.int32) & 0x7F800000
    return exponents.view(torch.float32).clamp(min=torch.finfo(torch.float32).tiny)


def _in_panels(matrices: Tensor, is_gated: bool) -> Tensor:
    """[experts, rows, columns] -> [experts, panels, 2, 8, columns], padded with rows of zeros"""
    experts, rows, columns = matrices.shape
    if not is_gated:
        return functional.pad(matrices, (0, 0, 0, -rows % 16)).reshape(experts, -1, 2, 8, columns)
    halves = matrices.reshape(experts, 2, rows // 2, columns)
    halves = functional.pad(halves, (0, 0, 0, -(rows // 2) % 8))
    return halves.reshape(experts, 2, -1, 8, columns).transpose(1, 2)


def _pack_codes(panels: Tensor, layout: Layout) -> Tensor:
    per_word = 32 // layout.bits
    chunk = 8 * per_word
    padded = functional.pad(panels, (0, -panels.shape[-1] % chunk))
    # Of [expert, panel, row's half, row, chunk, word of the row, run, thread, input of the run]:
    split = padded.reshape(*panels.shape[:-1], -1, 2, per_word // layout.run, 4, layout.run)
    by_word = split.permute(0, 1, 4, 3, 7, 5, 2, 6, 8).reshape(-1, per_word // 2, 2)
    codes = by_word.mT.reshape(-1, per_word)
    if layout.bits == 4:
        codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
    return codes.contiguous().view(torch.int32).view(*panels.shape[:2], -1, 32, 4)


def _pack_by_group(panels: Tensor) -> Tensor:
    """[experts, panels, 2, 8, groups] -> the words of [experts, panels, groups, 8, 2]"""
    return panels.permute(0, 1, 4, 3, 2).flatten().view(torch.int32)


def _pack_byte_scales(panels: Tensor) -> Tensor:
    """The same, but each half of a word has two groups."""
    pairs = functional.pad(panels, (0, panels.shape[-1] % 2)).reshape(*panels.shape[:-1], -1, 2)
    return pairs.permute(0, 1, 4, 3, 2, 5).flatten().view(torch.int32)
