"""A validated, tokenised request, ready for dispatch."""

import dataclasses
from dataclasses import dataclass

from tailrace.config.lora_modules import NamedAdapter
from tailrace.params import SamplingParams, StreamingParams
from tailrace.tools.expected_reply import ExpectedReply
from tailrace_workers.protocol.messages import Sampling


@dataclass(frozen=True)
class Request:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    streaming: StreamingParams
    sampling: Sampling
    arrival: float
    priority: int = 0
    cache_salt: str | None = None
    expected: ExpectedReply = dataclasses.field(default_factory=ExpectedReply)
    adapter: NamedAdapter | None = None
    second_segment: int | None = None
    """In a pair of texts that is scored, the position at which the second begins."""
