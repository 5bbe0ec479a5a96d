"""Rows from a Parquet file, a few at a time, however large its row groups are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from jaxinfer.batch.readers.files import InputFile
from jaxinfer.batch.readers.frames import MAX_BATCH_ROWS, Frame, arrow_records, range_index, with_range_index
from jaxinfer.batch.readers.values import ROW_OVERHEAD
from jaxinfer.errors import InputError

MAX_BATCH_BYTES = 256 << 20
_READ_BYTES = 1 << 16  # for each column; without it, Arrow reads a column's whole row group
_DAMAGE = pa.ArrowException, OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError


def parquet_frame(file: InputFile) -> Frame:
    with _refusing_damage(file):
        parquet = ParquetFile(file.raw, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True)
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        file.check_unpacked(sum(group.total_byte_size + ROW_OVERHEAD * group.num_rows for group in groups))
        parquet.scan_contents(batch_size=MAX_BATCH_ROWS)  # it raises for damage on which `group.column` aborts Python
        sizes = list(map(_unpacked_bytes, groups))
        file.check_unpacked(sum(sizes))
        names = parquet.schema_arrow.names
        pandas_index = range_index(parquet.schema_arrow, parquet.metadata.num_rows, file.name)

    def records() -> Iterator[tuple[Any, ...]]:
        with _refusing_damage(file):
            rows = 0
            for index, size in enumerate(sizes):
                # A value is stored once, so each row could be as large as its whole group.
                batch_rows = max(1, min(MAX_BATCH_ROWS, MAX_BATCH_BYTES // max(1, size)))
                for cells in arrow_records(parquet.iter_batches(batch_rows, [index], use_threads=False)):
                    rows += 1
                    yield cells
            if rows != parquet.metadata.num_rows:
                raise ValueError(f"it has {rows:,} of its {parquet.metadata.num_rows:,} rows")

    return with_range_index(Frame(names, records()), pandas_index)


def _unpacked_bytes(group: Any) -> int:
    """As the file states it. A run of equal values takes no room there, so each value counts too."""
    columns = map(group.column, range(group.num_columns))
    return sum(column.total_uncompressed_size + column.num_values for column in columns)


@contextmanager
def _refusing_damage(file: InputFile) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{file.name} is a Parquet file that is damaged, cut off or encrypted ({cause:.200}); save it again"
        ) from None
