"""The input's rows in a temporary database, so that memory stays flat and a later change to the file does no harm."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from jaxinfer.batch.lines import Row
from jaxinfer.batch.records import Schema, is_openai
from jaxinfer.errors import CapacityError


class Item(NamedTuple):
    position: int  # among the input's rows, from 0
    id: Any  # the row's own, its number if no row has one, or None
    row: Row
    digest: str  # of its contents, wherever in the file they stand


@contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """It lives in a small cache and an unnamed file, which even a kill does not leave behind."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            yield database
    except sqlite3.OperationalError as error:
        raise CapacityError(
            f"cannot write a temporary file ({error}); free some space or set TMPDIR, and run the job again"
        ) from None


class Spool:
    def __init__(self, database: sqlite3.Connection, rows: Iterable[Row], schema: Schema) -> None:
        self._database, self._schema = database, schema
        self.count, self.has_ids, self.is_openai = 0, False, False
        database.execute("CREATE TABLE items (position INTEGER PRIMARY KEY, line, contents)")
        database.execute("CREATE TABLE ids (key PRIMARY KEY, line) WITHOUT ROWID")
        whole = hashlib.sha256()
        for row in rows:
            duplicate = self._claim_id(row)
            contents = json.dumps([row.fields, row.error or duplicate])
            database.execute("INSERT INTO items VALUES (?, ?, ?)", (self.count, row.line, contents))
            whole.update(f"{row.line} {contents}\n".encode())
            self.count += 1
            self.is_openai |= is_openai(row.fields)
        self.digest = whole.hexdigest()[:32]

    def items(self, positions: range) -> Iterator[Item]:
        query = "SELECT position, line, contents FROM items WHERE position >= ? AND position < ? ORDER BY position"
        for position, line, contents in self._database.execute(query, (positions.start, positions.stop)):
            row = Row(line, *json.loads(contents))
            name = self._schema.id_of(row) if self.has_ids else position + 1
            yield Item(position, name, row, hashlib.sha256(contents.encode()).hexdigest()[:16])

    def _claim_id(self, row: Row) -> str | None:
        """An error if an earlier row has this one's id. 7 and "7" are one id, as they are in a table."""
        if (name := self._schema.id_of(row)) is None:
            return None
        self.has_ids, key = True, ascii(str(name))
        if self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, row.line)).rowcount:
            return None
        (first,) = self._database.execute("SELECT line FROM ids WHERE key = ?", (key,)).fetchone()
        return f"duplicate id {name!r:.80}, which line {first} has too; give each row its own"
