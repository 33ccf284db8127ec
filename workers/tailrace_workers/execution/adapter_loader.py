"""Loads adapters into one rank's slots on other threads, so that no step waits for one."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tailrace_workers.models.lora import ModelAdapters
from tailrace_workers.protocol.adapters.config import AdapterError
from tailrace_workers.scheduling.plan import AdapterLoad, AdapterReport

logger = logging.getLogger(__name__)

_THREADS = 4  # Each holds one adapter's file in memory, or waits for the Hub.


class AdapterLoader:
    def __init__(self, adapters: ModelAdapters) -> None:
        self._adapters = adapters
        self._threads = ThreadPoolExecutor(_THREADS, "adapter")

    def start(self, load: AdapterLoad, report: Callable[[AdapterReport], None]) -> None:
        """`report` is called once, on another thread."""
        self._threads.submit(lambda: report(AdapterReport(load.slot, self._load(load))))

    def _load(self, load: AdapterLoad) -> str | None:
        source = load.adapter.source
        try:
            self._adapters.load(load.slot, load.adapter)
        except AdapterError as error:
            logger.error("The adapter %r could not be loaded: %s.", source, error)
            return str(error)
        except Exception as error:  # It must cost only this adapter's requests.
            logger.exception("The adapter %r could not be loaded.", source)
            return repr(error)
        logger.debug("Loaded the adapter %r into slot %d.", source, load.slot)
        return None
