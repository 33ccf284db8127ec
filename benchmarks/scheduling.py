"""The host's CPU time for a step on a GPU: scheduling, building inputs, committing and encoding.

All of the leader's own code runs, but replaying a graph does nothing.
"""

import dataclasses
import itertools
import socket
import statistics
import time
from types import SimpleNamespace

import torch

from gpu_check.shapes import TINY
from tailrace_kernels.gpu.backend import TritonBackend
from tailrace_workers.engine.front_end import FrontEndConnection
from tailrace_workers.engine.process import keep_collector_out_of_steps
from tailrace_workers.execution.model_runner import ModelRunner
from tailrace_workers.protocol import wire
from tailrace_workers.protocol.messages import AddRequest, Sampling, StepOutputs
from tailrace_workers.scheduling.plan import PoolConfig, SchedulerConfig
from tailrace_workers.scheduling.scheduler import Scheduler

PARTS = ("schedule", "build inputs", "commit", "encode")
WARM_STEPS, STEPS = 140, 320


def runner_without_model(config, max_length, vocab_size=8):
    shape = dataclasses.replace(TINY, vocab_size=vocab_size)
    model = SimpleNamespace(shape=shape, output_width=8, adapters=None)
    backend = TritonBackend(torch.device("cpu"), torch.float16)
    parallel = SimpleNamespace(
        is_leader=True,
        is_first_stage=True,
        is_last_stage=True,
        shard=SimpleNamespace(vocabulary=range(vocab_size)),
        broadcast_from_leader=None,
    )
    runner = ModelRunner(model, backend, parallel, None, config, max_length, uses_graphs=True)
    runner.graphs.run = lambda *_: None
    return runner


def measure(running, waiting=0, outputs=1000, temperature=0.0, states=False):
    """Milliseconds for each of `PARTS`. Requests that end are replaced, which scheduling pays."""
    pools = (PoolConfig(50 * running), PoolConfig(4 * running, holds_states=True))
    config = SchedulerConfig(running, 8192, pools if states else pools[:1], 16, True, 512)
    scheduler, runner = Scheduler(config), runner_without_model(config, 2048)
    ours, theirs = socket.socketpair()
    front_end = FrontEndConnection(ours, range(2**40))
    front_end.sender.send = wire.encode
    ids = itertools.count()

    def add(max_tokens):
        index = next(ids)
        sampling = Sampling(max_tokens, stop_token_ids=(2,), temperature=temperature, seed=index)
        scheduler.add(AddRequest(index, [index] * (120 + index % 16), [], sampling))
        front_end.open_ids.add(index)

    for index in range(running + waiting):  # Short ones end evenly, and not all in one step.
        add(outputs if outputs > WARM_STEPS + STEPS else 1 + index % outputs)
    launched, times = runner.sample(runner.forward(scheduler.schedule()), None), []
    for _ in range(WARM_STEPS + STEPS):
        clock = [time.thread_time()]
        while len(front_end.open_ids) < running + waiting:
            add(outputs)
        plan = scheduler.schedule()
        clock.append(time.thread_time())
        before, launched = launched, runner.sample(runner.forward(plan), None)
        clock.append(time.thread_time())
        plain, full = scheduler.commit(before.result())
        clock.append(time.thread_time())
        wire.encode(plan)  # For followers.
        front_end.send_step(StepOutputs(full, scheduler.stats, plain_outputs=plain), all_live=None)
        clock.append(time.thread_time())
        times.append([stop - start for start, stop in itertools.pairwise(clock)])
    assert plan.num_sequences > 0.95 * running
    front_end.sender.close()
    theirs.close()
    return [1000 * statistics.mean(part) for part in zip(*times[WARM_STEPS:], strict=True)]


WORKLOADS = {
    "greedy decodes": {},
    "greedy decodes, 10,000 waiting": {"waiting": 10_000},
    "sampled decodes": {"temperature": 1.0},
    "greedy decodes, with recurrent states": {"states": True},
    "128 in and 128 out": {"outputs": 128},
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_collector_out_of_steps()
    for running, (name, options) in itertools.product((256, 1024), WORKLOADS.items()):
        parts = measure(running, **options)
        listed = ", ".join(f"{part} {ms:.3f}" for part, ms in zip(PARTS, parts, strict=True))
        print(f"{running} running, {name}: {sum(parts):.2f} ms ({listed})")
