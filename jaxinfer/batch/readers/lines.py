"""A text file as numbered lines, however it was saved."""

import io
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from typing import Any, NamedTuple, TextIO

from jaxinfer.batch.readers.files import InputFile, first_bytes
from jaxinfer.errors import InputError, JaxinferWarning

START_ROWS = 30  # the start of a file, which holds a table's header and shows an unnamed format
MAX_ROW_CHARACTERS = 16 << 20
PIECE = 1 << 16
_NAME_ENCODING = "name its encoding, as in --encoding cp1252 for a Western Windows file, or save it as UTF-8"


class Row(NamedTuple):
    """What a reader found, before its fields have a meaning.

    All three parts go into a job's digest of its input, so rewording an error keeps stored jobs from resuming.
    """

    line: int
    fields: dict[str, Any]
    error: str | None = None


class Line(NamedTuple):
    number: int
    text: str  # with its newline


def announce(message: str) -> None:
    """Says how the input was read. Unlike `warn_once`, it speaks for every job of a process."""
    warnings.warn(message, JaxinferWarning, stacklevel=2)


class Lines:
    """Each pass over it starts at the top of the file, and ends the pass before."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.name, self._file = name, file

    def pieces(self) -> Iterator[Line]:
        """A long line comes in several, so that a JSON array on one line need not fit in memory."""
        self._file.seek(0)
        number, at_start = 0, True
        while text := self._file.readline(PIECE):
            if at_start:
                number, text = number + 1, text.lstrip("\ufeff")  # joined files have a mark each
            at_start = text.endswith("\n")
            yield Line(number, text if at_start or len(text) == PIECE else text.removesuffix("\x1a"))

    def __iter__(self) -> Iterator[Line]:
        """Whole lines. One that passes the limit is cut just beyond it."""
        for number, pieces in groupby(self.pieces(), lambda piece: piece.number):
            text = "".join(piece.text for piece in islice(pieces, MAX_ROW_CHARACTERS // PIECE + 2))
            yield Line(number, text.removesuffix("\n") + "\n")


def filled(lines: Iterable[Line]) -> Iterator[Line]:
    return (line for line in lines if line.text.strip())


def problem_with(text: str) -> str | None:
    """Why a row's text cannot be used, whatever its format."""
    if len(text) > MAX_ROW_CHARACTERS:
        return f"the row has more than {MAX_ROW_CHARACTERS:,} characters"
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 20) : error.start]
        return f"the row is not UTF-8 after {before!r}; save the file as UTF-8 (in Excel: CSV UTF-8)"
    return None


@contextmanager
def open_lines(file: InputFile, encoding: str | None, bad_bytes_allowed: bool) -> Iterator[Lines]:
    """If bytes that do not decode are allowed, they become lone surrogates and spoil only their row."""
    name = file.name
    # The standard library's choice among UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
    encoding = encoding or json.detect_encoding(first_bytes(file.raw)).removesuffix("-sig")
    lenient = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    with io.TextIOWrapper(file.raw, encoding, lenient if bad_bytes_allowed else "strict") as text:
        try:
            if text.read(256).count("\0") > 1:
                raise InputError(f"{name} is not text in {encoding.upper()}; if it is text, {_NAME_ENCODING}")
            yield Lines(text, name)
        except UnicodeError as error:
            near = f" at {error.object[: error.end][-30:]!r}" if isinstance(error, UnicodeDecodeError) else ""
            remedy = _NAME_ENCODING + ". With --keep-going, only such rows fail" * (not bad_bytes_allowed)
            raise InputError(f"{name} is not text in {encoding.upper()}{near}, or is cut off; {remedy}") from None
