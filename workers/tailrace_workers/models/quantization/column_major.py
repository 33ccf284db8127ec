"""Reads AWQ and GPTQ, which store a matrix as [inputs, rows], in `qweight`, `qzeros` and `scales`.

GPTQ packs the codes of neighbouring inputs in a word, and AWQ those of neighbouring rows. Both
pack zero points by row.
"""

import torch
from torch import Tensor

from tailrace_kernels.weight import QuantizedWeight
from tailrace_workers.models.quantization.groups import groups_of, shard_weight
from tailrace_workers.models.quantization.stored import BITS, FLOATS, StoredMatrices, unpack
from tailrace_workers.models.weights import ShardedAxis
from tailrace_workers.protocol.quantization import Encoding, Scheme

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def read_awq(stored: StoredMatrices) -> QuantizedWeight:
    scheme, scales = _read_scales(stored, "int4")
    words, own = stored.rows.in_groups(8)

    def read_codes(suffix: str, axis: ShardedAxis) -> Tensor:
        # From its lowest bits, a word holds the rows 0, 2, 4, 6, 1, 3, 5 and 7.
        fields = unpack(stored.read(suffix, ["I32"], axis, words), bits=4)
        return torch.unflatten(fields, -1, (-1, 2, 4)).mT.flatten(-3)[..., own].mT

    codes = read_codes(".qweight", stored.inputs)
    zeros = read_codes(".qzeros", groups_of(scheme, stored.inputs)) if scheme.has_zeros else None
    return shard_weight(scheme, stored.inputs, codes, scales, zeros)


def read_gptq(stored: StoredMatrices) -> QuantizedWeight:
    has_bytes = stored.shape_of(".qweight")[-2:-1] == (stored.inputs.in_groups(4)[0].size,)
    scheme, scales = _read_scales(stored, "int8" if has_bytes else "int4")
    stored.require_ordered_groups(".g_idx", scheme)
    bits = BITS[scheme.encoding]
    words, own = stored.inputs.in_groups(32 // bits)
    codes = unpack(stored.read(".qweight", ["I32"], words, stored.rows).mT, bits)[..., own]
    zeros = None
    if scheme.has_zeros:
        words, own = stored.rows.in_groups(32 // bits)
        packed = stored.read(".qzeros", ["I32"], groups_of(scheme, stored.inputs), words)
        if stored.quantization.decremented_zeros:
            # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from the next.
            packed += _ONE_IN_EACH_FIELD[bits]
        zeros = unpack(packed, bits)[..., own].mT
    return shard_weight(scheme, stored.inputs, codes, scales, zeros)


def _read_scales(stored: StoredMatrices, encoding: Encoding) -> tuple[Scheme, Tensor]:
    shape = stored.shape_of(".scales")
    scheme = stored.scheme([encoding], ".scales", (*shape[:-2], *reversed(shape[-2:])))
    scales = stored.read(".scales", FLOATS, groups_of(scheme, stored.inputs), stored.rows)
    return scheme, stored.require_finite(".scales", scales).mT
