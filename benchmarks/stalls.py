"""The longest that one heavy request keeps the engine's host busy at a time, without the model."""

import gc
import random
import time

import msgspec
import torch

from scheduling import runner_without_model
from tailrace_workers.engine.validation import validation_error
from tailrace_workers.protocol import wire
from tailrace_workers.protocol.messages import AddChoices, Choice, Sampling
from tailrace_workers.scheduling.plan import PoolConfig, SchedulerConfig, StepResult
from tailrace_workers.scheduling.scheduler import Scheduler

VOCAB_SIZE, MAX_LENGTH = 49_152, 131_072


class Host:
    """Each method returns its milliseconds of CPU time."""

    def __init__(self, num_blocks):
        config = SchedulerConfig(
            256, 2048, (PoolConfig(num_blocks),), 16, True, background_budget=256
        )
        self.scheduler = Scheduler(config)
        self.runner = runner_without_model(config, MAX_LENGTH, VOCAB_SIZE)

    def add(self, ids, prompt, sampling):
        choices = {sequence_id: Choice(index, []) for index, sequence_id in enumerate(ids)}
        message = msgspec.msgpack.encode(AddChoices(choices, prompt, sampling))
        start = time.thread_time()
        added = msgspec.msgpack.decode(message, type=AddChoices)
        assert not validation_error(added, VOCAB_SIZE, MAX_LENGTH, has_lora=False)
        for request in added.split():
            self.scheduler.add(request)
        return 1000 * (time.thread_time() - start)

    def abort(self, ids):
        start = time.thread_time()
        for sequence_id in ids:
            self.scheduler.remove(sequence_id)
        return 1000 * (time.thread_time() - start)

    def step(self):
        """With encoding the plan for followers."""
        start = time.thread_time()
        plan = self.scheduler.schedule()
        wire.encode(plan)
        self.runner.forward(plan)
        self.scheduler.commit(StepResult([7] * len(plan.sampled_req_indices)))
        return 1000 * (time.thread_time() - start)


def random_prompt(length):
    return random.Random(length).choices(range(VOCAB_SIZE), k=length)


def many_choices(name, length, **settings):
    host, choices = Host(num_blocks=20_000), range(128)
    adding = host.add(choices, random_prompt(length), Sampling(500, **settings))
    steps = [host.step()]
    while host.scheduler.stats.waiting:
        steps.append(host.step())
    print(
        f"n=128 on {length} tokens{name}: {adding:.0f} ms to add, {max(steps):.0f} for the longest "
        f"step, {host.abort(choices):.0f} to abort"
    )


def blocked_waiter():
    host, prompt = Host(num_blocks=6400), random_prompt(100_000)
    host.add([0], prompt, Sampling(1))
    while host.scheduler.has_work:
        host.step()
    host.add([1], random_prompt(1000), Sampling(1000))
    host.step()
    without = sum(host.step() for _ in range(200)) / 200
    adding = host.add([2], prompt + random_prompt(2000), Sampling(1))
    first = host.step()
    beside = sum(host.step() for _ in range(200)) / 200
    assert host.scheduler.stats.waiting == 1
    print(
        f"A blocked waiter with 100000 cached tokens: {adding + first:.0f} ms to add and look up, "
        f"then {beside - without:.2f} more for each step"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()  # As a rank does.
    many_choices("", 32_000)
    many_choices(", with a repetition penalty", 32_000, repetition_penalty=1.1)
    many_choices("", 130_000)
    biases = tuple((token, 1.0) for token in range(1024))
    stops = tuple(range(2000, 3024))
    many_choices(", with 1024 biases and stops", 17, logit_bias=biases, stop_token_ids=stops)
    blocked_waiter()
