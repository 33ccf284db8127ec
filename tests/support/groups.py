"""A parallel group whose ranks are threads of this process, joined through real gloo."""

import queue
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numba
import pytest
import torch
from torch.distributed import HashStore

from support.engines import make_config
from tailrace_kernels.cpu.intrinsics import target
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.engine.core import Engine
from tailrace_workers.protocol.placement import Placement
from tailrace_workers.startup.decoder import start_runner


class _Queues(dict):
    def broadcast(self, plan):
        for plans in self.values():
            plans.put(plan)

    def load_adapter(self, load, report):
        for runner in self.runners.values():
            runner.result().adapter_loader.start(load, report)


@contextmanager
def threaded_group(model, tensor, pipeline, **arguments):
    """Gives the leader's engine."""
    numba.get_num_threads()  # This starts Numba's threads.
    if not target.has_fast_threads():
        pytest.skip("without OpenMP, Numba's kernels cannot be called from two threads")
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    config, store = make_config(model, **sizes, **arguments), HashStore()
    followers = _Queues({rank: queue.SimpleQueue() for rank in range(config.ranks)})
    del followers[config.leader_rank]
    followers.runners = {rank: Future() for rank in followers}

    def group(rank):
        return ParallelState(config, Placement(rank, None, "127.0.0.1", 0, config.ranks), store)

    def follow(rank):
        runner = start_runner(config, group(rank))
        followers.runners[rank].set_result(runner)
        runner.follow(followers[rank])

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(len(followers)) as pool:
        following = [pool.submit(follow, rank) for rank in followers]
        try:
            yield Engine(config, group(config.leader_rank), followers)
        except BaseException:
            traceback.print_exc()  # A follower may now wait in a collective for ever.
            raise
        finally:
            followers.broadcast(None)
            torch.set_num_threads(threads)
            for follower in following:
                follower.result()
