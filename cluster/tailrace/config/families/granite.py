"""Granite, dense and with experts: Llama with four multipliers."""

from tailrace.config.family import Family, ModelConfig
from tailrace_workers.protocol.model_shape import DecoderLayerSpec, ExpertsSpec, MlpSpec, ModelShape

_RENAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".input_linear.weight", ".experts.gate_up_proj"),
    (".output_linear.weight", ".experts.down_proj"),
    (".router.layer.", ".gate."),
    (".router.", ".gate."),
)


def read_dense(config: ModelConfig) -> ModelShape:
    return _shape(config, mlp=config.mlp(bias=config.flag("mlp_bias")))


def read_moe(config: ModelConfig) -> ModelShape:
    experts = config.experts(count="num_local_experts", units="intermediate_size")
    return _shape(config, experts=experts)


def _shape(
    config: ModelConfig, mlp: MlpSpec | None = None, experts: ExpertsSpec | None = None
) -> ModelShape:
    scale = config.number("attention_multiplier")
    layer = DecoderLayerSpec(
        attention=config.attention(scale=scale, **config.attention_biases()),
        mlp=mlp,
        experts=experts,
        update_scale=config.number("residual_multiplier"),
    )
    return config.shape(
        (layer for _ in config.layer_indices()),
        embedding_scale=config.number("embedding_multiplier"),
        logits_scale=1 / config.number("logits_scaling"),
        renames=_RENAMES,
    )


FAMILIES = [
    Family("granite", "GraniteForCausalLM", read_dense),
    Family("granitemoe", "GraniteMoeForCausalLM", read_moe),
]
