"""What loads, what is refused, and with which words."""

import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import LLAMA3_SCALING, MODEL, YARN_SCALING, edit_json, save_tiny
from support.engines import make_config, make_engine, run_one
from tailrace import AsyncEngineArgs, StartupError
from tailrace.config import checkpoint
from tailrace.inputs.tokenizer import Tokenizer
from tailrace_workers.protocol.messages import Sampling


def refusal(model, **arguments):
    with pytest.raises((StartupError, ValueError)) as caught:
        make_engine(model, **arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForTokenClassification"]}, "unsupported architecture"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"quantization": {"bits": 4}}, "quantised"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' RoPE"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor must be a positive number"),
        ({"rope_scaling": {"type": "llama3"}}, "is not valid"),
        ({"model_type": "olmoe", "architectures": None}, "Qwen3ForCausalLM"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 0}, "sliding_window"),
        ({"model_type": "qwen2", "architectures": None}, "lack the tensor model.layers.0.self"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
        ({"intermediate_size": 100}, "config.json implies (100, 60)"),
    ],
)
def test_a_config_that_cannot_work(tiny_copy, changes, words):
    edit_json(tiny_copy / "config.json", **changes)
    assert words in refusal(tiny_copy)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"max_modle_len": 5}, "unknown key 'max_modle_len' (did you mean 'max_model_len'?)"),
        ({"block_size": 0}, "block_size"),
        ({"dtype": "int8"}, "'bfloat16'"),
        ({"tensor_parallel_size": 7}, "6 query heads; sizes from 1 to 6 work"),
        ({"pipeline_parallel_size": 3}, "2 layers; sizes from 1 to 2 work"),
        ({"max_model_len": 513}, "at most 512"),
        ({"kv_cache_memory_bytes": 10}, "kv_cache_memory_bytes"),
        ({"num_gpu_blocks_override": 10**13}, "exceeds this machine"),
    ],
)
def test_arguments_that_cannot_work(tiny, arguments, words):
    assert words in refusal(tiny, **arguments)


@pytest.mark.parametrize(
    ("changes", "words"), [({"top_p": 7}, "top_p"), ({"eos_token_id": "two"}, "eos_token_id")]
)
def test_generation_defaults_that_cannot_work(tiny_copy, changes, words):
    edit_json(tiny_copy / "generation_config.json", **changes)
    assert words in refusal(tiny_copy)


@pytest.mark.parametrize(
    ("scaling", "length"),
    [(YARN_SCALING, 512), ({"type": "yarn", "factor": 4}, 2048), (LLAMA3_SCALING, 512)],
)
def test_scaling_that_was_added_to_a_config_lengthens_the_context(tiny_copy, scaling, length):
    edit_json(tiny_copy / "config.json", rope_scaling=scaling)
    assert checkpoint.resolve(AsyncEngineArgs(tiny_copy)).engine.max_model_len == length


def test_missing_and_damaged_files(tiny_copy):
    assert "no such folder" in refusal(tiny_copy / "absent")
    assert "is a file" in refusal(tiny_copy / "config.json")
    weights = tiny_copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "damaged or incomplete" in refusal(tiny_copy)
    weights.rename(tiny_copy / "pytorch_model.bin")
    assert "only safetensors" in refusal(tiny_copy)
    (tiny_copy / "config.json").write_text("{")
    assert "as JSON" in refusal(tiny_copy)
    (tiny_copy / "config.json").unlink()
    assert "no config.json" in refusal(tiny_copy)


def test_a_missing_shard(tmp_path):
    shard = min(save_tiny(tmp_path, max_shard_size="20KB").glob("*.safetensors"))
    shard.unlink()
    assert f"lacks {shard.name}" in refusal(tmp_path)


def test_a_missing_tokenizer(tiny_copy):
    for path in tiny_copy.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(StartupError, match="tokenizer"):
        Tokenizer.load(str(tiny_copy), None)


def test_integer_weights_are_never_misread(tiny_copy):
    tensors = load_file(tiny_copy / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    save_file(tensors, tiny_copy / "model.safetensors")
    assert "quantised" in refusal(tiny_copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_editors_save_them(tiny_copy, encoding):
    expected = checkpoint.resolve(AsyncEngineArgs(tiny_copy))
    for path in [*tiny_copy.glob("*.json"), tiny_copy / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert checkpoint.resolve(AsyncEngineArgs(tiny_copy)) == expected
    tokenizer = Tokenizer.load(str(tiny_copy), None)
    assert tokenizer.encode("cat", 9, add_special_tokens=True) == [1, 288]
    assert tokenizer.render_chat([{"role": "user", "content": "cat"}], {}) == "<s>cat "


def test_dummy_weights_need_no_file(tiny_copy):
    (tiny_copy / "model.safetensors").unlink()
    outcome = run_one(make_engine(tiny_copy, load_format="dummy"), [5], Sampling(3, logprobs=0))
    assert [-20 < each.logprob < 0 for each in outcome.logprobs] == [True] * 3


@pytest.mark.slow
def test_weights_are_in_memory_once(tiny):
    code = """
import pickle, psutil, sys
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.startup.decoder import start_runner
small, large = pickle.load(sys.stdin.buffer)
start_runner(small, ParallelState(small))
before = psutil.Process().memory_info().rss
runner = start_runner(large, ParallelState(large))
print(psutil.Process().memory_info().rss - before)
"""
    configs = [make_config(model, num_gpu_blocks_override=4) for model in (tiny, MODEL)]
    growth = int(subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(configs)))
    weight_bytes = 2 * 134.5e6
    # A second copy of the tied embedding alone would add a fifth.
    assert 0.95 < growth / weight_bytes < 1.15
