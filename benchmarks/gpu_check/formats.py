"""Narrow weights, the FP8 cache and LoRA: their kernels, and then engines that use them."""

import json
import random
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from gpu_check.correctness import Rows, undisturbed
from gpu_check.driving import make_engine, random_prompt, run
from gpu_check.kernel_uses import kernel_uses
from gpu_check.scale import Scale
from gpu_check.shapes import FORMATS, in_format, llama
from tailrace_kernels.gpu.backend import TritonBackend
from tailrace_kernels.verification.attention import check_attention
from tailrace_kernels.verification.experts import check_experts
from tailrace_kernels.verification.linear import check_linear
from tailrace_kernels.verification.lora import check_lora
from tailrace_kernels.verification.verifier import Verifier
from tailrace_workers.protocol.adapters.checkpoint import describe_adapter
from tailrace_workers.protocol.messages import Adapter, Sampling
from tailrace_workers.protocol.model_shape import ModelShape

_ENGINE_SHAPES = {
    "cuda": llama(512, 1024, layers=2, heads=(8, 2, 64), vocabulary=5000, is_tied=True),
    "cpu": llama(32, 32, layers=1, heads=(2, 1, 16), vocabulary=101, is_tied=True),
}
_LOGPROB_TOLERANCE = 0.15
_RANK = 8


def parts(scale: Scale) -> list[Callable[[], Rows]]:
    if scale.device.type != "cuda":
        return [partial(_engine, scale, "int4")]
    return [
        *(partial(_kernels, scale, name, mode) for name in FORMATS for mode in (False, True)),
        *(partial(_engine, scale, name) for name in ("fp8", "int8", "int4")),
        *(partial(_cache_and_lora, scale, mode) for mode in (False, True)),
    ]


def _kernels(scale: Scale, name: str, batch_invariant: bool) -> Rows:
    verifier = Verifier(TritonBackend(scale.device, scale.dtypes[0], batch_invariant))
    dense = kernel_uses(in_format(scale.models["8B"], name)).linears
    (experts,) = kernel_uses(in_format(scale.mixtures["30B-A3B"], name)).experts

    def check() -> None:
        for shape in dict.fromkeys(each for each in dense if each.format):
            check_linear(verifier, shape)
        if batch_invariant:  # Experts have the same kernels in both modes.
            check_experts(verifier, experts)

    yield f"Kernels, {name}{', batch_invariant' if batch_invariant else ''}", check


def _cache_and_lora(scale: Scale, batch_invariant: bool) -> Rows:
    backend = TritonBackend(scale.device, scale.dtypes[0], batch_invariant, fp8_cache=True)
    verifier, uses = Verifier(backend), kernel_uses(scale.models["8B"], with_lora=True)
    mode = ", batch_invariant" if batch_invariant else ""
    yield f"Attention, FP8 cache{mode}", partial(check_attention, verifier, uses.attention[0])
    if batch_invariant:
        yield "LoRA's kernels", partial(check_lora, verifier, uses.lora)


def _engine(scale: Scale, quantization: str) -> Rows:
    label = f"Engine in {quantization}, with an FP8 cache and two adapters"
    yield label, partial(_match_reference, scale, quantization)


def _match_reference(scale: Scale, quantization: str) -> str:
    """Prompts against the reference backend, and decodes in graphs against each request alone."""
    shape, rng = _ENGINE_SHAPES[scale.device.type], random.Random(0)
    make = partial(
        make_engine,
        scale,
        shape,
        scale.dtypes[0],
        quantization=quantization,
        kv_cache_dtype="fp8",
        max_loras=2,
        max_num_seqs=4,
        max_num_batched_tokens=scale.of(128, at_least=16),
        num_gpu_blocks_override=200,
        enable_prefix_caching=False,
    )
    ours, reference = make(batch_invariant=True), make(kernel_backend="reference")
    sampling = Sampling(scale.of(8), logprobs=0, prompt_logprobs=0)
    requests = [(random_prompt(rng, shape, scale.of(200, at_least=3)), sampling)] * 3
    with tempfile.TemporaryDirectory() as folder:
        adapters = [None, *(_random_adapter(shape, Path(folder), seed) for seed in (1, 2))]
        with undisturbed(scale, may_wait=True):  # Loading an adapter waits, in another thread.
            together = run(ours, requests, adapters)
        expected = run(reference, requests, adapters)
        (alone,) = run(ours, requests[:1], adapters[-1:])
    assert _logprobs(alone, "logprobs") == _logprobs(together[-1], "logprobs"), "alone, bits differ"
    found, wanted = (
        torch.tensor([_logprobs(outputs, "prompt_logprobs") for outputs in outcomes])
        for outcomes in (together, expected)
    )
    worst = float((found - wanted).abs().max())
    assert worst < _LOGPROB_TOLERANCE, f"logprobs differ by {worst}"
    assert (found[1:] != found[:-1]).any(dim=1).all(), "an adapter changed nothing"
    return f"logprobs within {worst:.1e}, the same bits alone"


def _logprobs(outputs: Sequence[object], field: str) -> list[float]:
    return [entry.logprob for output in outputs for entry in getattr(output, field)]


def _random_adapter(shape: ModelShape, parent: Path, seed: int) -> Adapter:
    """In PEFT's format, for the first layer's MLP."""
    folder, generator = parent / str(seed), torch.Generator().manual_seed(seed)
    folder.mkdir()
    hidden, units = shape.hidden_size, shape.intermediate_size
    sizes = {"up_proj": (hidden, units), "down_proj": (units, hidden)}
    tensors = {}
    for module, (inputs, outputs) in sizes.items():
        prefix = f"base_model.model.model.layers.0.mlp.{module}"
        for matrix, size in {"A": (_RANK, inputs), "B": (outputs, _RANK)}.items():
            values = torch.randn(size, generator=generator) / size[1] ** 0.5 / 2
            tensors[f"{prefix}.lora_{matrix}.weight"] = values
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": [*sizes]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return describe_adapter(str(folder), shape, _RANK, model="random weights")
