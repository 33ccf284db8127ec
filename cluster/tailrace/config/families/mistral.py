"""Mistral, and Ministral 3, whose growing query scale is among its RoPE parameters."""

from tailrace.config.family import Family, ModelConfig, Wrapper
from tailrace_workers.protocol.model_shape import DecoderLayerSpec, ModelShape


def read(config: ModelConfig) -> ModelShape:
    return config.shape(
        DecoderLayerSpec(attention=config.attention(window=config.window(index)), mlp=config.mlp())
        for index in config.layer_indices()
    )


_WRAPPER = Wrapper("mistral3", "Mistral3ForConditionalGeneration")
FAMILIES = [
    Family("mistral", "MistralForCausalLM", read, _WRAPPER),
    Family("ministral3", "Ministral3ForCausalLM", read, _WRAPPER),
]
