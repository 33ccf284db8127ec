"""A model's queue length, prefix index and run-time adapters, as all routers see them."""

import mmap
import pickle
from collections.abc import Mapping

from tailrace.config.lora_modules import NamedAdapter
from tailrace.dispatch.peers import Peers
from tailrace.frontend.served_models import AdapterChanges
from tailrace.serve.deployment_spec import DeploymentSpec, digest
from tailrace.serve.peers.folder import MAX_SLOTS, RouterFolder


class SharedPeers(Peers):
    def __init__(self, folder: RouterFolder, spec: DeploymentSpec) -> None:
        self._folder = folder
        self._version = spec.group_version
        self._queued = memoryview(self.memory("queued", 8 * MAX_SLOTS)).cast("q")
        self.publish_queued(0)

    @property
    def is_first(self) -> bool:
        return self._folder.is_first

    def queued_elsewhere(self) -> int:
        return sum(self._queued[slot] for slot in self._folder.others)

    def publish_queued(self, count: int) -> None:
        self._queued[self._folder.slot] = count

    def memory(self, name: str, size: int) -> mmap.mmap:
        return self._folder.memory(f"{name}-{self._version}", size)


class SharedAdapterChanges(AdapterChanges):
    """A count in shared memory tells each request whether the file must be read again."""

    def __init__(self, folder: RouterFolder, spec: DeploymentSpec) -> None:
        super().__init__()
        self._folder = folder
        self._file = f"adapters-{spec.group_version}-{digest(spec.checkpoint.adapters)}"
        self._count = memoryview(folder.memory(f"{self._file}.count", 8)).cast("q")
        self._count_read = 0

    def read(self) -> Mapping[str, NamedAdapter | None]:
        if (count := self._count[0]) != self._count_read:
            # Only this user can write to the folder.
            self._changes = pickle.loads(self._folder.read(self._file) or pickle.dumps({}))
            self._count_read = count
        return self._changes

    def write(self, name: str, adapter: NamedAdapter | None, is_configured: bool) -> None:
        with self._folder.locked(self._file):
            self._folder.write(
                self._file, pickle.dumps(self._changed(name, adapter, is_configured))
            )
            self._count[0] += 1
