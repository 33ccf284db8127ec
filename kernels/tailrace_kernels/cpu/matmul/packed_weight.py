"""A weight of any format, or a stack of them, in the layout that its matmul reads."""

import functools
import math

import torch

from tailrace_kernels.cpu import dot_products
from tailrace_kernels.cpu.intrinsics.codes import Layout
from tailrace_kernels.cpu.intrinsics.memory import allocate
from tailrace_kernels.cpu.matmul import float_matmul, narrow_matmul, pair_matmul
from tailrace_kernels.cpu.matmul.strips import STRIP_WIDTH, Strips
from tailrace_kernels.weight import LinearWeight, QuantizedWeight, format_of


class PackedWeight:
    def __init__(
        self,
        weight: LinearWeight,
        dtype: torch.dtype,
        arithmetic: str = "float32",
        gated: bool = False,
    ) -> None:
        """`weight` is [rows, inputs] or [matrices, rows, inputs]. Floats are kept in `dtype`.

        Each matrix is padded to whole strips. If it is `gated`, each half of its rows is, and their
        strips alternate.
        """
        *stacked, rows, in_features = weight.shape
        self._format = format_of(weight)
        self._dtype = dtype
        self._arithmetic = arithmetic
        self.takes_pairs = arithmetic != "float32"
        self._group_size = (self._format and self._format.group_size) or in_features
        if self._format:
            self._strip_bytes = narrow_matmul.strip_bytes(self._format, in_features)
        elif self.takes_pairs:
            self._strip_bytes = pair_matmul.strip_bytes(in_features)
        else:
            self._strip_bytes = STRIP_WIDTH * in_features * dtype.itemsize
        parts = 2 if gated else 1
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
        elif self.takes_pairs:
            pair_matmul.pack(matrix, strips)
        else:
            float_matmul.pack(matrix, strips.view(self._dtype))

    @functools.cached_property
    def strips(self) -> Strips:
        """Its first use compiles the format's matmul."""
        layout, unit = Layout.of(self._format) if self._format else None, 0
        if self.takes_pairs:
            matmul = pair_matmul.compile_for(layout, self._arithmetic)
            unit = dot_products.compile_for(self._arithmetic).address
        elif layout:
            matmul = narrow_matmul.compile_for(layout)
        else:
            matmul = float_matmul.compile_for(self._dtype)
        return Strips(matmul.address, self.data, self._strip_bytes, self._group_size, unit)
