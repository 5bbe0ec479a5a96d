"""Tells which format an input has, and reads its rows."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from jaxinfer.batch.json_rows import json_rows, row_from
from jaxinfer.batch.lines import Lines, Row, open_lines, problem_with
from jaxinfer.batch.records import Schema
from jaxinfer.batch.tables import find_header, is_regular, table_rows
from jaxinfer.batch.template import spelling
from jaxinfer.errors import InputError, warn_once
from jaxinfer.text.messages import plain

FORMATS = {"jsonl": "json", "ndjson": "json", "json": "json", "csv": "table", "tsv": "table", "lines": "lines"}


def read_rows(source: Path | Iterable[Any], format: str | None, schema: Schema) -> Iterator[Row]:
    kind = None if format is None else FORMATS.get(str(format).strip().lower())
    if format is not None and kind is None:
        raise InputError(f"format={format!r:.40} is not known; choose one of {', '.join(FORMATS)}")
    if not isinstance(source, Path):
        yield from (_given_row(number, item, schema) for number, item in enumerate(source, 1))
        return
    with open_lines(source) as lines:
        if not lines.peek(1):
            return
        kind = kind or FORMATS.get(source.suffix[1:].lower()) or _guess(lines, schema)
        if kind == "json":
            yield from json_rows(lines, schema.text_field)
        else:
            yield from (_table if kind == "table" else _plain_lines)(lines, schema)


def _given_row(number: int, item: Any, schema: Schema) -> Row:
    try:
        value = json.loads(json.dumps(plain(item)), parse_constant=lambda word: None if word == "NaN" else float(word))
    except (InputError, TypeError, ValueError):
        fields = {"id": item.get("id")} if isinstance(item, Mapping) and type(item.get("id")) in (int, str) else {}
        return Row(number, fields, "a row may hold only text, numbers, lists and dicts, nested at most 64 deep")
    return row_from(number, value, schema.text_field)


def _guess(lines: Lines, schema: Schema) -> str:
    start = "".join("".join(line.text.split()) for line in lines.peek(3))
    if start.startswith(('{"', '[{"', '["', '[[{"')):
        return "json"
    header = find_header(lines, partial(_has_wanted, schema))
    if header is None:
        return "lines"
    has_columns, where = len(header.names) > 1, f"line {header.line} of {lines.name}"
    if has_columns and (header.line == lines.peek(1)[0].number or header.delimiter == "\t"):
        return "table"
    if has_columns and is_regular(lines, header):
        warn_once(f"{where} is taken for a table's header, below a title; if each line is a row, give --format lines")
        return "table"
    warn_once(f"{where} may be a table's header, but each line is taken for a row; if it is one, give --format csv")
    return "lines"


def _has_wanted(schema: Schema, names: list[str]) -> bool:
    present = set(map(spelling, names))
    if schema.template:
        return present >= set(map(spelling, schema.template.names))
    return bool(present & {"prompt", "messages"})


def _table(lines: Lines, schema: Schema) -> Iterator[Row]:
    header = find_header(lines, partial(_has_wanted, schema))
    if header is None:
        first = lines.peek(1)[0].text.strip()
        if problem := problem_with(first):
            raise InputError(f"the header of {lines.name}: {problem}")
        if schema.template:
            wanted = ", ".join(map(repr, dict.fromkeys(schema.template.names)))
            raise InputError(f"{lines.name} has no header with the template's {wanted}; it starts with {first!r:.200}")
        raise InputError(
            f"{lines.name} has no column named prompt or messages; it starts with {first!r:.200}. Name the column with "
            "--template '{column}', or take each line as a prompt with --format lines"
        )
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
    for number, text in iter(lines.whole, None):
        if text.strip():
            problem = problem_with(text)
            yield Row(number, {} if problem else {schema.text_field: text.removesuffix("\n")}, problem)
