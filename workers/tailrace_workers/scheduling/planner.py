"""Decides what one step computes.

A sequence's computed tokens catch up with its known tokens under one token budget. Chunked prefill,
decoding, prefix hits and recompute after preemption are all that one case. Running and waiting
sequences are served in one order, by priority key, with two exceptions. Prefills leave a token for
each later decode, and a long one lets later short ones have a share of the step.
"""

import math
import sys
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from tailrace_workers.scheduling.plan import ON_DEVICE, SchedulerConfig, StepPlan
from tailrace_workers.scheduling.running import Room, RunningSequences
from tailrace_workers.scheduling.sequence import PriorityKey, Sequence
from tailrace_workers.scheduling.waiting_queue import WaitingQueue

_BACKGROUND_DIVISOR = 4  # Beside live decodes, background work gets this much less of a step.
# A long prefill then takes 8/7 of its time. The rest, up to 1.25, is for the estimate's error.
_SHARE = 1 / 8
# The host's work on admitting a sequence grows with its length, even if all of it is cached.
_MAX_ADMITTED_TOKENS = 2**18


@dataclass(slots=True)
class _Budget:
    tokens: int
    work: float

    @property
    def is_spent(self) -> bool:
        return self.tokens <= 0 or self.work <= 0


class StepPlanner:
    """Makes one plan. Each `_schedule` method returns whether later sequences may still join it."""

    def __init__(
        self, config: SchedulerConfig, running: RunningSequences, waiting: WaitingQueue
    ) -> None:
        self._config = config
        self._running = running
        self._waiting = waiting
        self._plan = StepPlan()
        self._tokens_left = config.token_budget
        self._draft_indices = range(config.max_num_seqs, config.max_rows)
        # An equal part for each micro-batch, so that every stage has one to work on.
        batch_size = min(len(running.ordered) + len(waiting), config.max_running)
        self._sequences_left = math.ceil(batch_size / config.stages)
        self._prefill_budget: _Budget | None = None
        self._background_budget: _Budget | None = None
        self._has_live_prefill = False
        self._has_shared = False
        self._admitted_tokens = 0
        self._next_waiting = waiting.first()  # None once no more may be admitted.
        self._next_running = 0  # An index into `running.ordered`.
        self._skipped: set[Sequence] = set()  # Served out of turn, or about to be preempted.

    def plan(self) -> StepPlan:
        for sequence in self._candidates():
            # A long prefill is in every micro-batch, so that it keeps all stages busy.
            has_turn = self._sequences_left > 0 or self._is_long(sequence)
            if has_turn and not self._schedule(sequence):
                break
        return self._plan

    def _candidates(self) -> Iterator[Sequence]:
        """Running and waiting sequences by priority key, while the caller admits and preempts.

        Once the first that waits is passed over, no other is admitted.
        """
        running = self._running.ordered
        while self._tokens_left and (self._next_waiting or self._next_running < len(running)):
            waiting, index = self._next_waiting, self._next_running
            if waiting and (
                index == len(running) or waiting.priority_key < running[index].priority_key
            ):
                yield waiting
                if self._is_running(waiting):
                    self._next_running += 1
                else:
                    self._next_waiting = None
            elif passed := self._take_decodes():
                self._next_running += passed
            else:
                sequence = running[index]
                self._next_running += 1
                if self._is_ready(sequence) and sequence not in self._skipped:
                    yield sequence

    def _take_decodes(self) -> int:
        """A short cut for the next running sequences, while they are decodes that preempt nobody.

        Returns how many it has dealt with. Most of a step's sequences pass through its loop, so
        that calls nothing for most tokens.
        """
        running, first, skipped = self._running.ordered, self._next_running, self._skipped
        room = min(self._tokens_left, self._sequences_left)
        if room <= 0 or running[first].computed >= running[first].decode_until:
            return 0
        end = min(first + room, len(running))
        if waiting := self._next_waiting:
            key = attrgetter("priority_key")
            end = bisect_right(running, waiting.priority_key, first, end, key=key)
        decodes, block_size = self._plan.decodes, self._config.block_size
        req_indices, positions, tokens = decodes.req_indices, decodes.positions, decodes.token_ids
        is_pipeline, before, passed_over = self._config.stages > 1, len(req_indices), 0
        may_pass_over = is_pipeline or bool(skipped)
        for sequence in running[first:end]:
            position = sequence.computed
            if position >= sequence.decode_until:
                break
            is_known = position < sequence.num_known
            if may_pass_over and ((is_pipeline and not is_known) or sequence in skipped):
                passed_over += 1
                continue
            if position % block_size == 0 and not sequence.plan_next_block(decodes):
                break
            req_indices.append(sequence.req_index)
            positions.append(position)
            tokens.append(sequence.output_token_ids[-1] if is_known else ON_DEVICE)
            sequence.computed = sequence.length
            sequence.length += 1
        taken = len(req_indices) - before
        self._tokens_left -= taken
        self._sequences_left -= taken
        return taken + passed_over

    def _schedule(self, sequence: Sequence) -> bool:
        if sequence.is_background:
            return not self._has_live_prefill and self._schedule_background(sequence)
        if not (self._is_running(sequence) and sequence.is_decoding):
            return self._schedule_prefill(sequence)
        if not self._grow(sequence):
            return False
        self._add_chunk(sequence, 1, self._tokens_left)
        self._sequences_left -= 1
        return True

    def _schedule_background(self, sequence: Sequence) -> bool:
        if self._background_budget is None:
            divisor = _BACKGROUND_DIVISOR if self._plan.num_sequences else 1
            tokens = max(self._config.background_budget // divisor, 1)
            self._background_budget = self._budget(min(tokens, self._tokens_left))
        if (room := self._admit(sequence, after=sequence.priority_key)) is not Room.NOW:
            return room is Room.NO
        if not self._grow(sequence):
            return False
        self._fill(sequence, self._background_budget)
        self._sequences_left -= 1
        return not self._background_budget.is_spent

    def _schedule_prefill(self, sequence: Sequence) -> bool:
        if self._prefill_budget is None:
            reserved = self._tokens_for_decodes_after(sequence)
            self._prefill_budget = self._budget(max(self._tokens_left - reserved, 1))
        budget = self._prefill_budget
        budget.tokens = min(budget.tokens, self._tokens_left)
        if budget.is_spent:
            return True
        if (room := self._admit(sequence, after=sequence.priority_key)) is not Room.NOW:
            return room is Room.NO
        self._has_live_prefill = self._has_live_prefill or not sequence.is_decoding
        if not self._grow(sequence):
            return sequence.steps_in_flight > 0  # Or else the later ones must stop, and give way.
        if not self._has_shared and self._is_long(sequence):
            self._has_shared = True
            self._share(sequence, budget)
        else:
            self._sequences_left -= 1
        self._fill(sequence, budget)
        return True

    def _share(self, long: Sequence, budget: _Budget) -> None:
        """Give a part of `budget` to later prefills of `long`'s priority, shortest first.

        Later decodes count against the share. So a flood of short prompts stops being admitted
        when those that overtook `long` use all of it, and cannot slow `long` any further.
        """
        tokens = min(long.remaining, budget.tokens)
        work = min(self._work(long, tokens) / tokens * budget.tokens, budget.work)
        share = _Budget(int(budget.tokens * _SHARE), work * _SHARE)
        for decode in self._decodes_after(long):
            if decode.priority == long.priority:
                # Blocks first: a prefill that is in the plan could no longer be preempted for them.
                if not self._is_running(decode) or not self._grow(decode):
                    return
                share.work -= self._work(decode, 1)

        for sequence in self._short_prefills(long):
            if share.is_spent or not self._fitting(sequence, share):
                return
            last_peer = PriorityKey(long.priority, arrival=sys.maxsize)
            room = self._admit(sequence, after=last_peer)
            if room is Room.NOW and self._grow(sequence):
                self._skipped.add(sequence)
                tokens, work = self._fill(sequence, share)
                budget.tokens -= tokens
                budget.work -= work
            elif room is Room.AFTER_STEPS_IN_FLIGHT:
                self._skipped.update(self._running.after(last_peer))

    def _short_prefills(self, long: Sequence) -> Iterator[Sequence]:
        """Running and waiting ones by size, while the caller admits them."""
        running = [
            each
            for each in self._running.after(long.priority_key)
            if each.priority == long.priority and not each.is_decoding
        ]
        running.sort(key=attrgetter("size_key"), reverse=True)
        # One that could not finish first would gain nothing, and hold blocks meanwhile.
        max_work = self._request_work(long) * _SHARE / (1 - _SHARE)
        while self._next_waiting and (waiting := self._waiting.shortest()):
            is_short = self._work(waiting, waiting.remaining) <= max_work
            if waiting.priority != long.priority or not is_short:
                break
            while running and running[-1].size_key < waiting.size_key:
                yield running.pop()
            yield waiting
            if not self._is_running(waiting):
                break
        yield from reversed(running)

    def _admit(self, sequence: Sequence, after: PriorityKey) -> Room:
        """See that a sequence runs. Only those `after` that key may be preempted for it."""
        if self._is_running(sequence):
            return Room.NOW
        admitted_tokens = self._admitted_tokens + sequence.length
        if self._admitted_tokens and admitted_tokens > _MAX_ADMITTED_TOKENS:
            return Room.NO
        preemptions = self._plan.preemptions
        room = self._running.admit(sequence, after, self._plan)
        if room is Room.NOW:
            self._admitted_tokens = admitted_tokens
            self._next_waiting = self._waiting.first()
        elif self._plan.preemptions > preemptions:
            self._next_waiting = None
        return room

    def _grow(self, sequence: Sequence) -> bool:
        preemptions = self._plan.preemptions
        has_blocks = self._running.grow(sequence, self._plan)
        if self._plan.preemptions > preemptions:
            self._next_waiting = None  # There are too few blocks to admit any.
        return has_blocks

    def _fill(self, sequence: Sequence, budget: _Budget) -> tuple[int, float]:
        """Plan as many tokens as `budget` allows, but at least one. Returns them and their work."""
        tokens = min(sequence.remaining, sequence.capacity - sequence.computed, budget.tokens)
        if (work := self._work(sequence, tokens)) > budget.work:
            tokens = max(self._fitting(sequence, budget), 1)
            work = self._work(sequence, tokens)
        # What a cut chunk leaves is less than one of its tokens.
        budget.work = budget.work - work if tokens == sequence.remaining else 0
        tokens = self._add_chunk(sequence, tokens, budget.tokens)
        budget.tokens -= tokens
        return tokens, work

    def _add_chunk(self, sequence: Sequence, tokens: int, limit: int) -> int:
        """Returns its tokens, which with its drafts are at most `limit`."""
        # Drafts leave a token for every other running sequence.
        spare = min(self._tokens_left - len(self._running.ordered) + 1, limit) - tokens
        chunk = sequence.take_chunk(tokens, self._draft_indices[: max(spare, 0)])
        self._draft_indices = self._draft_indices[len(chunk.drafts) :]
        self._plan.chunks.append(chunk)
        self._tokens_left -= chunk.num_tokens
        return chunk.num_tokens

    def _budget(self, tokens: int) -> _Budget:
        return _Budget(tokens, tokens * self._config.cost.max_work_per_token)

    def _fitting(self, sequence: Sequence, budget: _Budget) -> int:
        counts = range(1, min(sequence.remaining, budget.tokens) + 1)
        return bisect_right(counts, budget.work, key=lambda tokens: self._work(sequence, tokens))

    def _work(self, sequence: Sequence, tokens: int) -> float:
        """Of a sequence's next `tokens`."""
        num_logits = tokens if sequence.pending_logprobs else int(tokens == sequence.remaining)
        return self._config.cost.work(sequence.computed, sequence.computed + tokens, num_logits)

    def _request_work(self, sequence: Sequence) -> float:
        """Of the rest of its prefill, and of the last block, which each waiting choice repeats."""
        own = self._work(sequence, sequence.remaining)
        if not sequence.prompt.num_waiting:
            return own
        last_block = (sequence.length - 1) // self._config.block_size * self._config.block_size
        for_each_choice = self._config.cost.work(last_block, sequence.length, num_logits=1)
        return own + sequence.prompt.num_waiting * for_each_choice

    def _is_long(self, sequence: Sequence) -> bool:
        """Whether it is a live prefill that needs more than a step."""
        if sequence.is_decoding or sequence.is_background:
            return False
        return self._request_work(sequence) > self._config.token_budget

    def _decodes_after(self, sequence: Sequence) -> list[Sequence]:
        """The live ones that this step can take, in order."""
        return [
            each
            for each in reversed(self._running.after(sequence.priority_key))
            if each.is_decoding and not each.is_background and self._is_ready(each)
        ]

    def _tokens_for_decodes_after(self, sequence: Sequence) -> int:
        """One for each, but the less urgent get no more than a share of the step."""
        decodes = self._decodes_after(sequence)
        peers = sum(1 for each in decodes if each.priority == sequence.priority)
        less_urgent = min(len(decodes) - peers, int(self._config.token_budget * _SHARE))
        return min(peers + less_urgent, max(self._sequences_left, 0))

    def _is_ready(self, sequence: Sequence) -> bool:
        # In a pipeline, a token reaches the first stage only through the host.
        if sequence.length == sequence.num_known:
            return True
        return self._config.stages == 1 and not (sequence.is_at_max_tokens or sequence.is_verifying)

    def _is_running(self, sequence: Sequence) -> bool:
        return sequence.id in self._running.by_id
