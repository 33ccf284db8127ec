"""Finds the worker groups, connects each to the dispatcher, and drains it when it retires.

It never ends a group, which another router may be using. A group decides that itself.
"""

import asyncio
import contextlib
import logging
from collections import deque
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from tailrace.dispatch.dispatcher import Dispatcher
from tailrace.dispatch.engine_client import EngineClient
from tailrace.dispatch.replica import Replica
from tailrace.errors import StartupError
from tailrace.serve import engine_listener
from tailrace.serve.autoscaling import wanted_groups
from tailrace.serve.deployment_spec import DeploymentSpec
from tailrace.serve.peers.group_ids import GroupIds
from tailrace.serve.rank import RankStatus

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1
_POLLS_THAT_SEE_AN_ARRIVAL = 3  # Serve samples the wanted groups once a second.
_IN_USE = 0.01  # It is rounded up to one group.
_FAILURES_BEFORE_WARNING = 3  # Ray may not know yet that the group has died.


class _Connection(NamedTuple):
    leader: Any
    """The handle of its `Leader` actor."""
    ranks: list[RankStatus]
    client: EngineClient


class ReplicaManager:
    def __init__(
        self,
        spec: DeploymentSpec,
        app_name: str,
        dispatcher: Dispatcher,
        group_ids: GroupIds,
        groups: DeploymentHandle[Any],
    ) -> None:
        self.has_served = False
        self.backend = ""
        self.have_all_retired = False
        """No replica is up, the last to go did not die, and no request would start another."""
        self._args = spec.args
        self._prefix = spec.leader_prefix(app_name)
        self._dispatcher = dispatcher
        self._group_ids = group_ids
        self._groups = groups
        self._model_name = spec.checkpoint.served_names[0]
        self._label = f"{self._model_name}: " if spec.other_ranks else ""
        self._waking: asyncio.Task[None] | None = None
        self._recent_arrivals = deque([0], _POLLS_THAT_SEE_AN_ARRIVAL + 1)
        self._first_arithmetic: str | None = None
        self._watchers: dict[str, asyncio.Task[None]] = {}  # By the name of the leader's actor.
        self._connections: dict[Replica, _Connection] = {}

    async def run(self) -> None:
        """Runs until it is cancelled."""
        try:
            while True:
                await self._discover_leaders()
                if self._args.is_autoscaled:
                    self._report_demand()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            for task in (*self._watchers.values(), self._waking):
                if task:
                    task.cancel()

    def status(self) -> list[dict[str, Any]]:
        """Its `groups` in /status."""
        awaited = "restarting" if self.has_served and self._args.fewest_replicas else "starting"
        groups = {index: _absent(awaited) for index in self._dispatcher.restarting}
        for index, replica in self._dispatcher.replicas.items():
            groups[index] = {
                "state": replica.status,
                "running": replica.all_running,
                "waiting": max(replica.all_live - replica.all_running, 0),
                "arithmetic": self._connections[replica].client.arithmetic,
                "ranks": [rank._asdict() for rank in self._connections[replica].ranks],
            }
        for index in range(self._args.fewest_replicas):
            if len(groups) < self._args.fewest_replicas and not self._dispatcher.start_failure:
                groups.setdefault(index, _absent("starting"))
        return [{"id": id_, "model": self._model_name, **groups[id_]} for id_ in sorted(groups)]

    def _report_demand(self) -> None:
        dispatcher = self._dispatcher
        self._recent_arrivals.append(dispatcher.arrivals)
        is_used = dispatcher.open_requests or dispatcher.arrivals != self._recent_arrivals[0]
        wanted = max(wanted_groups(dispatcher), _IN_USE if is_used else 0)
        for connection in self._connections.values():
            first_id = connection.client.first_sequence_id
            connection.leader.report_wanted_groups.remote(first_id, wanted)
        is_waking = self._waking and not self._waking.done()
        has_group = any(replica.status == "ready" for replica in self._connections)
        if (
            dispatcher.starts_on_demand
            and dispatcher.open_requests
            and not (has_group or is_waking)
        ):
            self._waking = asyncio.create_task(self._wake())

    async def _wake(self) -> None:
        with contextlib.suppress(RayError, RayServeException):
            await self._groups.wake.remote()

    async def _discover_leaders(self) -> None:
        with contextlib.suppress(RayError):
            names: list[Any] = await asyncio.to_thread(ray.util.list_named_actors)
            # A watcher that is done stays until its actor is gone, so that none is joined twice.
            self._watchers = {
                name: watcher
                for name, watcher in self._watchers.items()
                if name in names or not watcher.done()
            }
            for name in names:
                if name.startswith(self._prefix) and name not in self._watchers:
                    self._watchers[name] = asyncio.create_task(self._watch_replica(name))

    async def _watch_replica(self, name: str) -> None:
        """A group that outlives its connection is connected again."""
        while not self._dispatcher.is_shut_down:
            try:
                leader = await asyncio.to_thread(ray.get_actor, name)
                connection = await self._connect(leader)
                if connection is None:
                    return
                try:
                    index = await asyncio.to_thread(self._group_ids.id_of, name)
                except BaseException:
                    connection.client.close()
                    raise
                await self._serve_until_removed(connection, index)
                if connection.client.has_frozen:
                    await leader.exit_if_frozen.remote(self._args.freeze_timeout_s)
            except StartupError as error:
                logger.error("A group cannot be used: %s.", error)
                return
            except (ActorDiedError, ValueError):  # It is gone.
                return
            except (RayError, OSError) as error:
                logger.warning("A group could not be reached, and is tried again: %r", error)
            await asyncio.sleep(_POLL_SECONDS)

    async def _connect(self, leader: Any) -> _Connection | None:
        """None if the group retires first, or cannot start."""
        failures = 0
        while info := await leader.replica_info.remote():
            if isinstance(info, str):
                await self._refuse_requests_while_failed(leader, info)
                return None
            try:
                client = await asyncio.to_thread(
                    engine_listener.connect, info.endpoint, self._args.freeze_timeout_s
                )
            except OSError as error:
                failures += 1
                if failures == _FAILURES_BEFORE_WARNING:
                    host, port = info.endpoint.host, info.endpoint.port
                    logger.warning("The group at %s:%d cannot be reached: %s", host, port, error)
                await asyncio.sleep(_POLL_SECONDS)
            else:
                return _Connection(leader, info.ranks, client)
        return None

    async def _refuse_requests_while_failed(self, leader: Any, cause: str) -> None:
        self._dispatcher.fail_start(cause)
        with contextlib.suppress(RayError):
            await leader.until_retiring.remote()  # It only ever dies.
        if self._dispatcher.start_failure:
            self._dispatcher.retry_start()

    async def _serve_until_removed(self, connection: _Connection, index: int) -> None:
        if self._dispatcher.is_shut_down:
            connection.client.close()
            return
        replica = self._dispatcher.add_replica(connection.client, index)
        self._connections[replica] = connection
        self.backend = connection.client.backend
        self._warn_if_arithmetic_differs(replica.index, connection.client.arithmetic)
        self._dispatcher.listen()
        if self.has_served or self._label or self._dispatcher.starts_on_demand:
            logger.info("%sGroup %d is ready.", self._label, replica.index)
        self.has_served = True
        self.have_all_retired = False
        draining = asyncio.create_task(self._drain_when_retiring(connection.leader, replica))
        try:
            await replica.is_removed.wait()
        finally:
            draining.cancel()
            del self._connections[replica]
        has_retired = replica.status == "draining" and not self._dispatcher.starts_on_demand
        self.have_all_retired = has_retired and not self._connections
        if replica.status == "ready" and not self._dispatcher.is_shut_down:
            what = "froze" if connection.client.has_frozen else "died"
            logger.error(
                "%sGroup %d %s. Its requests go on, and it is replaced.",
                self._label,
                replica.index,
                what,
            )

    def _warn_if_arithmetic_differs(self, index: int, arithmetic: str) -> None:
        self._first_arithmetic = self._first_arithmetic or arithmetic
        if arithmetic != self._first_arithmetic:
            logger.warning(
                "Group %d computes with %s, and the first group with %s, so a request's tokens may "
                "depend on its group. Use one kind of machine, or on CPUs set cpu_arithmetic.",
                index,
                arithmetic,
                self._first_arithmetic,
            )

    async def _drain_when_retiring(self, leader: Any, replica: Replica) -> None:
        with contextlib.suppress(RayError):
            await leader.until_retiring.remote()
            requests = len(replica.requests)
            logger.info(
                "%sGroup %d is retiring, with %d requests.", self._label, replica.index, requests
            )
            self._dispatcher.drain(replica)
            await asyncio.sleep(self._args.drain_timeout_s)
            self._dispatcher.remove_replica(replica)
        replica.engine.close()  # Ray may know of a lost node before the socket does.


def _absent(state: str) -> dict[str, Any]:
    return {"state": state, "running": 0, "waiting": 0, "ranks": []}
