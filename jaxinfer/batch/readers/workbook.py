"""The cells of an .xlsx file, a row at a time.

openpyxl reads the workbook and each cell. Its own loop over rows keeps every text of the file and a little of every
row, so the loop is here, and the texts go into a temporary database.
"""

import datetime
import re
import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from defusedxml.ElementTree import fromstring, iterparse
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import is_datetime
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import CELL_TAG, FORMULA_TAG, ROW_TAG, VALUE_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from jaxinfer.batch.readers.files import InputFile
from jaxinfer.errors import InputError

# Of whatever XML is in memory at once: a row, a text, the styles or the list of sheets.
MAX_XML_BYTES = 32 << 20
MAX_XML_ELEMENTS = 500_000
_TOO_LARGE = f"a row, a text or its styles pass {MAX_XML_BYTES >> 20} MiB or {MAX_XML_ELEMENTS:,} elements of XML"
_MAX_ROW_NUMBER = 1 << 31
_MAIN = f"{{{SHEET_MAIN_NS}}}"
_RECALCULATE = re.compile(rb'fullCalcOnLoad="(1|true)"')
Cells = dict[int, Any]  # the filled ones of a row, by column from 1


class Workbook:
    def __init__(self, file: InputFile, database: sqlite3.Connection) -> None:
        self.name, self._file = file.name, file
        self.valueless: list[str] = []  # the first cells that show an error, or a formula that was never computed
        with self._refusing_damage():
            reader = ExcelReader(file.raw, read_only=True, data_only=True, keep_links=False)
            self._archive = reader.archive = _Archive(file.raw)
            file.check_unpacked(sum(part.file_size for part in self._archive.infolist()))
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # of features that only writing needs
                reader.read_manifest()
                reader.read_workbook()
                apply_stylesheet(self._archive, reader.wb)
                sheets = [pair for pair in reader.parser.find_sheets() if pair[1].Type.endswith("/worksheet")]
            self.sheets = {sheet.name: part.target for sheet, part in sheets if sheet.state == "visible"}
            self.hidden = [sheet.name for sheet, _ in sheets if sheet.state != "visible"]
            if not self.sheets:
                raise ValueError("it shows no sheet of cells")
            self._book: Any = reader.wb
            self._never_computed = bool(_RECALCULATE.search(self._archive.read(reader.parser.workbook_part_name)))
            parts = [part.PartName[1:] for part in reader.package.findall(SHARED_STRINGS)]
            parts = [part for part in parts if part in reader.valid_files]  # some writers list it and leave it out
            texts = self._elements(parts[0], f"{_MAIN}si") if parts else iter(())
            self._texts = _SharedTexts(database, map(_text, texts))

    def rows(self, sheet: str) -> Iterator[tuple[int, Cells]]:
        """Each row that has a filled cell, with its number."""
        book = self._book
        parser = WorkSheetParser("", self._texts, True, book.epoch, book._date_formats, book._timedelta_formats)
        self.valueless, total = [], 0
        with self._refusing_damage():
            for row in self._elements(self.sheets[sheet], ROW_TAG):
                previous = parser.row_counter
                number = parser.row_counter = int(float(row.get("r", previous + 1)))
                if not previous < number < _MAX_ROW_NUMBER:
                    raise ValueError(f"its row {number:.10g} follows row {previous}")
                parser.col_counter = 0
                filled, size = {}, 0
                for element in row.iterfind(CELL_TAG):
                    column, value = self._cell(parser, element)
                    if value not in (None, ""):
                        filled[column] = value
                    if (size := size + len(str(value))) > MAX_XML_BYTES:  # any number of cells may refer to one text
                        raise ValueError(_TOO_LARGE)
                self._file.check_unpacked(total := total + size)
                if filled:
                    yield number, filled

    def _cell(self, parser: Any, element: Element) -> tuple[int, Any]:
        cell = parser.parse_cell(element)
        value = cell["value"]
        if cell["data_type"] == "e" or self._lacks_result(element):
            if len(self.valueless) < 3:
                self.valueless.append(f"{get_column_letter(cell['column'])}{cell['row']}")
            value = None
        elif isinstance(value, str):
            value = _unescaped(value)
        elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
            sheet: Any = SimpleNamespace(parent=self._book)
            if is_datetime(ReadOnlyCell(sheet, **cell).number_format.lower()) == "date":
                value = value.date()
        return cell["column"], value

    def _lacks_result(self, cell: Element) -> bool:
        """Libraries do not compute formulas. They save no result, or 0 and a request to compute it on opening."""
        if cell.find(FORMULA_TAG) is None:
            return False
        saved = cell.findtext(VALUE_TAG)
        return (saved == "0" and self._never_computed) or (not saved and cell.get("t") != "str")

    def _elements(self, part: str, tag: str) -> Iterator[Element]:
        """Each element with this tag. Whatever has been read is dropped from the tree."""
        with self._archive.open(part) as stream:
            source, parents, held, inside = _MeteredStream(stream), list[Element](), 0, 0
            for event, element in iterparse(source, ("start", "end"), forbid_dtd=True):
                if event == "start":
                    parents.append(element)
                    held, inside = held + 1, inside + (element.tag == tag)
                    if held > MAX_XML_ELEMENTS:
                        raise ValueError(_TOO_LARGE)
                    continue
                parents.pop()
                if element.tag == tag:
                    inside -= 1
                    yield element
                if parents and not inside:
                    parents[-1].remove(element)
                    held, source.held = len(parents), 0

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except (InputError, sqlite3.OperationalError):
            raise
        except Exception as error:  # openpyxl has no exception of its own for a bad file
            raise InputError(
                f"{self.name} is a ZIP archive, but not a spreadsheet that can be read ({error!s:.200}); save it as "
                "an Excel workbook (.xlsx, not Strict) or as CSV UTF-8"
            ) from None


class _Archive(ZipFile):
    def read(self, name: Any, pwd: bytes | None = None) -> bytes:
        """openpyxl reads these parts whole."""
        with self.open(name) as stream:
            data = stream.read(MAX_XML_BYTES + 1)
        if len(data) > MAX_XML_BYTES or data.count(b"<") > MAX_XML_ELEMENTS:
            raise ValueError(_TOO_LARGE)
        fromstring(data)  # refuses entities; where lxml is installed, openpyxl would leave them out silently
        return data


class _MeteredStream:
    """Stops a parser that is inside one enormous text, where it reports no element."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.held = stream, 0

    def read(self, size: int) -> bytes:
        if self.held > MAX_XML_BYTES:
            raise ValueError(_TOO_LARGE)
        self.held += size
        return self._stream.read(size)


class _SharedTexts:
    """The list of texts, to which a cell refers by number."""

    def __init__(self, database: sqlite3.Connection, texts: Iterator[str]) -> None:
        self._database = database
        database.execute("CREATE TABLE texts (number INTEGER PRIMARY KEY, text)")
        database.executemany("INSERT INTO texts VALUES (?, ?)", enumerate(texts))

    def __getitem__(self, number: int) -> str:
        found = self._database.execute("SELECT text FROM texts WHERE number = ?", (number,)).fetchone()
        if found is None:
            raise IndexError(f"it lacks text number {number}")
        return str(found[0])


def _text(element: Element) -> str:
    """Plain, or in runs that each have a style. Japanese reading aids stand elsewhere, and are left out."""
    return "".join(part.text or "" for path in (f"{_MAIN}t", f"{_MAIN}r/{_MAIN}t") for part in element.iterfind(path))


def _unescaped(text: str) -> str:
    """Excel spells a carriage return _x000D_, and some programs spell an emoji as two such halves."""
    text = unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")  # as in a text file
