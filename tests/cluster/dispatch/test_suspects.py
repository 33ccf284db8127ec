"""The search for a request that ends every replica that runs it."""

import math
import random

import pytest

from support.dispatch import POISON, SLOW_POISON, Cluster, is_lethal
from tailrace import EngineDeadError
from tailrace_workers.protocol.messages import (
    BACKGROUND,
)


@pytest.mark.parametrize("retries", [2, 3])
@pytest.mark.parametrize("place", [0, 2, 9])
@pytest.mark.parametrize("poison", [POISON, SLOW_POISON])
async def test_a_poisonous_request_fails_alone(parts, retries, place, poison):
    cluster = Cluster(parts, 1, max_retries=retries)
    collectors = [await cluster.start([5, poison if n == place else n]) for n in range(10)]
    cluster.finish()
    with pytest.raises(EngineDeadError, match=f"{retries + 1} times in a row"):
        await anext(collectors.pop(place))
    assert [(await anext(c)).outputs[0].finish_reason for c in collectors] == ["length"] * 9
    assert cluster.metric("tailrace_group_restarts_total") == retries + 1
    assert cluster.metric("tailrace_rejected_requests_total", reason="retries") == 1


@pytest.mark.parametrize("seed", range(40))
async def test_only_poisonous_requests_fail_whenever_they_arrive(parts, seed):
    rng, collectors = random.Random(seed), []
    retries = rng.randint(2, 6)
    cluster = Cluster(parts, rng.randint(1, 3), max_retries=retries)
    poisons = {place: rng.choice([POISON, SLOW_POISON]) for place in rng.sample(range(40), 3)}
    for place in range(40):
        # A slow poison makes a token in each replica, and must not get to its end that way.
        max_tokens = 24 if place in poisons else rng.choice([3, 24])
        settings = {"n": rng.randint(1, 2), "max_tokens": max_tokens}
        priority = rng.choice([-1, 0, 0, BACKGROUND])
        collectors.append(await cluster.start([5, poisons.get(place, 6)], priority, **settings))
        for _ in range(rng.choice([0, 0, 1, 8])):
            cluster.step()
            if cluster.dispatcher.restarting and rng.random() < 0.5:
                cluster.join()
    cluster.finish()
    for place, collector in enumerate(collectors):
        if place in poisons:
            with pytest.raises(EngineDeadError, match="in a row"):
                await anext(collector)
        else:
            assert (await anext(collector)).finished
    assert cluster.metric("tailrace_group_restarts_total") <= len(poisons) * (retries + 1)


@pytest.mark.parametrize("seed", range(20))
async def test_suspects_take_few_turns(parts, seed):
    rng = random.Random(seed)
    cluster, count = Cluster(parts, 1), rng.randint(30, 64)
    culprit = rng.choice([None, rng.randrange(count)])
    collectors = [
        await cluster.start([5, POISON if place == culprit else 6], max_tokens=2)
        for place in range(count)
    ]
    cluster.lose_all(2)
    turns, previous = 0, set()
    for _ in range(3 * count):
        suspects = set(cluster.groups[0].suspects)
        turns += bool(suspects - previous)
        previous = suspects
        cluster.step()
        cluster.replace_lost()
    assert all(collector.ended for collector in collectors)
    assert cluster.metric("tailrace_rejected_requests_total", reason="retries") == (
        0 if culprit is None else 1
    )
    assert 2 <= turns <= math.ceil(math.sqrt(count)) * (1 if culprit is None else 2)


async def test_with_retries_to_spare_each_loss_halves_the_suspects(parts):
    cluster = Cluster(parts, 1, max_retries=6)
    for place in range(32):
        await cluster.start([5, 6 if place else POISON], max_tokens=2)
    sizes = []
    while not cluster.metric("tailrace_rejected_requests_total", reason="retries"):
        sequences = cluster.groups[0].engine.sequences.values()
        if any(map(is_lethal, sequences)):
            sizes.append(len(sequences))
        cluster.step()
        cluster.replace_lost()
    assert sizes == [32, 32, 16, 8, 4, 2, 1]
    assert cluster.metric("tailrace_group_restarts_total") == 7


async def test_a_culprit_that_its_client_sends_again_still_fails_alone(parts):
    cluster = Cluster(parts, 1)
    culprit = await cluster.start([POISON])
    innocent = [await cluster.start() for _ in range(20)]
    for _ in range(3):
        while not culprit.ended:
            cluster.step()
            cluster.replace_lost()
        culprit = await cluster.start([POISON], priority=-1)
    cluster.finish()
    assert [(await anext(c)).outputs[0].finish_reason for c in innocent] == ["length"] * 20
    assert cluster.metric("tailrace_group_restarts_total") == 4 * 4


async def test_a_last_try_gets_its_turn_under_steady_traffic(parts):
    cluster = Cluster(parts, 1, max_retries=2)
    suspect = await cluster.start(max_tokens=2)
    cluster.lose_all(1)
    cluster.join()
    cluster.groups[0].engine.close()
    for step in range(30):
        await cluster.start(max_tokens=2)
        if step == 3:
            cluster.dispatcher.remove_replica(cluster.join())
        cluster.step()
        assert step > 3 or not suspect.ended
    assert suspect.ended


async def test_other_groups_serve_during_last_tries(parts):
    cluster = Cluster(parts, 2, max_retries=2)
    suspects = [await cluster.start() for _ in range(4)]
    cluster.lose_all(2)
    new = await cluster.start(max_tokens=2)
    cluster.step(5)
    assert new.ended and not any(suspect.ended for suspect in suspects)


async def test_live_suspects_do_not_wait_for_a_suspect_of_a_batch_job(parts):
    cluster = Cluster(parts, 1)
    job = await cluster.start(priority=BACKGROUND)
    cluster.lose_all(2)
    other = cluster.join()
    live = await cluster.start()
    for _ in range(2):  # The group with the job is in doubt, so the request goes to the new one.
        assert cluster.index_of(live) == other.index
        other.engine.close()
        other = cluster.join()
    cluster.dispatcher.remove_replica(other)
    cluster.step()
    assert {state.collector for state in cluster.groups[0].suspects} == {job, live}


async def test_a_poisonous_request_is_kept_from_the_last_group(parts):
    cluster = Cluster(parts, 3)
    await cluster.start([POISON])
    cluster.step(10)
    assert len(cluster.groups) == 1


async def test_groups_that_die_together_cost_a_request_one_retry(parts):
    cluster = Cluster(parts, 8, max_retries=1)
    collectors = [await cluster.start() for _ in range(32)]
    cluster.step(3)
    for group in cluster.groups[:7]:
        group.engine.close()
    cluster.step(200)
    assert all(collector.ended for collector in collectors)
    assert [(await anext(c)).outputs[0].finish_reason for c in collectors] == ["length"] * 32


async def test_suspects_go_before_newer_requests(parts):
    cluster = Cluster(parts, 1)
    suspects = [await cluster.start(max_tokens=3) for _ in range(3)]
    cluster.lose_all(2)
    for _ in range(100):
        await cluster.start()
    cluster.step(15)
    assert all(suspect.ended for suspect in suspects)


async def test_losses_are_forgiven_after_progress(parts):
    cluster = Cluster(parts, 1, max_retries=1)
    collector = await cluster.start(max_tokens=100)
    for _ in range(4):
        cluster.step(20)
        cluster.groups[0].engine.close()
        cluster.join()
    cluster.finish()
    assert len((await anext(collector)).outputs[0].token_ids) == 100
