"""Matmuls and their epilogues."""

from collections.abc import Sequence

import torch

from tailrace_kernels.backend import Backend, TiledBackend
from tailrace_kernels.linear import Epilogue, Linear, LinearShape
from tailrace_kernels.verification.verifier import Verifier, assert_close, shortened
from tailrace_kernels.weight import LinearWeight, QuantizedWeight


def check_linear(
    verifier: Verifier, shape: LinearShape, tokens: int = 23, outputs: int = 80
) -> None:
    """Every matmul that such a layer can run, on about `outputs` of its outputs."""
    backend, outputs = verifier.backend, shortened(shape.outputs, outputs)
    weight_rows = 2 * outputs if shape.gated else outputs
    weight = verifier.random_matrix(shape.format, weight_rows, shape.inputs)
    rows = verifier.random(tokens, shape.inputs)
    if shape.format and shape.format.allows_fp8_inputs:
        rows = rows.to(torch.float8_e4m3fn).to(rows.dtype)  # So that a backend's rounding is exact.
    for bias in (None, verifier.random(len(weight))):
        epilogue = Epilogue(bias, shape.activation)
        variants = _variants(backend, shape, weight, epilogue)
        outs = [variant(rows) for variant in variants]
        if verifier.use_reference:
            expected = verifier.reference.linear(weight, epilogue)(rows.float())
            for out in outs:
                verifier.compare(out, expected, backend.product_dtype)
    if backend.batch_invariant:  # A single row may have a kernel of its own.
        single = variants[0](rows[:1])
        if verifier.use_reference:
            assert_close(single, outs[0][:1])
    if shape.format is None and not shape.gated:
        ids = torch.arange(weight_rows, dtype=torch.int32, device=backend.device)
        verifier.compare(variants[-1].lookup(ids), weight.float())
    if verifier.use_reference and backend.batch_invariant and isinstance(backend, TiledBackend):
        _check_order_of_sums(verifier, shape, weight_rows, tokens)


def _check_order_of_sums(
    verifier: Verifier, shape: LinearShape, weight_rows: int, tokens: int
) -> None:
    """The second half of each sum cancels the first, so all that is left is its rounding."""
    weight = verifier.random_matrix(shape.format, weight_rows, shape.inputs)
    half = _repeat_first_half(weight)
    _scale(weight, 64 * shape.inputs**0.5)
    rows = verifier.random(tokens, shape.inputs) * 64
    rows[:, half:] = 0
    rows[:, half : 2 * half] = -rows[:, :half]
    epilogue = Epilogue(activation=shape.activation)
    first, *others = _variants(verifier.backend, shape, weight, epilogue)
    expected = first(rows)
    for variant in others or [first]:
        # Each token also moves to another place in its tile.
        assert_close(variant(rows.flip(0)).flip(0), expected)


def _repeat_first_half(weight: LinearWeight) -> int:
    """In place, and in whole groups if it has several. Returns the inputs in a half."""
    parts = [weight.codes] if isinstance(weight, QuantizedWeight) else [weight]
    inputs = units = weight.shape[1]
    if isinstance(weight, QuantizedWeight) and weight.scales.shape[1] > 1:
        units = weight.scales.shape[1]
        parts += (part for part in (weight.scales, weight.zeros) if part is not None)
    for part in parts:
        half = units // 2 * (part.shape[1] // units)
        part[:, half : 2 * half] = part[:, :half]
    return units // 2 * (inputs // units)


def _scale(weight: LinearWeight, factor: float) -> None:
    if isinstance(weight, QuantizedWeight):
        weight = weight.scales if weight.row_scales is None else weight.row_scales
    weight *= factor


def _variants(
    backend: Backend, shape: LinearShape, weight: LinearWeight, epilogue: Epilogue
) -> Sequence[Linear]:
    if isinstance(backend, TiledBackend):
        return backend.linear_variants(shape, weight, epilogue)
    return [backend.linear(weight, epilogue)]
