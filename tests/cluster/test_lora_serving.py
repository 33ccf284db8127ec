"""Adapters as callers pick them: by `LoRARequest` in Python, and by `model` over HTTP."""

import json
import shutil
from contextlib import contextmanager

import openai
import pytest
import torch

from support.api import Api
from support.checkpoints import load_oracle
from support.hosting import hosted
from support.peft_adapters import save_adapter
from tailrace import LLM, AsyncEngineArgs, InvalidRequestError, LoRARequest, SamplingParams
from tailrace.api.app import create_app
from tailrace.frontend import embedded

PROMPT = list(range(5, 45))
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Each one's folder and greedy tokens, and under None those of the base."""
    base, found = load_oracle(tiny), {}
    for seed, name in enumerate([None, "sql", "poems"]):
        folder = tmp_path_factory.mktemp("adapter")
        model = save_adapter(folder, base, seed, strength=0.5) if name else base
        tokens = model.generate(
            torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False, eos_token_id=None
        )
        found[name] = folder, tokens[0, len(PROMPT) :].tolist()
    assert len({tuple(tokens) for _, tokens in found.values()}) == 3
    return found


@pytest.fixture(scope="module")
def front_end(tiny, adapters):
    modules = [f"sql={adapters['sql'][0]}"]
    args = AsyncEngineArgs(tiny, device="cpu", enable_lora=True, lora_modules=modules)
    front_end = embedded.start(args)
    yield front_end
    front_end.shutdown()


@contextmanager
def serving(front_end, **settings):
    with hosted(create_app(front_end, **settings)) as url, Api(url) as api:
        yield api


def complete(api, model):
    body = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    reply = api.post("/v1/completions", model=model, prompt=PROMPT, **body)
    assert reply["model"] == model
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["token_ids"], cached


def test_python_runs_more_adapters_than_slots_beside_the_base(tiny, adapters, tmp_path):
    requests = [LoRARequest(name, 1, adapters[name][0]) for name in ("sql", "poems")]
    prompt = {"prompt_token_ids": PROMPT}
    with LLM(tiny, device="cpu", enable_lora=True, max_loras=1) as llm:
        outputs = llm.generate([prompt] * 3, GREEDY, lora_request=[None, *requests])
        assert [each.outputs[0].token_ids for each in outputs] == [t for _, t in adapters.values()]
        assert [each.lora_request for each in outputs] == [None, *requests]
        deltas = llm.stream(prompt, GREEDY, lora_request=requests[1])
        assert [t for each in deltas for t in each.outputs[0].token_ids] == adapters["poems"][1]
        with pytest.raises(InvalidRequestError, match=r"adapter_config\.json"):
            llm.generate(prompt, lora_request=LoRARequest("empty", 2, tmp_path))


def test_a_name_picks_an_adapter_and_its_own_cached_blocks(front_end, tiny, adapters):
    with serving(front_end) as api:
        assert complete(api, str(tiny)) == (adapters[None][1], 0)
        assert complete(api, "sql") == (adapters["sql"][1], 0)
        assert complete(api, "sql") == (adapters["sql"][1], 32)
        with openai.OpenAI(base_url=f"{api.url}/v1", api_key="unused") as client:
            listed = [(each.id, each.parent) for each in client.models.list()]
            assert listed == [(str(tiny), None), ("sql", str(tiny))]
            with pytest.raises(openai.NotFoundError, match="'sql'"):
                client.completions.create(model="poems", prompt="a")
        assert api.http.post("/v1/load_lora_adapter", json={}).status_code == 404


def test_adapters_are_loaded_replaced_and_unloaded_at_run_time(front_end, adapters, tmp_path):
    with serving(front_end, allow_runtime_lora_updating=True) as api:

        def load(folder, **more):
            body = {"lora_name": "new", "lora_path": str(folder), **more}
            return api.http.post("/v1/load_lora_adapter", json=body)

        assert load(adapters["poems"][0]).status_code == 200
        assert complete(api, "new")[0] == adapters["poems"][1]
        assert "already been loaded" in load(adapters["sql"][0]).text

        dora = shutil.copytree(adapters["sql"][0], tmp_path / "dora")
        config = dora / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
        refusal = load(dora, load_inplace=True)
        assert refusal.status_code == 400 and "DoRA" in refusal.text
        assert complete(api, "new")[0] == adapters["poems"][1]

        assert load(adapters["sql"][0], load_inplace=True).status_code == 200
        assert complete(api, "new")[0] == adapters["sql"][1]
        unload = [api.http.post("/v1/unload_lora_adapter", json={"lora_name": "new"}) for _ in "12"]
        assert [each.status_code for each in unload] == [200, 404]
