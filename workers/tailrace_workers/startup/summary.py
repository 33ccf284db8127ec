"""Logs what a leader has loaded."""

import logging

import torch

from tailrace_kernels.backend import Backend
from tailrace_workers.protocol.config import EngineConfig

logger = logging.getLogger(__name__)


def log_summary(config: EngineConfig, backend: Backend, dtype: torch.dtype) -> None:
    stored_as = config.shape.quantization
    narrow = [scheme.encoding for scheme in stored_as.schemes] if stored_as else []
    kinds = [config.quantization, *narrow, str(dtype).removeprefix("torch.")]
    logger.info(
        "Loaded %s: %s weights on the %s backend (%s).",
        config.model,
        " and ".join(dict.fromkeys(filter(None, kinds))),
        backend.name,
        backend.device,
    )
    if backend.product_dtype != backend.activation_dtype:
        logger.info("Products are in bfloat16 (%s). See cpu_arithmetic.", backend.arithmetic)
    if config.kv_cache_dtype == "fp8":
        logger.info("The KV cache is in FP8, unscaled: a checkpoint's scales for it are not used.")
    if skipped := config.shape.skipped_inputs:
        logger.info("Only the text model is loaded: %s are refused.", " and ".join(skipped))
    if backend.batch_invariant:
        logger.info("Batch invariance is on: a request gives the same tokens in any batch.")
    elif backend.name == "triton":
        logger.info("Rounding may change with the batch. To prevent that, set batch_invariant.")
    if config.ranks > 1:
        logger.info(
            "%d ranks: tensor parallel size %d, pipeline parallel size %d.",
            config.ranks,
            config.tensor_parallel_size,
            config.pipeline_parallel_size,
        )
