"""Failures of a start that another try would meet again."""

import contextlib
from collections.abc import Iterator

import torch

from tailrace_kernels.backend import UnrecordedOperationError
from tailrace_workers.protocol.config import StartupError


@contextlib.contextmanager
def final_failures() -> Iterator[None]:
    """Turns them into a StartupError with advice."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "the GPU ran out of memory; use a smaller model or a 16-bit dtype, stop other programs "
            "on the GPU, or lower gpu_memory_utilization, max_num_seqs or max_num_batched_tokens"
        ) from error
    except UnrecordedOperationError as error:
        raise StartupError(
            f"in the model's forward pass, {error}; use the backend's operations there, or set "
            "enforce_eager (--enforce-eager)"
        ) from error
