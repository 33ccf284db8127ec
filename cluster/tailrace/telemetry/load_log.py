"""A log line every few seconds while the server is busy."""

import asyncio
import logging
import operator
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Self

from prometheus_client.registry import Collector

_logger = logging.getLogger("tailrace.load")
_LINE = (
    "Prompt: %(prompt_tokens_per_s).1f tokens/s, "
    "generation: %(generation_tokens_per_s).1f tokens/s, "
    "running: %(running)d, waiting: %(waiting)d, "
    "KV cache: %(kv_cache_percent).1f%%, prefix hits: %(prefix_hit_percent).1f%%"
)
_SOURCES = {
    "prompt_tokens": "vllm:prompt_tokens_total",
    "generation_tokens": "vllm:generation_tokens_total",
    "prefix_queries": "vllm:prefix_cache_queries_total",
    "prefix_hits": "vllm:prefix_cache_hits_total",
    "running": "vllm:num_requests_running",
    "waiting": "vllm:num_requests_waiting",
    "kv_cache_usage": "vllm:kv_cache_usage_perc",
    "groups": "tailrace_healthy_groups",
}


class _Totals(NamedTuple):
    """Sums over all groups."""

    time: float
    prompt_tokens: float
    generation_tokens: float
    prefix_queries: float
    prefix_hits: float
    running: float
    waiting: float
    kv_cache_usage: float
    groups: float

    @classmethod
    def read(cls, registry: Collector) -> Self:
        sums: defaultdict[str, float] = defaultdict(float)
        for family in registry.collect():
            for sample in family.samples:
                sums[sample.name] += sample.value
        return cls(time.monotonic(), **{field: sums[name] for field, name in _SOURCES.items()})


async def log_load(read: Callable[[], Awaitable[Collector | None]], interval_s: float = 5) -> None:
    """Runs until it is cancelled. `read` gives None while another router writes the line."""
    before: _Totals | None = None
    hit_share = 0.0
    while True:
        registry = await read()
        now = await asyncio.to_thread(_Totals.read, registry) if registry else None
        change = _Totals(*map(operator.sub, now, before)) if now and before else None
        before = now
        if not (now and change):
            await asyncio.sleep(interval_s)
            continue
        if change.prefix_queries:  # Otherwise the last rate stands, as during one long stream.
            hit_share = change.prefix_hits / change.prefix_queries
        if now.running or now.waiting or change.prompt_tokens or change.generation_tokens:
            figures = {
                "prompt_tokens_per_s": round(change.prompt_tokens / change.time, 1),
                "generation_tokens_per_s": round(change.generation_tokens / change.time, 1),
                "running": int(now.running),
                "waiting": int(now.waiting),
                "kv_cache_percent": round(100 * now.kv_cache_usage / max(now.groups, 1), 1),
                "prefix_hit_percent": round(100 * hit_share, 1),
            }
            _logger.info(_LINE, figures, extra=figures)
        await asyncio.sleep(interval_s)
