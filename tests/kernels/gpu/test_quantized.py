"""Narrow weights and an FP8 cache in Triton, against the reference."""

import pytest
import torch

from support.checkpoints import DEVICE
from tailrace_kernels.cache import AttentionShape
from tailrace_kernels.experts import ExpertsShape, Routing
from tailrace_kernels.gpu import quantized_matmul, quantized_tilings
from tailrace_kernels.gpu.backend import TritonBackend
from tailrace_kernels.gpu.card import Card
from tailrace_kernels.gpu.matmul_tilings import CUBLAS
from tailrace_kernels.gpu.packing import pack
from tailrace_kernels.linear import SILU, Epilogue, LinearShape
from tailrace_kernels.verification.attention import AttentionUse, check_attention
from tailrace_kernels.verification.experts import check_experts
from tailrace_kernels.verification.linear import check_linear
from tailrace_kernels.verification.verifier import Verifier
from tailrace_kernels.weight import WeightFormat

FORMATS = {
    "int4": WeightFormat("int4", 32, torch.bfloat16),
    "awq": WeightFormat("int4", 48, torch.float16, has_zeros=True),
    "mxfp4": WeightFormat("fp4", 32, torch.bfloat16),
    "nvfp4": WeightFormat("fp4", 16, torch.float8_e4m3fn, has_row_scales=True),
    "int8": WeightFormat("int8", None),
    "int8 with zeros": WeightFormat("int8", None, has_zeros=True),
    "fp8": WeightFormat("fp8", None, allows_fp8_inputs=True),
    "fp8 groups": WeightFormat("fp8", 32),
}
H100 = Card(num_sms=132, capability=90, shared_bytes=227 * 1024)
every_format = pytest.mark.parametrize("weight_format", FORMATS.values(), ids=FORMATS)


def verifier(dtype=torch.float16, batch_invariant=True, **options):
    return Verifier(TritonBackend(DEVICE, dtype, batch_invariant, **options))


@every_format
@pytest.mark.parametrize("card", [Card.of(DEVICE), H100], ids=["own", "wgmma"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_every_code_and_scale_is_widened(weight_format, card, dtype):
    weight_format = weight_format._replace(allows_fp8_inputs=False)
    weight = verifier().random_matrix(weight_format, 42, 288)
    for activation in (None, SILU):
        shape = LinearShape.of(weight, Epilogue(None, activation))
        widened = quantized_matmul.widen(pack(weight, shape, dtype, DEVICE, card), dtype)
        rounding = 2 * torch.finfo(dtype).eps
        torch.testing.assert_close(widened.float(), weight.float(), rtol=rounding, atol=2e-7)


@every_format
def test_layers_and_experts_match_the_reference(weight_format):
    check_linear(verifier(), LinearShape(21, 96, SILU, weight_format), tokens=5)
    shape = ExpertsShape(3, 96, 96, Routing(2), SILU, weight_format, weight_format)
    check_experts(verifier(), shape, tokens=3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_split_inputs_match_and_keep_their_bits(dtype, batch_invariant):
    shape = LinearShape(24, 1056, None, FORMATS["int4"])
    cases = quantized_tilings.cases_by_bucket(shape, dtype, batch_invariant, Card.of(DEVICE))
    assert {quantized_tilings.default_tiling(case).splits for case in cases} == {1, 2}
    check_linear(verifier(dtype, batch_invariant), shape, tokens=3)


@pytest.mark.parametrize("group_size", [None, 128])
def test_fp8_arithmetic_matches_the_reference(monkeypatch, group_size):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(Card, "of", lambda _: H100)
    weight_format = FORMATS["fp8"]._replace(group_size=group_size)
    check_linear(verifier(), LinearShape(16, 256, SILU, weight_format), tokens=3)


@pytest.mark.parametrize("weight_format", [None, FORMATS["int4"]], ids=["floats", "int4"])
def test_an_epilogue_has_the_bits_of_a_matmul_and_a_gate(weight_format):
    """A base request runs the first without LoRA, and the second with it."""
    checks = verifier()
    backend, weight = checks.backend, checks.random_matrix(weight_format, 64, 96)
    rows = checks.random(5, 96)
    apart = backend.gate(*backend.linear(weight)(rows).chunk(2, dim=1), SILU)
    assert torch.equal(backend.linear(weight, Epilogue(None, SILU))(rows), apart)


@every_format
def test_under_batch_invariant_no_candidate_sums_in_another_order(weight_format):
    shape = LinearShape(4096, 14336, None, weight_format._replace(group_size=None))
    for case in quantized_tilings.cases_by_bucket(shape, torch.bfloat16, True, H100):
        candidates = quantized_tilings.candidate_tilings(case)
        assert CUBLAS not in candidates
        assert {each.splits for each in candidates} <= {1, case.segments}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_attention_over_an_fp8_cache_matches_the_reference(dtype):
    checks = verifier(dtype, batch_invariant=False, fp8_cache=True)
    assert checks.reference.cache_dtypes.keys == torch.float8_e4m3fn
    check_attention(checks, AttentionUse(AttentionShape(4, 2, 16)), [(19, 1), (1, 1)], padding=2)
