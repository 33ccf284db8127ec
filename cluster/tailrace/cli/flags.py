"""Engine and server arguments as command-line flags."""

import argparse
import re
from collections.abc import Container
from typing import Any, Literal, TypeVar, get_args, get_origin

from tailrace.config import vllm_args
from tailrace.config.engine_args import AsyncEngineArgs

Args = TypeVar("Args", bound=AsyncEngineArgs)

_SHORT = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
    "speculative_config": "-sc",
    "compilation_config": "-cc",
    "enable_expert_parallel": "-ep",
    "optimization_level": "-O",
}


def add_flags(
    parser: argparse.ArgumentParser, args_class: type[AsyncEngineArgs], own: Container[str] = ()
) -> None:
    """Adds a flag for each field of `args_class` but the model and the command's `own`.

    Values stay text: `args_class` converts and checks them, as it does for YAML.
    """
    engine = parser.add_argument_group("engine arguments")
    server = parser.add_argument_group("server arguments")
    for name, field in args_class.model_fields.items():
        if field.is_required() or name in own:
            continue
        style: dict[str, Any] = {"metavar": "VALUE"}
        if field.annotation is bool:
            style = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) is Literal:
            style["metavar"] = "|".join(get_args(field.annotation))
        elif name in ("served_model_name", "allowed_origins", "lora_modules", "models"):
            style["nargs"] = "+"
        default = "" if field.default in (None, []) else f" Default: {field.default}."
        group = engine if name in AsyncEngineArgs.model_fields else server
        text = f"{field.description}{default}"
        group.add_argument(*_spellings(name, own), default=argparse.SUPPRESS, help=text, **style)
    for name in vllm_args.KEYS:
        style = {"action": argparse.BooleanOptionalAction} if vllm_args.is_switch(name) else {}
        if name == "cudagraph_capture_sizes":
            style["nargs"] = "+"
        hidden = argparse.SUPPRESS
        parser.add_argument(*_spellings(name, own), default=hidden, help=hidden, **style)


def _spellings(name: str, own: Container[str]) -> list[str]:
    short = _SHORT.get(name)
    return [with_dashes(f"--{name}"), *([short] if short and short not in own else [])]


def read_flags(options: argparse.Namespace, args_class: type[Args]) -> Args:
    """Builds `args_class` from the given flags. A wrong one raises a one-line ValueError."""
    return args_class(**given_flags(options, args_class))


def given_flags(options: argparse.Namespace, args_class: type[AsyncEngineArgs]) -> dict[str, Any]:
    keys = {*args_class.model_fields, *vllm_args.KEYS}
    return {key: value for key, value in vars(options).items() if key in keys}


def with_dashes(word: str) -> str:
    """Turns --max_model_len into --max-model-len, since vLLM takes both."""
    return re.sub(r"^--[^=.]+", lambda flag: flag[0].replace("_", "-"), word)


def port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)
