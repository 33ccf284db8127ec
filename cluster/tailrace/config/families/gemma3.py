"""Gemma 3: four norms a layer, and windows with a RoPE of their own in most layers."""

from tailrace.config.family import Family, ModelConfig, Wrapper
from tailrace_workers.protocol.model_shape import DecoderLayerSpec, LayerNorms, MlpSpec, ModelShape

NORMS = LayerNorms(
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def read(config: ModelConfig) -> ModelShape:
    mlp = MlpSpec(config.size("intermediate_size"), config.activation("hidden_activation"))

    def layer(index: int) -> DecoderLayerSpec:
        attention = config.attention(
            config.rope(config.layer_type(index, "full_attention", "sliding_attention")),
            window=config.window(index),
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            qk_norm=True,
            **config.attention_biases(),
        )
        return DecoderLayerSpec(attention=attention, mlp=mlp, norms=NORMS)

    return config.shape(
        map(layer, config.layer_indices()),
        norm_offset=1.0,
        embedding_scale=config.size("hidden_size") ** 0.5,
        logits_soft_cap=soft_cap(config),
        overflows_float16=True,
    )


def soft_cap(config: ModelConfig) -> float | None:
    key = "final_logit_softcapping"
    return None if config.get(key) is None else config.number(key)


FAMILIES = [
    Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        read,
        Wrapper("gemma3", "Gemma3ForConditionalGeneration"),
    )
]
