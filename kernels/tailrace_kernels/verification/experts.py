"""A mixture of experts, with its routing."""

from collections.abc import Sequence

import torch

from tailrace_kernels.backend import Backend, TiledBackend
from tailrace_kernels.experts import Experts, ExpertsShape, ExpertWeights
from tailrace_kernels.verification.verifier import Verifier, assert_close, shortened
from tailrace_kernels.weight import WeightFormat


def check_experts(
    verifier: Verifier, shape: ExpertsShape, tokens: int = 23, width: int = 48
) -> None:
    """Every kernel that such a layer can run, on about `width` of its units and hidden size."""
    full = _random_weights(verifier, shape, width)
    rows = verifier.random(tokens, full.router.shape[1])
    # The logits are exact in any type and order, so that rounding cannot change a choice.
    router_rows = verifier.random(*rows.shape).round()
    # sigmoid(x) + sigmoid(-x) is 1 for any x, so only rounding would rank two such groups.
    full.router[:, 0], router_rows[:, 0] = 1 / 64, 1
    rows[-1] = router_rows[-1] = torch.nan  # As padding may be.
    formats = filter(None, (shape.gate_up_format, shape.down_format))
    may_round = rows.is_cuda and any(each.allows_fp8_inputs for each in formats)
    precision = torch.float8_e4m3fn if may_round else verifier.backend.product_dtype
    for weights in (ExpertWeights(full.router, full.gate_up, full.down), full):
        variants = _variants(verifier.backend, shape, weights)
        outs = [variant(rows, router_rows)[:-1].clone() for variant in variants]
        singles = [variant(rows[1:2], router_rows[1:2]).clone() for variant in variants]
        if not verifier.use_reference:
            continue
        reference = verifier.reference.experts(weights, shape.routing, shape.activation)
        expected = reference(rows[:-1].float(), router_rows[:-1].float())
        for out, single in zip(outs, singles, strict=True):
            verifier.compare(out, expected, precision)
            verifier.compare(single, expected[1:2], precision)
            if verifier.backend.batch_invariant:
                assert_close(out, outs[0])
                assert_close(single, outs[0][1:2])


def _random_weights(verifier: Verifier, shape: ExpertsShape, width: int) -> ExpertWeights:
    experts = shape.experts
    hidden = _shortened_inputs(shape.hidden, width, shape.gate_up_format)
    units = _shortened_inputs(shape.units, width, shape.down_format)
    return ExpertWeights(
        router=verifier.random_weight(experts, hidden),
        gate_up=verifier.random_matrix(shape.gate_up_format, experts, 2 * units, hidden),
        down=verifier.random_matrix(shape.down_format, experts, hidden, units),
        router_bias=(verifier.random(experts) * 4).round() / 8,
        choice_bias=verifier.random(experts) / 16,
        expert_scales=1 + verifier.random(experts) / 4,
        gate_up_bias=verifier.random(experts, 2 * units),
        down_bias=verifier.random(experts, hidden),
    )


def _shortened_inputs(inputs: int, about: int, weight_format: WeightFormat | None) -> int:
    if weight_format is None or weight_format.group_size is None:
        return shortened(inputs, about)
    return min(inputs, about + -about % weight_format.group_size)


def _variants(backend: Backend, shape: ExpertsShape, weights: ExpertWeights) -> Sequence[Experts]:
    if isinstance(backend, TiledBackend):
        return backend.experts_variants(shape, weights)
    return [backend.experts(weights, shape.routing, shape.activation)]
