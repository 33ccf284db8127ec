"""A model whose template knows no tools is told to write Hermes's calls."""

import json

from tailrace.tools.formats.hermes import CALL, END_CALL, Hermes
from tailrace.tools.formats.mistral import MISTRAL_LIST
from tailrace.tools.history import Message
from tailrace.tools.reply import Reply
from tailrace.tools.scanner import Parsing

_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write its name and its arguments as JSON, like this:
{example}
The result will come back between <tool_response> and </tool_response>."""


class Generic(Hermes):
    needs_instructions = True
    # A model that was not trained on calls likes a line break after one. If that led only to
    # another call, it would never stop.
    between = CALL

    def adapt_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        if tools or any("tool_calls" in message for message in messages):
            messages = with_calls_as_text(messages)
        return _with_instructions(messages, tools) if tools else messages


class GenericWithMistralCalls(Generic):
    """Such a model was trained on calls, and may write its own kind whatever it is told."""

    markers = (*Generic.markers, *MISTRAL_LIST.markers)

    def openers(self, reply: Reply) -> tuple[str, ...]:
        return self.marker, MISTRAL_LIST.marker

    def parse_call(self, reply: Reply, opener: str) -> Parsing[None]:
        parse = super().parse_call if opener == self.marker else MISTRAL_LIST.parse_call
        yield from parse(reply, opener)


GENERIC = Generic()
GENERIC_WITH_MISTRAL_CALLS = GenericWithMistralCalls()


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    turns: list[tuple[Message, list[str]]] = []
    for message in messages:
        if message["role"] == "tool":
            # Many templates want users and the assistant to take turns.
            texts = turns.pop()[1] if turns and turns[-1][0]["role"] == "user" else []
            texts.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            turns.append(({"role": "user"}, texts))
        else:
            calls = [_format_call(call["function"]) for call in message.get("tool_calls", ())]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            texts = [text for text in (message["content"], "".join(calls)) if text]
            turns.append((rest, texts or [""]))
    return [fields | {"content": "\n".join(texts)} for fields, texts in turns]


def _with_instructions(messages: list[Message], tools: list[Message]) -> list[Message]:
    """They join the first message, since not every template takes a system message."""
    instructions = _INSTRUCTIONS.format(
        functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=_format_call({"name": "function_name", "arguments": {"argument_name": "value"}}),
    )
    first, *rest = messages
    if first["role"] == "system":
        content = f"{first['content']}\n\n{instructions}"
    else:
        content = f"{instructions}\n\n{first['content']}"
    return [first | {"content": content}, *rest]


def _format_call(function: Message) -> str:
    call = json.dumps(function, ensure_ascii=False)
    return f"{CALL}\n{call}\n{END_CALL}"
