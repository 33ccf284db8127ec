"""gpt-oss: a reply is messages, each `<|channel|>name<|message|>text<|end|>`.

The channel `analysis` is reasoning, and `commentary` and `final` are text. A message whose header
has `to=functions.name` is a call.
"""

import re
from typing import Any

from tailrace import validation
from tailrace.tools import history
from tailrace.tools.formats import json_calls
from tailrace.tools.formats.base import CallFormat
from tailrace.tools.history import Message
from tailrace.tools.reasoning import ReasoningTags
from tailrace.tools.reply import Reply
from tailrace.tools.scanner import Parsing

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"

_ENDS = (END, CALL, RETURN)
_NEXT = f"{START}assistant"
_TO = " to=functions.NAME"
_RECIPIENT = re.compile(r"\bto=([\w.:/ -]+)")
_EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high"}


class Harmony(CallFormat):
    signs = (START, CHANNEL, MESSAGE)
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, *_ENDS)
    stop_tokens = (CALL, RETURN)
    reasoning_tags = ReasoningTags(f"{CHANNEL}analysis{MESSAGE}", END, after=_NEXT)
    # The model names the function after the channel, and the template before it.
    call = (
        f"({CHANNEL}commentary{_TO}|{_TO}{CHANNEL}commentary)"
        f"( json| ?{CONSTRAIN}json)?{MESSAGE}ARGUMENTS"
    )
    answer_header = f"{CHANNEL}final{MESSAGE}"

    def answer(self) -> str:
        return f"{CHANNEL}final( ?{CONSTRAIN}json)?{MESSAGE}ANSWER"

    def text_or_calls(self) -> str:
        return f"({CHANNEL}commentary{MESSAGE}TEXT{END}{_NEXT})?({self.answer_header}TEXT|CALLS)"

    def adapt_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        if "reasoning_effort" not in variables:
            return variables
        effort = variables["reasoning_effort"]
        if not (isinstance(effort, str) and effort in _EFFORTS):
            expected = "low, medium or high, since this model always reasons"
            raise validation.invalid_value("reasoning_effort", expected, effort)
        return variables | {"reasoning_effort": _EFFORTS[effort]}

    def adapt_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """The template writes only a message's first call, and credits a result to the last.

        It drops the reasoning of earlier turns, so there text cannot pass for reasoning.
        """
        current = history.last_turn(messages)
        messages = history.with_text_before_calls(messages[:current]) + messages[current:]
        turns: list[list[Message]] = []
        unanswered: list[tuple[str, list[Message]]] = []
        for message in messages:
            if message["role"] == "tool" and unanswered:
                ids = [call_id for call_id, _ in unanswered]
                call_id = message.get("tool_call_id", "")
                _, turn = unanswered.pop(ids.index(call_id) if call_id in ids else 0)
                turn.append(message)
                continue
            unanswered = []
            if "tool_calls" not in message:
                thought = {"thinking": message["reasoning"]} if "reasoning" in message else {}
                turns.append([message | thought])
                continue
            first = history.with_content_as_reasoning(message)
            fields = first | {"thinking": first["reasoning"] or message.get("thinking", "")}
            for call in message["tool_calls"]:
                turns.append([fields | {"tool_calls": [call]}])
                unanswered.append((call["id"], turns[-1]))
                fields = {"role": "assistant", "content": ""}
        return [message for turn in turns for message in turn]

    def parse(self, reply: Reply) -> Parsing[None]:
        text = reply.text
        while (yield from text.peek()):
            header: list[str] = []
            # Without a header, the model goes on with an answer that the prompt has begun.
            has_header = yield from text.follows(START, CHANNEL, "to=functions.")
            if has_header and not (yield from text.until((MESSAGE,), header.append)):
                return
            yield from _message(reply, reply.spell("".join(header)))
            yield from text.whitespace()


HARMONY = Harmony()


def _message(reply: Reply, header: str) -> Parsing[None]:
    text = reply.text
    if name := _function_in(header, reply):
        reply.begin_call(name)
        yield from json_calls.parse_arguments(reply)
        yield from text.until(_ENDS, lambda _: None)
    elif f"{CHANNEL}analysis" in header:
        reply.add_reasoning("\n\n" if reply.has_reasoning else "")
        yield from text.until(_ENDS, reply.add_reasoning)
    else:
        reply.add_text("\n\n" if reply.has_text else "")
        yield from text.until(_ENDS, reply.add_text)


def _function_in(header: str, reply: Reply) -> str | None:
    """None for the tools that the model was trained with, such as `python`, unless offered."""
    match = _RECIPIENT.search(header)
    if not (match and reply.tool_choice):
        return None
    name = match[1].removeprefix("functions.").strip()
    if name not in reply.schemas:
        name = name.removesuffix(" json").removesuffix(" code")
    return name if name in reply.schemas or match[1].startswith("functions.") else None
