"""The default model, through the openai client and raw HTTP."""

import json
import runpy
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.api import QUESTION
from support.checkpoints import CAT, EURO_BYTES, MODEL, ROOT, load_oracle, oracle_logits
from support.servers import wait_until

CATS = {"prompt": "Hello", "temperature": 0, "logit_bias": {str(CAT): 100}}
ENDLESS = CATS | {"max_tokens": 8000}


def complete(server, **body):
    return server.post("/v1/completions", **body)


def stream(server, **body):
    return server.stream("/v1/completions", **body)


def is_idle(server):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return not any(server.metric(f"vllm:{name}") for name in gauges)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("openai_client", "The capital of France is Paris.\n"),
        ("tools_and_json", "Capital(city='Paris')\nGetWeather(city='Oslo')\n"),
    ],
)
def test_the_examples(server, name, output, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert capsys.readouterr().out == output


def test_models(client):
    assert [model.id for model in client.models.list()] == [MODEL]
    assert client.models.retrieve(MODEL).max_model_len == 8192
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="other", messages=QUESTION)
    assert caught.value.code == "model_not_found"


def test_chat_streams_what_it_replies_whole(client):
    body = {"model": MODEL, "messages": QUESTION, "n": 2, "seed": 5, "max_completion_tokens": 12}
    body |= {"logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**body)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**body, **options)
    ChatCompletion.model_validate(whole.to_dict())
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == 32
    for choice in whole.choices:
        role, *own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert role.delta.role == "assistant"
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [one for part in own for one in part.logprobs.content] == choice.logprobs.content
        assert [p.finish_reason for p in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for token in choice.logprobs.content:
            assert (len(token.top_logprobs), bytes(token.bytes).decode()) == (3, token.token)


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of all completions.
def test_completions_have_the_tokens_and_logprobs_of_transformers(client):
    prompt = [504, 3575, 282, 4649, 314]
    reply = client.completions.create(
        model=MODEL, prompt=prompt, temperature=0, logprobs=2, extra_body={"return_token_ids": True}
    )
    (choice,) = Completion.model_validate(reply.to_dict()).choices
    assert choice.prompt_token_ids == prompt
    logits = oracle_logits(load_oracle(MODEL), prompt + choice.token_ids)[len(prompt) - 1 : -1]
    best, tokens = logits.log_softmax(-1).max(-1)
    assert choice.token_ids == tokens.tolist()
    assert choice.logprobs.token_logprobs == pytest.approx(best.tolist(), abs=0.05)
    assert {len(top) for top in choice.logprobs.top_logprobs} == {2}


def test_several_prompts_stream_what_they_reply_whole(server):
    body = {"prompt": ["One, two", "Red and"], "n": 2, "seed": 1, "logprobs": 1, "echo": True}
    body |= {"max_tokens": 6, "return_token_ids": True}
    whole, chunks = complete(server, **body), stream(server, **body)
    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2, 3]
    assert whole["usage"]["prompt_tokens"] == 5
    for choice in whole["choices"]:
        own = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        assert choice["text"].startswith(body["prompt"][choice["index"] // 2])
        assert "".join(part["text"] for part in own) == choice["text"]
        assert [token for part in own for token in part["token_ids"]] == choice["token_ids"]
        logprobs = choice["logprobs"]
        for key, values in logprobs.items():
            assert [value for part in own for value in part["logprobs"][key]] == values
        assert logprobs["token_logprobs"][0] is None
        for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
            assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


@pytest.mark.parametrize("name", ["stream_n", "stream_interval"])
def test_stream_n(server, name):
    chunks = stream(server, **CATS, max_tokens=30, return_token_ids=True, **{name: 8})
    sizes = [len(chunk["choices"][0]["token_ids"]) for chunk in chunks]
    assert sum(sizes) == 30
    assert min(sizes[1:-1]) >= 8
    assert len(stream(server, **CATS, max_tokens=30, max_delay_ms=0, **{name: 1000})) > 2


def test_no_part_of_a_stop_string_is_sent(server):
    choices = [chunk["choices"][0] for chunk in stream(server, **CATS, stop="at cat c")]
    assert "".join(choice["text"] for choice in choices) == " c"
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", "at cat c")


def test_an_unfinished_character(server):
    body = CATS | {"logit_bias": {str(EURO_BYTES[0]): 100}, "max_tokens": 1, "logprobs": 0}
    (choice,) = complete(server, **body)["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("\ufffd", ["bytes:\\xe2"])


def test_unusual_line_breaks_do_not_split_events(server):
    chunks = stream(server, prompt="a\u2028b\x85c\r\n", echo=True, max_tokens=0)
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["a\u2028b\x85c\r\n"]


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0},
        {"temperature": 1e-20},
        {"stop": None, "n": None, "logit_bias": None, "stream": None, "stream_options": None},
        {"stop": [], "seed": -(2**63), "top_k": -1, "max_tokens": 2.0},
        {"top_k": 10**30, "user": "someone", "unknown": {}},
        {"n": 2, "best_of": 2, "tools": [{"type": "function"}], "tool_choice": "none"},
        {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}},
        {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}]},
        {"messages": [{"role": "assistant", "content": None, "tool_calls": None}, *QUESTION]},
    ],
    ids=str,
)
def test_what_openai_accepts(server, fields):
    body = {"messages": QUESTION, "max_tokens": 2} | fields
    assert server.http.post("/v1/chat/completions", json=body).status_code == 200


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("completions", {"temperature": float("nan")}, "temperature"),
        ("completions", {"temperature": "hot"}, "temperature"),
        ("completions", {"temperature": 10**400}, "temperature"),
        ("completions", {"prompt": [49152]}, "prompt"),
        ("completions", {"prompt": [[1], [-1]]}, "prompt"),
        ("completions", {"prompt": ["a", 5]}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": None}, "prompt"),
        ("completions", {"prompt": "\ud800"}, "prompt"),
        ("completions", {"prompt": "word " * 1_000_000}, "prompt"),
        ("completions", {"prompt": ["a"] * 9, "n": 128}, "prompt"),
        ("completions", {"max_tokens": 8192}, "prompt"),
        ("completions", {"logit_bias": {"49152": 1}}, "logit_bias"),
        ("completions", {"stop_token_ids": [49152]}, "stop_token_ids"),
        ("completions", {"n": True}, "n"),
        ("completions", {"stream_n": 0}, "stream_n"),
        ("completions", {"stream_n": 2, "stream_interval": 3}, "stream_interval"),
        ("completions", {"suffix": "end"}, "suffix"),
        ("completions", {"best_of": 2}, "best_of"),
        ("completions", {"use_beam_search": True}, "use_beam_search"),
        ("completions", {"guided_json": 1}, "guided_json"),
        ("completions", {"priority": 2**31}, "priority"),
        ("completions", {"cache_salt": ""}, "cache_salt"),
        ("completions", {"cache_salt": "\ud800"}, "cache_salt"),
        ("completions", {"unknown": json.loads("[" * 128 + "]" * 128)}, None),
        ("completions", {"prompt": [1] * 2_000_000}, None),
        ("chat/completions", {"tools": [{"type": "function"}]}, "tools[0]"),
        ("chat/completions", {"tool_choice": "required"}, "tools"),
        ("chat/completions", {"tool_choice": {"function": {"name": "f"}}}, "tool_choice"),
        ("chat/completions", {"chat_template": "{{ 1 }}"}, "chat_template"),
        (
            "chat/completions",
            {"chat_template_kwargs": {"chat_template": "1"}},
            "chat_template_kwargs",
        ),
        ("chat/completions", {"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages[0].content[0]",
        ),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"max_tokens": 0}, "max_tokens"),
        ("chat/completions", {"response_format": {"type": "xml"}}, "response_format"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_refused_before_any_stream(server, route, fields, param):
    body = {"prompt": "Hello", "messages": QUESTION, "stream": True} | fields
    reply = server.http.post(f"/v1/{route}", content=json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        param,
    )
    assert 0 < len(error["message"]) < 300


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"[" * 99999, 400),
        (b" " * 2**25, 413),
    ],
    ids=lambda value: ascii(value)[:10],
)
def test_a_bad_body(server, content, status):
    reply = server.http.post("/v1/completions", content=content)
    assert reply.status_code == status
    assert "body" in reply.json()["error"]["message"]


def test_concurrent_streams_match_lone_ones_and_the_counters_match_usage(server):
    names = ("prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count")
    before = [server.metric(f"vllm:{name}", model_name=MODEL) for name in names]
    bodies = [{"prompt": f"Story {n}:", "seed": n, "n": 1 + n % 2, "stop": "."} for n in range(12)]
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda body: complete(server, **body), bodies))
    after = [server.metric(f"vllm:{name}") for name in names]
    usage = [
        sum(r["usage"][key] for r in replies) for key in ("prompt_tokens", "completion_tokens")
    ]
    assert [new - old for old, new in zip(before, after, strict=True)] == [*usage, 18]
    assert complete(server, **bodies[5])["choices"] == replies[5]["choices"]
    assert wait_until(lambda: is_idle(server))


def send_without_reading(server, body):
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


@pytest.mark.parametrize("streamed", [True, False])
def test_a_hang_up_aborts_while_running_or_queued(server, streamed):
    aborts = server.metric("vllm:request_success_total", finished_reason="abort")
    with send_without_reading(server, ENDLESS | {"stream": streamed, "n": 8}):
        wait_until(lambda: server.metric("vllm:num_requests_running") == 8)
        with send_without_reading(server, ENDLESS | {"stream": streamed}):
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1)
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 0)
        assert server.metric("vllm:num_requests_running") == 8
    wait_until(lambda: is_idle(server))
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborts + 9


def test_scoring_a_text_on_a_warm_cache(server):
    body = {"prompt": "One, two, three. " * 8, "echo": True, "logprobs": 1, "max_tokens": 0}
    (cold,), (warm,) = (complete(server, **body)["choices"] for _ in range(2))
    assert cold == warm
    first, *rest = cold["logprobs"]["token_logprobs"]
    assert (cold["text"], first, len(rest) > 32, max(rest) < 0) == (
        body["prompt"],
        None,
        True,
        True,
    )


def test_only_the_same_salt_shares_cached_tokens(server):
    def cached(salt):
        body = {"messages": QUESTION, "max_tokens": 1, "cache_salt": salt}
        return server.post("/v1/chat/completions", **body)["usage"]["prompt_tokens_details"]

    assert [cached(salt)["cached_tokens"] for salt in "aab"] == [0, 32, 0]


def test_continuous_usage_counts_the_tokens_sent(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": QUESTION, "n": 2, "max_tokens": 4, "return_token_ids": True}
    sent = 0
    for chunk in server.stream("/v1/chat/completions", **body, stream_options=options):
        sent += sum(len(choice.get("token_ids", ())) for choice in chunk["choices"])
        assert chunk["usage"]["completion_tokens"] == sent
    assert (chunk["choices"], sent > 2) == ([], True)


def test_continuing_the_final_message(server):
    messages = [*QUESTION, {"role": "assistant", "content": "It is the city of"}]
    body = {"messages": messages, "continue_final_message": True, "temperature": 0, "max_tokens": 1}
    (choice,) = server.post("/v1/chat/completions", **body)["choices"]
    assert choice["message"]["content"] == " Paris"


def test_tokenize_and_detokenize_match_transformers(server, pretrained_tokenizer):
    text = "Grüße € <|im_end|>" * 3000
    reply = server.post("/tokenize", prompt=text, return_token_strs=True)
    assert reply["tokens"] == pretrained_tokenizer.encode(text)
    assert reply["token_strs"] == pretrained_tokenizer.tokenize(text)
    assert reply["count"] == len(reply["tokens"]) > reply["max_model_len"] == 8192
    assert server.post("/detokenize", tokens=reply["tokens"]) == {"prompt": text}
    assert server.post("/detokenize", tokens=[]) == {"prompt": ""}
    chat = pretrained_tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    assert server.post("/tokenize", messages=QUESTION)["tokens"] == chat["input_ids"]


def test_version(server):
    assert server.http.get("/version").json() == {"version": version("tailrace")}
