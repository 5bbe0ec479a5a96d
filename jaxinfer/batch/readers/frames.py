"""Rows from the tables that a program holds: pandas, Polars, Arrow and Hugging Face's datasets."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxinfer.batch.readers.lines import Row, announce
from jaxinfer.batch.readers.tables import check_names
from jaxinfer.batch.readers.values import Unreadable, field_name, typed_row
from jaxinfer.errors import InputError

MAX_BATCH_ROWS = 256  # that are turned into Python's objects at once


class Frame(NamedTuple):
    """A table whose cells have types."""

    names: Sequence[Any]
    records: Iterable[Sequence[Any]]

    def columns(self, source: str) -> list[str]:
        try:
            names = list(map(field_name, self.names))
        except InputError as error:
            raise InputError(f"a column's name in {source} is {error}; rename it") from None
        return check_names(names, source)

    def rows(self, source: str) -> Iterator[Row]:
        names = self.columns(source)
        return (typed_row(number, zip(names, cells, strict=True)) for number, cells in enumerate(self.records, 1))


def is_instance(value: Any, library: str, kind: str) -> bool:
    """Without importing the library: whoever made such a value has done that."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def as_frame(given: Any) -> Frame | None:
    """None for anything that is not a table of columns."""
    if is_instance(given, "pandas", "DataFrame"):
        return _pandas_frame(given)
    if is_instance(given, "polars", "LazyFrame"):
        given = given.collect()
    if is_instance(given, "polars", "DataFrame"):
        return _from_columns(given.columns, map(_polars_cells, given.iter_columns()))
    if is_instance(given, "pyarrow", "RecordBatch"):
        given = sys.modules["pyarrow"].Table.from_batches([given])
    if is_instance(given, "pyarrow", "Table"):
        frame = Frame(given.column_names, arrow_records(given.to_batches(MAX_BATCH_ROWS)))
        return with_range_index(frame, range_index(given.schema, given.num_rows, "the Arrow table"))
    return None


def _pandas_frame(given: Any) -> Frame:
    """A named level of the index is a column too, unless one has its name already."""
    levels = given.index.set_names(list(range(given.index.nlevels)))  # by place, since names may repeat or be numbers
    index = [
        (name, levels.get_level_values(place))
        for place, name in enumerate(given.index.names)
        if name is not None and name not in given.columns
    ]
    columns = [*index, *given.items()]
    return _from_columns([name for name, _ in columns], [cells for _, cells in columns])


def _polars_cells(column: Any) -> Iterator[Any]:
    for start in range(0, len(column), MAX_BATCH_ROWS):
        yield from column.slice(start, MAX_BATCH_ROWS).to_list()


def _from_columns(names: Sequence[Any], columns: Iterable[Iterable[Any]]) -> Frame:
    def cells(name: Any, column: Iterable[Any]) -> Iterator[Any]:
        try:
            yield from column
        except (ValueError, OverflowError) as error:  # such as the year 10000
            raise InputError(
                f"the column {name!r:.60} holds a value that cannot be read ({error!s:.100}); convert it to text, or "
                "drop the column"
            ) from None

    return Frame(names, zip(*map(cells, names, columns), strict=True))


def range_index(schema: Any, rows: int, source: str) -> dict[str, range]:
    """pandas gives Arrow a named index that counts evenly, as ids often do, as a note in place of a column."""
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index["name"] not in (None, *schema.names):
            numbers = range(index["start"], index["stop"], index["step"])
            if len(numbers) == rows:
                return {index["name"]: numbers}
            # The note outlives a filter or a concatenation, and would give rows the ids of others.
            announce(
                f"the index {index['name']!r:.60} of {source} is left out: pandas saved it for {len(numbers):,} rows, "
                f"and there are {rows:,}. To keep it, call reset_index() before the frame is converted or saved"
            )
    return {}


def with_range_index(frame: Frame, index: dict[str, range]) -> Frame:
    counters = list(map(iter, index.values()))
    return Frame([*index, *frame.names], ((*map(next, counters), *cells) for cells in frame.records))


def as_list(given: Iterable[Any]) -> Iterable[Any]:
    """A `Dataset` yields dicts, unless its format makes a table of each row."""
    if is_instance(given, "datasets", "Dataset"):
        dataset: Any = given
        if dataset.format["type"] in ("pandas", "polars", "arrow"):
            return dataset.with_format(None, dataset.format["columns"], dataset.format["output_all_columns"])
    return given


def arrow_records(batches: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*map(_arrow_cells, batch.columns), strict=True)


def _arrow_cells(column: Any) -> Iterator[Any]:
    import pyarrow as pa

    if getattr(column.type, "unit", None) == "ns":  # which Arrow converts only if pandas is installed
        if pa.types.is_timestamp(column.type):
            coarser = pa.timestamp("us", column.type.tz)
        else:
            coarser = pa.duration("us") if pa.types.is_duration(column.type) else pa.time64("us")
        column = column.cast(coarser, safe=False)
    for cell in column:
        try:
            yield cell.as_py()
        except (ValueError, ArithmeticError, LookupError, pa.ArrowException) as error:  # such as the year 10000
            yield Unreadable(str(error))
