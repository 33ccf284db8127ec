"""gpt-oss: attention sinks, windows on alternate layers, and experts with a clamped activation."""

from dataclasses import replace

from tailrace.config.family import Family, ModelConfig
from tailrace_workers.protocol.model_shape import ActivationSpec, DecoderLayerSpec, ModelShape


def read(config: ModelConfig) -> ModelShape:
    config.require("hidden_act", "silu", "swish")
    # Older releases of transformers have no such key.
    alpha = 1.702 if config.get("swiglu_alpha") is None else config.number("swiglu_alpha")
    activation = ActivationSpec("clamped_silu", alpha=alpha, limit=config.number("swiglu_limit"))
    experts = config.experts(
        count="num_local_experts", units="intermediate_size", bias=True, interleaved=True
    )
    attention = config.attention(sinks=True, **config.attention_biases())
    layers = (
        DecoderLayerSpec(
            attention=replace(attention, window=config.window(index)),
            experts=replace(experts, activation=activation),
        )
        for index in config.layer_indices()
    )
    return config.shape(layers, renames=((".mlp.router.", ".mlp.gate."),))


FAMILIES = [Family("gpt_oss", "GptOssForCausalLM", read)]
