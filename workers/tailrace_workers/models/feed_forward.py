"""The second half of a layer: an MLP, experts, or both."""

from typing import Protocol

from torch import Tensor

from tailrace_kernels.linear import SIGMOID, Epilogue
from tailrace_workers.models.experts import load_experts
from tailrace_workers.models.layers import (
    ColumnParallelLinear,
    ModelContext,
    RMSNorm,
    RowParallelLinear,
    activation_of,
)
from tailrace_workers.protocol.model_shape import (
    BranchNorms,
    DecoderLayerSpec,
    ExpertsSpec,
    MlpSpec,
)


class FeedForward(Protocol):
    def __call__(self, hidden_states: Tensor, residual: Tensor) -> Tensor:
        """`hidden_states` is the norm of `residual`. All three are [tokens, hidden]."""


def load_feed_forward(context: ModelContext, spec: DecoderLayerSpec, layer: str) -> FeedForward:
    if spec.experts is None:
        assert spec.mlp, "a layer needs an MLP or experts"
        return MLP(context, spec.mlp, layer)
    if spec.mlp and spec.norms.branches:
        return NormedBranches(context, spec.mlp, spec.experts, spec.norms.branches, layer)
    return Mixture(context, spec.experts, spec.mlp, layer)


class MLP:
    def __init__(self, context: ModelContext, spec: MlpSpec, layer: str) -> None:
        module, units = f"{layer}.{spec.module}", context.units(spec.units)
        gate_up = [(spec.gate, units), (spec.up, units)]
        activation = activation_of(spec.activation)
        self._gate_up_proj = ColumnParallelLinear(context, module, gate_up, spec.bias, activation)
        self._down_proj = RowParallelLinear(context, f"{module}.down_proj", units, spec.bias)

    def __call__(self, hidden_states: Tensor, residual: Tensor) -> Tensor:
        return self._down_proj(self._gate_up_proj(hidden_states))

    def partial_sum(self, hidden_states: Tensor) -> Tensor:
        """This rank's part of the output, for an MLP without biases."""
        return self._down_proj.partial_sum(self._gate_up_proj(hidden_states))


class Mixture:
    """Routed experts, and perhaps a shared one. One all-reduce serves both."""

    def __init__(
        self, context: ModelContext, spec: ExpertsSpec, shared: MlpSpec | None, layer: str
    ) -> None:
        assert not (shared and shared.bias), "a shared expert cannot have biases"
        hidden_size = context.shape.hidden_size
        self._backend = context.backend
        self._parallel = context.parallel
        self._experts = load_experts(context, spec, layer)
        self._shared = MLP(context, shared, layer) if shared else None
        self._shared_gate = None
        if shared and shared.output_gate:
            module = f"{layer}.{shared.output_gate}"
            linear = context.linear(
                context.weights.read(f"{module}.weight", 1, hidden_size), Epilogue()
            )
            self._shared_gate = context.adapted(linear, module, range(1), range(hidden_size))
            context.uses.gates.append((hidden_size, SIGMOID))

    def __call__(self, hidden_states: Tensor, residual: Tensor) -> Tensor:
        output = self._experts(hidden_states, hidden_states)
        if self._shared:
            shared = self._shared.partial_sum(hidden_states)
            if self._shared_gate:
                shared = self._backend.gate(self._shared_gate(hidden_states), shared, SIGMOID)
            self._backend.add(output, shared)
        return self._parallel.all_reduce(output)


class NormedBranches:
    """The sum of an MLP and of experts, each between norms of its own."""

    def __init__(
        self,
        context: ModelContext,
        mlp: MlpSpec,
        experts: ExpertsSpec,
        norms: BranchNorms,
        layer: str,
    ) -> None:
        hidden_size = context.shape.hidden_size
        self._backend = context.backend
        self._parallel = context.parallel
        self._mlp = MLP(context, mlp, layer)
        self._experts = load_experts(context, experts, layer)
        self._after_mlp = RMSNorm.named(context, f"{layer}.{norms.after_mlp}")
        self._before_experts = RMSNorm.named(context, f"{layer}.{norms.before_experts}")
        self._after_experts = RMSNorm.named(context, f"{layer}.{norms.after_experts}")
        weight = context.weights.read(f"{layer}.{norms.router_weight}", hidden_size)
        self._before_router = RMSNorm(context, context.as_float32(weight) * hidden_size**-0.5)

    def __call__(self, hidden_states: Tensor, residual: Tensor) -> Tensor:
        output = self._after_mlp(self._mlp(hidden_states, residual))
        routed = self._experts(self._before_experts(residual), self._before_router(residual))
        self._backend.add(output, self._after_experts(self._parallel.all_reduce(routed)))
        return output
