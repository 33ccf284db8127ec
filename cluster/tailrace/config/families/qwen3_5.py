"""Qwen3.5 and Qwen3-Next: gated DeltaNet in most layers, and gated attention in the others."""

from collections.abc import Callable
from dataclasses import replace

from tailrace.config.families.qwen3 import experts_of_layer
from tailrace.config.family import Family, ModelConfig, Wrapper
from tailrace.config.refusals import UnsupportedError
from tailrace_workers.protocol.model_shape import (
    AttentionSpec,
    DecoderLayerSpec,
    DeltaNetSpec,
    ExpertsSpec,
    ModelShape,
    Projection,
)


def read_dense(config: ModelConfig) -> ModelShape:
    return _shape(config, _delta_net(config), lambda _: None)


def read_moe(config: ModelConfig) -> ModelShape:
    config.require("norm_topk_prob", True)
    config.require("mlp_only_layers", [])
    experts = config.experts(count="num_experts", units="moe_intermediate_size")
    return _shape(config, _delta_net(config), lambda _: experts)


def read_next(config: ModelConfig) -> ModelShape:
    """Its DeltaNet has two projections, each ordered by key head."""
    spec = _delta_net(config)
    group, keys = spec.value_heads // spec.key_heads, spec.key_size
    values = group * spec.value_size
    projections = (
        *Projection.fused("in_proj_qkvz", keys, keys, values, values, repeats=spec.key_heads),
        *Projection.fused("in_proj_ba", group, group, repeats=spec.key_heads),
    )
    delta_net = replace(spec, projections=projections)
    return _shape(config, delta_net, lambda index: experts_of_layer(config, index))


def _shape(
    config: ModelConfig, delta_net: DeltaNetSpec, experts_of: Callable[[int], ExpertsSpec | None]
) -> ModelShape:
    attention = _attention(config)

    def layer(index: int) -> DecoderLayerSpec:
        is_linear = (
            config.layer_type(index, "linear_attention", "full_attention") != "full_attention"
        )
        if experts := experts_of(index):
            units = config.size("shared_expert_intermediate_size")
            mlp = config.mlp(
                units, module="mlp.shared_expert", output_gate="mlp.shared_expert_gate"
            )
        else:
            mlp = config.mlp()
        if is_linear:
            return DecoderLayerSpec(delta_net=delta_net, mlp=mlp, experts=experts)
        return DecoderLayerSpec(attention=attention, mlp=mlp, experts=experts)

    return config.shape(map(layer, config.layer_indices()), norm_offset=1.0)


def _attention(config: ModelConfig) -> AttentionSpec:
    config.require("attn_output_gate", True)
    heads, size = config.size("num_attention_heads"), config.head_size()
    query, gate = Projection.fused("q_proj", size, size, repeats=heads)
    rope, biases = config.rope(partial=True), config.attention_biases()
    return config.attention(rope, query=query, output_gate=gate, qk_norm=True, **biases)


def _delta_net(config: ModelConfig) -> DeltaNetSpec:
    config.require("hidden_act", "silu", "swish")  # The convolution uses it too.
    config.require("output_gate_type", "silu", "swish")
    spec = DeltaNetSpec(
        key_heads=config.size("linear_num_key_heads"),
        value_heads=config.size("linear_num_value_heads"),
        key_size=config.size("linear_key_head_dim"),
        value_size=config.size("linear_value_head_dim"),
        conv_width=config.size("linear_conv_kernel_dim"),
    )
    if spec.value_heads % spec.key_heads:
        raise UnsupportedError("uneven groups of DeltaNet's value heads")
    keys, values = spec.key_heads * spec.key_size, spec.value_heads * spec.value_size
    qkv = Projection.fused("in_proj_qkv", keys, keys, values)
    gates = map(Projection, ("in_proj_z", "in_proj_b", "in_proj_a"))
    return replace(spec, projections=(*qkv, *gates))


FAMILIES = [
    Family(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        read_dense,
        Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    ),
    Family(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        read_moe,
        Wrapper("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
    ),
    Family("qwen3_next", "Qwen3NextForCausalLM", read_next),
]
