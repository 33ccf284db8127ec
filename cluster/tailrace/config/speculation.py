"""Resolves `speculative_config` against the target model."""

import math
from collections.abc import Callable
from dataclasses import replace

from tailrace.config import eagle
from tailrace.config.engine_args import AsyncEngineArgs
from tailrace.config.model_files import locate, read_json
from tailrace.config.speculative_args import SpeculativeArgs
from tailrace.errors import StartupError
from tailrace_workers.protocol.checkpoint_files import fetch_optional
from tailrace_workers.protocol.config import EngineConfig, Speculation

_NGRAM_DRAFTS, _MODEL_DRAFTS = 8, 3
_DRAFT_CACHE_TOKENS = 2**15
_DRAFT_SEQUENCES = 64
_SHARED_ARGUMENTS = (
    "device",
    "dtype",
    "kernel_backend",
    "load_format",
    "enforce_eager",
    "download_dir",
)


def resolve_speculation(
    given: SpeculativeArgs,
    target: EngineConfig,
    resolve_engine: Callable[[AsyncEngineArgs], EngineConfig],
) -> Speculation:
    if given.model is None:
        return Speculation(given.num_speculative_tokens or _NGRAM_DRAFTS, given.ngram_sizes)
    max_drafts = given.num_speculative_tokens or _MODEL_DRAFTS
    model, revision, config_path = locate(given.model, given.revision)
    raw = read_json(config_path)
    if given.method == "eagle3" or (given.method is None and eagle.is_head(raw)):
        if target.pipeline_parallel_size > 1:
            raise StartupError(
                "eagle3 reads hidden states from several stages, so it needs "
                "pipeline_parallel_size 1; ngram and draft_model work in a pipeline"
            )
        return Speculation(max_drafts, eagle=eagle.read_head(model, revision, raw, target.shape))

    shared = {name: getattr(target, name) for name in _SHARED_ARGUMENTS}
    args = AsyncEngineArgs(model, revision=revision, quantization=given.quantization, **shared)
    draft = resolve_engine(args)
    _check_vocabularies(draft, target)
    length = min(
        draft.max_model_len, target.max_model_len, given.max_model_len or _DRAFT_CACHE_TOKENS
    )
    draft = replace(
        draft,
        max_model_len=length,
        max_num_seqs=_DRAFT_SEQUENCES,
        max_num_batched_tokens=target.max_num_batched_tokens or 512,
        num_gpu_blocks_override=math.ceil(
            (given.max_model_len or _DRAFT_CACHE_TOKENS) / draft.block_size
        ),
    )
    return Speculation(max_drafts, draft_model=draft)


def _check_vocabularies(draft: EngineConfig, target: EngineConfig) -> None:
    """Sizes may differ by their padding, so tokenizers are compared where both have one."""
    paths = [fetch_optional(*each.tokenizer_source, "tokenizer.json") for each in (draft, target)]
    vocabularies = [read_json(path).get("model") for path in paths if path]
    if len(vocabularies) == 2:
        first, second = (
            each.get("vocab") if isinstance(each, dict) else None for each in vocabularies
        )
        is_same = first == second
    else:
        is_same = draft.shape.vocab_size == target.shape.vocab_size
    if not is_same:
        raise StartupError(
            f"the draft model {draft.model} has another vocabulary than {target.model}"
        )
