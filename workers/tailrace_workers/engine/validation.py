"""The engine's own check of a request. A mistake of the front end must cost only that request."""

import math
from typing import get_args

from tailrace_workers.protocol.messages import AddChoices, Range, Sampling

_RANGES = {
    name: annotation
    for name, hint in Sampling.__annotations__.items()
    for annotation in get_args(hint)
    if isinstance(annotation, Range)
}


def validation_error(
    request: AddChoices, vocab_size: int, max_length: int, has_lora: bool
) -> str | None:
    """Why the engine cannot run a request, or None if it can."""
    prompt = request.prompt_token_ids
    outputs = [choice.output_token_ids for choice in request.choices.values()]
    sampling = request.sampling
    if not prompt:
        return "the prompt is empty"
    if request.adapter and not has_lora:
        return "this engine takes no adapters; start it with enable_lora"
    length = len(prompt) + max([sampling.max_tokens, *map(len, outputs)])
    if length > max_length:
        return f"the sequence needs {length} tokens, but this engine holds at most {max_length}"
    if not all(sampling.bad_words):
        return "a bad word is empty"
    biased = [token for token, _ in sampling.logit_bias]
    for ids in (prompt, *outputs, biased, sampling.allowed_token_ids, *sampling.bad_words):
        if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
            return f"a token id is outside the vocabulary of {vocab_size}"
    if not all(math.isfinite(bias) for _, bias in sampling.logit_bias):
        return "logit_bias is out of range"
    if any(choice.choice_index < 0 for choice in request.choices.values()):
        return "a choice's index is negative"
    for name, allowed in _RANGES.items():
        value = getattr(sampling, name)
        if value is not None and not allowed.low <= value <= allowed.high:
            return f"{name} is out of range"
    return None
