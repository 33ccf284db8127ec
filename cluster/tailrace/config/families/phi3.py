"""Phi-3, Phi-3.5 and Phi-4, which store their projections fused."""

from dataclasses import replace

from tailrace.config.family import Family, ModelConfig
from tailrace_workers.protocol.model_shape import DecoderLayerSpec, ModelShape, Projection


def read(config: ModelConfig) -> ModelShape:
    config.accept("original_max_position_embeddings")  # It is among the RoPE parameters too.
    attention, mlp = config.attention(config.rope(partial=True)), config.mlp()
    queries = attention.query_heads * attention.head_size
    keys = attention.kv_heads * attention.head_size
    query, key, value = Projection.fused("qkv_proj", queries, keys, keys)
    gate, up = Projection.fused("gate_up_proj", mlp.units, mlp.units)
    attention = replace(attention, query=query, key=key, value=value)
    return config.shape(
        DecoderLayerSpec(
            attention=replace(attention, window=config.window(index)),
            mlp=replace(mlp, gate=gate, up=up),
        )
        for index in config.layer_indices()
    )


FAMILIES = [Family("phi3", "Phi3ForCausalLM", read)]
