"""Reads a checkpoint's configuration, and refuses what the engine would misread."""

from dataclasses import dataclass, fields, replace
from typing import Any

from tailrace.config import families
from tailrace.config.engine_args import AsyncEngineArgs
from tailrace.config.lora_modules import LoRAModule, NamedAdapter
from tailrace.config.model_files import locate, read_json
from tailrace.config.quantization.argument import methods_named, narrowing
from tailrace.config.quantization.methods import settings_in
from tailrace.config.speculation import resolve_speculation
from tailrace.errors import InvalidRequestError, StartupError
from tailrace.params import SamplingParams
from tailrace_workers.protocol.adapters import (
    AdapterError,
    TransientAdapterError,
    describe_adapter,
)
from tailrace_workers.protocol.checkpoint_files import fetch_optional
from tailrace_workers.protocol.config import EngineConfig, TransientStartupError

SAMPLING_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
"""The settings that a generation_config.json may give, with their values where it does not."""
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


def resolve(args: AsyncEngineArgs) -> Checkpoint:
    """Reads the model's configuration files, but no weights. Raises StartupError.

    `retry_transient` outlasts the causes that may pass.
    """
    model, revision, config_path = locate(args.model, args.revision)
    raw = _with_quantization_file(read_json(config_path), model, revision, args.quantization)
    architecture = families.read(args.model, raw, args.max_model_len)
    max_length = architecture.max_length
    generation_path = fetch_optional(model, revision, "generation_config.json")
    generation = read_json(generation_path) if generation_path else {}
    if args.max_model_len and args.max_model_len > max_length:
        raise StartupError(
            f"max_model_len is {args.max_model_len}, but {args.model} was made for at most "
            f"{max_length} tokens"
        )
    settings: dict[str, Any] = args.model_dump(include={f.name for f in fields(EngineConfig)}) | {
        "eos_token_ids": _eos_token_ids(
            args.model, generation.get("eos_token_id"), architecture.eos_token_id
        ),
        "shape": architecture.shape,
        "model": model,
        "revision": revision,
        "max_model_len": args.max_model_len or max_length,
        "max_num_seqs": args.max_num_seqs if "max_num_seqs" in args.model_fields_set else None,
        "quantization": narrowing(args.model, args.quantization, architecture.shape.quantization),
        "max_loras": args.max_loras if args.enable_lora else 0,
    }
    engine = EngineConfig(**settings)
    _check_parallel_sizes(engine)
    if args.speculative_config:
        speculation = resolve_speculation(
            args.speculative_config, engine, lambda draft: resolve(draft).engine
        )
        engine = replace(engine, speculation=speculation)
    names = args.served_model_name or args.model
    served_names = [names] if isinstance(names, str) else names
    return Checkpoint(
        served_names=served_names,
        engine=engine,
        defaults=_defaults(args.model, generation),
        adapters=tuple(_pin_at_start(each, engine, served_names) for each in args.lora_modules),
    )


def pin_adapter(module: LoRAModule, engine: EngineConfig, served_names: list[str]) -> NamedAdapter:
    """Fetches and checks an adapter's files, which blocks. Raises AdapterError."""
    pinned = describe_adapter(
        module.path, engine.shape, engine.max_lora_rank, engine.model, module.revision
    )
    parent = module.base_model_name if module.base_model_name in served_names else served_names[0]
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


def _eos_token_ids(model: str, for_generation: object, for_model: object) -> tuple[int, ...]:
    given = for_model if for_generation is None else for_generation
    if given is None:
        return ()
    ids: list[Any] = given if isinstance(given, list) else [given]
    if not all(type(id_) is int for id_ in ids):
        raise StartupError(f"the eos_token_id of {model} must be token ids, not {given!r}")
    return tuple(ids)


def _defaults(model: str, generation: dict[str, Any]) -> SamplingParams:
    settings: dict[str, Any] = {
        name: neutral if generation.get(name) is None else generation[name]
        for name, neutral in SAMPLING_DEFAULTS.items()
    }
    try:
        return SamplingParams(max_tokens=generation.get("max_new_tokens"), **settings)
    except InvalidRequestError as error:
        raise StartupError(f"in the generation_config.json of {model}, {error}") from None
