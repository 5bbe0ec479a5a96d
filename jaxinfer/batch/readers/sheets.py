"""Rows from a spreadsheet. As in a CSV file, the header is the first row that names the wanted columns."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from jaxinfer.batch.readers.lines import START_ROWS, Row, announce
from jaxinfer.batch.readers.tables import check_names
from jaxinfer.batch.readers.values import field_name, typed_row
from jaxinfer.batch.readers.workbook import Cells, Workbook


class SheetHeader(NamedTuple):
    sheet: str
    line: int
    names: dict[int, str]  # by column


def find_sheet_header(book: Workbook, has_wanted: Callable[[list[str]], bool]) -> SheetHeader | None:
    """In the first sheet that has one."""
    for sheet in book.sheets:
        start = (SheetHeader(sheet, number, _names(cells)) for number, cells in islice(book.rows(sheet), START_ROWS))
        if found := [header for header in start if has_wanted(list(header.names.values()))]:
            # One cell above a wider header is a title, such as "Review" above "id, review, date".
            return next((header for header in found if len(header.names) > 1), found[0])
    return None


def first_text(book: Workbook) -> str:
    first = next((cells for sheet in book.sheets for _, cells in book.rows(sheet)), {})
    return ", ".join(_names(first).values())


def sheet_rows(book: Workbook, header: SheetHeader) -> Iterator[Row]:
    where = f"sheet {header.sheet!r} of {book.name}"
    check_names(list(header.names.values()), f"row {header.line} in {where}")
    if len(book.sheets) > 1:
        announce(f"only {where} is read, the first with the wanted columns; to read another, move it to the front")
    title, last, skipped, first_skipped = "", header.line, 0, 0
    for number, cells in book.rows(header.sheet):
        if number <= header.line:
            title = title or (", ".join(_names(cells).values()) if number < header.line else "")
            continue
        names = _names(cells)
        if not names or (len(names) > 1 and names == header.names):
            continue
        if number > last + 1:
            skipped, first_skipped = skipped + number - last - 1, first_skipped or last + 1
        last, columns = number, sorted(header.names.keys() | cells.keys())
        yield typed_row(number, ((_column_name(header, column), cells.get(column)) for column in columns))
    if title:
        announce(f"skipped the rows above the header at row {header.line} in {where} ({title!r:.60})")
    if skipped:
        which = f"row {first_skipped}" + f" and {skipped - 1:,} more" * (skipped > 1)
        announce(f"skipped {which} in {where}: only empty cells, or the header again")
    if book.valueless:
        announce(
            f"cells such as {', '.join(book.valueless)} in {where} show an error, or have a formula that was never "
            "computed, and are read as empty; to compute formulas, open and save the file in a spreadsheet program"
        )


def _names(cells: Cells) -> dict[int, str]:
    return {column: name for column, value in cells.items() if (name := field_name(value).strip())}


def _column_name(header: SheetHeader, column: int) -> str:
    """A column without a name gets one that no other has."""
    if name := header.names.get(column):
        return name
    name = f"column_{column}"
    while name in header.names.values():
        name += "_"
    return name
