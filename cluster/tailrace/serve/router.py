"""The ingress deployment: the front end and its HTTP routes."""

import asyncio
import logging
from functools import partial
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from tailrace.api.responses.database import Database
from tailrace.api.responses.store import ResponseStore
from tailrace.batch.jobs.service import BatchService
from tailrace.config.api_key import read_api_key, warn_if_open
from tailrace.config.retry import retry_transient
from tailrace.dispatch.policy import Policy
from tailrace.errors import StartupError
from tailrace.frontend.core import FrontEnd
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.serve.deployment_spec import DeploymentSpec
from tailrace.serve.drain import STOP_MARGIN_SECONDS, drain
from tailrace.serve.replica_manager import ReplicaManager
from tailrace.serve.router_host import RouterHost
from tailrace.serve.routes import create_cluster_app
from tailrace.serve.start_attempts import current_attempt
from tailrace.telemetry.load_log import log_load
from tailrace.telemetry.logs import configure_logging

logger = logging.getLogger(__name__)

_DAY = 24 * 3600


class Router:
    async def __init__(self, spec: DeploymentSpec, _groups: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        """Serve awaits this, so the application is running only once it can serve a request.

        The handle only puts the groups into the application: its calls would go to any replica.
        """
        self._args = spec.args
        checkpoint = spec.checkpoint
        self._tasks: list[asyncio.Task[None]] = []
        self._host = RouterHost()
        configure_logging(self._args.log_format, self._args.log_level)
        if cause := (await asyncio.to_thread(current_attempt)).final_cause:
            raise StartupError(cause)
        load_tokenizer = partial(Tokenizer.of, checkpoint)
        try:
            self._api_key = read_api_key()
            tokenizer = await asyncio.to_thread(retry_transient, load_tokenizer)
        except StartupError as error:
            logger.error("Tailrace cannot start: %s", error)
            raise
        await self._warn_about_set_up()
        self._front_end = FrontEnd(checkpoint, tokenizer, None, Policy.for_cluster(self._args))
        app_name = serve.get_replica_context().app_name
        self._replicas = ReplicaManager(spec, app_name, self._front_end.dispatcher)
        self._batches = BatchService(
            self._front_end, self._args.data_dir, groups=self._args.most_replicas
        )
        self._responses = None
        if self._args.store_responses:
            args, registry = self._args, self._front_end.metrics.registry
            database = Database(
                args.data_dir, args.response_store_days * _DAY, args.response_store_bytes
            )
            self._responses = ResponseStore(database, registry)
            self._tasks.append(asyncio.create_task(self._responses.sweep_forever()))
        loops = self._replicas.run(), log_load(self._front_end.metrics.registry)
        self._tasks += map(asyncio.create_task, loops)
        await self._replicas.has_served.wait()
        self._batches.start()
        self._tasks += map(asyncio.create_task, (self._host.accept_faster(), self._drain_on_stop()))
        guard = "with an API key" if self._api_key else "with no API key"
        logger.info("Tailrace is ready to serve %s, %s.", checkpoint.served_names[0], guard)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_cluster_app(
            self._front_end,
            self._batches,
            self._responses,
            self._replicas.status,
            self._args,
            self._api_key,
        )

    async def __del__(self) -> None:
        """Serve awaits this once the last call has ended."""
        if self._tasks:
            await self._batches.close()
            while self._tasks:
                self._tasks.pop().cancel()
            self._front_end.shutdown()

    async def _warn_about_set_up(self) -> None:
        warn_if_open(*await self._host.address(), self._api_key)
        if not await self._host.has_hook():
            logger.warning(
                "Serve was started without the `controller_options` of configs/llama.yaml, so it "
                "misses some hang-ups, and cuts streams when it stops."
            )

    async def _drain_on_stop(self) -> None:
        await self._host.until_stopped()
        dispatcher = self._front_end.dispatcher
        seconds = self._args.drain_timeout_s
        if limit := await self._host.shutdown_seconds():
            seconds = min(seconds, limit - STOP_MARGIN_SECONDS)
        # Jobs stop at once, so that the next router can take them over.
        self._tasks.append(asyncio.create_task(self._batches.close()))
        logger.info("The router is stopping. Open calls have %g s to finish.", seconds)
        await drain(dispatcher, seconds, lambda: self._replicas.have_all_retired)
