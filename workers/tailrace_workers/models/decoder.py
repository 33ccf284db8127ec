"""The decoder of every family, built from its `ModelShape`. A rank builds only its shard."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.backend import SelectRows
from tailrace_kernels.cache import CacheStep
from tailrace_workers.models.decoder_layer import DecoderLayer
from tailrace_workers.models.layers import ModelContext, RMSNorm, VocabParallelEmbedding
from tailrace_workers.models.per_layer_embeddings import LayerEmbedding
from tailrace_workers.models.weights import ShardedAxis
from tailrace_workers.progress_bar import LoggedProgressBar

_EMBEDDING = "model.embed_tokens.weight"
_LM_HEAD = "lm_head.weight"


class StageInputs(NamedTuple):
    hidden_states: Tensor
    """[tokens, hidden]"""
    layer_inputs: Sequence[Tensor] = ()
    """With per-layer embeddings, those of this stage's layers and of all later ones."""


class Decoder:
    """The first stage can `embed`, and the last can give `logits`.

    A CPU rank that is alone records `embed` and `forward`, so there only the backend's operations
    may compute.
    """

    def __init__(self, context: ModelContext, loading_threads: int = 1) -> None:
        shape, parallel = context.shape, context.parallel
        indices = parallel.shard.layers
        self.shape = shape
        self.adapters = context.adapters
        self.progress = 0
        """Grows twice a layer, so that a long step is not taken for a freeze."""
        self._layer_input_size = each.size if (each := shape.per_layer_embeddings) else 0
        self.input_width = self._width_before(indices.start)
        """Of what the previous stage sends."""
        self.output_width = self._width_before(indices.stop)
        self.layer_input_buffers: dict[int, Tensor] = {}
        """Where a pass leaves the residual stream before some layers, for an EAGLE head."""
        self._backend = context.backend
        self._load_embeddings(context)
        self._norm = None
        if parallel.is_last_stage:
            weight = context.norm_weight("model.norm", shape.hidden_size)
            # The output head has no bias, so its scale can come first.
            self._norm = RMSNorm(context, weight * (1 if shape.pooling else shape.logits_scale))
        self._layers = []
        bar = LoggedProgressBar(
            desc="Loading weights", total=len(indices), unit="layer", quiet=not parallel.is_leader
        )
        with bar, ThreadPoolExecutor(loading_threads, "load") as pool:
            load_each = pool.map if loading_threads > 1 else map  # A GPU is current on this thread.
            for layer in load_each(partial(DecoderLayer, context), indices):
                self._layers.append(layer)
                bar.update()

    def _width_before(self, layer: int) -> int:
        return self.shape.hidden_size + (len(self.shape.layers) - layer) * self._layer_input_size

    def _load_embeddings(self, context: ModelContext) -> None:
        shape, weights, parallel = context.shape, context.weights, context.parallel
        vocabulary = ShardedAxis(shape.vocab_size, parallel.shard.vocabulary)
        if parallel.is_first_stage:
            embedding = weights.read(_EMBEDDING, vocabulary, shape.hidden_size)
            self._embedding = VocabParallelEmbedding(context, embedding)
            self._layer_embeddings = []
            if per_layer := shape.per_layer_embeddings:
                load = partial(LayerEmbedding, context, per_layer)
                self._layer_embeddings = [load(index) for index in range(len(shape.layers))]
        if parallel.is_last_stage and not shape.pooling:
            # Some fine-tunes claim tied embeddings, yet ship a head that was trained apart.
            is_tied = shape.tied_embeddings and not weights.has(_LM_HEAD)
            axes = vocabulary, shape.hidden_size
            head = (
                weights.read(_EMBEDDING, *axes) if is_tied else weights.read_matrix(_LM_HEAD, *axes)
            )
            is_shared = parallel.is_first_stage and (
                is_tied or (isinstance(head, Tensor) and torch.equal(head, embedding))
            )
            self._lm_head = self._embedding if is_shared else VocabParallelEmbedding(context, head)

    @property
    def embedding(self) -> VocabParallelEmbedding:
        return self._embedding

    def embed(self, token_ids: Tensor) -> StageInputs:
        embeddings = self._embedding.embed(token_ids)
        if self.shape.embedding_scale != 1:
            self._backend.scale(embeddings, self.shape.embedding_scale)
        layer_inputs = [embed(token_ids, embeddings) for embed in self._layer_embeddings]
        return StageInputs(embeddings, layer_inputs)

    def unpack(self, received: Tensor) -> StageInputs:
        """`received` [tokens, input_width] is what the previous stage's `forward` returned."""
        if not self._layer_input_size:
            return StageInputs(received)
        hidden_size = self.shape.hidden_size
        layer_inputs = torch.split(received[:, hidden_size:], self._layer_input_size, dim=1)
        # Even a single row gets a buffer of its own, whose alignment Triton has compiled for.
        copy = partial(torch.clone, memory_format=torch.contiguous_format)
        return StageInputs(copy(received[:, :hidden_size]), [copy(each) for each in layer_inputs])

    def forward(self, inputs: StageInputs, step: CacheStep, select_rows: SelectRows) -> Tensor:
        """[selected rows, output_width]. It overwrites `inputs`."""
        residual, layer_inputs = inputs
        update = None
        for index, layer in enumerate(self._layers):
            mixed = layer.mix_tokens(residual, update, step)
            if index in self.layer_input_buffers:
                self._backend.copy(residual, self.layer_input_buffers[index][: len(residual)])
            self.progress += 1
            # From here on, no token needs another. A recorded pass can select from two tensors.
            if layer is self._layers[-1] and not layer_inputs:
                residual, mixed = select_rows([residual, mixed])
            update = layer.finish(residual, mixed, layer_inputs[index] if layer_inputs else None)
            self.progress += 1
        if self._norm is None:
            return self._pack(residual, update, layer_inputs[len(self._layers) :])
        output = self._norm(residual, update)
        return select_rows([residual, output])[1] if layer_inputs else output

    def _pack(self, residual: Tensor, update: Tensor | None, later: Sequence[Tensor]) -> Tensor:
        if update is not None:
            self._backend.add(residual, update)
        return torch.cat([residual, *later], dim=1) if later else residual

    def logits(self, hidden_states: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocabulary], in the activations' type"""
        self.progress += 1
        logits = self._lm_head.logits(hidden_states)
        if self.shape.logits_soft_cap:
            self._backend.soft_cap(logits, self.shape.logits_soft_cap)
        return logits
