"""Whatever is drafted, tokens and logprobs are those of plain decoding, bit for bit."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from support.checkpoints import FAMILY_SAMPLES, MODEL, load_oracle, save_tiny
from support.commands import adding
from support.eagle import Head
from support.engines import Outcome, make_config, make_engine, run, run_one, run_requests
from support.groups import threaded_group
from support.peft_adapters import described, save_adapter
from tailrace import StartupError
from tailrace_kernels.cpu.backend import CpuBackend
from tailrace_workers.engine import core
from tailrace_workers.models.eagle import EagleModel
from tailrace_workers.protocol.messages import AddRequest, EngineCommands, Sampling
from tailrace_workers.speculation.drafter import Drafter
from tailrace_workers.speculation.policy import DraftPolicy

NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 6}}
EOS = 2
TIGHT = {"max_model_len": 96, "block_size": 8, "num_gpu_blocks_override": 24, "max_num_seqs": 5}
SETTINGS = [
    {},
    {"logprobs": 3},
    {"temperature": 1.0, "top_p": 0.9, "logprobs": 0},
    {"frequency_penalty": 0.7, "repetition_penalty": 1.3, "presence_penalty": 0.2, "logprobs": 1},
    {"temperature": 0.7, "logit_bias": ((7, 6.0),), "stop_token_ids": (7,), "min_tokens": 9},
    {"temperature": 1.0, "stop_token_ids": tuple(range(0, 300, 17)), "prompt_logprobs": 1},
    {"temperature": 1.0, "stop_token_ids": (EOS,), "grammar": "start: /([a-c]{2}dog){2,4}/"},
    {"temperature": 5.0, "allowed_token_ids": (5, 6, 7), "bad_words": ((5, 6), (7, 7, 7))},
]


def random_requests(rng, count=8, adapters=(None,)):
    shared = rng.choices(range(3, 300), k=17)
    return [
        AddRequest(
            sequence_id=index,
            prompt_token_ids=shared[: rng.choice([0, 17])]
            + rng.choices(range(3, 9), k=rng.randint(1, 20)),
            output_token_ids=[],
            sampling=Sampling(
                rng.randint(1, 50), seed=index, choice=index % 2, **rng.choice(SETTINGS)
            ),
            adapter=rng.choice(adapters),
        )
        for index in range(count)
    ]


class KnowingDrafter(Drafter):
    """It knows the outputs, and gets a share of their tokens right."""

    cost = 0.01

    def __init__(self):
        self.outputs, self.accuracy, self.rng = [], 1.0, random.Random(0)

    def propose(self, counts):
        def guess(token):
            return token if self.rng.random() < self.accuracy else self.rng.randrange(300)

        return {
            each: [*map(guess, self.outputs[each.id][len(each.output_token_ids) :][:count])]
            for each, count in counts.items()
        }


@contextmanager
def always_drafting(drafter=None):
    """Yields the (drafted, accepted) of each verification."""
    rng, seen, step = random.Random(0), [], core.Engine.step

    def counted(engine):
        outputs = step(engine)
        seen.extend((o.num_drafts, len(o.token_ids) - 1) for o in outputs.outputs if o.num_drafts)
        return outputs

    make = (lambda *_: drafter) if drafter else core.make_drafter
    with (
        mock.patch.object(core, "make_drafter", make),
        mock.patch.object(core.Engine, "step", counted),
        mock.patch.object(DraftPolicy, "count", lambda own, *_: rng.randint(0, own.max_drafts)),
    ):
        yield seen


def check_against_plain(plain, engine, drafter, seen, seeds, adapters=(None,)):
    preemptions = 0
    for seed in seeds:
        requests = random_requests(random.Random(seed), adapters=adapters)
        expected, _ = run_requests(plain, requests)
        drafter.outputs = [each.token_ids for each in expected]
        for drafter.accuracy in (0.0, 0.7, 1.0):
            seen.clear()
            outcomes, preempted = run_requests(engine, requests)
            assert outcomes == expected, f"seed {seed}, accuracy {drafter.accuracy}"
            preemptions += preempted
        assert seen and all(drafted == accepted for drafted, accepted in seen)
        assert engine.stats.kv_cache_usage == 0
    return preemptions


@pytest.mark.parametrize("overlapped", [False, True], ids=["plain", "padded and overlapped"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_right_wrong_and_random_drafts_change_nothing(tmp_path, monkeypatch, family, overlapped):
    model = save_tiny(tmp_path, family=family, **FAMILY_SAMPLES[family])
    arguments = TIGHT | {"cpu_arithmetic": "auto", "max_num_batched_tokens": 24}
    plain, drafter = make_engine(model, **arguments), KnowingDrafter()
    monkeypatch.setattr(CpuBackend, "is_asynchronous", overlapped)
    with always_drafting(drafter) as seen:
        engine = make_engine(model, **arguments, **NGRAM)
        preemptions = check_against_plain(plain, engine, drafter, seen, range(4))
    assert preemptions or family != "llama"


@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (1, 2)])
def test_groups_with_adapters_change_nothing(tmp_path, tensor, pipeline):
    model = save_tiny(tmp_path / "model", family="qwen3_5_text", **FAMILY_SAMPLES["qwen3_5_text"])
    save_adapter(tmp_path / "adapter", load_oracle(model), strength=0.5)
    arguments, drafter = TIGHT | {"enable_lora": True}, KnowingDrafter()
    adapters = None, described(tmp_path / "adapter", make_config(model, **arguments))
    with (
        threaded_group(model, tensor, pipeline, **arguments) as plain,
        always_drafting(drafter) as seen,
        threaded_group(model, tensor, pipeline, **arguments, **NGRAM) as engine,
    ):
        check_against_plain(plain, engine, drafter, seen, [1], adapters)


def test_an_abort_in_any_step_frees_everything(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, family="qwen3_5_text", **FAMILY_SAMPLES["qwen3_5_text"])
    monkeypatch.setattr(CpuBackend, "is_asynchronous", True)
    drafter = KnowingDrafter()
    drafter.outputs = [[5] * 40]
    with always_drafting(drafter) as seen:
        engine = make_engine(model, **TIGHT, **NGRAM)
        for steps in range(1, 12):
            engine.accept(adding(AddRequest(0, [5, 6, 7], [], Sampling(40))))
            for _ in range(steps):
                engine.step()
            engine.accept(EngineCommands([], aborts=[0]))
            while engine.has_work:
                engine.step()
            assert not any(engine.stats)
    assert seen


def count_steps(engine, requests):
    engine.accept(adding(*(AddRequest(i, p, [], s) for i, (p, s) in enumerate(requests))))
    outcomes, steps, drafts = [Outcome() for _ in requests], 0, 0
    while engine.has_work:
        steps += 1
        for output in engine.step().outputs:
            outcomes[output.sequence_id].add(output)
            drafts += output.num_drafts
    return outcomes, steps, drafts


@pytest.mark.parametrize("overlapped", [False, True])
def test_ngram_drafts_adapt_to_the_text_and_to_the_load(tiny, monkeypatch, overlapped):
    monkeypatch.setattr(CpuBackend, "is_asynchronous", overlapped)
    engine = make_engine(tiny, **NGRAM)
    repeating = [9], Sampling(100, logit_bias=((5, 100.0),))
    (outcome,), steps, _ = count_steps(engine, [repeating])
    assert outcome.token_ids == [5] * 100 and steps < 30

    # Every pair of these has come before, but says nothing of what follows.
    biases = tuple((token, 100.0) for token in range(5, 25))
    prompt = [token for first, _ in biases for second, _ in biases for token in (first, second)]
    noise = prompt[:400], Sampling(100, temperature=20.0, top_k=20, logit_bias=biases)
    assert count_steps(engine, [noise])[2] < 30  # Of 600 that it could make.
    assert count_steps(engine, [repeating] * 200)[2] < 200


def test_what_a_grammar_forces_is_the_draft(tiny):
    request = (
        [9],
        Sampling(60, stop_token_ids=(EOS,), grammar='start: /[a-z]/ "bdefghijklmnop" /[a-z]/'),
    )
    (outcome,), steps, _ = count_steps(make_engine(tiny, **NGRAM), [request])
    assert outcome == run_one(make_engine(tiny), *request)
    assert len(outcome.token_ids) >= 16 > 2 * steps


@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 1), (2, 2)])
def test_a_draft_model_samples_with_the_targets_draws(tiny, tensor, pipeline):
    """Here it is the target itself, so even at a high temperature it is nearly always right."""
    requests = random_requests(random.Random(0))
    requests = [each._replace(sampling=each.sampling.without_constraints()) for each in requests]
    config = {"speculative_config": {"model": str(tiny)}, "dtype": "float32"}

    @contextmanager
    def start(**arguments):
        if tensor * pipeline == 1:
            yield make_engine(tiny, **arguments)
        else:
            with threaded_group(tiny, tensor, pipeline, **arguments) as engine:
                yield engine

    with start(dtype="float32") as plain, always_drafting() as seen, start(**config) as engine:
        assert run_requests(engine, requests)[0] == run_requests(plain, requests)[0]
    drafted, accepted = map(sum, zip(*seen, strict=True))
    assert drafted > 30 and accepted >= 0.95 * drafted


def test_drafts_beside_long_prefills_stay_within_the_budget(tmp_path):
    """After a recurrent rollback, a sequence shares a long prompt's step as a short prefill."""
    model = save_tiny(tmp_path, family="qwen3_5_text", **FAMILY_SAMPLES["qwen3_5_text"])
    rng, drafter = random.Random(0), KnowingDrafter()
    drafter.cost, drafter.outputs = 0, [[7] * 99] * 3
    requests = [(rng.choices(range(3, 300), k=n), Sampling(1)) for n in (400, 400)]
    with always_drafting(drafter) as seen:
        engine = make_engine(model, max_num_batched_tokens=32, **NGRAM)
        outcomes, _ = run(engine, [*requests, ([5] * 3, Sampling(40))])
    assert seen and len(outcomes[2].token_ids) == 40


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_draft_model_reads_long_prompts_once_and_only_those_that_fit(tmp_path, family):
    changes = FAMILY_SAMPLES[family] | {"max_position_embeddings": 4096}
    model, rng = save_tiny(tmp_path, family=family, **changes), random.Random(0)
    requests = [(rng.choices(range(3, 300), k=1500), Sampling(60)) for _ in range(3)]
    with always_drafting() as seen:
        engine = make_engine(model, speculative_config={"model": str(model), "max_model_len": 2048})
        draft_engine, computed = engine._speculator.drafter._engine, []
        step = draft_engine.step
        draft_engine.step = lambda: (computed.append(outputs := step()), outputs)[1]
        run(engine, requests)
    assert sum(accepted for _, accepted in seen) > 20
    assert sum(each.computed_tokens for each in computed) < 2 * 3 * 1500


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("deep"), torch.float32, num_hidden_layers=8)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("original", {}),
        ("speculators", {"norm_before_residual": True}),
        ("speculators", {"norm_before_fc": True, "norm_output": True}),
    ],
)
def test_an_eagle_heads_logits(deep, tmp_path, monkeypatch, layout, options):
    head, oracle, found = Head(deep, **options), load_oracle(deep), []
    if layout == "original":
        head.embed_tokens = oracle.model.embed_tokens
    logits = EagleModel.logits
    monkeypatch.setattr(
        EagleModel, "logits", lambda *args: found.append(logits(*args)) or found[-1]
    )
    monkeypatch.setattr(DraftPolicy, "count", lambda *_: 3)
    config = {"model": head.save(tmp_path / "head", layout)}
    engine = make_engine(deep, speculative_config=config, max_num_batched_tokens=8, block_size=4)
    prompt = random.Random(0).choices(range(3, 300), k=19)
    tokens = run_one(engine, prompt, Sampling(9)).token_ids
    for known in range(1, 5):  # No random draft is right, so each step adds one token.
        expected = head.draft_logits(oracle, prompt + tokens[:known], count=3)
        ours = torch.cat(found[3 * known - 3 : 3 * known])
        torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("tensor", [1, 2])
def test_an_eagle_head_changes_nothing(deep, tmp_path, monkeypatch, tensor):
    head = Head(deep)
    head.lm_head.weight.data[:] = 0  # It drafts one token, which the bias makes likely.
    favoured = int(head.target_ids[0])
    config = TIGHT | {"speculative_config": {"model": head.save(tmp_path / "head", "original")}}
    requests = [(r.prompt_token_ids, r.sampling) for r in random_requests(random.Random(0))]
    requests.append(([5], Sampling(40, logit_bias=((favoured, 8.0),), frequency_penalty=0.5)))
    with always_drafting() as seen:
        if tensor == 1:
            expected = run(make_engine(deep, **TIGHT), requests)[0]
            monkeypatch.setattr(CpuBackend, "is_asynchronous", True)
            assert run(make_engine(deep, **config), requests)[0] == expected
        else:
            with (
                threaded_group(deep, 2, 1, **TIGHT) as plain,
                threaded_group(deep, 2, 1, **config) as ours,
            ):
                assert run(ours, requests)[0] == run(plain, requests)[0]
    assert any(accepted for _, accepted in seen)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"method": "medusa", "model": "a"}, "speculative_config.method: .*'eagle3'"),
        ({"method": "eagle3"}, "either the method 'ngram' or a model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 2}, "at most"),
        ({"method": "ngram", "tree": 1}, "unknown key 'tree' .it takes method"),
        ("{not json", "speculative_config"),
    ],
)
def test_a_wrong_config_is_refused(tiny, config, words):
    with pytest.raises(ValueError, match=words):
        make_config(tiny, speculative_config=config)


def test_what_cannot_work_is_refused(tiny, deep, tmp_path):
    head = {"model": Head(deep).save(tmp_path / "head", "speculators")}
    with pytest.raises(StartupError, match="pipeline_parallel_size 1"):
        make_config(deep, speculative_config=head, pipeline_parallel_size=2)
    with pytest.raises(StartupError, match="reads the layers"):
        make_config(tiny, speculative_config=head)
    with pytest.raises(StartupError, match="another vocabulary"):
        make_config(MODEL, speculative_config={"model": str(tiny)})
