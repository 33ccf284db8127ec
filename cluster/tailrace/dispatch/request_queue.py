"""The router's queue: requests that no replica has room for yet."""

import heapq
from collections.abc import Container, Iterator

from tailrace.dispatch.request_state import RequestState


class RequestQueue:
    """By priority, then by age. Those of each adapter can be passed over together."""

    def __init__(self) -> None:
        self._members: set[RequestState] = set()
        # By adapter. They may also hold requests that have left.
        self._heaps: dict[str | None, list[RequestState]] = {}
        self._stale = 0
        self.live = 0
        """How many are not of batch jobs."""

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[RequestState]:
        return iter(self._members)

    def add(self, state: RequestState) -> None:
        self._members.add(state)
        if state.is_live:
            self.live += 1
        self._push(state)

    def first(self, except_adapters: Container[str | None] = ()) -> RequestState | None:
        for heap in self._heaps.values():
            while heap and heap[0] not in self._members:
                heapq.heappop(heap)
        heaps = (heap for adapter, heap in self._heaps.items() if adapter not in except_adapters)
        return min((heap[0] for heap in heaps if heap), default=None)

    def discard(self, state: RequestState) -> None:
        if state in self._members:
            self._members.remove(state)
            if state.is_live:
                self.live -= 1
            self._stale += 1
            if self._stale > len(self._members):
                self._heaps, self._stale = {}, 0
                for member in self._members:
                    self._push(member)

    def _push(self, state: RequestState) -> None:
        heapq.heappush(self._heaps.setdefault(state.adapter_digest, []), state)
