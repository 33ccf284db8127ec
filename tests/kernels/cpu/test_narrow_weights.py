"""Weights of 8 and 4 bits against the reference, on sizes that fit no block, tile or strip."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels.cpu.backend import CpuBackend
from tailrace_kernels.cpu.intrinsics.codes import Layout
from tailrace_kernels.cpu.intrinsics.target import thread_count
from tailrace_kernels.cpu.matmul import narrow_matmul
from tailrace_kernels.cpu.matmul.packed_weight import PackedWeight
from tailrace_kernels.experts import ExpertsShape, ExpertWeights, Routing
from tailrace_kernels.linear import SILU, Epilogue, LinearShape
from tailrace_kernels.verification.experts import check_experts
from tailrace_kernels.verification.linear import check_linear
from tailrace_kernels.verification.verifier import Verifier
from tailrace_kernels.weight import WeightFormat

# Each costs a compilation. Between them they have every encoding, type of scale and optional part.
FORMATS = {
    "int4": WeightFormat("int4", 32, torch.bfloat16),
    "awq": WeightFormat("int4", 32, torch.float16, has_zeros=True),
    "nvfp4": WeightFormat("fp4", 16, torch.float8_e4m3fn, has_row_scales=True),
    "int8": WeightFormat("int8", None),
    "fp8": WeightFormat("fp8", None),
}
every_format = pytest.mark.parametrize("weight_format", FORMATS.values(), ids=FORMATS)


@pytest.fixture
def verifier():
    return Verifier(CpuBackend(torch.bfloat16, thread_count()))


@every_format
@pytest.mark.parametrize(
    ("outputs", "inputs", "group_size"),
    [(1, 1, None), (203, 131, None), (17, 48, 16), (96, 240, 48), (330, 256, 128)],
)
def test_narrow_matmul_matches_and_does_not_depend_on_the_batch(
    verifier, weight_format, outputs, inputs, group_size
):
    weight = verifier.random_matrix(weight_format._replace(group_size=group_size), outputs, inputs)
    padded = torch.full((145, inputs + 8), torch.nan)  # Nothing may be read past a row's end.
    rows = padded[:, :inputs].copy_(verifier.random(145, inputs))
    whole = CpuBackend(torch.bfloat16, 1).linear(weight)(rows)
    assert_close(whole, verifier.reference.linear(weight)(rows), atol=2e-5, rtol=1e-5)
    ours = CpuBackend(torch.bfloat16, thread_count()).linear(weight)
    for count in [*range(1, 18), 72, 73]:
        assert torch.equal(ours(rows[-count:]), whole[-count:])


@every_format
def test_every_code_and_scale_is_widened_exactly(verifier, weight_format):
    weight = verifier.random_matrix(weight_format._replace(group_size=16), 64, 256)
    assert len(weight.codes.unique()) in (16, 254, 256)
    # Every finite float8, so zero, subnormal and negative scales too.
    scales = (torch.arange(weight.scales.numel()) % 256).to(torch.uint8).view_as(weight.scales)
    scales = scales.view(torch.float8_e4m3fn).float().nan_to_num()
    weight = replace(weight, scales=scales.to(weight_format.scale_dtype))
    assert torch.equal(verifier.backend.linear(weight)(torch.eye(256)), weight.float().T)


@every_format
def test_the_start_up_checks_pass_with_epilogues_and_experts(verifier, weight_format):
    check_linear(verifier, LinearShape(45, 96, SILU, weight_format))
    for down_format in (weight_format, None):
        units = 160 if weight_format.group_size else 147
        shape = ExpertsShape(5, 96, units, Routing(2), SILU, weight_format, down_format)
        for tokens in (23, 200):
            check_experts(verifier, shape, tokens, width=160)


def test_the_start_up_check_finds_a_fault_in_narrow_experts(verifier, monkeypatch):
    pack = narrow_matmul.pack
    monkeypatch.setattr(
        narrow_matmul,
        "pack",
        lambda weight, strips: pack(replace(weight, codes=weight.codes ^ 1), strips),
    )
    with pytest.raises(AssertionError):
        check_experts(verifier, ExpertsShape(4, 64, 64, Routing(2), SILU, None, FORMATS["int4"]))


@every_format
def test_a_narrow_weight_may_have_any_strides_and_is_not_changed(verifier, weight_format):
    weight = verifier.random_matrix(weight_format, 64, 96)
    expected, rows = weight.float(), verifier.random(3, 96)
    transposed = replace(
        weight,
        codes=weight.codes.T.contiguous().T,
        scales=weight.scales.T.contiguous().T,
        zeros=None if weight.zeros is None else weight.zeros.T.contiguous().T,
    )
    linear = verifier.backend.linear
    assert torch.equal(linear(transposed)(rows), linear(weight)(rows))
    assert torch.equal(linear(transposed[1::2])(rows), linear(weight)(rows)[:, 1::2])
    assert torch.equal(weight.float(), expected)


def test_narrow_layers_replay_as_they_run(verifier):
    backend, matrix = verifier.backend, verifier.random_matrix
    gated = backend.linear(matrix(FORMATS["int4"], 80, 64), Epilogue(verifier.random(80), SILU))
    plain = backend.linear(matrix(None, 24, 64))
    weights = ExpertWeights(
        router=verifier.random(6, 64),
        gate_up=matrix(FORMATS["awq"], 6, 2 * 70, 64),
        down=matrix(FORMATS["int8"], 6, 64, 70),
    )
    experts = backend.experts(weights, Routing(3), SILU)
    inputs = verifier.random(100, 64)

    def forward(rows):
        joined = backend.concatenate([gated(rows), plain(rows)])
        return experts(joined, joined)

    whole = forward(inputs)
    replay = backend.record(lambda _: forward(inputs))
    for tokens in (100, 1, 2, 13):
        assert torch.equal(replay(tokens, None), whole[:tokens])


@pytest.mark.parametrize(
    ("name", "bits"), [("int4", 4.5), ("awq", 4.75), ("nvfp4", 4.625), ("fp8", 8.125)]
)
def test_weights_stay_narrow(verifier, name, bits):
    packed = PackedWeight(verifier.random_matrix(FORMATS[name], 64, 256), torch.bfloat16)
    assert packed.data.nbytes * 8 == bits * 64 * 256


def test_a_processor_that_cannot_widen_a_format_says_so(monkeypatch):
    monkeypatch.setattr(narrow_matmul, "converts_float16", lambda: False)
    with pytest.raises(NotImplementedError, match="F16C"):
        narrow_matmul.compile_for.__wrapped__(Layout.of(FORMATS["fp8"]))
