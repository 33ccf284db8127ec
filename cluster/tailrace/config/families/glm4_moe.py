"""GLM-4.5 and its successors: some dense layers, and then routed experts beside a shared one."""

from tailrace.config.family import Family, ModelConfig
from tailrace_workers.protocol.model_shape import DecoderLayerSpec, ModelShape


def read(config: ModelConfig) -> ModelShape:
    config.accept("num_mtp_layers")  # They follow the last layer, and only draft tokens.
    attention = config.attention(
        config.rope(partial=True),
        qkv_bias=config.flag("attention_bias"),
        qk_norm=config.flag("use_qk_norm"),
    )
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    experts = config.experts(
        count="n_routed_experts",
        units="moe_intermediate_size",
        scoring="sigmoid",
        renormalize=config.flag("norm_topk_prob"),
        groups=config.size("n_group"),
        top_groups=config.size("topk_group"),
        choice_bias="e_score_correction_bias",
        scale=config.number("routed_scaling_factor"),
    )
    shared = None
    if config.get("n_shared_experts"):
        units = experts.units * config.size("n_shared_experts")
        shared = config.mlp(units, module="mlp.shared_experts")
    dense = DecoderLayerSpec(attention=attention, mlp=config.mlp())
    sparse = DecoderLayerSpec(attention=attention, mlp=shared, experts=experts)
    first_sparse = config.get("first_k_dense_replace")
    return config.shape(
        dense if index < first_sparse else sparse for index in config.layer_indices()
    )


FAMILIES = [Family("glm4_moe", "Glm4MoeForCausalLM", read)]
