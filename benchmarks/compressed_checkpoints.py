"""Has the compressed-tensors library quantise a model, for the tests and the benchmarks."""

import copy
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch.nn import functional


def scheme(preset: str, targets: tuple[str, ...] = ("Linear",), **weights: Any) -> Any:
    """One of the library's presets, with changes to how it quantises weights."""
    chosen = preset_name_to_scheme(preset, list(targets))
    chosen.weights = type(chosen.weights)(**chosen.weights.model_dump() | weights)
    return chosen


@torch.no_grad()
def save_compressed(model: Any, folder: Path, *schemes: Any, ignore=("lm_head",)) -> None:
    """Leaves `model` in float32, with the weights that the library widens the checkpoint to."""
    quantized = copy.deepcopy(model)
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    config = QuantizationConfig(config_groups=groups, ignore=list(ignore))
    apply_quantization_config(quantized, config)
    layers = {n: m for n, m in quantized.named_modules() if hasattr(m, "quantization_scheme")}
    for layer in layers.values():
        _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(quantized)
    compressor.compress_model(quantized)
    quantized.save_pretrained(folder)
    compressor.update_config(str(folder))

    for layer in layers.values():  # Or else it would round each product to the scale's type.
        if layer.weight_scale.dtype in (torch.bfloat16, torch.float16):
            layer.weight_scale.data = layer.weight_scale.data.float()
    compressor.decompress_model(quantized)
    model.float()
    for name, layer in layers.items():
        model.get_submodule(name).weight.copy_(layer.weight)


def _calibrate(layer: Any) -> None:
    """From the range of each block of weights. Activations' scales are 1."""
    settings, weight = layer.quantization_scheme.weights, layer.weight
    rows, inputs = weight.shape
    height, width = settings.block_structure or (1, settings.group_size or inputs)
    if settings.strategy == "tensor":
        height = rows
    padded = functional.pad(weight, (0, -inputs % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    values = {}
    if hasattr(layer, "weight_global_scale"):
        values["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    values["weight_scale"], values["weight_zero_point"] = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), settings, values.get("weight_global_scale")
    )
    for name, parameter in layer.named_parameters():
        if name in values:
            parameter.copy_(values[name].reshape(parameter.shape))
        elif name.endswith("scale"):
            parameter.fill_(1)
