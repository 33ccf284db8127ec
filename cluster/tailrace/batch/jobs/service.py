"""OpenAI's Files and Batches API, for a server to include."""

import os
from functools import partial

from fastapi import APIRouter
from fastapi.routing import APIRoute
from prometheus_client import Gauge

from tailrace.batch.disk import DiskThread
from tailrace.batch.jobs.client import BackgroundClient
from tailrace.batch.jobs.forwarding import OwnerPeers, forwarding
from tailrace.batch.jobs.job_runner import JobResources
from tailrace.batch.jobs.objects import STATUSES
from tailrace.batch.jobs.owner import StoreOwner
from tailrace.batch.jobs.routes import add_batch_routes, add_file_routes
from tailrace.batch.jobs.store import Store
from tailrace.batch.run.metrics import RunMetrics
from tailrace.frontend.catalog import Catalog
from tailrace.frontend.core import FrontEnd


class BatchService:
    """The Files and Batches routes and their jobs. `data_dir` is untouched until an upload."""

    def __init__(
        self,
        served: FrontEnd | Catalog,
        data_dir: str | os.PathLike[str],
        peers: OwnerPeers | None = None,
    ) -> None:
        """With `peers`, calls go to whichever of them owns the store."""
        catalog = Catalog.of(served)
        names, registry = catalog.names, catalog.registry
        shared = JobResources(
            store=Store(data_dir),
            store_thread=DiskThread(),
            client=BackgroundClient(catalog),
            metrics=RunMetrics(registry, names[0]),
            served_names=names,
        )
        self._owner = StoreOwner(shared, on_open=peers.claim if peers else None)
        self.routes = APIRouter(route_class=forwarding(self._owner, peers) if peers else APIRoute)
        add_file_routes(self.routes, self._owner)
        add_batch_routes(self.routes, self._owner, names[0])
        help_text = "Jobs in the store, while this server owns it."
        jobs = Gauge("tailrace_batch_jobs", help_text, ["model_name", "status"], registry=registry)
        for status in STATUSES:
            jobs.labels(names[0], status).set_function(partial(self._owner.count, status))

    def start(self) -> None:
        """Call it on the front end's event loop, once a replica is up.

        Stored jobs resume once the store is free.
        """
        self._owner.start()

    async def close(self) -> None:
        """Stops the jobs where they are, and releases the store. It may be called again.

        Uploads in flight get a few seconds to finish. After that, calls go to the next owner,
        or get a 503.
        """
        await self._owner.close()
