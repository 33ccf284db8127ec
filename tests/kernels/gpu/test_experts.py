"""Routing and the grouped matmuls: on a GPU if there is one, else interpreted."""

import pytest
import torch

from support.checkpoints import DEVICE
from tailrace_kernels.experts import ExpertsShape, ExpertWeights, Routing
from tailrace_kernels.gpu import experts, routing
from tailrace_kernels.gpu.backend import TritonBackend
from tailrace_kernels.gpu.card import Card
from tailrace_kernels.gpu.experts import ExpertsCase, ExpertsTiling
from tailrace_kernels.gpu.grouped_matmul import GroupedLinear
from tailrace_kernels.gpu.matmul_tilings import BUCKETS, MatmulTiling
from tailrace_kernels.gpu.routing import Router
from tailrace_kernels.gpu.tilings import Tilings
from tailrace_kernels.linear import GELU_TANH, SILU, Activation
from tailrace_kernels.verification.experts import check_experts
from tailrace_kernels.verification.verifier import Verifier

# The interpreter computes with NumPy, which warns of the NaN in padding.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

F16, F32 = torch.float16, torch.float32  # The interpreter's `tl.dot` gives garbage in bfloat16.
GROUPED = Routing(2, "sigmoid", groups=3, top_groups=2)
QWEN3_30B = ExpertsShape(128, 2048, 768, Routing(8), SILU)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (ExpertsShape(3, 48, 32, Routing(2), Activation("clamped_silu", 1.7, 1.0)), F16),
        (ExpertsShape(9, 21, 5, GROUPED, SILU), F32),
        (ExpertsShape(2, 16, 1, Routing(1, renormalize=False), GELU_TANH), F32),
    ],
)
def test_every_default_tiling_matches_the_reference_with_the_same_bits(shape, dtype):
    check_experts(Verifier(TritonBackend(DEVICE, dtype, batch_invariant=True)), shape, tokens=5)


def random_weights(verifier, count, hidden, units):
    sizes = (count, hidden), (count, 2 * units, hidden), (count, hidden, units)
    return ExpertWeights(*(verifier.random_weight(*size) for size in sizes))


def test_experts_with_many_tiles_or_none_give_a_token_the_bits_that_it_has_alone(monkeypatch):
    """Two groups of tiles, two tiles of outputs, and three splits of the router's inputs."""
    monkeypatch.setattr(routing, "_SPLIT_INPUTS", 32)
    verifier = Verifier(TritonBackend(DEVICE, F32))
    weights = random_weights(verifier, 5, 70, 20)
    bias = torch.tensor([0.0, -99, 99, 0, 0], device=DEVICE)
    weights = weights._replace(router_bias=bias, down=weights.down.mT.contiguous().mT)
    operands = weights, Routing(2, "sigmoid"), SILU
    small = MatmulTiling(16, 64, 32, 4, 2)
    ours = verifier.backend.experts(*operands)._replace(tilings=[ExpertsTiling(small, small)])
    rows = verifier.random(66, 70)
    whole = ours(rows, rows)
    verifier.compare(whole, verifier.reference.experts(*operands)(rows, rows))
    for part in (slice(65, None), slice(1, 6, 2), slice(0)):
        assert torch.equal(ours(rows[part], rows[part]), whole[part])


def chosen(logits, rule, **vectors):
    """Each token's experts, in order, as the lists of pairs give them."""
    logits = torch.tensor(logits, dtype=F32, device=DEVICE)
    identity, unused = torch.eye(logits.shape[1]), torch.empty(0)
    router = Router(ExpertWeights(identity, unused, unused, **vectors), rule, DEVICE, F32)
    counts, pairs, _ = router(logits)
    expert_of = {
        pair: expert
        for expert, count in enumerate(counts.tolist())
        for pair in pairs[expert, :count].tolist()
    }
    assert sorted(expert_of) == list(range(len(logits) * rule.top_k)) == list(range(counts.sum()))
    return (
        torch.tensor([expert_of[pair] for pair in sorted(expert_of)]).view(-1, rule.top_k).tolist()
    )


def test_ties_go_to_the_lower_id_among_experts_and_among_groups():
    assert chosen([[0, 1, 0, 1, 2], [0] * 5], Routing(3)) == [[4, 1, 3], [0, 1, 2]]
    assert chosen([[0] * 70 + [1]], Routing(2)) == [[70, 0]]
    # The best expert of all is in the worst group.
    logits = [[9, -9, 1, 1, 2, 1], [0, 1, 1, 0, 1, 0]]
    assert chosen(logits, GROUPED) == [[4, 2], [1, 2]]


@pytest.mark.parametrize("rule", [Routing(6), GROUPED._replace(top_k=4)])
def test_a_token_of_nan_or_infinity_still_chooses_different_experts(rule):
    for own in chosen([[torch.nan] * 6, [torch.inf] * 6, [-torch.inf] * 6], rule):
        assert len(set(own)) == rule.top_k


def test_more_choices_than_experts_are_refused():
    with pytest.raises(ValueError, match="cannot choose 3 of 2 experts"):
        chosen([[0, 0]], Routing(3))


def test_past_two_billion_elements():
    """Only the last expert's part of the 4 GiB is touched, so on a CPU the rest takes no memory."""
    count, outputs, inputs = 2**14 + 1, 64, 2048
    verifier = Verifier(TritonBackend(DEVICE, F16))
    weight = torch.empty(count, outputs, inputs, dtype=F16, device=DEVICE)
    weight[-1], rows = verifier.random_weight(outputs, inputs), verifier.random(1, inputs)
    counts = torch.zeros(count, dtype=torch.int32, device=DEVICE)
    assignment = routing.Assignment(counts, torch.zeros_like(counts)[:, None], torch.ones(1, 1))
    counts[-1] = 1
    linear = GroupedLinear(weight)
    out = linear(rows, assignment, MatmulTiling(16, 64, 256, 4, 2))
    verifier.compare(out, rows.float() @ weight[-1].float().T)


def test_tiles_grow_with_an_experts_tokens_unless_a_table_has_others():
    card = Card(num_sms=132, capability=90, shared_bytes=227 * 1024)
    defaults = experts.choose_tilings(QWEN3_30B, F16, card, Tilings())
    assert [each.gate_up.block_m for each in defaults] == [16, 16, 16, 16, 32, 64, 128, 128]
    case = ExpertsCase(QWEN3_30B, is_down=True, dtype=F16, tokens=BUCKETS[0], card=card)
    default, other, *_ = experts.candidate_tilings(case)
    table = Tilings({("experts", case.key): other._asdict()})
    first, *rest = experts.choose_tilings(QWEN3_30B, F16, card, table)
    assert (defaults[0].down, first.down) == (default, other)
    assert (first.gate_up, rest) == (defaults[0].gate_up, defaults[1:])
