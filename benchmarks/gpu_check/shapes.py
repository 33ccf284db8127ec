"""The shapes of models: a few that need no transformers, and any that a config.json gives."""

import sys
from dataclasses import replace
from importlib.util import find_spec, module_from_spec
from typing import Any

from tailrace_workers.protocol.model_shape import (
    ActivationSpec,
    AttentionSpec,
    DecoderLayerSpec,
    ExpertsSpec,
    MlpSpec,
    ModelShape,
    RopeScaling,
    RopeSpec,
)
from tailrace_workers.protocol.quantization import Quantization, Scheme

_SILU = ActivationSpec("silu")


def llama(
    hidden: int,
    units: int,
    layers: int,
    heads: tuple[int, int, int],
    vocabulary: int = 128256,
    is_tied: bool = False,
) -> ModelShape:
    """`heads` is the query heads, the KV heads and their size."""
    rope = RopeSpec(500000.0, heads[2], RopeScaling("llama3", 8.0, 8192, 1.0, 4.0))
    layer = DecoderLayerSpec(AttentionSpec(*heads, rope), mlp=MlpSpec(units, _SILU))
    return ModelShape("llama", vocabulary, hidden, (layer,) * layers, 1e-5, is_tied)


def _qwen3_moe(
    hidden: int, experts: ExpertsSpec, layers: int, heads: tuple[int, int, int], vocabulary: int
) -> ModelShape:
    attention = AttentionSpec(*heads, RopeSpec(1e6, heads[2]), qk_norm=True)
    layer = DecoderLayerSpec(attention, experts=experts)
    return ModelShape("qwen3_moe", vocabulary, hidden, (layer,) * layers, 1e-6, False)


LLAMA_1B = llama(2048, 8192, layers=16, heads=(32, 8, 64), is_tied=True)
LLAMA_8B = llama(4096, 14336, layers=32, heads=(32, 8, 128))
LLAMA_70B = llama(8192, 28672, layers=80, heads=(64, 8, 128))
QWEN3_30B = _qwen3_moe(
    2048, ExpertsSpec(128, 8, 768, _SILU), layers=48, heads=(32, 4, 128), vocabulary=151936
)
TINY = llama(48, 80, layers=2, heads=(3, 1, 16), vocabulary=301)
TINY_MIXTURE = _qwen3_moe(
    48, ExpertsSpec(4, 2, 16, _SILU), layers=1, heads=(3, 1, 16), vocabulary=301
)

_BUILT = {"1B": LLAMA_1B, "8B": LLAMA_8B, "70B": LLAMA_70B, "30B-A3B": QWEN3_30B}
_GEMMA4 = {"model_type": "gemma4_text", "final_logit_softcapping": 30.0}
# What is left out has the default of transformers, which is a published size.
_CONFIGS: dict[str, dict[str, Any]] = {
    "granite-moe": {
        "model_type": "granitemoe",
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "vocab_size": 49155,
    },
    "mixtral": {"model_type": "mixtral"},
    "glm4-moe": {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True},
    "gpt-oss": {"model_type": "gpt_oss", "num_local_experts": 32, "swiglu_limit": 7.0},
    "phi3": {"model_type": "phi3"},
    "ministral3": {"model_type": "ministral3"},
    "gemma3": {"model_type": "gemma3_text"},
    "gemma4": _GEMMA4 | {"num_key_value_heads": 1, "num_kv_shared_layers": 18},
    "gemma4-moe": _GEMMA4
    | {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
    "qwen3.5-moe": {"model_type": "qwen3_5_moe_text"},
    "qwen3-next": {"model_type": "qwen3_next"},
}
NAMES = (*_BUILT, *_CONFIGS)


FORMATS = {
    "fp8": Scheme("fp8", fp8_inputs=True),
    "fp8-block": Scheme("fp8", 128, block_rows=128, fp8_inputs=True),
    "int8": Scheme("int8"),
    "int4": Scheme("int4", 128),
    "int4-g32": Scheme("int4", 32),
    "awq": Scheme("int4", 128, has_zeros=True),
    "mxfp4": Scheme("fp4", 32),
    "nvfp4": Scheme("fp4", 16),
}


def in_format(shape: ModelShape, format_name: str) -> ModelShape:
    """Every layer but the head is in one of `FORMATS`."""
    return replace(shape, quantization=Quantization("compressed-tensors", (FORMATS[format_name],)))


def named_shape(name: str) -> ModelShape:
    """One of `NAMES`, perhaps with a colon and one of `FORMATS`."""
    name, _, format_name = name.partition(":")
    shape = _BUILT.get(name) or read_shape(name, _CONFIGS[name])
    return in_format(shape, format_name) if format_name else shape


def read_shape(name: str, config: dict[str, Any]) -> ModelShape:
    """As a server reads a config.json. This imports transformers, which is slow."""
    if "tailrace" not in sys.modules:
        # Without running its `__init__`, which needs libraries that a bare GPU machine lacks.
        sys.modules["tailrace"] = module_from_spec(find_spec("tailrace"))
    from tailrace.config import families

    return families.read(name, config).shape
