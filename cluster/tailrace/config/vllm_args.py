"""vLLM's arguments that are not also ours: each is translated, passed over with a line, or refused.

Any that is not listed here is refused as unknown, so none is dropped in silence.
"""

import logging
import re
from collections.abc import Container
from typing import Any

logger = logging.getLogger(__name__)

_RENAMED = {
    "data_parallel_size": "num_replicas",
    "device_memory_utilization": "gpu_memory_utilization",
    "max_num_queued_reqs": "max_queued_requests",
    "shutdown_timeout": "drain_timeout_s",
}
_NEGATED = {
    "disable_log_requests": "enable_log_requests",
    "disable_uvicorn_access_log": "enable_access_log",
}
_SPECULATIVE = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_TASKS = {"auto": "auto", "none": "auto", "generate": "generate"} | dict.fromkeys(
    ("embed", "embedding", "score", "classify"), "pooling"
)

_NOT_NEEDED = {
    "no code of a checkpoint is ever run": "trust_remote_code code_revision",
    "that is always on": """
        enable_auto_tool_choice enable_chunked_prefill async_scheduling scheduling_policy
        enable_prompt_tokens_details enable_request_id_headers sse_keep_alive_interval
        exclude_tools_when_tool_choice_none enable_reasoning""",
    "Tailrace chooses its own kernels": """
        attention_backend attention_config compilation_config optimization_level performance_mode
        cudagraph_capture_sizes max_cudagraph_capture_size max_seq_len_to_capture moe_backend
        linear_backend kernel_config disable_cascade_attn disable_custom_all_reduce
        enable_flashinfer_autotune guided_decoding_backend mamba_cache_mode""",
    "Tailrace places its ranks and experts itself": """
        distributed_executor_backend data_parallel_backend enable_expert_parallel all2all_backend
        api_server_count max_parallel_loading_workers fully_sharded_loras""",
    "nothing is swapped to the host": "swap_space max_cpu_loras preemption_mode",
    "the scheduler shares steps by itself": """
        long_prefill_token_threshold max_num_partial_prefills num_scheduler_steps
        disable_hybrid_kv_cache_manager prefix_caching_hash_algo""",
    "only text is served": """
        language_model_only limit_mm_per_prompt mm_processor_kwargs mm_processor_cache_gb
        mm_encoder_tp_mode skip_mm_profiling""",
    "it follows from the checkpoint's files": """
        chat_template_content_format tokenizer_mode config_format safetensors_load_strategy
        lora_dtype""",
    "log_level sets how much is logged": """
        disable_log_stats uvicorn_log_level use_tqdm_on_load max_log_len""",
}
_THINKING_PARSERS = [
    "deepseek_r1",
    "gemma4",
    "glm45",
    "glm47",
    "mistral",
    "nemotron_v3",
    "openai_gptoss",
    "qwen3",
]

_REFUSED = {
    "end TLS at a proxy or an ingress": "ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs",
    "use route_prefix in a Serve config file": "root_path",
    "listen on --host and --port": "uds grpc_port",
    "join the nodes into a Ray cluster, and use `serve run`": """
        master_addr node_rank headless data_parallel_address data_parallel_size_local
        data_parallel_rank""",
    "use quantization, or more GPUs with tensor_parallel_size": """
        cpu_offload_gb kv_offloading_size""",
    "give it in hf_overrides": "rope_scaling rope_theta hf_config_path",
    "ask for it in each request": "return_tokens_as_token_ids enable_force_include_usage",
    "give stream_n in each request": "stream_interval",
    "give chat_template at the start": "trust_request_chat_template",
    "use max_model_len to shorten the context": "disable_sliding_window",
    "set CUDA_VISIBLE_DEVICES": "device_ids",
    "give allowed_origins alone": "allow_credentials allowed_methods allowed_headers",
    "use min_replicas: 0 to free an idle model's GPUs": "enable_sleep_mode",
    "Tailrace loads no plug-ins": """
        logits_processors middleware tool_parser_plugin reasoning_parser_plugin worker_cls
        worker_extension_cls scheduler_cls tool_server""",
    "leave it out": """
        kv_transfer_config kv_events_config skip_tokenizer_init enable_prompt_embeds
        otlp_traces_endpoint structured_outputs_config calculate_kv_scales enable_log_outputs
        allowed_local_media_path""",
}
_UNSET: tuple[object, ...] = (None, False, 0, "0", "", [], {})
_ONLY_VALUES = {
    "logprobs_mode": ("raw_logprobs",),
    "model_impl": ("auto", "vllm"),
    "response_role": ("assistant",),
    "nnodes": ("1",),
    "decode_context_parallel_size": ("1",),
    "max_logprobs": tuple(map(str, range(21))),
    "reasoning_parser": tuple(_THINKING_PARSERS),
}
"""Tailrace behaves as vLLM does with these values."""


def _by_key(table: dict[str, str]) -> dict[str, str]:
    return {key: text for text, keys in table.items() for key in keys.split()}


_REASONS, _ADVICE = _by_key(_NOT_NEEDED), _by_key(_REFUSED)
KEYS = (*_RENAMED, *_NEGATED, *_SPECULATIVE, "task", "convert", *_REASONS, *_ADVICE, *_ONLY_VALUES)

_SWITCH = re.compile(
    r"(enable|disable|trust|skip|use|allow|exclude|return|calculate|fully|async)_|headless$|.*_only$"
)


def is_switch(key: str) -> bool:
    """Whether its flag takes no value."""
    return bool(_SWITCH.match(key))


def translate(arguments: dict[str, Any], fields: Container[str]) -> dict[str, Any]:
    """`fields` are our keys. Raises ValueError."""
    ours = {key: value for key, value in arguments.items() if key not in KEYS}
    for key, value in arguments.items():
        if key not in KEYS or value is None:
            continue
        if name := _RENAMED.get(key) or _NEGATED.get(key):
            if name in fields:
                _set(ours, name, not value if key in _NEGATED else value, key)
            elif key in _RENAMED and str(value) != "1":
                raise ValueError(f"{key} is for a server: use `tailrace serve`")
        elif key in _SPECULATIVE:
            if "speculative_config" in arguments:
                raise ValueError(f"give {key} or speculative_config, not both")
            value = int(value) if key == "spec_tokens" and str(value).isdecimal() else value
            ours.setdefault("speculative_config", {})[_SPECULATIVE[key]] = value
        elif key in ("task", "convert"):
            if (key, value) == ("convert", "classify"):
                raise ValueError("convert classify is not supported: use a checkpoint with a head")
            if str(value) not in _TASKS:
                raise ValueError(f"{key} must be one of {', '.join(_TASKS)}")
            if _TASKS[value] != "auto":
                ours["runner"] = _TASKS[value]
        else:
            _pass_over_or_refuse(key, value)
    return ours


def _set(ours: dict[str, Any], name: str, value: object, alias: str) -> None:
    if str(ours.setdefault(name, value)) != str(value):
        raise ValueError(f"{alias} and {name} are one setting, and they differ")


def _pass_over_or_refuse(key: str, value: object) -> None:
    if key in _ONLY_VALUES and str(value) not in _ONLY_VALUES[key]:
        values = "0 to 20" if key == "max_logprobs" else ", ".join(_ONLY_VALUES[key])
        raise ValueError(f"{key} is supported only as {values}")
    if key in _ADVICE and value not in _UNSET:
        raise ValueError(f"{key} is not supported: {_ADVICE[key]}")
    logger.warning("%s is not needed: %s.", key, _REASONS.get(key, "that is how Tailrace works"))
