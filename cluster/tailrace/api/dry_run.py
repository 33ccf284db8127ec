"""Checks requests without an engine, for `run-batch --dry-run`."""

from tailrace.api import errors
from tailrace.api.endpoints import (
    CHAT_URL,
    EMBEDDINGS_URL,
    RERANK_URLS,
    RESPONSES_URL,
    SCORE_URLS,
    prepare,
)
from tailrace.api.generation import Json
from tailrace.api.openai.schemas import ChatBody, CompletionBody, validate_body
from tailrace.api.pooling.schemas import EmbeddingsBody, RerankBody, ScoreBody
from tailrace.api.responses.schemas import ResponsesBody
from tailrace.config.checkpoint import Checkpoint
from tailrace.config.lora_modules import NamedAdapter
from tailrace.errors import InvalidRequestError
from tailrace.frontend.served_models import ServedModels
from tailrace.inputs.chat import Chat
from tailrace.inputs.pooling import PoolingProcessor
from tailrace.inputs.processor import InputProcessor, Prompt
from tailrace.inputs.request import Request
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.params import SamplingParams, StreamingParams


def check_without_model(url: str, fields: object) -> None:
    if url == RESPONSES_URL:
        validate_body(fields, ResponsesBody)
    elif url == EMBEDDINGS_URL:
        validate_body(EmbeddingsBody.with_own_names(fields), EmbeddingsBody)
    elif url in (*SCORE_URLS, *RERANK_URLS):
        validate_body(
            ScoreBody.with_own_names(fields), ScoreBody if url in SCORE_URLS else RerankBody
        )
    else:
        validate_body(fields, ChatBody if url == CHAT_URL else CompletionBody).sampling_params()


class DryRun:
    """Checks bodies with no engine, as a server would whose KV cache holds the model's length."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self.checkpoint = checkpoint
        self.tokenizer = tokenizer
        self.models = ServedModels(checkpoint)
        self.processor = InputProcessor(checkpoint, tokenizer)
        self.pooling = PoolingProcessor(checkpoint, tokenizer, self.processor.threads)

    async def check(self, url: str, fields: object) -> tuple[int, Json]:
        """The status and the error, or 200 with the tokens that the request may take."""
        try:
            requests = (await prepare(self, url, fields, "check")).requests
        except InvalidRequestError as error:
            return errors.describe(error)
        return 200, {
            "prompt_tokens": sum(len(request.prompt_token_ids) for request in requests),
            "max_completion_tokens": sum(r.sampling.max_tokens * r.params.n for r in requests),
        }

    async def prepare(
        self,
        request_id: str,
        prompt: Prompt | Chat,
        params: SamplingParams | None,
        streaming: StreamingParams | None = None,
        *,
        shorten_output: bool,
        priority: int,
        adapter: NamedAdapter | None,
    ) -> Request:
        return await self.processor.prepare(
            request_id,
            prompt,
            params,
            streaming,
            engine_limit=self.checkpoint.engine.max_model_len,
            shorten_output=shorten_output,
            priority=priority,
        )
