"""Reads an adapter's matrices, from the very bytes that its digest is checked on.

The file is not mapped: a trainer that saves over it would change, or cut short, what was checked.
"""

import hashlib
import json
import struct

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.lora import LoraMatrices
from tailrace_workers.protocol.adapters import AdapterError, open_adapter
from tailrace_workers.protocol.messages import Adapter
from tailrace_workers.protocol.model_shape import ModelShape

_HEADER_LENGTH = struct.Struct("<Q")
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LARGEST = torch.finfo(torch.float16).max


def read_adapter(adapter: Adapter, shape: ModelShape, max_rank: int) -> dict[str, LoraMatrices]:
    """Whole, by the engine's name of each module. Raises AdapterError."""
    files = open_adapter(adapter.source, adapter.revision, shape, max_rank)
    try:
        data = np.fromfile(files.weights, np.uint8)  # Like the hash, it releases the GIL.
    except OSError as error:
        raise AdapterError(f"{files.weights.name} cannot be read: {error.strerror}") from None
    if files.digest(hashlib.sha256(data.data).digest()) != adapter.digest:
        raise AdapterError("its files have changed since it was added; add it again")
    body = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(data.data)[0]
    header = json.loads(data[_HEADER_LENGTH.size : body].tobytes())

    def matrix(name: str) -> Tensor:
        entry = header[name]
        start, stop = entry["data_offsets"]
        stored = torch.from_numpy(data[body + start : body + stop])
        values = stored.view(_DTYPES[entry["dtype"]]).view(entry["shape"])
        if not float(values.abs().max()) <= _LARGEST:
            raise AdapterError(f"{name!r} has a NaN, or a value beyond {_LARGEST:,.0f}")
        return values

    return {
        name: LoraMatrices(matrix(module.a), matrix(module.b), module.scale)
        for name, module in files.modules.items()
    }
