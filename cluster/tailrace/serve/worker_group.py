"""The deployment that owns a group's ranks. When one dies, it replaces all of them, or exits."""

import asyncio
import contextlib
import logging
import math
import os
import time
import uuid
from collections.abc import Awaitable, Iterable
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tailrace.config.retry import Backoff
from tailrace.config.server_args import ServerArgs
from tailrace.errors import StartupError
from tailrace.frontend.stall_detector import StallDetector
from tailrace.serve.autoscaling import WANTED_GROUPS
from tailrace.serve.deployment_spec import DeploymentSpec
from tailrace.serve.node_drain import until_any_drains
from tailrace.serve.rank import Leader, Location, Rank, RankStatus
from tailrace.serve.standby import Standby
from tailrace.serve.start_attempts import current_attempt
from tailrace.telemetry.logs import configure_logging
from tailrace_workers.protocol.config import InterruptedStartupError, TransientStartupError
from tailrace_workers.protocol.placement import Placement

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 0.5
_RETRY_SECONDS = 600
_STANDBY_ANSWER_SECONDS = 10  # Their processes may be starting, or their node may be lost.


class WorkerGroup:
    async def __init__(self, spec: DeploymentSpec) -> None:  # type: ignore[misc]
        self._args = spec.args
        configure_logging(self._args.log_format, self._args.log_level)
        self._spec = spec
        self._config = spec.checkpoint.engine
        self._id = uuid.uuid4().hex
        self._has_failed = False
        self._watch: asyncio.Task[None] | None = None
        self._drain: asyncio.Task[None] | None = None
        self._ranks: list[Any] = []
        self._locations: list[Location] = []
        """Those of the last ranks that were ready."""
        self._is_ready = False
        self._standby: Standby | None = None
        attempt = await asyncio.to_thread(current_attempt)
        if attempt.final_cause:
            raise StartupError(attempt.final_cause)
        try:
            await self._start_outlasting_faults()
        except StartupError as error:
            if isinstance(error, InterruptedStartupError) and not attempt.is_last:
                logger.warning("A group could not start, and is replaced: %s.", error)
            elif spec.may_fail:
                logger.error("%s cannot start: %s", spec.checkpoint.served_names[0], error)
                self._has_failed = True
                self._watch = asyncio.create_task(self._report_failure_then_exit(str(error)))
                return
            else:
                logger.error("Tailrace cannot start: %s", error)
            raise
        self._watch = asyncio.create_task(self._restart_or_exit())
        # Serve watches only the node of this process, which is that of the first stage.
        if nodes := {each.node_id for each in self._locations} - {self._locations[0].node_id}:
            self._drain = asyncio.create_task(until_any_drains(nodes))

    @property
    def _leader(self) -> Any:
        return self._ranks[self._config.leader_rank]

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this after the constructor, and at a redeploy that keeps the group."""
        args, self._args = self._args, ServerArgs(**user_config)
        if self._has_failed and args.model_dump(mode="json") != user_config:
            os._exit(1)  # A replacement tries again.
        configure_logging(self._args.log_format, self._args.log_level)
        self._configure_ranks_logging()
        self._update_standby()

    async def wake(self) -> None:
        """Serve starts a replica for a call that has none to go to."""

    async def check_health(self) -> None:
        """Serve starts a replacement for an unhealthy replica, and stops this one gracefully."""
        if self._drain and self._drain.done():
            self._drain.result()
            raise RuntimeError("a rank's node is being drained")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        with contextlib.suppress(RayError):
            if self._is_ready:
                return {WANTED_GROUPS: await self._leader.wanted_groups.remote()}
        return {}

    async def __del__(self) -> None:
        """Serve awaits this when it scales down or redeploys."""
        if self._watch and self._watch.cancel():
            was_ready, self._is_ready = self._is_ready, False
            self._update_standby()
            if was_ready:
                with contextlib.suppress(RayError):
                    await self._leader.retire.remote()
            self._kill_ranks()

    def _update_standby(self) -> None:
        if self._is_ready and self._args.standby_ranks:
            create_ranks = partial(self._create_ranks, gpus_each=0)
            self._standby = self._standby or Standby(self._config, create_ranks)
        elif self._standby:
            self._standby.close()
            self._standby = None

    def _create_ranks(self, gpus_each: float) -> list[Any]:
        """Ray tells the first ranks which GPUs the placement group has. Later ones use the same."""
        return [self._create(rank, gpus_each) for rank in range(self._config.ranks)]

    def _create(self, rank: int, gpus: float) -> Any:
        stage = rank // self._config.tensor_parallel_size
        reserved: Any = ray.util.get_current_placement_group()
        bundle = PlacementGroupSchedulingStrategy(reserved, stage)
        options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": bundle}
        if self._config.device == "cuda":
            variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
            options |= {"num_gpus": gpus, "runtime_env": {"env_vars": variables}}
        is_leader = rank == self._config.leader_rank
        if is_leader:
            prefix = self._spec.leader_prefix(serve.get_replica_context().app_name)
            options["name"] = f"{prefix}{self._id}.{uuid.uuid4().hex}"
        actor: Any = ray.remote(**options)(Leader if is_leader else Rank)
        handle = actor.remote()
        handle.configure_logging.remote(self._args.log_format, self._args.log_level)
        return handle

    def _configure_ranks_logging(self) -> None:
        for rank in self._ranks:
            rank.configure_logging.remote(self._args.log_format, self._args.log_level)

    async def _start_outlasting_faults(self) -> None:
        """An outage of the Hub may last for any time, so it must not use Serve's attempts up."""
        backoff = Backoff()
        while True:
            self._ranks = self._create_ranks(gpus_each=self._spec.gpu_share)
            try:
                return await self._start_within_deadline()
            except StartupError as error:
                self._kill_ranks()
                if not isinstance(error, TransientStartupError):
                    raise
                await asyncio.sleep(backoff.delay_after(error))

    async def _start_within_deadline(self) -> None:
        detector = StallDetector(len(self._ranks), self._args.startup_stall_timeout_s)

        async def poll(rank: int) -> None:
            with contextlib.suppress(RayError):  # The start itself reports a death.
                while True:
                    detector.record(rank, await self._ranks[rank].start_status.remote())
                    await asyncio.sleep(_STATUS_SECONDS)

        polls = [asyncio.create_task(poll(rank)) for rank in range(len(self._ranks))]
        start = asyncio.create_task(self._start())
        try:
            while not start.done():
                detector.check()
                await asyncio.wait([start], timeout=_STATUS_SECONDS)
            self._locations, self._is_ready = start.result(), True
        except RayError:
            raise InterruptedStartupError(
                "a rank's process died while it loaded; is memory short, or was its node lost?"
            ) from None
        finally:
            for task in (start, *polls):
                task.cancel()

    async def _start(self) -> list[Location]:
        began = time.monotonic()
        locations = await self._locate()
        self._refuse_unused_gpus(locations)
        rendezvous = await self._leader.open_rendezvous.remote()

        async def start(rank: int, location: Location) -> RankStatus:
            placement = Placement(
                rank,
                rendezvous,
                location.host,
                location.gpu,
                local_ranks=self._ranks_sharing(location, locations),
                local_group_ranks=[other.node_id for other in locations].count(location.node_id),
            )
            former = [each.process for each in self._locations if each.node_id == location.node_id]
            device = await self._ranks[rank].start.remote(
                self._config, placement, former, launch_seconds=time.monotonic() - began
            )
            if isinstance(device, StartupError):
                raise device
            return RankStatus(rank, location.process.pid, location.host, device)

        ranks = await asyncio.gather(
            *(start(rank, location) for rank, location in enumerate(locations))
        )
        await self._leader.mark_ready.remote(ranks)
        return locations

    async def _locate(self) -> list[Location]:
        calls = [actor.locate.remote() for actor in self._ranks]
        if not self._locations:
            return list(await asyncio.gather(*calls))
        locations = await _answers_within(_STANDBY_ANSWER_SECONDS, calls)
        if [each.node_id for each in locations] != [old.node_id for old in self._locations]:
            raise InterruptedStartupError("they do not answer from the group's nodes")
        pairs = zip(locations, self._locations, strict=True)
        return [new._replace(gpu=old.gpu) for new, old in pairs]

    def _refuse_unused_gpus(self, locations: list[Location]) -> None:
        args = self._args
        if (args.device, self._config.device) == ("auto", "cpu") and args.kernel_backend != "cpu":
            for location in locations:
                if location.node_has_gpu:
                    raise StartupError(
                        f"the node {location.host} has a GPU, but Ray listed none at the start; "
                        "check that nvidia-smi runs there, and set device to cuda or cpu"
                    )

    def _ranks_sharing(self, location: Location, locations: list[Location]) -> int:
        """The ranks among which a machine's cores are divided, those of other groups included."""
        own = [other.host for other in locations].count(location.host)
        if self._args.node_resource:
            return own
        hosts = {n["NodeManagerAddress"] for n in ray.nodes() if n["Resources"].get("CPU")}
        everyone = self._args.most_ranks + self._spec.other_ranks
        return max(own, math.ceil(everyone / max(len(hosts), 1)))

    async def _report_failure_then_exit(self, cause: str) -> None:
        """To Serve it is healthy, since a deployment that fails would fail all models."""
        self._ranks = [self._create(self._config.leader_rank, gpus=0)]
        with contextlib.suppress(RayError):
            await self._ranks[0].mark_failed.remote(cause)
            await self._ranks[0].sleep.remote(_RETRY_SECONDS)
        os._exit(1)

    async def _restart_or_exit(self) -> None:
        try:
            while True:
                await self._until_a_rank_is_lost()
                self._is_ready = False
                self._kill_ranks()
                if not self._standby:
                    break
                self._ranks, self._standby = self._standby.take(), None
                self._configure_ranks_logging()  # A redeploy may have changed it.
                await self._start_within_deadline()
                self._update_standby()
        except Exception as error:
            logger.warning("A group's standby ranks could not take over: %s", error)
        # Serve replaces a dead replica at once, and an unhealthy one only after three checks.
        os._exit(1)

    async def _until_a_rank_is_lost(self) -> None:
        """The router notices a freeze first, unless there is none."""

        async def watch(rank: Any) -> None:
            with contextlib.suppress(RayError):
                while True:
                    seconds = self._args.freeze_timeout_s
                    if not await _answers_within(3 * seconds, [rank.sleep.remote(seconds)]):
                        return

        # Each apart, so that a rank that has stopped does not hide another's death.
        watches = [asyncio.create_task(watch(rank)) for rank in self._ranks]
        try:
            await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in watches:
                task.cancel()

    def _kill_ranks(self) -> None:
        for rank in self._ranks:
            ray.kill(rank)


async def _answers_within(seconds: float, calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """All of them, or none if the time runs out.

    Seconds are counted one by one, so that a suspended machine has not used them up.
    """

    async def gather() -> list[Any]:
        return await asyncio.gather(*calls)

    answers = asyncio.create_task(gather())
    try:
        for _ in range(math.ceil(seconds)):
            await asyncio.wait([answers], timeout=1)
            if answers.done():
                return answers.result()
        return []
    finally:
        answers.cancel()
