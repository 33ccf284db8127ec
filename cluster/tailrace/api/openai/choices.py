"""The replies of completions and chat, which are lists of choices, and their chunks."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Protocol

import msgspec

from tailrace.api import errors
from tailrace.api.generation import Json
from tailrace.api.openai.schemas import GenerationBody
from tailrace.api.pacing import Pacer
from tailrace.api.streaming import KEEP_ALIVE_COMMENT, EventStream
from tailrace.outputs import RequestOutput
from tailrace.streaming.collector import Collector

_DONE = b"data: [DONE]\n\n"
_encode = msgspec.json.Encoder().encode


class Formatter(Protocol):
    """What differs between completions and chat."""

    header: Json
    """The fields that every reply and chunk repeats."""

    async def parts(
        self, prompt_index: int, output: RequestOutput, collector: Collector
    ) -> list[Json]:
        """The rest of each chunk for an output, or of the reply. Each part has `choices`.

        The last parts are those of `output.outputs`, one each. Logprobs are read from `collector`.
        """

    has_only_text: bool
    """Between its first and last, each chunk of its one choice follows from the new text alone."""

    def text_chunk(self, text: str) -> bytes:
        """That chunk's event, with `has_only_text`."""


class ChunkTemplate:
    """An event that is encoded once, but for one text in it."""

    PLACE = "\0"

    def __init__(self, body: GenerationBody, header: Json, choice: Json) -> None:
        self._header = header | ({"usage": None} if body.stream_options.include_usage else {})
        whole = self.event_for(choice)
        self._before, _, self._after = whole.rpartition(_encode(self.PLACE))

    def event_for(self, choice: Json) -> bytes:
        return b"data: %b\n\n" % _encode(self._header | {"choices": [choice]})

    def with_text(self, text: str) -> bytes:
        return self._before + _encode(text) + self._after


class ChoicesReply:
    keep_alive = KEEP_ALIVE_COMMENT

    def __init__(self, body: GenerationBody, formatter: Formatter) -> None:
        self.is_streamed = body.stream
        self._options = body.stream_options
        self._formatter = formatter

    async def whole(self, collectors: list[Collector]) -> Json:
        reply = dict(self._formatter.header)
        choices = []
        pacer = Pacer()
        for index, collector in enumerate(collectors):
            for part in await self._formatter.parts(index, await anext(collector), collector):
                reply |= part
                choices += part["choices"]
            await pacer.pause_if_due()
        return reply | {"choices": choices, "usage": _usage(collectors)}

    async def stream(self, collectors: list[Collector], stream: EventStream) -> None:
        options = self._options
        formatter = self._formatter
        header = formatter.header | ({"usage": None} if options.include_usage else {})
        tokens_sent = 0
        is_plain = formatter.has_only_text and not (
            collectors[1:] or options.continuous_usage_stats
        )
        async with contextlib.aclosing(_interleave(collectors)) as outputs:
            async for index, output in outputs:
                parts = await formatter.parts(index, output, collectors[index])
                if options.continuous_usage_stats:
                    tokens_sent = _add_usage(parts, output, collectors, tokens_sent)
                await stream.send(header, parts)
                if is_plain and not output.finished:
                    await self._stream_text(collectors[0], stream)
        if options.include_usage:
            await stream.send(header, [{"choices": [], "usage": _usage(collectors)}])

    async def _stream_text(self, collector: Collector, stream: EventStream) -> None:
        """Most tokens pass through this loop. It returns when an output must be read whole."""
        text_chunk = self._formatter.text_chunk
        while True:
            await collector.when_due()
            if (text := collector.take_text()) is None:
                return
            await stream.write(text_chunk(text))

    def last_events(self, error: BaseException | None) -> bytes:
        if error is None:
            return _DONE
        _, body = errors.describe(error)
        return b"data: %b\n\n%b" % (msgspec.json.encode(body), _DONE)


async def _interleave(
    collectors: list[Collector],
) -> AsyncGenerator[tuple[int, RequestOutput], None]:
    """Outputs as they come, each with its collector's index."""
    if len(collectors) == 1:  # The usual case, which needs no queue.
        async for output in collectors[0]:
            yield 0, output
        return
    due: asyncio.Queue[int] = asyncio.Queue()

    def watch(index: int) -> None:
        collectors[index].when_due().add_done_callback(lambda _: due.put_nowait(index))

    for index in range(len(collectors)):
        watch(index)
    unfinished = len(collectors)
    pacer = Pacer()
    while unfinished:
        index = await due.get()
        output = await anext(collectors[index])
        yield index, output
        if output.finished:
            unfinished -= 1
        else:
            watch(index)
        await pacer.pause_if_due()


def _add_usage(
    parts: list[Json], output: RequestOutput, collectors: list[Collector], sent: int
) -> int:
    """Counts only tokens that the client has been sent, and returns their number."""
    sizes = [len(choice.token_ids) for choice in output.outputs]
    for part, size in zip(parts, [0] * (len(parts) - len(sizes)) + sizes, strict=True):
        sent += size
        part["usage"] = _usage(collectors, sent)
    return sent


def _usage(collectors: list[Collector], completion: int | None = None) -> Json:
    prompt = sum(len(collector.request.prompt_token_ids) for collector in collectors)
    if completion is None:
        completion = sum(len(log.token_ids) for collector in collectors for log in collector.logs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in collectors)},
    }
