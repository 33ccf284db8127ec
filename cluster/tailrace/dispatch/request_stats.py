"""A request's times and token counts, for metrics and the log, by the front end's own clock."""

import logging
import time
from dataclasses import dataclass

from tailrace.inputs.request import Request
from tailrace.outputs import RequestMetrics
from tailrace.telemetry.histograms import Histogram
from tailrace.telemetry.metrics import EngineMetrics
from tailrace_workers.protocol.messages import BACKGROUND

logger = logging.getLogger("tailrace.requests")


@dataclass(slots=True)
class ChoiceStats:
    scheduled: float | None = None
    first_token: float | None = None
    last_token: float = 0.0
    tokens: int = 0
    finish_reason: str | None = None


class RequestStats:
    """It sees tokens as they leave the engine, so `stream_n` and slow readers do not affect it."""

    def __init__(self, request: Request) -> None:
        self.metrics: EngineMetrics | None = None
        """Those of the replica that has the request, or had it last."""
        self._request = request
        self.choices = [ChoiceStats() for _ in range(request.params.n)]
        self.is_timed = request.priority != BACKGROUND  # A batch job is slow on purpose.
        self._has_begun = False
        self._pause: tuple[Histogram, float] | None = None

    def on_scheduled(self, index: int, now: float) -> None:
        if self.choices[index].scheduled is None:
            self.choices[index].scheduled = max(now, self._request.arrival)

    def on_pause(self, pauses: Histogram, now: float) -> None:
        """A pause lasts from the last token that the client got to the next."""
        if self._pause is None:
            self._pause = pauses, max(choice.last_token for choice in self.choices) or now

    def on_tokens(self, index: int, tokens: int, cached_tokens: int, now: float) -> None:
        choice, metrics = self.choices[index], self.metrics
        assert metrics
        if choice.first_token is None:
            choice.first_token = now
            if self.is_timed:
                metrics.time_to_first_token.observe(now - self._request.arrival)
            if not self._has_begun:
                self._has_begun = True
                metrics.count_prompt(len(self._request.prompt_token_ids), cached_tokens)
        elif tokens and self.is_timed:
            # Those that come in one step share its time.
            metrics.inter_token_latency.observe((now - choice.last_token) / tokens, tokens)
        choice.last_token = now
        choice.tokens += tokens
        if self._pause:
            pauses, since = self._pause
            pauses.observe(now - since)
            self._pause = None

    def on_finish(self, index: int, reason: str, now: float) -> None:
        choice, metrics = self.choices[index], self.metrics
        arrival = self._request.arrival
        assert metrics
        choice.finish_reason = reason
        metrics.endings[reason].inc()
        metrics.request_prompt_tokens.observe(len(self._request.prompt_token_ids))
        metrics.request_generation_tokens.observe(choice.tokens)
        if not self.is_timed:
            return
        metrics.latency.observe(now - arrival)
        scheduled = choice.scheduled or choice.first_token or now
        metrics.queue_time.observe(scheduled - arrival)
        if choice.first_token is not None:
            decoding = choice.last_token - choice.first_token
            metrics.prefill_time.observe(choice.first_token - scheduled)
            metrics.decode_time.observe(decoding)
            metrics.time_per_output_token.observe(decoding / max(choice.tokens - 1, 1))

    def snapshot(self) -> RequestMetrics:
        arrival, choices = self._request.arrival, self.choices
        first_token = min((each.first_token for each in choices if each.first_token), default=0.0)
        return RequestMetrics(
            num_generation_tokens=sum(each.tokens for each in choices),
            arrival_time=time.time() - (time.monotonic() - arrival),
            queued_ts=arrival,
            scheduled_ts=min((each.scheduled for each in choices if each.scheduled), default=0.0),
            first_token_ts=first_token,
            last_token_ts=max(each.last_token for each in choices),
            first_token_latency=first_token - arrival if first_token else 0.0,
        )

    def close(self, reason: str, default_metrics: EngineMetrics) -> None:
        """End the choices that are still open, and with them the request."""
        self.metrics = self.metrics or default_metrics  # It may never have reached a replica.
        now = time.monotonic()
        for index, choice in enumerate(self.choices):
            if choice.finish_reason is None:
                self.on_finish(index, reason, now)
        counts = [choice.tokens for choice in self.choices]
        self.metrics.longest_choice.observe(max(counts))
        if logger.isEnabledFor(logging.DEBUG):
            fields = {
                "request_id": self._request.request_id,
                "finish_reasons": [choice.finish_reason for choice in self.choices],
                "prompt_tokens": len(self._request.prompt_token_ids),
                "completion_tokens": sum(counts),
                "seconds": round(now - self._request.arrival, 4),
            }
            logger.debug("Finished request %r.", self._request.request_id, extra=fields)
