"""Logprobs in the layouts of the two endpoints.

A reply may hold a million. As objects they would be slow to encode, to collect and to free, so
each position becomes JSON at once.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from tailrace.api.pacing import Pacer
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.streaming.detokenizer import Detokenizer
from tailrace.streaming.logprobs_log import LogprobsLog, Ranked

_LOWEST = -9999.0  # JSON has no infinity, and this is what OpenAI writes for it.
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_encode_into = msgspec.json.Encoder().encode_into

Columns = dict[str, msgspec.Raw]


class _JsonArray:
    def __init__(self, first_items: msgspec.Raw | None = None) -> None:
        self._json = bytearray(memoryview(first_items)[:-1] if first_items else b"[")

    def append(self, item: object) -> None:
        if len(self._json) > 1:
            self._json += b","
        _encode_into(item, self._json, -1)

    def finish(self) -> msgspec.Raw:
        self._json += b"]"
        return msgspec.Raw(self._json)


async def for_chat(
    tokenizer: Tokenizer,
    log: LogprobsLog,
    positions: Iterable[int],
    count: int,
    pacer: Pacer,
    as_ids: bool = False,
) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": f"token_id:{token_id}" if as_ids else tokenizer.token_text(token_id),
            "logprob": max(_LOWEST, logprob),
            "bytes": list(tokenizer.token_bytes(token_id)),
        }

    content = _JsonArray()
    for position in positions:
        token_id = log.token_id(position)
        ranked = log.ranked(position)
        top = [entry(id_, logprob) for id_, (logprob, _) in _by_rank(ranked)[:count]]
        content.append(entry(token_id, ranked[token_id][0]) | {"top_logprobs": top})
        await pacer.pause_if_due()
    return {"content": content.finish()}


async def for_prompt(tokenizer: Tokenizer, log: LogprobsLog, pacer: Pacer) -> msgspec.Raw:
    """vLLM's `prompt_logprobs`."""

    def entry(token_id: int, logprob: float, rank: int) -> dict[str, Any]:
        text = tokenizer.token_text(token_id)
        return {"logprob": max(_LOWEST, logprob), "rank": rank, "decoded_token": text}

    array = _JsonArray()
    array.append(None)
    for position in range(len(log)):
        ranked = log.ranked(position).items()
        array.append({id_: entry(id_, logprob, rank) for id_, (logprob, rank) in ranked})
        await pacer.pause_if_due()
    return array.finish()


class CompletionLogprobs:
    """Formats one choice, chunk after chunk, with offsets into the text of all chunks."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        pacer: Pacer,
        skip_special_tokens: bool,
        offset: int,
        as_ids: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._pacer = pacer
        self._decoder = Detokenizer(tokenizer, skip_special_tokens)
        self._offset = offset
        self._position = 0
        self._as_ids = as_ids

    async def format_prompt(self, first_token_id: int, log: LogprobsLog) -> Columns:
        """The first token has no logprob."""
        row = (self._name(first_token_id), None, None, self._advance(first_token_id))
        first = {
            name: msgspec.Raw(msgspec.json.encode([item]))
            for name, item in zip(_COLUMNS, row, strict=True)
        }
        return await self.format(log, len(log), first)

    async def format(self, log: LogprobsLog, count: int, before: Columns) -> Columns:
        """The next `count` positions, after whatever `before` holds."""
        columns = {name: _JsonArray(before.get(name)) for name in _COLUMNS}
        for position in range(self._position, self._position + count):
            for column, item in zip(columns.values(), self._row(log, position), strict=True):
                column.append(item)
            await self._pacer.pause_if_due()
        self._position += count
        return {name: column.finish() for name, column in columns.items()}

    def _row(self, log: LogprobsLog, position: int) -> tuple[object, ...]:
        token_id = log.token_id(position)
        ranked = log.ranked(position)
        top = {self._name(id_): max(_LOWEST, logprob) for id_, (logprob, _) in _by_rank(ranked)}
        logprob = max(_LOWEST, ranked[token_id][0])
        return self._name(token_id), logprob, top, self._advance(token_id)

    def _advance(self, token_id: int) -> int:
        """Returns the token's offset in the text."""
        offset = self._offset
        self._offset += len(self._decoder.push(token_id))
        return offset

    def _name(self, token_id: int) -> str:
        """Parts of characters get distinct names, since names are keys here."""
        if self._as_ids:
            return f"token_id:{token_id}"
        token_bytes = self._tokenizer.token_bytes(token_id)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def _by_rank(ranked: Ranked) -> list[tuple[int, tuple[float, int]]]:
    return sorted(ranked.items(), key=lambda item: item[1][1])
