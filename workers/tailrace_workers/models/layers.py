"""Linear layers, embeddings and norms. Each reads, and computes with, only its rank's shard."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.backend import Backend
from tailrace_kernels.cache import CacheShape
from tailrace_kernels.linear import Activation, Epilogue, Linear, LinearShape
from tailrace_kernels.verification.model import KernelUses
from tailrace_kernels.weight import LinearWeight, concatenate_rows, format_of
from tailrace_workers.distributed.parallel_state import ParallelState
from tailrace_workers.models.lora import AdaptedPart, Matmul, ModelAdapters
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
    adapters: ModelAdapters | None = None

    def linear(self, weight: LinearWeight, epilogue: Epilogue) -> Linear:
        self.uses.linears.append(LinearShape.of(weight, epilogue))
        return self.backend.linear(weight, epilogue)

    def adapted(self, matmul: Matmul, module: str, rows: range, columns: range) -> Matmul:
        """With each token's LoRA update, for a matmul by that part of a module's weight."""
        if self.adapters is None:
            return matmul
        return self.adapters.attach(matmul, [AdaptedPart(module, rows)], columns)

    def replicated(self, module: str, outputs: int, inputs: int) -> Matmul:
        """A small linear layer, of which every rank has all."""
        weight = self.weights.read_matrix(f"{module}.weight", outputs, inputs)
        return self.adapted(self.linear(weight, Epilogue()), module, range(outputs), range(inputs))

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


def _fused_rows(projection: Projection, rows: ShardedAxis) -> tuple[ShardedAxis, list[slice]]:
    """The rows of a stored tensor that hold this rank's of a projection, and where they do."""
    if not projection.parts:
        return rows, [slice(None)]
    offset, period = sum(projection.parts[: projection.part]), sum(projection.parts)
    if projection.repeats == 1:
        return rows.placed(offset, period), [slice(None)]
    size = projection.parts[projection.part]
    repeats, own = rows.in_groups(size)
    runs = []
    for repeat in range(len(repeats.own)):
        first, skipped = repeat * period + offset, repeat * size
        start, stop = max(own.start - skipped, 0), min(own.stop - skipped, size)
        runs.append(slice(first + start, first + stop))
    return repeats.scaled(period), runs


def _joined(backend: Backend, linears: Sequence[Linear], rows: Tensor) -> Tensor:
    return backend.concatenate([linear(rows) for linear in linears])


class ColumnParallelLinear:
    """Several projections, of which each rank computes some outputs.

    [tokens, hidden] -> [tokens, this rank's outputs of each projection]
    With an `activation`, there are two: the gates and the values.
    Neighbours of one format are one matmul, so usually all are.
    """

    def __init__(
        self,
        context: ModelContext,
        module: str,
        projections: Sequence[tuple[Projection, ShardedAxis]],
        has_bias: bool = False,
        activation: Activation | None = None,
        inputs: int | None = None,
    ) -> None:
        inputs = inputs or context.shape.hidden_size
        parts: list[tuple[LinearWeight, Tensor | None]] = []
        adapted_parts = []
        for projection, rows in projections:
            name = f"{module}.{projection.name}"
            stored, runs = _fused_rows(projection, rows)
            weight = context.weights.read_matrix(f"{name}.weight", stored, inputs)
            bias = context.weights.read(f"{name}.bias", stored) if has_bias else None
            parts += [(weight[run], None if bias is None else bias[run]) for run in runs]
            adapted_parts += [AdaptedPart(name, stored.own[run]) for run in runs]
        matmuls = [list(run) for _, run in groupby(parts, key=lambda part: format_of(part[0]))]

        self._backend = context.backend
        self._activation = activation if len(matmuls) > 1 or context.adapters else None
        """One that no matmul's epilogue applies, since outputs must first be joined or updated."""
        linears = []
        for matmul in matmuls:
            biases = [bias for _, bias in matmul if bias is not None]
            epilogue = Epilogue(
                torch.cat(biases) if biases else None, None if self._activation else activation
            )
            weight = concatenate_rows([weight for weight, _ in matmul])
            linears.append(context.linear(weight, epilogue))
        if self._activation:
            context.uses.gates.append((len(projections[0][1].own), self._activation))
        self._matmul: Matmul = linears[0]
        if len(matmuls) > 1:
            widths = tuple(sum(len(weight) for weight, _ in matmul) for matmul in matmuls)
            context.uses.concatenations.append(widths)
            self._matmul = partial(_joined, context.backend, linears)
        if context.adapters:
            self._matmul = context.adapters.attach(self._matmul, adapted_parts, range(inputs))

    def __call__(self, hidden_states: Tensor) -> Tensor:
        outputs = self._matmul(hidden_states)
        if self._activation is None:
            return outputs
        gates, values = outputs.chunk(2, dim=1)
        return self._backend.gate(gates, values, self._activation)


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
        weight = context.weights.read_matrix(f"{name}.weight", hidden_size, inputs)
        bias = context.as_activation(read(f"{name}.bias", hidden_size)) if has_bias else None
        is_sharded = len(inputs.own) < inputs.size
        linear = context.linear(weight, Epilogue(None if is_sharded else bias))
        self._linear = context.adapted(linear, name, range(hidden_size), inputs.own)
        self._bias_of_sum = bias if is_sharded else None

    def __call__(self, inputs: Tensor) -> Tensor:
        output = self._parallel.all_reduce(self.partial_sum(inputs))
        if self._bias_of_sum is not None:
            self._backend.add_bias(output, self._bias_of_sum)
        return output

    def partial_sum(self, inputs: Tensor) -> Tensor:
        return self._linear(inputs)


class VocabParallelEmbedding:
    """An embedding, an LM head or both, of which each rank has some tokens.

    Only a head may be narrow.
    """

    def __init__(self, context: ModelContext, weight: LinearWeight) -> None:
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
