"""Tiny checkpoints in the quantised layouts that no library here writes.

Each quantiser takes a tensor's name and values. It returns the tensors to store in its place and
the weights that they stand for, or None to leave it alone.
"""

import shutil

import torch
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.checkpoints import FAMILY_SAMPLES, edit_json, load_oracle, save_tiny

SIZES = {"hidden_size": 96, "intermediate_size": 192}
"""Whole groups of 32, with heads of 16."""


def save_both(folder, family, quantize, settings, **sizes):
    """Returns the quantised checkpoint, and transformers' model of the widened one."""
    changes = FAMILY_SAMPLES[family] | sizes
    plain = save_tiny(folder / "plain", torch.float32, family=family, **changes)
    quantized = shutil.copytree(plain, folder / "quantized")
    widened, stored = load_file(plain / "model.safetensors"), {}
    for name, weight in widened.items():
        tensors, widened[name] = quantize(name, weight) or ({name: weight}, weight)
        stored |= {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(stored, quantized / "model.safetensors")
    save_file(
        {key: each.contiguous() for key, each in widened.items()}, plain / "model.safetensors"
    )
    edit_json(quantized / "config.json", quantization_config=settings)
    return quantized, load_oracle(plain)


def _is_projection(name):
    return "_proj" in name and not name.endswith("bias")


def _random_scales(*shape):
    return 0.02 + torch.rand(shape) / 100


def fp8(block=None, suffix="_scale_inv"):
    def quantize(name, weight):
        if not _is_projection(name):
            return None
        *stack, rows, columns = weight.shape
        height, width = block or (rows, columns)
        scales = _random_scales(*stack, -(-rows // height), -(-columns // width))
        spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
        spread = spread[..., :rows, :columns]
        values = (weight / spread).to(torch.float8_e4m3fn)
        stored = {name: values, name + suffix: scales if block else scales.squeeze()}
        return stored, values.float() * spread

    return quantize


def mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
    widened = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, widened


def modelopt_nvfp4(name, weight):
    if not _is_projection(name):
        return None
    rows, inputs = weight.shape
    pairs = torch.randint(256, (rows, inputs // 2), dtype=torch.uint8)
    scales = (1 + torch.rand(rows, inputs // 16)).to(torch.float8_e4m3fn)
    overall = _random_scales()
    # transformers widens the same codes with power-of-two scales, of which 127 is 1.
    ones = torch.full((1, rows, inputs // 32), 127, dtype=torch.uint8)
    values = convert_moe_packed_tensors(pairs.view(1, rows, -1, 16), ones, dtype=torch.float32)[0].T
    stored = {name: pairs, f"{name}_scale": scales, f"{name}_scale_2": overall}
    return stored, values * scales.float().repeat_interleave(16, 1) * overall


def _random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def awq(name, weight, group_size=32):
    if not _is_projection(name):
        return None
    rows, inputs = weight.shape
    module, groups = name.removesuffix(".weight"), inputs // group_size
    words, zero_words = _random_words(inputs, rows // 8), _random_words(groups, rows // 8)
    scales = _random_scales(groups, rows).half()
    unpacked = AutoAWQConverter.unpack_awq(words, zero_words, 4)
    codes, zeros = (each & 15 for each in AutoAWQConverter.reverse_awq_order(*unpacked, 4))
    group = torch.arange(inputs) // group_size
    stored = {"qweight": words, "qzeros": zero_words, "scales": scales}
    widened = (codes - zeros[group]) * scales[group].float()
    return {f"{module}.{key}": tensor for key, tensor in stored.items()}, widened.T


def gptq(bits=4, group_size=32, symmetric=False, zero_offset=1, also=()):
    def pack(fields):
        """Along the last axis, with the first in the lowest bits."""
        shifts = torch.arange(0, 32, bits)
        return (fields.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).to(torch.int32)

    def quantize(name, weight):
        if not (_is_projection(name) or name in also):
            return None
        rows, inputs = weight.shape
        group = torch.arange(inputs) // (group_size if group_size > 0 else inputs)
        shape = int(group[-1]) + 1, rows
        codes = torch.randint(2**bits, (inputs, rows))
        zeros = (
            torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, shape)
        )
        scales = (_random_scales(*shape) / 2 ** (bits - 4)).half()
        stored = {
            "qweight": pack(codes.T).T,
            "qzeros": pack(zeros - zero_offset),
            "scales": scales,
            "g_idx": group.int(),
        }
        module, widened = (
            name.removesuffix(".weight"),
            (codes - zeros[group]) * scales[group].float(),
        )
        return {f"{module}.{key}": tensor for key, tensor in stored.items()}, widened.T

    return quantize
