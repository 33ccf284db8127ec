"""What a server takes beside the engine arguments."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from tailrace.config import origins
from tailrace.config.engine_args import AsyncEngineArgs, Name, Seconds, Size
from tailrace.telemetry.logs import LogFormat, LogLevel

MAX_ROUTERS = 128


class ServerArgs(AsyncEngineArgs):
    """The keys under `args:` in a Serve config file, and the flags of `tailrace serve`."""

    models: list[Name | dict[str, Any]] = Field(default=[])
    """More models. Each is a name, or JSON with `model` and keys that replace the inherited."""
    num_routers: Annotated[int, Field(ge=1, le=MAX_ROUTERS)] | None = None
    """Processes that serve the API. By default one for every two GPUs that the models may use."""
    node_resource: Name | None = None
    """A custom resource of Ray, of which each pipeline stage takes 1. It picks a model's nodes."""
    num_replicas: PositiveInt = 1
    """Worker groups, each with a whole copy of the model."""
    min_replicas: NonNegativeInt | None = None
    """With `max_replicas`, the fewest groups. By default `num_replicas`. 0 frees an idle model."""
    max_replicas: PositiveInt | None = None
    """Turns autoscaling on, up to this many groups."""
    upscale_delay_s: Seconds = 10
    """How long more groups must be wanted before they are started."""
    downscale_delay_s: Seconds = 300
    """How long fewer groups must suffice before one is drained."""
    routing: Literal["prefix", "round_robin"] = "prefix"
    """`prefix` prefers the group that has probably cached a prompt's beginning."""
    max_queued_requests: PositiveInt = 2048
    """With this many requests waiting, a new one gets a 503."""
    queue_timeout_s: Annotated[Seconds, Field(gt=0)] | None = None
    """A request that has not begun after this long gets an error."""
    max_retries: NonNegativeInt = 3
    """How often a request goes on after the loss of its group. 0 turns failover off."""
    restart_timeout_s: Annotated[Seconds, Field(gt=0)] = 600
    """How long requests wait for a lost group's replacement when no other is up."""
    standby_ranks: bool = True
    """Keep an idle process for each rank, which makes a restart much shorter."""
    drain_timeout_s: Seconds = 120
    """How long open calls may go on when their group retires, or the server stops."""
    data_dir: Name = "~/.local/share/tailrace"
    """Where uploaded files, batch jobs and stored responses are kept."""
    store_responses: bool = True
    """Keep responses, with their prompts, for `previous_response_id` and for retrieval."""
    response_store_days: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 30
    """How long a stored response lasts."""
    response_store_bytes: Size = 2**30
    """Past this size, the oldest stored responses go."""
    allowed_origins: list[str] = Field(default=[])
    """The origins whose web pages may call the API (CORS), or `*`."""
    allow_runtime_lora_updating: bool = False
    """Add the routes that load and unload adapters. They let a caller read the server's files."""
    log_format: LogFormat = "text"
    """`json` writes one object a line, with request ids."""
    log_level: LogLevel = "info"
    """Less urgent lines are left out."""
    enable_access_log: bool = True
    """Log a line for each HTTP call, except to /health and /metrics."""
    enable_log_requests: bool = False
    """Log each request with its prompt."""

    @property
    def fewest_replicas(self) -> int:
        """`min_replicas`, with its default applied."""
        return self.num_replicas if self.min_replicas is None else self.min_replicas

    @property
    def initial_replicas(self) -> int:
        return max(self.num_replicas, self.fewest_replicas)

    @property
    def is_autoscaled(self) -> bool:
        return bool(self.max_replicas) or self.min_replicas == 0

    @property
    def most_replicas(self) -> int:
        """`max_replicas`, or the fixed count without autoscaling."""
        return self.max_replicas or self.num_replicas

    @property
    def most_ranks(self) -> int:
        return self.most_replicas * self.tensor_parallel_size * self.pipeline_parallel_size

    @field_validator("data_dir", mode="before")
    @classmethod
    def _check_folder(cls, folder: object) -> object:
        if isinstance(folder, str) and re.match(r"\w+://|\$", folder):
            raise ValueError("must be a folder's path; URLs and $VARIABLES are not resolved")
        return os.fspath(folder) if isinstance(folder, os.PathLike) else folder

    @field_validator("log_level", mode="before")
    @classmethod
    def _accept_capitals(cls, level: object) -> object:
        return level.lower() if isinstance(level, str) else level

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _accept_one_origin(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    @field_validator("allowed_origins")
    @classmethod
    def _parse_origins(cls, entries: list[str]) -> list[str]:
        return origins.parse(entries)

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        if self.min_replicas and not self.max_replicas:
            raise ValueError("min_replicas needs max_replicas; for a fixed count set num_replicas")
        if self.max_replicas and self.max_replicas < max(self.fewest_replicas, self.num_replicas):
            raise ValueError("max_replicas must be at least min_replicas and num_replicas")
        return self
