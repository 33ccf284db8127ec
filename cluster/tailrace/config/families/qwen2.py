"""Qwen2 and 2.5."""

from tailrace.config.family import Family, ModelConfig
from tailrace_workers.protocol.model_shape import DecoderLayerSpec, ModelShape


def read(config: ModelConfig) -> ModelShape:
    config.accept("attention_bias")  # Some configs state it, but the biases are always there.
    return config.shape(
        DecoderLayerSpec(
            attention=config.attention(window=config.window(index), qkv_bias=True),
            mlp=config.mlp(),
        )
        for index in config.layer_indices()
    )


FAMILIES = [Family("qwen2", "Qwen2ForCausalLM", read)]
