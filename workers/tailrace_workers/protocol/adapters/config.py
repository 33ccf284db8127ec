"""PEFT's adapter_config.json: each module's rank and scale, and the options that we lack."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

CONFIG_FILE = "adapter_config.json"
MAX_CONFIG_BYTES = 1 << 20

_READ = (
    "peft_type", "task_type", "base_model_name_or_path", "r", "lora_alpha", "use_rslora",
    "rank_pattern", "alpha_pattern", "bias", "init_lora_weights",
)  # fmt: skip
# They concern only training, or choose the modules, which the tensors' names tell as well.
_WITHOUT_EFFECT = (
    "auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "lora_dropout", "fan_in_fan_out", "megatron_config", "megatron_core", "qalora_group_size",
    "ensure_weight_tying", "loftq_config", "eva_config", "corda_config", "astra_config",
    "lora_ga_config", "velora_config",
)  # fmt: skip
_LACKED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole trained modules",
    "lora_bias": "trained biases",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "LoRA on experts or other bare parameters",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
}
# The others subtract the initial adapter from the base's weights. LoftQ replaces those with a
# quantised approximation, which is the base that such an adapter is served on.
_INITS_THAT_KEEP_THE_BASE = (
    None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora", "loftq",
)  # fmt: skip


class AdapterError(Exception):
    """An adapter cannot be used. The message is one line that names the cause."""


class AdapterConfig(NamedTuple):
    base_model: str | None
    default_rank: int
    default_alpha: float
    rank_pattern: list[tuple[re.Pattern[str], int]]
    alpha_pattern: list[tuple[re.Pattern[str], float]]
    is_rank_stabilized: bool

    def rank(self, module: str) -> int:
        matches = (rank for pattern, rank in self.rank_pattern if pattern.match(module))
        return next(matches, self.default_rank)

    def scale(self, module: str) -> float:
        matches = (alpha for pattern, alpha in self.alpha_pattern if pattern.match(module))
        alpha, rank = next(matches, self.default_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def read_config(path: Path) -> AdapterConfig:
    settings = read_settings(path)
    _refuse_what_we_lack(settings)
    base_model = settings.get("base_model_name_or_path")
    is_rank_stabilized = settings.get("use_rslora")
    if not isinstance(is_rank_stabilized, bool | None):
        raise AdapterError(f"use_rslora must be true or false, not {is_rank_stabilized!r}")
    return AdapterConfig(
        base_model=base_model if isinstance(base_model, str) else None,
        default_rank=_rank("r", settings.get("r", 8)),  # The defaults are PEFT's.
        default_alpha=_alpha("lora_alpha", settings.get("lora_alpha", 8)),
        rank_pattern=[
            (pattern, _rank("each value of rank_pattern", value))
            for pattern, value in _patterns(settings, "rank_pattern")
        ],
        alpha_pattern=[
            (pattern, _alpha("each value of alpha_pattern", value))
            for pattern, value in _patterns(settings, "alpha_pattern")
        ],
        is_rank_stabilized=bool(is_rank_stabilized),
    )


def read_settings(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise AdapterError(f"{path.name} is larger than {MAX_CONFIG_BYTES:,} bytes")
        settings = json.loads(path.read_bytes())  # From bytes, so that a BOM or UTF-16 is detected.
    except (OSError, ValueError, RecursionError) as error:
        raise AdapterError(f"{path.name} cannot be read as JSON: {error}") from None
    if not isinstance(settings, dict):
        raise AdapterError(f"{path.name} must hold a JSON object")
    return settings


def _refuse_what_we_lack(settings: dict[str, Any]) -> None:
    merge = "merge the adapter into its base with PEFT's merge_and_unload, and serve the result"
    if (kind := settings.get("peft_type", "LORA")) != "LORA":
        raise AdapterError(f"its peft_type is {kind!r}, and only LORA is supported")
    if (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
        raise AdapterError(f"its task_type is {task!r}, and only CAUSAL_LM is supported")
    if (bias := settings.get("bias")) not in (None, "none"):
        raise AdapterError(f"bias is {bias!r}, and trained biases are not supported; {merge}")
    for key, value in settings.items():
        if value and key not in _READ + _WITHOUT_EFFECT:
            what = _LACKED.get(key, "an option that may change the result")
            raise AdapterError(f"it sets {key!r} ({what}), which is not supported; {merge}")
    if (init := settings.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"init_lora_weights is {init!r}, so it may fit only the altered base that it was "
            "trained on; save it with PEFT's path_initial_model_for_weight_conversion"
        )


def _rank(name: str, value: object) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise AdapterError(f"{name} must be a positive integer, not {value!r}")
    return value


def _alpha(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 2**31:
        raise AdapterError(f"{name} must be a finite number, not {value!r}")
    return value


def _patterns(settings: dict[str, Any], key: str) -> list[tuple[re.Pattern[str], object]]:
    """Each matches a module's name from its start or from a dot, up to its end."""
    given = settings.get(key) or {}
    if not isinstance(given, dict):
        raise AdapterError(f"{key} must be an object, not {given!r}")
    try:
        return [(re.compile(rf"(.*\.)?({text})$"), value) for text, value in given.items()]
    except (re.error, OverflowError, RecursionError) as error:
        raise AdapterError(f"a key of {key} is no regular expression: {error}") from None
