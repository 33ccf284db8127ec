"""Loads a layer's experts. Every rank has the whole router, and some units of each expert."""

import torch
from torch import Tensor

from tailrace_kernels.experts import Experts, ExpertsShape, ExpertWeights, Routing
from tailrace_workers.models.layers import ModelContext, activation_of
from tailrace_workers.protocol.model_shape import ExpertsSpec


def load_experts(context: ModelContext, spec: ExpertsSpec, layer: str) -> Experts:
    """The result gives this rank's partial sum."""
    read, hidden_size = context.weights.read, context.shape.hidden_size
    router, module = f"{layer}.mlp.gate", f"{layer}.mlp.experts"

    def of_router(name: str | None) -> Tensor | None:
        return read(f"{router}.{name}", spec.count).float() if name else None

    scales = of_router(spec.expert_scales)
    if spec.scale != 1:
        scales = spec.scale * (torch.ones(spec.count) if scales is None else scales)
    gate_up, down = _read_matrices(context, spec, module)
    weights = ExpertWeights(
        router=read(f"{router}.weight", spec.count, hidden_size),
        gate_up=gate_up,
        down=down,
        choice_bias=of_router(spec.choice_bias),
        expert_scales=scales,
    )
    if spec.bias:
        down_bias = read(f"{module}.down_proj_bias", spec.count, hidden_size)
        is_first = context.parallel.shard.tp_rank == 0  # The all-reduce must count it once.
        weights = weights._replace(
            router_bias=of_router("bias"),
            gate_up_bias=_read_gate_up(context, spec, f"{module}.gate_up_proj_bias"),
            down_bias=down_bias if is_first else torch.zeros_like(down_bias),
        )
    routing = Routing(spec.top_k, spec.scoring, spec.renormalize, spec.groups, spec.top_groups)
    activation = activation_of(spec.activation)
    context.uses.experts.append(ExpertsShape.of(weights, routing, activation))
    return context.backend.experts(weights, routing, activation)


def _read_matrices(context: ModelContext, spec: ExpertsSpec, module: str) -> tuple[Tensor, Tensor]:
    """[experts, 2 * units, hidden] and [experts, hidden, units]"""
    weights, hidden_size = context.weights, context.shape.hidden_size
    units = context.units(spec.units)

    def of_each_expert(projection: str) -> list[str]:
        return [f"{module}.{expert}.{projection}.weight" for expert in range(spec.count)]

    if weights.has(f"{module}.0.down_proj.weight"):
        gate = weights.read_stacked(of_each_expert("gate_proj"), units, hidden_size)
        up = weights.read_stacked(of_each_expert("up_proj"), units, hidden_size)
        down = weights.read_stacked(of_each_expert("down_proj"), hidden_size, units)
        return torch.cat([gate, up], dim=1), down
    gate_up = _read_gate_up(context, spec, f"{module}.gate_up_proj", hidden_size)
    if spec.interleaved:
        return gate_up, weights.read(f"{module}.down_proj", spec.count, units, hidden_size).mT
    return gate_up, weights.read(f"{module}.down_proj", spec.count, hidden_size, units)


def _read_gate_up(context: ModelContext, spec: ExpertsSpec, name: str, *inputs: int) -> Tensor:
    """A stacked weight or bias, as [experts, 2 * units, *inputs] with the gates first."""
    read, units = context.weights.read, context.units(spec.units)
    if spec.interleaved:
        pairs = read(name, spec.count, *inputs, units.scaled(2)).movedim(-1, 1)
        return torch.cat([pairs[:, 0::2], pairs[:, 1::2]], dim=1)
    halves = (units.placed(offset, 2 * spec.units) for offset in (0, spec.units))
    return torch.cat([read(name, spec.count, half, *inputs) for half in halves], dim=1)
