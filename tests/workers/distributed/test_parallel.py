"""Tensor and pipeline parallelism give what one rank gives."""

import dataclasses
import random
import threading
from collections import defaultdict

import pytest
import torch
from llguidance import LLMatcher

from support.accuracy import worst_error
from support.checkpoints import FAMILY_SAMPLES, MODEL, load_oracle, save_tiny
from support.commands import adding
from support.engines import (
    Outcome,
    kernels_unchecked,
    make_config,
    make_engine,
    run,
    run_one,
    run_requests,
)
from support.groups import threaded_group
from tailrace_kernels.cpu.backend import CpuBackend
from tailrace_workers.distributed.communicator import Communicator
from tailrace_workers.distributed.sharding import shard_of
from tailrace_workers.execution.model_runner import ModelRunner
from tailrace_workers.models.decoder import Decoder
from tailrace_workers.models.weights import SafetensorsWeights
from tailrace_workers.protocol.messages import AddRequest, EngineCommands, Sampling, SchedulerStats
from tailrace_workers.startup import cache_size

SETTINGS = [
    {"prompt_logprobs": 1},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 1.2, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"temperature": 1.0, "grammar": LLMatcher.grammar_from_regex("[a-k]{4,7}cat")},
]
REQUESTS = [
    (random.Random(n).choices(range(3, 300), k=3 + 7 * n), Sampling(8, seed=n, logprobs=2, **each))
    for n, each in enumerate(SETTINGS)
]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Three KV heads, like the default model, and five layers."""
    sizes = {"num_hidden_layers": 5, "num_key_value_heads": 3, "tie_word_embeddings": True}
    return save_tiny(tmp_path_factory.mktemp("deep"), **sizes)


@pytest.mark.parametrize(("query_heads", "kv_heads"), [(9, 3), (32, 8), (14, 2), (5, 5), (6, 1)])
def test_shards_cover_the_model_once(tiny, query_heads, kv_heads):
    base = make_config(tiny)
    shape = dataclasses.replace(
        base.shape, vocab_size=49_153, decoder_layers=base.shape.decoder_layers * 15
    )
    for width in range(1, query_heads + 1):
        config = dataclasses.replace(
            base, shape=shape, tensor_parallel_size=width, pipeline_parallel_size=4
        )
        shards = [shard_of(config, rank) for rank in range(config.ranks)]
        assert [len(shard.layers) for shard in shards[::width]] == [8, 8, 7, 7]
        heads = [shard.heads(query_heads, kv_heads) for shard in shards[:width]]
        for pieces, size in (
            ([queries for queries, _ in heads], query_heads),
            ([shard.units(1536) for shard in shards[:width]], 1536),
            ([shard.vocabulary for shard in shards[:width]], 49_153),
        ):
            assert all(pieces) and [i for piece in pieces for i in piece] == list(range(size))
        for queries, keys in heads:
            assert {head * kv_heads // query_heads for head in queries} == set(keys)
            assert len(queries) % len(keys) == 0


@pytest.mark.parametrize(
    ("family", "tensor", "pipeline", "backend"),
    [
        *((family, 2, 2, "cpu") for family in FAMILY_SAMPLES),
        ("llama", 6, 1, "cpu"),
        ("qwen2", 1, 4, "reference"),
        ("qwen3", 5, 1, "reference"),
        ("qwen3_next", 5, 1, "reference"),
    ],
)
def test_families_match_transformers(tmp_path, family, tensor, pipeline, backend):
    sizes = {"num_hidden_layers": 5, "num_key_value_heads": 3}
    save_tiny(tmp_path, torch.float32, family=family, **FAMILY_SAMPLES[family] | sizes)
    options = {"kernel_backend": backend, "max_num_batched_tokens": 30}
    with kernels_unchecked(), threaded_group(tmp_path, tensor, pipeline, **options) as engine:
        assert worst_error(engine, load_oracle(tmp_path), list(range(3, 300, 3)), 4) < 1e-4


def test_the_default_model_matches_transformers(pretrained_tokenizer):
    prompt = pretrained_tokenizer.encode("The capital of France is")
    with threaded_group(MODEL, 2, 2) as engine:
        assert worst_error(engine, load_oracle(MODEL), prompt, 4) < 0.05


@pytest.mark.parametrize(("tensor", "pipeline", "overlapped"), [(3, 1, True), (2, 2, False)])
def test_results_are_bit_identical_however_they_are_run(
    deep, tensor, pipeline, overlapped, monkeypatch
):
    monkeypatch.setattr(CpuBackend, "is_asynchronous", overlapped)
    tight = {"num_gpu_blocks_override": 10, "block_size": 4, "max_num_batched_tokens": 11}
    # The check would pad its steps, as a truly asynchronous backend allows.
    with kernels_unchecked(), threaded_group(deep, tensor, pipeline, **tight) as engine:
        alone = [run_one(engine, *request) for request in REQUESTS]
        together, preemptions = run(engine, REQUESTS * 2)
        assert preemptions > 0 and together == alone * 2
        add_requests = [
            AddRequest(n, p, alone[n].token_ids[:3], s) for n, (p, s) in enumerate(REQUESTS)
        ]
        for resumed, whole in zip(run_requests(engine, add_requests)[0], alone, strict=True):
            assert resumed.token_ids == whole.token_ids[3:]
            assert resumed.logprobs == whole.logprobs[3:]


@pytest.mark.parametrize("padded", [False, True])
def test_a_pipeline_with_random_cancels_gives_the_bits_of_one_rank(deep, padded, monkeypatch):
    expected = run(make_engine(deep), REQUESTS)[0]
    monkeypatch.setattr(CpuBackend, "is_asynchronous", padded)
    rng, outcomes, cancelled = random.Random(padded), [], set()
    tight = {"num_gpu_blocks_override": 20, "block_size": 4, "max_num_batched_tokens": 11}
    with threaded_group(deep, 1, 3, **tight) as engine:
        while len(outcomes) < 40 or engine.has_work:
            if len(outcomes) < 40 and rng.random() < 0.2:
                prompt, sampling = REQUESTS[len(outcomes) % 4]
                add_request = AddRequest(len(outcomes), prompt, [], sampling, rng.randrange(2))
                engine.accept(adding(add_request))
                outcomes.append(Outcome())
            if outcomes and rng.random() < 0.06:
                cancelled.add(victim := rng.choice(range(len(outcomes))[-4:]))
                engine.accept(EngineCommands([], [victim]))
            for output in engine.step().outputs:
                assert output.sequence_id not in cancelled
                outcomes[output.sequence_id].add(output)
        assert engine.stats == SchedulerStats()
    assert any(not outcomes[index].finish_reason for index in cancelled)
    for index, outcome in enumerate(outcomes):
        whole = expected[index % 4]
        assert outcome.token_ids == whole.token_ids[: len(outcome.token_ids)]
        assert index in cancelled or outcome == whole


def test_all_stages_work_on_different_micro_batches_at_once(deep, monkeypatch):
    """In the decodes, stage s waits inside micro-batch 9 - s until all four stages are there."""
    forward, load_embeddings, meeting = (
        Decoder.forward,
        Decoder._load_embeddings,
        threading.Barrier(4),
    )
    stages, calls, met = {}, [0] * 4, []

    def note_stage(model, context):
        stages[model] = context.parallel.stage
        load_embeddings(model, context)

    def meet(model, inputs, *others):
        stage = stages[model]
        if calls[stage] == 9 - stage:
            meeting.wait(60)
            met.append((stage, len(inputs.hidden_states)))
        calls[stage] += 1
        return forward(model, inputs, *others)

    monkeypatch.setattr(Decoder, "_load_embeddings", note_stage)
    monkeypatch.setattr(Decoder, "forward", meet)
    with threaded_group(deep, 1, 4) as engine:
        run(engine, [([5 + n] * 3, Sampling(4)) for n in range(8)])
    assert sorted(met) == [(stage, 2) for stage in range(4)]


def test_later_stages_start_to_receive_the_next_step_before_they_compute(deep, monkeypatch):
    forward, start_recv, follow = Decoder.forward, Communicator.start_recv, ModelRunner.follow
    events, has_plans = defaultdict(list), threading.Event()

    def note_forward(model, inputs, *others):
        events[threading.get_ident()].append(f"compute {len(inputs.hidden_states)}")
        return forward(model, inputs, *others)

    def note_recv(communicator, like, rank):
        events[threading.get_ident()].append("receive")
        if communicator.rank == 2:  # The leader has sent a plan for each stage by now.
            has_plans.set()
        return start_recv(communicator, like, rank)

    def follow_late(runner, plans):
        has_plans.wait(60)
        follow(runner, plans)

    monkeypatch.setattr(Decoder, "forward", note_forward)
    monkeypatch.setattr(Communicator, "start_recv", note_recv)
    monkeypatch.setattr(ModelRunner, "follow", follow_late)
    with threaded_group(deep, 1, 3, max_num_batched_tokens=8) as engine:
        run_one(engine, [5] * 19, Sampling(1))
    first = ["compute 8", "compute 8", "compute 3"]
    later = ["receive", "receive", "compute 8", "receive", "compute 8", "compute 3"]
    assert sorted(events.values()) == [first, later, later]


def test_each_rank_reads_only_its_shard_and_the_smallest_cache_wins(deep, monkeypatch):
    read, elements, offers = SafetensorsWeights.read, {}, [30, 20, 40, 50]

    def count(weights, name, *axes):
        tensor = read(weights, name, *axes)
        elements.setdefault(weights, {})[name] = tensor.numel()
        return tensor

    monkeypatch.setattr(SafetensorsWeights, "read", count)
    make_engine(deep)
    _, whole = elements.popitem()
    monkeypatch.setattr(cache_size, "cache_bytes", lambda _, block, *__: block * offers.pop())
    with threaded_group(deep, 2, 2) as engine:
        assert engine.cache_tokens == 20 * 16
    for name in (name for name in whole if "norm" not in name):
        total = sum(each.get(name, 0) for each in elements.values())
        # A tied embedding is also the last stage's output head.
        assert total == whole[name] * (2 if "embed" in name else 1)
