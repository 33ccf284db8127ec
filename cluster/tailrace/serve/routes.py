"""All the routes of a cluster: the API, files and batches, and /status."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI

from tailrace.api.access import record_responses
from tailrace.api.app import create_app
from tailrace.api.responses.store import ResponseStore
from tailrace.batch.jobs.service import BatchService
from tailrace.config.server_args import ServerArgs
from tailrace.frontend.core import FrontEnd


def create_cluster_app(
    front_end: FrontEnd,
    batches: BatchService,
    responses: ResponseStore | None,
    read_status: Callable[[], dict[str, Any]],
    args: ServerArgs,
    api_key: str | None,
) -> FastAPI:
    app = create_app(
        front_end,
        api_key=api_key,
        allowed_origins=args.allowed_origins,
        enable_log_requests=args.enable_log_requests,
        allow_runtime_lora_updating=args.allow_runtime_lora_updating,
        response_store=responses,
        host_echoes_request_id=True,
    )
    app.include_router(batches.routes)

    @app.get("/status")
    async def status() -> dict[str, Any]:
        """The worker groups, with their ranks and load."""
        return read_status()

    model_name = front_end.checkpoint.served_names[0]
    record_responses(app, front_end.metrics.registry, model_name, access_log=args.enable_access_log)
    return app
