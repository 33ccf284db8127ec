"""The engine's own group code, with one process for each GPU, or two on a CPU."""

import os
from collections.abc import Callable
from functools import partial
from multiprocessing.queues import SimpleQueue
from typing import NoReturn

import torch
from torch import distributed, multiprocessing

from gpu_check.correctness import Rows, engine_shape, greedy_results
from gpu_check.driving import make_config
from gpu_check.invariance import InvarianceCheck
from gpu_check.scale import Scale
from tailrace_workers.distributed.communicator import Communicator, host_store, join_store
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.engine.core import Engine
from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.protocol.placement import Placement, Rendezvous
from tailrace_workers.scheduling.plan import StepPlan
from tailrace_workers.startup.decoder import start_runner

_HOST = "127.0.0.1"


class _Queues(dict[int, SimpleQueue]):
    """In place of the leader's sockets, which need msgspec."""

    def broadcast(self, plan: StepPlan | None) -> None:
        for plans in self.values():
            plans.put(plan)


def group(scale: Scale) -> Rows:
    on_gpu = scale.device.type == "cuda"
    library, ranks = ("NCCL", torch.cuda.device_count()) if on_gpu else ("gloo", 2)
    yield f"Collectives, {library}, {ranks} ranks", partial(_spawn, _exchange, scale, ranks)
    for tensor, pipeline in ((2, 1), (1, 2), (2, 2)):
        if tensor * pipeline <= ranks:
            yield (
                f"TP={tensor} x PP={pipeline} against one rank",
                partial(_spawn, _match_one_rank, scale, tensor * pipeline, tensor, pipeline),
            )
    if on_gpu and ranks > 1:  # The interpreter would take a minute.
        tensor = min(ranks, 4)
        same_bits = partial(_spawn, _keep_bits, scale)
        yield f"Same bits in any batch, TP={tensor}", partial(same_bits, tensor, tensor, 1)
        yield "Same bits with PP=2 as with one rank", partial(same_bits, 2, 1, 2)


def _spawn(work: Callable[..., None], scale: Scale, ranks: int, *arguments: int) -> None:
    method = "spawn" if scale.device.type == "cuda" else "fork"  # CUDA does not survive a fork.
    store, context = host_store(_HOST), multiprocessing.get_context(method)
    queues = _Queues({rank: context.SimpleQueue() for rank in range(ranks)})
    task = scale, store.port, queues, *arguments
    multiprocessing.start_processes(work, task, ranks, start_method=method)


def _exchange(rank: int, scale: Scale, port: int, queues: _Queues) -> None:
    ranks, device = len(queues), scale.device
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    store = join_store(_HOST, port)
    communicator = Communicator(store, rank, ranks, _HOST, device)
    own = torch.full((1024,), rank + 1.0, device=device)
    assert [float(part[0]) for part in communicator.all_gather(own)] == list(range(1, ranks + 1))
    sums = communicator.all_reduce, communicator.sum_in_order, communicator.sum_by_slices
    assert all(add(own.clone()).eq(ranks * (ranks + 1) / 2).all() for add in sums)
    communicator.broadcast(own)
    assert own.eq(1).all()
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            totals = torch.stack([add(own * 2) for add in sums])
        own.fill_(3)
        graph.replay()
        assert totals.eq(6 * ranks).all(), "a sum went wrong inside a graph"
    _leave(store, rank, ranks)


def _match_one_rank(
    rank: int, scale: Scale, port: int, queues: _Queues, tensor: int, pipeline: int
) -> None:
    shape = engine_shape(scale)
    options = {"num_gpu_blocks_override": 1000, "kernel_backend": scale.bulk_backend}
    make = partial(make_config, scale, shape, torch.float32, **options)
    config = make(tensor_parallel_size=tensor, pipeline_parallel_size=pipeline)
    engine, store = _lead_or_follow(rank, config, port, queues)
    together = greedy_results(scale, shape, engine)
    queues.broadcast(None)
    alone = greedy_results(scale, shape, Engine(make()))
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=0)
    _leave(store, rank, config.ranks)


def _keep_bits(
    rank: int, scale: Scale, port: int, queues: _Queues, tensor: int, pipeline: int
) -> None:
    model = scale, engine_shape(scale), scale.dtypes[0]
    check = InvarianceCheck(*model)
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    engine, store = _lead_or_follow(
        rank, make_config(*model, **check.settings, **sizes), port, queues
    )
    if tensor > 1:  # Its bits are its own.
        check.engine = engine
    check.batched(engine)
    queues.broadcast(None)
    _leave(store, rank, tensor * pipeline)


def _lead_or_follow(
    rank: int, config: EngineConfig, port: int, queues: _Queues
) -> tuple[Engine, distributed.Store]:
    """Only the leader returns."""
    placement = Placement(rank, Rendezvous(_HOST, port, b""), _HOST, rank, config.ranks)
    store = join_store(_HOST, port)
    own = ParallelState(config, placement, store)
    if not own.is_leader:
        start_runner(config, own).follow(queues[rank])
        _leave(store, rank, config.ranks)
    del queues[rank]
    return Engine(config, own, queues), store


def _leave(store: distributed.Store, rank: int, ranks: int) -> NoReturn:
    """Together, and without tearing NCCL down, which can hang while graphs hold its operations."""
    store.set(f"done {rank}", "")
    store.wait([f"done {other}" for other in range(ranks)])
    os._exit(0)
