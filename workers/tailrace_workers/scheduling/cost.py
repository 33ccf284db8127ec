"""An estimate of the work in a chunk, since a token late in a long prompt costs many early ones."""

import math
from dataclasses import dataclass

from tailrace_workers.protocol.model_shape import AttentionSpec, LayerSpec, ModelShape

# A CPU is as efficient on a short chunk as on a full one. A GPU needs many queries to fill it.
_MAX_WORK_PER_TOKEN = {"cpu": 1.5, "cuda": math.inf}


@dataclass(frozen=True)
class CostModel:
    """The unit of work is one token's pass through the matmuls of all layers."""

    attention: float = 0.0
    """For each position that a token attends to."""
    logits: float = 0.0
    """For each token that needs logits."""
    max_work_per_token: float = math.inf
    """A budget of tokens is also one of this many times as much work."""
    windowed_attention: float = 0.0
    """Like `attention`, for the layers that see only the last `window` positions."""
    window: int = 0

    def work(self, start: int, stop: int, num_logits: int) -> float:
        """Of computing the positions from `start` to `stop`."""
        context = (start + 1 + stop) / 2
        attention = self.attention * context + self.windowed_attention * min(context, self.window)
        return (stop - start) * (1 + attention) + num_logits * self.logits


def cost_model(shape: ModelShape, device_type: str) -> CostModel:
    """From counts of multiplications."""
    mlp = 3 * shape.intermediate_size
    matmuls = shape.hidden_size * sum(projected_width(layer) + mlp for layer in shape.layers)
    attention = [layer for layer in shape.layers if isinstance(layer, AttentionSpec)]
    full = sum(2 * each.query_heads * each.head_size for each in attention if not each.window)
    windowed = sum(2 * each.query_heads * each.head_size for each in attention if each.window)
    return CostModel(
        attention=full / matmuls,
        logits=shape.vocab_size * shape.hidden_size / matmuls,
        max_work_per_token=_MAX_WORK_PER_TOKEN[device_type],
        windowed_attention=windowed / matmuls,
        window=max((layer.window or 0 for layer in attention), default=0),
    )


def projected_width(layer: LayerSpec) -> int:
    """The outputs of the projections into a layer, and the inputs of the one out of it."""
    if isinstance(layer, AttentionSpec):
        return 2 * (layer.query_heads + layer.kv_heads) * layer.head_size
    return 2 * layer.key_heads * layer.key_size + 3 * layer.value_heads * layer.value_size
