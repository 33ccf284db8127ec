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
    # The background responses that have not ended, and the events of all background responses.
    """CREATE TABLE jobs (
        id TEXT PRIMARY KEY REFERENCES responses ON DELETE CASCADE,
        model TEXT NOT NULL,
        owner TEXT NOT NULL,
        job BLOB NOT NULL
    )""",
    """CREATE TABLE events (
        id TEXT REFERENCES responses ON DELETE CASCADE,
        end_number INTEGER,
        events BLOB NOT NULL,
        chunks BLOB NOT NULL,
        PRIMARY KEY (id, end_number)
    )""",
    f"PRAGMA user_version = {VERSION}",
)
_HAS_ENDED = "id NOT IN (SELECT id FROM jobs)"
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
        with self.transaction() as connection:
            self.insert(connection, records)

    def insert(self, connection: sqlite3.Connection, records: Sequence[Record]) -> None:
        now = time.time()
        rows = [(one.id, now, pack(one.response), pack(one.input)) for one in records]
        connection.executemany("INSERT INTO responses VALUES (?, ?, ?, ?)", rows)
        while self._is_too_big(connection) and _remove_oldest(connection, now, _HAS_ENDED):
            pass

    def read(self, response_id: str, column: Column) -> bytes | None:
        with self.reading() as connection:
            query = f"SELECT {column} FROM responses WHERE id = ? AND stored_at >= ?"
            row = connection.execute(query, (response_id, self._oldest_kept())).fetchone()
        return zlib.decompress(row[0]) if row else None

    def delete(self, response_id: str) -> bool:
        if not self.path.exists():
            return False
        with self.transaction() as connection:
            statement = "DELETE FROM responses WHERE id = ? AND stored_at >= ?"
            return connection.execute(statement, (response_id, self._oldest_kept())).rowcount > 0

    def sweep(self) -> bool:
        """Removes some responses that are past a limit. Returns whether there may be more."""
        if not self.path.exists():
            return False
        with self.transaction() as connection:
            for _ in range(_REMOVALS_PER_SWEEP):
                if not _remove_oldest(connection, self._oldest_kept(), "TRUE") and not (
                    self._is_too_big(connection)
                    and _remove_oldest(connection, time.time(), _HAS_ENDED)
                ):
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
    def reading(self) -> Iterator[sqlite3.Connection]:
        """One state of the database. Before the first write, that of an empty one."""
        if self.path.exists():
            with self._connect() as connection:
                connection.execute("BEGIN")
                if _version(connection):
                    yield connection
                    return
        with contextlib.closing(sqlite3.connect(":memory:")) as empty:
            empty.executescript(";".join(_SCHEMA))
            yield empty

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Closing the connection rolls back what was not committed."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self._connect() as connection:
            if _version(connection) == 0:
                connection.execute("PRAGMA auto_vacuum = FULL")
            connection.execute("PRAGMA secure_delete = ON")  # Prompts leave the file, too.
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("BEGIN IMMEDIATE")
            if _version(connection) == 0:  # Another server may have come first.
                for statement in _SCHEMA:
                    connection.execute(statement)
            yield connection
            connection.execute("COMMIT")


def pack(content: bytes) -> bytes:
    return zlib.compress(content, 1)


def _version(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise StoreError(
            f"it has format version {version}, from a newer Tailrace; "
            f"this one reads up to version {VERSION}"
        )
    return version


def _remove_oldest(connection: sqlite3.Connection, before: float, condition: str) -> bool:
    oldest = f"SELECT rowid FROM responses WHERE stored_at < ? AND {condition} ORDER BY stored_at"
    statement = f"DELETE FROM responses WHERE rowid = ({oldest} LIMIT 1)"
    return connection.execute(statement, (before,)).rowcount > 0
