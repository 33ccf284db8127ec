"""A mixture of experts, as a loop over them."""

from collections.abc import Callable

import torch
from torch import Tensor

from tailrace_kernels.experts import ExpertWeights, Routing
from tailrace_kernels.linear import Activation, Epilogue, Linear
from tailrace_kernels.weight import LinearWeight


class ReferenceExperts:
    def __init__(
        self,
        weights: ExpertWeights,
        routing: Routing,
        activation: Activation,
        linear: Callable[[LinearWeight, Epilogue], Linear],
        device: torch.device,
    ) -> None:
        def vector(given: Tensor | None, default: float) -> Tensor:
            values = torch.full([len(weights.router)], default) if given is None else given
            return values.to(device, torch.float32, copy=True)

        def bias(biases: Tensor | None, expert: int) -> Tensor | None:
            return None if biases is None else biases[expert]

        self._routing = routing
        self._router = linear(weights.router, Epilogue(weights.router_bias))
        self._choice_bias = vector(weights.choice_bias, 0.0)
        self._expert_scales = vector(weights.expert_scales, 1.0)
        self._gate_ups = [
            linear(
                weights.gate_up[expert], Epilogue(bias(weights.gate_up_bias, expert), activation)
            )
            for expert in range(len(weights.router))
        ]
        self._downs = [
            linear(weights.down[expert], Epilogue(bias(weights.down_bias, expert)))
            for expert in range(len(weights.router))
        ]

    def __call__(self, rows: Tensor, router_rows: Tensor) -> Tensor:
        chosen, shares = self._route(self._router(router_rows))
        out = torch.zeros_like(rows)
        for expert in torch.unique(chosen).tolist():
            tokens, choices = torch.where(chosen == expert)
            update = self._downs[expert](self._gate_ups[expert](rows[tokens]))
            out[tokens] += shares[tokens, choices, None] * update
        return out

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, experts] -> the chosen experts and their weights, each [tokens, top_k]"""
        routing = self._routing
        scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
        ranked_by = scores + self._choice_bias
        if routing.groups > 1:
            grouped = ranked_by.view(len(logits), routing.groups, -1)
            left_out = _by_rank(grouped.topk(2).values.sum(-1))[:, routing.top_groups :]
            grouped[torch.arange(len(logits), device=logits.device)[:, None], left_out] = -torch.inf
        chosen = _by_rank(ranked_by)[:, : routing.top_k]
        shares = scores.gather(1, chosen)
        if routing.renormalize:
            shares /= shares.sum(-1, keepdim=True) + 1e-20  # Every sigmoid may have underflowed.
        return chosen, shares * self._expert_scales[chosen]


def _by_rank(values: Tensor) -> Tensor:
    return values.argsort(descending=True, stable=True)
