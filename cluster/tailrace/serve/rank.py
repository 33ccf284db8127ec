"""The Ray actors of a group. Ray starts and watches them, but is not in their step loop."""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import ray

from tailrace.serve.engine_listener import Endpoint, EngineListener
from tailrace.serve.process_id import ProcessId
from tailrace.telemetry.logs import LogFormat, LogLevel, configure_logging
from tailrace_workers.protocol.config import EngineConfig, StartupError
from tailrace_workers.protocol.gpus import has_gpu
from tailrace_workers.protocol.placement import Placement, Rendezvous, open_rendezvous
from tailrace_workers.protocol.start_progress import StartProgress, StartStatus

if TYPE_CHECKING:
    from tailrace_workers.engine.step_loop import StepLoop

logger = logging.getLogger(__name__)


class Location(NamedTuple):
    process: ProcessId
    host: str
    node_id: str
    gpu: int
    node_has_gpu: bool


class RankStatus(NamedTuple):
    rank: int
    pid: int
    host: str
    device: str


class ReplicaInfo(NamedTuple):
    """What a router needs to know of a group that is ready."""

    endpoint: Endpoint
    ranks: list[RankStatus]


_Started = Callable[[str], None]


class Rank:
    _progress: StartProgress | None = None
    _preparation: threading.Thread | None = None

    async def configure_logging(self, log_format: LogFormat, log_level: LogLevel) -> None:
        configure_logging(log_format, log_level)

    async def locate(self) -> Location:
        # NCCL must see the whole machine's GPUs, so Ray is told not to mask them.
        assigned, visible = ray.get_gpu_ids(), os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu = 0
        if assigned:
            gpu = visible.split(",").index(str(assigned[0])) if visible else int(assigned[0])
        host, node_id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        return Location(ProcessId.of(os.getpid()), host, node_id, gpu, has_gpu())

    async def prepare(self, config: EngineConfig, rank: int) -> None:
        """For a standby rank. `start` need not wait for it."""

        def run() -> None:
            from tailrace_workers.engine import follower, leader, process, step_loop  # noqa: F401

            process.prepare(config, rank)

        if self._progress is None:
            self._preparation = threading.Thread(target=run, daemon=True)
            self._preparation.start()
            await asyncio.to_thread(self._preparation.join)

    async def start(
        self,
        config: EngineConfig,
        placement: Placement,
        predecessors: list[ProcessId],
        launch_seconds: float,
    ) -> str | StartupError:
        """Returns the device's name, or the failure, which Ray would wrap if it were raised.

        `predecessors` are the group's former ranks on this node.
        """
        started: Future[str | StartupError] = Future()

        def run() -> None:
            self._progress = progress = StartProgress(launch_seconds)
            try:
                progress.begin("waiting for the former ranks to end", may_spin=True)
                for predecessor in predecessors:
                    predecessor.kill_and_wait()
                progress.begin("importing torch")
                if self._preparation:
                    self._preparation.join()
                self._run(config, placement, progress, started.set_result)
            except StartupError as error:
                started.set_result(error)
            except BaseException:
                logger.exception("Rank %d failed.", placement.rank)
                os._exit(1)

        threading.Thread(target=run, daemon=True).start()
        return await asyncio.wrap_future(started)

    async def start_status(self) -> StartStatus:
        if self._progress is None:
            return StartStatus("waiting for the other ranks' processes", progress=0)
        return self._progress.status()

    async def sleep(self, seconds: float) -> None:
        """The caller gets Ray's error at once if this process ends meanwhile."""
        await asyncio.sleep(seconds)

    def _run(
        self, config: EngineConfig, placement: Placement, progress: StartProgress, started: _Started
    ) -> NoReturn:
        from tailrace_workers.engine import follower  # Only ranks need torch.

        rank = follower.start_follower(config, placement, progress)
        started(rank.device)
        rank.follow()


class Leader(Rank):
    """The rank that runs the engine. Its `WorkerGroup` and the routers communicate through it."""

    _loop: "StepLoop"
    """There once the group is ready, and no router learns of the listener before."""

    def __init__(self) -> None:
        self._host = ray.util.get_node_ip_address()
        self._listener = EngineListener(self._host, self._connect)
        self._rendezvous: socket.socket | None = None
        self._ranks: list[RankStatus] = []
        self._is_ready = asyncio.Event()
        self._is_retiring = asyncio.Event()
        self._failure: str | None = None
        self._wanted_groups: dict[int, float] = {}  # By a connection's first sequence id.

    async def open_rendezvous(self) -> Rendezvous:
        self._rendezvous, rendezvous = open_rendezvous(self._host)
        return rendezvous

    async def mark_ready(self, ranks: list[RankStatus]) -> None:
        self._ranks = ranks
        self._is_ready.set()

    async def mark_failed(self, cause: str) -> None:
        """It then runs no engine, and only tells routers why."""
        self._failure = cause
        self._is_ready.set()

    async def replica_info(self) -> ReplicaInfo | str | None:
        """Waits until the group is ready. None if it is retiring, or else why it cannot start."""
        await self._is_ready.wait()
        if self._failure:
            return self._failure
        if self._is_retiring.is_set():
            return None
        return ReplicaInfo(self._listener.endpoint, self._ranks)

    async def retire(self) -> None:
        """Returns once every router has let the group go. Serve limits the wait."""
        self._is_retiring.set()
        while self._loop.connections:
            await asyncio.sleep(0.05)

    async def exit_if_frozen(self, freeze_seconds: float) -> None:
        """A router has heard nothing for so long, but the fault may lie in its own connection."""
        if self._loop.silent_seconds > freeze_seconds / 2:
            logger.error("This group makes no progress, so it ends.")
            os._exit(1)

    async def until_retiring(self) -> None:
        await self._is_retiring.wait()

    async def report_wanted_groups(self, first_sequence_id: int, count: float) -> None:
        self._wanted_groups[first_sequence_id] = count

    async def wanted_groups(self) -> float:
        """The most that a connected router wants. One that drains must not undercut the next."""
        first_ids = (router.sequence_ids.start for router in self._loop.connections)
        return max((self._wanted_groups.get(first_id, 0) for first_id in first_ids), default=0)

    def _connect(self, connection: socket.socket) -> None:
        if self._is_retiring.is_set():
            connection.close()
        else:
            self._loop.connect(connection)

    def _run(
        self, config: EngineConfig, placement: Placement, progress: StartProgress, started: _Started
    ) -> NoReturn:
        from tailrace_workers.engine import leader, step_loop

        assert self._rendezvous, "open_rendezvous comes first"
        engine = leader.start_engine(config, placement, self._rendezvous, progress)
        self._loop = step_loop.StepLoop(engine)
        started(engine.device)
        self._loop.run_forever()
