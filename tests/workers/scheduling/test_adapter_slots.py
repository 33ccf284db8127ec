"""The scheduler with more adapters than slots, and loads that take their time or fail."""

import random

import pytest

from support.engines import Outcome
from support.scheduling import STOP, CheckingRunner, chunks_of, commit, next_token
from tailrace_workers.protocol.messages import (
    BACKGROUND,
    Adapter,
    AddRequest,
    Sampling,
    SchedulerStats,
)
from tailrace_workers.scheduling.cost import CostModel
from tailrace_workers.scheduling.plan import AdapterReport, PoolConfig, SchedulerConfig
from tailrace_workers.scheduling.scheduler import Scheduler

A, B, C, D = ADAPTERS = [Adapter(name, None, digest=name * 64) for name in "abcd"]
LOST_COPY = A._replace(source="lost")


class Simulation:
    """Checks that each step finds its adapters loaded, and reads no block of another adapter."""

    def __init__(self, config, ahead=0, load_steps=lambda: 2):
        self.scheduler, self.runner = Scheduler(config), CheckingRunner(config)
        self.config, self.ahead, self.load_steps = config, ahead, load_steps
        self.requests, self.outcomes, self.launched = [], [], []
        self.loading, self.loads, self.preemptions = {}, [], 0
        self.slots, self.slot_by_row, self.writers = {}, {}, {}

    def add(self, adapter, max_tokens=4, priority=0, prompt=(1, 2, 3), **settings):
        sampling = Sampling(max_tokens, **settings)
        request = AddRequest(
            len(self.requests), list(prompt), [], sampling, priority, None, adapter
        )
        self.requests.append(request)
        self.outcomes.append(Outcome())
        self.scheduler.add(request)
        return self.outcomes[-1]

    def step(self):
        """Returns the ids of the step's sequences."""
        self._load()
        plan = self.scheduler.schedule()
        self.preemptions += plan.preemptions
        self.slot_by_row |= {each.req_index: each.adapter_slot for each in plan.new_requests}
        rows = [chunk.req_index for chunk in chunks_of(plan, self.config.block_size)]
        ids = [self.scheduler.sequence_id(row) for row in rows]
        if rows:
            self.launched.append((self.runner.execute(plan), {self.slot_by_row[r] for r in rows}))
        for row, sequence_id in zip(rows, ids, strict=True):
            adapter, slot = self.requests[sequence_id].adapter, self.slot_by_row[row]
            digest = adapter and adapter.digest
            assert digest == (None if slot is None else self.slots[slot])
            self.writers |= dict.fromkeys(self.runner.written[row], digest)
            assert {self.writers[block] for block in self.runner.used[row]} == {digest}
        if self.launched and (len(self.launched) > self.ahead or not rows):
            for output in commit(self.scheduler, self.launched.pop(0)[0]):
                self.outcomes[output.sequence_id].add(output)
        return ids

    def _load(self):
        for slot, (adapter, steps_left) in list(self.loading.items()):
            self.loading[slot] = adapter, steps_left - 1
            if not steps_left:
                del self.loading[slot]
                error = "lost" if adapter == LOST_COPY else None
                self.slots[slot] = error or adapter.digest
                for sequence_id in self.scheduler.finish_load(AdapterReport(slot, error)):
                    self.scheduler.remove(sequence_id)
                    self.outcomes[sequence_id].failure = error
        for slot, adapter in self.scheduler.assign_adapters():
            assert slot < self.config.max_loras and slot not in self.loading
            assert not any(slot in used for _, used in self.launched)
            self.slots[slot], self.loading[slot] = "loading", (adapter, self.load_steps())
            self.loads.append(adapter)

    def run(self):
        for _ in range(5000):
            if not self.scheduler.has_work:
                return
            self.step()
        raise AssertionError("it does not end")


def roomy(max_loras, **options):
    config = SchedulerConfig(64, 256, (PoolConfig(2000),), 4, True, 64, max_loras=max_loras)
    return Simulation(config, **options)


@pytest.mark.parametrize(("ahead", "stages"), [(0, 1), (1, 1), (2, 3)])
def test_every_sequence_gets_its_own_adapter_and_tokens_under_pressure(ahead, stages):
    for seed in range(40):
        run_at_random(random.Random(seed), ahead, stages)


def run_at_random(rng, ahead, stages):
    size = rng.choice([1, 4])
    pools = [PoolConfig(rng.choice([48, 160]) // size)]
    pools += rng.sample([PoolConfig(40, 4), PoolConfig(6, holds_states=True)], rng.randint(0, 1))
    cost = rng.choice([CostModel(), CostModel(0.3, 0.5, 1.5)])
    limits = rng.randint(1, 8), rng.randint(1, 40)
    config = SchedulerConfig(*limits, tuple(pools), size, True, 8, stages, cost, rng.randint(1, 3))
    simulation = Simulation(config, ahead, load_steps=lambda: rng.randint(0, 5))
    priorities = rng.choice([[0], [0, BACKGROUND], [-1, 0, 0, 3, BACKGROUND]])
    stem, aborted = rng.choices(range(1, 11), k=24), set()
    while len(simulation.requests) < 30:
        while rng.random() < 0.3:
            simulation.add(
                adapter=rng.choice([None, *ADAPTERS, *ADAPTERS, LOST_COPY]),
                max_tokens=rng.randint(0, 20),
                priority=rng.choice(priorities),
                prompt=stem[: rng.randint(1, 24)],
                stop_token_ids=(STOP,),
                prompt_logprobs=rng.choice([None, None, 1]),
            )
        simulation.step()
        if simulation.requests and rng.random() < 0.1:
            aborted.add(victim := rng.randrange(len(simulation.requests)))
            simulation.scheduler.remove(victim)
    simulation.run()

    for request, outcome in zip(simulation.requests, simulation.outcomes, strict=True):
        if outcome.failure:
            assert request.adapter == LOST_COPY
        elif request.sequence_id not in aborted:
            tokens, prompt = [], request.prompt_token_ids
            while len(tokens) < request.sampling.max_tokens and STOP not in tokens:
                tokens.append(next_token(prompt + tokens))
            scored = list(range(len(prompt) - 1)) if request.sampling.prompt_logprobs else []
            assert outcome == Outcome(tokens, [], scored, "stop" if STOP in tokens else "length")
    assert simulation.scheduler.stats == SchedulerStats(0, 0, 0.0)
    # No slot is left with a user.
    fresh = [A._replace(digest=str(slot)) for slot in range(config.max_loras)]
    for adapter in fresh:
        simulation.add(adapter)
    while simulation.loading:
        simulation.step()
    simulation.step()
    assert simulation.loads[-len(fresh) :] == fresh


@pytest.mark.parametrize("max_loras", [1, 2])
def test_a_flood_for_the_loaded_adapters_does_not_starve_another(max_loras):
    simulation, late = roomy(max_loras, ahead=1), None
    for step in range(50):
        for adapter in ADAPTERS[:max_loras]:
            simulation.add(adapter, max_tokens=10)
        if step == 20:
            late = simulation.add(D)
        simulation.step()
    assert late.finish_reason == "length"
    assert simulation.preemptions == 0


def test_a_sequence_that_waits_for_a_slot_or_a_load_delays_no_other():
    simulation = roomy(max_loras=2, load_steps=lambda: 1000 if simulation.loads else 0)
    simulation.add(A, max_tokens=100)
    simulation.step()
    simulation.add(B), simulation.add(C), simulation.add(None)
    assert simulation.step() == [0, 3]
    assert simulation.scheduler.stats.waiting == 2


def test_requests_for_alternating_adapters_run_in_batches():
    simulation = roomy(max_loras=1)
    for adapter in [A, B, C] * 10:
        simulation.add(adapter)
    simulation.run()
    assert simulation.loads == [A, B, C]


def test_the_least_recently_used_adapter_is_evicted():
    simulation = roomy(max_loras=2)
    for adapter in (A, B, A, C, A, B):
        simulation.add(adapter)
        simulation.run()
    assert simulation.loads == [A, B, C, B]


def test_an_urgent_sequence_takes_the_slot_of_background_work():
    simulation = roomy(max_loras=1, ahead=1)
    background = simulation.add(A, max_tokens=100, priority=BACKGROUND)
    for _ in range(10):
        simulation.step()
    live = simulation.add(B)
    for _ in range(12):
        simulation.step()
    assert live.finish_reason == "length" and simulation.preemptions == 1
    simulation.run()
    assert len(background.token_ids) == 100
