"""Divides the cache's memory among its pools, alike on every rank."""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace

from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.scheduling.plan import PoolConfig, SchedulerConfig

logger = logging.getLogger(__name__)

_TYPICAL_TOKENS = 4096  # A guess at a request's length, which decides the pools' proportions.
_SNAPSHOTS_OF_ONE_REQUEST = 3  # The one that it starts from, its prompt's and its output's.
_MAX_BLOCKS = 2**31 - 2  # Block tables are int32.


class PoolSizes:
    """All sizes follow from the first pool's, so ranks with other layers can agree on a minimum."""

    def __init__(
        self, config: EngineConfig, scheduling: SchedulerConfig, block_bytes: Sequence[int]
    ) -> None:
        """`block_bytes` has this rank's for each pool: 0 if it has no layer of that kind."""
        self._config = config
        self._scheduling = scheduling
        self._block_bytes = block_bytes

    @property
    def least_bytes(self) -> int:
        blocks = self._config.num_gpu_blocks_override or 1
        return self._bytes(blocks, blocks)

    def divide(self, budget: int, min_over_ranks: Callable[[str, int], int]) -> SchedulerConfig:
        """Every rank calls this at once, with its own budget of at least `least_bytes`."""
        if override := self._config.num_gpu_blocks_override:
            return replace(self._scheduling, pools=self._pools(override, override))

        def largest(key: str, size: Callable[[int], int]) -> int:
            return min_over_ranks(key, bisect_right(range(_MAX_BLOCKS), budget, key=size) - 1)

        blocks = matched = largest("blocks", lambda count: self._bytes(count, count))
        first = self._scheduling.pools[0]
        needed = first.blocks_for(self._config.max_model_len, self._config.block_size)
        if blocks < needed and len(self._block_bytes) > 1:
            fewer = largest("matched blocks", lambda count: self._bytes(needed, count))
            if fewer >= 0:
                blocks, matched = needed, fewer
        return replace(self._scheduling, pools=self._pools(blocks, matched))

    def _bytes(self, blocks: int, matched: int) -> int:
        first, *later = self._pools(blocks, matched)
        sizes = [first.size, *(pool.size + 1 for pool in later)]  # A state for padding is large.
        return sum(size * each for size, each in zip(sizes, self._block_bytes, strict=True))

    def _pools(self, blocks: int, matched: int) -> tuple[PoolConfig, ...]:
        """The first has `blocks`. The others serve one prefill, and the requests in `matched`."""
        config = self._scheduling
        typical_tokens = min(_TYPICAL_TOKENS, self._config.max_model_len)
        requests = matched * config.block_size / typical_tokens
        # As many again, for shorter requests and cached prefixes.
        spare = min(requests, 2 * config.max_num_seqs)
        first, *later = config.pools
        pools = [replace(first, size=blocks)]
        for pool in later:
            if pool.holds_states:
                snapshots = _SNAPSHOTS_OF_ONE_REQUEST if config.prefix_caching else 0
                size = math.ceil(1 + requests + spare) + snapshots
            else:
                each = pool.blocks_for(self._config.max_model_len, config.block_size)
                # A prefill's chunks pass through the spare blocks: on a GPU they may take GiBs.
                in_flight = max(config.stages, 2) * config.token_budget / config.block_size
                size = min(math.ceil((1 + requests) * each + max(spare * each, in_flight)), blocks)
            pools.append(replace(pool, size=size))
        return tuple(pools)


def log_capacity(scheduling: SchedulerConfig, max_model_len: int) -> None:
    block_size, pools = scheduling.block_size, scheduling.pools
    logger.info(
        "The KV cache holds %d tokens, for a concurrency of %.1f at %d tokens a request.",
        scheduling.cache_tokens,
        min(pool.size / pool.blocks_for(max_model_len, block_size) for pool in pools),
        max_model_len,
    )
    for pool in pools:
        if pool.holds_states:
            logger.info(
                "Recurrent layers have %d states, for up to %d running requests and for snapshots.",
                pool.size,
                scheduling.max_running,
            )
        elif pool.window:
            logger.info(
                "Layers with a window of %d hold %d tokens, of which a decode takes up to %d.",
                pool.window,
                pool.size * block_size,
                pool.blocks_for(max_model_len, block_size) * block_size,
            )
    if (max_length := scheduling.longest_sequence(max_model_len)) < max_model_len:
        logger.warning(
            "Requests are limited to %d tokens. To serve longer ones, raise "
            "kv_cache_memory_bytes or, on a GPU, gpu_memory_utilization.",
            max_length,
        )
    elif len(pools) > 1 and pools[0].size == pools[0].blocks_for(max_model_len, block_size):
        logger.warning(
            "The cache's memory went first to one request of max_model_len. "
            "To run more requests at once, lower max_model_len."
        )
