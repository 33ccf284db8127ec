"""Low-rank updates of linear layers, with an adapter of its own, or none, for each token."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

NO_SLOT = -1
"""The slot of a token of the base model, and of padding."""


class LoraLayer(NamedTuple):
    """A matmul that may join several projections. Each is a part, with matrices of its own."""

    inputs: int
    widths: tuple[int, ...]
    """The outputs of each part, in order."""


class LoraShape(NamedTuple):
    layers: tuple[LoraLayer, ...]
    slots: int
    max_rank: int


class LoraMatrices(NamedTuple):
    """A part's update is `scale * rows @ a.T @ b.T`. Both are on the host, in any float type.

    a: [rank, inputs]
    b: [width, rank]
    """

    a: Tensor
    b: Tensor
    scale: float


LoraWeights = Sequence[Sequence[LoraMatrices | None]]
"""One adapter, by layer and part. It leaves a part with None as it is."""


class LoraSlots(Protocol):
    """Room for some adapters, at addresses that never change.

    A token's bits depend on its own adapter alone: not on the slot, `max_rank` or other tokens.
    """

    nbytes: int

    def load(self, slot: int, weights: LoraWeights) -> None:
        """Blocks until it is copied. Any thread may call it, during steps without that slot."""

    def assign(self, token_slots: Tensor) -> None:
        """int32 [tokens], for the calls of `add_update` that follow. It is part of a pass."""

    def add_update(self, layer: int, rows: Tensor, out: Tensor) -> None:
        """`out` [tokens, all widths] is the layer's output for `rows` [tokens, inputs].

        Where there is no update, it is not touched.
        """
