"""What a model asks of the kernels, found by building it without memory."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor

from gpu_check.driving import make_config
from gpu_check.scale import SMALL
from tailrace_kernels.gpu.backend import TritonBackend
from tailrace_kernels.verification.model import KernelUses
from tailrace_workers.distributed.sharding import shard_of
from tailrace_workers.models.decoder import Decoder
from tailrace_workers.models.layers import ModelContext
from tailrace_workers.models.lora import ModelAdapters
from tailrace_workers.models.quantization.dummy import QuantizedDummyWeights
from tailrace_workers.models.weights import DummyWeights, ShardedAxis
from tailrace_workers.protocol.model_shape import DecoderLayerSpec, ModelShape
from tailrace_workers.startup.cache_layout import cache_shape

_META = torch.device("meta")


class _MetaWeights(DummyWeights):
    def generator(self, name: str) -> torch.Generator:
        return torch.Generator()

    def read(self, name: str, *axes: int | ShardedAxis) -> Tensor:
        sizes = [len(ShardedAxis.of(axis).own) for axis in axes]
        return torch.ones(sizes) if len(sizes) == 1 else torch.empty(sizes, device=_META)


def kernel_uses(
    shape: ModelShape, tensor_parallel_size: int = 1, with_lora: bool = False
) -> KernelUses:
    """Those of the first rank."""
    # A head of its own would have the embedding's shape.
    shape = replace(shape, decoder_layers=_distinct_layers(shape), tied_embeddings=True)
    sizes = {"tensor_parallel_size": tensor_parallel_size, "max_model_len": 8192}
    config = make_config(SMALL, shape, torch.bfloat16, **sizes)
    shard = shard_of(config, rank=0)
    alone = SimpleNamespace(shard=shard, is_first_stage=True, is_last_stage=True, is_leader=False)
    uses = KernelUses(shape.hidden_size, shape.vocab_size)
    backend = TritonBackend(_META, torch.bfloat16)
    cache = cache_shape(config, shard, config.max_model_len)
    weights = _MetaWeights(_META)
    if shape.quantization:
        weights = QuantizedDummyWeights(weights, shape.quantization)
    adapters = ModelAdapters(shape, 4, 16) if with_lora else None
    Decoder(ModelContext(backend, weights, alone, shape, cache, uses, adapters))
    if adapters:
        uses.lora = adapters.shape
    return uses


def _distinct_layers(shape: ModelShape) -> tuple[DecoderLayerSpec, ...]:
    distinct = list(dict.fromkeys(shape.decoder_layers))
    for index, layer in enumerate(distinct):
        if layer.attention and layer.attention.kv_source is not None:
            source = distinct.index(shape.decoder_layers[layer.attention.kv_source])
            distinct[index] = replace(layer, attention=replace(layer.attention, kv_source=source))
    return tuple(distinct)
