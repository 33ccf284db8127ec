"""Mixtral: Mistral with experts in every layer."""

from tailrace.config.family import Family, ModelConfig
from tailrace_workers.protocol.model_shape import DecoderLayerSpec, ModelShape

_RENAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
)


def read(config: ModelConfig) -> ModelShape:
    experts = config.experts(count="num_local_experts", units="intermediate_size")
    layers = (
        DecoderLayerSpec(attention=config.attention(window=config.window(index)), experts=experts)
        for index in config.layer_indices()
    )
    return config.shape(layers, renames=_RENAMES)


FAMILIES = [Family("mixtral", "MixtralForCausalLM", read)]
