"""From transformers' `rope_parameters` to a `RopeSpec`."""

import math
from typing import Any

from tailrace.config.refusals import UnsupportedError, positive_number
from tailrace_workers.protocol.model_shape import QueryScaling, RopeScaling, RopeSpec

_KEYS = frozenset({
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor",
    "original_max_position_embeddings", "max_position_embeddings", "low_freq_factor",
    "high_freq_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate",
    "short_factor", "long_factor", "llama_4_scaling_beta", "finetuned", "attn_factor",
    # Multimodal RoPE has three positions for a token, and in text they are equal.
    "mrope_section", "mrope_interleaved",
})  # fmt: skip


def read_rope(
    rope: dict[str, Any], head_size: int, max_positions: int, max_model_len: int | None
) -> RopeSpec:
    """`max_model_len` is the operator's, if there is one."""
    kind, theta = rope["rope_type"], _positive(rope, "rope_theta")
    if unknown := sorted(key for key in rope.keys() - _KEYS if rope[key] is not None):
        raise UnsupportedError(f"{unknown[0]} in its RoPE parameters")
    rotary_size = int(head_size * _positive(rope, "partial_rotary_factor", 1))
    if rotary_size % 2 or not 0 < rotary_size <= head_size:
        raise UnsupportedError(f"RoPE on {rotary_size} of a head's {head_size} elements")
    rotated_pairs = None
    match kind:
        case "default":
            scaling = None
        case "proportional":  # The frequencies of a whole head, of which only the fastest rotate.
            scaling = RopeScaling("linear", _positive(rope, "factor", 1), max_positions)
            rotary_size, rotated_pairs = head_size, rotary_size // 2
        case "linear":
            scaling = RopeScaling(kind, _positive(rope, "factor"), max_positions)
        case "llama3":
            scaling = _llama3(rope)
        case "yarn":
            scaling = _yarn(rope, max_positions)
        case "longrope":
            scaling = _longrope(rope, rotary_size // 2, max_positions, max_model_len)
        case _:
            raise UnsupportedError(f"{kind!r} RoPE scaling")
    query_scaling = None
    if rope.get("llama_4_scaling_beta"):
        query_scaling = QueryScaling(_positive(rope, "llama_4_scaling_beta"), _original(rope))
    return RopeSpec(theta, rotary_size, scaling, rotated_pairs, query_scaling)


def _llama3(rope: dict[str, Any]) -> RopeScaling:
    return RopeScaling(
        "llama3",
        factor=_positive(rope, "factor"),
        original_length=_original(rope),
        low_rotations=_positive(rope, "low_freq_factor"),
        high_rotations=_positive(rope, "high_freq_factor"),
    )


def _yarn(rope: dict[str, Any], max_positions: int) -> RopeScaling:
    factor = _positive(rope, "factor", max_positions / _original(rope))
    growth = 0.1 * math.log(max(factor, 1))
    attention_factor = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        attention_factor = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    # transformers passes over this one, with which DeepSeek's Qwen3 cancels the growth.
    attention_factor *= _positive(rope, "attn_factor", 1)
    return RopeScaling(
        "yarn",
        factor=factor,
        original_length=_original(rope),
        low_rotations=_positive(rope, "beta_slow", 1),
        high_rotations=_positive(rope, "beta_fast", 32),
        attention_factor=_positive(rope, "attention_factor", attention_factor),
        truncate=bool(rope.get("truncate", True)),
    )


def _longrope(
    rope: dict[str, Any], pairs: int, max_positions: int, max_model_len: int | None
) -> RopeScaling:
    """transformers chooses the factors by the longest sequence in a batch. We choose them once."""
    original = _original(rope)
    key = "long_factor" if (max_model_len or max_positions) > original else "short_factor"
    if len(rope[key]) != pairs:
        raise ValueError(f"RoPE's {key} must have {pairs} numbers")
    factor = _positive(rope, "factor", max_positions / original)
    attention_factor = math.sqrt(1 + math.log(max(factor, 1), original))
    return RopeScaling(
        "longrope",
        factor=factor,
        original_length=original,
        attention_factor=_positive(rope, "attention_factor", attention_factor),
        pair_factors=tuple(positive_number(f"RoPE's {key}", each) for each in rope[key]),
    )


def _original(rope: dict[str, Any]) -> int:
    return math.ceil(_positive(rope, "original_max_position_embeddings"))


def _positive(rope: dict[str, Any], key: str, default: float | None = None) -> float:
    return positive_number(f"RoPE's {key}", default if rope.get(key) is None else rope[key])
