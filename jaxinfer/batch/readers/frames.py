"""Rows from the tables that a program holds: pandas, Polars, Arrow and Hugging Face's datasets."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxinfer.batch.readers.lines import Row
from jaxinfer.batch.readers.tables import check_names
from jaxinfer.batch.readers.values import Unreadable, field_name, typed_row

MAX_BATCH_ROWS = 256  # that are turned into Python's objects at once


class Frame(NamedTuple):
    """A table whose cells have types."""

    names: Sequence[Any]
    records: Iterable[Sequence[Any]]

    def columns(self, source: str) -> list[str]:
        return check_names(list(map(field_name, self.names)), source)

    def rows(self, source: str) -> Iterator[Row]:
        names = self.columns(source)
        return (typed_row(number, zip(names, cells, strict=True)) for number, cells in enumerate(self.records, 1))


def is_instance(value: Any, library: str, kind: str) -> bool:
    """Without importing the library: whoever made such a value has done that."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def as_frame(given: Any) -> Frame | None:
    """None for anything that is not a table of columns."""
    if is_instance(given, "pandas", "DataFrame"):
        named = [name for name in given.index.names if name is not None and name not in given.columns]
        given = given.reset_index(named) if named else given
        return Frame(list(given.columns), given.itertuples(index=False, name=None))
    if is_instance(given, "polars", "LazyFrame"):
        given = given.collect()
    if is_instance(given, "polars", "DataFrame"):
        return Frame(given.columns, given.iter_rows())
    if is_instance(given, "pyarrow", "Table"):
        return Frame(given.column_names, arrow_records(given.to_batches(MAX_BATCH_ROWS)))
    return None


def as_list(given: Iterable[Any]) -> Iterable[Any]:
    """A `Dataset` yields dicts, unless its format makes a table of each row."""
    if is_instance(given, "datasets", "Dataset"):
        dataset: Any = given
        if dataset.format["type"] in ("pandas", "polars", "arrow"):
            return dataset.with_format(None, dataset.format["columns"])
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
