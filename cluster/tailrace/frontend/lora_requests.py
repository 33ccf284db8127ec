"""The adapters behind a Python caller's `lora_request`s."""

import asyncio

from tailrace import validation
from tailrace.config.lora_modules import LoRAModule, NamedAdapter
from tailrace.frontend.served_models import MAX_ADAPTERS, ServedModels
from tailrace.lora_request import LoRARequest


class AdapterPins:
    """Hashing an adapter's files is slow, so each is pinned once, even by concurrent callers."""

    def __init__(self, models: ServedModels) -> None:
        self._models = models
        self._pins: dict[tuple[str, int, str], asyncio.Task[NamedAdapter]] = {}

    async def resolve(self, given: object) -> NamedAdapter | None:
        """Text is the name of one of `lora_modules`."""
        if given is None or isinstance(given, str):
            return self._models.find(given).adapter
        if not isinstance(given, LoRARequest):
            raise validation.invalid_value("lora_request", "a LoRARequest", given)
        key = given.name, given.adapter_id, given.path
        pin = self._pins.pop(key, None)
        if pin is None or given.load_inplace or not _is_usable(pin):
            module = LoRAModule(name=given.name, path=given.path)
            pin = asyncio.create_task(self._models.pin(module, "lora_request"))
        self._pins[key] = pin  # The most recently used comes last.
        if len(self._pins) > MAX_ADAPTERS:
            del self._pins[next(iter(self._pins))]
        return await asyncio.shield(pin)


def _is_usable(pin: asyncio.Task[NamedAdapter]) -> bool:
    if pin.done():
        return not pin.cancelled() and pin.exception() is None
    return pin.get_loop() is asyncio.get_running_loop()
