"""The norms and the elementwise operations: on a GPU if there is one, else interpreted."""

import pytest
import torch

from support.checkpoints import DEVICE
from tailrace_kernels.gpu.backend import TritonBackend
from tailrace_kernels.linear import GELU_TANH, SIGMOID, SILU, Activation
from tailrace_kernels.verification.encoder import EncoderUse, check_encoder
from tailrace_kernels.verification.pointwise import check_elementwise, check_gate, check_norms
from tailrace_kernels.verification.verifier import Verifier

ACTIVATIONS = [SILU, GELU_TANH, SIGMOID, Activation("clamped_silu", alpha=1.702, limit=1.0)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 77, 1100])
def test_they_match_the_reference(dtype, width):
    verifier = Verifier(TritonBackend(DEVICE, dtype))
    check_norms(verifier, width)
    check_elementwise(verifier, width)
    check_gate(verifier, width, SILU)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.kind)
def test_an_activation_is_right_far_from_zero_too(activation):
    verifier = Verifier(TritonBackend(DEVICE, torch.float32))
    check_gate(verifier, 40, activation)
    gates = torch.tensor([[-1e4, -90, -8, 0, 8, 90, 1e4]], device=DEVICE)
    operands = gates, gates.flip(1), activation
    verifier.compare(verifier.backend.gate(*operands), verifier.reference.gate(*operands))


def test_an_input_may_be_some_columns_of_a_wider_tensor():
    verifier, results = Verifier(TritonBackend(DEVICE, torch.float32)), []
    wide, weight = verifier.random(3, 31), verifier.random(10)
    for backend in (verifier.backend, verifier.reference):
        first, second, third, gate = torch.split(whole := wide.clone(), 10, dim=1)
        backend.add(first, second)
        backend.scale(second, 3)
        backend.soft_cap(third, 2)
        outs = [
            backend.add_rms_norm(second, third, weight, 1e-5),
            backend.rms_norm(first, weight, 1e-5),
            backend.gate(first, second, SILU),
            backend.gate(gate, third, SIGMOID),
        ]
        results.append(torch.cat([whole, *outs], dim=1))
    verifier.compare(*results)
    with pytest.raises(ValueError, match="must be adjacent"):
        verifier.backend.scale(wide[:, ::2], 3)


def test_a_norm_gives_the_same_bits_on_either_side_of_a_pipelines_cut():
    """A stage adds the last update to the residual, and the next one norms what it receives."""
    backend = TritonBackend(DEVICE, torch.float16)
    residual, update = torch.randn(2, 1, 77, device=DEVICE).half()
    weight = torch.randn(77, device=DEVICE)
    uncut = backend.add_rms_norm(residual.clone(), update, weight, 1e-5)
    backend.add(residual, update)
    assert torch.equal(backend.rms_norm(residual, weight, 1e-5), uncut)
    assert torch.equal(backend.add_rms_norm(residual, update * 0, weight, 1e-5), uncut)


@pytest.mark.parametrize(("dtype", "head_size"), [(torch.float32, 26), (torch.float16, 32)])
def test_an_encoders_operations_match_the_reference(dtype, head_size):
    check_encoder(Verifier(TritonBackend(DEVICE, dtype)), EncoderUse(2, head_size, 1100))
