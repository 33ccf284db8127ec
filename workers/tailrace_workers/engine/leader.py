"""Starts a group's leader."""

import logging
import socket

from tailrace_workers.distributed.connections import FollowerConnections
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.engine import process
from tailrace_workers.engine.core import Engine
from tailrace_workers.engine.encoder import EncoderEngine
from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.protocol.placement import Placement
from tailrace_workers.protocol.start_progress import StartProgress


def start_engine(
    config: EngineConfig, placement: Placement, listener: socket.socket, progress: StartProgress
) -> Engine | EncoderEngine:
    """Blocks until the whole group is ready. Raises only StartupError.

    `listener` is the socket that `open_rendezvous` gave.
    """
    with process.starting("the engine", progress, logging.INFO):
        if config.ranks == 1:
            listener.close()
            progress.begin("opening its device", may_spin=True)
            parallel, followers = ParallelState(config, placement), None
        else:
            progress.begin("connecting to the other ranks", may_spin=True)
            followers = FollowerConnections(config, placement, listener)
            parallel = followers.parallel
        if config.shape.encoder:
            return EncoderEngine(config, parallel, progress)
        progress.begin("reading the vocabulary")
        return Engine(config, parallel, followers, progress)
