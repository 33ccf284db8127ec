"""The kernels that need no cache against the reference, on sizes that fit no vector or tile."""

import pytest
import torch
from torch.testing import assert_close

from tailrace_kernels.backend import SamplingTensors
from tailrace_kernels.cpu.backend import CpuBackend
from tailrace_kernels.cpu.intrinsics.target import thread_count
from tailrace_kernels.linear import GELU_TANH, SIGMOID, SILU, Activation, Epilogue
from tailrace_kernels.reference.backend import ReferenceBackend
from tailrace_kernels.verification import pointwise
from tailrace_kernels.verification.verifier import Verifier


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def backends(dtype=torch.float32):
    return CpuBackend(dtype, thread_count()), ReferenceBackend(torch.device("cpu"), dtype)


def sampling_params(rows, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0, uniform=None):
    return SamplingTensors(
        torch.full((rows,), temperature),
        torch.full((rows,), min_p),
        torch.full((rows,), top_k, dtype=torch.int32),
        torch.full((rows,), top_p),
        torch.rand(rows) if uniform is None else uniform,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (17, 3), (128, 64), (203, 131)])
def test_matmul_matches_and_does_not_depend_on_the_batch(dtype, outputs, inputs):
    weight, rows = torch.randn(outputs, inputs), torch.randn(145, inputs)
    ours, reference = (backend.linear(weight) for backend in backends(dtype))
    whole = ours(rows)
    assert_close(whole, reference(rows), atol=1e-4, rtol=1e-5)
    for count in [*range(1, 18), 72, 73]:
        assert torch.equal(ours(rows[-count:]), whole[-count:])
    ids = torch.randperm(outputs)
    assert torch.equal(ours.lookup(ids), reference.lookup(ids))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("width", [1, 15, 64, 77])
def test_norms_and_sums_match(rows, width):
    cpu, reference = backends()
    residual, update = torch.randn(2, rows, width)
    weight = torch.randn(width)
    expected_residual = residual.clone()
    expected = reference.add_rms_norm(expected_residual, update, weight, 1e-5)
    assert_close(cpu.add_rms_norm(residual, update, weight, 1e-5), expected)
    assert torch.equal(residual, expected_residual)
    pointwise.check_norms(Verifier(cpu), width)
    pointwise.check_elementwise(Verifier(cpu), width)


@pytest.mark.parametrize(
    "activation", [SILU, GELU_TANH, SIGMOID, Activation("clamped_silu", 1.702, 0.7)], ids=str
)
@pytest.mark.parametrize("width", [1, 15, 64, 77])
def test_activations_match_even_far_from_zero(activation, width):
    cpu, reference = backends()
    pointwise.check_gate(Verifier(cpu), width, activation)
    for scale in (1, 300):
        gate_up = torch.randn(9, 2 * width) * scale
        layer = torch.eye(2 * width), Epilogue(torch.randn(2 * width), activation)
        ours, expected = cpu.linear(*layer)(gate_up), reference.linear(*layer)(gate_up)
        assert_close(ours, expected, atol=1e-5 * scale, rtol=1e-5)


def test_the_soft_cap_holds_for_any_logit():
    logits = torch.tensor([[-torch.inf, -1e9, -200, -1, 0, 1e-3, 25, 200, 1e9, torch.inf]])
    expected = 30 * torch.tanh(logits / 30)
    backends()[0].soft_cap(logits, 30)
    assert_close(logits, expected)


def test_operations_take_some_columns_of_a_wider_tensor():
    weight, matrix, whole = torch.randn(20), torch.randn(7, 20), torch.randn(9, 70)
    results = []
    for backend in backends():
        wide = whole.clone()
        first, second = wide[:, 3:23], wide[:, 40:60]
        backend.add(first, second)
        backend.add_bias(first, weight)
        backend.scale(second, 0.5)
        backend.soft_cap(first, 2.0)
        outs = [
            backend.add_rms_norm(first, second, weight, 1e-5),
            backend.rms_norm(second, weight, 1e-5),
            backend.gate(wide[:, 69:], second, SIGMOID),
            backend.linear(matrix)(first),
            backend.concatenate([second, wide[:, 69:], first]),
        ]
        results.append([*outs, wide])
    assert_close(*results)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.0},
        {"temperature": 0.7},
        {"top_k": 5},
        {"top_p": 0.6},
        {"top_p": 0.0},
        {"min_p": 0.1},
        {"temperature": 1e6, "top_k": 3},
        {"temperature": 1.5, "min_p": 0.01, "top_k": 40, "top_p": 0.9},
    ],
    ids=str,
)
def test_sampling_matches(settings):
    logits = torch.randn(200, 1003) * 3
    logits[:, ::7] = -torch.inf
    params = sampling_params(200, **settings)
    cpu, reference = backends()
    assert torch.equal(cpu.sample(logits, params), reference.sample(logits, params))


def test_samples_follow_the_distribution():
    logits = torch.tensor([0.1, 0.0, 0.6, 0.3]).log().repeat(1000, 1)
    even = (torch.arange(1000) + 0.5) / 1000
    for backend in backends():
        sampled = backend.sample(logits, sampling_params(1000, uniform=even))
        assert sampled.bincount().tolist() == [100, 0, 600, 300]
        narrowed = backend.sample(logits, sampling_params(1000, top_p=0.7, uniform=even))
        assert narrowed.bincount().tolist() == [0, 0, 667, 333]


def test_the_ends_of_the_unit_interval_sample_possible_tokens():
    logits = torch.full((2, 600), -torch.inf)
    logits[:, 300:303] = 0
    ends = sampling_params(2, uniform=torch.tensor([0, 1 - 2**-24]))
    for backend in backends():
        assert backend.sample(logits, ends).tolist() == [300, 302]


@pytest.mark.parametrize("count", [0, 1, 20])
def test_logprobs_match_even_with_ties(count):
    logits, ids = (torch.randn(33, 501) * 4).round(), torch.randint(501, (33,))
    ours, expected = (backend.compute_logprobs(logits, ids, count) for backend in backends())
    assert_close(ours, expected)
