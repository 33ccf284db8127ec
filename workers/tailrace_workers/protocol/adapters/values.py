"""An adapter's tensors as bytes, for the front end's check and for the ranks."""

import json
import struct
from typing import NamedTuple

from tailrace_workers.protocol.adapters.config import AdapterError

_HEADER_LENGTH = struct.Struct("<Q")
_LIMIT = 2**15  # Kernels may hold them in float16.
# The size of a float, and its highest byte at the limit, which NaN also reaches.
_FORMATS = {"F32": (4, 0x47), "F16": (2, 0x78), "BF16": (2, 0x47)}


class StoredTensor(NamedTuple):
    data: memoryview
    dtype: str
    shape: list[int]


def stored_tensors(file: bytearray, names: list[str]) -> dict[str, StoredTensor]:
    """Views of a safetensors file whose header has been checked."""
    body = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(file)[0]
    header, tensors = json.loads(file[_HEADER_LENGTH.size : body]), {}
    for name in names:
        start, stop = header[name]["data_offsets"]
        data = memoryview(file)[body + start : body + stop]
        tensors[name] = StoredTensor(data, header[name]["dtype"], header[name]["shape"])
    return tensors


def check_values(tensors: dict[str, StoredTensor]) -> None:
    for name, tensor in tensors.items():
        size, limit = _FORMATS[tensor.dtype]
        allowed = bytes(byte for byte in range(256) if byte & 0x7F < limit)
        if bytes(tensor.data)[size - 1 :: size].translate(None, delete=allowed):
            raise AdapterError(f"{name!r} has a NaN, or a value beyond {_LIMIT:,}")
