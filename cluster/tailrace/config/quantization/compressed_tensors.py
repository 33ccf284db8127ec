"""The `quantization_config` that compressed-tensors and llm-compressor write."""

from typing import Any

from tailrace.config.quantization import values
from tailrace.config.refusals import UnsupportedError
from tailrace_workers.protocol.quantization import (
    MX_GROUP_SIZE,
    NVFP4_GROUP_SIZE,
    Encoding,
    Quantization,
    Scheme,
)

_FORMATS = (
    "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mxfp8-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision",
)  # fmt: skip
_ROTATIONS_OF_WEIGHTS = ("weight_input", "weight_output")


def read(settings: dict[str, Any]) -> Quantization | None:
    """None if only activations or the KV cache are quantised."""
    _check_transforms(settings)
    schemes = []
    for name, group in values.mapping("config_groups", settings.get("config_groups") or {}).items():
        if values.mapping(name, group).get("weights") is None:
            continue
        if (stored_as := group.get("format") or settings.get("format")) not in _FORMATS:
            raise UnsupportedError(f"compressed-tensors weights in the format {stored_as!r}")
        if "Embedding" in (group.get("targets") or ()):
            raise UnsupportedError("quantised embeddings")
        inputs = values.mapping("input_activations", group.get("input_activations") or {})
        schemes.append(_scheme(values.mapping("weights", group["weights"]), inputs))
    return Quantization("compressed-tensors", tuple(dict.fromkeys(schemes))) if schemes else None


def _check_transforms(settings: dict[str, Any]) -> None:
    """Sparsity and rotations are fine where the stored weights already hold all of them."""
    sparsity = values.mapping("sparsity_config", settings.get("sparsity_config") or {})
    if (stored_as := sparsity.get("format", "dense")) != "dense":
        raise UnsupportedError(f"sparse weights in the format {stored_as!r}")
    transforms = values.mapping("transform_config", settings.get("transform_config") or {})
    for transform in (transforms.get("config_groups") or {}).values():
        if any(use["location"] not in _ROTATIONS_OF_WEIGHTS for use in transform["apply"]):
            raise UnsupportedError(f"a {transform.get('type')} transform of activations")


def _scheme(weights: dict[str, Any], inputs: dict[str, Any]) -> Scheme:
    encoding = _encoding(weights)
    block_rows, group_size = _block(weights)
    has_zeros = not values.flag(weights, "symmetric", default=True)
    if has_zeros and encoding in ("fp8", "fp4"):
        raise UnsupportedError(f"{encoding.upper()} weights with zero points")
    if encoding == "fp4" and group_size not in (NVFP4_GROUP_SIZE, MX_GROUP_SIZE):
        raise UnsupportedError(f"FP4 weights with a group_size of {group_size}")
    if (order := weights.get("actorder")) in (True, "group", "dynamic") and group_size:
        raise UnsupportedError(f"groups in the order of activations (actorder is {order!r})")
    fp8_inputs = encoding == "fp8" and (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
    return Scheme(encoding, group_size, block_rows, has_zeros, fp8_inputs)


def _encoding(weights: dict[str, Any]) -> Encoding:
    kind, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
    if kind == "int":
        return values.integer_encoding("compressed-tensors", bits)
    if kind != "float" or bits not in (4, 8):
        raise UnsupportedError(f"compressed-tensors weights of the type {kind!r} and {bits} bits")
    return "fp4" if bits == 4 else "fp8"


def _block(weights: dict[str, Any]) -> tuple[int, int | None]:
    size = weights.get("group_size")
    match str(weights.get("strategy") or ("tensor" if size is None else "group")).lower():
        case "tensor" | "channel":
            return 1, None
        case "group" | "tensor_group":
            return 1, values.group_size(size)
        case "block":
            block = weights.get("block_structure")
            if isinstance(block, str):  # Older releases write "128x128".
                block = [int(side) for side in block.split("x")]
            return values.block_size("block_structure", block)
        case strategy:
            raise UnsupportedError(f"weights quantised with the strategy {strategy!r}")
