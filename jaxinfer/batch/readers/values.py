"""Python's, NumPy's and pandas's values as the JSON values that a row holds."""

import datetime
import decimal
import enum
import json
import math
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.batch.readers.files import InputFile
from jaxinfer.batch.readers.json_rows import row_from
from jaxinfer.batch.readers.lines import Row, problem_with
from jaxinfer.errors import InputError
from jaxinfer.sources.files import MAX_JSON_DEPTH
from jaxinfer.text.chat.messages import plain

ROW_OVERHEAD = 64  # about the bytes that a job keeps for a row, beside its fields
_MAX_INTEGER_BITS = 14_000  # Python refuses to write more than 4,300 digits
# pandas's own scalars go by name, so that it need not be installed.
_PANDAS_NULLS, _PANDAS_TEXTS = ("NAType", "NaTType"), ("Period", "Interval")


class Unreadable(NamedTuple):
    """Stands for a cell that its library could not convert."""

    cause: str


def json_value(value: Any, depth: int = 0) -> Any:
    """Raises InputError, whose message describes the value, if JSON has no form for it."""
    if depth > MAX_JSON_DEPTH:
        raise InputError(f"more than {MAX_JSON_DEPTH} levels of nesting")
    if value is None or type(value).__name__ in _PANDAS_NULLS:
        return None
    if isinstance(value, Unreadable):
        raise InputError(f"a value that cannot be read ({value.cause:.100})")
    if isinstance(value, enum.Enum):
        return json_value(value.value, depth + 1)
    if isinstance(value, float | np.floating):
        return None if math.isnan(value) else float(value)
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise InputError("a number with thousands of digits")
    if isinstance(value, str | int):
        return value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | np.datetime64 | np.timedelta64):
        return _time_text(value)
    if isinstance(value, decimal.Decimal | uuid.UUID | PurePath) or type(value).__name__ in _PANDAS_TEXTS:
        return str(value)
    if isinstance(value, Mapping):
        return {field_name(key): json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [json_value(item, depth + 1) for item in value]
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return json_value(value.model_dump(exclude_none=True), depth + 1)
    if hasattr(value, "tolist") and not isinstance(value, type | np.complexfloating):  # a NumPy scalar, or a tensor
        return json_value(value.tolist(), depth + 1)
    raise InputError(f"a value of the type {type(value).__name__}")


def _time_text(value: Any) -> str | None:
    """To the microsecond, which all the libraries keep, so that a frame and its file give the same rows."""
    if hasattr(value, "to_timedelta64"):  # to its base class, pandas 2's duration in seconds is zero
        value = value.to_timedelta64()
    if isinstance(value, np.datetime64 | np.timedelta64):
        if np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as"):
            value = value.astype(f"{value.dtype.kind}8[us]")
        if isinstance(value.item(), int):  # beyond Python's range of years
            return str(value)
        value = value.item()
    if isinstance(value, datetime.timedelta):
        return str(value)
    if isinstance(value, datetime.datetime):  # the base class's method, since pandas's writes nanoseconds
        return datetime.datetime.isoformat(value) if datetime.MINYEAR <= value.year <= datetime.MAXYEAR else str(value)
    return None if value is None else str(value.isoformat())


def field_name(key: Any) -> str:
    name = json_value(key)
    return name if isinstance(name, str) else json.dumps(name, ensure_ascii=False)


def typed_row(number: int, cells: Iterable[tuple[str, Any]]) -> Row:
    """A cell that JSON cannot hold fails the row, which keeps its other cells."""
    fields, problem = {}, None
    for name, value in cells:
        try:
            fields[name] = json_value(value, depth=1)
        except InputError as error:
            problem = problem or f"the column {name!r:.60} holds {error}; convert it to text, or drop the column"
    return Row(number, fields, problem)


def listed_row(number: int, item: Any, text_field: str) -> Row:
    """One element of a list of rows."""
    try:
        if isinstance(item, Mapping):
            return typed_row(number, ((field_name(name), value) for name, value in item.items()))
        return row_from(number, json_value(item), text_field)
    except InputError as error:
        return Row(number, {}, f"the row holds {error}; give text, or a dict of fields")


def version_1_row(number: int, item: Any, text_field: str) -> Row:
    """`listed_row` for a job whose state has version 1, in which a date or a NumPy integer fails its row."""
    try:
        value = json.loads(json.dumps(plain(item)), parse_constant=lambda word: None if word == "NaN" else float(word))
    except (InputError, TypeError, ValueError):
        fields = {"id": item.get("id")} if isinstance(item, Mapping) and type(item.get("id")) in (int, str) else {}
        return Row(number, fields, "a row may hold only text, numbers, lists and dicts, nested at most 64 deep")
    return row_from(number, value, text_field)


def within_limits(rows: Iterable[Row], file: InputFile) -> Iterator[Row]:
    """Parquet and .xlsx store a repeated value once, so only the rows show how much a file unpacks to."""
    total = 0
    for row in rows:
        text = json.dumps(row.fields, ensure_ascii=False)
        file.check_unpacked(total := total + len(text) + ROW_OVERHEAD)
        yield Row(row.line, {}, problem) if (problem := problem_with(text)) else row
