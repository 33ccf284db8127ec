"""A quantised checkpoint's weights, each read in the layout that its tensors show."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tailrace_kernels.weight import LinearWeight, QuantizedWeight
from tailrace_workers.models.quantization.column_major import read_awq, read_gptq
from tailrace_workers.models.quantization.row_major import read_mxfp4_blocks, read_row_major
from tailrace_workers.models.quantization.stored import FLOATS, StoredMatrices, tensor_name
from tailrace_workers.models.weights import SafetensorsWeights, ShardedAxis, read_floats
from tailrace_workers.protocol.config import StartupError
from tailrace_workers.protocol.quantization import Quantization

_Reader = Callable[[StoredMatrices], QuantizedWeight]

_PACKED_READERS: dict[str, tuple[str, _Reader]] = {
    "awq": (".qweight", read_awq),
    "gptq": (".qweight", read_gptq),
    "mxfp4": ("_blocks", read_mxfp4_blocks),
    "compressed-tensors": ("_packed", read_row_major),
}
"""By method: the suffix of codes that are not stored under their weight's own name."""


class QuantizedCheckpoint:
    def __init__(self, files: SafetensorsWeights, quantization: Quantization) -> None:
        self.dtype = files.dtype
        self._files = files
        self._quantization = quantization

    def has(self, name: str) -> bool:
        return self._files.has(name) or self._packed_reader(name) is not None

    def read(self, name: str, *axes: int | ShardedAxis) -> Tensor:
        """Routers are used in floats. They are small, so the rare quantised one is widened."""
        if self._reader(name) is None:
            return self._files.read(name, *axes)
        if len(axes) != 2 or ".embed_tokens" in name:
            raise StartupError(
                f"{name} is quantised, which is supported only for linear layers and experts"
            )
        return self.read_stacked([name], *axes)[0].float()

    def read_matrix(
        self, name: str, *axes: int | ShardedAxis, transposed: bool = False
    ) -> LinearWeight:
        reader = self._reader(name)
        if reader is None:
            return read_floats(self._files, name, axes, transposed)
        if transposed and reader is not read_mxfp4_blocks:
            raise StartupError(
                f"{name} is quantised by the method {self._quantization.method!r}, which is not "
                "supported for experts that are stacked as [experts, inputs, outputs]"
            )
        return self.read_stacked([name], *axes)[0]

    def read_stacked(self, names: Sequence[str], *axes: int | ShardedAxis) -> LinearWeight:
        reader = self._reader(names[0])
        for name in names[1:]:
            if self._reader(name) is not reader:
                raise StartupError(
                    f"of {names[0]} and {name}, only one is quantised, which is not supported "
                    "among the experts of a layer"
                )
        if reader is None:
            return self._files.read_stacked(names, *axes)
        *stack, rows, inputs = map(ShardedAxis.of, axes)
        sizes = tuple(axis.size for axis in stack)
        return reader(StoredMatrices(self._files, self._quantization, names, sizes, rows, inputs))

    def _packed_reader(self, name: str) -> _Reader | None:
        suffix, reader = _PACKED_READERS.get(self._quantization.method, ("", None))
        return reader if self._files.has(tensor_name(name, suffix)) else None

    def _reader(self, name: str) -> _Reader | None:
        """None for floats."""
        if reader := self._packed_reader(name):
            return reader
        if self._files.type_of(name) not in FLOATS:
            return read_row_major
        if self._files.has(f"{name}_scale") or self._files.has(f"{name}_scale_inv"):
            raise StartupError(
                f"{name} has scales, yet is {self._files.type_of(name)}, which is not supported; "
                "save the checkpoint compressed"
            )
        return None
