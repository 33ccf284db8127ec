"""A recorded pass gives what the eager pass gives, or is refused."""

import numpy as np
import pytest
import torch

from tailrace_kernels.backend import UnrecordedOperationError
from tailrace_kernels.cache import AttentionBatch, AttentionShape, CacheShape, Rope
from tailrace_kernels.cpu.backend import CpuBackend

TOKENS, WIDTH = 6, 48


@pytest.fixture
def backend():
    return CpuBackend(torch.float32, threads=1)


@pytest.fixture
def linear(backend):
    return backend.linear(torch.randn(WIDTH, WIDTH))


@pytest.fixture
def ids():
    return torch.arange(TOKENS, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("mul", lambda x: x * 2),
        ("mul_", lambda x: x.mul_(2)),
        ("torch.tanh", lambda x: torch.tanh(x, out=x)),
        ("gelu", torch.nn.functional.gelu),
        ("aten.neg", lambda x: torch.ops.aten.neg(x)),
        ("__setitem__", lambda x: x.__setitem__(0, 1.0)),
        ("clone", lambda x: x.clone()),
        ("torch.cat", lambda x: torch.cat([x, x], dim=1)),
        ("torch.rand", lambda _: torch.rand(WIDTH)),
        ("zeros_like", torch.zeros_like),
        ("item", lambda x: x.item()),
        ("__bool__", bool),
        ("numpy", lambda x: x.numpy()),
        ("__array__", np.asarray),
        ("tolist", lambda x: x.tolist()),
        ("Tensor.to .* copy", lambda x: x.to(torch.float16)),
        ("contiguous .* copy", lambda x: x[:, :4].contiguous()),
        ("reshape .* copy", lambda x: x[:, :4].reshape(-1)),
        ("__getitem__ .* copy", lambda x: x[:, [1, 0]]),
        ("__getitem__ .* one row for each token", lambda x: x[1:]),
        ("__getitem__ .* one row for each token", lambda x: x[:1]),
        ("__getitem__ .* one row for each token", lambda x: x[-1, 0]),
        ("chunk .* one row for each token", lambda x: x.chunk(2)),
        ("view .* one row for each token", lambda x: x.view(-1, 16)),
        ("Tensor.T.* one row for each token", lambda x: x[:, :TOKENS].T),
    ],
)
def test_torch_operations_on_activations_are_refused_by_name(backend, linear, ids, name, operation):
    with pytest.raises(UnrecordedOperationError, match=name):
        backend.record(lambda _: operation(linear.lookup(ids)))


def test_inputs_cannot_be_converted_read_or_cut_short(backend, linear, ids):
    long_ids, rows = ids.long(), torch.randn(TOKENS, WIDTH)
    with pytest.raises(UnrecordedOperationError, match=r"Tensor\.int .* copy"):
        backend.record(lambda _: linear.lookup(long_ids))
    with pytest.raises(UnrecordedOperationError, match="depends on another tensor"):
        backend.record(lambda _: rows[ids[0] :])
    with pytest.raises(UnrecordedOperationError, match="5 rows"):
        backend.record(lambda _: [linear(rows), linear(rows[1:])][0])
    with pytest.raises(UnrecordedOperationError, match="5 rows"):
        backend.record(lambda _: [linear(rows), rows[1:]][1])


def test_a_refusal_leaves_torch_and_the_backend_working(backend, linear, ids):
    expected = linear.lookup(ids) * 2
    with pytest.raises(UnrecordedOperationError):
        backend.record(lambda _: linear.lookup(ids) * 2)
    assert torch.equal(linear.lookup(ids) * 2, expected)


def test_views_metadata_and_attention_replay_as_they_run(backend, linear, ids):
    weights = torch.randn(2, WIDTH)
    shape = CacheShape((AttentionShape(1, 1, 16),), 16, TOKENS)
    cache = backend.kv_cache(shape, [1], [Rope(torch.randn(TOKENS, 16))])
    zeros = torch.zeros(TOKENS, dtype=torch.int32)
    positions, starts = ids.clone(), torch.tensor([0, TOKENS], dtype=torch.int32)

    def attention(tokens):
        return cache.begin_step(
            AttentionBatch(positions[:tokens], zeros[:tokens], starts, zeros.view(1, 1, -1))
        )

    def forward(tokens):
        # Only the view is kept, and later outputs of this width must not take its buffer.
        residual = linear.lookup(ids[:tokens]).view(tokens, 3, -1).flatten(1).contiguous().float()
        assert (residual.shape, residual.dtype) == ((tokens, WIDTH), torch.float32)
        normed = backend.add_rms_norm(residual, linear(residual), weights[0], 1e-5)
        qkv = backend.add_rms_norm(residual, linear(normed), weights[1], 1e-5)
        return attention(tokens).attend(0, qkv)[:, 4:]

    replay = backend.record(lambda _: forward(TOKENS))
    for tokens in (TOKENS, 2, 5):
        ids.random_(WIDTH)
        starts[1] = tokens
        attention(tokens)
        replayed = replay(tokens, None).clone()
        assert torch.equal(replayed, forward(tokens))
