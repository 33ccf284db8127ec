"""An embedding of each token for each layer, as in Gemma 4's smaller models."""

from torch import Tensor

from tailrace_kernels.linear import Epilogue
from tailrace_workers.models.layers import (
    ModelContext,
    RMSNorm,
    VocabParallelEmbedding,
    activation_of,
)
from tailrace_workers.models.weights import ShardedAxis
from tailrace_workers.protocol.model_shape import PerLayerEmbeddings


class LayerEmbedding:
    """Makes one layer's input from a table and the token's main embedding, on the first stage."""

    def __init__(self, context: ModelContext, spec: PerLayerEmbeddings, index: int) -> None:
        shape, read = context.shape, context.weights.read
        own = ShardedAxis(len(shape.layers), range(index, index + 1)).scaled(spec.size)
        vocabulary = ShardedAxis(spec.vocab_size, context.parallel.shard.vocabulary)
        table = read("model.embed_tokens_per_layer.weight", vocabulary, own)
        projection = context.weights.read_matrix(
            "model.per_layer_model_projection.weight", own, shape.hidden_size
        )
        norm_weight = context.norm_weight("model.per_layer_projection_norm", spec.size)
        self._backend = context.backend
        self._table = VocabParallelEmbedding(context, table)
        self._projection = context.adapted(
            context.linear(projection, Epilogue()),
            "model.per_layer_model_projection",
            rows=own.own,
            columns=range(shape.hidden_size),
        )
        self._projection_scale = shape.hidden_size**-0.5
        # Each of the two terms is also divided by the root of 2.
        self._norm = RMSNorm(context, norm_weight * 2**-0.5)
        self._table_scale = (spec.size / 2) ** 0.5
        context.uses.norm_widths.append(spec.size)

    def __call__(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        """[tokens] and [tokens, hidden] -> [tokens, size]"""
        projected = self._projection(embeddings)
        self._backend.scale(projected, self._projection_scale)
        layer_input = self._table.embed(token_ids)
        self._backend.scale(layer_input, self._table_scale)
        self._backend.add(layer_input, self._norm(projected))
        return layer_input


class LayerInputGate:
    """Turns a layer's input into an update of the residual. Every rank has all of it."""

    def __init__(self, context: ModelContext, spec: PerLayerEmbeddings, layer: str) -> None:
        hidden_size = context.shape.hidden_size
        self._backend = context.backend
        self._activation = activation_of(spec.activation)
        self._gate = context.replicated(f"{layer}.per_layer_input_gate", spec.size, hidden_size)
        self._projection = context.replicated(
            f"{layer}.per_layer_projection", hidden_size, spec.size
        )
        self._norm = RMSNorm.named(context, f"{layer}.post_per_layer_input_norm")
        context.uses.gates.append((spec.size, self._activation))

    def __call__(self, residual: Tensor, layer_input: Tensor) -> Tensor:
        """[tokens, hidden] and [tokens, size] -> [tokens, hidden]"""
        gated = self._backend.gate(self._gate(residual), layer_input, self._activation)
        return self._norm(self._projection(gated))
