"""Which part of a model each rank holds."""

import math
from dataclasses import dataclass
from itertools import pairwise

from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.protocol.model_shape import ModelShape
from tailrace_workers.protocol.quantization import GROUP_MULTIPLE

_ALIGNMENT = 64  # Matmuls are fastest on multiples of this.


@dataclass(frozen=True)
class Shard:
    layers: range
    vocabulary: range
    tp_rank: int
    tp_size: int

    def units(self, count: int) -> range:
        """Of an MLP, or of each expert."""
        return _split_aligned(count, self.tp_rank, self.tp_size)

    def heads(self, query_heads: int, kv_heads: int) -> tuple[range, range]:
        """This rank's of each. In DeltaNet, value heads share key heads in the same way."""
        group_size = query_heads // kv_heads
        if self.tp_size <= kv_heads:
            own = _split(kv_heads, self.tp_rank, self.tp_size)
            return range(own.start * group_size, own.stop * group_size), own
        # Several ranks each hold a copy of one KV head, and divide its query heads.
        ranks_by_head = [_split(self.tp_size, head, kv_heads) for head in range(kv_heads)]
        head = next(head for head, ranks in enumerate(ranks_by_head) if self.tp_rank in ranks)
        ranks = ranks_by_head[head]
        own = _split(group_size, ranks.index(self.tp_rank), len(ranks))
        first = head * group_size
        return range(first + own.start, first + own.stop), range(head, head + 1)


def shard_of(config: EngineConfig, rank: int) -> Shard:
    shape, tp_size = config.shape, config.tensor_parallel_size
    stage, tp_rank = divmod(rank, tp_size)
    return Shard(
        layers=_stage_layers(shape, config.pipeline_parallel_size)[stage],
        vocabulary=_split_aligned(shape.vocab_size, tp_rank, tp_size),
        tp_rank=tp_rank,
        tp_size=tp_size,
    )


def _stage_layers(shape: ModelShape, stages: int) -> list[range]:
    """From the last stage back, each takes its share of the remaining layers, or more if it must.

    Earlier stages get the larger shares, since the last also has the LM head.
    """
    if shape.encoder:
        return [range(0)]
    allowed, bounds = shape.stage_starts, [len(shape.layers)]
    for stage in reversed(range(stages)):
        even = _split(bounds[0], stage, stage + 1).start
        # Each earlier stage needs a start of its own.
        bounds.insert(0, max(start for start in allowed if start <= max(even, allowed[stage])))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _split(count: int, index: int, parts: int) -> range:
    """One of `parts` pieces. Earlier ones are larger."""
    size, larger = divmod(count, parts)
    return range(index * size + min(index, larger), (index + 1) * size + min(index + 1, larger))


def _split_aligned(count: int, index: int, parts: int) -> range:
    unit = 1
    if count >= 4 * _ALIGNMENT * parts:
        unit = _ALIGNMENT
    elif count >= GROUP_MULTIPLE * parts and count % GROUP_MULTIPLE == 0:
        unit = GROUP_MULTIPLE  # Quantised weights can be cut nowhere else.
    units = _split(math.ceil(count / unit), index, parts)
    return range(units.start * unit, min(units.stop * unit, count))
