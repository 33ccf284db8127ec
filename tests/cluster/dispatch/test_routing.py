"""Queues, the choice of a replica, and the load that autoscaling sees."""

import pytest

from support.dispatch import MAX_NUM_SEQS, Cluster
from tailrace.errors import OverloadedError
from tailrace.serve.autoscaling import wanted_groups
from tailrace_workers.protocol.messages import (
    BACKGROUND,
    SchedulerStats,
    StepOutputs,
)


async def test_batch_jobs_count_as_tokens_but_not_as_a_queue_or_a_delay(parts):
    cluster = Cluster(parts, 1)
    for _ in range(100):
        await cluster.start(priority=BACKGROUND, max_tokens=2)
    assert cluster.metric("vllm:num_requests_waiting") == 0
    cluster.finish()
    assert cluster.metric("vllm:generation_tokens_total") == 200
    assert cluster.metric("vllm:time_to_first_token_seconds_count") == 0


async def test_the_queue_is_bounded_but_for_batch_jobs(parts):
    cluster = Cluster(parts, 1, max_queued_requests=2)
    for _ in range(MAX_NUM_SEQS + 2):
        cluster.front_end.check_admission()
        last = await cluster.start()
    with pytest.raises(OverloadedError, match="2 requests"):
        cluster.front_end.check_admission()
    cluster.step()
    with pytest.raises(OverloadedError):
        cluster.front_end.check_admission()
    cluster.front_end.abort(last)
    for _ in range(100):
        await cluster.start(priority=BACKGROUND)
    cluster.front_end.check_admission()
    assert cluster.metric("tailrace_rejected_requests_total", reason="queue_full") == 2


async def test_only_live_requests_that_have_not_begun_expire(parts):
    cluster = Cluster(parts, 1, queue_timeout_s=0.2)
    begun, job = await cluster.start(n=MAX_NUM_SEQS), await cluster.start(priority=BACKGROUND)
    cluster.step()
    with pytest.raises(OverloadedError, match=r"waited 0\.2 s"):
        await anext(await cluster.start())
    cluster.finish()
    assert (await anext(begun)).finished and (await anext(job)).finished


async def test_an_urgent_request_passes_both_queues_and_a_new_group_shares_them(parts):
    cluster = Cluster(parts, 1)
    for _ in range(200):
        await cluster.start()
    urgent = await cluster.start(priority=-1, max_tokens=1)
    cluster.step(2)
    assert urgent.ended
    assert cluster.join().requests


async def test_a_prefix_stays_with_its_group_until_that_is_too_loaded(parts):
    cluster = Cluster(parts, 3)
    documents = [[10 + n] * 2000 for n in range(3)]
    indices = []
    for prompt in [*documents, *([*document, 5] for document in reversed(documents))]:
        indices.append(cluster.index_of(await cluster.start(prompt)))
        cluster.finish()
    assert indices == [0, 1, 2, 2, 1, 0]
    crowd = [cluster.index_of(await cluster.start(documents[1])) for _ in range(12)]
    assert crowd[:9] == [1] * 9 and 1 not in crowd[9:]


async def test_round_robin_ignores_prefixes(parts):
    cluster = Cluster(parts, 2, routing="round_robin")
    assert [cluster.index_of(await cluster.start([5] * 99)) for _ in range(4)] == [0, 1, 0, 1]


async def test_more_groups_are_wanted_for_a_queue_or_a_full_cache_but_not_for_jobs(parts):
    cluster = Cluster(parts, 1)
    for _ in range(20):
        await cluster.start(priority=BACKGROUND)
    cluster.step()
    assert wanted_groups(cluster.dispatcher) == 0
    await cluster.start(n=MAX_NUM_SEQS)
    cluster.step()
    assert wanted_groups(cluster.dispatcher) == 1
    cluster.groups[0].engine.max_num_seqs = 2 * MAX_NUM_SEQS  # As on a larger GPU.
    assert wanted_groups(cluster.dispatcher) == 0.5
    cluster.groups[0].process_outputs(StepOutputs([], SchedulerStats(MAX_NUM_SEQS, 20, 0.95)))
    assert 1 < wanted_groups(cluster.dispatcher) < 1.25
    for _ in range(20):
        await cluster.start()
    assert wanted_groups(cluster.dispatcher) == 2
