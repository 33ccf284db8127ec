"""Loads an EAGLE-3 head beside its target, and finds it a place in the cache."""

from collections.abc import Callable
from dataclasses import replace

import torch

from tailrace_kernels.cache import AttentionShape, CacheShape
from tailrace_kernels.verification.model import KernelUses
from tailrace_workers.models.decoder import Decoder
from tailrace_workers.models.eagle import EagleModel
from tailrace_workers.models.layers import ModelContext, VocabParallelEmbedding
from tailrace_workers.models.weights import DummyWeights, SafetensorsWeights, Weights
from tailrace_workers.protocol.config import EagleHead, EngineConfig, StartupError
from tailrace_workers.protocol.model_shape import AttentionSpec
from tailrace_workers.startup import cache_layout

_RENAMES = (("midlayer.", "layers.0."),)
_EMBEDDING = "embed_tokens.weight"


def attention_of(head: EagleHead) -> AttentionSpec:
    (spec,) = head.shape.layers
    assert isinstance(spec, AttentionSpec)
    return spec


def with_head_layer(cache: CacheShape, config: EngineConfig, head: EagleHead) -> CacheShape:
    """It shares the first pool's blocks, so it sees no further than that pool. Its RoPE is last."""
    spec = attention_of(head)
    windows = (spec.window, cache_layout.pools(config)[0].window)
    ropes = {each.rope for each in cache.layers if isinstance(each, AttentionShape)}
    layer = AttentionShape(
        query_heads=spec.query_heads,
        kv_heads=spec.kv_heads,
        head_size=spec.head_size,
        window=min((min(each, cache.max_length) for each in windows if each), default=None),
        rope=len(ropes),
    )
    return replace(cache, layers=(*cache.layers, layer))


def load_head(
    config: EngineConfig,
    head: EagleHead,
    target_context: ModelContext,
    target: Decoder,
    max_tokens: int,
    on_read: Callable[[], None],
) -> tuple[EagleModel, KernelUses]:
    """From now on, the target's passes leave their hidden states for it."""
    device, size, hidden = (
        target_context.backend.device,
        head.shape.vocab_size,
        head.shape.hidden_size,
    )
    target_size, target_ids = config.shape.vocab_size, torch.arange(size)
    weights: Weights = DummyWeights(device)
    if config.load_format != "dummy":
        weights = files = SafetensorsWeights(
            head.model,
            head.revision,
            on_read=on_read,
            renames=_RENAMES,
            cache_dir=config.download_dir,
        )
        if size != target_size or files.has("d2t"):
            target_ids += files.read_as_stored(["d2t"], size)[0].long()
    if target_ids.min() < 0 or target_ids.max() >= target_size:
        raise StartupError(f"the d2t of {head.model} names tokens that {config.model} lacks")

    alone = target_context.parallel.alone(replace(config, shape=head.shape, tensor_parallel_size=1))
    uses = KernelUses(hidden, size, scales=False, soft_caps=False)
    context = target_context._replace(
        weights=weights, parallel=alone, shape=head.shape, uses=uses, adapters=None
    )
    if weights.has(_EMBEDDING):
        embedding = VocabParallelEmbedding(context, weights.read(_EMBEDDING, target_size, hidden))
    elif config.ranks > 1:  # The target's is divided among the ranks.
        whole = target_context.weights.read(f"model.{_EMBEDDING}", target_size, hidden)
        embedding = VocabParallelEmbedding(context, whole)
    else:
        embedding = target.embedding
    model = EagleModel(context, head, embedding, target_ids, max_tokens)
    buffers = torch.split(model.target_states, hidden, dim=1)
    target.layer_input_buffers = dict(zip(head.target_layers, buffers, strict=True))
    return model, uses
