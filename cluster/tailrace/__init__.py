"""Tailrace: LLM serving with exact streams. The names in `__all__` are the public interface."""

from importlib.metadata import version

from tailrace.async_llm import AsyncLLM
from tailrace.config.engine_args import AsyncEngineArgs
from tailrace.errors import EngineDeadError, InvalidRequestError, StartupError
from tailrace.llm import LLM
from tailrace.lora_request import LoRARequest
from tailrace.outputs import (
    ChatMessage,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    ToolCall,
)
from tailrace.params import (
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
    StreamingParams,
    StructuredOutputsParams,
)
from tailrace.prompts import TextPrompt, TokensPrompt

__version__ = version("tailrace")

EngineArgs = AsyncEngineArgs

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "ChatMessage",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineDeadError",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StartupError",
    "StreamingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "__version__",
]
