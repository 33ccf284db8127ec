"""What `AsyncLLM`, `LLM`, batches and the HTTP routes share: requests in, collectors out."""

import dataclasses

from tailrace.config.checkpoint import Checkpoint
from tailrace.config.lora_modules import NamedAdapter
from tailrace.dispatch.dispatcher import Dispatcher
from tailrace.dispatch.engine_client import EngineHandle
from tailrace.dispatch.peers import Peers
from tailrace.dispatch.policy import Policy
from tailrace.dispatch.request_stats import RequestStats
from tailrace.errors import EngineDeadError
from tailrace.frontend.served_models import ServedModels
from tailrace.inputs.chat import Chat
from tailrace.inputs.pooling import PoolingProcessor
from tailrace.inputs.processor import InputProcessor, Prompt
from tailrace.inputs.request import Request
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.params import SamplingParams, StreamingParams
from tailrace.streaming.collector import Collector
from tailrace.telemetry.metrics import Metrics


class FrontEnd:
    """It lives on one event loop at a time."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        engine: EngineHandle | None,
        policy: Policy | None = None,
        peers: Peers | None = None,
    ) -> None:
        """In a cluster there is no `engine` yet: replicas are added as they start."""
        self.checkpoint = checkpoint
        self.tokenizer = tokenizer
        self.models = ServedModels(checkpoint)
        self.processor = InputProcessor(checkpoint, tokenizer)
        self.pooling = PoolingProcessor(checkpoint, tokenizer, self.processor.threads)
        self.metrics = Metrics(checkpoint.served_names[0], checkpoint.engine)
        self.dispatcher = Dispatcher(
            policy or Policy(), self.metrics, peers or Peers(), checkpoint.engine.max_model_len
        )
        self._cache_resets = 0
        if engine:
            self.dispatcher.add_replica(engine)

    @property
    def max_model_len(self) -> int:
        return min(self.checkpoint.engine.max_model_len, self.dispatcher.max_length)

    def check_health(self) -> None:
        """Raises unless a request would be served at once, or would start an idle model."""
        self.check_open()
        if not (self.dispatcher.replicas or self.dispatcher.starts_on_demand):
            raise EngineDeadError("no worker group is up; a new one is starting")

    def check_admission(self) -> None:
        """Call it before a live caller's requests are prepared, and again before they start."""
        self.check_open()
        self.dispatcher.check_room()

    async def prepare(
        self,
        request_id: str,
        prompt: Prompt | Chat,
        params: SamplingParams | None,
        streaming: StreamingParams | None = None,
        *,
        shorten_output: bool = True,
        priority: int = 0,
        adapter: NamedAdapter | None = None,
    ) -> Request:
        request = await self.processor.prepare(
            request_id,
            prompt,
            params,
            streaming,
            engine_limit=self.dispatcher.max_length,
            shorten_output=shorten_output,
            priority=priority,
        )
        return dataclasses.replace(request, adapter=adapter) if adapter else request

    def start(self, request: Request) -> Collector:
        """The caller must see to `abort`, unless it gets the last output."""
        return self.start_with_stats(request)[0]

    def start_with_stats(self, request: Request) -> tuple[Collector, RequestStats]:
        self.check_open()
        if self._cache_resets:
            salt = f"{self._cache_resets}\0{request.cache_salt or ''}"
            request = dataclasses.replace(request, cache_salt=salt)
        collector = self.new_collector(request)
        return collector, self.dispatcher.add(collector)

    def new_collector(self, request: Request) -> Collector:
        return Collector(request, self.tokenizer, self.metrics.chunk_tokens.observe)

    def resume(self, collector: Collector) -> None:
        """Like `start`, for a new collector that has replayed the output so far."""
        self.check_open()
        self.dispatcher.add(collector)

    def reset_prefix_cache(self) -> None:
        """Later requests get other hashes, so no block cached so far is found again."""
        self._cache_resets += 1

    def abort(self, collector: Collector) -> None:
        """Does nothing to a request that has ended."""
        self.dispatcher.abort(collector)

    def shutdown(self) -> None:
        self.dispatcher.shutdown()

    def check_open(self) -> None:
        """Raises unless a request would be served, now or after a start."""
        self.dispatcher.check_open()
        self.dispatcher.listen_unless_listening()
