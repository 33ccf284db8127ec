"""One model in one router: its front end, and its connections to its groups."""

import asyncio
import logging
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from tailrace.config.retry import Backoff
from tailrace.dispatch.policy import Policy
from tailrace.errors import EngineDeadError, StartupError
from tailrace.frontend.catalog import CatalogEntry
from tailrace.frontend.core import FrontEnd
from tailrace.inputs.tokenizer import Tokenizer
from tailrace.serve.deployment_spec import DeploymentSpec
from tailrace.serve.peers.folder import RouterFolder
from tailrace.serve.peers.group_ids import GroupIds
from tailrace.serve.peers.model_state import SharedAdapterChanges, SharedPeers
from tailrace.serve.replica_manager import ReplicaManager
from tailrace_workers.protocol.config import TransientStartupError

logger = logging.getLogger(__name__)

_PUBLISH_SECONDS = 0.1


class ModelService:
    def __init__(
        self, spec: DeploymentSpec, groups: DeploymentHandle[Any], folder: RouterFolder
    ) -> None:
        self.spec = spec
        self.entry = CatalogEntry(
            spec.checkpoint.served_names,
            adapter_names=[each.name for each in spec.checkpoint.adapters],
        )
        self.replicas: ReplicaManager | None = None
        self.has_tried_tokenizer = False
        self._groups = groups
        self._folder = folder

    async def run(self, loading: asyncio.Lock) -> None:
        """Runs until it is cancelled. transformers cannot load two tokenizers at once."""
        try:
            await self._serve(await self._load_tokenizer(loading))
        except Exception as error:
            name = self.entry.names[0] if self.spec.other_ranks else "Tailrace"
            is_expected = isinstance(error, StartupError)
            logger.error("%s cannot start: %s", name, error, exc_info=not is_expected)
            self.entry.failure = str(error) if is_expected else repr(error)
            if self.entry.front_end:
                self.entry.front_end.shutdown()
                self.entry.front_end.dispatcher.fail_all(EngineDeadError(self.entry.failure))
            self.entry.front_end = self.replicas = None

    async def _serve(self, tokenizer: Tokenizer) -> None:
        spec, folder = self.spec, self._folder
        policy, peers = Policy.for_cluster(spec.args), SharedPeers(folder, spec)
        front_end = FrontEnd(spec.checkpoint, tokenizer, None, policy, peers)
        if spec.args.allow_runtime_lora_updating:
            front_end.models.changes = SharedAdapterChanges(folder, spec)
        dispatcher = front_end.dispatcher
        if not policy.starts_on_demand:
            dispatcher.await_start()
        ids = GroupIds(folder, spec.group_version, ray.util.list_named_actors)
        app_name = serve.get_replica_context().app_name
        self.replicas = ReplicaManager(spec, app_name, dispatcher, ids, self._groups)
        self.entry.front_end = front_end
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.replicas.run())
            while True:  # A queue grows only by arrivals, which publish its length at once.
                await asyncio.sleep(_PUBLISH_SECONDS)
                dispatcher.publish_queued()

    async def _load_tokenizer(self, loading: asyncio.Lock) -> Tokenizer:
        backoff = Backoff()
        while True:
            try:
                async with loading:
                    return await asyncio.to_thread(Tokenizer.of, self.spec.checkpoint)
            except TransientStartupError as error:
                delay = backoff.delay_after(error)
            finally:
                self.has_tried_tokenizer = True
            await asyncio.sleep(delay)
