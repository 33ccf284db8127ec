"""LoRA adapters under their names: as the operator writes them, and once their files are known."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from tailrace_workers.protocol.messages import Adapter

MAX_NAME_LENGTH = 256
MAX_PATH_LENGTH = 4096

_FORMS = 'each must be name=path, or {"name": ..., "path": ...}'


class LoRAModule(BaseModel):
    """An entry of `lora_modules`."""

    model_config = ConfigDict(frozen=True)

    name: str
    path: str
    revision: str | None = None
    base_model_name: str | None = None


class NamedAdapter(NamedTuple):
    """Engines know only `pinned`, so a request keeps its weights whatever becomes of the name."""

    name: str
    path: str
    """As it was given."""
    parent: str
    """A served name of the base model."""
    pinned: Adapter


def parse(given: object) -> list[LoRAModule]:
    """One entry or a list. An entry is `name=path`, a mapping, or JSON of one or of a list."""
    modules = [_module(fields) for fields in _entries(given)]
    names = [module.name for module in modules]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the name {repeated[0]!r} is given twice")
    return modules


def check_name(name: str) -> str:
    """It becomes a model's id, and part of a metric's label."""
    return _check_text(name, MAX_NAME_LENGTH)


def check_path(path: str) -> str:
    if "://" in path:  # Not quoted, since a URL may hold a token.
        raise ValueError("must be a folder, or a repository such as org/name, not a URL")
    return _check_text(path, MAX_PATH_LENGTH)


def _check_text(text: str, max_length: int) -> str:
    if not (text.strip() and text.isprintable() and len(text) <= max_length):
        raise ValueError(f"must be 1 to {max_length} printable characters")
    return text


def _entries(given: object) -> list[Mapping[str, Any]]:
    if isinstance(given, LoRAModule):
        return [given.model_dump()]
    if isinstance(given, Mapping):
        return [given]
    if isinstance(given, list | tuple):
        # A script's unset variable leaves an empty word, which vLLM skips.
        return [entry for item in given if item != "" for entry in _entries(item)]
    if isinstance(given, str) and given.lstrip().startswith(("{", "[")):
        try:
            parsed = json.loads(given)
        except ValueError as error:
            raise ValueError(f"is not valid JSON: {error}") from None
        return _entries(parsed)
    if isinstance(given, str) and "=" in given:
        name, _, path = given.partition("=")
        return [{"name": name, "path": path}]
    raise ValueError(_FORMS)


def _module(given: Mapping[str, Any]) -> LoRAModule:
    # vLLM's `is_3d_lora_weight` describes LoRA on experts, which is refused by its tensors.
    fields = {key: value for key, value in given.items() if key != "is_3d_lora_weight"}
    if not {"name", "path"} <= fields.keys() <= LoRAModule.model_fields.keys():
        raise ValueError(f"{_FORMS}, perhaps with revision and base_model_name")
    for key, value in fields.items():
        if value is None and not LoRAModule.model_fields[key].is_required():
            continue
        if not isinstance(value, str):
            raise ValueError(f"each {key} must be text")
        try:
            (check_path if key == "path" else check_name)(value)
        except ValueError as error:
            raise ValueError(f"each {key} {error}") from None
    return LoRAModule(**fields)
