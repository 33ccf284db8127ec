"""What a request's `model` may name: the base model, and LoRA adapters."""

import logging
import reprlib
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from tailrace.config.checkpoint import Checkpoint, pin_adapter
from tailrace.config.lora_modules import LoRAModule, NamedAdapter
from tailrace.errors import InvalidRequestError, OverloadedError, UnknownModelError
from tailrace.inputs.threads import InputThreads
from tailrace_workers.protocol.adapters.checkpoint import TransientAdapterError
from tailrace_workers.protocol.adapters.config import AdapterError

logger = logging.getLogger(__name__)

MAX_ADAPTERS = 4096
MAX_PENDING_LOADS = 32

_LISTED_NAMES = 8


class ServedModel(NamedTuple):
    name: str
    """The one to put in a reply."""
    adapter: NamedAdapter | None


class AdapterChanges:
    """The adapters that were loaded at run time, and as None those that were unloaded."""

    def __init__(self) -> None:
        self._changes: dict[str, NamedAdapter | None] = {}

    def read(self) -> Mapping[str, NamedAdapter | None]:
        """The same object for as long as nothing changes."""
        return self._changes

    def write(self, name: str, adapter: NamedAdapter | None, is_configured: bool) -> None:
        self._changes = self._changed(name, adapter, is_configured)

    def _changed(
        self, name: str, adapter: NamedAdapter | None, is_configured: bool
    ) -> dict[str, NamedAdapter | None]:
        changes = {**self.read(), name: adapter}
        if adapter is None and not is_configured:
            del changes[name]
        return changes


class ServedModels:
    """Names exist only here. Engines load an adapter when a request first brings it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.base_names = checkpoint.served_names
        self.changes = AdapterChanges()
        """A server with several routers puts a shared one in its place."""
        self._configured = {adapter.name: adapter for adapter in checkpoint.adapters}
        self._adapters = self._configured
        self._seen_changes: object = None
        self._checkpoint = checkpoint
        self._threads = InputThreads()  # Not the prompts' own: a download may take minutes.
        self._pending_loads = 0

    @property
    def adapters(self) -> Mapping[str, NamedAdapter]:
        if (changes := self.changes.read()) is not self._seen_changes:
            self._seen_changes = changes
            both = {**self._configured, **changes}
            self._adapters = {name: adapter for name, adapter in both.items() if adapter}
        return self._adapters

    def find(self, name: str | None) -> ServedModel:
        """No name means the base model."""
        if not name or name in self.base_names:
            return ServedModel(name or self.base_names[0], adapter=None)
        if adapter := self.adapters.get(name):
            return ServedModel(name, adapter)
        raise unknown_model(name, [*self.base_names, *self.adapters])

    async def pin(self, module: LoRAModule, field: str) -> NamedAdapter:
        """Fetches and checks an adapter, without serving it. Errors blame `field`."""
        checkpoint = self._checkpoint
        if not checkpoint.engine.max_loras:
            raise InvalidRequestError("LoRA is off; start the engine with enable_lora", field)
        work = partial(pin_adapter, module, checkpoint.engine, checkpoint.served_names)
        try:
            return await self._threads.run(work)
        except TransientAdapterError as error:
            raise OverloadedError(str(error)) from None
        except AdapterError as error:
            raise InvalidRequestError(str(error), field) from None

    async def load(self, module: LoRAModule, *, replace: bool) -> None:
        """A load that fails leaves the name as it was."""
        self._check_name(module.name, replace)
        if self._pending_loads >= MAX_PENDING_LOADS:
            raise OverloadedError(f"the server is busy: {MAX_PENDING_LOADS} adapters are loading")
        self._pending_loads += 1
        try:
            adapter = await self.pin(module, "lora_path")
        finally:
            self._pending_loads -= 1
        self._check_name(module.name, replace)  # Another load may have ended meanwhile.
        self.changes.write(module.name, adapter, module.name in self._configured)
        logger.info("Loaded the LoRA adapter %r from %r.", module.name, module.path)

    def unload(self, name: str) -> None:
        if name not in self.adapters:
            message = f"The lora adapter {reprlib.repr(name)} cannot be found."
            raise UnknownModelError(message, "lora_name")
        self.changes.write(name, None, name in self._configured)
        logger.info("Unloaded the LoRA adapter %r.", name)

    def _check_name(self, name: str, replace: bool) -> None:
        # Clients of vLLM tell these cases apart by "already been loaded" and "cannot be found".
        if name in self.base_names:
            problem = f"The lora adapter {name!r} has the name of the base model."
        elif name in self.adapters and not replace:
            problem = (
                f"The lora adapter {name!r} has already been loaded. "
                "Set load_inplace to replace it."
            )
        elif name not in self.adapters and len(self.adapters) >= MAX_ADAPTERS:
            problem = f"{MAX_ADAPTERS} adapters are loaded, which is the limit. Unload one first."
        else:
            return
        raise InvalidRequestError(problem, "lora_name")


def unknown_model(name: str, names: list[str]) -> UnknownModelError:
    more = f" and {len(names) - _LISTED_NAMES} more" if names[_LISTED_NAMES:] else ""
    known = f"this server has {names[:_LISTED_NAMES]}{more}"
    return UnknownModelError(f"the model {reprlib.repr(name)} does not exist; {known}", "model")
