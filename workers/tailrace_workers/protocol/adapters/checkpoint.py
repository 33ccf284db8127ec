"""Finds a PEFT LoRA adapter, and checks it against a model without loading its tensors."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from tailrace_workers.protocol import checkpoint_files
from tailrace_workers.protocol.adapters.config import (
    CONFIG_FILE,
    AdapterConfig,
    AdapterError,
    read_config,
    read_settings,
)
from tailrace_workers.protocol.adapters.targets import Target, adapter_targets
from tailrace_workers.protocol.adapters.values import StoredTensor, check_values, stored_tensors
from tailrace_workers.protocol.config import StartupError, TransientStartupError
from tailrace_workers.protocol.messages import Adapter
from tailrace_workers.protocol.model_shape import ModelShape, engine_name

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "adapter_model.safetensors"
_PICKLED_WEIGHTS_FILE = "adapter_model.bin"
_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(.+)\.lora_([AB])\.weight")
_ENCODER = re.compile(r"(model\.)?(vision_|visual\.|audio_|multi_modal_|embed_(vision|audio))")
_KEYS_OR_VALUES = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_proj")
_FLOAT_TYPES = ("F32", "F16", "BF16")


class TransientAdapterError(AdapterError):
    """The Hub may answer later."""


class AdaptedModule(NamedTuple):
    """It adds `scale * B @ A` to a linear layer's weight. These are the tensors' stored names."""

    a: str
    b: str
    rank: int
    scale: float


class AdapterFiles(NamedTuple):
    weights: Path
    config: AdapterConfig
    modules: dict[str, AdaptedModule]
    """By the engine's names."""
    unused: list[str]
    """Modules that no text passes through, such as those of a vision tower."""

    def read(self) -> tuple[str, dict[str, StoredTensor]]:
        """Its digest, and its modules' tensors by their stored names. Raises OSError."""
        data = bytearray(self.weights.read_bytes())
        scales = sorted((name, module.scale) for name, module in self.modules.items())
        digest = hashlib.sha256(hashlib.sha256(data).digest() + repr(scales).encode())
        names = [name for module in self.modules.values() for name in (module.a, module.b)]
        return digest.hexdigest(), stored_tensors(data, names)


def describe_adapter(
    source: str, shape: ModelShape, max_rank: int, model: str = "", revision: str | None = None
) -> Adapter:
    """Fetches and checks an adapter, which blocks. Raises AdapterError.

    `model` is the base's folder or repository, for a warning if the adapter names another.
    """
    try:
        location, commit = _locate(source, revision)
        files = open_adapter(location, commit, shape, max_rank)
        _check_named_base(files.config, shape)
        digest, tensors = files.read()
        check_values(tensors)
    except (AdapterError, OSError) as error:
        kind = type(error) if isinstance(error, AdapterError) else AdapterError
        raise kind(f"the adapter {source!r} cannot be used: {error}") from None
    base = files.config.base_model
    if base and model and Path(base).name.lower() != Path(model).name.lower():
        logger.warning("The adapter %r was trained on %r, and is used on %r.", source, base, model)
    if files.unused:
        logger.warning(
            "The adapter %r has %d modules that text does not pass through, such as %r. They are "
            "not loaded.",
            *(source, len(files.unused), files.unused[0]),
        )
    return Adapter(location, commit, digest)


def open_adapter(
    source: str, revision: str | None, shape: ModelShape, max_rank: int
) -> AdapterFiles:
    """For an `Adapter`'s source and revision. Raises AdapterError."""
    config = read_config(_fetch_config(source, revision))
    weights = _fetch(source, revision, WEIGHTS_FILE)
    if weights is None:
        pickled = checkpoint_files.find_local(source, revision, _PICKLED_WEIGHTS_FILE)
        raise AdapterError(
            f"it has {f'only {_PICKLED_WEIGHTS_FILE}, and ' if pickled else ''}no {WEIGHTS_FILE}; "
            "pickled weights are never loaded, so save it with safe_serialization=True"
        )
    shapes = _read_shapes(weights)
    targets = adapter_targets(shape)
    modules, unused = {}, []
    for stem in sorted({_stem(name) for name in shapes}):
        module = stem.removeprefix(_PREFIX)
        name = engine_name(f"{module}.", shape.renames).removesuffix(".")
        if name in modules:
            raise AdapterError(f"it has two sets of tensors for {name!r}")
        if name in targets:
            a, b = (f"{stem}.lora_{matrix}.weight" for matrix in "AB")
            modules[name] = AdaptedModule(a, b, config.rank(module), config.scale(module))
            _check_shapes(modules[name], shapes, targets[name], config)
        elif _is_unused(name, shape):
            unused.append(module)
        else:
            raise _unknown_module(module, name, config)
    if not modules:
        raise AdapterError(f"{WEIGHTS_FILE} has no LoRA tensors for the text model")
    if (rank := max(each.rank for each in modules.values())) > max_rank:
        raise AdapterError(f"its rank is {rank}, but max_lora_rank is {max_rank}")
    return AdapterFiles(weights, config, modules, unused)


def _locate(source: str, revision: str | None) -> tuple[str, str | None]:
    if not source.strip() or "\0" in source:
        raise AdapterError("give a folder, or a repository of the Hugging Face Hub")
    folder = Path(source)
    with contextlib.suppress(RuntimeError):  # No such user.
        folder = folder.expanduser()
    if folder.is_file():
        raise AdapterError(f"it is a file; give the folder that has {CONFIG_FILE}")
    if folder.is_dir():
        return str(folder.resolve()), None
    # In the Hub's cache, a snapshot's folder is named after its commit.
    return source, _fetch_config(source, revision).parent.name


def _fetch_config(source: str, revision: str | None) -> Path:
    if path := _fetch(source, revision, CONFIG_FILE):
        return path
    raise AdapterError(f"it has no {CONFIG_FILE}")


def _fetch(source: str, revision: str | None, name: str) -> Path | None:
    try:
        return checkpoint_files.fetch(source, revision, name)
    except StartupError as error:
        kind = TransientAdapterError if isinstance(error, TransientStartupError) else AdapterError
        raise kind(str(error).replace(f"the model {source!r}", "it")) from None


def _read_shapes(weights: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(weights, framework="numpy") as file:
            headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (no dict)
            for name, header in headers.items():
                if header.get_dtype() not in _FLOAT_TYPES:
                    raise AdapterError(f"{name!r} is {header.get_dtype()}, not in floats")
            return {name: tuple(header.get_shape()) for name, header in headers.items()}
    except (SafetensorError, OSError) as error:
        raise AdapterError(f"{WEIGHTS_FILE} is damaged or incomplete ({error})") from None


def _stem(tensor: str) -> str:
    if matrix := _MATRIX.fullmatch(tensor):
        return matrix[1]
    if "lora_magnitude" in tensor:
        what = "DoRA is not supported"
    elif "embed_tokens" in tensor or "lm_head" in tensor:
        what = "changes to the embeddings or the output head are not supported"
    else:
        what = "only lora_A and lora_B weights are supported, without biases or modules_to_save"
    raise AdapterError(f"it has the tensor {tensor!r}, and {what}")


def _is_unused(name: str, shape: ModelShape) -> bool:
    if found := _KEYS_OR_VALUES.fullmatch(name):
        layers = shape.decoder_layers[int(found[1]) :]
        return bool(layers and layers[0].attention and layers[0].attention.kv_source is not None)
    return bool(shape.skipped_inputs and _ENCODER.match(name))


def _unknown_module(module: str, name: str, config: AdapterConfig) -> AdapterError:
    if name.endswith("lm_head"):
        return AdapterError(f"it changes {module!r}, and LoRA on the output head is not supported")
    if ".mlp.experts" in name or name.endswith(".mlp.gate"):
        return AdapterError(
            f"it changes {module!r}, and LoRA on routed experts or their router is not supported"
        )
    return _wrong_base(config, f"this one has no linear layer {module!r}")


def _check_shapes(
    module: AdaptedModule,
    shapes: Mapping[str, tuple[int, ...]],
    target: Target,
    config: AdapterConfig,
) -> None:
    for name, size, axis in [(module.a, target.inputs, 1), (module.b, target.outputs, 0)]:
        if name not in shapes:
            raise AdapterError(f"{WEIGHTS_FILE} lacks the tensor {name!r}")
        found = f"{name!r} has the shape {shapes[name]}"
        if len(shapes[name]) != 2 or shapes[name][axis] != size:
            needed = (module.rank, size) if axis else (size, module.rank)
            raise _wrong_base(config, f"{found}, and this one needs {needed}")
        if shapes[name][1 - axis] != module.rank:
            raise AdapterError(f"{found}, but {CONFIG_FILE} gives it the rank {module.rank}")


def _check_named_base(config: AdapterConfig, shape: ModelShape) -> None:
    """Copies and quantised forms of a model have any name, so only a config.json at hand counts."""
    try:
        path = config.base_model and checkpoint_files.find_local(
            config.base_model, None, "config.json"
        )
        settings = read_settings(path) if path else {}
    except (AdapterError, OSError, ValueError):
        return
    if isinstance(settings.get("text_config"), dict):
        settings = settings["text_config"]
    ours = {
        "model_type": shape.model_type,
        "hidden_size": shape.hidden_size,
        "num_hidden_layers": len(shape.layers),
        "vocab_size": shape.vocab_size,
    }
    for key, value in ours.items():
        if settings.get(key, value) != value:
            raise _wrong_base(config, f"its {key} is {settings[key]!r}, and this one's {value!r}")


def _wrong_base(config: AdapterConfig, evidence: str) -> AdapterError:
    named = f" ({config.base_model!r})" if config.base_model else ""
    return AdapterError(f"it was made for another base model{named}: {evidence}")
