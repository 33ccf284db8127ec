"""Finds what a config.json asks for, and a family's description of it lacks."""

import dataclasses
from typing import Any

from tailrace.config.refusals import UnsupportedError
from tailrace_workers.protocol.model_shape import ExpertsSpec

# They matter only to training, to transformers' own code, or to the tokenizer.
_WITHOUT_EFFECT = frozenset({
    "attention_dropout", "embd_pdrop", "resid_pdrop", "initializer_range", "pretraining_tp",
    "router_aux_loss_coef", "router_jitter_noise", "output_router_logits", "use_cache",
    "bos_token_id", "eos_token_id", "pad_token_id",
})  # fmt: skip
# They change the arithmetic in some families, so a family that lacks one must not pass over it.
_TRAITS = frozenset({
    "alibi", "attention_bias", "attention_chunk_size", "attention_k_eq_v", "attention_multiplier",
    "attn_logit_softcapping", "attn_output_gate", "clip_qkv", "embedding_multiplier",
    "final_logit_softcapping", "kv_lora_rank", "lm_head_bias", "logit_scale", "logits_scaling",
    "mlp_bias", "n_routed_experts", "n_shared_experts", "no_rope_layers", "num_experts",
    "num_kv_shared_layers", "num_local_experts", "query_pre_attn_scalar", "residual_multiplier",
    "rope_interleaved", "shared_expert_intermediate_size", "shared_intermediate_size",
    "sliding_window", "swiglu_limit", "use_bidirectional_attention", "use_qk_norm",
})  # fmt: skip


def check_unread_keys(
    parsed: Any, raw: dict[str, Any], read_keys: set[str], max_length: int
) -> None:
    """Refuses each setting that no family's code read, unless it is off or at its default."""
    from transformers import PreTrainedConfig

    # Models that were converted to Llama often keep a window that is off, or is never reached.
    if raw.get("use_sliding_window") is False or (raw.get("sliding_window") or 0) >= max_length:
        read_keys = read_keys | {"sliding_window"}
    defaults = {field.name: field.default for field in dataclasses.fields(parsed)}
    general = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    for key in sorted(((defaults.keys() - general) | _TRAITS) - _WITHOUT_EFFECT - read_keys):
        value = raw.get(key)
        if value is not None and (value != defaults[key] if key in defaults else value):
            raise UnsupportedError(f"{key} set to {value!r}")
    if raw.get("is_causal") is False:
        raise UnsupportedError("is_causal set to False")
    if raw.get("per_layer_config") and "per_layer_config" not in read_keys:
        raise UnsupportedError("a per_layer_config")
    if "layer_types" not in read_keys:
        for kind in set(raw.get("layer_types") or ()) - {"full_attention"}:
            raise UnsupportedError(f"layers of the type {kind!r}")


def check_routing(spec: ExpertsSpec) -> None:
    group_size, rest = divmod(spec.count, spec.groups)
    if rest or spec.top_groups > spec.groups or (spec.groups > 1 and group_size == 1):
        raise ValueError(
            f"{spec.count} experts cannot form {spec.groups} groups to choose {spec.top_groups} of"
        )
    if spec.top_k > group_size * spec.top_groups:
        raise ValueError(
            f"a token cannot choose {spec.top_k} of {group_size * spec.top_groups} experts"
        )
