"""What `generate` yields. Tailrace never changes an output after yielding it."""

from dataclasses import dataclass, field

from tailrace.lora_request import LoRARequest


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability under the model, before any sampling setting. Rank 1 is the top."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass(slots=True)
class ToolCall:
    """`arguments` is JSON. In a stream, only a call's first delta has its `id` and `name`."""

    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass(slots=True)
class ChatMessage:
    """A chat's reply, parsed. In a stream, it holds what is new."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(slots=True)
class CompletionOutput:
    """One choice. `stop_reason` is the stop string or id that ended it, and None for EOS."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: int | str | None
    message: ChatMessage | None = None
    """Only for a conversation."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """`arrival_time` is Unix time. Each `_ts` is of `time.monotonic`, and 0 until it happens."""

    num_generation_tokens: int
    arrival_time: float
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    first_token_latency: float


@dataclass(slots=True)
class RequestOutput:
    """In DELTA mode, the three prompt fields are None after the first output."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int] | None
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics | None = field(default=None, compare=False)
    lora_request: LoRARequest | None = None


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class ScoringRequestOutput:
    """With an embedding model, `prompt_token_ids` are the document's alone."""

    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True
