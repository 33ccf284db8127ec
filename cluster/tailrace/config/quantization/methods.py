"""From a `quantization_config` of any method to a `Quantization`."""

from collections.abc import Callable
from typing import Any

from tailrace.config.quantization import compressed_tensors, values
from tailrace.config.refusals import UnsupportedError
from tailrace_workers.protocol.quantization import (
    MX_GROUP_SIZE,
    NVFP4_GROUP_SIZE,
    Quantization,
    Scheme,
)

_MODELOPT_SCHEMES = {
    "FP8": Scheme("fp8", fp8_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", fp8_inputs=True),
    "FP8_PB_WO": Scheme("fp8", group_size=128, block_rows=128),
    "MXFP8": Scheme("fp8", MX_GROUP_SIZE, fp8_inputs=True),
    "NVFP4": Scheme("fp4", NVFP4_GROUP_SIZE),
    "W4A16_NVFP4": Scheme("fp4", NVFP4_GROUP_SIZE),
}


def settings_in(config: dict[str, Any]) -> Any:
    """Those of a config.json, or of its text model. Early compressed-tensors had its own key."""
    text = config.get("text_config")
    for each in (config, text if isinstance(text, dict) else {}):
        if settings := each.get("quantization_config") or each.get("compression_config"):
            return settings
    return None


def read_quantization(config: dict[str, Any]) -> Quantization | None:
    """`config` is the content of a config.json. Raises UnsupportedError or ValueError."""
    if config.get("quantization"):
        raise UnsupportedError("weights quantised for MLX or for Mistral's own code")
    if (settings := settings_in(config)) is None:
        return None
    method = values.mapping("quantization_config", settings).get("quant_method")
    if method is None and {"quant_algo", "quantization"} & settings.keys():
        method = "modelopt"
    if (read := _READERS.get(str(method).lower())) is None:
        raise UnsupportedError(f"weights quantised as {method!r}")
    return read(settings)


def _read_fp8(settings: dict[str, Any]) -> Quantization:
    for key, supported in (("fmt", "e4m3"), ("store_dtype", "fp8")):
        if (stored_as := settings.get(key) or supported) != supported:
            raise UnsupportedError(f"fp8 weights with {key} set to {stored_as!r}")
    block = settings.get("weight_block_size")
    rows, inputs = (1, None) if block is None else values.block_size("weight_block_size", block)
    return Quantization("fp8", (Scheme("fp8", inputs, rows, fp8_inputs=True),))


def _read_mxfp4(_: dict[str, Any]) -> Quantization:
    return Quantization("mxfp4", (Scheme("fp4", MX_GROUP_SIZE),))


def _read_awq(settings: dict[str, Any]) -> Quantization:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if layout != "gemm":
        raise UnsupportedError(f"AWQ weights in the layout {layout!r}")
    if settings.get("backend") == "llm-awq":
        raise UnsupportedError("AWQ weights in the layout of llm-awq")
    bits = settings.get("bits", settings.get("w_bit"))
    if values.integer_encoding("AWQ", bits) != "int4":
        raise UnsupportedError(f"AWQ weights of {bits} bits")
    group_size = values.group_size(settings.get("group_size", settings.get("q_group_size")))
    has_zeros = values.flag(settings, "zero_point", default=True)
    return Quantization("awq", (Scheme("int4", group_size, has_zeros=has_zeros),))


def _read_gptq(settings: dict[str, Any]) -> Quantization:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise UnsupportedError(f"GPTQ weights in the layout {layout!r}")
    if (word := settings.get("pack_dtype") or "int32") != "int32":
        raise UnsupportedError(f"GPTQ weights packed in {word!r}")
    if settings.get("adapter"):
        raise UnsupportedError("GPTQ weights that need an adapter for their error (EoRA)")
    overrides = [
        values.mapping(f"the dynamic rule {pattern!r}", rule)
        for pattern, rule in values.mapping("dynamic", settings.get("dynamic") or {}).items()
        if not pattern.startswith("-:")  # Those layers are not quantised.
    ]
    schemes = dict.fromkeys(_gptq_scheme(settings | override) for override in [{}, *overrides])
    return Quantization("gptq", tuple(schemes), decremented_zeros=layout == "gptq")


def _gptq_scheme(settings: dict[str, Any]) -> Scheme:
    encoding = values.integer_encoding("GPTQ", settings.get("bits"))
    group_size = values.group_size(settings.get("group_size", -1))
    is_reordered = values.flag(settings, "desc_act", default=False)
    if group_size and is_reordered and not values.flag(settings, "static_groups", default=False):
        raise UnsupportedError("GPTQ groups in the order of activations (desc_act is true)")
    return Scheme(encoding, group_size, has_zeros=not values.flag(settings, "sym", default=False))


def _read_modelopt(settings: dict[str, Any]) -> Quantization | None:
    """hf_quant_config.json has under `quantization` what a config.json has at the top."""
    settings = values.mapping("quantization", settings.get("quantization", settings))
    if "quant_algo" in settings and settings["quant_algo"] is None:
        return None  # Only the KV cache is quantised.
    layers = [settings]
    if str(settings.get("quant_algo")).upper() == "MIXED_PRECISION":
        layers = list(values.mapping("quantized_layers", settings.get("quantized_layers")).values())
    schemes = dict.fromkeys(map(_modelopt_scheme, layers))
    return Quantization("modelopt", tuple(schemes)) if schemes else None


def _modelopt_scheme(settings: dict[str, Any]) -> Scheme:
    algorithm = settings.get("quant_algo")
    if (scheme := _MODELOPT_SCHEMES.get(str(algorithm).upper())) is None:
        raise UnsupportedError(f"weights quantised by ModelOpt as {algorithm!r}")
    size = settings.get("group_size")
    if scheme.group_size and size not in (None, scheme.group_size):
        raise UnsupportedError(f"{algorithm} weights with a group_size of {size!r}")
    return scheme


_READERS: dict[str, Callable[[dict[str, Any]], Quantization | None]] = {
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "compressed-tensors": compressed_tensors.read,
    "compressed_tensors": compressed_tensors.read,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "mxfp4": _read_mxfp4,
    "modelopt": _read_modelopt,
    "modelopt_fp4": _read_modelopt,
    "modelopt_mixed": _read_modelopt,
}
