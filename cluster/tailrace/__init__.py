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
    Logprob,
    RequestMetrics,
    RequestOutput,
    ToolCall,
)
from tailrace.params import (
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
    "EngineArgs",
    "EngineDeadError",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StartupError",
    "StreamingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "__version__",
]
