"""Each kernel against the reference, in parts that can run at once."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch

from gpu_check.correctness import Rows, engine_shape
from gpu_check.kernel_uses import kernel_uses
from gpu_check.operations import SAMPLING_SETTINGS, sampling_inputs
from gpu_check.scale import Scale
from gpu_check.shapes import named_shape
from tailrace_kernels.backend import SamplingTensors
from tailrace_kernels.cache import AttentionShape
from tailrace_kernels.gpu.backend import TritonBackend
from tailrace_kernels.verification.attention import AttentionUse, check_attention
from tailrace_kernels.verification.batches import STEPS
from tailrace_kernels.verification.experts import check_experts
from tailrace_kernels.verification.model import check_all
from tailrace_kernels.verification.verifier import Verifier
from tailrace_workers.protocol.model_shape import ModelShape

_ODD_ATTENTION = (
    AttentionUse(AttentionShape(7, 1, 80, window=70), 5, rotary_size=20, has_query_scales=True),
    AttentionUse(AttentionShape(2, 2, 256, kv_source=0), 32),
)
_FAMILY_SHAPES = ("gemma4-moe", "qwen3.5-moe", "gpt-oss")
"""Between them: heads of 512, windows, sinks, DeltaNet, and each activation in experts."""


def parts(scale: Scale) -> list[Callable[[], Rows]]:
    """The longest first. Between them they compile what the engines of later sections need."""
    models, modes, families = scale.models, [False], ()
    if scale.device.type == "cuda":
        models, modes = models | {"small": engine_shape(scale)}, [False, True]
        families = _FAMILY_SHAPES
    starts = [
        partial(_start_up_check, scale, name, models[name], dtype, mode)
        for dtype, name, mode in product(scale.dtypes, models, modes)
        if not mode or dtype == scale.dtypes[0] or name == "small"
    ]
    return [
        *(partial(_family, scale, name, mode) for name, mode in product(families, modes)),
        *(partial(_mixture, scale, name) for name in scale.mixtures),
        *(partial(_odd_attention, scale, mode) for mode in modes),
        *starts,
        partial(_sampling, scale),
    ]


def _start_up_check(
    scale: Scale, name: str, shape: ModelShape, dtype: torch.dtype, batch_invariant: bool
) -> Rows:
    def check() -> None:
        backend = TritonBackend(scale.device, dtype, batch_invariant)
        check_all(Verifier(backend), kernel_uses(shape))

    yield f"Kernels, {name}, {dtype}{_mode(batch_invariant)}", check


def _family(scale: Scale, name: str, batch_invariant: bool) -> Rows:
    return _start_up_check(scale, name, named_shape(name), scale.dtypes[0], batch_invariant)


def _mixture(scale: Scale, name: str) -> Rows:
    """A start checks experts on small weights, where none has several tiles of outputs."""
    shape, dtype = scale.mixtures[name], scale.dtypes[0]

    def at_full_size() -> None:
        experts = kernel_uses(shape).experts[0]
        verifier = Verifier(TritonBackend(scale.device, dtype, batch_invariant=True))
        few = experts._replace(experts=2 * experts.routing.top_k)  # So that each has many tokens.
        check_experts(verifier, few, tokens=scale.of(600, at_least=3), width=experts.hidden)

    if scale.device.type == "cuda":
        yield from _start_up_check(scale, name, shape, dtype, batch_invariant=False)
    yield f"Experts of {name} at full size, the same bits under every tiling", at_full_size


def _odd_attention(scale: Scale, batch_invariant: bool) -> Rows:
    backend = TritonBackend(scale.device, scale.dtypes[0], batch_invariant)
    check = partial(check_attention, Verifier(backend))
    steps = STEPS if scale.device.type == "cuda" else [(5, 1), (1, 1)]
    label = f"Attention{_mode(batch_invariant)}"
    for odd in _ODD_ATTENTION:
        details = f"heads of {odd.shape.head_size}, window {odd.shape.window}"
        yield f"{label}, {details}", partial(check, odd, steps)
    plain, many = AttentionUse(AttentionShape(2, 1, 64)), scale.of(1200)
    yield f"{label}, unsplit", partial(check, plain, [(3,) * many, (1,) * many])
    if not batch_invariant:
        far = partial(check, plain, [(20, 3), (1, 1)], first_block=2**31 // 1024)
        yield f"{label}, past 2^31 elements", far


def _mode(batch_invariant: bool) -> str:
    return ", batch_invariant" if batch_invariant else ""


def _sampling(scale: Scale) -> Rows:
    yield "Sampling and logprobs, same bits in any batch", partial(_sample_alike, scale)


def _sample_alike(scale: Scale) -> None:
    """Each size of batch splits its rows in another way, and 16-bit logits are also widened."""
    backend = TritonBackend(scale.device, scale.dtypes[0])
    size = max(shape.vocab_size for shape in scale.models.values())
    most = 1024 if scale.device.type == "cuda" else 1
    for name, settings in SAMPLING_SETTINGS.items():
        logits, params = sampling_inputs(backend, most, size, **settings)
        ids = backend.sample(logits.float(), params)
        expected = ids, *backend.compute_logprobs(logits.float(), ids, 5)
        for rows in (2**power for power in range(most.bit_length())):
            ids = backend.sample(logits[:rows], SamplingTensors(*(each[:rows] for each in params)))
            results = ids, *backend.compute_logprobs(logits[:rows], ids, 5)
            is_same = all(torch.equal(a, b[:rows]) for a, b in zip(results, expected, strict=True))
            assert is_same, f"{name} differs between {rows} rows and {most}"
