"""The routers' folder, in which each holds a numbered slot for as long as it lives."""

import asyncio
import contextlib
import fcntl
import itertools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NoReturn

from tailrace.config.server_args import MAX_ROUTERS

MAX_SLOTS = 8 * MAX_ROUTERS
"""Those of earlier deployments may still be draining."""

_POLL_SECONDS = 0.5


class RouterFolder:
    def __init__(self, path: Path) -> None:
        path.mkdir(0o700, parents=True, exist_ok=True)
        self.path = path
        self.slot, self._lock = self._take_slot()
        self.others: dict[int, int] = {}
        """The process ids of the other live routers, by slot."""
        self.refresh()

    @property
    def is_first(self) -> bool:
        return all(self.slot < other for other in self.others)

    @property
    def used_slots(self) -> list[int]:
        """Also those of routers that have gone."""
        return sorted(int(path.stem) for path in self.path.glob("*.slot"))

    def refresh(self) -> None:
        others = {}
        for slot in self.used_slots:
            with (self.path / f"{slot}.slot").open("rb") as file:
                if slot != self.slot and not _try_lock(file, fcntl.LOCK_SH):
                    others[slot] = int(file.read() or 0)
        self.others = others

    async def refresh_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self.refresh()

    def memory(self, name: str, size: int) -> mmap.mmap:
        """Zeros at first."""
        with (self.path / name).open("a+b") as file:
            file.truncate(size)
            return mmap.mmap(file.fileno(), size)

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None

    def write(self, name: str, content: bytes) -> None:
        """Readers see all of it, or none."""
        draft = self.path / f"{name}.{self.slot}.draft"
        draft.write_bytes(content)
        draft.replace(self.path / name)

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        with (self.path / f"{name}.lock").open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _take_slot(self) -> tuple[int, BinaryIO]:
        for slot in itertools.count():
            file = (self.path / f"{slot}.slot").open("ab", buffering=0)
            if _try_lock(file, fcntl.LOCK_EX):
                break
            file.close()
        file.truncate(0)
        file.write(b"%d" % os.getpid())
        return slot, file


def _try_lock(file: BinaryIO, kind: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, kind | fcntl.LOCK_NB)
        return True
    return False
