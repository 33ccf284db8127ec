"""Chooses where a rank's weights come from: a checkpoint of any kind, or a random generator."""

from collections.abc import Callable
from functools import partial

import torch

from tailrace_workers.distributed.sharding import Shard
from tailrace_workers.models.quantization.checkpoint import QuantizedCheckpoint
from tailrace_workers.models.quantization.dummy import QuantizedDummyWeights
from tailrace_workers.models.quantization.groups import check_shards
from tailrace_workers.models.quantization.narrowing import NarrowedWeights
from tailrace_workers.models.weights import DummyWeights, SafetensorsWeights, Weights, is_in_stage
from tailrace_workers.protocol.config import EngineConfig


def open_weights(
    config: EngineConfig, shard: Shard, device: torch.device, on_read: Callable[[], None]
) -> Weights:
    check_shards(config)
    stored_as = config.shape.quantization
    weights: Weights
    if config.load_format == "dummy":
        floats = DummyWeights(device)
        weights = QuantizedDummyWeights(floats, stored_as) if stored_as else floats
    else:
        is_needed = partial(is_in_stage, config.shape, shard.layers)
        gpu = device if device.type == "cuda" else None
        files = SafetensorsWeights(
            config.model,
            config.revision,
            is_needed,
            gpu,
            on_read,
            config.shape.renames,
            config.download_dir,
        )
        weights = QuantizedCheckpoint(files, stored_as) if stored_as else files
    return NarrowedWeights(weights, config.quantization) if config.quantization else weights


def model_dtype(config: EngineConfig, weights: Weights) -> torch.dtype:
    dtype: torch.dtype = weights.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    return dtype
