"""Reads a checkpoint's configuration, and refuses what the engine would misread."""

import logging
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from tailrace.config.chat_settings import NO_CHAT_SETTINGS, ChatSettings
from tailrace.config.engine_args import AsyncEngineArgs, served_names
from tailrace.config.generation import (
    eos_token_ids,
    read_generation_config,
    sampling_defaults,
    sets_output_limit,
)
from tailrace.config.lora_modules import LoRAModule, NamedAdapter
from tailrace.config.model_files import locate, read_json
from tailrace.config.overrides import overridden
from tailrace.config.pooling import PoolingFiles, check_pooling_arguments
from tailrace.config.quantization.argument import methods_named, narrowing
from tailrace.config.quantization.methods import settings_in
from tailrace.config.speculation import resolve_speculation
from tailrace.errors import StartupError
from tailrace.params import SamplingParams
from tailrace_workers.protocol.adapters.checkpoint import TransientAdapterError, describe_adapter
from tailrace_workers.protocol.adapters.config import AdapterError
from tailrace_workers.protocol.checkpoint_files import fetch_optional, find_local
from tailrace_workers.protocol.config import EngineConfig, TransientStartupError

logger = logging.getLogger(__name__)

_QUANTIZATION_FILES = {
    "modelopt": "hf_quant_config.json",
    "awq": "quant_config.json",
    "gptq": "quantize_config.json",
}


@dataclass(frozen=True)
class Checkpoint:
    """A model's served names, engine configuration and default sampling settings.

    `engine` has an absolute folder or a commit, so that every process reads the same files.
    """

    served_names: list[str]
    engine: EngineConfig
    defaults: SamplingParams
    adapters: tuple[NamedAdapter, ...] = ()
    chat: ChatSettings = NO_CHAT_SETTINGS
    seed: int | None = None
    max_output_tokens: int | None = None
    """The operator's limit, which holds whatever a request asks for."""


def resolve(args: AsyncEngineArgs) -> Checkpoint:
    """Reads the model's configuration files, but no weights. Raises StartupError.

    `retry_transient` outlasts the causes that may pass.
    """
    model, revision, config_path = locate(args.model, args.revision)
    raw = overridden(read_json(config_path), args.hf_overrides or {})
    raw = _with_quantization_file(raw, model, revision, args.quantization)
    if find_local(model, revision, "adapter_config.json"):
        logger.warning("The adapter beside %s is not applied. Name it in lora_modules.", args.model)
    architecture, usual_length = PoolingFiles(args, model, revision, raw).read_architecture()
    max_length = architecture.max_length
    is_pooling = architecture.shape.pooling is not None
    generation = {} if is_pooling else read_generation_config(args, model, revision)
    stated_eos = generation.get("eos_token_id")
    tokenizer = model, revision
    if args.tokenizer or args.tokenizer_revision:
        source = args.tokenizer or args.model
        tokenizer = locate(source, args.tokenizer_revision, "tokenizer_config.json")[:2]
    if args.max_model_len and args.max_model_len > max_length:
        raise StartupError(
            f"max_model_len is {args.max_model_len}, but {args.model} was made for at most "
            f"{max_length} tokens"
        )
    settings: dict[str, Any] = args.model_dump(include={f.name for f in fields(EngineConfig)}) | {
        "eos_token_ids": eos_token_ids(
            args.model,
            architecture.eos_token_id if stated_eos is None else stated_eos,
            tokenizer,
            architecture.shape.vocab_size,
        ),
        "tokenizer_source": tokenizer,
        "download_dir": args.download_dir and str(Path(args.download_dir).expanduser().absolute()),
        "shape": architecture.shape,
        "model": model,
        "revision": revision,
        "max_model_len": args.max_model_len or usual_length,
        "max_num_seqs": args.max_num_seqs if "max_num_seqs" in args.model_fields_set else None,
        "quantization": narrowing(args.model, args.quantization, architecture.shape.quantization),
        "max_loras": args.max_loras if args.enable_lora else 0,
    }
    engine = EngineConfig(**settings)
    if is_pooling:
        check_pooling_arguments(args, engine.shape)
    if not engine.shape.encoder:
        _check_parallel_sizes(engine)
    if args.speculative_config:
        speculation = resolve_speculation(
            args.speculative_config, engine, lambda draft: resolve(draft).engine
        )
        engine = replace(engine, speculation=speculation)
    names = served_names(args)
    return Checkpoint(
        served_names=names,
        engine=engine,
        defaults=sampling_defaults(args.model, generation),
        chat=ChatSettings.of(args),
        seed=args.seed,
        max_output_tokens=generation.get("max_new_tokens") if sets_output_limit(args) else None,
        adapters=tuple(_pin_at_start(each, engine, names) for each in args.lora_modules),
    )


def pin_adapter(module: LoRAModule, engine: EngineConfig, base_names: list[str]) -> NamedAdapter:
    """Fetches and checks an adapter's files, which blocks. Raises AdapterError."""
    pinned = describe_adapter(
        module.path, engine.shape, engine.max_lora_rank, engine.model, module.revision
    )
    parent = module.base_model_name if module.base_model_name in base_names else base_names[0]
    return NamedAdapter(module.name, module.path, parent, pinned)


def _pin_at_start(module: LoRAModule, engine: EngineConfig, names: list[str]) -> NamedAdapter:
    if module.name in names:
        raise StartupError(f"lora_modules: {module.name!r} is also a name of the base model")
    try:
        return pin_adapter(module, engine, names)
    except TransientAdapterError as error:
        raise TransientStartupError(str(error)) from None
    except AdapterError as error:
        raise StartupError(str(error)) from None


def _check_parallel_sizes(config: EngineConfig) -> None:
    shape = config.shape
    layers = len(shape.layers)
    units = min(
        part.units for layer in shape.decoder_layers for part in (layer.mlp, layer.experts) if part
    )
    widest = min(shape.fewest_heads, units, shape.vocab_size)
    if config.tensor_parallel_size > widest:
        raise StartupError(
            f"tensor_parallel_size is {config.tensor_parallel_size}, but each rank needs at least "
            f"one of the model's {shape.fewest_heads} query heads; sizes from 1 to {widest} work"
        )
    if config.pipeline_parallel_size > layers:
        raise StartupError(
            f"pipeline_parallel_size is {config.pipeline_parallel_size}, but each stage needs at "
            f"least one of the model's {layers} layers; sizes from 1 to {layers} work"
        )
    if config.pipeline_parallel_size > (stages := len(shape.stage_starts)):
        raise StartupError(
            f"pipeline_parallel_size is {config.pipeline_parallel_size}, but layers that share "
            f"keys and values must be in one stage; sizes from 1 to {stages} work"
        )


def _with_quantization_file(
    config: dict[str, Any], model: str, revision: str | None, argument: str | None
) -> dict[str, Any]:
    """Older tools kept their settings beside config.json. Only ModelOpt's are sought unasked."""
    if settings_in(config) is not None:
        return config
    for method in methods_named(argument) or ["modelopt"]:
        name = _QUANTIZATION_FILES.get(method)
        if path := name and fetch_optional(model, revision, name, is_usual=False):
            return config | {"quantization_config": {"quant_method": method} | read_json(path)}
    return config
