"""Renders a conversation with the model's chat template."""

from dataclasses import dataclass
from typing import Annotated, Any

from tailrace import validation
from tailrace.errors import InvalidRequestError
from tailrace.inputs.messages import template_messages
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.tools.expected_reply import ExpectedReply
from tailrace.tools.history import Message
from tailrace.tools.reasoning import Thinking
from tailrace.tools.tool_choice import resolve_tool_choice

MAX_CHAT_VALUES = 2**17
"""Templates write these with `json`, which holds the GIL."""

_TemplateKwargs = Annotated[dict[str, Any] | None, validation.collection()]


@dataclass(frozen=True)
class Chat:
    """A prompt that the chat template has yet to render. `render_chat` validates it."""

    messages: object
    add_generation_prompt: bool | None = None
    """By default, unless the final message is continued."""
    continue_final_message: bool = False
    chat_template_kwargs: object = None
    tools: object = None
    tool_choice: object = None
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    """A chat template writes its own BOS token."""
    cache_salt: str | None = None
    reasons_before_format: bool = False
    """The caller reads the parsed reply and not its text, so a structured output may come late."""


def render_chat(
    chat: Chat, tokenizer: Tokenizer, has_format: bool = False
) -> tuple[str, ExpectedReply]:
    """The prompt may have guards in it. `has_format` says that the answer is structured."""
    messages = template_messages(chat.messages)
    _check_size("messages", messages)
    _check_size("tools", chat.tools)
    _check_size("chat_template_kwargs", chat.chat_template_kwargs)
    parallel = validation.validate("parallel_tool_calls", chat.parallel_tool_calls, bool)
    tool_choice = resolve_tool_choice(chat.tools, chat.tool_choice, parallel)
    text = _render(chat, messages, tool_choice.tools if tool_choice else [], tokenizer)
    tags = tokenizer.reasoning_tags
    is_answer_open = chat.continue_final_message
    thinking: Thinking
    if has_format and not chat.reasons_before_format:
        thinking = "never"
        if not (is_answer_open or tool_choice):
            text += tokenizer.call_format.answer_header
            is_answer_open = True
    elif is_answer_open:
        thinking = tags.after_message(messages[-1]["content"])
    else:
        thinking = tags.after_prompt(text, tokenizer.template_source)
    return text, ExpectedReply(
        is_chat=True,
        tool_choice=tool_choice,
        call_format=tokenizer.call_format,
        thinking=thinking,
        reasoning_tags=tags,
        is_answer_open=is_answer_open,
        codes=tokenizer.marker_codes,
    )


def _render(chat: Chat, messages: list[Message], tools: list[Message], tokenizer: Tokenizer) -> str:
    add_generation_prompt = _adds_generation_prompt(chat)
    kwargs = validation.validate("chat_template_kwargs", chat.chat_template_kwargs, _TemplateKwargs)
    variables = {name: value for name, value in (kwargs or {}).items() if value is not None}
    if tokenizer.has_special_markers:
        messages = [_guarded(message, tokenizer) for message in messages]
    return tokenizer.render_chat(
        tokenizer.reshaper.fit(messages, tools, add_generation_prompt),
        tokenizer.call_format.adapt_variables(tokenizer.default_variables | variables),
        tools=tokenizer.reshaper.template_tools(tools),
        add_generation_prompt=add_generation_prompt,
        continue_final_message=chat.continue_final_message,
    )


def _guarded(message: Message, tokenizer: Tokenizer) -> Message:
    """A system prompt, or a reply that is sent back unparsed, may hold markers on purpose."""
    parsed = [key for key in ("reasoning", "reasoning_content", "tool_calls") if key in message]
    if not (parsed or message["role"] in ("user", "tool")):
        return message
    try:
        return message | {key: tokenizer.guard(message[key]) for key in ("content", *parsed)}
    except RecursionError:
        raise InvalidRequestError("messages is nested too deeply", "messages") from None


def _check_size(field: str, value: object) -> None:
    if validation.exceeds_size(value, MAX_CHAT_VALUES, with_text=False):
        weights = "a float counts as 8, and a long integer as its digits"
        message = f"{field} has over {MAX_CHAT_VALUES} keys and values ({weights})"
        raise InvalidRequestError(message, field)


def _adds_generation_prompt(chat: Chat) -> bool:
    validation.validate("continue_final_message", chat.continue_final_message, bool)
    if chat.add_generation_prompt is None:
        return not chat.continue_final_message
    validation.validate("add_generation_prompt", chat.add_generation_prompt, bool)
    if chat.add_generation_prompt and chat.continue_final_message:
        message = "continue_final_message and add_generation_prompt cannot both be true"
        raise InvalidRequestError(message, "continue_final_message")
    return chat.add_generation_prompt
