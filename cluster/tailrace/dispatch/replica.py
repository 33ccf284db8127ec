"""What the router knows of one worker group, for as long as it is connected."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tailrace.dispatch.engine_client import EngineHandle
from tailrace.dispatch.request_state import RequestState
from tailrace.dispatch.request_stats import ChoiceStats
from tailrace.errors import InvalidRequestError
from tailrace.telemetry.metrics import EngineMetrics
from tailrace_workers.protocol.messages import (
    BACKGROUND,
    EngineCommands,
    PlainOutputs,
    SchedulerStats,
    SequenceOutput,
    StepOutputs,
)

logger = logging.getLogger(__name__)


class EndedRequest(NamedTuple):
    state: RequestState
    error: Exception | None = None


@dataclass(slots=True)
class _Sequence:
    state: RequestState
    choice: int
    stats: ChoiceStats
    is_plain: bool = False
    """Its next token needs only to be appended and counted."""


class Replica:
    """It stands for one connection, so no output of a group that it replaced can reach it."""

    def __init__(self, index: int, engine: EngineHandle, metrics: EngineMetrics) -> None:
        self.index = index
        """Its `id` in /status and its `engine` label. A replacement takes the same."""
        self.engine = engine
        self.status: Literal["ready", "draining"] = "ready"
        self.is_removed = asyncio.Event()
        self.stats = SchedulerStats()
        self.requests: set[RequestState] = set()
        self.live_sequences = 0
        self.unproven: set[RequestState] = set()
        """The requests that have not yet run long enough to show that they do no harm."""
        self.suspects: set[RequestState] = set()
        """Those of them that may have brought other replicas down."""
        self.is_in_doubt = False
        """Another replica was lost, and this one has not been heard from since."""
        self._metrics = metrics
        # Engines see only these numbers, so callers' ids cannot collide there.
        self._sequence_ids = itertools.count(engine.first_sequence_id)
        self._choices: dict[int, _Sequence] = {}  # By sequence id.
        self._queued: set[RequestState] = set()
        self._queued_by_kind: Counter[tuple[int, str | None]] = Counter()  # Priority and adapter.

    @property
    def waiting(self) -> int:
        """Live sequences in the engine's queue or on their way to it. They run before others."""
        return max(self.live_sequences - self.stats.running, 0)

    @property
    def all_running(self) -> int:
        """With the sequences of other routers, as is `all_live`."""
        return self.stats.running + self.stats.others_running

    @property
    def all_live(self) -> int:
        return self.live_sequences + self.stats.others_live

    def begun(self) -> set[RequestState]:
        """The requests that the engine has admitted."""
        return self.requests - self._queued

    @property
    def queued_live(self) -> int:
        """The live requests that have not begun here."""
        return sum(n for (priority, _), n in self._queued_by_kind.items() if priority < BACKGROUND)

    def queued_before(self, state: RequestState) -> int:
        """Those that it would have to wait for. Other adapters' may be waiting only for a slot."""
        return sum(
            count
            for (priority, adapter), count in self._queued_by_kind.items()
            if priority <= state.request.priority and adapter == state.adapter_digest
        )

    def add(self, state: RequestState) -> None:
        request = state.engine_request(self._sequence_ids, self.engine.max_length)
        self.engine.send(EngineCommands(add_requests=[request], aborts=[]))
        for sequence_id, choice in request.choices.items():
            self._choices[sequence_id] = _Sequence(
                state, choice.choice_index, state.stats.choices[choice.choice_index]
            )
            state.sequence_ids.append(sequence_id)
        state.replica_index = self.index
        state.stats.metrics = self._metrics
        self.requests.add(state)
        if state.is_live:
            self.live_sequences += len(request.choices)
        if not state.is_proven:
            self.unproven.add(state)
        if state.is_suspect:
            self.suspects.add(state)
        self._queued.add(state)
        self._queued_by_kind[state.request.priority, state.adapter_digest] += 1

    def remove(self, state: RequestState) -> None:
        """Forget a request, and have the engine drop what is left of it."""
        if sequence_ids := list(state.sequence_ids):
            self.engine.send(EngineCommands(add_requests=[], aborts=sequence_ids))
        for sequence_id in sequence_ids:
            self._remove_sequence(state, sequence_id)
        self._dequeue(state)
        self.requests.remove(state)
        state.replica_index = None
        self.unproven.discard(state)
        self.suspects.discard(state)

    def process_outputs(self, step: StepOutputs) -> list[EndedRequest]:
        """Write a step's tokens to their collectors. Requests that end are removed and returned."""
        now = time.monotonic()
        self.stats = step.stats
        self.is_in_doubt = False
        for sequence_id in step.admitted:
            if sequence := self._choices.get(sequence_id):
                self._dequeue(sequence.state)
                sequence.state.cancel_deadline()
                sequence.state.stats.on_scheduled(sequence.choice, now - step.seconds)

        ended = []
        generated, others = self._append_plain(step.plain_outputs, now)
        for output in others + step.full_outputs:
            # An engine runs on for a step or two after a stop string or an abort.
            if not (sequence := self._choices.get(output.sequence_id)):
                continue
            state, choice = sequence.state, sequence.choice
            error = None
            if output.failure:
                error = _engine_error(state, output.failure)
            else:
                try:
                    generated += self._write(state, choice, output, now)
                    has_begun = sequence.stats.tokens > 0 and bool(output.token_ids)
                    sequence.is_plain = has_begun and state.collector.logs[choice].is_plain
                except Exception as raised:
                    logger.exception("Request %r failed.", state.request.request_id)
                    error = raised
            if error or not state.sequence_ids:
                self.remove(state)
                ended.append(EndedRequest(state, error))
        self._metrics.count_step(step, generated)
        return ended

    def _append_plain(self, outputs: PlainOutputs, now: float) -> tuple[int, list[SequenceOutput]]:
        """Most tokens pass through this loop. Returns its count, and the outputs that need more."""
        others, count, choices = [], 0, self._choices
        waits: dict[float, int] = {}  # By the time of the token before, which most share.
        for sequence_id, token_id in zip(*outputs, strict=True):
            sequence = choices.get(sequence_id)
            if sequence is None or not sequence.is_plain:
                others.append(SequenceOutput(sequence_id, [token_id]))
                continue
            state, stats = sequence.state, sequence.stats
            state.collector.append(sequence.choice, token_id)
            if state.stats.is_timed:
                waits[stats.last_token] = waits.get(stats.last_token, 0) + 1
            stats.last_token = now
            stats.tokens += 1
            count += 1
            if not state.is_proven:
                self._count_progress(state, 1)
        for before, tokens in waits.items():
            self._metrics.inter_token_latency.observe(now - before, tokens)
        return count, others

    def _count_progress(self, state: RequestState, tokens: int) -> None:
        state.count_progress(tokens)
        if state.is_proven:
            self.unproven.discard(state)
            self.suspects.discard(state)

    def _write(self, state: RequestState, choice: int, output: SequenceOutput, now: float) -> int:
        """Returns how many of the tokens were kept: a stop string drops those after it."""
        log = state.collector.logs[choice]
        before = len(log.token_ids)
        state.collector.write(choice, output)
        added = len(log.token_ids) - before
        if output.num_drafts:
            self._metrics.count_drafts(output.num_drafts, min(len(output.token_ids) - 1, added))
        if added or log.finish_reason:
            state.stats.on_tokens(choice, added, output.cached_tokens, now)
        if not state.is_proven:
            self._count_progress(state, added)
        if log.finish_reason:
            if not output.finish_reason:
                self.engine.send(EngineCommands(add_requests=[], aborts=[output.sequence_id]))
            self._remove_sequence(state, output.sequence_id)
            state.stats.on_finish(choice, log.finish_reason, now)
        return added

    def _remove_sequence(self, state: RequestState, sequence_id: int) -> None:
        del self._choices[sequence_id]
        state.sequence_ids.remove(sequence_id)
        if state.is_live:
            self.live_sequences -= 1

    def _dequeue(self, state: RequestState) -> None:
        if state in self._queued:
            self._queued.remove(state)
            kind = state.request.priority, state.adapter_digest
            self._queued_by_kind[kind] -= 1
            if not self._queued_by_kind[kind]:
                del self._queued_by_kind[kind]


def _engine_error(state: RequestState, failure: str) -> Exception:
    if (sampling := state.request.sampling).is_constrained:
        # A grammar can pass the router's check, and reach llguidance's limits only in mid-output.
        field = "allowed_token_ids" if sampling.allowed_token_ids else "bad_words"
        return InvalidRequestError(failure, "structured_outputs" if sampling.grammar else field)
    logger.error("The engine gave request %r up: %s.", state.request.request_id, failure)
    return RuntimeError(f"the engine gave this request up: {failure}")
