"""Reads the config.json of an EAGLE-3 head, in its authors' layout or the speculators library's."""

from dataclasses import replace
from typing import Any

from tailrace.config import families
from tailrace.errors import StartupError
from tailrace_workers.protocol.config import EagleHead
from tailrace_workers.protocol.model_shape import ModelShape

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def is_head(raw: dict[str, Any]) -> bool:
    return (
        "speculators_model_type" in raw
        or "draft_vocab_size" in raw
        or "eagle" in str(raw.get("architectures")).lower()
    )


def read_head(
    model: str, revision: str | None, raw: dict[str, Any], target: ModelShape
) -> EagleHead:
    def refuse(problem: str) -> StartupError:
        return StartupError(f"the EAGLE-3 head {model} {problem}")

    if (kind := raw.get("speculators_model_type", "eagle3")) != "eagle3":
        raise StartupError(
            f"{model} is a speculator of the type {kind!r}; only eagle3 is supported"
        )
    layer, extra = raw.get("transformer_layer_config", raw), raw.get("eagle_config") or {}
    if not isinstance(layer, dict) or not isinstance(extra, dict):
        raise refuse("has a config.json that is not valid")
    settings = raw | extra
    if layer.get("model_type") not in ("llama", "qwen3"):
        raise refuse(f"has a layer of the type {layer.get('model_type')!r}, not llama or qwen3")
    shape = families.read(model, layer | {"architectures": None}).shape
    if len(shape.layers) != 1:
        raise refuse(f"has {len(shape.layers)} layers, and only one is supported")
    if (
        settings.get("fc_norm")
        or settings.get("use_aux_hidden_state") is False
        or shape.quantization
    ):
        raise refuse(
            "has fc_norm, no auxiliary hidden states or quantised weights: none is supported"
        )
    sizes = shape.hidden_size, settings.get("target_hidden_size") or shape.hidden_size
    if sizes != (target.hidden_size,) * 2 or shape.vocab_size != target.vocab_size:
        raise refuse("is for a model with another hidden size or vocabulary")
    count = len(target.layers)
    layers = settings.get(_LAYER_IDS) or [2, count // 2, count - 3]
    are_known = isinstance(layers, list) and all(each in range(count) for each in layers)
    if not are_known or len(set(layers)) < len(layers):
        raise refuse(f"reads the layers {layers}, of a model that has {count}")
    size = settings.get("draft_vocab_size") or shape.vocab_size
    if size not in range(1, shape.vocab_size + 1):
        raise refuse(f"has a draft_vocab_size of {size!r}")
    return EagleHead(
        model=model,
        revision=revision,
        shape=replace(shape, vocab_size=size),
        target_layers=tuple(sorted(layers)),
        norms_inputs=bool(settings.get("norm_before_fc")),
        norms_residual=bool(settings.get("norm_before_residual")),
        norms_output=bool(settings.get("norm_output")),
    )
