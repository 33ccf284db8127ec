"""An engine's adapters: a request's bits in any company, and loads that fail or take long."""

import random
import shutil
import threading

import pytest
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_json, load_oracle
from support.commands import adding
from support.engines import make_config, make_engine, run_requests
from support.peft_adapters import described, save_adapter
from tailrace_workers.models import lora
from tailrace_workers.protocol.adapters.config import AdapterError
from tailrace_workers.protocol.messages import AddRequest, Sampling

SAMPLING = Sampling(7, temperature=1.0, logprobs=2)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    base, config, found = load_oracle(tiny), make_config(tiny, enable_lora=True), []
    for seed, options in enumerate([{"r": 16}, {"r": 1}, {"target_modules": ["up_proj"]}]):
        folder = tmp_path_factory.mktemp("adapter")
        save_adapter(folder, base, seed, **options)
        found.append(described(folder, config))
    return found


@pytest.fixture(scope="module")
def engine(tiny):
    return make_engine(tiny, enable_lora=True, max_loras=1, enable_prefix_caching=False)


def request(index, adapter, length=40, priority=0):
    prompt = random.Random(length).choices(range(3, 300), k=length)
    return AddRequest(index, prompt, [], SAMPLING, priority, adapter=adapter)


def alone(engine, add_request):
    return run_requests(engine, [add_request._replace(sequence_id=0)])[0][0]


@pytest.mark.parametrize(
    "options",
    [
        {"max_loras": 4, "max_lora_rank": 40},
        {"max_loras": 2, "max_num_batched_tokens": 7, "enforce_eager": True},
        {"max_loras": 3, "num_gpu_blocks_override": 7, "max_model_len": 64},
    ],
)
def test_a_request_gives_the_bits_that_it_gives_alone(tiny, engine, adapters, options):
    kinds = [(adapter, length) for length in (40, 2, 29, 40) for adapter in (*adapters[::-1], None)]
    requests = [request(index, *kind) for index, kind in enumerate(kinds)]
    expected = [alone(engine, each) for each in requests]
    assert len({str(outcome.logprobs) for outcome in expected[:4]}) == 4
    assert run_requests(make_engine(tiny, enable_lora=True, **options), requests)[0] == expected


def test_the_base_gives_its_bits_without_lora_and_such_an_engine_refuses_adapters(
    tiny, engine, adapters
):
    requests = [request(0, None), request(1, adapters[0])]
    (base, refused), _ = run_requests(make_engine(tiny), requests)
    assert run_requests(engine, requests)[0][0] == base
    assert "enable_lora" in refused.failure


def test_cached_blocks_go_to_the_same_content_alone(tiny, adapters, tmp_path):
    engine = make_engine(tiny, enable_lora=True)
    config = make_config(tiny, enable_lora=True)
    copy = shutil.copytree(adapters[0].source, tmp_path / "copy")
    same = described(copy, config)
    rescaled = shutil.copytree(copy, tmp_path / "rescaled")
    edit_json(rescaled / "adapter_config.json", lora_alpha=9)
    order = [None, adapters[0], adapters[1], described(rescaled, config), same, None]
    cached = [alone(engine, request(0, adapter)).cached_tokens for adapter in order]
    assert cached == [0, 0, 0, 0, 32, 32]


def spoil_weights(folder, value):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[min(tensors)][0, 0] = value
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda folder: spoil_weights(folder, 0.5), "have changed"),
        (lambda folder: edit_json(folder / "adapter_config.json", lora_alpha=1), "have changed"),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"0"), "damaged"),
    ],
)
def test_an_adapter_that_cannot_load_fails_only_its_requests(
    tiny, engine, adapters, tmp_path, spoil, cause
):
    folder = shutil.copytree(adapters[0].source, tmp_path / "adapter")
    spoil_weights(folder, 0.25)
    bad = described(folder, make_config(tiny, enable_lora=True))
    spoil(folder)
    requests = [request(i, each) for i, each in enumerate([bad, adapters[1], None, bad])]
    outcomes, _ = run_requests(engine, requests)
    assert cause in outcomes[0].failure and outcomes[3] == outcomes[0]
    assert outcomes[1:3] == [alone(engine, each) for each in requests[1:3]]


@pytest.mark.parametrize("value", [float("nan"), -1e5])
def test_values_that_kernels_cannot_hold_are_refused_when_it_is_added(
    tiny, adapters, tmp_path, value
):
    folder = shutil.copytree(adapters[0].source, tmp_path / "adapter")
    spoil_weights(folder, value)
    with pytest.raises(AdapterError, match="has a NaN, or a value beyond"):
        described(folder, make_config(tiny, enable_lora=True))


def test_steps_go_on_during_a_load(tiny, adapters, monkeypatch):
    engine, may_read, read = (
        make_engine(tiny, enable_lora=True),
        threading.Event(),
        lora.read_adapter,
    )
    monkeypatch.setattr(lora, "read_adapter", lambda *args: may_read.wait(60) and read(*args))
    engine.accept(adding(request(0, adapters[0]), request(1, None)))
    steps = [engine.step() for _ in range(SAMPLING.max_tokens)]
    may_read.set()
    assert [output.sequence_id for step in steps for output in step.outputs] == [1] * len(steps)
    assert steps[-1].stats.waiting == 1
    outputs = []
    while engine.has_work:
        outputs += engine.step().outputs
    assert outputs[-1].finish_reason == "length"
