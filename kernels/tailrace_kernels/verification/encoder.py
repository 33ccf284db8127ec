"""The operations of an encoder's layer."""

from itertools import accumulate
from typing import NamedTuple

import torch

from tailrace_kernels.backend import LayerNormWeights, WholeSequences
from tailrace_kernels.verification.pointwise import check_operation
from tailrace_kernels.verification.verifier import Verifier

_LENGTHS = (1, 37, 5)


class EncoderUse(NamedTuple):
    heads: int
    head_size: int
    units: int


def check_encoder(verifier: Verifier, use: EncoderUse) -> None:
    width = use.heads * use.head_size
    norm = LayerNormWeights(verifier.random(width).float(), verifier.random(width).float(), 1e-5)
    check_operation(verifier, [width] * 2, lambda it, *rows: it.add_layer_norm(*rows, norm))
    check_operation(verifier, [use.units], lambda it, rows: it.gelu(rows))
    starts = torch.tensor([0, *accumulate(_LENGTHS)], dtype=torch.int32)
    sequences = WholeSequences(starts.to(verifier.backend.device), max(_LENGTHS))
    check_operation(
        verifier,
        [3 * width],
        lambda it, qkv: it.attend_whole(qkv, sequences, use.heads),
        tokens=sum(_LENGTHS),
    )
