"""Quantised checkpoints give what their widened weights give, on any rank."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from compressed_checkpoints import save_compressed, scheme
from support.accuracy import check_no_worse_than_bfloat16, worst_error
from support.checkpoints import FAMILY_SAMPLES, MODEL, ROOT, edit_json, save_tiny
from support.engines import kernels_unchecked, make_config, make_engine, run_one
from support.groups import threaded_group
from support.quantized import SIZES, awq, fp8, gptq, modelopt_nvfp4, mxfp4, save_both
from tailrace import StartupError
from tailrace_workers.protocol.messages import Sampling
from tiny_models import tiny_model

PROMPT = list(range(3, 30))
BLOCK = [24, 32]
BLOCKS = {"quant_method": "fp8", "weight_block_size": BLOCK}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
_EXPERTS = SIZES | {"moe_intermediate_size": 96}
_HYBRID = _EXPERTS | {"head_dim": 32, "linear_value_head_dim": 16}


def sharded_error(folder, oracle, stages=1):
    """With these sizes, each of two ranks ends inside a group."""
    with threaded_group(folder, 2, stages, kernel_backend="reference", dtype="float32") as engine:
        return worst_error(engine, oracle, PROMPT, outputs=2)


@pytest.mark.parametrize(
    ("family", "quantize", "settings", "sizes"),
    [
        ("qwen3_moe", fp8(BLOCK), BLOCKS, _EXPERTS),
        ("qwen3_next", fp8(BLOCK), BLOCKS, _HYBRID | {"shared_expert_intermediate_size": 80}),
        ("gemma4_text", fp8(BLOCK), BLOCKS, _HYBRID | {"hidden_size_per_layer_input": 0}),
        ("ministral3", fp8(), {"quant_method": "fp8", "activation_scheme": "static"}, {}),
        ("llama", fp8(suffix="_scale"), {"quant_method": "modelopt", "quant_algo": "FP8"}, {}),
        ("gpt_oss", mxfp4, {"quant_method": "mxfp4"}, {"hidden_size": 64, "intermediate_size": 96}),
        (
            "qwen3_moe",
            modelopt_nvfp4,
            {"quant_method": "modelopt", "quant_algo": "NVFP4"},
            _EXPERTS,
        ),
        ("qwen3_moe", awq, AWQ, _EXPERTS),
        ("phi3", awq, AWQ, SIZES | {"rope_parameters": None}),
        ("qwen3_moe", gptq(), {"quant_method": "gptq", "bits": 4, "group_size": 32}, _EXPERTS),
        ("llama", gptq(zero_offset=0), GPTQ | {"checkpoint_format": "gptq_v2"}, SIZES),
        ("llama", gptq(8, symmetric=True), GPTQ | {"bits": 8, "sym": True}, SIZES),
        (
            "llama",
            gptq(group_size=-1, also=["lm_head.weight"]),
            GPTQ | {"group_size": -1, "desc_act": True, "lm_head": True},
            SIZES | {"vocab_size": 304},
        ),
    ],
    ids=lambda value: value.get("quant_method", "") if isinstance(value, dict) else None,
)
def test_published_layouts(tmp_path, family, quantize, settings, sizes):
    assert sharded_error(*save_both(tmp_path, family, quantize, settings, **sizes)) < 2e-4


@pytest.mark.parametrize(
    "schemes",
    [
        [scheme("FP8")],
        [scheme("FP8_DYNAMIC")],
        [scheme("FP8_BLOCK", block_structure=[32, 32])],
        [scheme("W8A8")],
        [scheme("W8A16", strategy="group", group_size=32)],
        [scheme("W4A16", group_size=32)],
        [scheme("W4A16_ASYM", group_size=32)],
        [scheme("MXFP4A16")],
        [scheme("MXFP8")],
        [scheme("NVFP4")],
        [
            scheme("FP8_DYNAMIC", ["re:.*self_attn.*"]),
            scheme("W4A16", ["re:.*mlp.*"], group_size=32),
        ],
    ],
    ids=lambda schemes: "+".join(f"{s.weights.type}{s.weights.num_bits}" for s in schemes),
)
def test_what_compressed_tensors_writes(tmp_path, schemes):
    model = tiny_model("llama", **FAMILY_SAMPLES["llama"] | SIZES)
    for parameter in model.parameters():  # Not the buffers, which hold RoPE's frequencies.
        parameter.data = parameter.data.bfloat16()
    ignore = ["lm_head", "model.layers.0.self_attn.k_proj", "re:.*1.mlp.up_proj"]
    save_compressed(model, tmp_path, *schemes, ignore=ignore)
    # The library widens to bfloat16 where scales are not in floats.
    is_rounded = schemes[0].weights.group_size and schemes[0].weights.type == "float"
    assert sharded_error(tmp_path, model, stages=2) < (0.05 if is_rounded else 2e-4)


def test_the_default_model_in_four_and_eight_bits(tmp_path, pretrained_tokenizer):
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    four, eight = ["re:.*mlp.*_proj"], ["re:.*self_attn.*_proj"]
    save_compressed(model, tmp_path, scheme("W4A16", four, group_size=64), scheme("FP8", eight))
    text = pretrained_tokenizer.encode((ROOT / "LICENSE").read_text())[:200]
    assert worst_error(make_engine(tmp_path), model, text, outputs=4) < 0.05
    check_no_worse_than_bfloat16(make_engine(tmp_path, cpu_arithmetic="auto"), model, text)


def logprobs_of(engine):
    outcome = run_one(engine, PROMPT, Sampling(0, prompt_logprobs=0))
    return torch.tensor([entry.logprob for entry in outcome.prompt_logprobs])


# A weight's rounding is some 0.7%, 3% and 9% of its size.
@pytest.mark.parametrize(("encoding", "error"), [("int8", 0.035), ("fp8", 0.15), ("int4", 0.45)])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_narrowing_is_close_and_the_same_on_any_ranks(tmp_path, family, encoding, error):
    sizes = {"hidden_size": 80, "intermediate_size": 96, "moe_intermediate_size": 96}
    save_tiny(tmp_path, torch.float32, family=family, **FAMILY_SAMPLES[family] | sizes)
    exact = logprobs_of(make_engine(tmp_path, kernel_backend="reference"))
    with kernels_unchecked():
        narrow = logprobs_of(make_engine(tmp_path, quantization=encoding))
    assert error / 20 < (narrow - exact).abs().mean() < error
    with threaded_group(tmp_path, 2, 1, kernel_backend="reference", quantization=encoding) as group:
        assert (logprobs_of(group) - narrow).abs().max() < 2e-4


def test_a_shard_that_kernels_cannot_take_is_refused_with_the_sizes_that_work(tmp_path):
    save_tiny(tmp_path, **SIZES, num_key_value_heads=6, head_dim=8)
    words = "tensor_parallel_size is 2, .* these sizes work: 1, 3$"
    with (
        pytest.raises(StartupError, match=words),
        threaded_group(tmp_path, 2, 1, quantization="int4"),
    ):
        pass


def _compressed(stored_as="pack-quantized", **weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        (AWQ | {"version": "gemv"}, "'gemv'"),
        (AWQ | {"bits": "4"}, "a number of bits"),
        (GPTQ | {"bits": 3}, "3 bits"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "2 bits"),
        (GPTQ | {"group_size": 24}, "groups of 24"),
        (BLOCKS | {"weight_block_size": [0, 16]}, "two positive integers"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        (_compressed(actorder="group"), "actorder"),
        (_compressed("marlin-24"), "'marlin-24'"),
        (_compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
    ],
)
def test_variants_that_we_lack_are_refused_before_any_weight_is_read(tiny_copy, settings, words):
    edit_json(tiny_copy / "config.json", quantization_config=settings)
    with pytest.raises(StartupError, match=words):
        make_config(tiny_copy)


def test_the_argument_must_agree_with_the_checkpoint(tiny_copy):
    with pytest.raises(StartupError, match="is not quantised"):
        make_config(tiny_copy, quantization="awq")
    with pytest.raises(StartupError, match="'gguf' is not supported"):
        make_config(tiny_copy, quantization="gguf")
    edit_json(tiny_copy / "config.json", quantization_config=AWQ)
    assert make_config(tiny_copy, quantization="awq_marlin") == make_config(tiny_copy)
    for other in ("gptq", "fp8"):
        with pytest.raises(StartupError, match="already quantised"):
            make_config(tiny_copy, quantization=other)


@pytest.mark.parametrize(
    ("name", "settings", "argument", "encoding"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, None, "fp4"),
        ("quantize_config.json", {"bits": 8, "group_size": 128}, "gptq", "int8"),
    ],
)
def test_settings_in_a_file_of_their_own(tiny_copy, name, settings, argument, encoding):
    (tiny_copy / name).write_text(json.dumps(settings), encoding="utf-8-sig")
    (found,) = make_config(tiny_copy, quantization=argument).shape.quantization.schemes
    assert found.encoding == encoding


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (None, "is F8_E4M3, but config.json does not say"),
        (BLOCKS | {"weight_block_size": [16, 16]}, "fits no scheme"),
    ],
)
def test_scales_are_never_misread(tmp_path, settings, words):
    folder, _ = save_both(tmp_path, "qwen3", fp8(BLOCK), settings, **SIZES)
    with pytest.raises(StartupError, match=words):
        make_engine(folder, kernel_backend="reference")


@pytest.mark.parametrize(
    ("suffix", "damage", "words"),
    [
        ("g_idx", lambda groups: groups.flip(0), "in the order of activations"),
        ("scales", lambda scales: scales / 0, "not finite"),
    ],
)
def test_tensors_that_would_give_wrong_numbers_are_refused(tmp_path, suffix, damage, words):
    folder, _ = save_both(tmp_path, "llama", gptq(), GPTQ, **SIZES)
    tensors, name = load_file(folder / "model.safetensors"), f"model.layers.1.mlp.up_proj.{suffix}"
    save_file(tensors | {name: damage(tensors[name])}, folder / "model.safetensors")
    with pytest.raises(StartupError, match=f"{name} .*{words}"):
        make_engine(folder, kernel_backend="reference")


def test_dummy_weights_take_the_checkpoints_format(tmp_path, caplog):
    save_tiny(tmp_path, **SIZES)
    edit_json(tmp_path / "config.json", quantization_config=AWQ)
    with caplog.at_level("INFO"):
        engine = make_engine(tmp_path, load_format="dummy", kernel_backend="reference")
    assert logprobs_of(engine).isfinite().all()
    assert "int4 and bfloat16 weights" in caplog.text
