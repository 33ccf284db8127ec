"""An adapter's tensors as bytes, for the front end's check and for the ranks. It needs no torch."""

import json
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace_workers.protocol.adapter_config import AdapterError

_HEADER_LENGTH = struct.Struct("<Q")
_LARGEST = 65504.0  # Of float16, in which kernels may hold them.
# Without its sign, a float's bits are in the order of its size, with NaN last.
_LARGEST_BITS = {"F32": np.uint32(0x477FE000), "F16": np.uint16(0x7BFF), "BF16": np.uint16(0x477F)}


class StoredTensor(NamedTuple):
    data: NDArray[np.uint8]
    dtype: str
    shape: list[int]


def stored_tensors(file: NDArray[np.uint8], names: list[str]) -> dict[str, StoredTensor]:
    """Views of a safetensors file whose header has been checked."""
    body = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(file.data)[0]
    header, tensors = json.loads(file[_HEADER_LENGTH.size : body].tobytes()), {}
    for name in names:
        start, stop = header[name]["data_offsets"]
        data = file[body + start : body + stop]
        tensors[name] = StoredTensor(data, header[name]["dtype"], header[name]["shape"])
    return tensors


def check_values(tensors: dict[str, StoredTensor]) -> None:
    for name, tensor in tensors.items():
        largest = _LARGEST_BITS[tensor.dtype]
        magnitudes = tensor.data.view(largest.dtype) << 1 >> 1
        if magnitudes.max() > largest:
            raise AdapterError(f"{name!r} has a NaN, or a value beyond {_LARGEST:,.0f}")
