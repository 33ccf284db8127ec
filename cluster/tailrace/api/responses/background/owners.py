"""Tells whether a job's owner is alive, by a lock that the kernel frees when its process ends."""

import fcntl
import secrets
from pathlib import Path
from typing import BinaryIO


class Owners:
    """Every method blocks."""

    def __init__(self, folder: Path) -> None:
        self.own_id = secrets.token_hex(8)
        self._folder = folder
        self._lock: BinaryIO | None = None

    def join(self) -> None:
        """Call it before a job gets `own_id`."""
        if self._lock is None:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(exist_ok=True)
            lock = (self._folder / self.own_id).open("wb")
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._lock = lock

    def leave(self) -> None:
        if self._lock:
            self._lock.close()
            (self._folder / self.own_id).unlink(missing_ok=True)

    def is_alive(self, owner: str) -> bool:
        path = self._folder / owner
        try:
            with path.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False
