"""LoRA, one adapter and one part at a time."""

import torch
from torch import Tensor

from tailrace_kernels.lora import NO_SLOT, LoraShape, LoraWeights


class ReferenceLora:
    """It keeps adapters on the host as they come, so it reserves no memory."""

    nbytes = 0

    def __init__(self, shape: LoraShape) -> None:
        self._shape = shape
        self._weights: dict[int, LoraWeights] = {}
        self._tokens_by_slot: dict[int, Tensor] = {}

    def load(self, slot: int, weights: LoraWeights) -> None:
        self._weights[slot] = weights

    def assign(self, token_slots: Tensor) -> None:
        used = set(token_slots.tolist()) - {NO_SLOT}
        self._tokens_by_slot = {slot: torch.where(token_slots == slot)[0] for slot in used}

    def add_update(self, layer: int, rows: Tensor, out: Tensor) -> None:
        parts = torch.split(out, list(self._shape.layers[layer].widths), dim=1)
        for slot, tokens in self._tokens_by_slot.items():
            for part, matrices in zip(parts, self._weights[slot][layer], strict=True):
                if matrices:
                    a, b = matrices.a.to(rows), matrices.b.to(rows)
                    part[tokens] += matrices.scale * (rows[tokens] @ a.T @ b.T)
