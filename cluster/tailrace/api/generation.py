"""A validated body with its engine requests, and those requests while they run."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from tailrace.api.pacing import Pacer
from tailrace.api.streaming import EventStream
from tailrace.config.checkpoint import Checkpoint
from tailrace.config.lora_modules import NamedAdapter
from tailrace.frontend.core import FrontEnd
from tailrace.frontend.served_models import ServedModels
from tailrace.inputs.chat import Chat
from tailrace.inputs.pooling import PoolingProcessor
from tailrace.inputs.processor import InputProcessor, Prompt
from tailrace.inputs.request import Request
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.params import SamplingParams, StreamingParams
from tailrace.streaming.collector import Collector

Json = dict[str, Any]

_ABORTS_PER_TURN = 32


class Reply(Protocol):
    """Renders a generation's outputs in one API's form. Either `whole` or `stream` is called."""

    is_streamed: bool
    keep_alive: bytes
    """What a silent stream gets."""

    async def whole(self, collectors: list[Collector]) -> Json:
        """It may hold `msgspec.Raw`, so only msgspec can write it."""

    async def stream(self, collectors: list[Collector], stream: EventStream) -> None:
        """Sends all but the last events."""

    def last_events(self, error: BaseException | None) -> bytes:
        """What ends a stream, after `stream` has returned or raised `error`."""


class WholeReply(NamedTuple):
    """For a call that cannot be streamed."""

    whole: Callable[[list[Collector]], Awaitable[Json]]


class RequestBuilder(Protocol):
    """Builds engine requests: the part of a front end that needs no engine."""

    checkpoint: Checkpoint
    tokenizer: Tokenizer
    models: ServedModels
    processor: InputProcessor
    pooling: PoolingProcessor

    async def prepare(
        self,
        request_id: str,
        prompt: Prompt | Chat,
        params: SamplingParams | None,
        streaming: StreamingParams | None = None,
        *,
        shorten_output: bool,
        priority: int,
        adapter: NamedAdapter | None,
    ) -> Request: ...


class Generation(NamedTuple):
    """A validated body, with an engine request for each of its prompts."""

    requests: list[Request]
    reply: Reply | WholeReply


@contextlib.asynccontextmanager
async def started(
    front_end: FrontEnd, generation: Generation, priority: int | None = None
) -> AsyncIterator[list[Collector]]:
    """Starts the requests. On exit, it aborts those that still run."""
    collectors: list[Collector] = []
    pacer = Pacer()
    try:
        for request in generation.requests:
            await pacer.pause_if_due()
            if priority is not None:
                request = dataclasses.replace(request, priority=priority)
            collectors.append(front_end.start(request))
            collectors[-1].leave_logprobs_packed()
        yield collectors
    finally:
        _abort(front_end, collectors)


def _abort(front_end: FrontEnd, collectors: list[Collector]) -> None:
    """By callbacks, which no cancellation can cut short."""
    for collector in collectors[:_ABORTS_PER_TURN]:
        front_end.abort(collector)
    if rest := collectors[_ABORTS_PER_TURN:]:
        asyncio.get_running_loop().call_soon(_abort, front_end, rest)
