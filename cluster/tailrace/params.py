"""The settings of one request, validated alike for Python and HTTP callers."""

import copy
import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, PlainValidator

from tailrace import validation
from tailrace.errors import InvalidRequestError
from tailrace.validation import Text, TokenId, collection, expecting, integer, number

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024
MAX_LISTED_CHOICES = 16384
MAX_ALLOWED_TOKENS = 2**16
MAX_BAD_WORDS = 1024

_KINDS = "json, json_object, regex, choice and grammar"


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    """Each output holds everything so far."""
    DELTA = 1
    """Each output holds only what is new."""
    FINAL_ONLY = 2
    """One output, at the end."""


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What the output must be. Give one of `json`, `json_object`, `regex`, `choice`, `grammar`."""

    json: Annotated[
        str | InstanceOf[dict[str, Any]] | None, expecting("a JSON Schema, as an object or as text")
    ] = None
    json_object: bool | None = None
    regex: Text | None = None
    choice: (
        Annotated[list[Text], collection(MAX_LISTED_CHOICES, min_length=1, fail_fast=True)] | None
    ) = None
    grammar: Text | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: Text | None = None

    def __post_init__(self) -> None:
        try:
            _validate_fields(self, StructuredOutputsParams)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"structured_outputs.{error}", "structured_outputs") from None
        kinds = (self.json, self.json_object or None, self.regex, self.choice, self.grammar)
        if len([kind for kind in kinds if kind is not None]) != 1:
            message = f"structured_outputs needs exactly one of {_KINDS}"
            raise InvalidRequestError(message, "structured_outputs")


def as_structured_outputs(value: object) -> StructuredOutputsParams | None:
    """A validated copy, also from a mapping."""
    if value is None:
        return None
    if isinstance(value, StructuredOutputsParams):
        return dataclasses.replace(value)
    if not isinstance(value, Mapping):
        raise ValueError("must be a StructuredOutputsParams or a mapping")
    if value.get("structural_tag") is not None:
        message = "structured_outputs.structural_tag is not supported"
        raise InvalidRequestError(message, "structured_outputs")
    names = [field.name for field in dataclasses.fields(StructuredOutputsParams)]
    given = {name: value[name] for name in names if value.get(name) is not None}
    return StructuredOutputsParams(**given)


def _parse_json_key(key: object) -> object:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def _short_stop(stop: str) -> str:
    # pydantic's `max_length` would also reject unpaired surrogates.
    if len(stop) > MAX_STOP_LENGTH:
        raise ValueError(f"must have at most {MAX_STOP_LENGTH} characters")
    return stop


_LogitBias = Annotated[
    dict[
        Annotated[TokenId, BeforeValidator(_parse_json_key)],
        Annotated[float, number(ge=-100, le=100)],
    ],
    collection(MAX_LISTED_TOKENS),
]
_StopString = Annotated[
    str, AfterValidator(_short_stop), Field(json_schema_extra={"maxLength": MAX_STOP_LENGTH})
]
_StopList = Annotated[list[_StopString], collection(MAX_STOP_STRINGS)]


def _as_stop_list(value: object) -> list[str] | None:
    if value is None:
        return None
    stops = validation.validate("stop", [value] if isinstance(value, str) else value, _StopList)
    return [stop for stop in stops if stop]


def _not_zero(count: int | None) -> int | None:
    if count == 0:
        raise ValueError("must be at least 1, or -1")
    return count


Truncation = Annotated[
    int | None,
    integer(ge=-1, description="Cut the prompt to this many tokens. -1 is as many as fit."),
    AfterValidator(_not_zero),
]


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. docs/use/sampling.md says more about each field.

    `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` take the checkpoint's
    generation defaults when they are None.
    """

    # These fields are also those of the HTTP bodies, and each one that the engine's `Sampling`
    # has under the same name is copied there.
    n: Annotated[int, integer(ge=1, le=MAX_CHOICES, description="Choices for each prompt.")] = 1
    temperature: Annotated[float | None, number(ge=0, description="0 is greedy.")] = None
    top_p: Annotated[
        float | None, number(ge=0, le=1, description="Keep the likeliest tokens up to this mass.")
    ] = None
    top_k: Annotated[
        int | None, integer(ge=-1, description="Keep this many tokens. 0 and -1 keep all.")
    ] = None
    min_p: Annotated[
        float | None, number(ge=0, le=1, description="Least probability, relative to the highest.")
    ] = None
    seed: Annotated[int | None, integer(ge=-(2**63), lt=2**64, description="-1 is random.")] = None
    max_tokens: Annotated[
        int | None, integer(ge=0, description="The most tokens in each choice.")
    ] = 16
    min_tokens: Annotated[
        int, integer(ge=0, description="Nothing stops the output within this many tokens.")
    ] = 0
    presence_penalty: Annotated[
        float, number(ge=-2, le=2, description="Subtracted once for a token in the output.")
    ] = 0.0
    frequency_penalty: Annotated[
        float, number(ge=-2, le=2, description="Subtracted for each occurrence in the output.")
    ] = 0.0
    repetition_penalty: Annotated[
        float | None, number(gt=0, description="On tokens in the prompt or the output. 1 is none.")
    ] = None
    logit_bias: Annotated[
        _LogitBias | None, Field(description="Added to the logits of these token ids.")
    ] = None
    allowed_token_ids: Annotated[
        list[TokenId] | None,
        collection(MAX_ALLOWED_TOKENS, min_length=1, description="Only these can be sampled."),
    ] = None
    bad_words: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]] | None,
        collection(MAX_BAD_WORDS, description="Words whose usual tokens the output cannot have."),
    ] = None
    stop: Annotated[
        str | list[str] | None,
        PlainValidator(_as_stop_list, json_schema_input_type=_StopString | _StopList | None),
        Field(description="Texts that end the output. Empty ones are ignored."),
    ] = None
    stop_token_ids: Annotated[
        list[TokenId] | None, collection(MAX_LISTED_TOKENS, description="Ids that end the output.")
    ] = None
    ignore_eos: Annotated[bool, Field(description="Go on past EOS.")] = False
    include_stop_str_in_output: Annotated[
        bool, Field(description="Keep the stop string or token in the text.")
    ] = False
    skip_special_tokens: Annotated[
        bool, Field(description="Leave special tokens out of the text.")
    ] = True
    logprobs: Annotated[
        int | None, integer(ge=0, le=MAX_LOGPROBS, description="Top logprobs at each output token.")
    ] = None
    prompt_logprobs: Annotated[
        int | None, integer(ge=0, le=MAX_LOGPROBS, description="Top logprobs at each prompt token.")
    ] = None
    truncate_prompt_tokens: Truncation = None
    truncation_side: Annotated[
        Literal["left", "right"], Field(description="The end of the prompt that is cut off.")
    ] = "left"
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: Annotated[
        StructuredOutputsParams | dict[str, Any] | None,
        PlainValidator(
            as_structured_outputs, json_schema_input_type=StructuredOutputsParams | None
        ),
        Field(description="A JSON Schema, regex, choice or grammar that the output must match."),
    ] = None

    def __post_init__(self) -> None:
        _validate_fields(self, SamplingParams)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            expected = f"at most max_tokens ({self.max_tokens})"
            raise validation.invalid_value("min_tokens", expected, self.min_tokens)

    def clone(self) -> Self:
        return copy.deepcopy(self)


@dataclass(frozen=True)
class StreamingParams:
    """After the first token, a chunk waits for `stream_n` tokens, but at most `max_delay_ms`."""

    stream_n: Annotated[int, integer(ge=1, description="Tokens in each chunk after the first.")] = 1
    max_delay_ms: Annotated[
        float | None, number(ge=0, description="The longest that a token waits for its chunk.")
    ] = None

    def __post_init__(self) -> None:
        _validate_fields(self, StreamingParams)


@dataclass(kw_only=True)
class PoolingParams:
    """How to embed or score. docs/use/embeddings.md says more."""

    dimensions: Annotated[
        int | None, integer(ge=1, description="Keep so many leading numbers of an embedding.")
    ] = None
    use_activation: Annotated[
        bool | None, Field(description="Normalise an embedding, or take a score's sigmoid.")
    ] = None
    truncate_prompt_tokens: Truncation = None

    def __post_init__(self) -> None:
        _validate_fields(self, PoolingParams)


def checked_copy(params: object, **changes: Any) -> SamplingParams:
    """Callers may change their settings after making them, and at any time."""
    if params is None:
        return SamplingParams(**changes)
    if not isinstance(params, SamplingParams):
        raise validation.invalid_value("sampling_params", "a SamplingParams", params)
    return dataclasses.replace(params, **changes)


def _validate_fields(params: object, declared_by: type) -> None:
    for field in dataclasses.fields(declared_by):
        value = getattr(params, field.name)
        if value is not field.default:
            object.__setattr__(
                params, field.name, validation.validate(field.name, value, field.type)
            )
