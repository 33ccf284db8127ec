"""The request bodies."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, InstanceOf

from tailrace.api.openai.schemas import Body, NeutralValues
from tailrace.config.lora_modules import NamedAdapter
from tailrace.inputs.pooling import PoolingSettings
from tailrace.inputs.processor import CacheSalt, Priority
from tailrace.params import PoolingParams, Truncation
from tailrace.validation import TokenId, collection, documented_as, expecting

MAX_INPUTS = 2048
INPUT_KINDS = f"text, token ids, or a list of up to {MAX_INPUTS} of either"

_TokenIds = Annotated[list[TokenId], Field(min_length=1)]
_TextList = Annotated[list[str], collection(MAX_INPUTS, min_length=1, fail_fast=True)]
_Texts = Annotated[str | _TextList, expecting(f"text, or a list of 1 to {MAX_INPUTS} texts")]
_OTHER_NAMES = {
    "normalize": "use_activation",
    "activation": "use_activation",
    "queries": "text_1",
    "data_1": "text_1",
    "documents": "text_2",
    "items": "text_2",
    "data_2": "text_2",
}


class PoolingBody(Body):
    """Unknown fields are ignored, and null counts as absent."""

    use_activation: bool | None = None
    """Normalise an embedding, or take a score's sigmoid. By default, as the checkpoint says."""
    truncate_prompt_tokens: Annotated[int | None, documented_as(Truncation)] = None
    priority: Annotated[int, documented_as(Priority)] = 0
    cache_salt: Annotated[str | None, documented_as(CacheSalt)] = None

    @classmethod
    def neutral_values(cls, fields: dict[str, Any]) -> NeutralValues:
        unsupported = ("messages", "instruction", "max_tokens_per_doc", "max_tokens_per_query")
        defaults = {"embed_dtype": "float32", "endianness": "native", "truncation_side": "right"}
        return dict.fromkeys(unsupported, (0,)) | {key: (one,) for key, one in defaults.items()}

    @classmethod
    def with_own_names(cls, fields: object) -> object:
        """vLLM has had several for these fields."""
        if not isinstance(fields, dict):
            return fields
        return {new: fields[old] for old, new in _OTHER_NAMES.items() if old in fields} | fields

    def settings(
        self, field: str, adapter: NamedAdapter | None, dimensions: int | None = None
    ) -> PoolingSettings:
        params = PoolingParams(
            dimensions=dimensions,
            use_activation=self.use_activation,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
        )
        return PoolingSettings(params, field, self.priority, self.cache_salt, adapter=adapter)


class EmbeddingsBody(PoolingBody):
    input: Annotated[
        str | InstanceOf[list[Any]],
        expecting(INPUT_KINDS),
        documented_as(
            str | _TokenIds | _TextList | Annotated[list[_TokenIds], Field(min_length=1)]
        ),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1)
    """Keep so many leading numbers, and normalise those."""
    add_special_tokens: bool = True


class ScoreBody(PoolingBody):
    text_1: _Texts
    """One query, or one for each document."""
    text_2: _Texts
    """The documents."""


class Document(BaseModel):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: Annotated[
        str | Annotated[list[str | Document], collection(MAX_INPUTS, min_length=1, fail_fast=True)],
        expecting(f'a list of 1 to {MAX_INPUTS} texts, or of objects with "text"'),
    ]
    top_n: int = Field(default=0, ge=0)
    """How many of the best to return. 0 returns all."""
    return_documents: bool = True
