"""What a step's graphs hold, and what is left for the host to launch."""

import contextlib
import gc
import itertools
import random
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from support.checkpoints import TINY_VOCAB_SIZE
from support.commands import adding
from support.engines import kernels_unchecked, make_config, make_engine, run, run_one
from support.graphs import Launches, recorded_graphs
from support.groups import threaded_group
from tailrace_kernels.cpu.backend import CpuBackend
from tailrace_kernels.gpu.backend import is_interpreted
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.execution import step_buffer
from tailrace_workers.execution.graphs import Buckets, Graphs
from tailrace_workers.execution.model_runner import ModelRunner
from tailrace_workers.protocol.messages import AddRequest, Sampling
from tailrace_workers.scheduling.plan import PoolConfig, SchedulerConfig
from tailrace_workers.startup import gpu_profile
from tailrace_workers.startup.decoder import start_runner

interpreted = pytest.mark.skipif(not is_interpreted(), reason="`make gpu-check` has real graphs")

SETTINGS = [
    {},
    {"temperature": 0.9, "top_p": 0.9, "logprobs": 2},
    {"temperature": 1.0, "logit_bias": ((7, 3.0),), "min_tokens": 2, "stop_token_ids": (7,)},
    {"temperature": 1.0, "frequency_penalty": 0.7, "logit_bias": ((8, 2.0),), "logprobs": 0},
]


def requests(count, max_tokens=4):
    rng = random.Random(0)
    return [
        (
            rng.choices(range(3, 300), k=rng.randint(1, 12)),
            Sampling(max_tokens + n % 2, seed=n, **SETTINGS[n % len(SETTINGS)]),
        )
        for n in range(count)
    ]


@pytest.mark.parametrize(("sequences", "budget"), [(1024, 8192), (256, 2048), (5, 100), (9, 1)])
def test_every_step_has_a_graph_with_little_padding(sequences, budget):
    buckets = Buckets.of(SchedulerConfig(sequences, budget, (PoolConfig(1),), 16, True, 1))
    sizes = set(buckets.step_sizes())
    assert len(sizes) < 120
    for tokens in range(1, budget + 1):
        for rows in (0, min(tokens, sequences)):
            size = buckets.step_size(tokens, only_decodes=rows == tokens)
            assert size in sizes and size.only_decodes == (rows == tokens)
            assert min(tokens, sequences) <= size.sequences <= sequences
            assert tokens <= size.tokens <= min(max(tokens + 15, tokens * 9 / 8), budget)


@interpreted
@pytest.mark.parametrize(
    ("settings", "most"),
    [({}, 5), ({"min_tokens": 20}, 5), (SETTINGS[2], 6), (SETTINGS[1], 12)],
    ids=str,
)
def test_a_steady_step_launches_little_outside_its_graphs(tiny, settings, most):
    """Each launch counts as one: of a graph, a Triton kernel, or a torch operation."""
    with kernels_unchecked():
        engine = make_engine(tiny, kernel_backend="triton", dtype="float16", block_size=2)
    launches, kinds = Launches(), set()

    def replay(_, work, size):
        launches.names.append("graph")
        kinds.add(getattr(size, "only_decodes", None))

    with (
        mock.patch.object(Graphs, "run", replay),
        mock.patch.object(
            InterpretedFunction, "run", lambda *_, **__: launches.names.append("jit")
        ),
    ):
        for step in range(12):
            if step % 3 == 0:
                sampling = Sampling(20, **(settings if step == 3 else {}))
                engine.accept(adding(AddRequest(step, [step] * 9, [], sampling)))
            launches.names.clear()
            with launches:
                engine.step()
            assert len(launches.names) <= most, launches.names
            copies = [name for name in launches.names if name in ("copy_", "_to_copy")]
            assert copies == ["copy_", "_to_copy"], "one upload, and one download"
    assert kinds >= {True, False}


@interpreted
def test_recorded_graphs_give_the_results_of_eager_steps(tiny):
    work = requests(4, max_tokens=2)[::-1]  # Each request outlasts the one before.
    work = [(p, s._replace(max_tokens=1 + n)) for n, (p, s) in enumerate(work)]
    expected, _ = run(make_engine(tiny, kernel_backend="reference", dtype="float32"), work)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 32}
    with kernels_unchecked():
        engine = make_engine(tiny, kernel_backend="triton", dtype="float32", **sizes)
    with recorded_graphs(engine._runner) as replays:
        outcomes, _ = run(engine, work)
    assert len({name for name, _ in replays}) == 4, "every kind of graph"
    for ours, theirs in zip(outcomes, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        torch.testing.assert_close(ours.logprobs, theirs.logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (2, 2)])
def test_a_stages_ranks_replay_graphs_that_they_captured_together(
    tiny, tensor, pipeline, monkeypatch
):
    """NCCL needs that. Only the sampler's own graphs have no collective."""
    monkeypatch.setattr(CpuBackend, "is_asynchronous", True)
    init, replay, logs = ModelRunner.__init__, Graphs.run, {}

    def capture_at_once(runner, model, backend, parallel, *others):
        init(runner, model, backend, parallel, *others)
        logs[runner.graphs] = parallel.stage, [], []
        for capture in runner.graph_captures(warm_up=True):
            capture()

    def note_capture(graphs, work, size, warm_up, capture=Graphs.capture):
        logs[graphs][1].append((work.__name__, size))
        capture(graphs, work, size, warm_up)

    def note_replay(graphs, work, size):
        logs[graphs][2].append((work.__name__, size))
        replay(graphs, work, size)

    monkeypatch.setattr(ModelRunner, "__init__", capture_at_once)
    monkeypatch.setattr(Graphs, "capture", note_capture)
    monkeypatch.setattr(Graphs, "run", note_replay)
    sizes = {"max_num_seqs": 6, "max_num_batched_tokens": 20}
    with kernels_unchecked(), threaded_group(tiny, tensor, pipeline, **sizes) as engine:
        together, _ = run(engine, requests(8))
        assert together == [run_one(engine, *request) for request in requests(8)]
    for (stage, *ours), (other_stage, *theirs) in itertools.product(logs.values(), repeat=2):
        captured, replayed = ours
        assert replayed and set(replayed) <= set(captured)
        for own, others in zip(ours, theirs, strict=True):
            shared = ([key for key in keys if key[0] != "sample_biased"] for keys in (own, others))
            assert stage != other_stage or next(shared) == next(shared)


def test_the_profile_measures_the_graphs_and_keeps_nothing_of_its_runner(tiny, monkeypatch):
    """The runner's tensors must go without the garbage collector, or they would count twice."""
    monkeypatch.setattr(CpuBackend, "is_asynchronous", True)
    alive, total = weakref.WeakSet(), 10**6

    class Graph:
        def __init__(self):
            alive.add(self)

        def pool(self):
            return None

    def make_runner():
        config = make_config(tiny, max_num_seqs=2, max_num_batched_tokens=16)
        with kernels_unchecked():
            runner = start_runner(config, ParallelState(config))
        runner.graphs._is_cuda = True
        alive.add(runner)
        return runner

    def capture_graphs(runner):
        for capture in runner.graph_captures(warm_up=True):
            capture()

    cuda = mock.MagicMock(CUDAGraph=Graph, memory_reserved=lambda: 0, max_memory_reserved=lambda: 7)
    cuda.mem_get_info = lambda: (total - len(alive), total)
    cuda.graph = lambda *_, **__: contextlib.nullcontext()
    monkeypatch.setattr(torch, "cuda", cuda)
    run_step = partial(gpu_profile.run_heaviest_step, max_length=16, vocab_size=TINY_VOCAB_SIZE)
    gc.disable()
    try:
        memory = gpu_profile.profile_gpu(make_runner, run_step, capture_graphs, free_at_start=total)
    finally:
        gc.enable()
    # Two sizes of decodes, of each head and of biases, and one mixed step.
    assert memory == gpu_profile.GpuMemory(total, free=total, ours=0, step=7, graphs=9)


def test_what_outgrows_the_steps_buffer_travels_on_its_own(tiny, monkeypatch):
    biases = tuple((token, token % 5.0) for token in range(300))
    work = [([5] * 60, Sampling(3, temperature=1.0, seed=n, logit_bias=biases)) for n in range(8)]
    expected = run(make_engine(tiny, block_size=1), work)[0]
    monkeypatch.setattr(CpuBackend, "is_asynchronous", True)
    monkeypatch.setattr(step_buffer, "_CACHED_BLOCKS", 0)
    engine = make_engine(tiny, block_size=1, max_num_seqs=8, max_num_batched_tokens=16)
    with mock.patch.object(step_buffer, "upload", wraps=step_buffer.upload) as upload:
        assert run(engine, work)[0] == expected
    assert {call.args[1].name for call in upload.call_args_list} == {"int32", "int64", "float32"}
