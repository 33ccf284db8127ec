"""The ingress deployment: each model's front end, and the HTTP routes."""

import asyncio
import logging
import os
import time
from collections.abc import Coroutine
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from tailrace.api.responses.background.service import BackgroundResponses
from tailrace.api.responses.database import Database
from tailrace.api.responses.store import ResponseStore
from tailrace.batch.jobs.service import BatchService
from tailrace.config.api_key import read_api_key, warn_if_open
from tailrace.errors import StartupError
from tailrace.frontend.catalog import Catalog, CatalogEntry
from tailrace.serve.deployment_spec import DeploymentSpec, FailedModel, digest
from tailrace.serve.drain import drain
from tailrace.serve.model_service import ModelService
from tailrace.serve.peers.calls import PeerCalls
from tailrace.serve.peers.folder import RouterFolder
from tailrace.serve.peers.metrics import ClusterMetrics
from tailrace.serve.router_host import RouterHost
from tailrace.serve.routes import create_cluster_app, create_peer_app
from tailrace.serve.settings import STOP_MARGIN_SECONDS
from tailrace.serve.start_attempts import current_attempt
from tailrace.telemetry.load_log import log_load
from tailrace.telemetry.logs import configure_logging

logger = logging.getLogger(__name__)

_DAY = 24 * 3600
_POLL_SECONDS = 0.05
_TOKENIZERS_SECONDS = 60
"""A model without its tokenizer refuses requests, which an old router could still serve."""


class Router:
    async def __init__(  # type: ignore[misc]
        self, models: list[DeploymentSpec | FailedModel], groups: dict[str, DeploymentHandle[Any]]
    ) -> None:
        """Serve awaits this, so the application is running only once it can serve a request."""
        self._tasks: list[asyncio.Task[Any]] = []
        self._is_started = False
        self._args = next(each.args for each in models if isinstance(each, DeploymentSpec))
        self._host = RouterHost()
        configure_logging(self._args.log_format, self._args.log_level)
        if cause := (await asyncio.to_thread(current_attempt)).final_cause:
            raise StartupError(cause)
        try:
            self._api_key = read_api_key()
        except StartupError as error:
            logger.error("Tailrace cannot start: %s", error)
            raise
        app_name = serve.get_replica_context().app_name
        self._folder = RouterFolder(self._host.session_folder / f"tailrace-{digest(app_name)}")
        self._services: list[ModelService] = []
        self._catalog = Catalog([self._add_model(model, groups) for model in models])
        self._build_apps()
        await self._warn_about_set_up()
        loading = asyncio.Lock()
        self._run(self._folder.refresh_forever(), *(each.run(loading) for each in self._services))
        await self._until_ready()
        self._is_started = True
        self._batches.start()
        if self._responses and self._background:
            self._run(self._responses.sweep_forever(), self._background.take_over())
        self._run(self._host.accept_faster(), self._drain_on_stop())
        self._run(log_load(self._metrics.read_if_first))
        names = [entry.names[0] for entry in self._catalog.entries if entry.state != "failed"]
        guard = "with an API key" if self._api_key else "with no API key"
        logger.info("Tailrace is ready to serve %s, %s.", ", ".join(names), guard)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def __del__(self) -> None:
        """Serve awaits this once the last call has ended."""
        was_started, self._is_started = self._is_started, False
        if was_started:
            await self._batches.close()
            await self._hand_over_responses()
            await self._metrics.save()
        while self._tasks:
            self._tasks.pop().cancel()
        if was_started:
            for front_end in self._catalog.front_ends:
                front_end.shutdown()

    def _add_model(
        self, model: DeploymentSpec | FailedModel, groups: dict[str, DeploymentHandle[Any]]
    ) -> CatalogEntry:
        if isinstance(model, FailedModel):
            return CatalogEntry(model.names, failure=model.cause)
        self._services.append(ModelService(model, groups[model.name], self._folder))
        return self._services[-1].entry

    def _build_apps(self) -> None:
        args, catalog, calls = self._args, self._catalog, PeerCalls(self._folder)
        self._metrics = ClusterMetrics(self._folder, calls, catalog)
        self._batches = BatchService(catalog, args.data_dir, calls)
        self._responses = None
        if args.store_responses:
            max_age = args.response_store_days * _DAY
            database = Database(args.data_dir, max_age, args.response_store_bytes)
            self._responses = ResponseStore(database, catalog.registry)
        self._app = create_cluster_app(
            catalog,
            self._batches,
            self._responses,
            self._status,
            args,
            self._api_key,
            self._metrics.read,
        )
        self._background: BackgroundResponses | None = self._app.state.background_responses
        self._run(calls.serve(create_peer_app(catalog, self._batches, self._metrics.save)))

    def _run(self, *loops: Coroutine[Any, Any, Any]) -> None:
        for task in map(asyncio.create_task, loops):
            task.add_done_callback(_log_failure)
            self._tasks.append(task)

    async def _until_ready(self) -> None:
        """One model is enough. Requests for the others wait for their groups."""
        entries, deadline = self._catalog.entries, time.monotonic() + _TOKENIZERS_SECONDS
        while True:
            if all(entry.state == "failed" for entry in entries):
                if not any(
                    service.spec.may_fail and service.replicas for service in self._services
                ):
                    raise StartupError(entries[0].cause_of_failure)
                return
            has_tokenizers = all(service.has_tried_tokenizer for service in self._services)
            has_tokenizers |= time.monotonic() > deadline
            if has_tokenizers and any(entry.state in ("ready", "idle") for entry in entries):
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _status(self) -> dict[str, Any]:
        managers = {each.entry.names[0]: each.replicas for each in self._services if each.replicas}
        backends = {name: manager.backend for name, manager in managers.items()}
        self._folder.refresh()
        routers = self._folder.others | {self._folder.slot: os.getpid()}
        return {
            "backend": next(filter(None, backends.values()), ""),
            "groups": [group for manager in managers.values() for group in manager.status()],
            "models": [
                {
                    "name": entry.names[0],
                    "state": entry.state,
                    "backend": backends.get(entry.names[0], ""),
                    "error": entry.cause_of_failure,
                }
                for entry in self._catalog.entries
            ],
            "routers": [
                {"id": slot, "pid": routers[slot], "is_this": slot == self._folder.slot}
                for slot in sorted(routers)
            ],
        }

    async def _warn_about_set_up(self) -> None:
        warn_if_open(*await self._host.address(), self._api_key)
        if not await self._host.has_hook():
            logger.warning(
                "Serve was started without the `controller_options` of configs/llama.yaml, so it "
                "misses some hang-ups, and cuts streams when it stops."
            )

    async def _hand_over_responses(self) -> None:
        if self._background:
            await self._background.close()

    async def _drain_on_stop(self) -> None:
        await self._host.until_stopped()
        limit = await self._host.shutdown_seconds()
        most = limit - STOP_MARGIN_SECONDS if limit else float("inf")
        seconds = {each: min(each.spec.args.drain_timeout_s, most) for each in self._services}
        # Jobs stop at once, so that another router can take them over.
        self._run(self._batches.close())
        if self._background:
            self._background.stop_taking_over()
        logger.info(
            "The router is stopping. Open calls have %g s to finish.", max(seconds.values())
        )
        self._run(
            *(drain(each, seconds[each], self._hand_over_responses) for each in self._services)
        )


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.error("A task of the router failed.", exc_info=error)
