"""Rows from CSV and TSV. The header is the first record that names the wanted columns, and it shows the delimiter."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, tee
from typing import NamedTuple

from jaxinfer.batch.readers.lines import (
    MAX_ROW_CHARACTERS,
    START_ROWS,
    Line,
    Lines,
    Row,
    announce,
    filled,
    problem_with,
)
from jaxinfer.errors import InputError

DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, spreadsheets leave other locales' delimiters unquoted
_BAD_QUOTE = 'the row has a quote that is not closed where its cell ends; write a quote inside a quoted cell as ""'


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter
    regular: bool  # the rows just below are all as wide as it is


class _Record(NamedTuple):
    lines: list[Line]  # several, if a cell has line breaks
    cells: list[str]
    error: str | None = None


def find_header(lines: Lines, has_wanted: Callable[[list[str]], bool]) -> Header | None:
    found, inside_cells = [], set[int]()
    for delimiter in DELIMITERS:
        start = list(islice(filter(_has_text, _records(lines, delimiter, spaced=True)), 2 * START_ROWS))
        for place, record in enumerate(start[:START_ROWS]):
            (number, text), *more = record.lines
            inside_cells.update(line.number for line in more)
            if has_wanted(names := [cell.strip() for cell in record.cells]):
                n_columns, below = len(names), start[place + 1 :]
                fewest = 2 if delimiter == "\t" else n_columns  # prose has no tabs, and TSV may omit empty last cells
                regular = n_columns > 1 and bool(below) and all(fewest <= len(row.cells) <= n_columns for row in below)
                spaced = text.count(f"{delimiter} ") >= n_columns - 1 > 0
                if place == 0 or regular or not spaced:  # else it is a sentence that happens to have the name
                    found.append(Header(number, names, delimiter if n_columns > 1 else _NO_DELIMITER, spaced, regular))
    found = sorted((h for h in found if h.line not in inside_cells), key=lambda h: (h.line, -len(h.names)))
    return _below_title(lines, found) if found else None


def _below_title(lines: Lines, found: list[Header]) -> Header:
    """The first header wins, unless it is plainly a title, such as "Review" above "id,review,date".

    A spreadsheet pads a title with empty cells, and a person leaves a blank line below it.
    """
    first = found[0]
    wider = next((header for header in found if sum(map(bool, header.names)) > sum(map(bool, first.names))), first)
    if wider.line == first.line:
        return first
    title, *gap = (line.text.strip(" \n") for line in islice(lines, first.line - 1, wider.line - 1))
    padded = all(text.endswith(wider.delimiter) for text in (title, *gap) if text)
    if padded or (wider.regular and gap and not any(gap)):
        return wider
    announce(f"line {first.line} of {lines.name} is taken for the header; if line {wider.line} is, delete those above")
    return first


def check_names(written: list[str], where: str) -> list[str]:
    """The columns' names, with one made up for a column that has none."""
    names = [name or f"column_{place}" for place, name in enumerate(written, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{where} has two columns named {twice[0]!r:.60}; rename one")
    return names


def table_rows(lines: Lines, header: Header) -> Iterator[Row]:
    names = check_names(header.names, f"line {header.line} of {lines.name}")
    if (top := next(filled(lines))).number < header.line:
        above = f"lines {top.number} to {header.line - 1}" if top.number < header.line - 1 else f"line {top.number}"
        announce(f"skipped {above} of {lines.name} ({top.text.strip()!r:.60}), above the header at line {header.line}")
    skipped, first_skipped = 0, 0
    for record in filter(_has_text, islice(_records(lines, header.delimiter, header.spaced, header.line), 1, None)):
        number, cells, error = record.lines[0].number, record.cells, record.error
        repeats_header = len(names) > 1 and [cell.strip() for cell in cells] == header.names  # in joined files
        if error:
            yield Row(number, {}, error)
        elif repeats_header or "".join(cells).strip() in ("", "```"):
            skipped, first_skipped = skipped + 1, first_skipped or number
        else:
            if header.delimiter == "\t":
                _report_stray_quote(record, len(names), lines.name)
            if "".join(cells[len(names) :]).strip():
                error = (
                    f"the row has {len(cells)} cells and the header has {len(names)}; put double quotes around a cell "
                    f"that contains {header.delimiter!r}"
                )
            columns = zip(names, header.names, cells, strict=False)
            fields = {name: cell for name, written, cell in columns if written or cell}
            yield Row(number, fields, problem_with("".join(cells)) or error)
    if skipped:
        where = f"line {first_skipped}" + f" and {skipped - 1:,} more" * (skipped > 1)
        announce(f"skipped {where} of {lines.name}: only empty cells, the header again or a Markdown fence")


def _records(lines: Lines, delimiter: str, spaced: bool, first_line: int = 1) -> Iterator[_Record]:
    """A record whose quotes are wrong takes only its first line, so that it spoils no other."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    rest: Iterator[Line] = islice(lines, first_line - 1, None)
    while True:
        read, again = tee(rest)  # `again` stays at the start of the record that is being read
        reader, done = (
            csv.reader((line.text for line in read), delimiter=delimiter, skipinitialspace=spaced, strict=True),
            0,
        )
        with suppress(csv.Error):
            for cells in reader:
                yield _Record(list(islice(again, reader.line_num - done)), cells)
                done = reader.line_num
            return
        first, rest = next(again), again
        if delimiter == "\t":  # many programs write TSV with no quoting at all
            yield _Record([first], first.text.removesuffix("\n").split("\t"))
        else:  # its cells, read leniently, may still do for a header
            cells = next(csv.reader([first.text[:MAX_ROW_CHARACTERS]], delimiter=delimiter, skipinitialspace=spaced))
            yield _Record([first], cells, problem_with(first.text) or _BAD_QUOTE)


def _has_text(record: _Record) -> bool:
    return bool(record.lines[0].text.strip())


def _report_stray_quote(record: _Record, n_columns: int, name: str) -> None:
    first, *more = record.lines
    if {line.text.lstrip("\t").count("\t") + 1 for line in more if line.text.strip()} == {n_columns}:
        announce(
            f"a quote makes one row of lines {first.number} to {more[-1].number} of {name}, though each looks like a "
            'row; if they are rows, put that cell in quotes and write its own quote as ""'
        )
