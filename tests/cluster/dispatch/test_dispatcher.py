"""Requests through the losses and drains of replicas."""

import asyncio
import random

import pytest

from support.dispatch import Cluster, next_token
from tailrace import EngineDeadError
from tailrace.config.lora_modules import NamedAdapter
from tailrace.errors import ContextLengthError
from tailrace_workers.protocol.messages import (
    Adapter,
    SchedulerStats,
    SequenceOutput,
    StepOutputs,
)


def shake(cluster, rng, collectors):
    action, groups = rng.random(), cluster.groups
    if action < 0.03 and groups:
        rng.choice(groups).engine.close()
    elif action < 0.05 and len(groups) > 1:
        cluster.dispatcher.drain(rng.choice(groups))
        cluster.join()
    elif action < 0.06 and len(groups) == 1:
        cluster.dispatcher.drain(groups[0])
    elif action < 0.08 and (draining := [g for g in groups if g.status == "draining"]):
        cluster.dispatcher.remove_replica(draining[0])
    elif action < 0.2 and cluster.dispatcher.restarting:
        cluster.join(rng.choice([4096, 4080]))
    elif action < 0.23:
        cluster.front_end.abort(rng.choice(collectors))
    else:
        cluster.step()


@pytest.mark.parametrize("seed", range(40))
async def test_outputs_and_counts_are_exact_through_losses_drains_and_aborts(parts, seed):
    rng, collectors = random.Random(seed), []
    cluster = Cluster(parts, rng.randint(1, 3), max_retries=1000)
    for _ in range(40):
        settings = {"n": rng.randint(1, 3), "max_tokens": rng.randint(1, 12), "stop": "at"}
        prompt, priority = rng.choices(range(3, 9), k=rng.randint(1, 70)), rng.choice([-1, 0, 0])
        scored = rng.choice([None, 0]) if settings["n"] == 1 else None
        collectors.append(await cluster.start(prompt, priority, prompt_logprobs=scored, **settings))
        for _ in range(rng.randint(0, 6)):
            shake(cluster, rng, collectors)
    cluster.finish()

    outputs = [await anext(collector) for collector in collectors]
    for output, collector in zip(outputs, collectors, strict=True):
        prompt, params = output.prompt_token_ids, collector.request.params
        for choice in output.outputs:
            tokens = choice.token_ids
            assert tokens == [
                next_token(prompt + tokens[:n], choice.index) for n in range(len(tokens))
            ]
            assert choice.finish_reason != "length" or len(tokens) == params.max_tokens
        if output.prompt_logprobs and output.outputs[0].token_ids:
            scores = [
                -one[id_].logprob
                for one, id_ in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
            ]
            assert scores == list(range(len(prompt) - 1))
    choices = [choice for output in outputs for choice in output.outputs]
    begun = [out for out in outputs if any(choice.token_ids for choice in out.outputs)]
    assert cluster.metric("vllm:generation_tokens_total") == sum(len(c.token_ids) for c in choices)
    assert cluster.metric("vllm:prompt_tokens_total") == sum(len(o.prompt_token_ids) for o in begun)
    for reason in ("stop", "length", "abort", "error"):
        expected = sum(choice.finish_reason == reason for choice in choices)
        assert cluster.metric("vllm:request_success_total", finished_reason=reason) == expected
    assert cluster.metric("vllm:e2e_request_latency_seconds_count") == len(choices)
    assert cluster.metric("vllm:request_max_num_generation_tokens_count") == len(outputs)
    gaps = sum(max(len(choice.token_ids) - 1, 0) for choice in choices)
    assert cluster.metric("vllm:inter_token_latency_seconds_count") == gaps
    for group in cluster.groups:
        assert not (group.engine.sequences or group.live_sequences or group.unproven)
    assert cluster.metric("vllm:num_requests_running") == 0
    assert cluster.metric("vllm:num_requests_waiting") == cluster.dispatcher.queued_requests == 0


async def test_requests_wait_for_the_only_group_and_its_index_is_reused(parts):
    cluster = Cluster(parts, 1)
    old = await cluster.start()
    cluster.step(3)
    cluster.groups[0].engine.close()
    with pytest.raises(EngineDeadError, match="starting"):
        cluster.front_end.check_health()
    cluster.front_end.check_admission()
    new = await cluster.start(n=2)
    assert cluster.metric("vllm:num_requests_waiting") == 3
    assert cluster.metric("tailrace_healthy_groups") == 0
    cluster.finish()
    assert (await anext(old)).outputs == (await anext(new)).outputs[:1]
    assert list(cluster.front_end.metrics.engines) == [0]
    for name in ("group_restarts_total", "resumed_streams_total", "resume_pause_seconds_count"):
        assert cluster.metric(f"tailrace_{name}") == 1


async def test_a_prompt_is_sent_once_for_all_choices_also_on_resume(parts):
    cluster = Cluster(parts, 1)
    await cluster.start([5] * 4000, n=128)
    first = cluster.groups[0].engine
    cluster.step(3)
    first.close()
    for engine in (first, cluster.join().engine):
        assert len(engine.sequences) == 128
        assert 4000 < engine.received_bytes < 2 * 4000


async def test_a_group_that_never_returns_is_an_error_and_no_hang(parts):
    cluster = Cluster(parts, 1, restart_timeout_s=0.01)
    collector = await cluster.start()
    cluster.groups[0].engine.close()
    with pytest.raises(EngineDeadError, match="no worker group"):
        await anext(collector)
    with pytest.raises(EngineDeadError):
        cluster.front_end.check_admission()
    cluster.join()
    cluster.front_end.check_health()


async def test_a_retired_group_is_not_awaited_beside_a_lost_one(parts):
    cluster = Cluster(parts, 2, routing="round_robin")
    await cluster.start()
    retiring, lost = cluster.groups
    cluster.dispatcher.drain(retiring)
    lost.engine.close()
    cluster.dispatcher.remove_replica(retiring)
    cluster.join()
    assert not cluster.dispatcher.restarting


async def test_requests_wait_for_the_successor_of_the_only_group(parts, monkeypatch):
    loop, cluster = asyncio.get_running_loop(), Cluster(parts, 1, restart_timeout_s=600)
    start = loop.time()

    async def wait_until(seconds):
        monkeypatch.setattr(loop, "time", lambda: start + seconds)
        for _ in range(2):
            await asyncio.sleep(0)

    cluster.dispatcher.drain(cluster.groups[0])
    collector = await cluster.start()
    await wait_until(590)
    cluster.finish()
    assert (await anext(collector)).finished

    cluster.dispatcher.drain(cluster.groups[0])
    collector = await cluster.start()
    await wait_until(590 + 601)
    with pytest.raises(EngineDeadError, match="no worker group"):
        await anext(collector)


@pytest.mark.parametrize(("steps", "tokens"), [(0, 45), (10, 45), (46, 45), (51, 50)])
async def test_a_request_goes_on_in_a_smaller_cache_until_that_is_full(parts, steps, tokens):
    cluster = Cluster(parts, 1)
    cluster.groups[0].engine.close()
    cluster.join(cache_tokens=64)
    collector = await cluster.start(max_tokens=None)
    cluster.step(steps)
    too_long = await cluster.start([5] * 48)
    cluster.groups[0].engine.close()
    cluster.join(cache_tokens=48)
    cluster.finish()
    (choice,) = (await anext(collector)).outputs
    assert (len(choice.token_ids), choice.finish_reason) == (tokens, "length")
    with pytest.raises(ContextLengthError, match="now holds 48"):
        await anext(too_long)


async def test_a_resumed_request_goes_to_a_cache_that_holds_all_of_it(parts):
    cluster = Cluster(parts, 2, routing="round_robin")
    collectors = [await cluster.start([5] * 4090, max_tokens=None) for _ in range(4)]
    cluster.join(cache_tokens=4092)
    assert cluster.front_end.max_model_len == 4092
    cluster.dispatcher.remove_replica(cluster.groups[0])
    cluster.finish()
    assert [len((await anext(c)).outputs[0].token_ids) for c in collectors] == [6] * 4


async def test_a_failed_sequence_ends_its_own_request_once_and_no_other(parts):
    cluster = Cluster(parts, 1)
    failing, other = await cluster.start(n=2), await cluster.start()
    (replica,) = cluster.groups
    first, second, third = replica.engine.sequences
    outputs = [
        SequenceOutput(first, [], failure="no memory"),
        SequenceOutput(second, [300], finish_reason="length"),
        SequenceOutput(third, [300]),
    ]
    replica.engine.listener.on_outputs(StepOutputs(outputs, SchedulerStats()))
    with pytest.raises(RuntimeError, match="no memory"):
        await anext(failing)
    assert list(replica.engine.sequences) == [third]
    assert (replica.live_sequences, other.logs[0].token_ids) == (1, [300])
    assert not other.ended


async def test_a_draining_group_finishes_its_requests_and_gets_no_more(parts):
    cluster = Cluster(parts, 2, max_retries=0)
    first = await cluster.start()
    draining = cluster.dispatcher.replicas[cluster.index_of(first)]
    cluster.dispatcher.drain(draining)
    assert draining.index not in [cluster.index_of(await cluster.start()) for _ in range(4)]
    cluster.finish()
    assert (await anext(first)).finished and not draining.engine.is_up
    assert cluster.metric("tailrace_resumed_streams_total") == 0
    assert cluster.metric("tailrace_group_restarts_total") == 0


async def test_requests_that_wait_for_an_adapters_slot_hold_up_no_others(parts):
    cluster = Cluster(parts, groups=1)
    adapter = NamedAdapter("a", "a", "base", Adapter("a", None, "00"))
    for _ in range(100):
        await cluster.start(adapter=adapter)
    await cluster.start()
    sent = [each.adapter for each in cluster.groups[0].engine.sequences.values()]
    assert sent == [adapter.pinned] * 64 + [None]
    cluster.finish()
