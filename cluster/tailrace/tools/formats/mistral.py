"""Mistral: `[TOOL_CALLS]name[ARGS]{...}`, or in older models `[TOOL_CALLS]` and a JSON list."""

import hashlib

from tailrace.tools.formats import json_calls
from tailrace.tools.formats.base import NAME, CallFormat
from tailrace.tools.history import Message
from tailrace.tools.reply import Reply
from tailrace.tools.scanner import Parsing

CALLS = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGS = "[ARGS]"

_ID_LENGTH = 9


class Mistral(CallFormat):
    """It reads both forms."""

    markers = (CALLS, CALL_ID, ARGS)
    marker = CALLS

    def call_id(self, digits: str) -> str:
        return _valid_id(super().call_id(digits))

    def adapt_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        return list(map(_with_valid_ids, messages))

    def parse_call(self, reply: Reply, opener: str) -> Parsing[None]:
        text = reply.text
        if (yield from text.accept("[")):
            yield from json_calls.parse_list(reply)
            return
        name = yield from text.take_while(NAME)
        if (yield from text.accept(CALL_ID)):
            yield from text.take_while(NAME)
        has_arguments = yield from text.accept(ARGS)
        if name and (has_arguments or (yield from text.peek()) == "{"):
            reply.begin_call(name.strip())
            yield from json_calls.parse_arguments(reply)


class MistralList(Mistral):
    signs = ("tools", CALLS)
    calls = " ?[CALL]"
    call = json_calls.CALL.removesuffix("}") + '(, ?"id": ?"ID")?}'
    between = ", ?"


class MistralNamed(Mistral):
    signs = ("tools", CALLS, ARGS)
    call = f"NAME({CALL_ID}ID)?{ARGS}ARGUMENTS"
    between = CALLS


MISTRAL_LIST = MistralList()
MISTRAL_NAMED = MistralNamed()


def _valid_id(call_id: str) -> str:
    """The templates refuse any id but nine letters and digits."""
    if len(call_id) == _ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:_ID_LENGTH]


def _with_valid_ids(message: Message) -> Message:
    changed = dict(message)
    if "tool_call_id" in message:
        changed["tool_call_id"] = _valid_id(message["tool_call_id"])
    if calls := message.get("tool_calls"):
        changed["tool_calls"] = [call | {"id": _valid_id(call["id"])} for call in calls]
    return changed
