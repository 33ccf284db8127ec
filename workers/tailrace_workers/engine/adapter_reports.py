"""What the ranks tell their leader of loading adapters. A load has ended once all have reported."""

import contextlib
import queue
from collections import defaultdict
from collections.abc import Iterator

from tailrace_workers.scheduling.plan import AdapterReport


class AdapterReports:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._arrived: queue.SimpleQueue[AdapterReport] = queue.SimpleQueue()
        self._errors: defaultdict[int, list[str | None]] = defaultdict(list)  # By slot.

    def add(self, report: AdapterReport) -> None:
        """Safe from any thread."""
        self._arrived.put(report)

    def take_finished(self, wait_seconds: float) -> Iterator[AdapterReport]:
        """One for the whole group: after a rank's failure, others may still write the slot."""
        with contextlib.suppress(queue.Empty):
            while True:
                slot, error = self._arrived.get(timeout=wait_seconds)
                wait_seconds = 0
                self._errors[slot].append(error)
                if len(self._errors[slot]) == self._ranks:
                    yield AdapterReport(slot, next(filter(None, self._errors.pop(slot)), None))
