"""Granite 3: `<|tool_call|>[{"name": ..., "arguments": {...}}]`"""

import json

from tailrace.tools.formats import json_calls
from tailrace.tools.formats.base import CallFormat
from tailrace.tools.history import Message
from tailrace.tools.reply import Reply
from tailrace.tools.scanner import Parsing

CALLS = "<|tool_call|>"
PLAIN_CALLS = "<tool_call>"
"""Granite 3.1 writes this, though its template asks for the other."""


class Granite(CallFormat):
    signs = ("tools", CALLS, "<|start_of_role|>")
    markers = (CALLS, PLAIN_CALLS)
    marker = f"({CALLS}|{PLAIN_CALLS})"
    calls = "[CALL]"
    call = json_calls.CALL
    between = ", ?"

    def text_or_calls(self) -> str:
        return f"TEXT|(TEXT{CALLS}|TEXT{PLAIN_CALLS})CALLS"

    def adapt_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """The template writes only a message's role and content."""
        return list(map(_as_plain_text, messages))

    def openers(self, reply: Reply) -> tuple[str, ...]:
        return self.markers

    def parse_call(self, reply: Reply, opener: str) -> Parsing[None]:
        if (yield from reply.text.accept("[")):
            yield from json_calls.parse_list(reply)


GRANITE = Granite()


def _as_plain_text(message: Message) -> Message:
    if message["role"] == "tool":
        return message | {"role": "tool_response"}
    if "tool_calls" not in message:
        return message
    calls = json.dumps([call["function"] for call in message["tool_calls"]], ensure_ascii=False)
    return {"role": message["role"], "content": f"{message['content']}{CALLS}{calls}"}
