"""The Triton matmul: its results, the order of its sums, and who chooses between it and cuBLAS."""

import pytest
import torch

from support.checkpoints import DEVICE
from tailrace_kernels.gpu import matmul, matmul_tilings
from tailrace_kernels.gpu.backend import TritonBackend
from tailrace_kernels.gpu.matmul_tilings import BUCKETS, CUBLAS, MatmulCase, MatmulTiling
from tailrace_kernels.gpu.tilings import Tilings
from tailrace_kernels.linear import GELU_TANH, SILU, Activation, Epilogue, LinearShape
from tailrace_kernels.verification.linear import check_linear
from tailrace_kernels.verification.verifier import Verifier

H100_SMS, H100_SHARED_BYTES = 132, 227 * 1024
GATE_UP, DOWN = LinearShape(14336, 4096, SILU), LinearShape(4096, 14336)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "shape", [LinearShape(1, 1), LinearShape(203, 37, SILU), LinearShape(512, 80)], ids=str
)
def test_it_matches_the_reference(shape, dtype, batch_invariant):
    check_linear(Verifier(TritonBackend(DEVICE, dtype, batch_invariant)), shape)


@pytest.mark.parametrize("activation", [GELU_TANH, Activation("clamped_silu", 1.7, 0.5)], ids=str)
def test_other_activations_match_the_reference(activation):
    verifier = Verifier(TritonBackend(DEVICE, torch.float32, batch_invariant=True))
    check_linear(verifier, LinearShape(20, 32, activation))


@pytest.mark.parametrize("activation", [None, SILU])
def test_no_candidate_changes_a_bit(activation):
    """Half of each sum cancels the other, so that 16 bits show how it was rounded."""
    shape = LinearShape(48, 288, activation)
    cases = [MatmulCase(shape, torch.float16, tokens, batch_invariant=True) for tokens in BUCKETS]
    tilings = {
        tiling._replace(num_stages=2)
        for case in cases
        for tiling in matmul_tilings.candidate_tilings(case, H100_SMS, H100_SHARED_BYTES)
    }
    assert len(tilings) > 10 and CUBLAS._replace(num_stages=2) not in tilings
    torch.manual_seed(0)
    weight, rows = (torch.randn(size, 144, device=DEVICE).half() * 64 for size in (96, 19))
    operands = (
        torch.cat([rows, rows], 1),
        torch.cat([weight, -weight], 1),
        Epilogue(None, activation),
    )
    first, *others = (matmul.matmul(*operands, tiling) for tiling in tilings)
    assert first.count_nonzero() > first.numel() / 2
    assert all(torch.equal(first, other) for other in others)


def test_a_token_gets_the_same_bits_at_any_place_of_any_batch():
    """530 tokens are nine tiles, in two groups. A slice of rows of 17 floats is not aligned."""
    torch.manual_seed(0)
    weight, bias, rows = (torch.randn(size, device=DEVICE) for size in [(40, 17), 40, (530, 17)])
    linear = TritonBackend(DEVICE, torch.float32, True).linear(weight, Epilogue(bias))
    whole = linear(rows)
    torch.testing.assert_close(whole, rows @ weight.T + bias)
    for part in (slice(529, None), slice(3, 20), slice(1, 66), slice(0, 9, 2), slice(0)):
        assert torch.equal(linear(rows[part]), whole[part])


def test_start_up_notices_a_tiling_that_sums_in_another_order(monkeypatch):
    in_order = matmul.matmul

    def rolled_in_large_batches(rows, weight, epilogue, tiling):
        if tiling.block_m > 16:
            rows, weight = rows.roll(8, 1), weight.roll(8, 1)
        return in_order(rows, weight, epilogue, tiling)

    monkeypatch.setattr(matmul, "matmul", rolled_in_large_batches)
    with pytest.raises(AssertionError, match="not equal"):
        check_linear(Verifier(TritonBackend(DEVICE, torch.float16, True)), LinearShape(64, 64))


def chosen(shape, batch_invariant, table=None, dtype=torch.bfloat16):
    entries = {
        ("matmul", MatmulCase(shape, dtype, tokens, batch_invariant).key): tiling._asdict()
        for tokens, tiling in (table or {}).items()
    }
    tilings = matmul_tilings.choose_tilings(
        shape, dtype, batch_invariant, Tilings(entries), H100_SMS
    )
    return dict(zip(BUCKETS, tilings, strict=True))


def test_unmeasured_it_replaces_cublas_only_for_a_wide_gated_layer_in_a_small_batch():
    assert [size for size, tiling in chosen(GATE_UP, False).items() if tiling != CUBLAS] == [16]
    assert set(chosen(DOWN, False).values()) == {CUBLAS}
    assert set(chosen(GATE_UP._replace(outputs=1792), False).values()) == {CUBLAS}
    assert set(chosen(GATE_UP, False, dtype=torch.float32).values()) == {CUBLAS}


def test_a_table_decides_either_way_but_cannot_break_invariance():
    measured = MatmulTiling(32, 32, 128, 4, 6)
    table = {16: CUBLAS, 32: measured}
    assert table.items() <= chosen(GATE_UP, False, table).items()
    invariant = chosen(GATE_UP, True, table)
    assert invariant[32] == measured and CUBLAS not in invariant.values()
    case = MatmulCase(DOWN, torch.bfloat16, 16, batch_invariant=False)
    default, *others = matmul_tilings.candidate_tilings(case, H100_SMS, H100_SHARED_BYTES)
    assert default == CUBLAS and others and CUBLAS not in others
