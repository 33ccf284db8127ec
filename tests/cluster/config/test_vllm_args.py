"""A command line or a script that was written for vLLM."""

import json
import os
import shlex
import sys

import pytest

from support.api import QUESTION, last_prompt, reciting
from support.checkpoints import save_tiny
from support.families import pretrained_of
from support.scripted import load_parts
from tailrace import EngineArgs, StartupError, cli
from tailrace.cli.commands import serve
from tailrace.config import vllm_args
from tailrace.config.overrides import overridden
from tailrace.config.server_args import ServerArgs


@pytest.fixture
def parse(monkeypatch):
    """Gives the arguments, host and port with which a line would start a server."""
    started = []
    monkeypatch.setattr(serve, "supervise", lambda server: started.append(server.args))
    monkeypatch.setattr(serve, "configure_logging", lambda *_: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tailrace", "serve", *shlex.split(line)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        if ending.value.code:
            raise ValueError(ending.value.code)
        models, host, port = started.pop()
        return models[-1].args, host, port

    return run


def test_a_typical_line(parse, caplog):
    args, host, port = parse(
        """--model org/name --host 0.0.0.0 --port 9000 -tp 2 -pp 2 -dp 3 --api-key a b -q fp8
        --max-model-len 4k --kv-cache-memory-bytes 1G --max_num_batched_tokens=2K --seed 0
        --trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes --swap-space 4
        --reasoning-parser qwen3 --no-enable-chunked-prefill --disable-log-requests -O3
        --speculative-config.method ngram --speculative-config.num_speculative_tokens=3
        --hf-overrides '{"a": 1}' --load-format safetensors --log-level DEBUG --task generate"""
    )
    assert (args.model, host, port, args.num_replicas) == ("org/name", "0.0.0.0", 9000, 3)
    assert (args.tensor_parallel_size, args.pipeline_parallel_size) == (2, 2)
    sizes = args.max_model_len, args.kv_cache_memory_bytes, args.max_num_batched_tokens
    assert sizes == (4000, 2**30, 2048)
    assert args.speculative_config.num_speculative_tokens == 3 and args.hf_overrides == {"a": 1}
    assert os.environ["TAILRACE_API_KEY"] == "a\nb"
    assert sum("is not needed" in message for message in caplog.messages) == 6
    assert ServerArgs(**args.model_dump(mode="json")).model_dump() == args.model_dump()


def test_a_list_of_models_needs_no_other(parse, tmp_path):
    args, _, _ = parse("""--seed 3 --models a '{"model": "b", "max_model_len": "2k"}'""")
    assert (args.model, args.seed, args.max_model_len) == ("b", 3, 2000)
    (tmp_path / "my.yaml").write_text("api-key: old\nmodels: [a, {model: b, seed: 4}]")
    assert parse(f"--config {tmp_path}/my.yaml --api-key new")[0].seed == 4
    assert os.environ["TAILRACE_API_KEY"] == "new"


def test_the_operators_max_new_tokens_limits_every_request(tiny_parts):
    limit = {"max_new_tokens": 8}
    with reciting(load_parts(tiny_parts[0].engine.model, override_generation_config=limit)) as api:
        api.post("/v1/completions", prompt="a", max_tokens=50)
        assert api.engines.add_requests[0].sampling.max_tokens == 8


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1}
LINEAR = {"type": "linear", "factor": 2}


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ({"rope_scaling": LLAMA3}, {"rope_scaling": LINEAR}, LINEAR),
        ({"rope_scaling": LLAMA3}, {"rope_parameters": LINEAR}, LINEAR),
        ({"rope_scaling": LLAMA3}, {"rope_scaling": {"factor": 4}}, LLAMA3 | {"factor": 4}),
        (
            {"rope_parameters": LLAMA3 | {"rope_theta": 5}},
            {"rope_scaling": LINEAR},
            LINEAR | {"rope_theta": 5},
        ),
        ({"rope_parameters": {"rope_theta": 5}}, {"rope_theta": 7}, {"rope_theta": 7}),
        (
            {"rope_parameters": {"full_attention": {"rope_theta": 5}, "sliding_attention": {}}},
            {"rope_scaling": LINEAR, "rope_theta": 7},
            {"full_attention": LINEAR | {"rope_theta": 7}, "sliding_attention": {}},
        ),
    ],
)
def test_rope_is_overridden_under_either_name(config, overrides, expected):
    (key,) = config
    assert overridden(config, overrides)[key] == expected


def test_the_model_may_still_come_last(parse):
    assert parse("--api-key a --trust-remote-code m")[0].model == "m"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_a_config_file(parse, tmp_path, encoding):
    text = """model: m\nport: 1234\nmax-model-len: auto\ntensor_parallel_size: 4\napi-key: [a, b]
enable-prefix-caching: false\nserved-model-name: [x, y]\nhf-overrides: {a: 1}"""
    (tmp_path / "my.yaml").write_text(text, encoding, newline="\r\n")
    args, _, port = parse(f"--config {tmp_path}/my.yaml -tp 2")
    assert (args.model, port, args.tensor_parallel_size) == ("m", 1234, 2)
    assert (args.max_model_len, args.enable_prefix_caching) == (None, False)
    assert (args.served_model_name, args.hf_overrides) == (["x", "y"], {"a": 1})


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--ssl-keyfile k.pem", "at a proxy"),
        ("--cpu-offload-gb 4", "use quantization"),
        ("--tool-call-parser pythonic", "hermes"),
        ("--reasoning-parser granite", "only as deepseek_r1"),
        ("--logprobs-mode processed_logprobs", "raw_logprobs"),
        ("-dp 2 --num-replicas 3", "they differ"),
    ],
)
def test_what_would_change_behaviour_is_refused_with_advice(parse, flags, advice):
    with pytest.raises(ValueError, match=advice):
        parse(f"m {flags}")


def test_none_of_vllms_keys_hides_one_of_ours():
    assert len({*vllm_args.KEYS, *ServerArgs.model_fields}) == len(vllm_args.KEYS) + len(
        ServerArgs.model_fields
    )
    assert EngineArgs("m", trust_remote_code=True, cpu_offload_gb=0, data_parallel_size=1)
    with pytest.raises(ValueError, match="tailrace serve"):
        EngineArgs("m", data_parallel_size=2)


def test_a_template_its_variables_and_a_parser(tiny, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ mood }}:{{ messages[0].content }}", "utf-8-sig")
    settings = {"default_chat_template_kwargs": {"mood": "calm"}, "tool_call_parser": "qwen3_xml"}
    with reciting(load_parts(tiny, chat_template=tmp_path / "t.jinja", **settings)) as api:
        for given, mood in (({}, "calm"), ({"mood": "glad"}, "glad")):
            api.post("/v1/chat/completions", messages=QUESTION, chat_template_kwargs=given)
            assert last_prompt(api).startswith(f"{mood}:What")
        assert type(api.front_end.tokenizer.call_format).__name__ == "QwenXml"
    for template, cause in (("{% if %}", "line 1"), ("no/such.jinja", "neither Jinja nor a file")):
        with pytest.raises(StartupError, match=cause):
            load_parts(tiny, chat_template=template)


def test_generation_configs(tiny_copy, tmp_path):
    (tiny_copy / "generation_config.json").write_text(json.dumps({"top_k": 5, "eos_token_id": 7}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 9}))
    for source, top_k in (("auto", 5), ("vllm", 0), (tmp_path, 9)):
        settings = {"generation_config": source, "override_generation_config": '{"top_p": 0.5}'}
        checkpoint, _ = load_parts(tiny_copy, **settings)
        assert (checkpoint.defaults.top_k, checkpoint.defaults.top_p) == (top_k, 0.5)
        assert 7 in checkpoint.engine.eos_token_ids
    with pytest.raises(StartupError, match="'num_beams'"):
        load_parts(tiny_copy, override_generation_config={"num_beams": 2})


def test_overrides_another_tokenizer_and_a_seed(tmp_path):
    model = save_tiny(tmp_path / "model")
    pretrained_of("hermes").save_pretrained(tmp_path / "tokenizer")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    settings = {"hf_overrides": {"rope_scaling": yarn}, "tokenizer": tmp_path / "tokenizer"}
    parts, seeds = load_parts(model, seed=3, **settings), []
    assert parts[0].engine.max_model_len == 2048 and "tool_call" in parts[1].template_source
    for _ in range(2):
        with reciting(parts) as api:
            api.post("/v1/completions", prompt=["a", "a"])
            seeds.append([each.sampling.seed for each in api.engines.add_requests])
    assert seeds[0] == seeds[1] and len(set(seeds[0])) == 2


def test_an_adapter_in_the_models_folder_is_named(tiny_copy, caplog):
    (tiny_copy / "adapter_config.json").write_text("{}")
    load_parts(tiny_copy)
    assert "lora_modules" in caplog.text
    (tiny_copy / "config.json").unlink()
    with pytest.raises(StartupError, match="it is a LoRA adapter"):
        load_parts(tiny_copy)
