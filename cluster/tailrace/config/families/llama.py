"""Llama 2 and 3, and the many models that took their architecture."""

from tailrace.config.family import Family, ModelConfig
from tailrace_workers.protocol.model_shape import DecoderLayerSpec, ModelShape


def read(config: ModelConfig) -> ModelShape:
    layer = DecoderLayerSpec(
        attention=config.attention(**config.attention_biases()),
        mlp=config.mlp(bias=config.flag("mlp_bias")),
    )
    return config.shape(layer for _ in config.layer_indices())


FAMILIES = [Family("llama", "LlamaForCausalLM", read)]
