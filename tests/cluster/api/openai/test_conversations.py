"""Requests that real clients send, with a real engine behind them."""

import json
import random

import pytest

from support.api import QUESTION, reciting
from support.checkpoints import edit_json, sentencepiece_tokenizer
from support.families import TOOLS, pretrained_of, tokenizer_of
from support.replies import Walker, random_pieces
from support.scripted import load_parts
from tailrace import LLM, InvalidRequestError, SamplingParams
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.streaming.answer_start import AnswerStart

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def qwen(tiny_parts):
    with reciting((tiny_parts[0], tokenizer_of("qwen3"))) as api:
        yield api


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, device="cpu", max_model_len=64) as llm:
        yield llm


def generate(llm, prompt="cat", **settings):
    return llm.generate(prompt, SamplingParams(seed=1, **settings), use_tqdm=False)[0]


@pytest.mark.parametrize(
    ("family", "before", "answer"),
    [
        ("qwen3", "\n<think>a\n\nb </thin</think>\n\n", "c <think>"),
        ("qwen3", "", "\n<thin"),
        ("r1", "a</think>", "b"),
        (
            "harmony",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>",
            "b",
        ),
    ],
)
def test_the_answer_starts_at_one_place_in_any_pieces(family, before, answer):
    walker, rng = Walker(family), random.Random(0)
    walker.render()
    before = walker.expected.codes.encode(before)
    for _ in range(30):
        start = AnswerStart(walker.expected)
        parts = [*map(start.split, random_pieces(rng, before + answer)), start.flush()]
        assert ["".join(each) for each in zip(*parts, strict=True)] == [before, answer]


def test_stop_strings_apply_to_the_answer_alone(qwen):
    qwen.script = "<think>a\n\nb</think>\n\nc\n\nd"
    message = qwen.post(CHAT, messages=QUESTION, stop=["\n\n"])["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("a\n\nb", "c")
    assert qwen.post(COMPLETIONS, prompt="a", stop="\n\n")["choices"][0]["text"] == "<think>a"


def test_mistrals_marker_is_parsed_though_the_template_has_no_tools(tiny_parts):
    pretrained = pretrained_of("plain")
    pretrained.add_tokens(["[TOOL_CALLS]"], special_tokens=True)
    with reciting((tiny_parts[0], Tokenizer(pretrained))) as api:
        api.script = '[TOOL_CALLS][{"name": "now", "arguments": {}}]'
        message = api.post(CHAT, messages=QUESTION, tools=TOOLS[1:])["choices"][0]["message"]
    assert message["tool_calls"][0]["function"]["name"] == "now"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "^(?!-)[a-z-]{2,8}$"},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63},
        {"$ref": "#/$defs/Page[Item]"},
        {"$ref": "#/$defs/颜色"},
    ],
)
def test_a_loose_tool_keeps_the_rest_of_its_schema(qwen, schema):
    definitions = {"Page[Item]": {"type": "null"}, "颜色": {"type": "null"}}
    parameters = {"properties": {"kept": schema}, "$defs": definitions}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    qwen.post(CHAT, messages=QUESTION, tools=tools, tool_choice="required")
    assert "kept" in qwen.engines.add_requests[-1].sampling.grammar


@pytest.mark.parametrize("family", ["qwen3", "qwen_xml", "gemma"])
def test_as_many_tools_as_are_allowed_can_be_required(tiny_parts, family):
    pretrained = pretrained_of(family)
    pretrained.chat_template = "{% set tools = [] %}" + pretrained.chat_template
    tools = [
        {"function": {"name": f"f{n}", "parameters": {"properties": {f"a{n}": {"type": "string"}}}}}
        for n in range(1024)
    ]
    with reciting((tiny_parts[0], Tokenizer(pretrained))) as api:
        api.post(CHAT, messages=QUESTION, tools=tools, tool_choice="required")
        assert "f1023" in api.engines.add_requests[-1].sampling.grammar


def test_added_tokens_go_through_the_decoder():
    pretrained = sentencepiece_tokenizer()
    pretrained.add_tokens(["▁▁▁▁"])
    assert Tokenizer(pretrained).token_bytes(len(pretrained) - 1) == b"    "


def test_the_tokenizers_eos_joins_the_checkpoints(tiny_copy):
    for name in ("config.json", "generation_config.json"):
        edit_json(tiny_copy / name, eos_token_id=0)
    assert load_parts(tiny_copy)[0].engine.eos_token_ids == (0, 2)
    with LLM(tiny_copy, device="cpu") as llm:
        settings = {"structured_outputs": {"regex": "[a-c]+"}, "logit_bias": {2: 100}}
        assert generate(llm, **settings).outputs[0].finish_reason == "stop"


def test_a_full_window_can_be_scored(llm):
    prompt = {"prompt_token_ids": [5] * 64}
    assert len(generate(llm, prompt, max_tokens=0, prompt_logprobs=0).prompt_logprobs) == 64
    with pytest.raises(InvalidRequestError, match="leaves no room"):
        generate(llm, prompt, max_tokens=1)


def test_allowed_tokens_and_bad_words(llm):
    a, b, c = llm.get_tokenizer().convert_tokens_to_ids(["a", "b", "c"])
    space = llm.get_tokenizer().convert_tokens_to_ids("▁")
    settings = {"allowed_token_ids": [a, b, space], "max_tokens": 50, "temperature": 5, "n": 3}
    free, banned = generate(llm, **settings), generate(llm, bad_words=["ab"], **settings)
    assert all({*each.token_ids} == {a, b, space} for each in (*free.outputs, *banned.outputs))
    assert any(" ab" in each.text for each in free.outputs)
    assert not any(" ab" in each.text for each in banned.outputs)
    both = generate(llm, allowed_token_ids=[b, c], structured_outputs={"regex": "[ab]{5}"})
    assert both.outputs[0].text == "bbbbb"
    with pytest.raises(InvalidRequestError, match="leave no token"):
        generate(llm, allowed_token_ids=[c], structured_outputs={"regex": "[ab]{5}"})
    with pytest.raises(InvalidRequestError, match="allowed_token_ids"):
        generate(llm, allowed_token_ids=[10**6])


@pytest.mark.parametrize(
    "grammar", ['root ::= "a" tail\ntail ::= [bc] "d"', 'start: "a" /[bc]/ "d"']
)
def test_a_grammar_in_ebnf_or_lark(llm, grammar):
    assert generate(llm, structured_outputs={"grammar": grammar}).outputs[0].text in ("abd", "acd")
    with pytest.raises(InvalidRequestError, match="structured_outputs"):
        generate(llm, structured_outputs={"grammar": grammar[:-1]})


def test_a_prompt_is_truncated_but_keeps_its_bos(llm):
    whole = generate(llm, "a b c d").prompt_token_ids
    assert generate(llm, "a b c d", truncate_prompt_tokens=3).prompt_token_ids == [1, *whole[-2:]]
    right = generate(llm, "a b c d", truncate_prompt_tokens=3, truncation_side="right")
    assert right.prompt_token_ids == whole[:3]
    assert len(generate(llm, "cat " * 999, truncate_prompt_tokens=-1).prompt_token_ids) == 64 - 16


def test_guided_fields_and_tokens_as_ids(qwen):
    qwen.script = "a"
    for field, value in {"json": {"type": "null"}, "regex": "a+", "choice": ["a"]}.items():
        qwen.post(COMPLETIONS, prompt="a", structured_outputs={field: value})
        qwen.post(COMPLETIONS, prompt="a", **{f"guided_{field}": value})
        new, old = (each.sampling.grammar for each in qwen.engines.add_requests[-2:])
        assert new == old is not None
    error = qwen.http.post(COMPLETIONS, json={"prompt": "a", "guided_regex": "("}).json()["error"]
    assert error["param"] == "guided_regex"
    as_ids = {"return_tokens_as_token_ids": True}
    for reply in (
        qwen.post(COMPLETIONS, prompt="a", logprobs=1, **as_ids),
        qwen.post(CHAT, messages=QUESTION, logprobs=True, top_logprobs=1, **as_ids),
    ):
        assert '"token_id:0"' in json.dumps(reply["choices"][0]["logprobs"])
