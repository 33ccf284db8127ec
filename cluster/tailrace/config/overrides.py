"""Applies `hf_overrides` to a model's config.json."""

from typing import Any

_ROPE_KEYS = ("rope_parameters", "rope_scaling")  # Its names since transformers 5, and before.
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor")
_GLOBAL_LAYERS = "full_attention"
"""Where each kind of layer has its own object, plain settings are for this kind."""


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Objects are merged key by key, but a new kind of RoPE scaling replaces the old."""
    merged = dict(config)
    for key, value in overrides.items():
        if key in _ROPE_KEYS:
            key = next((name for name in _ROPE_KEYS if config.get(name)), key)
            merged[key] = _rope(merged.get(key), value)
        elif isinstance(value, dict) and isinstance(config.get(key), dict):
            merged[key] = overridden(config[key], value)
        else:
            merged[key] = value
    for key in _ROPE_KEYS:
        if isinstance(rope := merged.get(key), dict):
            own = kind if isinstance(kind := rope.get(_GLOBAL_LAYERS), dict) else rope
            names = own.keys() & overrides.keys() & {*_UNSCALED_KEYS}
            merged[key] = _rope(rope, {name: overrides[name] for name in names})
    if isinstance(text := merged.get("text_config"), dict):  # A multimodal model's decoder.
        names = overrides.keys() & {*_ROPE_KEYS, *_UNSCALED_KEYS}
        merged["text_config"] = overridden(text, {name: overrides[name] for name in names})
    return merged


def _rope(old: object, new: object) -> object:
    if not isinstance(old, dict) or not isinstance(new, dict | None):
        return new
    if _GLOBAL_LAYERS in old and not (new and new.keys() & old.keys()):
        return old | {_GLOBAL_LAYERS: _rope(old[_GLOBAL_LAYERS], new)}
    if new is None or new.keys() & {"type", "rope_type"}:
        kept = {key: old[key] for key in _UNSCALED_KEYS if key in old}
        return kept | (new or {"rope_type": "default"})
    return old | {key: _rope(old.get(key), value) for key, value in new.items()}
