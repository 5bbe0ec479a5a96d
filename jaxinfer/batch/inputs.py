"""Tells which format an input has, reads its rows, and keeps them for the job."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from jaxinfer.batch.job import VERSION
from jaxinfer.batch.readers.files import InputFile, first_bytes, needing_extra, open_input
from jaxinfer.batch.readers.frames import Frame
from jaxinfer.batch.readers.json_rows import json_rows, opening
from jaxinfer.batch.readers.lines import START_ROWS, Lines, Row, announce, filled, open_lines, problem_with
from jaxinfer.batch.readers.tables import Header, find_header, table_rows
from jaxinfer.batch.readers.values import field_name, listed_row, version_1_row, within_limits
from jaxinfer.batch.records import Schema, is_openai, spelling
from jaxinfer.errors import CapacityError, InputError

TEXT_FORMATS = ("jsonl", "ndjson", "json", "csv", "tsv", "lines")
BINARY_FORMATS = ("parquet", "xlsx")
_OR_LINES = "if each line is a row, give --format lines"


def read_rows(
    source: Path | Frame | Iterable[Any],
    format: str | None,
    schema: Schema,
    encoding: str | None = None,
    bad_bytes_allowed: bool = False,
    version: int = VERSION,
) -> Iterator[Row]:
    """`version` is that of the job's state."""
    kind = None if format is None else str(format).strip().lower()
    if kind not in (None, *TEXT_FORMATS, *BINARY_FORMATS):
        raise InputError(f"format={format!r:.40} is not known; choose from {', '.join(TEXT_FORMATS + BINARY_FORMATS)}")
    if kind and not isinstance(source, Path):
        announce(f"format={kind!r} is ignored: it applies to a file, and this input is not one")
    if isinstance(source, Frame):
        yield from schema.announcing(_frame(source, "the data frame", schema), is_table=True)
    elif not isinstance(source, Path):
        to_row = version_1_row if version == 1 else listed_row
        yield from schema.announcing(to_row(number, item, schema.text_field) for number, item in enumerate(source, 1))
    else:
        with open_input(source) as file:
            named = kind or (file.suffix if version > 1 else None)
            if file.binary_format:
                yield from schema.announcing(within_limits(_binary(file, kind, encoding, schema), file), is_table=True)
            elif named in BINARY_FORMATS:
                raise InputError(
                    f"{file.name} is not in the {named} format: it starts with {first_bytes(file.raw)[:40]!r}. If it "
                    "is text, give --format csv, jsonl or lines"
                )
            else:
                with open_lines(file, encoding, bad_bytes_allowed) as lines:
                    yield from _text(lines, kind or file.suffix, schema)


def _text(lines: Lines, kind: str, schema: Schema) -> Iterator[Row]:
    if not (first := next(filled(lines.pieces()), None)):
        return iter(())
    if kind in ("jsonl", "ndjson", "json") or (kind not in TEXT_FORMATS and _starts_as_json(lines)):
        return schema.announcing(_json(lines, schema, one_per_line=kind in ("jsonl", "ndjson")))
    header = None if kind == "lines" else find_header(lines, partial(_has_wanted, schema))
    if header and (kind in ("csv", "tsv") or _starts_as_table(lines, header, first.number)):
        return schema.announcing(_table(lines, header, schema), is_table=True)
    if kind in ("csv", "tsv"):
        raise _no_header(lines.name, first.text.strip(), schema, ", or take each line as a prompt with --format lines")
    return _plain_lines(lines, schema)


def _binary(file: InputFile, kind: str | None, encoding: str | None, schema: Schema) -> Iterator[Row]:
    if kind not in (None, file.binary_format) or encoding:
        raise InputError(f"{file.name} is in the {file.binary_format} format, so leave out --format and --encoding")
    if file.binary_format == "xlsx":
        return _spreadsheet(file, schema)
    with needing_extra(file.name):
        from jaxinfer.batch.readers.parquet import parquet_frame
    return _frame(parquet_frame(file), file.name, schema)


def _frame(frame: Frame, name: str, schema: Schema) -> Iterator[Row]:
    columns = frame.columns(name)
    if not _has_wanted(schema, columns) and not {"custom_id", "body"} <= set(columns):  # OpenAI's batch format
        raise _no_header(name, ", ".join(columns), schema)
    _check_header(columns, name, schema)
    return frame.rows(name)


def _spreadsheet(file: InputFile, schema: Schema) -> Iterator[Row]:
    with needing_extra(file.name):
        from jaxinfer.batch.readers.sheets import find_sheet_header, first_text, sheet_rows
        from jaxinfer.batch.readers.workbook import Workbook
    with scratch_database() as database:
        book = Workbook(file, database)
        if not (header := find_sheet_header(book, partial(_has_wanted, schema))):
            hidden = f". Hidden sheets, such as {book.hidden[0]!r:.40}, are not read" if book.hidden else ""
            raise InputError(f"{_no_header(file.name, first_text(book), schema)}{hidden}")
        _check_header(header.names.values(), f"row {header.line} of {file.name}", schema)
        for row in sheet_rows(book, header):
            # A spreadsheet makes a number or a date of whatever looks like one, so a prompt such as 1984 is text again.
            texts = {n: field_name(v) for n, v in row.fields.items() if v is not None and schema.takes_text(n)}
            yield _without_blank_settings(row._replace(fields=row.fields | texts), schema)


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
    has_prompt = schema.template or present.intersection(schema.prompt_fields)
    return bool(has_prompt) and present >= set(map(spelling, schema.needed))


def _no_header(name: str, first: str, schema: Schema, other_remedy: str = "") -> InputError:
    if schema.needed:
        wanted = ", ".join(map(repr, schema.needed + ["prompt"] * (schema.template is None)))
        return InputError(f"{name} has no header with the template's {wanted}; it starts with {first!r:.200}")
    return InputError(
        f"{name} has no column named {' or '.join(schema.prompt_fields)}; it starts with {first!r:.200}. Name the "
        f"column with --template '{{column}}'{other_remedy}"
    )


def _check_header(names: Iterable[str], where: str, schema: Schema) -> None:
    try:
        schema.meanings(names)
    except InputError as error:
        raise InputError(f"{where}, the header: {error}") from None


def _table(lines: Lines, header: Header, schema: Schema) -> Iterator[Row]:
    _check_header(header.names, f"line {header.line} of {lines.name}", schema)
    return (_without_blank_settings(row, schema) for row in table_rows(lines, header))


def _without_blank_settings(row: Row, schema: Schema) -> Row:
    """A table cannot tell an empty cell from a missing value."""
    return row._replace(fields={n: v for n, v in row.fields.items() if str(v).strip() or not schema.is_setting(n)})


def _plain_lines(lines: Lines, schema: Schema) -> Iterator[Row]:
    if len({schema.text_field, *schema.needed}) > 1:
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
