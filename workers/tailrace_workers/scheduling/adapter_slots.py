"""Which adapter is in which of the `max_loras` slots, and the sequences that wait for one.

A sequence is held here until its adapter is loaded, so it delays no other. It then joins the
waiting queue, and is a user of that slot until it ends and no step in flight has it.

Held adapters claim slots in the order of their first sequences. A claimed slot takes no new user
that comes after its claimant, so it empties. Whenever a slot takes the first held sequence of its
adapter, it takes all of that priority, or else requests for alternating adapters would run one at a
time. So a sequence is overtaken only by a bounded number of its priority.
"""

import heapq
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field

from tailrace_workers.protocol.messages import Adapter
from tailrace_workers.scheduling.plan import AdapterLoad
from tailrace_workers.scheduling.sequence import Sequence
from tailrace_workers.scheduling.waiting_queue import WaitingQueue


@dataclass(eq=False)
class _Slot:
    index: int
    adapter: Adapter | None = None
    is_loading: bool = False
    users: dict[int, set[Sequence]] = field(default_factory=dict)
    """By priority, with no empty set."""
    last_used: int = -1
    claimed_since: float = math.inf

    def eviction_order(self, priority: int) -> tuple[bool, bool, float, int, int]:
        """The lowest is the best for a claimant. One that has begun to empty stays the best."""
        must_wait = any(each <= priority for each in self.users)
        if not self.users:
            return must_wait, False, 0, 0, self.last_used
        users = sum(map(len, self.users.values()))
        return must_wait, True, self.claimed_since, users, self.last_used


@dataclass
class Assignment:
    """What the scheduler must do for the slots."""

    loads: list[AdapterLoad] = field(default_factory=list)
    ready: list[Sequence] = field(default_factory=list)
    """They have become users, and may wait to run."""
    displaced: list[Sequence] = field(default_factory=list)
    """A more urgent sequence needs their slot. Each must stop, and then be held again."""


class AdapterSlots:
    """Its length counts the sequences that it holds."""

    def __init__(self, count: int) -> None:
        self._slots = [_Slot(index) for index in range(count)]
        self._queues: defaultdict[str, WaitingQueue] = defaultdict(WaitingQueue)  # By digest.
        self._held: dict[int, Sequence] = {}
        self._clock = itertools.count()
        self.has_changed = False
        """Whether `assign` may have something to do."""

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._held

    def hold(self, sequence: Sequence) -> None:
        assert sequence.adapter
        self.release(sequence)
        self._held[sequence.id] = sequence
        self._queues[sequence.adapter.digest].add(sequence)
        self.has_changed = True

    def discard(self, sequence_id: int) -> None:
        """If it is held."""
        if sequence := self._held.pop(sequence_id, None):
            assert sequence.adapter
            queue = self._queues[sequence.adapter.digest]
            queue.discard(sequence_id)
            if not queue:
                del self._queues[sequence.adapter.digest]
            self.has_changed = True

    def release(self, sequence: Sequence) -> None:
        """If it is a user. No step in flight may have it."""
        if sequence.adapter_slot is None:
            return
        slot, sequence.adapter_slot = self._slots[sequence.adapter_slot], None
        slot.users[sequence.priority].remove(sequence)
        slot.last_used = next(self._clock)
        if not slot.users[sequence.priority]:
            del slot.users[sequence.priority]
            self.has_changed = True

    def finish_load(self, index: int, has_failed: bool) -> list[int]:
        """Returns the sequences that cannot run. Any with a copy elsewhere will load that."""
        slot = self._slots[index]
        slot.is_loading, slot.last_used = False, next(self._clock)
        self.has_changed = True
        if not has_failed:
            return []
        failed = [each.id for each in self._held.values() if each.adapter == slot.adapter]
        slot.adapter, slot.last_used = None, -1
        return failed

    def assign(self) -> Assignment:
        assignment = Assignment()
        by_digest = {slot.adapter.digest: slot for slot in self._slots if slot.adapter}
        unclaimed = [slot for slot in self._slots if not slot.is_loading]
        order = [(self._first(digest).priority_key, digest) for digest in self._queues]
        heapq.heapify(order)
        while order and unclaimed:
            _, digest = heapq.heappop(order)
            if digest not in by_digest:
                unclaimed.remove(self._claim(self._first(digest), unclaimed, assignment))
            elif by_digest[digest] in unclaimed:
                assignment.ready += self._take_most_urgent(digest, by_digest[digest])
                if digest in self._queues:
                    heapq.heappush(order, (self._first(digest).priority_key, digest))
        for slot in unclaimed:
            slot.claimed_since = math.inf
        # An adapter that has just been evicted may have held sequences, which can now claim.
        self.has_changed = bool(assignment.loads)
        return assignment

    def _first(self, digest: str) -> Sequence:
        first = self._queues[digest].first()
        assert first
        return first

    def _claim(self, claimant: Sequence, unclaimed: list[_Slot], assignment: Assignment) -> _Slot:
        assert claimant.adapter
        slot = min(unclaimed, key=lambda each: each.eviction_order(claimant.priority))
        if slot.users:
            slot.claimed_since = min(slot.claimed_since, next(self._clock))
            if min(slot.users) > claimant.priority:
                assignment.displaced += itertools.chain(*slot.users.values())
        else:
            slot.adapter, slot.is_loading, slot.claimed_since = claimant.adapter, True, math.inf
            assignment.loads.append(AdapterLoad(slot.index, claimant.adapter))
        return slot

    def _take_most_urgent(self, digest: str, slot: _Slot) -> list[Sequence]:
        priority, taken = self._first(digest).priority, []
        while digest in self._queues and (sequence := self._first(digest)).priority == priority:
            self.discard(sequence.id)
            sequence.adapter_slot = slot.index
            taken.append(sequence)
        slot.users.setdefault(priority, set()).update(taken)
        return taken
