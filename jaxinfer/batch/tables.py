"""Rows from CSV and TSV. The header is the line that names the wanted columns, and it shows the delimiter."""

import csv
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from jaxinfer.batch.lines import MAX_ROW_CHARACTERS, Line, Lines, Row, problem_with
from jaxinfer.errors import InputError, warn_once

HEADER_LINES = 30  # how far down a header may be
DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, spreadsheets leave other locales' delimiters unquoted


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter


def find_header(lines: Lines, has_wanted: Callable[[list[str]], bool]) -> Header | None:
    """The first whose columns fit the row below it, else the first: a title or a row may have the wanted name too."""
    found, ahead = [], lines.peek(HEADER_LINES + 1)
    for place, (number, text) in enumerate(ahead[:HEADER_LINES]):
        for delimiter in DELIMITERS:
            with suppress(csv.Error):
                names = [name.strip() for name in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
                if has_wanted(names):
                    spaced = text.count(f"{delimiter} ") >= len(names) - 1 > 0
                    header = Header(number, names, delimiter if len(names) > 1 else _NO_DELIMITER, spaced)
                    found.append((not _fits(header, ahead[place + 1 :]), header))
    return min(found, key=lambda pair: (pair[0], pair[1].line, -len(pair[1].names)))[1] if found else None


def is_regular(lines: Lines, header: Header) -> bool:
    """Whether most rows just below the header are as wide as it is, which lines of prose seldom are."""
    widths = _widths(header, [line for line in lines.peek(2 * HEADER_LINES) if line.number > header.line])
    return 2 * widths.count(len(header.names)) > len(widths)


def _fits(header: Header, below: list[Line]) -> bool:
    return sum(map(bool, header.names)) > 1 and any(1 < n <= len(header.names) for n in _widths(header, below)[:1])


def _widths(header: Header, below: list[Line]) -> list[int]:
    rows = csv.reader((line.text for line in below), delimiter=header.delimiter, skipinitialspace=header.spaced)
    widths = []
    with suppress(csv.Error):
        for cells in rows:
            widths.append(len(cells))
    return widths


def table_rows(lines: Lines, header: Header) -> Iterator[Row]:
    if problem := problem_with(" ".join(header.names)):
        raise InputError(f"line {header.line} of {lines.name}, the header: {problem}")
    names = [name or f"column_{place}" for place, name in enumerate(header.names, 1)]
    if len(set(names)) < len(names):
        twice = next(name for place, name in enumerate(names) if name in names[:place])
        raise InputError(f"{lines.name} has two columns named {twice!r:.60}, at line {header.line}; rename one")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    while (line := lines.whole()) and line.number < header.line:
        pass
    while line := lines.whole():
        cells, error = _cells(line, lines, header)
        if not error and ("".join(cells).strip() in ("", "```") or [cell.strip() for cell in cells] == header.names):
            continue
        if "".join(cells[len(names) :]).strip():
            error = (
                f"the row has {len(cells)} cells and the header has {len(names)}; put double quotes around a cell "
                f"that contains {header.delimiter!r}"
            )
        columns = zip(names, header.names, cells, strict=False)
        fields = {name: cell for name, written, cell in columns if written or cell}
        yield Row(line.number, fields, problem_with("".join(cells)) or error)


def _cells(first: Line, lines: Lines, header: Header) -> tuple[list[str], str | None]:
    """A row that starts at `first`. If its quotes are wrong it takes only that line."""
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        yield first.text
        for line in iter(lines.whole, None):
            taken.append(line)
            yield line.text

    try:
        cells = next(csv.reader(texts(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True))
    except csv.Error:
        lines.put_back(taken)
        if header.delimiter == "\t":  # many programs write TSV with no quoting at all
            return first.text.removesuffix("\n").split("\t"), None
        return [], problem_with(first.text) or (
            'the row has a quote that is not closed where its cell ends; write a quote inside a quoted cell as ""'
        )
    widths = {line.text.lstrip("\t").count("\t") + 1 for line in taken if line.text.strip()}
    if header.delimiter == "\t" and widths == {len(header.names)}:
        warn_once(
            f"a quote makes one row of lines {first.number} to {taken[-1].number} of {lines.name}, though each looks "
            'like a row; if they are rows, put that cell in quotes and write its own quote as ""'
        )
    return cells, None
