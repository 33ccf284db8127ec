"""The request body. What may be long is validated off the event loop, as it is translated."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from tailrace.api.dialect.body import DialectBody
from tailrace.api.generation import Json
from tailrace.api.openai.schemas import Metadata, NeutralValues
from tailrace.params import MAX_LOGPROBS
from tailrace.tools.tool_choice import MAX_TOOLS, FunctionDefinition, FunctionName
from tailrace.validation import Model, Text, collection, documented_as, expecting

MAX_ITEMS = 8192
"""In a conversation, with those of its earlier responses."""


class TextPart(Model):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: Text


class RefusalPart(Model):
    type: Literal["refusal"]
    refusal: Text


_Content = Annotated[
    str | InstanceOf[list[Any]],
    expecting("text or a list of parts"),
    documented_as(str | list[TextPart | RefusalPart]),
]
_Id = Annotated[str, Field(max_length=256)]


class Item(Model):
    id: _Id | None = None


class Message(Item):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class Reasoning(Item):
    type: Literal["reasoning"]
    content: _Content = Field(default=[])
    summary: _Content = Field(default=[])
    """Read only where there is no `content`."""


class FunctionCall(Item):
    type: Literal["function_call"]
    call_id: Text
    name: Text
    namespace: Text | None = None
    arguments: Text


class CustomToolCall(Item):
    type: Literal["custom_tool_call"]
    call_id: Text
    name: Text
    namespace: Text | None = None
    input: Text


class CallOutput(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Text
    output: _Content


class ItemReference(Model):
    type: Literal["item_reference"] = "item_reference"
    id: _Id


class FunctionTool(FunctionDefinition):
    type: Literal["function"]


class CustomFormat(Model):
    type: Literal["text", "grammar"]
    syntax: Text = ""
    definition: Text = ""


class CustomTool(Model):
    """Its input is free text."""

    type: Literal["custom"]
    name: FunctionName
    description: Text = ""
    format: CustomFormat | None = None
    """A grammar is shown to the model, and not enforced."""


class Namespace(Model):
    type: Literal["namespace"]
    name: FunctionName
    description: Text = ""
    tools: Annotated[list[Any], documented_as(list[FunctionTool | CustomTool])]


_Tools = Annotated[
    list[Any], collection(MAX_TOOLS), documented_as(list[FunctionTool | CustomTool | Namespace])
]


class AdditionalTools(Item):
    type: Literal["additional_tools"]
    tools: _Tools


class NamedChoice(Model):
    type: Literal["function", "custom"]
    name: Text
    namespace: Text | None = None


class AllowedToolsChoice(Model):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[Any], collection(MAX_TOOLS), documented_as(list[NamedChoice])]


class SchemaFormat(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["json_schema"]
    name: str = "reply"
    json_schema: InstanceOf[dict[str, Any]] = Field(alias="schema")


class SimpleFormat(Model):
    type: Literal["text", "json_object"]


class TextConfig(Model):
    format: Annotated[
        SimpleFormat | SchemaFormat,
        expecting("of the type text, json_object, or json_schema with a schema"),
    ] = SimpleFormat(type="text")


class ReasoningConfig(Model):
    effort: Text | None = None
    """For the chat template. `none` turns `enable_thinking` off."""


_InputItem = (
    Message
    | Reasoning
    | FunctionCall
    | CustomToolCall
    | CallOutput
    | AdditionalTools
    | ItemReference
)
_Mode = Literal["none", "auto", "required"]


class ResponsesBody(DialectBody):
    """Unknown fields are ignored, and null counts as absent."""

    input: Annotated[
        str | InstanceOf[list[Any]],
        expecting("text or a list of items"),
        documented_as(str | list[_InputItem]),
    ] = Field(default=[])
    instructions: Text | None = None
    """A system message before all else. A later response does not inherit it."""
    previous_response_id: _Id | None = None
    store: bool = True
    background: bool = False
    """It goes on when its client leaves, and through the loss of its router."""
    max_output_tokens: int | None = Field(default=None, ge=1)
    """Lowered to the room that the prompt leaves."""
    tools: _Tools = Field(default=[])
    """Those of other types are a vendor's built-in tools, and are left out."""
    tool_choice: Annotated[
        _Mode | InstanceOf[dict[str, Any]],
        expecting("none, auto, required or an object"),
        documented_as(_Mode | NamedChoice | AllowedToolsChoice),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: Annotated[list[str], collection(64, fail_fast=True)] = Field(default=[])
    """Only `message.output_text.logprobs` has an effect."""
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    truncation: Literal["auto", "disabled"] = "disabled"
    """`auto` drops the earliest turns of a conversation that is too long."""
    metadata: Metadata = Field(default={})

    @classmethod
    def neutral_values(cls, fields: Json) -> NeutralValues:
        unsupported: NeutralValues = {"conversation": (), "prompt": ()}
        return super().neutral_values(fields) | unsupported

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include
