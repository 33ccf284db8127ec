"""The engine arguments, which are the same in Python, as flags and in YAML."""

import difflib
import json
import os
import re
import reprlib
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tailrace.config import lora_modules, vllm_args
from tailrace.config.lora_modules import LoRAModule
from tailrace.config.pooler_args import PoolerArgs
from tailrace.config.speculative_args import SpeculativeArgs
from tailrace.tools.formats import BY_PARSER_NAME
from tailrace_workers.protocol.config import DEFAULT_MAX_NUM_SEQS

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_SECRET_VARIABLES = {
    r"api.?keys?$": "TAILRACE_API_KEY",
    r"^((hf|hugging.?face|use.?auth).*)?token$": "HF_TOKEN",
}
"""By the keys under which users may try to give them."""
_NESTED: dict[str, type[BaseModel]] = {
    "speculative_config": SpeculativeArgs,
    "pooler_config": PoolerArgs,
}
_MAX_INTEGER = 2**63 - 1  # The most that messages to the ranks, and torch, can hold.
_NEVER_SECONDS = 1e9  # Some 30 years. Much more overflows the timers of sockets and of Ray.


def _check_name(text: str) -> str:
    """It quotes nothing, since a block of YAML may have swallowed a secret."""
    if not text.strip():
        raise ValueError("must not be empty")
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError("must not have line breaks or other control characters")
    return text


Name = Annotated[str, Field(min_length=1), AfterValidator(_check_name)]
Seconds = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False),
    AfterValidator(lambda seconds: min(seconds, _NEVER_SECONDS)),
]


def _parse_size(given: object) -> object:
    """As in vLLM, 4k is 4,000 and 4K is 4,096."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", given) if isinstance(given, str) else None
    if not match:
        return given
    number, suffix = match.groups()
    unit = (1000 if suffix.islower() else 1024) ** (1 + "kmgt".index(suffix.lower()))
    return int(Decimal(number) * unit)


def _parse_json(given: object) -> object:
    return json.loads(given) if isinstance(given, str) else given


def _path_as_text(given: object) -> object:
    return os.fspath(given) if isinstance(given, os.PathLike) else given


Size = Annotated[PositiveInt, BeforeValidator(_parse_size)]
_Path = Annotated[Name, BeforeValidator(_path_as_text)]
_JsonObject = Annotated[dict[str, Any], BeforeValidator(_parse_json)]
_LoRAModules = Annotated[list[LoRAModule], BeforeValidator(lora_modules.parse)]


class AsyncEngineArgs(BaseModel):
    """Which model to run, and how. A wrong argument raises a ValueError of one line."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True
    )

    model: Name
    """A repository on the Hugging Face Hub, or a folder."""
    revision: Name | None = None
    """A branch, tag or commit of the repository."""
    served_model_name: Name | Annotated[list[Name], Field(min_length=1)] | None = None
    """The name, or names, that HTTP clients use. By default, the value of `model`."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """`pooling` embeds or scores. `auto` goes by the checkpoint's files."""
    pooler_config: PoolerArgs | None = None
    """In place of sentence-transformers' files, as JSON: {"pooling_type": "MEAN"}."""
    tokenizer: _Path | None = None
    """A repository or folder with another tokenizer than the model's."""
    tokenizer_revision: Name | None = None
    """A branch, tag or commit of that repository."""
    download_dir: _Path | None = None
    """Where downloaded weights are kept. By default, in the Hugging Face cache."""
    hf_overrides: _JsonObject | None = None
    """Changes to the model's config.json, as JSON."""
    generation_config: _Path = "auto"
    """Whose sampling defaults apply: the model's, none (`vllm`), or those in a folder."""
    override_generation_config: _JsonObject | None = None
    """Changes to those defaults, as JSON: {"temperature": 0.5}."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """Requests without a seed get one from a generator with this seed, in order of arrival."""
    chat_template: Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)] | None = None
    """A Jinja file, or its text, in place of the model's template."""
    default_chat_template_kwargs: _JsonObject | None = None
    """Variables for the chat template, as JSON: {"enable_thinking": false}."""
    tool_call_parser: Name | None = None
    """vLLM's name for the form of tool calls. By default it follows from the chat template."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA where there is a GPU."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type in which weights are held. `auto` keeps the checkpoint's."""
    quantization: Name | None = None
    """`fp8`, `int8` or `int4` narrows 16-bit weights as they load. Quantised ones need nothing."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """`fp8` halves the KV cache on a GPU."""
    cpu_arithmetic: Literal["auto", "float32", "avx512_bf16", "amx"] = "auto"
    """`auto` multiplies bfloat16 weights in bfloat16 where the CPU can. `float32` is more exact."""
    kernel_backend: Literal["auto", "cpu", "triton", "reference"] = "auto"
    """`auto` takes `cpu` on a CPU and `triton` on a GPU."""
    load_format: Literal["auto", "dummy"] = "auto"
    """`dummy` makes random weights instead of reading any."""
    max_model_len: Size | None = None
    """The most tokens in a prompt and its output. By default, the model's limit."""
    max_num_seqs: PositiveInt = DEFAULT_MAX_NUM_SEQS
    """The most sequences that run at once. If it is not given, 1024 on a large GPU."""
    max_num_batched_tokens: Size | None = None
    """The most tokens in one step. By default 512 on a CPU, 2048 on a GPU, 8192 on a large one."""
    block_size: PositiveInt = 16
    """Tokens in a block of the KV cache."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The share of a GPU's memory for the weights, the KV cache and a step's work."""
    kv_cache_memory_bytes: Size | None = None
    """The KV cache's size. By default 2 GiB on a CPU, and what is left of the share on a GPU."""
    num_gpu_blocks_override: PositiveInt | None = None
    """The KV cache's size in blocks, on any device. It overrides the size in bytes."""
    enable_prefix_caching: bool = True
    """Reuse the KV cache of prompts that begin alike."""
    enforce_eager: bool = False
    """Launch each operation from Python, without CUDA graphs or the CPU's recorded pass."""
    batch_invariant: bool = False
    """On a GPU, give a request the same tokens and logprobs in any batch. A CPU always does."""
    tensor_parallel_size: PositiveInt = 1
    """Ranks that share each layer."""
    pipeline_parallel_size: PositiveInt = 1
    """Stages that the layers are divided among."""
    enable_lora: bool = False
    """Let requests use LoRA adapters."""
    lora_modules: _LoRAModules = Field(default=[])
    """Adapters that requests can name: each is name=path, or JSON with `name` and `path`."""
    max_loras: PositiveInt = 1
    """The most adapters in one step. Requests for others wait for their turn."""
    max_lora_rank: PositiveInt = 16
    """The highest rank that an adapter may have."""
    speculative_config: SpeculativeArgs | None = None
    """Speculative decoding, as JSON: {"method": "ngram"}, or a `model` that drafts."""
    freeze_timeout_s: Annotated[Seconds, Field(ge=2)] = 30
    """An engine that makes no progress for this long counts as dead."""
    startup_stall_timeout_s: Annotated[Seconds, Field(ge=2)] = 300
    """A start that makes no progress for this long fails. A slow one may take any time."""

    def __init__(self, /, model: str | os.PathLike[str] | None = None, **arguments: Any) -> None:
        if model is not None:
            arguments["model"] = os.fspath(model) if isinstance(model, os.PathLike) else model
        arguments = vllm_args.translate(arguments, type(self).model_fields)
        try:
            super().__init__(**arguments)
        except ValidationError as error:
            problems = error.errors()
        else:
            return
        # One message for each key: a union fails once for each of its types, and the type that
        # the value does have says the most. pydantic's error is not chained, as it quotes too much.
        problems.sort(key=lambda problem: not problem["type"].endswith("_type"))
        messages = {problem["loc"][:1]: self._describe(problem) for problem in problems}
        raise ValueError("; ".join(messages.values()))

    @classmethod
    def _describe(cls, problem: Any) -> str:
        if not problem["loc"]:
            return str(problem["ctx"]["error"])
        key, *inner = problem["loc"]
        if key in _NESTED and inner:
            if problem["type"] == "extra_forbidden":
                known = ", ".join(_NESTED[key].model_fields)
                return f"{key}: unknown key {inner[0]!r} (it takes {known})"
            key = f"{key}.{inner[0]}"
        if problem["type"] == "missing":
            return f"the key {key!r} is required"
        if problem["type"] == "extra_forbidden":
            return cls._describe_unknown(key)
        if problem["type"] == "value_error":
            return f"{key}: {problem['ctx']['error']}"
        # A wrong indent in YAML puts other keys, and their secrets, inside this one.
        given = problem["input"]
        is_nested = isinstance(given, dict | list) and given
        shown = f"a {type(given).__name__}" if is_nested else reprlib.repr(given)
        return f"{key}: {problem['msg']}, not {shown}"

    @classmethod
    def _describe_unknown(cls, key: str) -> str:
        key = re.split(r"[:=\s]", key.strip())[0]  # After a typo, the key may hold its value.
        for pattern, variable in _SECRET_VARIABLES.items():
            if re.search(pattern, key, re.IGNORECASE):
                return f"unknown key {key!r} (set the environment variable {variable} instead)"
        similar = difflib.get_close_matches(key, cls.model_fields, n=1, cutoff=0.75)
        return f"unknown key {key!r}" + (f" (did you mean {similar[0]!r}?)" if similar else "")

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_misplaced_booleans(cls, value: object, field: ValidationInfo) -> object:
        """pydantic reads true as 1. Its strict mode is no help, since flags arrive as text."""
        is_boolean = type(value).__name__ == "bool"  # Python's or numpy's.
        if is_boolean and cls.model_fields[str(field.field_name)].annotation is not bool:
            raise ValueError(f"must not be a boolean, but is {value}")
        return value

    @field_validator("*")
    @classmethod
    def _refuse_huge_integers(cls, value: object) -> object:
        if isinstance(value, int) and value > _MAX_INTEGER:
            raise ValueError(f"must be at most {_MAX_INTEGER}")
        return value

    @field_validator("model", "tokenizer")
    @classmethod
    def _refuse_urls(cls, model: str | None) -> str | None:
        """Later errors quote the model, and a URL may hold a token."""
        if model and re.match(r"\w+://", model):
            raise ValueError("must be a repository, such as org/name, or a folder, not a URL")
        return model

    @field_validator("dtype", mode="before")
    @classmethod
    def _accept_torch_names(cls, dtype: object) -> object:
        if isinstance(dtype, dict | list):
            return dtype
        name = str(dtype).removeprefix("torch.")
        return _DTYPE_ALIASES.get(name, name)

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _accept_auto(cls, length: object) -> object:
        """The default already is as much as the model and the KV cache allow."""
        return None if str(length).lower() in ("auto", "-1") else length

    @field_validator("load_format", mode="before")
    @classmethod
    def _accept_the_format_that_auto_means(cls, name: object) -> object:
        return "auto" if name in ("safetensors", "hf") else name

    @field_validator("tool_call_parser")
    @classmethod
    def _check_parser(cls, name: str | None) -> str | None:
        if name and name not in BY_PARSER_NAME:
            raise ValueError(f"must be one of {', '.join(BY_PARSER_NAME)}, or left out")
        return name

    @field_validator("kv_cache_dtype", mode="before")
    @classmethod
    def _accept_the_full_name_of_fp8(cls, dtype: object) -> object:
        return "fp8" if dtype == "fp8_e4m3" else dtype

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        if self.lora_modules and not self.enable_lora:
            raise ValueError("lora_modules needs enable_lora")
        return self

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        if self.kernel_backend == "cpu" and self.device == "cuda":
            raise ValueError("kernel_backend 'cpu' cannot run on device 'cuda'")
        if self.kernel_backend == "reference" and self.batch_invariant:
            raise ValueError(
                "batch_invariant cannot hold on kernel_backend 'reference', where torch's sums "
                "change with the batch; set kernel_backend to auto"
            )
        return self


def served_names(args: AsyncEngineArgs) -> list[str]:
    """The names that requests may give. Replies and metrics have the first."""
    names = args.served_model_name or args.model
    return [names] if isinstance(names, str) else names
