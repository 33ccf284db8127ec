"""The one record of a request in flight, whichever replica it is in."""

import asyncio
from collections.abc import Iterator

from tailrace.dispatch.request_stats import RequestStats
from tailrace.streaming.collector import Collector
from tailrace_workers.protocol.messages import BACKGROUND, AddChoices, Choice

_SUSPICIOUS_LOSSES = 2
_PROVING_TOKENS = 16  # A request that gets this far in a replica did not bring the last one down.


class RequestState:
    def __init__(self, collector: Collector, arrival: int) -> None:
        self.collector = collector
        self.request = collector.request
        self.stats = RequestStats(collector.request)
        self.priority_key = (self.request.priority, arrival)
        """Lower goes first."""
        self.adapter_digest = self.request.adapter.pinned.digest if self.request.adapter else None
        self.replica_index: int | None = None
        """None in the router's queue."""
        self.sequence_ids: list[int] = []
        """Those of its choices that its replica is still working on."""
        self.deadline: asyncio.TimerHandle | None = None
        self.losses = 0
        """The replicas that died while they had it, since it last made progress."""
        self.last_loss: int | None = None
        """The number of the last of them. Requests that were in that replica together share it."""
        self.is_proven = False
        """It has made progress since its last loss, so it is unlikely to cause the next."""
        self._tokens_to_prove = _PROVING_TOKENS * len(collector.logs)

    def __lt__(self, other: "RequestState") -> bool:
        return self.priority_key < other.priority_key

    @property
    def is_live(self) -> bool:
        """Somebody is waiting for it, unlike for a batch job's request."""
        return self.request.priority != BACKGROUND

    @property
    def is_suspect(self) -> bool:
        """It may be what brings replicas down."""
        return self.losses >= _SUSPICIOUS_LOSSES

    @property
    def max_length(self) -> int:
        """The tokens of a choice that runs to `max_tokens`, with the prompt."""
        return len(self.request.prompt_token_ids) + self.request.sampling.max_tokens

    @property
    def min_length(self) -> int:
        """A KV cache with fewer tokens cannot begin it."""
        return min(len(self.request.prompt_token_ids) + 1, self.max_length)

    @property
    def open_choices(self) -> list[int]:
        return [index for index, log in enumerate(self.collector.logs) if not log.finish_reason]

    def engine_request(self, sequence_ids: Iterator[int], engine_limit: int) -> AddChoices:
        """Each open choice carries its output so far, so that any replica can resume it.

        In a cache too small for `max_tokens`, a choice ends by length where the cache is full.
        """
        request, logs = self.request, self.collector.logs
        max_tokens = min(self.max_length, engine_limit) - len(request.prompt_token_ids)
        sampling = request.sampling._replace(max_tokens=max_tokens)
        # The first choice is the oldest, so its prompt logprobs precede every choice's tokens.
        if logs[0].token_ids or logs[0].finish_reason:
            sampling = sampling._replace(prompt_logprobs=None)
        else:
            self.collector.restart_prompt_logprobs()
        priority = request.priority
        if self.is_suspect and self.is_live:
            priority -= 1  # Suspects take turns, so each must not wait behind newer requests too.
        choices = {
            next(sequence_ids): Choice(index, logs[index].token_ids[:max_tokens])
            for index in self.open_choices
        }
        return AddChoices(
            choices=choices,
            prompt_token_ids=request.prompt_token_ids,
            sampling=sampling,
            priority=priority,
            cache_salt=request.cache_salt,
            adapter=request.adapter.pinned if request.adapter else None,
            second_segment=request.second_segment,
        )

    def count_loss(self, loss: int) -> None:
        self.last_loss = loss
        self.losses += 1
        self.is_proven = False
        self._tokens_to_prove = _PROVING_TOKENS * len(self.open_choices)

    def count_progress(self, tokens: int) -> None:
        self._tokens_to_prove -= tokens
        if self._tokens_to_prove <= 0:
            self.is_proven = True
            self.losses = 0

    def cancel_deadline(self) -> None:
        if self.deadline:
            self.deadline.cancel()
            self.deadline = None
