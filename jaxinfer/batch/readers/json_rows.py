"""Rows from JSON Lines and from JSON arrays. Each row is parsed alone, so a bad one spoils no other."""

import json
import math
import re
from collections.abc import Iterator
from itertools import dropwhile, groupby, islice
from typing import Any

from jaxinfer.batch.readers.lines import MAX_ROW_CHARACTERS, Line, Lines, Row, filled, problem_with
from jaxinfer.errors import InputError
from jaxinfer.sources.files import MAX_JSON_DEPTH, check_depth

_STRUCTURE = re.compile(r'\\.?|[]["{},\n]')


def parse_value(text: str) -> Any:
    """Raises InputError. NaN, which Python and pandas write for a missing value, becomes null."""
    try:
        if text.count("{") + text.count("[") > MAX_JSON_DEPTH:
            check_depth(text, "the row")
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 15) : error.pos + 15].strip()
        raise InputError(f"not valid JSON ({error.msg.removesuffix(' at')} near {near!r})") from None
    except ValueError as error:
        raise InputError(str(error).partition(";")[0]) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            raise ValueError(f"the field {name!r:.60} appears twice")
    return fields


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_constant=lambda word: None if word == "NaN" else float(word), strict=False
)


def row_from(line: int, value: Any, text_field: str) -> Row:
    """An object is a row, and a bare text, conversation or list of token ids is its prompt."""
    if isinstance(value, dict):
        return Row(line, value)
    if isinstance(value, str):
        return Row(line, {text_field: value})
    if isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value):
        return Row(line, {"messages": value})
    return Row(line, {}, f'a row is an object such as {{"prompt": "Hello"}}, not {json.dumps(value):.60}')


def opening(lines: Lines) -> list[Line]:
    """The first three pieces of text below any remarks, stripped."""
    starts = (next(pieces) for _, pieces in groupby(filled(lines.pieces()), lambda piece: piece.number))
    first = next((line.number for line in starts if not _is_remark(line.text)), math.inf)
    pieces = (Line(number, text.strip()) for number, text in filled(lines.pieces()) if number >= first)
    return list(islice(pieces, 3))


def json_rows(lines: Lines, text_field: str) -> Iterator[Row]:
    """One row on each line, an array of rows, or indented objects one after another."""
    if not (ahead := opening(lines)):
        return
    (top, first), *more = ahead
    in_array = first.startswith("[") and not _has_a_row_per_line(ahead)
    if in_array or (first == "{" and more and not more[0].text.startswith("{")):
        texts = _split(lines, top, in_array)
    else:
        texts = ((number, text.strip().removesuffix(",")) for number, text in filled(lines))
    for number, text in texts:
        if _is_remark(text) and "\n" not in text:
            continue
        try:
            problem = problem_with(text)
            yield Row(number, {}, problem) if problem else row_from(number, parse_value(text), text_field)
        except InputError as error:
            yield Row(number, {}, str(error))


def _has_a_row_per_line(ahead: list[Line]) -> bool:
    """Whether a file that starts with "[" is JSON Lines, whose first row is a conversation or is broken."""
    first, *more = (line.text for line in ahead)
    if not more or ahead[0].number == ahead[1].number:
        return False
    if first.endswith("]"):
        return not more[0].startswith(("]", ",", "```"))
    try:
        parse_value(more[0])
    except InputError:
        return False
    if len(more) == 1:
        return not first.endswith(",")  # else an array that is cut off
    return ahead[1].number < ahead[2].number and not more[1].startswith(("]", "}", ","))


def _is_remark(line: str) -> bool:
    """A comment, or the fence around a file that was copied from Markdown."""
    return line.lstrip().startswith(("//", "#", "```"))


def _split(lines: Lines, top: int, in_array: bool) -> Iterator[tuple[int, str]]:
    """The first line and the text of each value in the outermost array, or of each outermost value."""
    depth, quoted, escaped, closed = 0, False, False, False
    pieces: list[str] = []
    start = size = 0

    def keep(number: int, text: str) -> None:
        nonlocal start, size
        if pieces or text.strip():
            start, size = (start, size + len(text)) if pieces else (number, len(text))
            pieces.append(text)
        if size > MAX_ROW_CHARACTERS:
            raise InputError(f"the row at line {start} of {lines.name} passes {MAX_ROW_CHARACTERS:,} characters")

    for number, text in dropwhile(lambda piece: piece.number < top, lines.pieces()):
        taken = 0
        matches, escaped = _STRUCTURE.finditer(text, escaped), False
        for match in matches:
            mark = match[0]
            if mark[0] == "\\" or mark in '"\n' or quoted:
                escaped, quoted = mark == "\\", mark != "\n" and quoted != (mark == '"')
                continue
            depth += (mark in "[{") - (mark in "]}")
            if depth < 0 or closed:
                raise InputError(f"the brackets of {lines.name} do not match at line {number}; it is not valid JSON")
            closed = in_array and depth == 0
            if in_array and depth == 1 and mark == "[":
                taken = match.end()
            elif depth == 0 or (in_array and depth == 1 and mark == ","):
                keep(number, text[taken : match.end() - (in_array or mark == ",")])
                taken = match.end()
                if pieces:
                    yield start, "".join(pieces)
                    pieces.clear()
        keep(number, text[taken:])
    if depth:
        where = f"the row at line {start}" if pieces else "its array"
        raise InputError(f"{lines.name} ends inside {where}: it is cut off, or a bracket is missing")
    if pieces and not _is_remark(pieces[0]):
        raise InputError(f"{lines.name} has text after its last row, at line {start}; it is not valid JSON")
