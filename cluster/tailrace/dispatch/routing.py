"""Chooses one of the replicas that have room for a request."""

import itertools
from collections import defaultdict

from tailrace.dispatch.prefixes import PrefixIndex, PrefixKeys
from tailrace.dispatch.replica import Replica
from tailrace.inputs.request import Request
from tailrace_workers.protocol.messages import BACKGROUND

_TOKENS_A_SEQUENCE = 64  # One more sequence in a replica costs about this much prefill.
_LOAD_FACTOR = 1.5
_LOAD_MARGIN = 8


class RoundRobin:
    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._last_turns: defaultdict[int, int] = defaultdict(int)

    def join(self, replica: Replica) -> None:
        """A replica has connected."""

    def choose(self, replicas: list[Replica], request: Request) -> Replica:
        replica = min(replicas, key=lambda replica: self._last_turns[replica.index])
        self._last_turns[replica.index] = next(self._turns)
        return replica


class PrefixRouting(RoundRobin):
    """Weighs the prefill that a replica would save against its load. Equals take turns."""

    def __init__(self, prefixes: PrefixIndex) -> None:
        super().__init__()
        self._prefixes = prefixes

    def join(self, replica: Replica) -> None:
        self._prefixes.join(replica.index, replica.engine.cache_tokens, replica.engine.engine_id)

    def choose(self, replicas: list[Replica], request: Request) -> Replica:
        digest = request.adapter.pinned.digest if request.adapter else None
        keys = PrefixKeys(request.prompt_token_ids, request.cache_salt, digest)
        loads = {replica: _load(replica, request) for replica in replicas}
        max_load = min(loads.values()) * _LOAD_FACTOR + _LOAD_MARGIN
        cached = self._prefixes.cached_tokens(keys, [replica.index for replica in loads])
        costs = {
            replica: load * _TOKENS_A_SEQUENCE - tokens
            for (replica, load), tokens in zip(loads.items(), cached, strict=True)
            if load <= max_load
        }
        least = min(costs.values())
        replica = super().choose(
            [replica for replica, cost in costs.items() if cost == least], request
        )
        self._prefixes.add(keys, replica.index)
        return replica


def _load(replica: Replica, request: Request) -> int:
    """Batch jobs make way for live requests, so only other batch requests feel them."""
    if request.priority == BACKGROUND:
        return len(replica.requests) + replica.stats.others_live
    return replica.all_live
