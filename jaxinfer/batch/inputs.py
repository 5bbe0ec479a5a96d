"""Tells which format an input has, reads its rows, and keeps them for the job."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from jaxinfer.batch.json_rows import json_rows, opening, row_from
from jaxinfer.batch.lines import START_ROWS, Lines, Row, announce, filled, open_lines, problem_with
from jaxinfer.batch.records import Schema, is_openai, spelling
from jaxinfer.batch.tables import Header, find_header, table_rows
from jaxinfer.errors import CapacityError, InputError
from jaxinfer.text.chat.messages import plain

FORMATS = ("jsonl", "ndjson", "json", "csv", "tsv", "lines")
_OR_LINES = "if each line is a row, give --format lines"


def read_rows(
    source: Path | Iterable[Any],
    format: str | None,
    schema: Schema,
    encoding: str | None = None,
    bad_bytes_allowed: bool = False,
) -> Iterator[Row]:
    kind = None if format is None else str(format).strip().lower()
    if kind not in (None, *FORMATS):
        raise InputError(f"format={format!r:.40} is not known; choose one of {', '.join(FORMATS)}")
    if not isinstance(source, Path):
        yield from schema.announcing(_given_row(number, item, schema) for number, item in enumerate(source, 1))
        return
    with open_lines(source, encoding, bad_bytes_allowed) as lines:
        if not (first := next(filled(lines.pieces()), None)):
            return
        kind = kind or source.suffix[1:].lower()
        if kind in ("jsonl", "ndjson", "json") or (kind not in FORMATS and _starts_as_json(lines)):
            yield from schema.announcing(_json(lines, schema, one_per_line=kind in ("jsonl", "ndjson")))
            return
        header = None if kind == "lines" else find_header(lines, partial(_has_wanted, schema))
        if header and (kind in ("csv", "tsv") or _starts_as_table(lines, header, first.number)):
            yield from schema.announcing(_table(lines, header, schema), is_table=True)
        elif kind in ("csv", "tsv"):
            raise _no_header(lines.name, first.text.strip(), schema)
        else:
            yield from _plain_lines(lines, schema)


def _given_row(number: int, item: Any, schema: Schema) -> Row:
    try:
        value = json.loads(json.dumps(plain(item)), parse_constant=lambda word: None if word == "NaN" else float(word))
    except (InputError, TypeError, ValueError):
        fields = {"id": item.get("id")} if isinstance(item, Mapping) and type(item.get("id")) in (int, str) else {}
        return Row(number, fields, "a row may hold only text, numbers, lists and dicts, nested at most 64 deep")
    return row_from(number, value, schema.text_field)


def _starts_as_json(lines: Lines) -> bool:
    if not "".join("".join(line.text.split()) for line in opening(lines)).startswith(('{"', '[{"', '["', '[[{"')):
        return False
    try:
        problem = next((f"line {r.line}: {r.error}" for r in islice(json_rows(lines, ""), START_ROWS) if r.error), None)
    except InputError as error:
        problem = str(error)
    if problem:
        announce(f"{lines.name} is not read as JSON ({problem}); if it is JSON, give --format jsonl")
    else:
        announce(f"{lines.name} is read as JSON, without any comment lines; {_OR_LINES}")
    return not problem


def _starts_as_table(lines: Lines, header: Header, top: int) -> bool:
    """Prose has commas too, with a space after them. Such a line is a header only at the very top."""
    where = f"line {header.line} of {lines.name}"
    if header.regular and (not header.spaced or header.line == top):
        announce(f"{where} is taken for a table's header; {_OR_LINES}")
        return True
    announce(f"{where} may be a table's header, but each line is taken for a row; if it is one, give --format csv")
    return False


def _json(lines: Lines, schema: Schema, one_per_line: bool) -> Iterator[Row]:
    is_object = any(line.text.startswith("{") for line in opening(lines)[:1])
    start = list(islice(rows := json_rows(lines, schema.text_field), 2))
    if is_object and len(start) == 1 and _holds_columns(start[0].fields):
        shape = (
            f"{lines.name} is one object of lists or objects, as a table saved by columns is. Save an object for each "
            "row (in pandas: orient='records'), or put this one in [ ] if it is a single row"
        )
        if not one_per_line:
            raise InputError(shape)
        announce(shape)
    return chain(start, rows)


def _holds_columns(fields: dict[str, Any]) -> bool:
    """A conversation and token ids are lists too, but make one prompt."""
    for name, value in fields.items():
        if not isinstance(value, list | dict):
            return False
        item_type = {"messages": dict, "prompt": int}.get(spelling(name))
        if item_type and all(isinstance(item, item_type) for item in value):
            return False
    return bool(fields)


def _has_wanted(schema: Schema, names: list[str]) -> bool:
    present = set(map(spelling, names))
    if schema.template:
        return present >= set(map(spelling, schema.template.names))
    return bool(present & {"prompt", "messages"})


def _no_header(name: str, first: str, schema: Schema) -> InputError:
    if schema.template:
        wanted = ", ".join(map(repr, dict.fromkeys(schema.template.names)))
        return InputError(f"{name} has no header with the template's {wanted}; it starts with {first!r:.200}")
    return InputError(
        f"{name} has no column named prompt or messages; it starts with {first!r:.200}. Name the column with "
        "--template '{column}', or take each line as a prompt with --format lines"
    )


def _table(lines: Lines, header: Header, schema: Schema) -> Iterator[Row]:
    try:
        schema.meanings(header.names)
    except InputError as error:
        raise InputError(f"line {header.line} of {lines.name}, the header: {error}") from None
    for row in table_rows(lines, header):
        # A table cannot tell an empty cell from a missing value.
        yield row._replace(fields={n: v for n, v in row.fields.items() if v.strip() or not schema.is_setting(n)})


def _plain_lines(lines: Lines, schema: Schema) -> Iterator[Row]:
    if schema.template and len(set(schema.template.names)) > 1:
        raise InputError(f"{lines.name} is read as plain lines, which fill one field; for columns, give --format csv")
    for number, text in filled(lines):
        problem = problem_with(text)
        yield Row(number, {} if problem else {schema.text_field: text.removesuffix("\n")}, problem)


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
    """The rows in a temporary database, so that memory stays flat and a later change to the file does no harm."""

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
