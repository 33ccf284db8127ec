"""`speculative_config`, with vLLM's keys."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MAX_DRAFTS = 32
_MAX_NGRAM_SIZE = 16
_NgramSize = Annotated[int, Field(ge=1, le=_MAX_NGRAM_SIZE, strict=True)]


class SpeculativeArgs(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    method: Literal["ngram", "draft_model", "eagle3"] | None = None
    model: Annotated[str, Field(min_length=1)] | None = None
    revision: Annotated[str, Field(min_length=1)] | None = None
    num_speculative_tokens: Annotated[int, Field(ge=1, le=MAX_DRAFTS, strict=True)] | None = None
    prompt_lookup_min: _NgramSize | None = None
    prompt_lookup_max: _NgramSize | None = None
    quantization: str | None = None
    max_model_len: Annotated[int, Field(ge=1, strict=True)] | None = None
    draft_tensor_parallel_size: Literal[1] | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_json_and_old_spellings(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = json.loads(given)
        if isinstance(given, dict) and given.get("model") in ("ngram", "[ngram]"):
            return given | {"method": "ngram", "model": None}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.method == "ngram") == (self.model is not None):
            raise ValueError("give either the method 'ngram' or a model")
        if self.model and (self.prompt_lookup_min or self.prompt_lookup_max):
            raise ValueError("prompt_lookup_min and prompt_lookup_max are for the method 'ngram'")
        if self.method in ("ngram", "eagle3") and (self.quantization or self.max_model_len):
            raise ValueError("quantization and max_model_len are for a draft model")
        if not self.ngram_sizes:
            raise ValueError("prompt_lookup_min must be at most prompt_lookup_max")
        return self

    @property
    def ngram_sizes(self) -> tuple[int, ...]:
        """The longest first."""
        longest = self.prompt_lookup_max or max(self.prompt_lookup_min or 0, 4)
        return tuple(range(longest, (self.prompt_lookup_min or min(longest, 2)) - 1, -1))
