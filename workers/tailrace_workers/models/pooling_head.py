"""The linear layers between a pooled hidden state and an embedding or a score."""

from functools import partial

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tailrace_kernels.backend import Backend
from tailrace_kernels.linear import Epilogue, LinearShape
from tailrace_kernels.verification.model import KernelUses
from tailrace_workers.models.weights import Weights
from tailrace_workers.protocol.checkpoint_files import fetch
from tailrace_workers.protocol.config import EngineConfig, StartupError
from tailrace_workers.protocol.model_shape import DenseSpec


class PoolingHead:
    def __init__(
        self, config: EngineConfig, backend: Backend, weights: Weights, uses: KernelUses
    ) -> None:
        assert config.shape.pooling
        self._backend = backend
        self._layers = []
        inputs = config.shape.hidden_size
        for spec in config.shape.pooling.head:
            has_file = spec.file and config.load_format != "dummy"
            read = partial(_read_from_own_file, config, spec) if has_file else weights.read
            weight = read(f"{spec.module}.weight", spec.outputs, inputs)
            epilogue = Epilogue(read(f"{spec.module}.bias", spec.outputs) if spec.bias else None)
            uses.linears.append(LinearShape.of(weight, epilogue))
            if spec.tanh:
                uses.soft_caps = True
                uses.norm_widths.append(spec.outputs)
            self._layers.append((backend.linear(weight, epilogue), spec.tanh))
            inputs = spec.outputs

    def __call__(self, rows: Tensor) -> Tensor:
        """[inputs, hidden] -> float32 [inputs, pooled_size]"""
        for linear, has_tanh in self._layers:
            rows = linear(rows)
            if has_tanh:
                self._backend.soft_cap(rows, 1.0)
        return rows.float()


def _read_from_own_file(config: EngineConfig, spec: DenseSpec, name: str, *shape: int) -> Tensor:
    assert spec.file
    path = fetch(config.model, config.revision, spec.file, cache_dir=config.download_dir)
    try:
        tensor = load_file(path).get(name) if path else None
    except SafetensorError as error:
        raise StartupError(f"{path} is damaged or incomplete ({error})") from None
    if tensor is None or tensor.shape != shape:
        raise StartupError(f"{config.model} lacks {spec.file}, with {name} of the shape {shape}")
    return tensor
