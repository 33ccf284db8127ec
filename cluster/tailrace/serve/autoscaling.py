"""How many groups are wanted. Serve cannot see their load, so each router works it out."""

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Serve sends this module to its controller by value, with all that it imports.
    from ray.serve.config import AutoscalingContext

    from tailrace.dispatch.dispatcher import Dispatcher

WANTED_GROUPS = "wanted_groups"

_FULL_CACHE = 0.8
_QUEUED_PER_REPLICA = 4


def wanted_groups(dispatcher: "Dispatcher") -> float:
    """Enough for the cache in use, the running sequences and the queue, but not for batch jobs."""
    replicas = dispatcher.replicas.values()
    cache = 0.0
    running = 0.0
    for replica in replicas:
        live = min(replica.all_live, replica.all_running)
        cache += replica.stats.kv_cache_usage * live / max(replica.all_running, 1)
        running += live / replica.engine.max_num_seqs
    # A queue says that more groups are needed, but not how many.
    queued = dispatcher.queued_requests
    for_queue = len(replicas) * min(1 + queued / (_QUEUED_PER_REPLICA * max(len(replicas), 1)), 2)
    return max(cache / _FULL_CACHE, running, for_queue if queued else 0)


def policy(context: "AutoscalingContext") -> tuple[int, dict[str, Any]]:
    """Each replica passes the router's figure on, and Serve averages it over a few seconds."""
    reports = (context.aggregated_metrics or {}).get(WANTED_GROUPS)
    wanted = math.ceil(max(reports.values())) if reports else context.target_num_replicas
    return wanted, {}
