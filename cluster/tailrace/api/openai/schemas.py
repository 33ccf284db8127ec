"""The request bodies. These models validate them, and describe them in /openapi.json.

A field with `documented_as` has its range or content validated where it is used. That is after
the model's name is looked up, so an unknown model is a 404 whatever the settings are.
"""

import dataclasses
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, Field, InstanceOf, create_model, model_validator

from tailrace import validation
from tailrace.api.bodies import MAX_BODY_DEPTH, TOO_DEEP
from tailrace.errors import InvalidRequestError
from tailrace.inputs.chat import Chat
from tailrace.inputs.messages import MessageList
from tailrace.inputs.processor import CacheSalt, Priority
from tailrace.params import MAX_LOGPROBS, RequestOutputKind, SamplingParams, StreamingParams
from tailrace.tools.tool_choice import ToolChoiceOption, ToolList
from tailrace.validation import Model, TokenId, collection, documented_as, expecting

MAX_CHOICES_PER_REQUEST = 1024

_SCALAR_TYPES = (bool, int, int | None, float, float | None)
_AtLeastOne = Annotated[int | None, Field(ge=1)]
_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

NeutralValues = dict[str, tuple[object, ...]]
_NEUTRAL_VALUES: NeutralValues = {
    "audio": (),
    "chat_template": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "use_beam_search": (False,),
    "watermarking": (False,),
    "web_search_options": (),
}
"""Known fields that would change a reply but are not supported, with their values that do not."""


Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    collection(16),
    expecting("at most 16 keys of up to 64 characters, with strings of up to 512"),
]


class Body(Model):
    model: str | None = None
    """A served name. By default the first."""

    @classmethod
    def _normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Some languages write every JSON number with a fraction."""
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in fields.items()
        }

    @classmethod
    def neutral_values(cls, fields: dict[str, Any]) -> NeutralValues:
        return _NEUTRAL_VALUES | {"best_of": (1, fields.get("n"))}


BodyT = TypeVar("BodyT", bound=Body)


def validate_body(fields: object, schema: type[BodyT]) -> BodyT:
    if isinstance(fields, dict):
        if validation.exceeds_depth(fields, MAX_BODY_DEPTH):
            raise InvalidRequestError(TOO_DEEP)
        for name, neutral in schema.neutral_values(fields).items():
            if fields.get(name) not in (None, *neutral):
                raise InvalidRequestError(f"{name} is not supported", name)
    return schema.from_body(fields)


class StreamOptions(Model):
    include_usage: bool = False
    """Add a last chunk with `usage` and no choices."""
    continuous_usage_stats: bool = False
    """Put the `usage` so far in every chunk."""


class JsonSchemaSpec(BaseModel):
    """With only a name, any JSON object will do."""

    name: Annotated[Any, documented_as(str)] = ""
    json_schema: Annotated[Any, documented_as(dict[str, Any] | None)] = Field(None, alias="schema")

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        has_only_a_name = "name" in self.model_fields_set and not self.json_schema
        if not (isinstance(self.json_schema, dict) or has_only_a_name):
            raise ValueError("must have a schema")
        return self


class JsonSchemaFormat(Model):
    type: Literal["json_schema"]
    json_schema: JsonSchemaSpec

    def structured_outputs(self) -> dict[str, Any]:
        schema = self.json_schema.json_schema
        return {"json": schema} if isinstance(schema, dict) else {"json_object": True}


class SimpleFormat(Model):
    type: Literal["text", "json_object"]

    def structured_outputs(self) -> dict[str, Any] | None:
        return {"json_object": True} if self.type == "json_object" else None


def _with_params_fields(body: type[BodyT]) -> type[BodyT]:
    """Adds the fields of `SamplingParams` and `StreamingParams`, which validate their values."""
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(SamplingParams) + dataclasses.fields(StreamingParams):
        if field.name == "output_kind":  # It follows from `stream`.
            continue
        declared_type, *_ = get_args(field.type)
        json_type = declared_type if declared_type in _SCALAR_TYPES else Any
        fields[field.name] = (Annotated[json_type, documented_as(field.type)], field.default)
    return create_model(body.__name__, __base__=body, __module__=__name__, **fields)


@_with_params_fields
class GenerationBody(Body):
    """The fields that completions and chat share."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stream_interval: Annotated[int | None, documented_as(_AtLeastOne)] = None
    """The same as `stream_n`."""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    """In logprobs, name each token `token_id:123`."""
    guided_json: Annotated[Any, documented_as(str | dict[str, Any] | None)] = None
    """Each `guided_` field is the older form of a key of `structured_outputs`."""
    guided_regex: str | None = None
    guided_choice: Annotated[Any, documented_as(list[str] | None)] = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    priority: Annotated[int, documented_as(Priority)] = 0
    """Lower goes first."""
    cache_salt: Annotated[str | None, documented_as(CacheSalt)] = None
    """Only requests with the same salt share cached prefixes."""
    response_format: Annotated[
        SimpleFormat | JsonSchemaFormat | None,
        expecting(
            'of the type text, json_object, or json_schema with {"json_schema": {"schema": ...}}'
        ),
    ] = None

    def sampling_params(self) -> SamplingParams:
        settings = self._sampling_settings()
        guided = {name.removeprefix("guided_"): getattr(self, name) for name in self._guided()}
        for output in (self.response_format and self.response_format.structured_outputs(), guided):
            if output and "structured_outputs" in settings:
                message = "give only one of response_format, structured_outputs and guided_ fields"
                raise InvalidRequestError(message, "structured_outputs")
            if output:
                settings["structured_outputs"] = output
        kind = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**settings, output_kind=kind)

    @property
    def format_field(self) -> str:
        """The name under which the caller gave its structured output."""
        if "structured_outputs" in self.model_fields_set:
            return "structured_outputs"
        return min(self._guided(), default="response_format")

    def _guided(self) -> list[str]:
        return [name for name in self.model_fields_set if name.startswith("guided_")]

    def streaming_params(self) -> StreamingParams:
        settings = self._given_fields_of(StreamingParams)
        if self.stream_interval is not None:
            interval = validation.validate("stream_interval", self.stream_interval, _AtLeastOne)
            if settings.get("stream_n", interval) != interval:
                raise validation.invalid_value("stream_interval", "the same as stream_n", interval)
            settings["stream_n"] = interval
        return StreamingParams(**settings)

    def _sampling_settings(self) -> dict[str, Any]:
        return self._given_fields_of(SamplingParams)

    def _given_fields_of(self, params: type) -> dict[str, Any]:
        names = self.model_fields_set & {field.name for field in dataclasses.fields(params)}
        return {name: getattr(self, name) for name in names}


_OnePrompt = str | Annotated[list[TokenId], Field(min_length=1)]
_PromptList = Annotated[list[_OnePrompt], Field(min_length=1, max_length=MAX_CHOICES_PER_REQUEST)]
PROMPT_KINDS = "text, token ids, or a list of either"


class CompletionBody(GenerationBody):
    """Unknown fields are ignored, and null counts as absent."""

    prompt: Annotated[
        str | InstanceOf[list[Any]],
        expecting(PROMPT_KINDS),
        documented_as(_OnePrompt | _PromptList),
    ]
    add_special_tokens: bool = True
    echo: bool = False
    """Begin with the prompt and its logprobs."""

    @classmethod
    def neutral_values(cls, fields: dict[str, Any]) -> NeutralValues:
        for_chat: NeutralValues = {"tools": ([],), "tool_choice": ("none", "auto")}
        return super().neutral_values(fields) | for_chat


# Messages and tools may be many, so `render_chat` validates them, off the event loop.
_Messages = Annotated[list[Any], documented_as(MessageList)]


class _Conversation(Body):
    """The fields that decide a chat's prompt."""

    add_generation_prompt: bool | None = None
    """True, unless the final message is continued."""
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the model's chat template, such as `enable_thinking`."""
    documents: list[dict[str, Any]] | None = Field(default=None, fail_fast=True)
    reasoning_effort: str | None = None
    """For the chat template. `none` turns `enable_thinking` off."""
    tools: Annotated[list[Any], documented_as(ToolList)] | None = None
    tool_choice: Annotated[
        str | dict[str, Any] | None,
        expecting("text or an object"),
        documented_as(ToolChoiceOption | None),
    ] = None
    parallel_tool_calls: bool = True

    def as_chat(self, messages: object, add_special_tokens: bool, salt: str | None) -> Chat:
        variables: dict[str, Any] = {"documents": self.documents}
        if effort := self.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return Chat(
            messages,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=variables | (self.chat_template_kwargs or {}),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_special_tokens=add_special_tokens,
            cache_salt=salt,
            reasons_before_format=True,
        )


class ChatBody(_Conversation, GenerationBody):
    """Unknown fields are ignored, and null counts as absent."""

    messages: _Messages
    add_special_tokens: bool = False
    include_reasoning: bool = True
    max_completion_tokens: Annotated[int | None, documented_as(_AtLeastOne)] = None
    """The most tokens in each choice. By default the checkpoint's limit, or all the room left."""
    max_tokens: Annotated[int | None, documented_as(_AtLeastOne)] = None
    """The older name of `max_completion_tokens`, and ignored beside it."""
    logprobs: bool = False
    """Return the logprob of each output token."""
    top_logprobs: Annotated[int, documented_as(_TopLogprobs)] = 0

    @classmethod
    def neutral_values(cls, fields: dict[str, Any]) -> NeutralValues:
        return super().neutral_values(fields) | {"echo": (False,)}

    def chat(self) -> Chat:
        return self.as_chat(self.messages, self.add_special_tokens, self.cache_salt)

    def _sampling_settings(self) -> dict[str, Any]:
        name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        max_tokens = validation.validate(name, getattr(self, name), _AtLeastOne)
        validation.validate("top_logprobs", self.top_logprobs, _TopLogprobs)
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        return super()._sampling_settings() | {"max_tokens": max_tokens, "logprobs": logprobs}


class TokenizeBody(_Conversation):
    """Give `prompt` or `messages`."""

    prompt: str | None = None
    messages: _Messages | None = None
    add_special_tokens: bool | None = None
    """By default for a prompt, and not for messages."""
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Annotated[list[Any], documented_as(list[TokenId])]
