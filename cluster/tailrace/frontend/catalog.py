"""A server's models, each with a front end of its own, found by a request's `model`."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from tailrace.errors import EngineDeadError
from tailrace.frontend.core import FrontEnd
from tailrace.frontend.served_models import unknown_model
from tailrace.inputs.threads import InputThreads
from tailrace.telemetry.metrics import Registry

Task = Literal["generate", "embed", "score"]


@dataclass
class CatalogEntry:
    names: Sequence[str]
    front_end: FrontEnd | None = None
    failure: str | None = None
    """Why it has no front end. Without either, its tokenizer is still loading."""
    adapter_names: Sequence[str] = ()
    """The configured ones, for as long as it has no front end to ask."""

    def open(self) -> FrontEnd:
        if self.front_end is None:
            state = f"could not start: {self.failure}" if self.failure else "is starting"
            raise EngineDeadError(f"this model {state}")
        return self.front_end

    @property
    def cause_of_failure(self) -> str | None:
        """Of its front end, or of its groups."""
        return self.front_end.dispatcher.start_failure if self.front_end else self.failure

    @property
    def state(self) -> Literal["ready", "idle", "starting", "failed"]:
        if self.cause_of_failure:
            return "failed"
        if self.front_end and self.front_end.dispatcher.replicas:
            return "ready"
        return "idle" if self.front_end and self.front_end.dispatcher.is_idle else "starting"

    def serves(self, name: str) -> bool:
        adapters = self.front_end.models.adapters if self.front_end else self.adapter_names
        return name in self.names or name in adapters

    def does(self, task: Task) -> bool:
        if self.front_end is None:
            return False
        pooling = self.front_end.checkpoint.engine.shape.pooling
        return task == ("generate" if pooling is None else "score" if pooling.is_score else "embed")


class Catalog:
    def __init__(self, entries: Sequence[CatalogEntry]) -> None:
        self.entries = entries
        self.registry = Registry()
        """For the metrics that belong to no one model's front end."""
        self.threads = InputThreads()
        """For bodies, whose model is not yet known."""

    @classmethod
    def of(cls, given: "FrontEnd | Self") -> Self:
        if not isinstance(given, FrontEnd):
            return given
        catalog = cls([CatalogEntry(given.checkpoint.served_names, given)])
        catalog.registry, catalog.threads = given.metrics.registry, given.processor.threads
        return catalog

    @property
    def names(self) -> list[str]:
        """Without those of adapters."""
        return [name for entry in self.entries for name in entry.names]

    @property
    def front_ends(self) -> list[FrontEnd]:
        return [entry.front_end for entry in self.entries if entry.front_end]

    def entry_for(self, name: object, task: Task = "generate") -> CatalogEntry:
        """Without a name, the first that does the task. A lone model checks names itself."""
        if len(self.entries) == 1:
            return self.entries[0]
        if not (name and isinstance(name, str)):
            for wanted in (task, "embed") if task == "score" else (task,):
                # One that is not up may be the first, and another must not answer in its place.
                for entry in self.entries:
                    if entry.front_end is None or entry.does(wanted):
                        return entry
            return self.entries[0]
        if found := next((entry for entry in self.entries if entry.serves(name)), None):
            return found
        adapters = [each for front_end in self.front_ends for each in front_end.models.adapters]
        raise unknown_model(name, [*self.names, *adapters])

    def entry_for_body(self, fields: object, task: Task = "generate") -> CatalogEntry:
        return self.entry_for(fields.get("model") if isinstance(fields, dict) else None, task)

    def check_health(self) -> None:
        """Raises unless some model is healthy, so that none takes the others out of service."""
        for entry in self.entries[1:]:
            with contextlib.suppress(EngineDeadError):
                return entry.open().check_health()
        return self.entries[0].open().check_health()

    def collect(self) -> Iterator[Metric]:
        """A family comes once for each model."""
        registries = [self.registry, *(each.metrics.registry for each in self.front_ends)]
        for registry in dict.fromkeys(registries):
            yield from registry.collect()
        for entry in self.entries:
            if entry.front_end is None:  # So that dashboards and alerts know of it.
                groups = GaugeMetricFamily("tailrace_healthy_groups", "", labels=["model_name"])
                groups.add_metric(entry.names[:1], 0)
                yield groups
