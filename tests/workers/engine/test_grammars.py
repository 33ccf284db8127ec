"""Structured output in the engine: masks, endings and failures."""

import json
import re
import threading

import pytest
from llguidance import LLMatcher

from support.checkpoints import sentencepiece_tokenizer
from support.commands import adding
from support.engines import make_engine, run, run_one, run_requests
from support.servers import wait_until
from tailrace_kernels.cpu.backend import CpuBackend
from tailrace_workers.engine import grammar_compiler
from tailrace_workers.engine.constraints import Constraints
from tailrace_workers.execution import penalties
from tailrace_workers.protocol.messages import AddRequest, EngineCommands, Sampling, SchedulerStats

EOS, PROMPT = 2, [1, 40, 41, 42]
PATTERN = r"[a-f]{5}-[0-9]{3,9}(cat|dog){2}!"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "tag": {"enum": ["cat", "€"]}},
    "required": ["ok", "tag"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
regex = LLMatcher.grammar_from_regex
REQUESTS = [
    (PROMPT * (1 + seed), Sampling(40, 0, (EOS,), 1.0, seed=seed, logprobs=1, grammar=grammar))
    for seed, grammar in enumerate(
        [regex(PATTERN), None, LLMatcher.grammar_from_json_schema(SCHEMA), regex(PATTERN)]
    )
]


def text(outcome):
    return sentencepiece_tokenizer().decode(outcome.token_ids)


@pytest.fixture(scope="module")
def engine(tiny):
    return make_engine(tiny)


@pytest.fixture(scope="module")
def alone(engine):
    return [run_one(engine, *request) for request in REQUESTS]


def test_output_follows_its_grammar_and_stops_with_it(alone):
    assert re.fullmatch(PATTERN, text(alone[0])) and re.fullmatch(PATTERN, text(alone[3]))
    assert text(alone[0]) != text(alone[3])
    assert json.loads(text(alone[2]))["tag"] in ("cat", "€")
    assert [alone[index].finish_reason for index in (0, 2, 3)] == ["stop"] * 3


@pytest.mark.parametrize("overlapped", [False, True])
def test_under_overlap_and_preemption(tiny, alone, overlapped, monkeypatch):
    monkeypatch.setattr(CpuBackend, "is_asynchronous", overlapped)
    engine = make_engine(tiny, block_size=4, num_gpu_blocks_override=15, max_num_batched_tokens=9)
    outcomes, preemptions = run(engine, REQUESTS * 2)
    assert preemptions > 0
    assert outcomes == alone * 2
    assert engine.stats == SchedulerStats()


def test_masks_and_penalties_are_applied_to_a_few_rows_at_a_time(engine, monkeypatch):
    work = [
        (prompt, sampling._replace(frequency_penalty=n / 4, repetition_penalty=1 + n % 3))
        for n, (prompt, sampling) in enumerate(REQUESTS * 2)
    ]
    expected = [run_one(engine, *request) for request in work]
    monkeypatch.setattr(penalties, "_SLICE_ROWS", 3)
    assert run(engine, work)[0] == expected


def test_resumed_at_any_point_even_the_end(engine, alone):
    for (prompt, sampling), whole in zip(REQUESTS, alone, strict=True):
        tokens = whole.token_ids
        add_requests = [AddRequest(n, prompt, tokens[:n], sampling) for n in range(len(tokens) + 1)]
        for count, resumed in enumerate(run_requests(engine, add_requests)[0]):
            assert resumed.token_ids == tokens[count:]
            assert resumed.finish_reason == whole.finish_reason


@pytest.mark.parametrize("settings", [{}, {"min_tokens": 20, "stop_token_ids": (EOS,)}], ids=str)
def test_a_finished_grammar_stops_despite_ignore_eos_and_min_tokens(engine, settings):
    outcome = run_one(engine, PROMPT, Sampling(30, grammar=regex("dog"), **settings))
    assert (text(outcome), outcome.finish_reason) == ("dog", "stop")


def test_a_grammar_of_only_the_empty_text_stops_at_once(engine):
    outcome = run_one(engine, PROMPT, Sampling(30, 5, (EOS,), grammar='start: ""'))
    assert (outcome.token_ids, outcome.finish_reason) == ([EOS], "stop")


def test_the_model_may_end_only_where_the_grammar_can(engine):
    eager = Sampling(30, logit_bias=((EOS, 100.0),), grammar=regex("[a-b]{3,}"))
    outcome = run_one(engine, PROMPT, eager)
    assert (outcome.token_ids[3:], outcome.finish_reason) == ([EOS], "stop")
    patient = eager._replace(min_tokens=6, stop_token_ids=(EOS,))
    assert run_one(engine, PROMPT, patient).token_ids[6:] == [EOS]


def test_a_failing_grammar_fails_only_its_sequence(engine, alone, monkeypatch):
    bitmask, calls = Constraints.bitmask, []

    def break_the_third(self, sequence_ids):
        calls.extend(sequence_ids)
        if 3 in sequence_ids and calls.count(3) == 3:
            self.advance(3, [0])
        return bitmask(self, sequence_ids)

    monkeypatch.setattr(Constraints, "bitmask", break_the_third)
    prompt, sampling = REQUESTS[0]
    add_requests = [
        AddRequest(0, prompt, [], sampling),
        AddRequest(1, prompt, [], sampling._replace(grammar="start: (")),
        AddRequest(2, prompt, [7, 7], sampling),
        AddRequest(3, prompt, [], sampling),
    ]
    healthy, *broken = run_requests(engine, add_requests)[0]
    assert healthy == alone[0]
    assert [len(outcome.token_ids) for outcome in broken] == [0, 0, 2]
    assert all(outcome.failure.startswith("the grammar failed") for outcome in broken)
    assert engine.stats == SchedulerStats()


def test_others_go_on_while_a_grammar_compiles(tiny, monkeypatch):
    compile_, gate = grammar_compiler._compile, threading.Event()
    monkeypatch.setattr(grammar_compiler, "_compile", lambda *args: gate.wait() and compile_(*args))
    engine, held = make_engine(tiny), Sampling(5, grammar=regex("dog"))
    engine.accept(adding(AddRequest(0, PROMPT, [], held), AddRequest(1, PROMPT, [], Sampling(3))))
    try:
        steps = [engine.step() for _ in range(4)]
    finally:
        gate.set()
    assert [output.sequence_id for step in steps for output in step.outputs] == [1, 1, 1]
    assert steps[-1].stats.waiting == 1
    engine.accept(EngineCommands([], [0]))
    assert not engine.has_work


def test_abandoned_grammars_block_no_other_and_compile_at_most_once(monkeypatch):
    begun, gate = [], threading.Event()

    def compile_(_, grammar):
        begun.append(grammar)
        return grammar == "quick" or gate.wait(60)

    def add(sequence_id, grammar):
        compiler.add(AddRequest(sequence_id, PROMPT, [], Sampling(1)), grammar)

    def finished():
        compiler.wait(60)
        return [request.sequence_id for request, _ in compiler.take_finished()]

    monkeypatch.setattr(grammar_compiler, "_compile", compile_)
    compiler = grammar_compiler.GrammarCompiler(None)
    try:
        add(0, "slow 0")
        add(1, "slow 1")
        wait_until(lambda: len(begun) == 2)
        for sequence_id in (1, 0):
            compiler.remove(sequence_id)
        add(3, "quick")
        add(4, "slow 0")
        assert finished() == [3]
    finally:
        gate.set()
    assert finished() == [4]
    assert sorted(begun) == ["quick", "slow 0", "slow 1"]


def test_without_a_vocabulary_only_grammars_fail(tiny_copy):
    (tiny_copy / "tokenizer.json").unlink()
    constrained, free = run(make_engine(tiny_copy), REQUESTS[:2])[0]
    assert "no tokenizer.json" in constrained.failure
    assert free.finish_reason
