"""Triton's interpreter, which runs kernels on a CPU."""

import dataclasses

import numpy as np
import torch
from triton.runtime.interpreter import TensorHandle, interpreter_builder


def skip_overflow_checks() -> None:
    """It computes one for every integer operation, but asserts them only in debug mode."""
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    interpreter_builder.options = options


def sum_dots_in_order() -> None:
    """As tensor cores do: 16 products at a time, into the accumulator.

    It would call BLAS, whose order of summing changes with the tile's shape and the processor.
    """

    def dot(left: TensorHandle, right: TensorHandle, acc: TensorHandle, *_: object) -> TensorHandle:
        rows, columns, total = _values(left), _values(right), acc.data
        for start in range(0, rows.shape[-1], 16):
            products = rows[..., start : start + 16] @ columns[..., start : start + 16, :]
            total = (total + products).astype(np.float32)
        return TensorHandle(total, acc.dtype.scalar)

    interpreter_builder.create_dot = dot


def _values(tensor: TensorHandle) -> np.ndarray:
    """The interpreter holds FP8 numbers as their bytes."""
    if not tensor.dtype.is_fp8():
        return tensor.data.astype(float)
    return torch.tensor(tensor.data).view(torch.float8_e4m3fn).double().numpy()
