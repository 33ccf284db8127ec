"""Loads a layer's experts. Every rank has the whole router, and some units of each expert."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from tailrace_kernels.experts import Experts, ExpertsShape, ExpertWeights, Routing
from tailrace_kernels.weight import LinearWeight, concatenate_rows, format_of
from tailrace_workers.models.layers import ModelContext, activation_of
from tailrace_workers.models.weights import ShardedAxis
from tailrace_workers.protocol.config import StartupError
from tailrace_workers.protocol.model_shape import ExpertsSpec

_Rows = TypeVar("_Rows", Tensor, LinearWeight)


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
        gate_up_bias, down_bias = _read_biases(context, spec, module)
        is_first = context.parallel.shard.tp_rank == 0  # The all-reduce must count it once.
        weights = weights._replace(
            router_bias=of_router("bias"),
            gate_up_bias=gate_up_bias,
            down_bias=down_bias if is_first else torch.zeros_like(down_bias),
        )
    routing = Routing(spec.top_k, spec.scoring, spec.renormalize, spec.groups, spec.top_groups)
    activation = activation_of(spec.activation)
    context.uses.experts.append(ExpertsShape.of(weights, routing, activation))
    return context.backend.experts(weights, routing, activation)


def _read_matrices(
    context: ModelContext, spec: ExpertsSpec, module: str
) -> tuple[LinearWeight, LinearWeight]:
    """[experts, 2 * units, hidden] with the gates first, and [experts, hidden, units]"""
    weights, hidden_size = context.weights, context.shape.hidden_size
    units = context.units(spec.units)
    if _are_apart(context, module):

        def read_each(projection: str, *axes: int | ShardedAxis) -> LinearWeight:
            names = [f"{module}.{expert}.{projection}.weight" for expert in range(spec.count)]
            return weights.read_stacked(names, *axes)

        halves = [read_each(name, units, hidden_size) for name in ("gate_proj", "up_proj")]
        if format_of(halves[0]) != format_of(halves[1]):
            raise StartupError(
                f"in {module}, gate_proj and up_proj are quantised differently, which is not "
                "supported"
            )
        gate_up = concatenate_rows(halves)
        halves.clear()
        return gate_up, read_each("down_proj", hidden_size, units)

    def read(name: str, *axes: int | ShardedAxis) -> LinearWeight:
        name = f"{module}.{name}"
        return weights.read_matrix(name, spec.count, *axes, transposed=spec.interleaved)

    gate_up = concatenate_rows(
        _read_halves(spec, units, lambda rows: read("gate_up_proj", rows, hidden_size))
    )
    return gate_up, read("down_proj", hidden_size, units)


def _read_biases(context: ModelContext, spec: ExpertsSpec, module: str) -> tuple[Tensor, Tensor]:
    """[experts, 2 * units] with the gates first, and [experts, hidden]"""
    read, hidden_size = context.weights.read, context.shape.hidden_size
    units = context.units(spec.units)
    if _are_apart(context, module):

        def read_each(projection: str, rows: int | ShardedAxis) -> Tensor:
            names = (f"{module}.{expert}.{projection}.bias" for expert in range(spec.count))
            return torch.stack([read(name, rows) for name in names])

        halves = [read_each("gate_proj", units), read_each("up_proj", units)]
        return torch.cat(halves, dim=1), read_each("down_proj", hidden_size)
    halves = _read_halves(spec, units, partial(read, f"{module}.gate_up_proj_bias", spec.count))
    return torch.cat(halves, dim=1), read(f"{module}.down_proj_bias", spec.count, hidden_size)


def _are_apart(context: ModelContext, module: str) -> bool:
    return context.weights.has(f"{module}.0.down_proj.weight")


def _read_halves(
    spec: ExpertsSpec, units: ShardedAxis, read_rows: Callable[[ShardedAxis], _Rows]
) -> list[_Rows]:
    """The gates and the values of a stacked weight or bias, whose second axis has both."""
    if spec.interleaved:
        pairs = read_rows(units.scaled(2))
        return [pairs[:, 0::2], pairs[:, 1::2]]
    return [read_rows(units.placed(offset, 2 * spec.units)) for offset in (0, spec.units)]
