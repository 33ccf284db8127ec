"""All the routes of a cluster: the API, files and batches, and /status."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from prometheus_client.registry import Collector

from tailrace.api import errors
from tailrace.api.access import record_responses
from tailrace.api.app import create_app
from tailrace.api.responses.store import ResponseStore
from tailrace.batch.jobs.service import BatchService
from tailrace.config.server_args import ServerArgs
from tailrace.frontend.catalog import Catalog
from tailrace.serve.peers.calls import SAVE_URL


def create_cluster_app(
    catalog: Catalog,
    batches: BatchService,
    responses: ResponseStore | None,
    read_status: Callable[[], dict[str, Any]],
    args: ServerArgs,
    api_key: str | None,
    read_metrics: Callable[[], Awaitable[Collector]] | None = None,
) -> FastAPI:
    app = create_app(
        catalog,
        read_metrics=read_metrics,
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
        """The models, their worker groups with their ranks and load, and the routers."""
        return read_status()

    names = [entry.names[0] for entry in catalog.entries]
    record_responses(app, catalog.registry, names, access_log=args.enable_access_log)
    return app


def create_peer_app(
    catalog: Catalog, batches: BatchService, save_metrics: Callable[[], Awaitable[None]]
) -> FastAPI:
    """For the other routers, which have checked a call's key, and record its response."""
    app = FastAPI(openapi_url=None)
    app.state.input_threads = catalog.threads
    errors.add_handlers(app)
    app.include_router(batches.routes)
    app.post(SAVE_URL)(save_metrics)
    return app
