"""Linear layers, embeddings and norms. Each reads, and computes with, only its rank's shard."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.backend import Backend
from tailrace_kernels.cache import CacheShape
from tailrace_kernels.linear import Activation, Epilogue, Linear, LinearShape
from tailrace_kernels.verification.model import KernelUses
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.models.weights import ShardedAxis, Weights
from tailrace_workers.protocol.model_shape import ActivationSpec, ModelShape, Projection


class ModelContext(NamedTuple):
    """What every layer is built from."""

    backend: Backend
    weights: Weights
    parallel: ParallelState
    shape: ModelShape
    cache: CacheShape
    uses: KernelUses
    """Each layer notes here what it asks of the backend."""

    def linear(self, weight: Tensor, epilogue: Epilogue) -> Linear:
        self.uses.linears.append(LinearShape.of(weight, epilogue))
        return self.backend.linear(weight, epilogue)

    def as_float32(self, tensor: Tensor) -> Tensor:
        """A copy on the backend's device, for a norm's weight."""
        return tensor.to(self.backend.device, torch.float32, copy=True)

    def norm_weight(self, name: str, width: int) -> Tensor:
        return self.as_float32(self.weights.read(f"{name}.weight", width)) + self.shape.norm_offset

    def units(self, count: int) -> ShardedAxis:
        """Of an MLP, or of each expert."""
        return ShardedAxis(count, self.parallel.shard.units(count))

    def as_activation(self, tensor: Tensor) -> Tensor:
        """A copy on the backend's device and in its type, for a bias."""
        return tensor.to(self.backend.device, self.backend.activation_dtype, copy=True)


def activation_of(spec: ActivationSpec) -> Activation:
    return Activation(spec.kind, spec.alpha, spec.limit)


def _read_rows(
    weights: Weights, name: str, projection: Projection, rows: ShardedAxis, *columns: int
) -> Tensor:
    """This rank's `rows` of a projection's weight or bias."""
    if not projection.parts:
        return weights.read(name, rows, *columns)
    offset, period = sum(projection.parts[: projection.part]), sum(projection.parts)
    if projection.repeats == 1:
        return weights.read(name, rows.placed(offset, period), *columns)
    size = projection.parts[projection.part]
    repeats, own = rows.in_groups(size)
    stored = weights.read(name, repeats.scaled(period), *columns)
    return stored.view(-1, period, *columns)[:, offset : offset + size].flatten(0, 1)[own]


class ColumnParallelLinear:
    """Several projections as one matmul, of which each rank computes some outputs.

    [tokens, hidden] -> [tokens, this rank's outputs of each projection]
    With an `activation`, there are two: the gates and the values.
    """

    def __init__(
        self,
        context: ModelContext,
        module: str,
        projections: Sequence[tuple[Projection, ShardedAxis]],
        has_bias: bool = False,
        activation: Activation | None = None,
    ) -> None:
        def read(kind: str, *columns: int) -> Tensor:
            parts = [
                _read_rows(context.weights, f"{module}.{each.name}.{kind}", each, rows, *columns)
                for each, rows in projections
            ]
            return torch.cat(parts)

        epilogue = Epilogue(read("bias") if has_bias else None, activation)
        self._linear = context.linear(read("weight", context.shape.hidden_size), epilogue)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self._linear(hidden_states)


class RowParallelLinear:
    """A projection of which each rank has some inputs, followed by an all-reduce.

    [tokens, this rank's inputs] -> [tokens, hidden]
    """

    def __init__(
        self, context: ModelContext, name: str, inputs: ShardedAxis, has_bias: bool = False
    ) -> None:
        read, hidden_size = context.weights.read, context.shape.hidden_size
        self._backend = context.backend
        self._parallel = context.parallel
        weight = read(f"{name}.weight", hidden_size, inputs)
        bias = context.as_activation(read(f"{name}.bias", hidden_size)) if has_bias else None
        is_sharded = len(inputs.own) < inputs.size
        self._linear = context.linear(weight, Epilogue(None if is_sharded else bias))
        self._bias_of_sum = bias if is_sharded else None

    def __call__(self, inputs: Tensor) -> Tensor:
        output = self._parallel.all_reduce(self.partial_sum(inputs))
        if self._bias_of_sum is not None:
            self._backend.add_bias(output, self._bias_of_sum)
        return output

    def partial_sum(self, inputs: Tensor) -> Tensor:
        return self._linear(inputs)


class VocabParallelEmbedding:
    """An embedding, an LM head or both, of which each rank has some tokens."""

    def __init__(self, context: ModelContext, weight: Tensor) -> None:
        self._linear = context.linear(weight, Epilogue())
        self._parallel = context.parallel
        self._is_sharded = len(weight) < context.shape.vocab_size

    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        if not self._is_sharded:
            return self._linear.lookup(token_ids)
        own = self._parallel.shard.vocabulary
        clamped = token_ids.clamp(own.start, own.stop - 1)
        embeddings = self._linear.lookup(clamped - own.start)
        is_foreign = (clamped != token_ids)[:, None]
        return self._parallel.all_reduce(embeddings.masked_fill_(is_foreign, 0))

    def logits(self, hidden_states: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary]"""
        return self._parallel.all_gather_logits(self._linear(hidden_states))


class RMSNorm:
    def __init__(self, context: ModelContext, weight: Tensor) -> None:
        self._weight = weight
        self._eps = context.shape.rms_norm_eps
        self._backend = context.backend

    @classmethod
    def named(cls, context: ModelContext, name: str) -> "RMSNorm":
        return cls(context, context.norm_weight(name, context.shape.hidden_size))

    def __call__(self, rows: Tensor, update: Tensor | None = None) -> Tensor:
        """An `update` is first added to `rows`, in place."""
        if update is None:
            return self._backend.rms_norm(rows, self._weight, self._eps)
        return self._backend.add_rms_norm(rows, update, self._weight, self._eps)
