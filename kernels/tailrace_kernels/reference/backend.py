"""The `reference` backend."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.backend import (
    LayerNormWeights,
    LogprobsTensors,
    SamplingTensors,
    WholeSequences,
)
from tailrace_kernels.cache import CacheShape, Rope, precise_cache_dtypes
from tailrace_kernels.experts import ExpertWeights, Routing
from tailrace_kernels.linear import NO_EPILOGUE, Activation, Epilogue
from tailrace_kernels.lora import LoraShape
from tailrace_kernels.reference import pointwise
from tailrace_kernels.reference.cache import ReferenceCache
from tailrace_kernels.reference.experts import ReferenceExperts
from tailrace_kernels.reference.linear import ReferenceLinear
from tailrace_kernels.reference.lora import ReferenceLora
from tailrace_kernels.weight import LinearWeight


class ReferenceBackend:
    name = "reference"
    arithmetic = "reference"
    is_asynchronous = False
    batch_invariant = False

    gate = staticmethod(pointwise.gate)
    rms_norm = staticmethod(pointwise.rms_norm)

    def __init__(
        self,
        device: torch.device,
        weight_dtype: torch.dtype,
        has_experts: bool = False,
        fp8_cache: bool = False,
    ) -> None:
        self.device = device
        self.activation_dtype = self.product_dtype = torch.float32
        self.cache_dtypes = precise_cache_dtypes(weight_dtype, has_experts)
        if fp8_cache:
            fp8 = torch.float8_e4m3fn
            self.cache_dtypes = self.cache_dtypes._replace(keys=fp8, values=fp8)
        self._weight_dtype = weight_dtype

    def linear(self, weight: LinearWeight, epilogue: Epilogue = NO_EPILOGUE) -> ReferenceLinear:
        if isinstance(weight, Tensor):
            weight = weight.to(dtype=self._weight_dtype)
        return ReferenceLinear(
            weight.to(self.device, copy=True),
            epilogue.copied_to(self.device, self.activation_dtype),
        )

    def experts(
        self, weights: ExpertWeights, routing: Routing, activation: Activation
    ) -> ReferenceExperts:
        return ReferenceExperts(weights, routing, activation, self.linear, self.device)

    def kv_cache(
        self, shape: CacheShape, blocks: Sequence[int], ropes: Sequence[Rope]
    ) -> ReferenceCache:
        return ReferenceCache(shape, blocks, ropes, self.cache_dtypes, self.device)

    def lora(self, shape: LoraShape) -> ReferenceLora:
        return ReferenceLora(shape)

    def add_bias(self, rows: Tensor, bias: Tensor) -> None:
        rows += bias

    def add(self, rows: Tensor, update: Tensor) -> None:
        rows += update

    def copy(self, rows: Tensor, out: Tensor) -> None:
        out.copy_(rows)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def scale(self, rows: Tensor, factor: float) -> None:
        rows *= factor

    def soft_cap(self, rows: Tensor, cap: float) -> None:
        rows.copy_(cap * torch.tanh(rows / cap))

    def add_rms_norm(self, residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual += update
        return pointwise.rms_norm(residual, weight, eps)

    def add_layer_norm(self, rows: Tensor, update: Tensor, norm: LayerNormWeights) -> Tensor:
        return functional.layer_norm(
            rows + update, rows.shape[1:], norm.weight, norm.bias, norm.eps
        )

    def gelu(self, rows: Tensor) -> None:
        rows.copy_(functional.gelu(rows))

    def attend_whole(self, qkv: Tensor, sequences: WholeSequences, heads: int) -> Tensor:
        outputs = []
        for rows in torch.split(qkv, sequences.starts.diff().tolist()):
            queries, keys, values = rows.reshape(len(rows), 3, heads, -1).permute(1, 2, 0, 3)
            scores = queries @ keys.mT / queries.shape[-1] ** 0.5
            outputs.append((scores.softmax(-1) @ values).transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def sample(self, logits: Tensor, params: SamplingTensors) -> Tensor:
        row_max, greedy = logits.max(-1, keepdim=True)
        if not params.temperature.any():
            return greedy[:, 0]
        temperature = params.temperature[:, None]
        top_k = params.top_k[:, None]
        probs = ((logits - row_max) / temperature.where(temperature > 0, 1)).exp()
        probs *= probs >= params.min_p[:, None]

        sorted_logits, order = logits.sort(descending=True)
        last = logits.shape[1] - 1
        probs *= logits >= sorted_logits.gather(1, (top_k.long() - 1).where(top_k > 0, last))
        cumulative = probs.gather(1, order).double().cumsum(-1)
        last_kept = (cumulative < params.top_p[:, None] * cumulative[:, -1:]).sum(-1, keepdim=True)
        probs *= logits >= sorted_logits.gather(1, last_kept)

        cumulative = probs.double().cumsum(-1)
        sampled = (cumulative <= params.uniform[:, None] * cumulative[:, -1:]).sum(-1, keepdim=True)
        return sampled.where(temperature > 0, greedy)[:, 0]

    def compute_logprobs(self, logits: Tensor, ids: Tensor, count: int) -> LogprobsTensors:
        logprobs = logits.log_softmax(-1)
        token_logits = logits.gather(1, ids[:, None])
        all_ids = torch.arange(logits.shape[1]).to(ids.device)
        wins_ties = all_ids < ids[:, None]
        ranks = torch.where(wins_ties, logits >= token_logits, logits > token_logits).sum(-1) + 1
        # `topk` breaks ties at will, so sort all tokens that are as likely as its last.
        last = logits.topk(max(count, 1)).values[:, -1:]
        tied = max(int((logits >= last).sum(-1).max()), count)
        candidates = logits.topk(tied).indices.sort().values
        order = logits.gather(1, candidates).argsort(descending=True, stable=True)
        top_ids = candidates.gather(1, order[:, :count])
        chosen = logprobs.gather(1, ids[:, None])[:, 0]
        return LogprobsTensors(
            logprobs=chosen, ranks=ranks, top_ids=top_ids, top_logprobs=logprobs.gather(1, top_ids)
        )
