"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`

Arguments are like JSON, but keys are bare, and strings have a token for quotes and no escapes.
"""

import re

from tailrace.tools import history
from tailrace.tools.formats.base import NAME, CallFormat
from tailrace.tools.formats.tagged import PYTHON_WORDS
from tailrace.tools.history import Message
from tailrace.tools.reasoning import ReasoningTags
from tailrace.tools.reply import Reply
from tailrace.tools.scanner import Parsing, Scanner

CALL = "<|tool_call>"
END_CALL = "<tool_call|>"
QUOTE = '<|"|>'
CHANNEL = "<|channel>"
END_CHANNEL = "<channel|>"

_CLOSERS = {"{": "}", "[": "]"}
_DELIMITERS = (QUOTE, END_CALL, *"{}[],")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


class Gemma(CallFormat):
    signs = ("tools", CALL)
    markers = (CALL, END_CALL, QUOTE, CHANNEL, END_CHANNEL)
    stop_tokens = ("<|tool_response>", "<turn|>")
    reasoning_tags = ReasoningTags(f"{CHANNEL}thought", END_CHANNEL)
    marker = CALL
    call = f"call:NAMEARGUMENTS{END_CALL}"
    between = CALL

    def adapt_messages(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        """The template puts a call's text after its result, and ends the model's turn there."""
        turn = history.last_turn(messages)
        return messages[:turn] + [
            history.with_content_as_reasoning(message) if "tool_calls" in message else message
            for message in messages[turn:]
        ]

    def parse_call(self, reply: Reply, opener: str) -> Parsing[None]:
        text = reply.text
        if (yield from text.accept("call:")):
            name = (yield from text.take_while(NAME)).strip()
            if name and (yield from text.accept("{")):
                reply.begin_call(name)
                yield from _arguments(reply)
                yield from text.until((END_CALL,), lambda _: None)


GEMMA = Gemma()


def _arguments(reply: Reply) -> Parsing[None]:
    """Rewrites them as JSON, which stays unfinished if they are cut short or malformed."""
    text = reply.text
    reply.add_arguments("{")
    closers = ["}"]
    separator = ""
    while closers:
        if (yield from text.accept(",")):
            continue
        if (yield from text.accept(closers[-1])):
            reply.add_arguments(closers.pop())
            separator = ", "
            continue
        if closers[-1] == "}":
            key, bare, delimiter = yield from _member(text)
            separator += f"{reply.quoted(key)}: "
        else:
            bare, delimiter = yield from _bare(text)
        if delimiter is None or not (bare or delimiter in (QUOTE, *_CLOSERS)):
            return
        reply.add_arguments(separator)
        separator = ", "
        if bare:
            bare = PYTHON_WORDS.get(bare, bare)
            reply.add_arguments(bare if _SCALAR.fullmatch(bare) else reply.quoted(bare))
        elif delimiter == QUOTE:
            yield from _string(reply)
        else:
            reply.add_arguments(text.take(delimiter))
            closers.append(_CLOSERS[delimiter])
            separator = ""


def _bare(text: Scanner) -> Parsing[tuple[str, str | None]]:
    """The text before the next delimiter, and that delimiter, which it does not take."""
    pieces: list[str] = []
    delimiter = yield from text.before(_DELIMITERS, pieces.append)
    return "".join(pieces).strip(), delimiter


def _member(text: Scanner) -> Parsing[tuple[str, str, str | None]]:
    """A key, its value if that is bare, and the delimiter after them. A key may hold any text."""
    pieces: list[str] = []
    has_colon = False
    while not has_colon:
        start = len(pieces)
        delimiter = yield from text.before(_DELIMITERS, pieces.append)
        if delimiter is None or delimiter == END_CALL:
            break
        has_colon = any(":" in piece for piece in pieces[start:])
        if not has_colon:
            taken = text.take(delimiter)
            pieces.append("" if delimiter == QUOTE else taken)
    key, colon, bare = "".join(pieces).rpartition(":")
    return key.strip(), bare.strip(), delimiter if colon else None


def _string(reply: Reply) -> Parsing[None]:
    text = reply.text
    text.take(QUOTE)
    reply.add_arguments('"')
    while (yield from text.before((QUOTE,), reply.add_to_string)):
        quote = text.take(QUOTE)
        if (yield from text.follows(",", "}", "]", END_CALL, or_end=True)):
            reply.add_arguments('"')
            return
        reply.add_to_string(quote)
