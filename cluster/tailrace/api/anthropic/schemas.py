"""The request bodies. What may be long is validated off the event loop, as it is translated."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from tailrace.api.dialect.body import DialectBody
from tailrace.inputs.messages import MAX_MESSAGES
from tailrace.tools.tool_choice import MAX_TOOLS, FunctionName, ObjectSchema
from tailrace.validation import Model, Text, collection, documented_as, expecting

_TextOrBlocks = Annotated[str | InstanceOf[list[Any]], expecting("text or a list of blocks")]


class TextBlock(Model):
    type: Literal["text"]
    text: Text


_Texts = Annotated[_TextOrBlocks, documented_as(str | list[TextBlock])]


class ThinkingBlock(Model):
    type: Literal["thinking"]
    thinking: Text


class ToolUseBlock(Model):
    type: Literal["tool_use"]
    id: Text
    name: Text
    input: InstanceOf[dict[str, Any]] = Field(default_factory=dict)


class ToolResultBlock(Model):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: _Texts = ""
    is_error: bool = False


class ToolReferenceBlock(Model):
    type: Literal["tool_reference"]
    tool_name: Text


class DocumentSource(Model):
    type: Annotated[Literal["text", "content"], expecting("text or content (PDFs are not read)")]
    data: Text = ""
    content: _Texts = ""


class DocumentBlock(Model):
    type: Literal["document"]
    source: DocumentSource
    title: Text = ""
    context: Text = ""


class SearchResultBlock(Model):
    type: Literal["search_result"]
    source: Text
    title: Text = ""
    content: _Texts


_Block = (
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | DocumentBlock | SearchResultBlock
)


class Message(Model):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_TextOrBlocks, documented_as(str | list[_Block])]


class Tool(Model):
    """One with a `type` other than `custom` is a vendor's built-in tool, and is left out."""

    name: FunctionName
    description: Text = ""
    input_schema: ObjectSchema
    strict: bool = False


class ToolChoice(Model):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    """For the type `tool`."""
    disable_parallel_tool_use: bool = False


class Thinking(Model):
    type: str
    """`disabled` turns the chat template's `enable_thinking` off, and any other turns it on."""


class OutputFormat(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["json_schema"]
    json_schema: InstanceOf[dict[str, Any]] = Field(alias="schema")


class OutputConfig(Model):
    effort: Text | None = None
    """The chat template's `reasoning_effort`."""
    format: OutputFormat | None = None


class CountTokensBody(DialectBody):
    """Unknown fields are ignored, and null counts as absent."""

    messages: Annotated[
        list[Any], collection(MAX_MESSAGES, min_length=1), documented_as(list[Message])
    ]
    system: _Texts = ""
    tools: Annotated[list[Any], collection(MAX_TOOLS), documented_as(list[Tool])] = Field(
        default=[]
    )
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older name of `output_config.format`."""


class MessagesBody(CountTokensBody):
    """Unknown fields are ignored, and null counts as absent."""

    max_tokens: int = Field(ge=0)
    """Lowered to the room that the prompt leaves. 0 only caches the prompt."""
    stop_sequences: Annotated[list[Any], documented_as(list[str])] | None = None
