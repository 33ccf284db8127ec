"""Queues requests, gives each to a replica, and resumes it elsewhere when that replica goes."""

import asyncio
import itertools
import logging
import time
from functools import partial

from tailrace.dispatch.engine_client import EngineCallbacks, EngineHandle
from tailrace.dispatch.peers import Peers
from tailrace.dispatch.policy import Policy
from tailrace.dispatch.prefixes import PrefixIndex
from tailrace.dispatch.replica import Replica
from tailrace.dispatch.request_queue import RequestQueue
from tailrace.dispatch.request_state import RequestState
from tailrace.dispatch.request_stats import RequestStats
from tailrace.dispatch.routing import PrefixRouting, RoundRobin
from tailrace.dispatch.suspects import SuspectQueue
from tailrace.errors import ContextLengthError, EngineDeadError, OverloadedError
from tailrace.streaming.collector import Collector
from tailrace.telemetry.metrics import Metrics
from tailrace_workers.protocol.messages import SchedulerStats, StepOutputs

logger = logging.getLogger(__name__)

_SPARE_INDICES = 4


class Dispatcher:
    def __init__(self, policy: Policy, metrics: Metrics, peers: Peers, max_length: int) -> None:
        self.replicas: dict[int, Replica] = {}
        self.max_length = max_length
        """The longest request that fitted every replica when one last joined."""
        self.start_failure: str | None = None
        """Why no replica could start, until one does."""
        self.arrivals = 0
        self.most_replicas = policy.most_replicas
        self._policy = policy
        self._metrics = metrics
        self._peers = peers
        self._routing = RoundRobin()
        if policy.routing == "prefix":  # A replica that drains keeps its index beside the next.
            self._routing = PrefixRouting(PrefixIndex(peers, policy.most_replicas + _SPARE_INDICES))
        self._losses = itertools.count()
        self._requests: dict[Collector, RequestState] = {}
        self._waiting = RequestQueue()
        self._suspects = SuspectQueue(policy.max_retries)
        self._restart_deadlines: dict[int, asyncio.TimerHandle] = {}  # By replica index.
        self._has_room_unseen = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self.is_shut_down = False
        metrics.before_scrape(self._set_gauges)

    @property
    def restarting(self) -> list[int]:
        """The indices of lost replicas whose replacement is awaited."""
        return list(self._restart_deadlines)

    @property
    def open_requests(self) -> int:
        return len(self._requests)

    @property
    def starts_on_demand(self) -> bool:
        return self._policy.starts_on_demand

    @property
    def is_idle(self) -> bool:
        """It has given its replicas up, and its next request will start one."""
        is_empty = not (self.replicas or self._restart_deadlines or self.start_failure)
        return self._policy.starts_on_demand and is_empty and not self.is_shut_down

    @property
    def queued_requests(self) -> int:
        """The live requests of all routers that have to wait."""
        return self.publish_queued() + self._peers.queued_elsewhere()

    def publish_queued(self) -> int:
        """This router's part of those. One that is on its way to a free place does not wait."""
        queued = self._waiting.live + self._suspects.live
        for replica in self.replicas.values():
            free = 0 if replica.stats.waiting else replica.engine.max_num_seqs - replica.all_running
            queued += max(replica.queued_live - free, 0)
        self._peers.publish_queued(queued)
        return queued

    def await_start(self, index: int = 0) -> None:
        """Requests wait for the first replica, as they would for a replacement."""
        if not (self.replicas or self._restart_deadlines):
            self._await_replacement(index)

    def fail_start(self, cause: str) -> None:
        """Unless a replica is up, requests are refused until one is."""
        if not self.replicas:
            self.start_failure = cause
            while self._restart_deadlines:
                self._restart_deadlines.popitem()[1].cancel()
            self.fail_all(self._start_error())

    def retry_start(self) -> None:
        """After `fail_start`: requests wait again."""
        self.start_failure = None
        if not self.starts_on_demand:
            self.await_start()

    def add_replica(self, engine: EngineHandle, index: int | None = None) -> Replica:
        """By default with a lost one's index, or else the lowest that is free. Then `listen`."""
        # Its standby has taken over before its silence was noticed.
        if index is not None and index in self.replicas:
            self._on_loss(self.replicas[index])
        if index is None:
            free = (index for index in itertools.count() if index not in self.replicas)
            index = min(self._restart_deadlines, default=next(free))
        if self._restart_deadlines:
            awaited = index if index in self._restart_deadlines else min(self._restart_deadlines)
            self._restart_deadlines.pop(awaited).cancel()
        self.start_failure = self._loop = None
        metrics = self._metrics.engine(index)
        metrics.describe_cache(engine.cache_tokens)
        replica = self.replicas[index] = Replica(index, engine, metrics)
        self._routing.join(replica)
        self.max_length = min(each.engine.max_length for each in self.replicas.values())
        self._dispatch()
        return replica

    def listen(self) -> None:
        """Take every replica's outputs on the running event loop from now on."""
        self._loop = asyncio.get_running_loop()
        for replica in list(self.replicas.values()):
            callbacks = EngineCallbacks(
                on_outputs=partial(self._on_outputs, replica),
                on_loss=partial(self._on_loss, replica),
            )
            replica.engine.listen(callbacks)

    def listen_unless_listening(self) -> None:
        if self._loop is not asyncio.get_running_loop():
            self.listen()

    def check_open(self) -> None:
        """Raises unless a request would be served, now or after a restart."""
        if self.is_shut_down:
            raise EngineDeadError("the engine was shut down")
        if self.start_failure:
            raise self._start_error()
        if not (self.replicas or self._restart_deadlines or self.is_idle):
            raise EngineDeadError("the engine has died; its log has the cause")

    def check_room(self) -> None:
        limit = self._policy.max_queued_requests
        if limit is not None and self.queued_requests >= limit:
            self._metrics.rejections["queue_full"].inc()
            raise OverloadedError(f"the server is busy: {limit} requests are waiting already")

    def add(self, collector: Collector) -> RequestStats:
        if self.is_idle:
            self.await_start()
        state = self._requests[collector] = RequestState(collector, self.arrivals)
        self.arrivals += 1
        if state.is_live and (seconds := self._policy.queue_timeout_s):
            state.deadline = asyncio.get_running_loop().call_later(seconds, self._expire, state)
        self._waiting.add(state)
        self._dispatch()
        if state.is_live and self._policy.max_queued_requests:
            self.publish_queued()
        return state.stats

    def abort(self, collector: Collector) -> None:
        if state := self._requests.get(collector):
            request_id = collector.request.request_id
            if state.is_live:
                logger.info("Aborted request %r.", request_id, extra={"request_id": request_id})
            self._finish(state)

    def fail_all(self, error: Exception) -> None:
        for state in list(self._requests.values()):
            self._finish(state, error)

    def drain(self, replica: Replica) -> None:
        """It takes requests only while no other replica can, and is removed once it has none."""
        replica.status = "draining"
        self._dispatch()
        self._remove_if_drained(replica)

    def remove_replica(self, replica: Replica) -> None:
        """Its requests resume elsewhere, and none is blamed."""
        if self.replicas.get(replica.index) is replica:
            self._resume(self._detach(replica))
            self._dispatch()

    def shutdown(self) -> None:
        """Safe from any thread. Each request is aborted when its replica reports the loss."""
        self.is_shut_down = True
        for replica in list(self.replicas.values()):
            replica.engine.close()

    def _on_outputs(self, replica: Replica, step: StepOutputs) -> None:
        was_in_doubt, had_suspects = replica.is_in_doubt, bool(replica.suspects)
        endings = replica.process_outputs(step)
        for ended in endings:
            self._finish(ended.state, ended.error)
        # It looks at every replica, and most steps make room in none.
        if (
            endings
            or step.admitted
            or was_in_doubt
            or self._has_room_unseen
            or self._suspects
            or had_suspects
        ):
            self._dispatch()
        self._remove_if_drained(replica)

    def _on_loss(self, replica: Replica) -> None:
        if self.replicas.get(replica.index) is not replica:
            return
        for culprit in filter(self._suspects.is_last_try, replica.suspects):
            self._enqueue(self._suspects.excuse_others(culprit))
        if replica.status == "ready" and self._await_replacement(replica.index):
            self._metrics.engine(replica.index).restarts.inc(int(self._peers.is_first))
        # Replicas that shared a machine die together, and no request should be tried in each.
        for other in self.replicas.values():
            other.is_in_doubt = True
        loss = next(self._losses)
        survivors = []
        for state in self._detach(replica):
            state.count_loss(loss)
            if self.is_shut_down:
                self._finish(state)
            elif state.losses > self._policy.max_retries:
                self._metrics.rejections["retries"].inc()
                self._finish(state, _too_many_losses(state))
            else:
                survivors.append(state)
        self._resume(survivors)
        self._dispatch()
        self._fail_all_if_no_replica_is_left()

    def _finish(self, state: RequestState, error: Exception | None = None) -> None:
        """Every ending passes through here. Choices that are still open are aborted, or fail."""
        if self._requests.pop(state.collector, None) is None:
            return
        state.cancel_deadline()
        if state.replica_index is None:
            self._waiting.discard(state)
            self._suspects.discard(state)
        else:
            self.replicas[state.replica_index].remove(state)
            self._has_room_unseen = True
        state.stats.close("error" if error else "abort", default_metrics=self._metrics.engine(0))
        if error:
            state.collector.fail(error)
        else:
            state.collector.abort()

    def _remove_if_drained(self, replica: Replica) -> None:
        if replica.status == "draining" and not replica.requests:
            self.remove_replica(replica)

    def _detach(self, replica: Replica) -> list[RequestState]:
        """Close a replica's connection, and take its requests back."""
        del self.replicas[replica.index]
        is_needed = self._requests or not self._policy.starts_on_demand
        if replica.status == "draining" and is_needed:
            self.await_start(replica.index)
        replica.engine.close()
        replica.is_removed.set()
        requests = sorted(replica.requests)
        for state in requests:
            replica.remove(state)
        return requests

    def _resume(self, states: list[RequestState]) -> None:
        for state in states:
            self._metrics.resumed_streams.inc()
            state.stats.on_pause(self._metrics.resume_pause, time.monotonic())
        self._enqueue(states)

    def _enqueue(self, states: list[RequestState]) -> None:
        self._suspects.add([state for state in states if state.is_suspect])
        for state in states:
            if not state.is_suspect:
                self._waiting.add(state)

    def _dispatch(self) -> None:
        """Move queued requests to the replicas that have room for them."""
        self._has_room_unseen = False
        if not self._waiting and not self._suspects:
            return
        connected = list(self.replicas.values())
        serving = [replica for replica in connected if replica.status == "ready"] or connected
        reserved = None
        # No suspect gets the last replica while others restart.
        if len(serving) > 1 or not self._restart_deadlines:
            reserved = self._dispatch_suspects(serving)
        limit = self._policy.max_queued_per_replica
        full: set[str | None] = set()
        while state := self._waiting.first(except_adapters=full):
            with_room = [
                replica
                for replica in self._usable(serving, state.max_length)
                if replica is not reserved and replica.queued_before(state) < limit
            ]
            if not with_room:
                full.add(state.adapter_digest)
                continue
            self._waiting.discard(state)
            self._send(self._routing.choose(with_room, state.request), state)

    def _dispatch_suspects(self, serving: list[Replica]) -> Replica | None:
        """Returns the replica, if any, that takes no requests until a last try can run there."""
        while part := self._suspects.first():
            usable = self._usable(serving, max(state.max_length for state in part))
            if self._suspects.is_last_try(part[0]):
                if not usable or any(map(self._runs_last_try, serving)):
                    break
                # It fails if this replica dies, so nothing that may cause that can run beside it.
                replica = min(usable, key=lambda each: len(each.unproven))
                if replica.unproven:
                    return replica
            else:
                # One part at a time, but none waits for less urgent ones, which may never get on.
                priority = part[0].request.priority
                free = [
                    each
                    for each in usable
                    if all(other.request.priority > priority for other in each.suspects)
                ]
                if not free:
                    break
                replica = min(free, key=lambda each: len(each.requests))
            for state in self._suspects.take_first():
                self._send(replica, state)
        return None

    def _usable(self, serving: list[Replica], length: int) -> list[Replica]:
        """Those that may take a request. If no KV cache holds `length` tokens, the largest must."""
        largest = max((replica.engine.max_length for replica in serving), default=0)
        return [
            replica
            for replica in serving
            if replica.engine.max_length >= min(length, largest)
            and not replica.is_in_doubt
            and not self._runs_last_try(replica)
        ]

    def _runs_last_try(self, replica: Replica) -> bool:
        return any(map(self._suspects.is_last_try, replica.suspects))

    def _send(self, replica: Replica, state: RequestState) -> None:
        if state.min_length > replica.engine.max_length:
            self._finish(state, _cache_too_small(state, replica))
            return
        try:
            replica.add(state)
        except Exception as error:
            logger.exception("Request %r could not be sent.", state.request.request_id)
            self._finish(state, error)

    def _expire(self, state: RequestState) -> None:
        self._metrics.rejections["queue_timeout"].inc()
        waited = f"this request waited {self._policy.queue_timeout_s:g} s without beginning"
        self._finish(state, OverloadedError(f"the server is busy: {waited}"))

    def _await_replacement(self, index: int) -> bool:
        """Let requests wait for a new replica. Returns whether one is awaited."""
        seconds = self._policy.restart_timeout_s
        if seconds and not self.is_shut_down:
            loop = asyncio.get_running_loop()
            self._restart_deadlines[index] = loop.call_later(seconds, self._stop_awaiting, index)
        return index in self._restart_deadlines

    def _stop_awaiting(self, index: int) -> None:
        del self._restart_deadlines[index]
        self._dispatch()
        self._fail_all_if_no_replica_is_left()

    def _fail_all_if_no_replica_is_left(self) -> None:
        if not self.replicas and not self._restart_deadlines:
            self.fail_all(EngineDeadError("no worker group is left to run this request"))

    def _start_error(self) -> EngineDeadError:
        return EngineDeadError(f"this model could not start: {self.start_failure}")

    def _set_gauges(self) -> None:
        self._metrics.is_idle.set(int(self.is_idle))
        ready = [replica for replica in self.replicas.values() if replica.status == "ready"]
        self._metrics.healthy_groups.set(len(ready))
        queued = (*self._waiting, *self._suspects)
        queued_sequences = sum(len(state.open_choices) for state in queued if state.is_live)
        for index, metrics in self._metrics.engines.items():
            replica = self.replicas.get(index)
            stats = replica.stats._replace(waiting=replica.waiting) if replica else SchedulerStats()
            if index == 0:  # The router's own queue has no series.
                stats = stats._replace(waiting=stats.waiting + queued_sequences)
            metrics.set_gauges(stats, is_up=replica is not None)
        # Copies, since `run-batch` is scraped from another thread.
        begun = {state for replica in list(self.replicas.values()) for state in replica.begun()}
        others = set(self._requests.values()) - begun
        self._metrics.set_adapters(running=_adapter_names(begun), waiting=_adapter_names(others))


def _adapter_names(states: set[RequestState]) -> set[str]:
    return {state.request.adapter.name for state in states if state.request.adapter}


def _cache_too_small(state: RequestState, replica: Replica) -> ContextLengthError:
    return ContextLengthError(
        f"the KV cache now holds {replica.engine.max_length} tokens, but the request needs "
        f"at least {state.min_length}; shorten the prompt or raise kv_cache_memory_bytes"
    )


def _too_many_losses(state: RequestState) -> EngineDeadError:
    times = f" {state.losses} times in a row" if state.losses > 1 else ""
    return EngineDeadError(f"the engine died during this request{times}; its log has the cause")
