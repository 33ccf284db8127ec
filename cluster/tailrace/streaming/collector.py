"""A request's outputs. Every mode is a way of moving one cursor over each choice's log."""

import asyncio
from collections.abc import Callable
from typing import Self

import msgspec

from tailrace.inputs.request import Request
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.outputs import CompletionOutput, RequestOutput
from tailrace.params import RequestOutputKind
from tailrace.streaming.choice_log import MAX_UNDECODED_TOKENS, ChoiceLog
from tailrace.streaming.logprobs_log import LogprobsLog
from tailrace_workers.protocol.messages import SequenceOutput

_POSITIONS_PER_TURN = 512
_MAX_TEXT_TOKENS = 256


class _Cursor(msgspec.Struct, frozen=True):
    """How much of a log the reader has been given."""

    tokens: int = 0
    pieces: int = 0
    cumulative_logprob: float = 0.0
    at_end: bool = False


class Collector:
    """Writing never waits for the reader, who gets all that is due whenever it asks."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, count_chunk: Callable[[int], None]
    ) -> None:
        self.request = request
        self._count_chunk = count_chunk
        self.logs = [ChoiceLog(tokenizer, request) for _ in range(request.params.n)]
        self._tokenizer = tokenizer
        # Copies of what every token needs, which would else be a few cache misses away.
        self._is_delta = request.params.output_kind is RequestOutputKind.DELTA
        self._is_streamed = request.params.output_kind is not RequestOutputKind.FINAL_ONLY
        self._stream_n = request.streaming.stream_n
        self._max_delay_ms = request.streaming.max_delay_ms
        has_delay = self._max_delay_ms is not None
        self._tokens_until_check = 1 if has_delay else min(self._stream_n, MAX_UNDECODED_TOKENS)
        self._cursors = [_Cursor()] * len(self.logs)
        self._open_choices = len(self.logs)
        self.prompt_logprobs = LogprobsLog()
        """From the prompt's second token on."""
        self._gives_logprobs = request.params.logprobs is not None
        self._gives_prompt_logprobs = request.params.prompt_logprobs is not None
        self.cached_tokens = 0
        self.pooled = b""
        """A pooling model's vector, in float32."""
        self._due: set[int] = set()
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._waiter: asyncio.Future[None] | None = None
        self._error: Exception | None = None
        self._is_first_output = True

    @property
    def ended(self) -> bool:
        """Nothing more will be written, though the reader may still have outputs to take."""
        return self._open_choices == 0 or self._error is not None

    def leave_logprobs_packed(self) -> None:
        """Outputs will have none. The reader takes them from the logs, which is far cheaper."""
        self._gives_logprobs = self._gives_prompt_logprobs = False

    def write(self, index: int, output: SequenceOutput) -> None:
        if index == 0 and not self.logs[0].token_ids:
            self.cached_tokens, self.pooled = output.cached_tokens, output.pooled
        for logprobs in output.prompt_logprobs:
            token_id = self.request.prompt_token_ids[1 + len(self.prompt_logprobs)]
            self.prompt_logprobs.append(token_id, logprobs)
        self.logs[index].extend(output)
        self._check_due(index)

    def append(self, index: int, token_id: int) -> None:
        """A quick `write`, for a token that is neither first nor last in a plain log."""
        log = self.logs[index]
        log.token_ids.append(token_id)
        if len(log.token_ids) >= log.check_at:
            log.decode_if_behind()
            self._check_due(index)

    def replay(self, output: SequenceOutput) -> None:
        """Before it is dispatched: a chunk that its only choice had elsewhere, which is due."""
        self.write(0, output)
        self._release(0)

    def restart_prompt_logprobs(self) -> None:
        """An engine that resumes the request sends them from the prompt's beginning."""
        self.prompt_logprobs = LogprobsLog()

    def abort(self) -> None:
        for index, log in enumerate(self.logs):
            if log.finish_reason is None:
                log.close("abort")
                self._check_due(index)

    def fail(self, error: Exception) -> None:
        """The reader gets the tokens that still wait in a stream, and then the error."""
        self._error = error
        if self._is_streamed:
            for index, log in enumerate(self.logs):
                if len(log.token_ids) > self._cursors[index].tokens:
                    self._release(index)
        self._wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        while not self._due:
            if self._error is not None:
                raise self._error
            if self.ended:
                raise StopAsyncIteration
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._gives_logprobs or self._gives_prompt_logprobs:
            while not self._unpack_some_logprobs():
                await asyncio.sleep(0)
        return self._take()

    def take_text(self) -> str | None:
        """A quick read for the stream of one choice, once `when_due` is done: only the new text.

        None if the next output has more to say, so that it must be read whole.
        """
        log, start = self.logs[0], self._cursors[0]
        is_long = len(log.token_ids) - start.tokens > _MAX_TEXT_TOKENS
        if self._is_first_output or log.finish_reason or is_long or not self._due:
            return None
        self._due.clear()
        self._advance(0)
        return "".join(log.pieces[start.pieces :])

    def when_due(self) -> asyncio.Future[None]:
        """Done once the next read will not wait for the engine."""
        self._waiter = asyncio.get_running_loop().create_future()
        if self._due or self.ended:
            self._wake()
        return self._waiter

    def _unpack_some_logprobs(self) -> bool:
        """Returns whether none are left. A long prompt's would hold up the event loop."""
        budget = _POSITIONS_PER_TURN
        for log in (self.prompt_logprobs, *(choice.logprobs for choice in self.logs)):
            budget -= log.unpack(self._tokenizer, budget)
        return budget > 0

    def _check_due(self, index: int) -> None:
        """Decide whether a choice's new tokens are due now, later, or only at the end."""
        log, sent = self.logs[index], self._cursors[index].tokens
        waiting = len(log.token_ids) - sent
        if log.finish_reason:
            self._open_choices -= 1
        log.check_at = len(log.token_ids) + MAX_UNDECODED_TOKENS
        if not self._is_streamed:
            if self.ended:
                self._due.update(range(len(self.logs)))
                self._wake()
        elif log.finish_reason or waiting >= (self._stream_n if sent else 1):
            self._release(index)
        else:
            log.check_at = min(log.check_at, sent + self._stream_n) if waiting else 0
            if waiting and self._max_delay_ms is not None and index not in self._timers:
                loop, delay = asyncio.get_running_loop(), self._max_delay_ms / 1000
                self._timers[index] = loop.call_later(delay, self._release, index)

    def _release(self, index: int) -> None:
        if self._timers:
            self._stop_timer(index)
        self._due.add(index)
        self._wake()

    def _stop_timer(self, index: int) -> None:
        if timer := self._timers.pop(index, None):
            timer.cancel()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _take(self) -> RequestOutput:
        outputs = []
        for index in sorted(self._due):
            start = self._advance(index)
            if self._is_delta:
                outputs.append(self._read(index, start))
        self._due.clear()
        if not self._is_delta:
            outputs = [self._read(index, _Cursor()) for index in range(len(self.logs))]

        request = self.request
        with_prompt = self._is_first_output or not self._is_delta
        with_prompt_logprobs = with_prompt and self._gives_prompt_logprobs
        prompt_logprobs = self.prompt_logprobs.unpacked
        self._is_first_output = False
        return RequestOutput(
            request_id=request.request_id,
            prompt=request.prompt if with_prompt else None,
            prompt_token_ids=list(request.prompt_token_ids) if with_prompt else None,
            prompt_logprobs=[None, *prompt_logprobs] if with_prompt_logprobs else None,
            outputs=outputs,
            finished=self._open_choices == 0,
            num_cached_tokens=self.cached_tokens,
        )

    def _advance(self, index: int) -> _Cursor:
        """Move a choice's cursor to the end of its log, and return where it stood."""
        log, start = self.logs[index], self._cursors[index]
        log.decode_all()
        tokens, at_end = len(log.token_ids), log.finish_reason is not None
        self._cursors[index] = _Cursor(tokens, len(log.pieces), log.cumulative_logprob, at_end)
        if self._timers:
            self._stop_timer(index)
        if self._is_streamed:
            log.check_at = tokens + self._tokens_until_check if tokens else 0
            self._count_chunk(tokens - start.tokens)
        return start

    def _read(self, index: int, start: _Cursor) -> CompletionOutput:
        log, end = self.logs[index], self._cursors[index]
        has_logprobs = self._gives_logprobs
        return CompletionOutput(
            index=index,
            text="".join(log.pieces[start.pieces : end.pieces]),
            token_ids=log.token_ids[start.tokens : end.tokens],
            logprobs=log.logprobs.unpacked[start.tokens : end.tokens] if has_logprobs else None,
            cumulative_logprob=end.cumulative_logprob if has_logprobs else None,
            finish_reason=log.finish_reason if end.at_end else None,
            stop_reason=log.stop_reason if end.at_end else None,
        )
