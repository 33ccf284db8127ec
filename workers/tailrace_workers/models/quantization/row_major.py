"""Reads the layouts in which a row's codes lie together, and its scales too.

They are those of fp8, compressed-tensors, ModelOpt and mxfp4, which differ mostly in their names.
"""

import torch
from torch import Tensor

from tailrace_kernels.weight import DEFAULT_ZEROS, QuantizedWeight
from tailrace_workers.models.quantization.groups import groups_of, shard_weight
from tailrace_workers.models.quantization.stored import BITS, FLOATS, StoredMatrices, unpack
from tailrace_workers.protocol.quantization import MX_GROUP_SIZE, Encoding, Scheme

_EXPONENTS = ("U8", "F8_E8M0")
_EXPONENT_BIAS = 127
_ZEROS = "_zero_point"


def read_row_major(stored: StoredMatrices) -> QuantizedWeight:
    if stored.has(".pre_quant_scale"):
        stored.refuse(".pre_quant_scale", "scales the layer's inputs, which is not supported")
    suffix = "_packed" if stored.has("_packed") else ""
    match stored.type_of(suffix):
        case "F8_E4M3":
            return _read_fp8(stored, suffix)
        case "I8" | "I32":
            return _read_integers(stored, suffix)
        case "U8":
            return _read_fp4(stored, suffix)
    return stored.refuse(
        suffix, f"is quantised to {stored.type_of(suffix)}, which is not supported"
    )


def read_mxfp4_blocks(stored: StoredMatrices) -> QuantizedWeight:
    """gpt-oss's experts, in which each group's 16 bytes are an axis."""
    scheme = stored.scheme(["fp4"], "_scales", stored.shape_of("_scales"))
    groups, own = stored.inputs.in_groups(MX_GROUP_SIZE)
    blocks = stored.read("_blocks", ["U8"], stored.rows, groups, MX_GROUP_SIZE // 2)
    codes = unpack(blocks.flatten(-2), bits=4)[..., own]
    return shard_weight(scheme, stored.inputs, codes, _read_exponents(stored, "_scales", scheme))


def _read_fp8(stored: StoredMatrices, suffix: str) -> QuantizedWeight:
    # Despite its name, the first of these multiplies too.
    scale = "_scale_inv" if stored.has("_scale_inv") else "_scale"
    scheme = stored.scheme(["fp8"], scale, stored.shape_of(scale))
    codes = stored.read(suffix, ["F8_E4M3"], stored.rows, stored.inputs).view(torch.uint8)
    if codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F:
        stored.refuse(suffix, "holds NaN, so the checkpoint is damaged")
    if stored.type_of(scale) in _EXPONENTS:
        scales = _read_exponents(stored, scale, scheme)
    else:
        scales = stored.require_finite(scale, stored.read_by_group(scale, FLOATS, scheme))
    return shard_weight(scheme, stored.inputs, codes, scales)


def _read_fp4(stored: StoredMatrices, suffix: str) -> QuantizedWeight:
    scheme = stored.scheme(["fp4"], "_scale", stored.shape_of("_scale"))
    pairs, own = stored.inputs.in_groups(2)
    codes = unpack(stored.read(suffix, ["U8"], stored.rows, pairs), bits=4)[..., own]
    if scheme.group_size == MX_GROUP_SIZE:
        return shard_weight(scheme, stored.inputs, codes, _read_exponents(stored, "_scale", scheme))
    scales = stored.require_finite("_scale", stored.read_by_group("_scale", ["F8_E4M3"], scheme))
    if stored.quantization.method == "modelopt":
        row_scales = stored.require_finite("_scale_2", stored.read_by_row("_scale_2"))
    else:
        row_scales = stored.require_finite("_global_scale", 1 / stored.read_by_row("_global_scale"))
    return shard_weight(scheme, stored.inputs, codes, scales, row_scales=row_scales)


def _read_exponents(stored: StoredMatrices, suffix: str, scheme: Scheme) -> Tensor:
    """Scales that are powers of two, all of which bfloat16 holds."""
    exponents = stored.read_by_group(suffix, _EXPONENTS, scheme).view(torch.uint8)
    return stored.require_finite(suffix, torch.exp2(exponents.float() - _EXPONENT_BIAS).bfloat16())


def _read_integers(stored: StoredMatrices, suffix: str) -> QuantizedWeight:
    """Signed bytes, or else words of codes that are already unsigned."""
    is_packed = stored.type_of(suffix) == "I32"
    encodings: list[Encoding] = ["int8", "int4"]
    if is_packed:
        has_bytes = stored.shape_of(suffix)[-1:] == (stored.inputs.in_groups(4)[0].size,)
        encodings = ["int8" if has_bytes else "int4"]
    scheme = stored.scheme(encodings, "_scale", stored.shape_of("_scale"))
    stored.require_ordered_groups("_g_idx", scheme)
    if is_packed:
        bits = BITS[scheme.encoding]
        words, own = stored.inputs.in_groups(32 // bits)
        codes = unpack(stored.read(suffix, ["I32"], stored.rows, words), bits)[..., own]
    else:
        signed = stored.read(suffix, ["I8"], stored.rows, stored.inputs)
        codes = _unsigned(stored, suffix, signed, scheme)
    scales = stored.require_finite("_scale", stored.read_by_group("_scale", FLOATS, scheme))
    return shard_weight(scheme, stored.inputs, codes, scales, _read_zeros(stored, scheme))


def _read_zeros(stored: StoredMatrices, scheme: Scheme) -> Tensor | None:
    may_lack_them = not all(each.has_zeros for each in stored.quantization.schemes)
    if not scheme.has_zeros or (may_lack_them and not stored.has(_ZEROS)):
        return None
    if stored.type_of(_ZEROS) != "I32":
        return _unsigned(stored, _ZEROS, stored.read_by_group(_ZEROS, ["I8"], scheme), scheme)
    bits = BITS[scheme.encoding]
    words, own = stored.rows.in_groups(32 // bits)  # Unlike codes, they are packed across rows.
    packed = stored.read(_ZEROS, ["I32"], words, groups_of(scheme, stored.inputs))
    return unpack(packed.mT, bits)[..., own].mT


def _unsigned(stored: StoredMatrices, suffix: str, signed: Tensor, scheme: Scheme) -> Tensor:
    codes = signed.view(torch.uint8) + DEFAULT_ZEROS[scheme.encoding]  # It wraps around.
    if scheme.encoding == "int4" and codes.max() > 0xF:
        stored.refuse(suffix, "holds values of more than the 4 bits that config.json gives it")
    return codes
