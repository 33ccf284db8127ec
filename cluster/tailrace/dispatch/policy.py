"""The dispatcher's settings."""

import math
from dataclasses import dataclass
from typing import Self

from tailrace.config.server_args import ServerArgs

_MAX_QUEUED_PER_REPLICA = 64  # Enough to fill any step.


@dataclass(frozen=True)
class Policy:
    """The defaults suit an embedded engine: one replica, which nobody replaces, and no limits."""

    routing: str = "round_robin"
    max_queued_per_replica: float = math.inf
    """Requests beyond it wait in the router, for whichever replica is free first."""
    max_queued_requests: int | None = None
    queue_timeout_s: float | None = None
    max_retries: int = 0
    restart_timeout_s: float = 0
    most_replicas: int = 1
    starts_on_demand: bool = False
    """With no replica, a request waits for one, which its waiting brings about."""

    @classmethod
    def for_cluster(cls, args: ServerArgs) -> Self:
        return cls(
            routing=args.routing if args.most_replicas > 1 else "round_robin",
            max_queued_per_replica=_MAX_QUEUED_PER_REPLICA,
            max_queued_requests=args.max_queued_requests,
            queue_timeout_s=args.queue_timeout_s,
            max_retries=args.max_retries,
            restart_timeout_s=args.restart_timeout_s,
            most_replicas=args.most_replicas,
            starts_on_demand=args.fewest_replicas == 0,
        )
