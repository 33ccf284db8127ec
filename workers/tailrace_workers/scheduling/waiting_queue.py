"""The sequences that wait to run."""

import heapq
from collections.abc import Callable

from tailrace_workers.scheduling.sequence import Sequence

_Key = tuple[int, ...]


class WaitingQueue:
    def __init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._by_arrival = _LazyHeap(self._sequences, lambda each: each.priority_key)
        self._by_size = _LazyHeap(self._sequences, lambda each: each.size_key)

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, sequence_id: int) -> bool:
        return sequence_id in self._sequences

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.id] = sequence
        sequence.prompt.num_waiting += 1
        self._by_arrival.push(sequence)
        self._by_size.push(sequence)

    def discard(self, sequence_id: int) -> Sequence | None:
        if sequence := self._sequences.pop(sequence_id, None):
            sequence.prompt.num_waiting -= 1
            self._by_arrival.compact()
            self._by_size.compact()
        return sequence

    def first(self) -> Sequence | None:
        return self._by_arrival.top()

    def shortest(self) -> Sequence | None:
        """Of those with the most urgent priority, the one with the fewest tokens to compute."""
        return self._by_size.top()


class _LazyHeap:
    """An order over `sequences`. The entries of those that have left it are dropped when met."""

    def __init__(self, sequences: dict[int, Sequence], key: Callable[[Sequence], _Key]) -> None:
        self._sequences = sequences
        self._key = key
        self._heap: list[tuple[_Key, int]] = []

    def push(self, sequence: Sequence) -> None:
        heapq.heappush(self._heap, (self._key(sequence), sequence.id))

    def compact(self) -> None:
        if len(self._heap) > 2 * len(self._sequences):
            self._heap = [(self._key(each), each.id) for each in self._sequences.values()]
            heapq.heapify(self._heap)

    def top(self) -> Sequence | None:
        while self._heap:
            key, sequence_id = self._heap[0]
            sequence = self._sequences.get(sequence_id)
            if sequence and self._key(sequence) == key:
                return sequence
            heapq.heappop(self._heap)
        return None
