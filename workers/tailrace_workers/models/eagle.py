"""An EAGLE-3 head: one layer that continues the target's hidden states, given each next token."""

import torch
from torch import Tensor

from tailrace_kernels.cache import CacheStep
from tailrace_workers.models.attention import Attention
from tailrace_workers.models.feed_forward import MLP
from tailrace_workers.models.layers import ModelContext, RMSNorm, VocabParallelEmbedding
from tailrace_workers.protocol.config import EagleHead

_LAYER = "layers.0"


class EagleModel:
    """The leader alone has it, whole. Its keys and values are the cache's last layer."""

    def __init__(
        self,
        context: ModelContext,
        head: EagleHead,
        embedding: VocabParallelEmbedding,
        target_ids: Tensor,
        max_tokens: int,
    ) -> None:
        """`target_ids` has the target's id for each token of the head's vocabulary."""
        backend, shape = context.backend, head.shape
        (spec,), hidden = shape.decoder_layers, shape.hidden_size
        assert spec.attention and spec.mlp
        width = len(head.target_layers) * hidden
        self._backend = backend
        self._head = head
        self._embedding = embedding
        self.target_ids = target_ids.to(backend.device)
        self.target_states = torch.zeros(
            max_tokens, width, dtype=backend.activation_dtype, device=backend.device
        )
        """The target's last pass leaves here the inputs of some layers, side by side."""

        self._input_norm = None
        if head.norms_inputs:
            self._input_norm = RMSNorm(context, context.norm_weight("input_norm", width))
            context.uses.norm_widths.append(width)
        self._fc = context.replicated("fc", hidden, width)
        self._embedding_norm = RMSNorm.named(context, f"{_LAYER}.input_layernorm")
        self._hidden_norm = RMSNorm.named(context, f"{_LAYER}.hidden_norm")
        cache_layer = len(context.cache.layers) - 1
        module = f"{_LAYER}.self_attn"
        self._attention = Attention(context, spec.attention, module, cache_layer, 2 * hidden)
        context.uses.concatenations.append((hidden, hidden))
        self._mlp_norm = RMSNorm.named(context, f"{_LAYER}.post_attention_layernorm")
        self._mlp = MLP(context, spec.mlp, _LAYER)
        self._norm = RMSNorm.named(context, "norm")
        self._lm_head = context.replicated("lm_head", shape.vocab_size, hidden)

    def combine_target_states(self, tokens: int) -> Tensor:
        """[tokens, hidden]"""
        states = self.target_states[:tokens]
        return self._fc(self._input_norm(states) if self._input_norm else states)

    def forward(self, hidden_states: Tensor, next_ids: Tensor, step: CacheStep) -> Tensor:
        """The hidden states at the positions of `next_ids`. It overwrites `hidden_states`."""
        normed = self._hidden_norm(hidden_states)
        embeddings = self._embedding_norm(self._embedding.embed(next_ids))
        attended = self._attention(self._backend.concatenate([embeddings, normed]), step)
        residual = normed if self._head.norms_residual else hidden_states
        update = self._mlp(self._mlp_norm(residual, self._attention.out_proj(attended)), residual)
        self._backend.add(residual, update)
        return self._norm(residual) if self._head.norms_output else residual

    def logits(self, hidden_states: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, the head's vocabulary]"""
        return self._lm_head(
            hidden_states if self._head.norms_output else self._norm(hidden_states)
        )
