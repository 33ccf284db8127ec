"""From a config.json to a `ModelShape`, or to a refusal.

Each module of this package lists its families in `FAMILIES`, and is found by being here.
"""

import copy
import dataclasses
import pkgutil
from importlib import import_module
from typing import Any, NamedTuple

from tailrace.config import config_checks
from tailrace.config.family import Family, ModelConfig
from tailrace.config.quantization.methods import read_quantization
from tailrace.config.refusals import UnsupportedError
from tailrace.errors import StartupError
from tailrace_workers.protocol.model_shape import AttentionSpec, ModelShape

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for module in pkgutil.iter_modules(__path__)
    for family in import_module(f"{__name__}.{module.name}").FAMILIES
}
_WRAPPED = {family.wrapper.model_type: family for family in FAMILIES.values() if family.wrapper}
_ENCODERS = {"vision_config": "images", "audio_config": "audio"}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "head_dim",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


class Architecture(NamedTuple):
    shape: ModelShape
    max_length: int
    eos_token_id: object


def read(model: str, raw: dict[str, Any], max_model_len: int | None = None) -> Architecture:
    """Reads the content of a config.json. Raises StartupError for what is unsupported."""
    _check_architecture(model, raw)
    try:
        return _read(raw, max_model_len)
    except UnsupportedError as error:
        raise StartupError(f"{model} has {error}, which is not supported") from None
    except Exception as error:
        cause = " ".join(str(error).split())
        raise StartupError(f"the config.json of {model} is not valid: {cause}") from error


def _check_architecture(model: str, raw: dict[str, Any]) -> None:
    model_type, named = str(raw.get("model_type")), raw.get("architectures")
    if family := FAMILIES.get(model_type) or _WRAPPED.get(model_type):
        known = [family.architecture, *([family.wrapper.architecture] if family.wrapper else [])]
        if not named or (isinstance(named, list) and any(each in named for each in known)):
            return
    found = named or f"of model type {raw.get('model_type')!r}"
    supported = ", ".join(each.architecture for each in FAMILIES.values())
    raise StartupError(
        f"{model} has the unsupported architecture {found}; Tailrace runs {supported}"
    )


def _read(raw: dict[str, Any], max_model_len: int | None) -> Architecture:
    is_wrapped = raw["model_type"] in _WRAPPED
    raw_text = (raw.get("text_config") or {}) if is_wrapped else raw
    quantization = read_quantization(raw)
    for key in _SIZES:
        if raw_text.get(key) is not None and not (type(raw_text[key]) is int and raw_text[key] > 0):
            raise ValueError(f"{key} must be a positive integer")
    # Slow to import, so only once the cheap checks pass. Its classes know every old spelling.
    from transformers import CONFIG_MAPPING

    whole = CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(raw))
    text = whole.text_config if is_wrapped else whole
    if text.model_type not in FAMILIES:
        raise UnsupportedError(f"a text model of the type {text.model_type!r}")
    config = ModelConfig(text, max_model_len)
    shape = FAMILIES[text.model_type].read(config)
    max_length = _max_length(shape, text.max_position_embeddings)
    if chunks := raw_text.get("dual_chunk_attention_config"):
        max_length = min(max_length, chunks["chunk_size"])  # Up to there, it is plain attention.
    config_checks.check_unread_keys(text, raw_text, config.read_keys, max_length)
    for layer in shape.decoder_layers:
        if layer.experts:
            config_checks.check_routing(layer.experts)
    shape = dataclasses.replace(
        shape,
        tied_embeddings=shape.tied_embeddings or bool(whole.tie_word_embeddings),
        quantization=quantization,
        skipped_inputs=tuple(name for key, name in _ENCODERS.items() if getattr(whole, key, None)),
    )
    eos_token_id = raw.get("eos_token_id")
    return Architecture(
        shape=shape,
        max_length=max_length,
        eos_token_id=text.eos_token_id if eos_token_id is None else eos_token_id,
    )


def _max_length(shape: ModelShape, stated: int) -> int:
    """The longest context, after RoPE scaling.

    People add linear or YaRN scaling to a config and leave max_position_embeddings as it was.
    Where only some layers are scaled, as in Gemma, it is the maker's, who stated the real length.
    """

    def limit(layer: AttentionSpec) -> int:
        scaling = layer.rope.scaling
        if scaling is None or scaling.kind not in ("linear", "yarn"):
            return stated
        return max(stated, int(scaling.original_length * scaling.factor))

    limits = (limit(layer) for layer in shape.layers if isinstance(layer, AttentionSpec))
    return min(limits, default=stated)
