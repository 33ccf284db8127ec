"""How a Python caller picks a LoRA adapter."""

import os
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from tailrace import validation


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter in a folder or on the Hub. Its files are read when it is first used.

    To pick up changed files, give a new `lora_int_id` or set `load_inplace`.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False
    """Read the files again in each call."""

    def __post_init__(self) -> None:
        if isinstance(self.lora_path, os.PathLike):
            object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
        for name, annotation in _FIELD_TYPES.items():
            validation.validate(name, getattr(self, name), annotation)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)


_FIELD_TYPES = {
    "lora_name": Annotated[str, Field(min_length=1)],
    "lora_int_id": Annotated[int, validation.integer(ge=1)],
    "lora_path": Annotated[str, Field(min_length=1)],
    "base_model_name": str | None,
    "load_inplace": bool,
}
