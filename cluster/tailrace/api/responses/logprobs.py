"""The logprobs of a response's text, without those of its reasoning and calls."""

import msgspec

from tailrace.api.openai import logprobs
from tailrace.api.pacing import Pacer
from tailrace.inputs.request import Request
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.streaming.choice_log import ChoiceLog
from tailrace.streaming.detokenizer import Detokenizer
from tailrace.tools.events import Text
from tailrace.tools.reply_parser import ReplyParser


class TextLogprobs:
    """It parses the reply again, a token at a time, to learn which tokens are text."""

    def __init__(self, request: Request, tokenizer: Tokenizer, pacer: Pacer) -> None:
        skip_special_tokens = request.params.skip_special_tokens
        self._request = request
        self._tokenizer = tokenizer
        self._pacer = pacer
        self._parser = ReplyParser(request.expected, skip_special_tokens)
        codes = request.expected.codes.by_token_id
        self._decoder = Detokenizer(tokenizer, skip_special_tokens, codes)
        self._position = 0
        self._characters_owed = 0
        self._held: list[tuple[int, int]] = []
        """The position and length of each token since the parser's last event."""
        self._arrays: list[memoryview] = []

    async def take(self, text: str, log: ChoiceLog) -> msgspec.Raw:
        """The entries for the next delta of text."""
        self._characters_owed += len(text)
        positions: list[int] = []
        while self._characters_owed > 0 and self._position < len(log.token_ids):
            positions += self._parse_token(log)
            await self._pacer.pause_if_due()
        count = self._request.params.logprobs or 0
        found = await logprobs.for_chat(
            self._tokenizer, log.logprobs, positions, count, self._pacer
        )
        entries: msgspec.Raw = found["content"]
        if positions:
            self._arrays.append(memoryview(entries)[1:-1])
        return entries

    def take_all(self) -> msgspec.Raw:
        """Those of every delta since the last call."""
        arrays, self._arrays = self._arrays, []
        return msgspec.Raw(b"[%b]" % b",".join(arrays))

    def _parse_token(self, log: ChoiceLog) -> list[int]:
        """The positions of the text that the next token completes."""
        token_id = log.token_ids[self._position]
        is_last = self._position + 1 == len(log.token_ids) and log.finish_reason is not None
        piece = ""
        if not (is_last and token_id in self._request.sampling.stop_token_ids):
            piece = self._decoder.push(token_id)
            self._held.append((self._position, len(piece)))
        self._position += 1
        events = self._parser.push(piece + self._decoder.flush() if is_last else piece, is_last)
        if not events:
            return []
        length = sum(len(event.text) for event in events if isinstance(event, Text))
        self._characters_owed -= length
        held, self._held = self._held, []
        positions: list[int] = []
        # Earlier tokens were markers and their whitespace. One of no length begins a character.
        while held and (length > 0 or (positions and held[-1][1] == 0)):
            position, size = held.pop()
            positions.append(position)
            length -= size
        return positions[::-1]
