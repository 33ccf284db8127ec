"""A rank's adapters: which linear layers take them, and its shard of each adapter's matrices.

Under tensor parallelism a layer that is split by outputs has all of A and some rows of B. One that
is split by inputs has some columns of A and all of B, and updates its partial sum. So adapters
need no collective of their own.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.backend import Backend
from tailrace_kernels.lora import LoraLayer, LoraMatrices, LoraShape, LoraSlots
from tailrace_workers.models.adapter_weights import read_adapter
from tailrace_workers.protocol.messages import Adapter
from tailrace_workers.protocol.model_shape import ModelShape

Matmul = Callable[[Tensor], Tensor]


class AdaptedPart(NamedTuple):
    """Some outputs of a layer."""

    module: str
    rows: range
    """Of that module's stored weight."""


class _JoinedPart(NamedTuple):
    module: str
    runs: list[range]


class _AdaptedLayer(NamedTuple):
    parts: list[_JoinedPart]
    columns: range


class ModelAdapters:
    """Layers `attach` themselves while the model is built, and `allocate` comes after that."""

    slots: LoraSlots

    def __init__(self, model_shape: ModelShape, max_loras: int, max_rank: int) -> None:
        self._model_shape = model_shape
        self._max_loras = max_loras
        self._max_rank = max_rank
        self._layers: list[_AdaptedLayer] = []
        self._lock = threading.Lock()  # Several threads build layers.

    @property
    def shape(self) -> LoraShape:
        layers = tuple(
            LoraLayer(len(columns), tuple(sum(map(len, part.runs)) for part in parts))
            for parts, columns in self._layers
        )
        return LoraShape(layers, self._max_loras, self._max_rank)

    def attach(self, matmul: Matmul, parts: Sequence[AdaptedPart], columns: range) -> Matmul:
        """`matmul` with each token's update. `columns` are this rank's of the stored weights."""
        joined = [  # The projections of a fused module share their A.
            _JoinedPart(module, [part.rows for part in neighbours])
            for module, neighbours in groupby(parts, key=lambda part: part.module)
        ]
        with self._lock:
            self._layers.append(_AdaptedLayer(joined, columns))
            return partial(self._run, matmul, len(self._layers) - 1)

    def allocate(self, backend: Backend) -> None:
        self.slots = backend.lora(self.shape)

    def load(self, slot: int, adapter: Adapter) -> None:
        """It blocks, and may run on any thread. Raises AdapterError."""
        modules = read_adapter(adapter, self._model_shape, self._max_rank)

        def shard(part: _JoinedPart, columns: range) -> LoraMatrices | None:
            if part.module not in modules:
                return None
            a, b, scale = modules[part.module]
            own_b = torch.cat([b[run.start : run.stop] for run in part.runs])
            return LoraMatrices(a[:, columns.start : columns.stop], own_b, scale)

        weights = [[shard(part, columns) for part in parts] for parts, columns in self._layers]
        self.slots.load(slot, weights)

    def _run(self, matmul: Matmul, layer: int, rows: Tensor) -> Tensor:
        out = matmul(rows)
        self.slots.add_update(layer, rows, out)
        return out
