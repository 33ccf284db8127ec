"""Reads an adapter's matrices, from the very bytes that its digest is checked on.

The file is not mapped: a trainer that saves over it would change, or cut short, what was checked.
"""

import torch
from torch import Tensor

from tailrace_kernels.lora import LoraMatrices
from tailrace_workers.models.weights import FLOAT_TYPES
from tailrace_workers.protocol.adapters.checkpoint import open_adapter
from tailrace_workers.protocol.adapters.config import AdapterError
from tailrace_workers.protocol.messages import Adapter
from tailrace_workers.protocol.model_shape import ModelShape


def read_adapter(adapter: Adapter, shape: ModelShape, max_rank: int) -> dict[str, LoraMatrices]:
    """Whole, by the engine's name of each module. Raises AdapterError."""
    files = open_adapter(adapter.source, adapter.revision, shape, max_rank)
    try:
        digest, tensors = files.read()
    except OSError as error:
        raise AdapterError(f"{files.weights.name} cannot be read: {error.strerror}") from None
    if digest != adapter.digest:
        raise AdapterError("its files have changed since it was added; add it again")

    def matrix(name: str) -> Tensor:
        data, dtype, size = tensors[name]
        return torch.frombuffer(data, dtype=FLOAT_TYPES[dtype]).view(size)

    return {
        name: LoraMatrices(matrix(module.a), matrix(module.b), module.scale)
        for name, module in files.modules.items()
    }
