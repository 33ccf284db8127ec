"""`pooler_config`, with vLLM's keys."""

import json
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator


class PoolerArgs(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    pooling_type: Literal["CLS", "MEAN", "MAX", "LAST"] | None = Field(
        default=None, validation_alias=AliasChoices("pooling_type", "seq_pooling_type")
    )
    use_activation: bool | None = Field(
        default=None, validation_alias=AliasChoices("use_activation", "normalize")
    )

    @model_validator(mode="before")
    @classmethod
    def _accept_json(cls, given: Any) -> Any:
        return json.loads(given) if isinstance(given, str) else given
