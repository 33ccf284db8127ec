"""Validates chat messages in OpenAI's form, and reduces them to what chat templates expect."""

import operator
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Annotated, Any, Literal, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SkipValidation,
    Strict,
    StrictStr,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
)
from pydantic.json_schema import SkipJsonSchema

from tailrace import validation
from tailrace.errors import InvalidRequestError
from tailrace.inputs import json_text
from tailrace.tools.tool_choice import MAX_TOOLS
from tailrace.validation import Model, Text, collection, expecting

MAX_MESSAGES = 4096
MAX_CONTENT_PARTS = 1024

_MEDIA = ("image", "audio", "video", "file")


# A body may hold 25,000 parts or calls. So these models skip `Model`'s handling of null, and
# each is reduced as soon as it is valid, which spares the garbage collector.
class TextPart(BaseModel):
    type: Literal["text"]
    text: StrictStr


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: StrictStr = Field(alias="refusal")


class FunctionCall(BaseModel):
    name: StrictStr
    arguments: SkipValidation[str | dict[str, Any] | None] = None


class ToolCall(BaseModel):
    id: Annotated[Text, Strict(), BeforeValidator(lambda given: given or "")] = ""
    type: SkipValidation[Literal["function"]] = "function"
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.arguments or {}}
        return {"id": self.id, "type": "function", "function": function}


def _as_text_part(part: object, handler: Callable[[object], object]) -> object:
    try:
        return handler(part)
    except ValidationError:
        # Some clients give no type, and only a key such as `image_url`.
        names = [part.get("type"), *islice(part, 8)] if isinstance(part, Mapping) else []
        words = [name for name in names if isinstance(name, str)]
        medium = next((each for word in words for each in _MEDIA if each in word), None)
        if medium:
            reason = f"{medium} input is not supported, even where the checkpoint is multimodal"
            raise ValueError(f"must be a text part ({reason})") from None
        raise ValueError('must be a text part, {"type": "text", "text": ...}') from None


_TO_TEXT = AfterValidator(operator.attrgetter("text"))
_Part = Annotated[
    str | Annotated[TextPart, _TO_TEXT] | Annotated[RefusalPart, _TO_TEXT],
    Field(union_mode="left_to_right"),
    WrapValidator(_as_text_part),
]
_Parts = Annotated[list[_Part], collection(MAX_CONTENT_PARTS, fail_fast=True)]
_ToolCall = Annotated[
    ToolCall,
    expecting('{"id": ..., "function": {"name": ..., "arguments": ...}}', except_in=("id",)),
    AfterValidator(ToolCall.for_template),
]


class Message(Model):
    """Other keys are passed on to the chat template."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[_Parts, Field(default=None, validate_default=True)]
    """Only the assistant may leave it out."""
    audio: SkipJsonSchema[Annotated[None, expecting("absent (audio is not supported)")]] = None
    tool_call_id: Text | None = None
    tool_calls: Annotated[list[_ToolCall], collection(MAX_TOOLS, fail_fast=True)] | None = None
    function_call: FunctionCall | None = None
    """The older form of one call, whose result has the role `function`."""
    reasoning: SkipValidation[str | None] = None

    @classmethod
    def _normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """An empty list is how some clients leave a field unused."""
        for name in ("audio", "tool_call_id", "tool_calls"):
            if fields.get(name) == []:
                del fields[name]
        return fields

    @field_validator("content", mode="before", json_schema_input_type=str | _Parts | None)
    @classmethod
    def _content_as_parts(cls, content: object, info: ValidationInfo) -> object:
        if content is None and info.data.get("role") in ("assistant", "function"):
            return []
        if not isinstance(content, str | list | tuple):
            raise ValueError("must be text or a list of text parts")
        return [content] if isinstance(content, str) else content


MessageList = Annotated[list[Message], collection(MAX_MESSAGES, min_length=1, fail_fast=True)]


def template_messages(messages: Any) -> list[dict[str, Any]]:
    validated = validation.validate("messages", messages, MessageList, nested_param=True)
    reduced = [
        _for_template(given, message) for given, message in zip(messages, validated, strict=True)
    ]
    last_call_id = ""
    for index, (fields, message) in enumerate(zip(reduced, validated, strict=True)):
        if fields.pop("function_call", None) and message.function_call:
            last_call_id = f"call_{index}"
            call = ToolCall(id=last_call_id, function=message.function_call)
            fields["tool_calls"] = [*fields.get("tool_calls", ()), call.for_template()]
        if message.role == "function":
            fields |= {"role": "tool", "tool_call_id": last_call_id}
    _parse_all_arguments([call["function"] for m in reduced for call in m.get("tool_calls", ())])
    return reduced


def _for_template(given: Mapping[str, Any], message: Message) -> dict[str, Any]:
    """Starts from the caller's own object, since unknown keys and their order reach the prompt."""
    # Clients send replies back with every unused field null, and templates test for keys.
    fields = {key: value for key, value in given.items() if value not in (None, [])}
    if message.tool_calls is not None:
        fields["tool_calls"] = message.tool_calls
    if reasoning := fields.get("reasoning") or fields.get("reasoning_content"):
        fields["reasoning"] = fields["reasoning_content"] = reasoning  # Templates read either.
    if message.role == "developer":
        fields["role"] = "system"
    return fields | {"content": "\n".join(cast(list[str], message.content))}


def _parse_all_arguments(functions: list[dict[str, Any]]) -> None:
    """They are JSON inside JSON, which the limits on a body have not seen."""
    written = [function for function in functions if isinstance(function["arguments"], str)]
    try:
        json_text.check_size(*(function["arguments"] for function in written))
    except json_text.JsonLimitError as error:
        raise InvalidRequestError(f"the tool calls in messages have {error}", "messages") from None
    for function in written:
        function["arguments"] = _parse_arguments(function["arguments"])


def _parse_arguments(given: str) -> object:
    """Templates expect an object. A call that was cut short has none, and stays text."""
    try:
        parsed = json_text.parse(given)
    except (ValueError, RecursionError):
        return given
    return parsed if isinstance(parsed, dict) else given
