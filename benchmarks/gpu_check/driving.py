"""Builds our engine and transformers' model from one shape, and runs requests."""

import dataclasses
import random
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from unittest import mock

import torch

from gpu_check.scale import Scale
from tailrace_workers.engine.core import Engine
from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.protocol.messages import (
    Adapter,
    AddChoices,
    Choice,
    EngineCommands,
    Sampling,
    SequenceOutput,
)
from tailrace_workers.protocol.model_shape import ModelShape
from tailrace_workers.protocol.start_progress import StartProgress
from tailrace_workers.startup import kernels

Request = tuple[list[int], Sampling]


def make_engine(
    scale: Scale,
    shape: ModelShape,
    dtype: torch.dtype,
    progress: StartProgress | None = None,
    **changes: object,
) -> Engine:
    # Interpreted, the start-up check is slow, and it only repeats the section on kernels.
    with mock.patch.object(kernels, "check_all") if scale.device.type == "cpu" else nullcontext():
        return Engine(make_config(scale, shape, dtype, **changes), progress=progress)


def make_config(
    scale: Scale, shape: ModelShape, dtype: torch.dtype, **changes: object
) -> EngineConfig:
    config = EngineConfig(
        shape=shape,
        model="random weights",
        revision=None,
        device=scale.device.type,
        dtype=str(dtype).removeprefix("torch."),
        kernel_backend="triton",
        load_format="dummy",
        max_model_len=2048,
        max_num_seqs=256,
        max_num_batched_tokens=2048 if scale.device.type == "cuda" else None,  # Fewer graphs.
        block_size=16,
        gpu_memory_utilization=0.9,
        kv_cache_memory_bytes=None,
        num_gpu_blocks_override=None,
        enable_prefix_caching=True,
        enforce_eager=False,
    )
    return dataclasses.replace(config, **changes)


def make_peer(scale: Scale, shape: ModelShape, dtype: torch.dtype) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM  # Slow, and few sections need it.

    attention = shape.layers[0]
    scaling = attention.rope.scaling
    rope = {
        "rope_type": scaling.kind,
        "rope_theta": attention.rope.theta,
        "factor": scaling.factor,
        "original_max_position_embeddings": scaling.original_length,
        "low_freq_factor": scaling.low_rotations,
        "high_freq_factor": scaling.high_rotations,
    }
    config = LlamaConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_hidden_layers=len(shape.layers),
        num_attention_heads=attention.query_heads,
        num_key_value_heads=attention.kv_heads,
        head_dim=attention.head_size,
        rms_norm_eps=shape.rms_norm_eps,
        rope_parameters=rope,
        max_position_embeddings=131072,
        tie_word_embeddings=shape.tied_embeddings,
        initializer_range=shape.hidden_size**-0.5,
    )
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with scale.device:
            return LlamaForCausalLM(config).eval()
    finally:
        torch.set_default_dtype(torch.float32)


def random_prompt(rng: random.Random, shape: ModelShape, length: int) -> list[int]:
    return rng.choices(range(3, shape.vocab_size), k=length)


def add_requests(
    engine: Engine, requests: list[Request], adapters: Sequence[Adapter | None] = (None,)
) -> None:
    """The requests take the `adapters` in turn."""
    added = [
        AddChoices(
            {index: Choice(sampling.choice, [])},
            prompt,
            sampling,
            adapter=adapters[index % len(adapters)],
        )
        for index, (prompt, sampling) in enumerate(requests)
    ]
    engine.accept(EngineCommands(added, aborts=[]))


def run(
    engine: Engine, requests: list[Request], adapters: Sequence[Adapter | None] = (None,)
) -> list[list[SequenceOutput]]:
    add_requests(engine, requests, adapters)
    outputs = defaultdict(list)
    while engine.has_work:
        for output in engine.step().outputs:
            outputs[output.sequence_id].append(output)
    return [outputs[index] for index in range(len(requests))]
