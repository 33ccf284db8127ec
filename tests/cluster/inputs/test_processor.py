"""The one validator."""

import collections
import dataclasses
import math
from types import MappingProxyType

import numpy as np
import pydantic
import pytest

from support.checkpoints import EOS, VOCAB_SIZE, edit_json
from support.families import pretrained_of
from support.scripted import ScriptedEngines, load_parts, scripted_front_end
from tailrace import InvalidRequestError, SamplingParams, StreamingParams
from tailrace.inputs import processor
from tailrace.inputs.chat import Chat, render_chat
from tailrace.inputs.tokenizer import Tokenizer
from tailrace_workers.protocol.messages import Sampling

BAD_SETTINGS = {
    "n": [0, 129, 1.5, True],
    "temperature": [math.nan, math.inf, -0.1, "1", 10**400],
    "top_p": [-0.1, 1.1],
    "top_k": [-2, 0.5],
    "min_p": [2],
    "seed": [2**64, "7"],
    "max_tokens": [-1, 10.5],
    "min_tokens": [-1, 17],
    "presence_penalty": [2.1, math.nan],
    "frequency_penalty": [-3],
    "repetition_penalty": [0, -1, math.inf],
    "logit_bias": [{VOCAB_SIZE: 1}, {"cat": 1}, {-1: 1}, {5: 101}, {5: math.nan}, [5]],
    "stop": [5, [5], ["x"] * 65, "x" * 1025],
    "stop_token_ids": [[VOCAB_SIZE], [-1], ["2"], 2, [0] * 1025],
    "ignore_eos": ["no"],
    "logprobs": [21, -1],
    "prompt_logprobs": [21],
    "output_kind": ["delta"],
}


@pytest.fixture
def prepare(parts):
    front_end, _ = scripted_front_end(parts)
    return lambda prompt, params=None, **rules: front_end.prepare("r", prompt, params, **rules)


@pytest.mark.parametrize("name", BAD_SETTINGS)
async def test_a_bad_setting_is_named_even_when_set_later(prepare, name):
    for value in BAD_SETTINGS[name]:
        params = SamplingParams()
        setattr(params, name, value)
        with pytest.raises(InvalidRequestError, match=name) as caught:
            await prepare("Hello", params)
        assert caught.value.param == name


@pytest.mark.parametrize("settings", [{"stream_n": 0}, {"max_delay_ms": math.nan}])
def test_bad_streaming_settings(settings):
    with pytest.raises(InvalidRequestError, match=next(iter(settings))):
        StreamingParams(**settings)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [1, VOCAB_SIZE]}, "49152"),
        ({"prompt_token_ids": [1, True]}, "token id"),
        ({"prompt_token_ids": "12"}, "must be a valid list"),
        ({"prompt_token_ids": [1] * 8192}, "8192"),
        ("word " * 1_000_000, "8192"),
        ("a\ud800", "surrogate"),
        ({"text": "Hello"}, "prompt must be"),
        (Chat([]), "at least one"),
        (Chat([{"role": "wizard", "content": ""}]), r"messages\[0\].role"),
        (Chat([{"role": "user"}]), r"messages\[0\].content"),
        (Chat([{"role": "user", "content": [{"type": "image_url"}]}]), "text part"),
    ],
    ids=lambda value: ascii(value)[:30],
)
async def test_a_bad_prompt(prepare, prompt, words):
    with pytest.raises(InvalidRequestError, match=words):
        await prepare(prompt)


async def test_numpy_values_become_plain_ones(prepare):
    params = SamplingParams(temperature=np.float32(0.5), max_tokens=np.int64(3))
    request = await prepare({"prompt_token_ids": np.array([4, 5])}, params)
    values = [*request.prompt_token_ids, request.sampling.max_tokens, request.sampling.temperature]
    assert [type(value) for value in values] == [int, int, int, float]


async def test_lengths_against_the_model_and_the_cache(parts, monkeypatch):
    front_end, _ = scripted_front_end(parts)

    async def granted(max_tokens, **rules):
        prompt, params = {"prompt_token_ids": [5] * 96}, SamplingParams(max_tokens=max_tokens)
        return (await front_end.prepare("r", prompt, params, **rules)).sampling.max_tokens

    assert await granted(None) == await granted(4000) == 4000
    with pytest.raises(InvalidRequestError, match="KV cache holds 4096"):
        await granted(4001)
    monkeypatch.setattr(ScriptedEngines, "max_length", 10_000)
    front_end, _ = scripted_front_end(parts)
    assert await granted(None) == await granted(10**30) == 8096
    with pytest.raises(InvalidRequestError, match="maximum context length is 8192"):
        await granted(8097, shorten_output=False)


async def test_unseeded_requests_get_seeds_of_their_own(prepare):
    first, second = await prepare("Hello"), await prepare("Hello")
    assert first.sampling.seed != second.sampling.seed
    assert first.sampling.stop_token_ids == (EOS,)


async def test_the_checkpoints_defaults_fill_only_what_is_unset(tiny_copy):
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 7, "max_new_tokens": 33}
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[2, 9], **defaults)
    front_end, _ = scripted_front_end(load_parts(tiny_copy))
    params = SamplingParams(top_p=1.0, max_tokens=None)
    sampling = (await front_end.prepare("r", "cat", params)).sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0.6, 1.0, 7)
    assert (sampling.max_tokens, set(sampling.stop_token_ids)) == (33, {2, 9})


async def test_a_prompt_and_a_chat_each_get_one_bos(tiny):
    front_end, _ = scripted_front_end(load_parts(tiny))
    for prompt in ("cat", Chat([{"role": "user", "content": "cat"}])):
        assert (await front_end.prepare("r", prompt, None)).prompt_token_ids.count(1) == 1
    front_end, _ = scripted_front_end(load_parts(tiny, chat_template="{{ raise_exception('no') }}"))
    with pytest.raises(InvalidRequestError, match="refused these messages: no"):
        await front_end.prepare("r", Chat([{"role": "user", "content": "cat"}]), None)


async def test_a_setting_that_the_engine_gains_is_copied_without_being_listed(prepare, monkeypatch):
    extended = collections.namedtuple(
        "Sampling", [*Sampling._fields, "ignore_eos"], defaults=[None] * (len(Sampling._fields) + 1)
    )
    monkeypatch.setattr(processor, "Sampling", extended)
    request = await prepare("Hello", SamplingParams(ignore_eos=True))
    assert request.sampling.ignore_eos is True


def test_the_engine_has_no_setting_under_a_name_of_its_own():
    settings = {field.name for field in dataclasses.fields(SamplingParams)}
    assert set(Sampling._fields) - settings == {"choice", "grammar"}


def test_unknown_keys_and_the_order_of_keys_reach_the_template():
    pretrained = pretrained_of("hermes")
    pretrained.chat_template = "{{ [messages, tools] | tojson }}<tool_call>"
    message = {
        "z": 1,
        "content": ("a", {"type": "text", "text": "b"}),
        "name": None,
        "role": "user",
    }
    function = {"z": 1, "parameters": {"b": 1, "a": 2}, "strict": None, "name": "f"}
    chat = Chat((MappingProxyType(message),), tools=({"function": MappingProxyType(function)},))
    text, _ = render_chat(chat, Tokenizer(pretrained))
    assert text == (
        '[[{"z": 1, "content": "a\\nb", "role": "user"}], [{"type": "function", "function": '
        '{"z": 1, "parameters": {"b": 1, "a": 2}, "name": "f"}}]]<tool_call>'
    )


def test_the_length_of_a_list_is_checked_before_its_items():
    with pytest.raises(InvalidRequestError, match="stop_token_ids must have at most 1024 entries"):
        SamplingParams(stop_token_ids=range(-(10**12), 0))


def test_a_callers_own_model_may_hold_params_and_read_numbers_from_text():
    class Settings(pydantic.BaseModel):
        params: SamplingParams

    settings = Settings(params={"n": "2", "temperature": "0.5"})
    assert settings.params == SamplingParams(n=2, temperature=0.5)
