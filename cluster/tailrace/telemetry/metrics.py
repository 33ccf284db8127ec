"""Prometheus metrics. Those that start with `vllm:` have vLLM's names, labels and bucket edges."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric

from tailrace.telemetry.histograms import Histogram, HistogramFamily
from tailrace_workers.protocol.config import EngineConfig
from tailrace_workers.protocol.messages import SchedulerStats, StepOutputs

# fmt: off
_FIRST_TOKEN_SECONDS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
    1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)
_TOKEN_SECONDS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
_REQUEST_SECONDS = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_PAUSE_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_CHUNK_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Registry(CollectorRegistry):
    def __init__(self) -> None:
        super().__init__()
        self.refreshers: list[Callable[[], None]] = []

    def collect(self) -> Iterator[Metric]:
        for refresh in self.refreshers:
            refresh()
        for family in super().collect():
            # These would double the size of a scrape, and vLLM has none.
            family.samples = [one for one in family.samples if not one.name.endswith("_created")]
            yield family


class _Families:
    """Makes each family of series when its first series is asked for."""

    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        self._registry = registry
        self._model_name = model_name
        self._families: dict[str, Any] = {}

    def counter(self, name: str, description: str, **labels: object) -> Counter:
        series: Counter = self._series(partial(Counter, name, description), name, labels)
        return series

    def gauge(self, name: str, description: str, **labels: object) -> Gauge:
        series: Gauge = self._series(partial(Gauge, name, description), name, labels)
        return series

    def histogram(
        self, name: str, description: str, buckets: Sequence[float], **labels: object
    ) -> Histogram:
        make = partial(HistogramFamily, name, description, buckets)
        series: Histogram = self._series(make, name, labels)
        return series

    def _series(self, make: Callable[..., Any], name: str, labels: dict[str, object]) -> Any:
        labels = {"model_name": self._model_name, **labels}
        if name not in self._families:
            self._families[name] = make(labelnames=list(labels), registry=self._registry)
        return self._families[name].labels(**labels)


class Metrics:
    def __init__(self, model_name: str, config: EngineConfig) -> None:
        self.registry = Registry()
        self.engines: dict[int, EngineMetrics] = {}
        self._config = config
        self._families = _Families(self.registry, model_name)
        self.engine(0)
        families = self._families
        self.healthy_groups = families.gauge(
            "tailrace_healthy_groups", "Groups that take requests."
        )
        self.is_idle = families.gauge("tailrace_model_idle", "1 while it has given its groups up.")
        self.resumed_streams = families.counter(
            "tailrace_resumed_streams", "Requests that went on after their group left."
        )
        self.resume_pause = families.histogram(
            "tailrace_resume_pause_seconds",
            "From a resumed request's last token in one group to its next.",
            _PAUSE_SECONDS,
        )
        self.chunk_tokens = families.histogram(
            "tailrace_chunk_tokens", "Tokens in a streamed chunk.", _CHUNK_TOKENS
        )
        self.rejections = {
            reason: families.counter(
                "tailrace_rejected_requests", "Requests turned away.", reason=reason
            )
            for reason in ("queue_full", "queue_timeout", "retries")
        }
        self._adapters = Gauge(
            "vllm:lora_requests_info",
            "The adapters of open requests, as labels. The value is the time.",
            ["max_lora", "running_lora_adapters", "waiting_lora_adapters"],
            registry=self.registry if config.max_loras else None,
        )

    def engine(self, index: int) -> "EngineMetrics":
        if index not in self.engines:
            self.engines[index] = EngineMetrics(self._families, index, self._config)
        return self.engines[index]

    def set_adapters(self, running: Iterable[str], waiting: Iterable[str]) -> None:
        """One series, which replaces the last, so that sets of names do not pile up."""
        self._adapters.clear()
        self._adapters.labels(
            max_lora=self._config.max_loras,
            running_lora_adapters=",".join(sorted(running)),
            waiting_lora_adapters=",".join(sorted(waiting)),
        ).set_to_current_time()

    def before_scrape(self, refresh: Callable[[], None]) -> None:
        """Gauges are set only when they are read, which costs a step nothing."""
        self.registry.refreshers.append(refresh)


class EngineMetrics:
    """The series of one `engine` label, which a replica shares with those that replace it."""

    def __init__(self, families: _Families, index: int, config: EngineConfig) -> None:
        self._families = families
        self._index = index
        self._config = config
        self._cache_info: Gauge | None = None

        def counter(name: str, description: str, **labels: str) -> Counter:
            return families.counter(f"vllm:{name}", description, engine=index, **labels)

        def gauge(name: str, description: str) -> Gauge:
            return families.gauge(f"vllm:{name}", description, engine=index)

        def histogram(name: str, description: str, buckets: Sequence[float]) -> Histogram:
            return families.histogram(f"vllm:{name}", description, buckets, engine=index)

        def phase(name: str, description: str) -> Histogram:
            return histogram(f"{name}_seconds", description, _REQUEST_SECONDS)

        def length(name: str, description: str) -> Histogram:
            buckets = [step * 10**power for power in range(9) for step in (1, 2, 5)]
            return histogram(name, description, [n for n in buckets if n <= config.max_model_len])

        self._running = gauge("num_requests_running", "Sequences that hold KV cache blocks.")
        self._waiting = gauge("num_requests_waiting", "Sequences in a queue.")
        self._cache_usage = gauge("kv_cache_usage_perc", "The fullest cache pool's share in use.")
        self._prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that were processed.")
        self._generation_tokens = counter("generation_tokens", "Tokens in outputs.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up in the cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        self._preemptions = counter("num_preemptions", "Sequences sent back to wait for memory.")
        self.endings = {
            reason: counter("request_success", "Ended sequences.", finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        self.time_to_first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_SECONDS
        )
        self.inter_token_latency = histogram(
            "inter_token_latency_seconds", "From one token to the next.", _TOKEN_SECONDS
        )
        self.time_per_output_token = histogram(
            "request_time_per_output_token_seconds", "A sequence's mean of those.", _TOKEN_SECONDS
        )
        self.latency = phase("e2e_request_latency", "From arrival to the end.")
        self.queue_time = phase("request_queue_time", "From arrival to the first step.")
        self.prefill_time = phase("request_prefill_time", "From the first step to the first token.")
        self.decode_time = phase("request_decode_time", "From the first token to the last.")
        self.request_prompt_tokens = length("request_prompt_tokens", "A sequence's prompt.")
        self.request_generation_tokens = length("request_generation_tokens", "A sequence's output.")
        self.longest_choice = length("request_max_num_generation_tokens", "The longest choice.")
        self._step_tokens = histogram("iteration_tokens_total", "Tokens in a step.", _STEP_TOKENS)
        self._accepted_at: list[Counter] = []
        if config.speculation:
            self._verifications = counter("spec_decode_num_drafts", "Runs of drafts verified.")
            self._drafts = counter("spec_decode_num_draft_tokens", "Tokens drafted.")
            self._accepted = counter("spec_decode_num_accepted_tokens", "Drafts that were right.")
            name, description = "spec_decode_num_accepted_tokens_per_pos", "Those, by position."
            positions = map(str, range(config.speculation.max_drafts))
            self._accepted_at = [counter(name, description, position=each) for each in positions]
        self._is_up = families.gauge("tailrace_group_up", "1 while it serves.", engine=index)
        self.restarts = families.counter(
            "tailrace_group_restarts", "Groups that died or froze.", engine=index
        )

    def describe_cache(self, cache_tokens: int) -> None:
        """Only the label's first replica is described: a size that varied would add series."""
        config = self._config
        self._cache_info = self._cache_info or self._families.gauge(
            "vllm:cache_config_info",
            "The KV cache's settings, as labels.",
            engine=self._index,
            block_size=config.block_size,
            num_gpu_blocks=cache_tokens // config.block_size,
            enable_prefix_caching=config.enable_prefix_caching,
            gpu_memory_utilization=config.gpu_memory_utilization,
        )
        self._cache_info.set(1)

    def count_prompt(self, tokens: int, cached_tokens: int) -> None:
        self._prompt_tokens.inc(tokens)
        if self._config.enable_prefix_caching:
            self._queries.inc(tokens)
            self._hits.inc(cached_tokens)

    def count_drafts(self, drafted: int, accepted: int) -> None:
        self._verifications.inc()
        self._drafts.inc(drafted)
        self._accepted.inc(accepted)
        for counter in self._accepted_at[:accepted]:
            counter.inc()

    def count_step(self, step: StepOutputs, generated_tokens: int) -> None:
        self._generation_tokens.inc(generated_tokens)
        if step.preemptions:
            self._preemptions.inc(step.preemptions)
        if step.computed_tokens:
            self._step_tokens.observe(step.computed_tokens)

    def set_gauges(self, stats: SchedulerStats, is_up: bool) -> None:
        self._running.set(stats.running)
        self._waiting.set(stats.waiting)
        self._cache_usage.set(stats.kv_cache_usage)
        self._is_up.set(1 if is_up else 0)
