"""Logprobs against transformers in float32."""

import json
import random

import pytest
import torch

from support.accuracy import check_no_worse_than_bfloat16, logprob_error, worst_error
from support.arithmetic import each_bfloat16_arithmetic
from support.checkpoints import (
    FAMILY_SAMPLES,
    LLAMA3_SCALING,
    MODEL,
    ROOT,
    YARN_SCALING,
    load_oracle,
    oracle_logits,
    save_tiny,
)
from support.engines import kernels_unchecked, make_engine, run_one
from tailrace.config.families import FAMILIES
from tailrace_workers.protocol.messages import Sampling


@pytest.fixture(scope="module")
def expectations(pretrained_tokenizer):
    """Texts with transformers' logprobs, computed once for all backends."""
    long = pretrained_tokenizer.encode((ROOT / "LICENSE").read_text())[:2100]
    assert len(long) == 2100
    # Nonsense is the text that is most sensitive to rounding.
    rng, oracle = random.Random(0), load_oracle(MODEL)
    nonsense = [rng.randrange(300, 30_000) for _ in range(250)]
    texts = pretrained_tokenizer.encode("The capital of France is"), nonsense, long
    return oracle, [(text, oracle_logits(oracle, text[:-1]).log_softmax(-1)) for text in texts]


@each_bfloat16_arithmetic
def test_bfloat16_arithmetic_is_closer_than_that_of_transformers(expectations, arithmetic):
    engine, (oracle, texts) = make_engine(MODEL, cpu_arithmetic=arithmetic), expectations
    for text, _ in texts[1:]:
        check_no_worse_than_bfloat16(engine, oracle, text[:600])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 0.05), ("float32", 0.005)])
def test_the_default_model(expectations, backend, dtype, tolerance):
    oracle, texts = expectations
    engine = make_engine(MODEL, kernel_backend=backend, dtype=dtype)
    for text, expected in texts:
        logprobs = run_one(engine, text, Sampling(0, prompt_logprobs=5)).prompt_logprobs
        assert logprob_error(expected, text, logprobs) < tolerance
    assert worst_error(engine, oracle, texts[0][0]) < tolerance


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"tie_word_embeddings": True},
        {"max_shard_size": "20KB"},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
        {"num_key_value_heads": 6},
        {"num_key_value_heads": 1, "head_dim": 34},
        {"family": "mistral", "sliding_window": None},
        {"family": "qwen2", "sliding_window": 9, "use_sliding_window": False},
        {"family": "qwen3", "head_dim": 16, "attention_bias": True},
    ],
    ids=lambda variant: "+".join(variant) or "plain",
)
def test_small_checkpoints(tmp_path, backend, variant):
    save_tiny(tmp_path, **variant)
    engine = make_engine(tmp_path, kernel_backend=backend, max_num_batched_tokens=50)
    assert worst_error(engine, load_oracle(tmp_path), list(range(3, 300))) < 0.005


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_families(tmp_path, backend, family):
    save_tiny(tmp_path, torch.float32, family=family, **FAMILY_SAMPLES[family])
    with kernels_unchecked():
        engine = make_engine(tmp_path, kernel_backend=backend, max_num_batched_tokens=16)
    assert worst_error(engine, load_oracle(tmp_path), list(range(3, 300))) < 1e-4


_SAME_KERNELS_AS_OTHERS = {
    "gemma3_text", "gemma4_unified_text", "granite", "granitemoe", "mixtral", "phi3", "qwen3_moe",
    "qwen3_5_text", "qwen3_next",
}  # fmt: skip


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - _SAME_KERNELS_AS_OTHERS))
def test_families_on_triton(tmp_path, family):
    """Without a GPU, Triton's interpreter runs the whole engine, with padding and overlap."""
    save_tiny(tmp_path, torch.float32, family=family, **FAMILY_SAMPLES[family])
    with kernels_unchecked():
        engine = make_engine(tmp_path, kernel_backend="triton", max_num_batched_tokens=16)
    assert worst_error(engine, load_oracle(tmp_path), list(range(3, 22)), outputs=3) < 1e-4


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        LLAMA3_SCALING,
        {"type": "linear", "factor": 4},
        {"type": "yarn", "factor": 4.0},
        YARN_SCALING | {"beta_fast": 8, "beta_slow": 2, "truncate": False},
        YARN_SCALING | {"attention_factor": 0.8},
        YARN_SCALING | {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_rope_scalings_in_the_old_spelling(tiny_copy, scaling):
    path = tiny_copy / "config.json"
    config = json.loads(path.read_text())
    config["torch_dtype"] = config.pop("dtype")
    del config["rope_parameters"], config["head_dim"]
    path.write_text(json.dumps(config | {"rope_theta": 500, "rope_scaling": scaling}))
    engine = make_engine(tiny_copy, dtype="float32")
    assert worst_error(engine, load_oracle(tiny_copy), list(range(3, 300))) < 1e-4
