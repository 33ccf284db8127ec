"""Stored responses in SQLite. Every method blocks.

No process owns the database: each change is a transaction on a connection of its own, so several
servers can share it. It has a rollback journal, since WAL does not work on network file systems.
"""

import contextlib
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

VERSION = 1

_SCHEMA = (
    """CREATE TABLE responses (
        id TEXT PRIMARY KEY,
        stored_at REAL NOT NULL,
        response BLOB NOT NULL,
        input BLOB NOT NULL
    )""",
    "CREATE INDEX responses_by_age ON responses (stored_at)",
    f"PRAGMA user_version = {VERSION}",
)
_LOCK_WAIT_SECONDS = 5
_REMOVALS_PER_SWEEP = 256
"""So that no transaction keeps other writers waiting for long."""

Column = Literal["response", "input"]


class StoreError(Exception):
    """The message names the cause."""


class Record(NamedTuple):
    id: str
    response: bytes
    """As JSON."""
    input: bytes
    """The JSON of all items before its output, so that it needs no earlier response."""


class Database:
    """Nothing is written before the first `add`. Past `max_bytes`, the oldest responses go."""

    def __init__(self, data_dir: str | os.PathLike[str], max_age: float, max_bytes: int) -> None:
        folder = Path(os.path.expanduser(data_dir), "responses").absolute()  # noqa: PTH111
        self.path = folder / "store.sqlite"
        self.max_bytes = max_bytes
        self._max_age = max_age

    def add(self, records: Sequence[Record]) -> None:
        """All of them or none."""
        now = time.time()
        rows = [
            (one.id, now, zlib.compress(one.response, 1), zlib.compress(one.input, 1))
            for one in records
        ]
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self._transaction() as connection:
            connection.executemany("INSERT INTO responses VALUES (?, ?, ?, ?)", rows)
            while self._is_too_big(connection) and _remove_oldest(connection, before=now):
                pass

    def read(self, response_id: str, column: Column) -> bytes | None:
        if not self.path.exists():
            return None
        with self._connect() as connection:
            if _version(connection) == 0:
                return None
            query = f"SELECT {column} FROM responses WHERE id = ? AND stored_at >= ?"
            row = connection.execute(query, (response_id, self._oldest_kept())).fetchone()
        return zlib.decompress(row[0]) if row else None

    def delete(self, response_id: str) -> bool:
        if not self.path.exists():
            return False
        with self._transaction() as connection:
            statement = "DELETE FROM responses WHERE id = ? AND stored_at >= ?"
            return connection.execute(statement, (response_id, self._oldest_kept())).rowcount > 0

    def sweep(self) -> bool:
        """Removes some responses that are past a limit. Returns whether there may be more."""
        if not self.path.exists():
            return False
        with self._transaction() as connection:
            for _ in range(_REMOVALS_PER_SWEEP):
                before = time.time() if self._is_too_big(connection) else self._oldest_kept()
                if not _remove_oldest(connection, before):
                    return False
        return True

    def _oldest_kept(self) -> float:
        return time.time() - self._max_age

    def _is_too_big(self, connection: sqlite3.Connection) -> bool:
        pages, free, page_size = (
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return bool((pages - free) * page_size > self.max_bytes)

    def _connect(self) -> contextlib.closing[sqlite3.Connection]:
        connection = sqlite3.connect(self.path, _LOCK_WAIT_SECONDS, isolation_level=None)
        return contextlib.closing(connection)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Closing the connection rolls back what was not committed."""
        with self._connect() as connection:
            if _version(connection) == 0:
                connection.execute("PRAGMA auto_vacuum = FULL")
            connection.execute("PRAGMA secure_delete = ON")  # Prompts leave the file, too.
            connection.execute("BEGIN IMMEDIATE")
            if _version(connection) == 0:  # Another server may have come first.
                for statement in _SCHEMA:
                    connection.execute(statement)
            yield connection
            connection.execute("COMMIT")


def _version(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise StoreError(
            f"it has format version {version}, from a newer Tailrace; "
            f"this one reads up to version {VERSION}"
        )
    return version


def _remove_oldest(connection: sqlite3.Connection, before: float) -> bool:
    oldest = "SELECT rowid FROM responses WHERE stored_at < ? ORDER BY stored_at LIMIT 1"
    statement = f"DELETE FROM responses WHERE rowid = ({oldest})"
    return connection.execute(statement, (before,)).rowcount > 0
