"""Qwen3, dense and with experts."""

from tailrace.config.family import Family, ModelConfig
from tailrace_workers.protocol.model_shape import (
    AttentionSpec,
    DecoderLayerSpec,
    ExpertsSpec,
    ModelShape,
)


def read_dense(config: ModelConfig) -> ModelShape:
    return config.shape(
        DecoderLayerSpec(attention=_attention(config, index), mlp=config.mlp())
        for index in config.layer_indices()
    )


def read_moe(config: ModelConfig) -> ModelShape:
    def layer(index: int) -> DecoderLayerSpec:
        experts = experts_of_layer(config, index)
        mlp = None if experts else config.mlp()
        return DecoderLayerSpec(attention=_attention(config, index), mlp=mlp, experts=experts)

    return config.shape(map(layer, config.layer_indices()))


def experts_of_layer(config: ModelConfig, index: int) -> ExpertsSpec | None:
    config.accept("intermediate_size")  # There may be no dense layer.
    experts = config.experts(
        count="num_experts",
        units="moe_intermediate_size",
        renormalize=config.flag("norm_topk_prob"),
    )
    is_sparse = (index + 1) % config.size("decoder_sparse_step", 1) == 0
    return experts if index not in config.get("mlp_only_layers", ()) and is_sparse else None


def _attention(config: ModelConfig, index: int) -> AttentionSpec:
    config.require("use_qk_norm", True)
    return config.attention(window=config.window(index), qk_norm=True, **config.attention_biases())


FAMILIES = [
    Family("qwen3", "Qwen3ForCausalLM", read_dense),
    Family("qwen3_moe", "Qwen3MoeForCausalLM", read_moe),
]
