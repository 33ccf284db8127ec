"""A weight of any format, or a stack of them, in the layout that its matmul reads."""

import functools
import math

import torch

from tailrace_kernels.cpu import float_matmul, narrow_matmul
from tailrace_kernels.cpu.intrinsics.codes import Layout
from tailrace_kernels.cpu.intrinsics.memory import allocate
from tailrace_kernels.cpu.strips import STRIP_WIDTH, Strips
from tailrace_kernels.weight import LinearWeight, QuantizedWeight, format_of


class PackedWeight:
    def __init__(self, weight: LinearWeight, dtype: torch.dtype, in_pairs: bool = False) -> None:
        """`weight` is [rows, inputs] or [matrices, rows, inputs]. Floats are kept in `dtype`.

        Each matrix is padded to whole strips. With `in_pairs` each half of its rows is, and their
        strips alternate.
        """
        *stacked, rows, in_features = weight.shape
        self._format = format_of(weight)
        self._dtype = dtype
        self._group_size = (self._format and self._format.group_size) or in_features
        if self._format is None:
            self._strip_bytes = STRIP_WIDTH * in_features * dtype.itemsize
        else:
            self._strip_bytes = narrow_matmul.strip_bytes(self._format, in_features)
        parts = 2 if in_pairs else 1
        part_rows = rows // parts
        shape = math.prod(stacked), math.ceil(part_rows / STRIP_WIDTH), parts, self._strip_bytes
        self.data = allocate(math.prod(shape), torch.uint8)
        for index, strips in enumerate(self.data.view(shape)):
            matrix = weight[index] if stacked else weight
            for part in range(parts):
                self._pack(matrix[part * part_rows : (part + 1) * part_rows], strips[:, part])

    def _pack(self, matrix: LinearWeight, strips: torch.Tensor) -> None:
        if isinstance(matrix, QuantizedWeight):
            narrow_matmul.pack(matrix, strips)
        else:
            float_matmul.pack(matrix, strips.view(self._dtype))

    @functools.cached_property
    def strips(self) -> Strips:
        """Its first use compiles the format's matmul."""
        if self._format is None:
            matmul = float_matmul.compile_for(self._dtype)
        else:
            matmul = narrow_matmul.compile_for(Layout.of(self._format))
        return Strips(matmul.address, self.data, self._strip_bytes, self._group_size)
