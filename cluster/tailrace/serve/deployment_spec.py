"""What the routers and a model's worker groups are both built from."""

import hashlib
from dataclasses import dataclass
from importlib.metadata import version
from typing import NamedTuple

from tailrace.config.checkpoint import Checkpoint
from tailrace.config.server_args import ServerArgs

DEFAULT_NAME = "WorkerGroup"


@dataclass(frozen=True)
class DeploymentSpec:
    args: ServerArgs
    checkpoint: Checkpoint
    name: str = DEFAULT_NAME
    """The deployment's."""
    gpu_share: float = 1
    other_ranks: int = 0
    """The most that the other models run."""
    may_fail: bool = False
    """If a group cannot start, the server goes on, and refuses the model's requests."""

    @property
    def group_version(self) -> str:
        """A digest of all that a group cannot change while it lives."""
        return digest(version("tailrace"), self.checkpoint.engine, self.name)

    def leader_prefix(self, app_name: str) -> str:
        """How the names of leaders begin. A router finds only those with its own engine."""
        return f"tailrace-{digest(app_name)}-{self.group_version}-"


class FailedModel(NamedTuple):
    """One of several models, whose files could not be read."""

    names: list[str]
    cause: str


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
