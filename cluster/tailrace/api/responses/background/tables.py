"""The `jobs` and `events` tables. Every method blocks.

Only a job's owner can add to its events. A client is sent only what has been committed, so
whoever takes the job over goes on from what every client has seen.
"""

import sqlite3
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tailrace.api.responses.database import Database, Record, pack

_ROWS_PER_READ = 256


class Progress(NamedTuple):
    """What a job has done since its last commit."""

    events: bytes
    """As they are sent."""
    end_number: int
    """The next event's `sequence_number`."""
    chunks: bytes
    """A line of JSON for each chunk of tokens from which the events were made."""
    final_response: bytes | None = None


class SavedJob(NamedTuple):
    job: bytes
    record: Record
    chunks: bytes
    end_number: int


class Page(NamedTuple):
    """Events in a row, of which the first may be earlier than was asked for."""

    events: bytes
    end_number: int
    is_last: bool


class JobTables:
    def __init__(self, database: Database, owner: str) -> None:
        self._database = database
        self._owner = owner

    def add(self, record: Record, model: str, job: bytes, first: Progress) -> None:
        with self._database.transaction() as connection:
            self._database.insert(connection, [record])
            row = record.id, model, self._owner, pack(job)
            connection.execute("INSERT INTO jobs VALUES (?, ?, ?, ?)", row)
            _append(connection, record.id, first)

    def commit(self, progress: Mapping[str, Progress]) -> set[str]:
        """Returns the jobs that are still this owner's."""
        query = "SELECT id FROM jobs WHERE owner = ?"
        with self._database.transaction() if progress else self._database.reading() as connection:
            owned = {row[0] for row in connection.execute(query, (self._owner,))}
            for response_id in owned & progress.keys():
                _append(connection, response_id, progress[response_id])
                if final := progress[response_id].final_response:
                    _end(connection, response_id, final)
                    owned.remove(response_id)
        return owned

    def end(self, response_id: str, change: Callable[[bytes], bytes]) -> None:
        """Changes its response, unless it has ended. Its owner finds out at the next commit."""
        query = "SELECT response FROM responses JOIN jobs USING (id) WHERE id = ?"
        with self._database.transaction() as connection:
            if row := connection.execute(query, (response_id,)).fetchone():
                _end(connection, response_id, change(zlib.decompress(row[0])))

    def pages(self, starts: set[tuple[str, int]]) -> dict[tuple[str, int], Page]:
        """For each response and `sequence_number`, unless it is running and has nothing new."""
        query = f"""SELECT events, end_number FROM events WHERE id = ? AND end_number > ?
            ORDER BY end_number LIMIT {_ROWS_PER_READ}"""
        pages = {}
        with self._database.reading() as connection:
            running = {row[0] for row in connection.execute("SELECT id FROM jobs")}
            for start in starts:
                rows = connection.execute(query, start).fetchall()
                is_last = start[0] not in running and len(rows) < _ROWS_PER_READ
                if rows or is_last:
                    events = b"".join(row[0] for row in rows)
                    pages[start] = Page(events, rows[-1][1] if rows else start[1], is_last)
        return pages

    def running(self) -> list[tuple[str, str, str]]:
        """The id, model and owner of each job, the oldest first."""
        with self._database.reading() as connection:
            return connection.execute("SELECT id, model, owner FROM jobs ORDER BY rowid").fetchall()

    def take_over(self, response_id: str, old_owner: str) -> SavedJob | None:
        """None if another was first."""
        with self._database.transaction() as connection:
            statement = "UPDATE jobs SET owner = ? WHERE id = ? AND owner = ?"
            if not connection.execute(statement, (self._owner, response_id, old_owner)).rowcount:
                return None
            query = "SELECT job, response, input FROM jobs JOIN responses USING (id) WHERE id = ?"
            job, *stored = map(
                zlib.decompress, connection.execute(query, (response_id,)).fetchone()
            )
            query = "SELECT chunks, end_number FROM events WHERE id = ? ORDER BY end_number"
            rows = connection.execute(query, (response_id,)).fetchall()
        chunks = b"".join(row[0] for row in rows)
        return SavedJob(job, Record(response_id, *stored), chunks, rows[-1][1])


def _append(connection: sqlite3.Connection, response_id: str, progress: Progress) -> None:
    """A commit that seemed to fail may have worked, and its events must not be stored twice."""
    query = "SELECT ifnull(max(end_number), 0) FROM events WHERE id = ?"
    if progress.end_number > connection.execute(query, (response_id,)).fetchone()[0]:
        row = response_id, progress.end_number, progress.events, progress.chunks
        connection.execute("INSERT INTO events VALUES (?, ?, ?, ?)", row)


def _end(connection: sqlite3.Connection, response_id: str, response: bytes) -> None:
    statement = "UPDATE responses SET response = ? WHERE id = ?"
    connection.execute(statement, (pack(response), response_id))
    connection.execute("DELETE FROM jobs WHERE id = ?", (response_id,))
