"""The memory that this process can have: the machine's, or what its container has left."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


class _Version(NamedTuple):
    mount: str
    limit_file: str
    held: tuple[str, ...]
    """The entries of memory.stat that the kernel cannot drop, as it can cached files."""


_V1 = _Version("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))
_V2 = _Version("", "memory.max", ("anon", "shmem"))


def machine_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def container_free_bytes() -> int | None:
    """What is left under the tightest limit of this process's cgroups, if any has one."""
    free = []
    for folder, version in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # It is not mounted, or its limit is "max".
            limit = int((folder / version.limit_file).read_text())
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            if limit < machine_bytes():
                free.append(max(limit - sum(int(stats.get(key, 0)) for key in version.held), 0))
    return min(free, default=None)


def _cgroups() -> Iterator[tuple[Path, _Version]]:
    """Its own, and all above. A container may have its own mounted as the root."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            version = _V1 if controllers else _V2
            own = PurePosixPath(path.lstrip("/"))
            for cgroup in (own, *own.parents):
                yield _CGROUPS / version.mount / cgroup, version
