"""Single operations of a backend, ready to run on inputs that depend only on their sizes."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tailrace_kernels.backend import Backend, SamplingTensors
from tailrace_kernels.cache import AttentionBatch, AttentionShape, CacheShape
from tailrace_workers.models.rope import rope_tables
from tailrace_workers.protocol.model_shape import RopeSpec

Operation = Callable[[], Tensor]

_BLOCK_SIZE = 16
SAMPLING_SETTINGS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0.0},
    "temperature": {},
    "top-p": {"top_p": 0.9},
    "top-k and top-p": {"top_k": 50, "top_p": 0.9},
}


def attention_step(
    backend: Backend, shape: AttentionShape, sequences: int, context: int, is_decode: bool
) -> Operation:
    """One layer, on shuffled blocks: the last token of each context, or all its tokens."""
    torch.manual_seed(0)
    blocks = sequences * math.ceil(context / _BLOCK_SIZE)
    rope = rope_tables(RopeSpec(theta=1e4, rotary_size=shape.head_size), context)
    cache = backend.kv_cache(CacheShape((shape,), _BLOCK_SIZE, context), [blocks], [rope])
    indices = partial(torch.arange, dtype=torch.int32, device=backend.device)
    tables = torch.randperm(blocks, dtype=torch.int32, device=backend.device).view(sequences, -1)

    def step(new: int) -> Operation:
        batch = AttentionBatch(
            positions=indices(context - new, context).repeat(sequences),
            table_rows=indices(sequences).repeat_interleave(new),
            query_starts=indices(sequences + 1) * new,
            block_tables=tables[None],
            only_decodes=new == 1,
        )
        qkv = noise(backend, sequences * new, shape.input_width)
        return partial(cache.begin_step(batch).attend, 0, qkv)

    if not is_decode:
        return step(context)
    step(context)()
    return step(1)


def sampling_inputs(
    backend: Backend,
    rows: int,
    size: int,
    temperature: float = 0.8,
    top_k: float = 0,
    top_p: float = 1.0,
) -> tuple[Tensor, SamplingTensors]:
    torch.manual_seed(0)
    column = partial(torch.full, (rows,), dtype=torch.float32, device=backend.device)
    return noise(backend, rows, size) * 3, SamplingTensors(
        temperature=column(temperature),
        min_p=column(0),
        top_k=column(top_k).int(),
        top_p=column(top_p),
        uniform=torch.rand(rows, device=backend.device),
    )


def noise(backend: Backend, *size: int) -> Tensor:
    return torch.randn(size, dtype=backend.activation_dtype, device=backend.device)
