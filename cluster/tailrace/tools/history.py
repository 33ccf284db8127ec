"""Reshapes a conversation for chat templates that cannot render it as OpenAI's clients send it."""

from collections.abc import Container
from itertools import groupby, takewhile
from typing import Any

Message = dict[str, Any]

_BLANK = " "  # Some templates refuse an empty message.
_OTHER_SPEAKER = {"user": "assistant", "assistant": "user"}


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Those at the start are joined. A later one becomes the user's, and so keeps its place.

    It joins the user's messages beside it, since many templates want the roles to take turns.
    """
    adapted: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] in ("system", "user")):
        run = list(group)
        if not adapted:
            leading = list(takewhile(lambda message: message["role"] == "system", run))
            adapted += [_joined(leading, "system")] if leading else []
            run = run[len(leading) :]
        has_system = any(message["role"] == "system" for message in run)
        adapted += [_joined(run, "user")] if has_system else run
    return adapted


def with_system_as_user(messages: list[Message]) -> list[Message]:
    """For a template that has no place for a system message."""
    if messages[0]["role"] != "system":
        return messages
    count = 2 if messages[1:] and messages[1]["role"] == "user" else 1
    return [_joined(messages[:count], "user"), *messages[count:]]


def with_alternating_roles(messages: list[Message]) -> list[Message]:
    """The user begins, and then the roles take turns. Calls and results are within a turn.

    Neighbours of one role are joined, and a blank message fills any other gap.
    """
    adapted: list[Message] = []
    last_speaker = "assistant"
    for message in messages:
        role = message["role"]
        if role == "assistant" and all(each["role"] == "system" for each in adapted):
            adapted.append({"role": "user", "content": _BLANK})
            last_speaker = "user"
        if role not in _OTHER_SPEAKER or "tool_calls" in message:
            adapted.append(message)
        elif role != last_speaker:
            adapted.append(message)
            last_speaker = role
        elif adapted[-1]["role"] == role and "tool_calls" not in adapted[-1]:
            adapted[-1] = _joined([adapted[-1], message], role)
        else:
            adapted += [{"role": _OTHER_SPEAKER[role], "content": _BLANK}, message]
    return adapted


def with_text_before_calls(messages: list[Message]) -> list[Message]:
    """For a template that writes only the calls of a message that has both."""
    adapted = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            adapted.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        adapted.append(message)
    return adapted


def with_no_empty_content(messages: list[Message]) -> list[Message]:
    return [
        message if message["content"] or "tool_calls" in message else message | {"content": _BLANK}
        for message in messages
    ]


def last_turn(messages: list[Message]) -> int:
    """The index of the user's last message."""
    return max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)


def _joined(messages: list[Message], role: str) -> Message:
    content = "\n\n".join(message["content"] for message in messages)
    return messages[0] | {"role": role, "content": content}


def with_parts(message: Message, roles: Container[str], has_thinking_parts: bool) -> Message:
    """Content becomes a list of parts for these roles, and wherever reasoning is such a part."""
    text = {"type": "text", "text": message["content"]}
    if has_thinking_parts and message["role"] == "assistant" and "reasoning" in message:
        thinking = {"type": "thinking", "thinking": message["reasoning"]}
        return message | {"content": [thinking, text]}
    return message | {"content": [text]} if message["role"] in roles else message


def with_content_as_reasoning(message: Message) -> Message:
    """For a message with calls, where a template has no place for text before them."""
    texts = [text for text in (message.get("reasoning"), message["content"]) if text]
    reasoning = "\n\n".join(map(str, texts))
    return message | {"content": "", "reasoning": reasoning, "reasoning_content": reasoning}
