"""A mixture of experts: routing, two grouped matmuls, and the sum of each token's experts.

Launches depend only on the number of tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tailrace_kernels.experts import ExpertsShape, ExpertWeights
from tailrace_kernels.gpu import matmul_tilings, quantized_tilings
from tailrace_kernels.gpu.card import Card
from tailrace_kernels.gpu.compiler import ceil_div, kernel, next_power_of_2
from tailrace_kernels.gpu.grouped_matmul import GroupedLinear
from tailrace_kernels.gpu.matmul_tilings import BUCKETS, MatmulCase, MatmulTiling
from tailrace_kernels.gpu.packing import pack
from tailrace_kernels.gpu.quantized_tilings import QuantizedCase
from tailrace_kernels.gpu.routing import Router
from tailrace_kernels.gpu.tilings import Key, Tilings
from tailrace_kernels.linear import Epilogue, LinearShape
from tailrace_kernels.weight import LinearWeight, QuantizedWeight

_SUM_TILE = 512


class ExpertsCase(NamedTuple):
    """All that the tiling of one of the two matmuls is chosen by."""

    shape: ExpertsShape
    is_down: bool
    dtype: torch.dtype
    tokens: int  # One of `BUCKETS`.
    card: Card

    @property
    def key(self) -> Key:
        shape, dtype = self.shape, str(self.dtype).removeprefix("torch.")
        sizes = shape.experts, shape.routing.top_k, shape.hidden, shape.units
        layout = [self.quantized.layout.name] if self.quantized else []
        return dtype, *sizes, "down" if self.is_down else "gate_up", self.tokens, *layout

    @property
    def one_expert(self) -> MatmulCase:
        """With twice the mean of tokens, since each further tile reads the weight again."""
        shape = self.shape
        busy = ceil_div(2 * self.tokens * shape.routing.top_k, shape.experts)
        tokens = min(next_power_of_2(busy, at_least=BUCKETS[0]), self.tokens)
        linear = LinearShape(shape.units, shape.hidden, shape.activation, shape.gate_up_format)
        if self.is_down:
            linear = LinearShape(shape.hidden, shape.units, None, shape.down_format)
        return MatmulCase(linear, self.dtype, tokens, batch_invariant=True)

    @property
    def quantized(self) -> QuantizedCase | None:
        if self.one_expert.shape.format is None:
            return None
        return QuantizedCase(self.one_expert, self.card._replace(num_sms=1), may_split=False)


class ExpertsTiling(NamedTuple):
    gate_up: MatmulTiling
    down: MatmulTiling


def default_tiling(case: ExpertsCase) -> MatmulTiling:
    """The experts together fill the GPU, so one of them need not."""
    if case.quantized:
        return quantized_tilings.default_tiling(case.quantized)
    if case.one_expert.tokens <= 32 and case.one_expert.suits_large_tiles:
        return matmul_tilings.pipelined(
            case.one_expert, case.one_expert.tokens, block_n=64, block_k=64
        )
    return matmul_tilings.default_tiling(case.one_expert, num_sms=1)


def candidate_tilings(case: ExpertsCase) -> list[MatmulTiling]:
    """The default first."""
    if case.quantized:
        return quantized_tilings.candidate_tilings(case.quantized)
    others = matmul_tilings.candidate_tilings(case.one_expert, 1, case.card.shared_bytes)
    return list(dict.fromkeys([default_tiling(case), *others]))


def choose_tilings(
    shape: ExpertsShape, dtype: torch.dtype, card: Card, table: Tilings
) -> list[ExpertsTiling]:
    """One for each of `BUCKETS`."""

    def choose(is_down: bool, tokens: int) -> MatmulTiling:
        case = ExpertsCase(shape, is_down, dtype, tokens, card)
        return table.choose("experts", case.key, default_tiling(case))

    return [ExpertsTiling(choose(False, tokens), choose(True, tokens)) for tokens in BUCKETS]


class GroupedExperts(NamedTuple):
    router: Router
    gate_up: GroupedLinear
    down: GroupedLinear
    tilings: Sequence[ExpertsTiling]
    """By bucket."""

    @classmethod
    def copy_of(
        cls,
        weights: ExpertWeights,
        shape: ExpertsShape,
        device: torch.device,
        dtype: torch.dtype,
        card: Card,
        table: Tilings,
    ) -> "GroupedExperts":
        """With the tilings of `shape`, even if the weights are smaller."""

        def copy(tensor: Tensor) -> Tensor:
            return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor)

        def grouped(weight: LinearWeight, epilogue: Epilogue) -> GroupedLinear:
            if epilogue.bias is not None:
                epilogue = epilogue._replace(bias=copy(epilogue.bias))
            if not isinstance(weight, QuantizedWeight):
                return GroupedLinear(copy(weight), epilogue)
            one_expert = LinearShape.of(weight[0], epilogue)
            return GroupedLinear(pack(weight, one_expert, dtype, device, card), epilogue)

        return cls(
            router=Router(weights, shape.routing, device, dtype),
            gate_up=grouped(weights.gate_up, Epilogue(weights.gate_up_bias, shape.activation)),
            down=grouped(weights.down, Epilogue(weights.down_bias)),
            tilings=choose_tilings(shape, dtype, card, table),
        )

    def __call__(self, rows: Tensor, router_rows: Tensor) -> Tensor:
        tokens, hidden = rows.shape
        out = rows.new_empty(tokens, hidden)
        if not tokens:
            return out
        tiling = matmul_tilings.for_batch(self.tilings, tokens)
        assignment = self.router(router_rows)
        units = self.gate_up(rows, assignment, tiling.gate_up)
        _sum_experts[(tokens, ceil_div(hidden, _SUM_TILE))](
            updates=self.down(units, assignment, tiling.down),
            shares=assignment.shares,
            out=out,
            hidden=hidden,
            TOP_K=assignment.shares.shape[1],
            TILE=_SUM_TILE,
            num_warps=2,
        )
        return out


@kernel()
def _sum_experts(
    updates: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    hidden: int,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Some columns of one token, from its first choice to its last. `updates` is by pair."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        update = tl.load(updates + pair * hidden + columns, columns < hidden, 0.0)
        total += update.to(tl.float32) * tl.load(shares + pair)
    tl.store(out + token * hidden + columns, total.to(out.dtype.element_ty), columns < hidden)
