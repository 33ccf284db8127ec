"""A reply as blocks in order, each of which is opened, extended and closed.

A whole reply is made in the same way as a stream, with its events dropped, so the two agree.
"""

import abc
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tailrace.api.generation import Json
from tailrace.api.openai.chat import parse_output
from tailrace.api.pacing import Pacer
from tailrace.api.streaming import EventStream, add_named_event
from tailrace.errors import EngineDeadError
from tailrace.inputs.request import Request
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.outputs import CompletionOutput, RequestOutput
from tailrace.streaming.collector import Collector
from tailrace.streaming.detokenizer import Detokenizer
from tailrace.tools.events import Arguments, CallStart, Event, Reasoning
from tailrace.tools.reply_parser import ReplyParser


@dataclass(slots=True)
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    deltas: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """A call's is the JSON of its arguments."""
        return "".join(self.deltas)


class Usage(NamedTuple):
    prompt: int
    cached: int
    output: int
    reasoning: int


class BlockReply(abc.ABC):
    """A `Reply` to one request with one choice. A dialect renders each step as its own events."""

    keep_alive: bytes

    def __init__(
        self, request: Request, tokenizer: Tokenizer, is_streamed: bool, id_seed: str | None = None
    ) -> None:
        self.is_streamed = is_streamed
        self._request = request
        self._tokenizer = tokenizer
        self._pacer = Pacer()
        self._blocks: list[Block] = []
        self._parser = ReplyParser(request.expected, request.params.skip_special_tokens, id_seed)
        self._events = bytearray()

    async def whole(self, collectors: list[Collector]) -> Json:
        (collector,) = collectors
        (output,) = (await anext(collector)).outputs
        await self._read(output, collector)
        return await self._finish(output, await self._usage(collector))

    async def stream(self, collectors: list[Collector], stream: EventStream) -> None:
        (collector,) = collectors
        if events := self.first_events():
            await stream.write(events)
        async for outputs in collector:
            if events := await self.next_events(outputs, collector):
                await stream.write(events)

    def first_events(self) -> bytearray:
        self._on_accepted()
        return self._take_events()

    async def next_events(self, outputs: RequestOutput, collector: Collector) -> bytearray:
        """Those of the last outputs are left for `last_events`."""
        if outputs.prompt_token_ids is not None:
            cached = collector.cached_tokens
            self._on_first_output(Usage(len(outputs.prompt_token_ids), cached, 0, 0))
        (output,) = outputs.outputs
        await self._read(output, collector)
        if not output.finished():
            return self._take_events()
        await self._finish(output, await self._usage(collector))
        return bytearray()

    def last_events(self, error: BaseException | None) -> bytes:
        if error is not None:
            self._fail(error)
        return bytes(self._take_events())

    def _on_accepted(self) -> None:  # noqa: B027
        """A stream has started, though its request may have to wait."""

    def _on_first_output(self, usage: Usage) -> None:  # noqa: B027
        """In a stream, once it is known how much of the prompt was cached."""

    @abc.abstractmethod
    def _open(self, block: Block) -> None: ...

    @abc.abstractmethod
    async def _extend(self, block: Block, delta: str, collector: Collector) -> None: ...

    @abc.abstractmethod
    def _close(self, block: Block, is_complete: bool) -> None: ...

    @abc.abstractmethod
    async def _finish(self, output: CompletionOutput, usage: Usage) -> Json:
        """Emits the last events, and returns the whole reply."""

    @abc.abstractmethod
    def _fail(self, error: BaseException) -> None:
        """Emits the last events of a stream that failed."""

    def _emit(self, event: Json) -> None:
        if self.is_streamed:
            add_named_event(self._events, event)

    def _take_events(self) -> bytearray:
        events, self._events = self._events, bytearray()
        return events

    async def _read(self, output: CompletionOutput, collector: Collector) -> None:
        if output.finish_reason == "abort":
            raise EngineDeadError("the engine was shut down")
        for event in await parse_output(self._parser, output, self._pacer):
            block = self._block_for(event)
            if not isinstance(event, CallStart):
                block.deltas.append(event.text)
                await self._extend(block, event.text, collector)
        if output.finished() and self._blocks:
            self._close(self._blocks[-1], is_complete=output.finish_reason == "stop")

    def _block_for(self, event: Event) -> Block:
        """The open block, or the next if the event does not belong to that."""
        if isinstance(event, Arguments):
            return self._blocks[-1]
        index = len(self._blocks)
        if isinstance(event, CallStart):
            block = Block(index, "call", event.id, event.name)
        else:
            block = Block(index, "reasoning" if isinstance(event, Reasoning) else "text")
            if self._blocks and self._blocks[-1].kind == block.kind:
                return self._blocks[-1]
        if self._blocks:
            self._close(self._blocks[-1], is_complete=True)
        self._blocks.append(block)
        self._open(block)
        return block

    async def _usage(self, collector: Collector) -> Usage:
        token_ids = collector.logs[0].token_ids
        has_reasoning = any(block.kind == "reasoning" for block in self._blocks)
        return Usage(
            prompt=len(self._request.prompt_token_ids),
            cached=collector.cached_tokens,
            output=len(token_ids),
            reasoning=await self._count_reasoning(token_ids) if has_reasoning else 0,
        )

    async def _count_reasoning(self, token_ids: list[int]) -> int:
        """Up to and with its closing tag. Counting events would depend on the chunks' sizes."""
        expected = self._request.expected
        end = expected.codes.encode(expected.reasoning_tags.end)
        decoder = Detokenizer(self._tokenizer, False, expected.codes.by_token_id)
        recent = ""
        for count, token_id in enumerate(token_ids, 1):
            recent = recent[-len(end) :] + decoder.push(token_id)
            if end in recent:
                return count
            await self._pacer.pause_if_due()
        return len(token_ids)
