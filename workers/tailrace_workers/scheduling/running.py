"""The sequences that hold a `req_index` and KV cache blocks: admission, growth and preemption."""

import itertools
from bisect import insort
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from tailrace_workers.scheduling.adapter_slots import AdapterSlots
from tailrace_workers.scheduling.plan import SchedulerConfig, StepPlan
from tailrace_workers.scheduling.pools import CachePools, Hit
from tailrace_workers.scheduling.sequence import PriorityKey, Sequence
from tailrace_workers.scheduling.tables import Table
from tailrace_workers.scheduling.waiting_queue import WaitingQueue


class Room(Enum):
    """Whether a waiting sequence can run."""

    NOW = auto()
    NO = auto()
    AFTER_STEPS_IN_FLIGHT = auto()
    """The sequences that it may preempt are still in use."""


class _Prefill(NamedTuple):
    first_hash: bytes
    length: int
    checkpoints: list[int]


class RunningSequences:
    """A sequence only ever preempts those after it, from the last. They go back to `waiting`."""

    def __init__(
        self,
        config: SchedulerConfig,
        pools: CachePools,
        waiting: WaitingQueue,
        adapters: AdapterSlots,
    ) -> None:
        self._config = config
        self._pools = pools
        self._waiting = waiting
        self._adapters = adapters
        self._displaced: list[Sequence] = []
        self._free_req_indices = list(reversed(range(config.max_running)))
        self._prefills: dict[Sequence, _Prefill] = {}  # Those that are done are dropped when met.
        self.ordered: list[Sequence] = []
        """By priority key."""
        self.by_id: dict[int, Sequence] = {}
        """Also those that are displaced, until `hold_displaced`."""
        self.by_req_index: dict[int, Sequence] = {}
        """Also those that have ended, for as long as a step in flight uses them."""

    def after(self, key: PriorityKey) -> list[Sequence]:
        """Those that come after `key`, last first."""
        backwards = reversed(self.ordered)
        return list(itertools.takewhile(lambda each: each.priority_key > key, backwards))

    def admit(self, sequence: Sequence, after: PriorityKey, plan: StepPlan) -> Room:
        """Start a waiting sequence on its cached prefix, with blocks for all of its prefill.

        With fewer it might soon be preempted, and its work be lost. Only those `after` that key may
        be preempted for it, and only if that will be enough.
        """
        if (retry := sequence.retry_at.get(after)) and retry[0].num_released < retry[1]:
            return Room.NO  # Without a look at its prefix, which may be long.
        if sequence.prompt.has_logprobs and self._awaits_prompt_logprobs(sequence):
            return Room.NO
        if not self._free_req_indices and not self._may_take_req_index(sequence, after):
            return Room.NO
        reusable = sequence.reusable_blocks if self._config.prefix_caching else 0
        hit = self._pools.find_cached_prefix(sequence.block_hash, reusable)
        if hit.boundary < reusable and self._is_being_computed(sequence, hit, reusable):
            return Room.NO
        checkpoints = self._pools.checkpoints(sequence, hit)
        tables = self._pools.acquire_cached_prefix(sequence, hit, checkpoints)
        if (room := self._allocate(sequence, tables, after, plan)) is not Room.NOW:
            return room

        self._waiting.discard(sequence.id)
        sequence.start(self._free_req_indices.pop(), tables, hit.boundary)
        self.by_req_index[sequence.req_index] = sequence
        self.by_id[sequence.id] = sequence
        if self._config.prefix_caching and sequence.length >= self._config.block_size:
            self._prefills[sequence] = _Prefill(
                sequence.block_hash(0), sequence.length, checkpoints
            )
        insort(self.ordered, sequence, key=attrgetter("priority_key"))
        plan.new_requests.append(sequence.as_new_request())
        return Room.NOW

    def grow(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Give a running sequence blocks for at least a token. The first can: it fits alone."""
        if sequence.capacity >= sequence.length:
            return True
        for table in sequence.tables:
            while table.needed_to_advance(sequence.computed) > table.pool.free:
                if sequence.steps_in_flight and not sequence.is_decoding:
                    return False  # Its own chunks are about to leave blocks behind their window.
                if not self._preempt_last(plan) or sequence.id not in self.by_id:
                    return False
            table.grow(sequence.computed, sequence.length)
        sequence.update_capacity()
        return True

    def end(self, sequence_id: int) -> None:
        if sequence := self.by_id.pop(sequence_id, None):
            (self._displaced if sequence in self._displaced else self.ordered).remove(sequence)
            sequence.has_ended = True
            sequence.decode_until = 0
            self.free_unless_in_flight(sequence)

    def free_unless_in_flight(self, sequence: Sequence) -> None:
        if not sequence.steps_in_flight:
            _release(sequence.tables)
            sequence.tables = []
            self._prefills.pop(sequence, None)
            del self.by_req_index[sequence.req_index]
            self._free_req_indices.append(sequence.req_index)
            if sequence.has_ended:
                self._adapters.release(sequence)

    def displace(self, sequence: Sequence) -> None:
        """Its adapter must leave its slot, so no further plan has it."""
        if not sequence.has_ended and sequence not in self._displaced:
            self.ordered.remove(sequence)
            self._displaced.append(sequence)

    def hold_displaced(self) -> int:
        """Preempts those whose steps have ended, and counts them."""
        idle = [each for each in self._displaced if not each.steps_in_flight]
        for sequence in idle:
            self._displaced.remove(sequence)
            self._stop(sequence)
            self._adapters.hold(sequence)
        return len(idle)

    def _allocate(
        self, sequence: Sequence, tables: list[Table], after: PriorityKey, plan: StepPlan
    ) -> Room:
        """Free a `req_index`, and give `tables` what they need to start, or else release them."""
        needs = [(table, table.needed_to_start(sequence.length)) for table in tables]
        for index, (table, needed) in enumerate(needs):
            pool = table.pool
            if (missing := needed - pool.free) > 0:
                missing -= pool.freed_by(each.tables[index].blocks for each in self.after(after))
            if missing > 0:
                _release(tables)
                sequence.retry_at[after] = pool, pool.num_released + missing
                return Room.NO
        for table, needed in needs:
            while not self._free_req_indices or needed > table.pool.free:
                if not self._preempt_last(plan):
                    _release(tables)
                    return Room.AFTER_STEPS_IN_FLIGHT
        for table, needed in needs:
            table.blocks += table.pool.allocate(needed)
        return Room.NOW

    def _may_take_req_index(self, sequence: Sequence, after: PriorityKey) -> bool:
        """The stream of a short prompt that overtook it is cut only so that the first advances."""
        preemptible = self.after(after)
        if not preemptible:
            return False
        return preemptible[0].priority > sequence.priority or len(preemptible) == len(self.ordered)

    def _awaits_prompt_logprobs(self, sequence: Sequence) -> bool:
        """A request's first output has them all, so no choice overtakes the one that gets them."""
        return any(
            other.sampling.prompt_logprobs is not None
            and other.length == other.prompt_length
            and other.priority_key < sequence.priority_key
            for other in self.ordered
            if other.prompt is sequence.prompt
        )

    def _is_being_computed(self, sequence: Sequence, hit: Hit, reusable: int) -> bool:
        """Whether an earlier prefill is about to lengthen the hit, so that waiting saves work."""
        size, first_hash = self._config.block_size, sequence.block_hash(0)
        for other, prefill in list(self._prefills.items()):
            if other.committed >= prefill.length or other.has_ended:
                del self._prefills[other]
            elif prefill.first_hash == first_hash and other.priority_key < sequence.priority_key:
                coming = [
                    boundary
                    for boundary in prefill.checkpoints
                    if hit.boundary < boundary <= hit.shared and other.committed <= boundary * size
                ]
                next_end = (hit.shared + 1) * size
                is_due = other.committed < next_end <= min(other.computed + size, prefill.length)
                if is_due and hit.shared < reusable:
                    coming.append(hit.shared + 1)
                if coming and other.block_hash(coming[0] - 1) == sequence.block_hash(coming[0] - 1):
                    return True
        return False

    def _preempt_last(self, plan: StepPlan) -> bool:
        """False while steps in flight hold what it would free, or are about to free something."""
        has_ended_in_flight = len(self.by_req_index) > len(self.ordered)
        if has_ended_in_flight or self.ordered[-1].steps_in_flight:
            return False
        sequence = self.ordered.pop()
        self._stop(sequence)
        self._waiting.add(sequence)
        plan.preemptions += 1
        return True

    def _stop(self, sequence: Sequence) -> None:
        del self.by_id[sequence.id]
        self.free_unless_in_flight(sequence)
        cached = sequence.committed if self._config.prefix_caching else 0
        sequence.computed = cached - cached % self._config.block_size


def _release(tables: list[Table]) -> None:
    for table in tables:
        table.pool.release(table.blocks)
