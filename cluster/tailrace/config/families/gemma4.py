"""Gemma 4: Gemma 3 with wider global heads, and shared KV, per-layer embeddings or experts."""

from dataclasses import replace

from tailrace.config.families.gemma3 import NORMS, soft_cap
from tailrace.config.family import Family, ModelConfig, Wrapper
from tailrace.config.refusals import UnsupportedError
from tailrace_workers.protocol.model_shape import (
    ActivationSpec,
    AttentionSpec,
    BranchNorms,
    DecoderLayerSpec,
    ExpertsSpec,
    MlpSpec,
    ModelShape,
    PerLayerEmbeddings,
    Projection,
)

_BRANCH_NORMS = BranchNorms(
    after_mlp="post_feedforward_layernorm_1",
    before_experts="pre_feedforward_layernorm_2",
    after_experts="post_feedforward_layernorm_2",
    router_weight="mlp.gate.scale",
)
_RENAMES = (
    (".router.proj.", ".router."),
    (".router.", ".mlp.gate."),
    (".experts.", ".mlp.experts."),
)


def read(config: ModelConfig) -> ModelShape:
    config.require("use_bidirectional_attention", "vision")  # Only among an image's tokens.
    activation = config.activation("hidden_activation")
    experts = _experts(config, activation)
    norms = replace(NORMS, branches=_BRANCH_NORMS if experts else None)

    def layer(index: int) -> DecoderLayerSpec:
        attention = _attention(config, index)
        is_wide = config.flag("use_double_wide_mlp") and attention.kv_source is not None
        mlp = MlpSpec(config.size("intermediate_size") * (2 if is_wide else 1), activation)
        return DecoderLayerSpec(
            attention=attention, mlp=mlp, experts=experts, norms=norms, output_scale="layer_scalar"
        )

    return config.shape(
        map(layer, config.layer_indices()),
        embedding_scale=config.size("hidden_size") ** 0.5,
        logits_soft_cap=soft_cap(config),
        per_layer_embeddings=_per_layer_embeddings(config, activation),
        renames=_RENAMES,
    )


def _attention(config: ModelConfig, index: int) -> AttentionSpec:
    kind = config.layer_type(index, "full_attention", "sliding_attention")
    own = config.of_layer(index, "head_dim", "num_key_value_heads")
    has_keys_as_values = config.flag("attention_k_eq_v") and kind == "full_attention"
    return own.attention(
        own.rope(kind, partial=config.get("rope_parameters")[kind]["rope_type"] == "proportional"),
        window=config.window(index),
        scale=1.0,
        kv_source=_kv_source(config, index),
        value=Projection("k_proj" if has_keys_as_values else "v_proj"),
        qk_norm=True,
        value_norm=True,
        **config.attention_biases(),
    )


def _kv_source(config: ModelConfig, index: int) -> int | None:
    """The last layers read the keys and values of the last earlier layer of their type."""
    kinds = config.get("layer_types")
    first_shared = len(kinds) - config.get("num_kv_shared_layers", 0)
    if index < first_shared:
        return None
    if not (sources := [each for each in range(first_shared) if kinds[each] == kinds[index]]):
        raise UnsupportedError("layers that share the keys and values of another model")
    return sources[-1]


def _experts(config: ModelConfig, activation: ActivationSpec) -> ExpertsSpec | None:
    keys = ("num_experts", "top_k_experts", "moe_intermediate_size")
    config.accept(*keys)
    if not config.flag("enable_moe_block"):
        return None
    count, top_k, units = map(config.size, keys)
    return ExpertsSpec(count, top_k, units, activation, expert_scales="per_expert_scale")


def _per_layer_embeddings(
    config: ModelConfig, activation: ActivationSpec
) -> PerLayerEmbeddings | None:
    config.accept("vocab_size_per_layer_input")
    if not config.get("hidden_size_per_layer_input"):
        return None
    vocab_size = config.size("vocab_size_per_layer_input")
    if vocab_size < config.size("vocab_size"):
        raise UnsupportedError("tokens without per-layer embeddings")
    return PerLayerEmbeddings(vocab_size, config.size("hidden_size_per_layer_input"), activation)


FAMILIES = [
    Family(
        "gemma4_text",
        "Gemma4ForCausalLM",
        read,
        Wrapper("gemma4", "Gemma4ForConditionalGeneration"),
    ),
    Family(
        "gemma4_unified_text",
        "Gemma4UnifiedForCausalLM",
        read,
        Wrapper("gemma4_unified", "Gemma4UnifiedForConditionalGeneration"),
    ),
]
