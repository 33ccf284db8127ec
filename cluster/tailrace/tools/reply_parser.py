"""Turns a chat reply into events, as it is written."""

import random
from functools import partial

from tailrace.tools.events import Event
from tailrace.tools.expected_reply import ExpectedReply
from tailrace.tools.formats.base import CallFormat
from tailrace.tools.reply import Reply
from tailrace.tools.scanner import Parsing


class ReplyParser:
    """What only looked like the start of a call is text, so none is lost.

    Whitespace around reasoning and calls is dropped. A reply with neither is left as it is.
    """

    def __init__(
        self, expected: ExpectedReply, skip_special_tokens: bool = True, id_seed: str | None = None
    ) -> None:
        """With the same `id_seed`, a reply's calls get the same ids again."""
        self._expected = expected
        self._reply = Reply(
            expected.tool_choice,
            expected.codes,
            partial(_call_id, expected.call_format, id_seed),
            skip_special_tokens,
        )
        self._is_plain = False
        self._parsing = self._parse()

    @property
    def has_calls(self) -> bool:
        return self._reply.num_calls > 0

    def push(self, piece: str, is_last: bool) -> list[Event]:
        """The events that a piece completes. `piece` has codes for its special tokens."""
        if self._is_plain:
            self._reply.add_text(piece)
        else:
            self._reply.text.feed(piece, is_last)
            next(self._parsing, None)
        return self._reply.take_events()

    def _parse(self) -> Parsing[None]:
        expected = self._expected
        reply = self._reply
        text = reply.text
        if expected.call_format.lead and not expected.is_answer_open:
            yield from text.whitespace()
        text.mark()
        if (yield from text.accept(expected.reasoning_tags.start)) or expected.thinking == "begun":
            text.commit()
            yield from text.whitespace()
            yield from text.until((expected.reasoning_tags.end,), reply.add_reasoning)
            yield from text.whitespace()
        text.rewind()
        yield from expected.call_format.parse(reply)
        reply.add_text(text.take_rest())
        self._is_plain = True


def _call_id(call_format: CallFormat, seed: str | None, index: int) -> str:
    return call_format.call_id(random.Random(seed and f"{seed}/{index}").randbytes(12).hex())
