"""Numbers a model's groups, the same at every router."""

import itertools
import json
from collections.abc import Callable
from typing import Any

from tailrace.serve.peers.folder import RouterFolder


class GroupIds:
    def __init__(
        self, folder: RouterFolder, version: str, list_actors: Callable[[], list[Any]]
    ) -> None:
        self._folder = folder
        self._file = f"groups-{version}"
        self._list_actors = list_actors

    def id_of(self, leader_name: str) -> int:
        """Blocks. A new group gets the lowest that is free, so a replacement has the lost one's."""
        group = _group_of(leader_name)
        with self._folder.locked(self._file):
            ids: dict[str, int] = json.loads(self._folder.read(self._file) or "{}")
            if group not in ids:
                alive = set(map(_group_of, self._list_actors()))
                ids = {name: id_ for name, id_ in ids.items() if name in alive}
                ids[group] = next(id_ for id_ in itertools.count() if id_ not in ids.values())
                self._folder.write(self._file, json.dumps(ids).encode())
        return ids[group]


def _group_of(leader_name: str) -> str:
    """A standby leader's name differs only after the dot."""
    return leader_name.partition(".")[0]
