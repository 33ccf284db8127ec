"""From a server's keys, with `model` or `models` or both, to the arguments of each model."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tailrace.config import vllm_args
from tailrace.config.engine_args import served_names
from tailrace.config.server_args import ServerArgs

MAX_MODELS = 256

SERVER_KEYS = frozenset({
    "models", "num_routers", "data_dir", "store_responses", "response_store_days",
    "response_store_bytes", "allowed_origins", "allow_runtime_lora_updating", "log_format",
    "log_level", "enable_access_log", "enable_log_requests",
})  # fmt: skip
"""They hold for the whole server."""
_IDENTITY_KEYS = frozenset({
    "model", "revision", "served_model_name", "tokenizer", "tokenizer_revision", "lora_modules",
})  # fmt: skip
"""Beside a `model`, they are that model's alone."""


class ModelArgs(NamedTuple):
    args: ServerArgs
    is_listed: bool
    """It is an entry of `models`."""

    @property
    def names(self) -> list[str]:
        return served_names(self.args)

    @property
    def gpu_share(self) -> float:
        """Of each GPU that it uses. Ranks that talk to each other need theirs whole."""
        args = self.args
        is_alone = args.tensor_parallel_size == args.pipeline_parallel_size == 1
        is_given = "gpu_memory_utilization" in args.model_fields_set
        return args.gpu_memory_utilization if self.is_listed and is_alone and is_given else 1


def read_models(keys: Mapping[str, Any]) -> list[ModelArgs]:
    """The first is the default model. Raises ValueError."""
    shared = _translated(keys)
    entries = shared.pop("models", None) or []
    if not isinstance(entries, list) or len(entries) > MAX_MODELS:
        raise ValueError(f"models must be a list of at most {MAX_MODELS} models")
    models = []
    if shared.get("model") is not None or not entries:
        models.append(ModelArgs(ServerArgs(**shared), is_listed=False))
        shared = {key: value for key, value in shared.items() if key not in _IDENTITY_KEYS}
    for index, entry in enumerate(entries):
        try:
            models.append(ModelArgs(_listed_args(shared, entry), is_listed=True))
        except ValueError as error:
            raise ValueError(f"models[{index}]: {error}") from None
    _check_names(models)
    return models


def _translated(keys: Mapping[str, Any]) -> dict[str, Any]:
    as_text = {str(key): value for key, value in keys.items()}
    return vllm_args.translate(as_text, ServerArgs.model_fields)


def _listed_args(shared: dict[str, Any], entry: object) -> ServerArgs:
    if isinstance(entry, str):
        entry = json.loads(entry) if entry.lstrip().startswith("{") else {"model": entry}
    if not isinstance(entry, Mapping):
        raise ValueError("must be a model's name, or keys with `model` among them")
    own = _translated(entry)
    if misplaced := own.keys() & SERVER_KEYS:
        raise ValueError(f"{min(misplaced)} holds for the whole server; put it beside models")
    # Null takes an inherited key back.
    return ServerArgs(**{key: value for key, value in (shared | own).items() if value is not None})


def _check_names(models: list[ModelArgs]) -> None:
    taken: set[str] = set()
    for model in models:
        names = {*model.names, *(module.name for module in model.args.lora_modules)}
        if twice := names & taken:
            raise ValueError(f"two models have the name {min(twice)!r}; set served_model_name")
        taken |= names
