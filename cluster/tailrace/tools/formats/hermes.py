"""Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`"""

from tailrace.tools.formats import json_calls
from tailrace.tools.formats.base import CallFormat
from tailrace.tools.reply import Reply
from tailrace.tools.scanner import Parsing

CALL = "<tool_call>"
END_CALL = "</tool_call>"


class Hermes(CallFormat):
    signs = ("tools", CALL)
    markers: tuple[str, ...] = (CALL, END_CALL)
    marker = CALL
    call = f"\n{json_calls.CALL}\n{END_CALL}"
    between = f"\n{CALL}"

    def parse_call(self, reply: Reply, opener: str) -> Parsing[None]:
        yield from json_calls.parse_call(reply)
        yield from reply.text.accept(END_CALL)


HERMES = Hermes()
