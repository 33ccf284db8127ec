"""Several tokens in one step, as callers and Prometheus see them."""

import pytest

from support.api import Api
from support.checkpoints import MODEL
from support.hosting import hosted
from tailrace import AsyncEngineArgs
from tailrace.api.app import create_app
from tailrace.frontend import embedded

LINE = " one two three four five six seven eight nine ten"
BODY = {"prompt": LINE * 3, "temperature": 0, "max_tokens": 30}


@pytest.fixture(scope="module")
def api():
    args = AsyncEngineArgs(MODEL, device="cpu", speculative_config='{"method": "ngram"}')
    front_end = embedded.start(args)
    try:
        with hosted(create_app(front_end)) as url, Api(url) as api:
            yield api
    finally:
        front_end.shutdown()


def test_counters_and_latencies_count_tokens(api):
    chunks = api.stream("/v1/completions", **BODY, logprobs=0)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == LINE * 3
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == 30
    runs, drafted, accepted, by_position = (
        api.metric(f"vllm:spec_decode_num_{name}_total")
        for name in ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
    )
    assert 20 < accepted == drafted == by_position and len(chunks) <= 30 - accepted
    assert api.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="0") == runs
    assert api.metric("vllm:generation_tokens_total") == 30
    assert api.metric("vllm:inter_token_latency_seconds_count") == 29


@pytest.mark.parametrize(
    ("limit", "tokens"),
    [({"stop": " four f"}, 5), ({"max_tokens": 3}, 3), ({"stop_token_ids": [1876]}, 4)],
)
def test_an_end_inside_a_run_of_drafts_is_exact(api, limit, tokens):
    before = api.metric("vllm:generation_tokens_total")
    reply = api.post("/v1/completions", **BODY | limit)
    assert reply["choices"][0]["text"] == " one two three"
    assert reply["usage"]["completion_tokens"] == tokens
    assert api.metric("vllm:generation_tokens_total") == before + tokens
