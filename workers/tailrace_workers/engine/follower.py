"""A rank that carries out its leader's plans."""

import logging
import os
import threading
import time
from typing import NoReturn

from tailrace_workers.distributed.connections import LeaderConnection
from tailrace_workers.engine import process
from tailrace_workers.execution.adapter_loader import AdapterLoader
from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.protocol.placement import Placement
from tailrace_workers.protocol.start_progress import StartProgress
from tailrace_workers.startup.decoder import start_runner

logger = logging.getLogger(__name__)

_BLAME_DELAY_SECONDS = 0.25


class Follower:
    def __init__(self, config: EngineConfig, placement: Placement, progress: StartProgress) -> None:
        progress.begin("connecting to the other ranks", may_spin=True)
        self._leader = LeaderConnection(config, placement)
        self._runner = start_runner(config, self._leader.parallel, progress)
        self._leader.progress = self._runner.progress
        self.device = str(self._leader.parallel.device)

    def follow(self) -> NoReturn:
        """The process exits when the group breaks."""
        if loader := self._runner.adapter_loader:
            threading.Thread(target=self._load_adapters, args=(loader,), daemon=True).start()
        try:
            self._runner.follow(self._leader.plans)
        except Exception:
            # If a peer's death broke a collective, we exit meanwhile, and the log names the cause.
            time.sleep(_BLAME_DELAY_SECONDS)
            logger.exception("Rank %d failed.", self._leader.parallel.rank)
        os._exit(1)

    def _load_adapters(self, loader: AdapterLoader) -> NoReturn:
        while True:
            loader.start(self._leader.adapter_loads.get(), self._leader.send)


def start_follower(config: EngineConfig, placement: Placement, progress: StartProgress) -> Follower:
    """Blocks until the whole group is ready. Raises only StartupError."""
    with process.starting(f"rank {placement.rank}", progress, logging.DEBUG):
        return Follower(config, placement, progress)
