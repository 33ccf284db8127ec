"""Norms, and the operations that treat each element alone."""

from collections.abc import Callable

from torch import Tensor

from tailrace_kernels.backend import Backend
from tailrace_kernels.linear import Activation
from tailrace_kernels.verification.verifier import Verifier, exact_copy

_ROWS = 3


def check_norms(verifier: Verifier, width: int) -> None:
    weight = verifier.random(width).float()
    check_operation(verifier, [width], lambda backend, rows: backend.rms_norm(rows, weight, 1e-5))
    check_operation(
        verifier,
        [width, width],
        lambda backend, residual, update: backend.add_rms_norm(residual, update, weight, 1e-5),
    )


def check_elementwise(
    verifier: Verifier, width: int, scales: bool = True, soft_caps: bool = True
) -> None:
    check_operation(
        verifier, [width, width], lambda backend, rows, update: backend.add(rows, update)
    )
    if scales:
        check_operation(verifier, [width], lambda backend, rows: backend.scale(rows, 0.22))
    if soft_caps:
        check_operation(verifier, [width], lambda backend, rows: backend.soft_cap(rows, 1.5))


def check_gate(verifier: Verifier, width: int, activation: Activation) -> None:
    for gate_width in (width, 1):
        check_operation(
            verifier,
            [gate_width, width],
            lambda backend, gates, values: backend.gate(gates, values, activation),
        )


def check_concatenate(verifier: Verifier, widths: tuple[int, ...]) -> None:
    check_operation(verifier, list(widths), lambda backend, *parts: backend.concatenate(parts))


def check_operation(
    verifier: Verifier,
    widths: list[int],
    operation: Callable[..., Tensor | None],
    tokens: int = _ROWS,
) -> None:
    """`operation` takes a backend and an input of each width. Its writes to those count too."""
    inputs = [verifier.random(tokens, width) for width in widths]
    exact = [exact_copy(rows) for rows in inputs]
    out = operation(verifier.backend, *inputs)
    if not verifier.use_reference:
        return
    reference: Backend = verifier.reference
    expected = operation(reference, *exact)
    for ours, theirs in zip([out, *inputs], [expected, *exact], strict=True):
        if ours is not None and theirs is not None:
            verifier.compare(ours, theirs)
