"""bfloat16 arithmetic against the reference, and its bits in any batch."""

import random

import pytest
import torch

from support.arithmetic import each_bfloat16_arithmetic
from tailrace_kernels.cache import AttentionShape, CacheShape, Rope
from tailrace_kernels.cpu.backend import CpuBackend
from tailrace_kernels.cpu.intrinsics.target import thread_count
from tailrace_kernels.experts import ExpertsShape, Routing
from tailrace_kernels.linear import SILU, Epilogue
from tailrace_kernels.verification.attention import (
    LONG_STEPS,
    AttentionUse,
    check_attention,
    check_attention_invariance,
)
from tailrace_kernels.verification.batches import batch_of
from tailrace_kernels.verification.experts import check_experts
from tailrace_kernels.verification.verifier import Verifier
from tailrace_kernels.weight import WeightFormat

pytestmark = each_bfloat16_arithmetic

FORMATS = {
    "floats": None,
    "awq": WeightFormat("int4", 16, torch.float16, has_zeros=True),
    "nvfp4": WeightFormat("fp4", 16, torch.float8_e4m3fn, has_row_scales=True),
    "int8": WeightFormat("int8", None),
}
every_format = pytest.mark.parametrize("weight_format", FORMATS.values(), ids=FORMATS)


@pytest.fixture
def verifier(arithmetic):
    backend = CpuBackend(torch.bfloat16, thread_count(), arithmetic=arithmetic, caches_pairs=True)
    return Verifier(backend)


@every_format
@pytest.mark.parametrize(
    ("outputs", "inputs", "group_size"), [(1, 1, None), (203, 531, None), (70, 1104, 48)]
)
def test_matmul_matches_and_does_not_depend_on_the_batch(
    verifier, weight_format, outputs, inputs, group_size
):
    weight_format = weight_format and weight_format._replace(group_size=group_size)
    weight = verifier.random_matrix(weight_format, outputs, inputs)
    linear, rows = verifier.backend.linear(weight), verifier.random(300, inputs)
    out, exact = linear(rows), rows.bfloat16().float() @ weight.float().T
    tolerance = 0.01 * exact.abs().max() if weight_format else 1e-4  # Their weights are rounded.
    torch.testing.assert_close(out, exact, atol=tolerance, rtol=0)
    for count in (1, 2, 9, 16, 17, 33, 65):
        assert torch.equal(linear(rows[5 : 5 + count]), out[5 : 5 + count])
    if weight_format is None:
        assert torch.equal(linear.lookup(torch.arange(outputs)), weight)


def test_weights_that_bfloat16_holds_are_widened_exactly(verifier):
    weight = verifier.random_matrix(FORMATS["int8"], 64, 256)
    weight.scales.fill_(2.0**-7)
    assert torch.equal(verifier.backend.linear(weight)(torch.eye(256)).T, weight.float())


@every_format
def test_an_epilogue_has_the_bits_of_its_steps_apart(verifier, weight_format):
    backend, weight = verifier.backend, verifier.random_matrix(weight_format, 2 * 173, 96)
    rows, bias = verifier.random(40, 96), verifier.random(2 * 173)
    apart = backend.gate(*backend.linear(weight, Epilogue(bias))(rows).chunk(2, dim=1), SILU)
    assert torch.equal(backend.linear(weight, Epilogue(bias, SILU))(rows), apart)


@every_format
def test_experts_match(verifier, weight_format):
    shape = ExpertsShape(4, 80, 112, Routing(2), SILU, weight_format, weight_format)
    check_experts(verifier, shape, tokens=200, width=112)


@pytest.mark.parametrize(
    "use",
    [
        AttentionUse(AttentionShape(9, 3, 64)),
        AttentionUse(AttentionShape(5, 1, 96, window=37), 32, rotary_size=20, has_sinks=True),
        AttentionUse(AttentionShape(2, 2, 32, kv_source=0), normed_heads=2, has_query_scales=True),
    ],
    ids=["plain", "window", "shared"],
)
def test_attention_matches_and_does_not_depend_on_the_batch(verifier, use):
    check_attention(verifier, use, padding=2)
    check_attention(verifier, use, LONG_STEPS)
    check_attention_invariance(verifier, use, length=300, decodes=40)


@pytest.mark.parametrize("seed", range(6))
def test_reading_shared_blocks_once_changes_no_bit(verifier, seed):
    rng = random.Random(seed)
    block, group = rng.choice([16, 32]), rng.choice([1, 3, 8])
    layer = AttentionShape(2 * group, 2, 64, window=rng.choice([None, 200]))
    cache = verifier.backend.kv_cache(
        CacheShape((layer,), block, 320), [600], [Rope(torch.rand(320, 64))]
    )

    def attend(starts, counts, tables, qkv):
        return cache.begin_step(batch_of(starts, counts, tables)).attend(0, qkv.clone())

    blocks, width = 320 // block, (2 * group + 4) * 64
    tables = torch.arange(25 * blocks).int().view(25, blocks)
    for table in tables:
        attend([0], [320], table[None], torch.randn(320, width))
    for table in tables[2:]:
        shared = rng.choice([0, 64, 96, 256, 256, 256]) // block
        table[:shared] = tables[int(rng.random() < 0.1), :shared]
    starts, counts = rng.choices(range(256, 310), k=25), rng.choices([1, 1, 1, 4], k=25)
    rows = [torch.randn(count, width) for count in counts]
    alone = [attend([starts[n]], [counts[n]], tables[n, None], rows[n]) for n in range(25)]
    assert torch.equal(attend(starts, counts, tables, torch.cat(rows)), torch.cat(alone))


def test_threads_that_cache_the_halves_of_one_pair_keep_both(verifier):
    layer = AttentionShape(16, 16, 128)
    cache = verifier.backend.kv_cache(
        CacheShape((layer,), 16, 16), [1], [Rope(torch.rand(16, 128))]
    )
    table = torch.zeros(1, 1, dtype=torch.int32)

    def attend(start, qkv):
        return cache.begin_step(batch_of([start], [len(qkv)], table)).attend(0, qkv.clone())

    steps = torch.randn(2, 6, layer.input_width)
    alone = [torch.cat([attend(n, rows[n, None]) for n in range(6)]) for rows in steps]
    for turn in range(5000):  # Two threads take three tokens each, and seldom meet.
        assert torch.equal(attend(0, steps[turn % 2]), alone[turn % 2])
