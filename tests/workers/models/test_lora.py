"""Adapters that peft wrote give what transformers gives on the merged weights."""

import random

import pytest
import torch

from support.accuracy import check_no_worse_than_bfloat16, logprob_error
from support.checkpoints import FAMILY_SAMPLES, MODEL, ROOT, load_oracle, oracle_logits, save_tiny
from support.engines import kernels_unchecked, make_config, make_engine, run_requests
from support.groups import threaded_group
from support.peft_adapters import described, save_adapter
from tailrace_workers.protocol.messages import AddRequest, Sampling

PROMPT = random.Random(0).choices(range(3, 300), k=21)
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20}
UNEVEN = {
    "r": 20,
    "use_rslora": True,
    "rank_pattern": {"o_proj": 3, r"layers\.1\..*\.down_proj": 17},
    "alpha_pattern": {"^model.layers.0.mlp.up_proj": 1, "k_proj": 20},
}


def worst_errors(engine, oracles, prompt=PROMPT, outputs=6):
    """`oracles` are by adapter, and all run in one batch. Steps with prompt logprobs keep all their
    rows, and the others drop some, so each kind runs apart.
    """
    errors = dict.fromkeys(oracles, 0.0)
    for scored in (5, None):
        sampling = Sampling(outputs, logprobs=5, prompt_logprobs=scored)
        requests = [AddRequest(i, prompt, [], sampling, adapter=a) for i, a in enumerate(oracles)]
        for adapter, outcome in zip(oracles, run_requests(engine, requests)[0], strict=True):
            assert outcome.failure is None
            tokens = prompt + outcome.token_ids
            logprobs = outcome.prompt_logprobs + outcome.logprobs
            expected = oracle_logits(oracles[adapter], tokens[:-1]).log_softmax(-1)
            error = logprob_error(
                expected[-len(logprobs) :], tokens[-len(logprobs) - 1 :], logprobs
            )
            errors[adapter] = max(errors[adapter], float(error))
    return list(errors.values())


def with_adapters(model, folder, *options):
    """The oracles of the base and of each adapter, which must be far from the base."""
    base, config = load_oracle(model), make_config(model, **LORA)
    oracles, plain = {None: base}, oracle_logits(base, PROMPT)
    for seed, each in enumerate(options):
        merged = save_adapter(folder / f"adapter{seed}", base, seed, **each)
        assert (oracle_logits(merged, PROMPT) - plain).abs().max() > 0.25
        oracles[described(folder / f"adapter{seed}", config)] = merged
    return oracles


def test_the_default_model_matches_transformers(tmp_path, pretrained_tokenizer):
    oracles = with_adapters(MODEL, tmp_path, {"r": 16, "lora_alpha": 32, "strength": 0.03})
    prompt = pretrained_tokenizer.encode("The capital of France is Paris, and that of Italy is")
    errors = worst_errors(make_engine(MODEL, **LORA), oracles, prompt)
    assert max(errors) < 0.05
    (adapter, merged), engine = oracles.popitem(), make_engine(MODEL, cpu_arithmetic="auto", **LORA)
    text = pretrained_tokenizer.encode((ROOT / "LICENSE").read_text())[:200]
    check_no_worse_than_bfloat16(engine, merged, text, adapter)


@pytest.mark.parametrize(
    ("family", "tensor", "pipeline"),
    [
        ("llama", 1, 1),
        ("gemma4_text", 1, 1),
        ("llama", 3, 2),
        ("phi3", 2, 1),
        ("gemma4_text", 2, 2),
        ("qwen3_5_text", 2, 1),
        ("qwen3_next", 4, 1),
    ],
)
def test_families_match_transformers(tmp_path, family, tensor, pipeline):
    model = save_tiny(tmp_path / "model", torch.float32, family=family, **FAMILY_SAMPLES[family])
    some = {"target_modules": ["o_proj", "v_proj"], "layers_to_transform": [1], "strength": 0.5}
    every = UNEVEN
    if family == "qwen3_next":  # peft would extend an MLP's names to the routed experts.
        every = {"r": 20, "target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]}
    oracles = with_adapters(model, tmp_path, every, some)
    if tensor * pipeline == 1:
        assert max(worst_errors(make_engine(model, **LORA), oracles)) < 0.01
    else:
        with kernels_unchecked(), threaded_group(model, tensor, pipeline, **LORA) as engine:
            assert max(worst_errors(engine, oracles)) < 0.01


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_other_backends_match_transformers(tiny, tmp_path, backend):
    oracles = with_adapters(tiny, tmp_path, UNEVEN)
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    with kernels_unchecked():
        engine = make_engine(tiny, device=device, kernel_backend=backend, dtype="float32", **LORA)
    assert max(worst_errors(engine, oracles, PROMPT[:5], outputs=2)) < 1e-3
