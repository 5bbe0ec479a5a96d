import datetime
import decimal
import gzip
import io
import json
import sys
import uuid
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxinfer import InputError, JaxinferWarning, UnsupportedError
from jaxinfer.batch.arguments import checked_input
from jaxinfer.batch.inputs import read_rows
from jaxinfer.batch.records import Schema

SAVED = Path(__file__).parents[1] / "data" / "batch" / "tables"  # by scripts/build_table_fixtures.py
TICKETS = {
    "id": [1, 2, 3],
    "text": ['Één, "twee" <&> 🙂', "two\nlines", " _x000D_ 日本語"],
    "opened": [datetime.date(2024, 2, 29), None, datetime.date(1999, 12, 31)],
    "changed": [datetime.datetime(2024, 3, 1, 9, 30, 15), datetime.datetime(2024, 3, 2), None],
    "amount": [1.5, None, -20.25],
    "urgent": [True, False, None],
}
AS_JSON = TICKETS | {
    "opened": ["2024-02-29", None, "1999-12-31"],
    "changed": ["2024-03-01T09:30:15", "2024-03-02T00:00:00", None],
}
EXPECTED = [dict(zip(AS_JSON, cells, strict=True)) for cells in zip(*AS_JSON.values(), strict=True)]
FAR_DATE = pa.table({"text": ["a", "b"], "until": pa.array([3_000_000, 0], pa.date32())})  # beyond the year 9999


def read(source, template="{text}", format=None, **options):
    return list(read_rows(checked_input(source), format, Schema(template, ()), **options))


def as_text(rows):
    """In Python, True equals 1 and 1 equals 1.0."""
    assert not any(row.error for row in rows)
    return json.dumps([row.fields for row in rows])


def write_sheets(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def with_part(path, name, old, new):
    """A copy of polars.xlsx in which one part is edited."""
    with zipfile.ZipFile(SAVED / "polars.xlsx") as given, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as copy:
        assert old in given.read(name)
        for part in given.namelist():
            copy.writestr(part, given.read(part).replace(old, new, 1) if part == name else given.read(part))
    return path


def optional(name):
    return pytest.importorskip(name, reason="`scripts/check_matrix.sh batch` installs it")


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.DataFrame(TICKETS),
        lambda: pd.DataFrame(TICKETS, index=[7, 7, 0]).convert_dtypes(),
        lambda: pd.DataFrame(TICKETS).convert_dtypes(dtype_backend="pyarrow"),
        lambda: pd.DataFrame(TICKETS).astype({"text": "category", "changed": "M8[ns]", "amount": "f4"}).set_index("id"),
        lambda: pd.DataFrame(TICKETS).to_dict("records"),
        lambda: pa.table(TICKETS),
        lambda: pa.record_batch(TICKETS),
        lambda: pa.table(pd.DataFrame(TICKETS).drop(columns="id").set_axis(pd.RangeIndex(1, 4, name="id"))),
        lambda: optional("polars").DataFrame(TICKETS),
        lambda: optional("polars").LazyFrame(TICKETS),
        lambda: optional("datasets").Dataset.from_dict(TICKETS),
        lambda: optional("datasets").Dataset.from_dict(TICKETS).with_format("pandas"),
        lambda: optional("datasets").Dataset.from_dict(TICKETS).with_format("pandas", ["id"], output_all_columns=True),
        lambda: optional("datasets").Dataset.from_dict(TICKETS).to_iterable_dataset(),
        lambda: SAVED / "polars.parquet",
        lambda: SAVED / "polars.xlsx",
    ],
)
def test_every_kind_of_table_gives_the_same_rows(make):
    assert as_text(read(make())) == json.dumps(EXPECTED)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "row_group_size": 2}])
@pytest.mark.parametrize("index", [None, pd.RangeIndex(1, 4, name="id"), pd.Index([1, 2, 3], name="id")])
def test_parquet_from_pandas_keeps_a_named_index(tmp_path, options, index):
    frame = pd.DataFrame(TICKETS).astype({"changed": "M8[ns]"})
    frame = frame if index is None else frame.drop(columns="id").set_axis(index)
    frame.to_parquet(tmp_path / "any.name", **options)
    assert [row.fields for row in read(tmp_path / "any.name")] == EXPECTED


@pytest.mark.parametrize("change", [lambda table: table.slice(1), lambda table: pa.concat_tables([table, table])])
def test_a_range_of_ids_is_not_laid_over_other_rows(tmp_path, change):
    table = change(pa.table(pd.DataFrame({"text": list("abc")}, pd.RangeIndex(10, 13, name="id"))))
    pq.write_table(table, tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.parquet"):
        with pytest.warns(JaxinferWarning, match="index 'id' .* is left out: pandas saved it for 3 rows"):
            assert [row.fields for row in read(source)] == table.to_pylist()


def test_a_long_polars_frame_keeps_every_row():
    rows = [{"text": str(number), "tags": [{"n": number}]} for number in range(600)]
    assert [row.fields for row in read(optional("polars").DataFrame(rows))] == rows


def test_a_format_for_rows_that_are_no_file_is_reported():
    for source in (["a"], pd.DataFrame({"text": ["a"]})):
        with pytest.warns(JaxinferWarning, match="format='csv' is ignored"):
            assert read(source, format="csv")[0].fields == {"text": "a"}


def test_a_null_that_the_template_needs_is_named():
    (row,) = read(pd.DataFrame({"title": [None], "text": ["a"]}))
    with pytest.raises(InputError, match="needs 'Title', which is null"):
        Schema("{Title}: {text}", ()).record(row)


def test_a_hidden_sheet_is_named_if_no_other_has_the_columns(tmp_path):
    book = openpyxl.load_workbook(write_sheets(tmp_path / "a.xlsx", Notes=[["Read me"]], Data=[["text"], ["a"]]))
    book["Data"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="Hidden sheets, such as 'Data', are not read"):
        read(tmp_path / "a.xlsx")


def test_a_spreadsheet_from_pandas_has_its_index_as_a_column(tmp_path):
    pd.DataFrame(TICKETS)[:2].to_excel(tmp_path / "a.xlsx", engine="openpyxl")
    assert [row.fields for row in read(tmp_path / "a.xlsx")] == [{"column_1": n} | EXPECTED[n] for n in range(2)]


def test_a_report_from_libreoffice_reads_like_a_clean_table():
    with pytest.warns(JaxinferWarning) as caught:
        rows = read(SAVED / "libreoffice.xlsx")
    assert as_text(rows) == json.dumps(EXPECTED) and [row.line for row in rows] == [4, 5, 6]
    title, error = (str(warning.message) for warning in caught)
    assert "above the header at row 3" in title and "such as F5 in sheet 'Tickets'" in error


def test_the_first_sheet_with_the_columns_is_read_and_the_skipped_is_named(tmp_path):
    rows = [
        ["id", "Prompt", "max_tokens"],
        [1, 1984, " "],
        [],
        ["id", "Prompt", "max_tokens"],
        [2, "a_x000D_\nb", 3, "!"],
    ]
    path = write_sheets(tmp_path / "a.xlsx", Notes=[["Read me"]], Data=rows, More=[["prompt"], ["x"]])
    with pytest.warns(JaxinferWarning) as caught:
        found = [(row.line, row.fields) for row in read(path, None)]
    assert found == [
        (2, {"id": 1, "Prompt": "1984"}),
        (5, {"id": 2, "Prompt": "a\nb", "max_tokens": 3, "column_4": "!"}),
    ]
    sheets, skipped, settings = (str(warning.message) for warning in caught)
    assert "only sheet 'Data'" in sheets and "row 3 and 1 more" in skipped and "'max_tokens' sets" in settings


def test_a_formula_that_was_never_computed_is_empty_and_reported(tmp_path):
    lacking = write_sheets(tmp_path / "a.xlsx", Sheet=[["text", "id"], ["a", "=1+1"]])
    zero = with_part(
        tmp_path / "b.xlsx", "xl/worksheets/sheet1.xml", b'<v>1</v></c><c r="B2"', b'<f>1+1</f><v>0</v></c><c r="B2"'
    )
    for path in (lacking, zero):
        with pytest.warns(JaxinferWarning, match="such as [AB]2 .* never computed"):
            assert read(path)[0].fields["id"] is None


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.int64(2**62), 2**62),
        (np.bool_(True), True),
        (np.float16(0.5), 0.5),
        (np.array([[1, 2]], np.uint8), [[1, 2]]),
        (np.array([1, np.nan], np.float32), [1.0, None]),
        (np.datetime64("2024-02-29"), "2024-02-29"),
        (np.array(["2024-02-29T01:02:03.000004005", "NaT"], "M8[ns]"), ["2024-02-29T01:02:03.000004", None]),
        (np.timedelta64(90, "s"), "0:01:30"),
        (pd.Timedelta(hours=26), "1 day, 2:00:00"),
        (pd.Timedelta(hours=26).as_unit("s"), "1 day, 2:00:00"),
        (pd.Timestamp("2024-07-01 12:00", tz="Europe/Paris"), "2024-07-01T12:00:00+02:00"),
        (pd.Timestamp(np.datetime64("12000-01-02", "s")), "12000-01-02 00:00:00"),
        (datetime.time(9, 30), "09:30:00"),
        ([pd.NA, pd.NaT, float("nan")], [None, None, None]),
        (pd.Period("2024Q1"), "2024Q1"),
        (decimal.Decimal("0.10"), "0.10"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ({np.int32(1): (datetime.date(2000, 1, 2),)}, {"1": ["2000-01-02"]}),
    ],
    ids=repr,
)
def test_values_carry_through(value, expected):
    assert as_text(read([{"text": "a", "x": value}])) == json.dumps([{"text": "a", "x": expected}])


def test_a_frame_is_answered_and_a_bad_cell_names_its_column(jobs):
    loop = []
    loop.append(loop)
    frame = pd.DataFrame({"prompt": list("abcd"), "max_tokens": [2, None, 1, 1], "blob": [None, None, b"\xff", loop]})
    frame["day"] = pd.to_datetime("2024-02-29")
    with pytest.warns(JaxinferWarning, match="'max_tokens' sets"):
        summary = jobs.run(frame)
    jobs.run([{"prompt": "a", "max_tokens": 2}, {"prompt": "b"}], "plain.jsonl")
    carried = {"blob": None, "day": "2024-02-29T00:00:00"}
    assert jobs.read()[:2] == [row | carried for row in jobs.read("plain.jsonl")]
    assert "line 3: the column 'blob' holds a value of the type bytes" in summary.problems[0]
    assert "line 4: the column 'blob' holds more than 64 levels" in summary.problems[1]
    assert jobs.read()[2]["day"] == carried["day"]


def test_a_job_on_a_frame_resumes_from_its_parquet_file(jobs):
    frame = pd.DataFrame(TICKETS).astype({"changed": "M8[ns]"})
    frame["messages"] = [[{"content": text, "role": "user"}] for text in "abc"]  # older Arrow sorts the keys
    frame.to_parquet(path := jobs.folder / "in.parquet")
    jobs.run(frame, limit=1)
    assert jobs.run(path).ran == 2
    jobs.run(pd.read_parquet(path), "whole.jsonl")
    assert jobs.output.read_bytes() == (jobs.folder / "whole.jsonl").read_bytes()


def test_a_parquet_cell_that_python_cannot_hold_spoils_only_its_row(tmp_path):
    pq.write_table(FAR_DATE, tmp_path / "a")
    far, near = read(tmp_path / "a")
    assert "the column 'until' holds a value that cannot be read" in far.error
    assert (near.fields, near.error) == ({"text": "b", "until": "1970-01-01"}, None)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv.gz", "text\né\n".encode("utf-16")),
        ("A.JSONL.GZ", '{"text": "é"}'.encode()),
        ("a.gz", "é\n".encode()),
        ("a.csv", "text\né\n".encode()),
    ],
)
def test_gzip_is_unpacked(tmp_path, name, contents):
    (tmp_path / name).write_bytes(gzip.compress(contents[:3]) + gzip.compress(contents[3:]))
    assert [row.fields for row in read(tmp_path / name)] == [{"text": "é"}]


def test_gzip_takes_an_encoding_and_any_format_may_be_piped_in(tmp_path, monkeypatch):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress("text\né\n".encode("cp1252")))
    assert read(tmp_path / "a.csv.gz", encoding="cp1252")[0].fields == {"text": "é"}
    for data in ((SAVED / "polars.xlsx").read_bytes(), gzip.compress((SAVED / "polars.parquet").read_bytes())):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        assert [row.fields for row in read("-")] == EXPECTED


@pytest.mark.parametrize(
    ("name", "contents", "options", "message"),
    [
        ("a.gz", gzip.compress(b"text\n" * 99)[:-5], {}, "gzip file that is damaged or cut off"),
        ("a.gz", gzip.compress(gzip.compress(b"a")), {}, "compressed twice"),
        ("a.zst", b"\x28\xb5\x2f\xfdrest", {}, "compressed; unpack it"),
        ("a.parquet", (SAVED / "polars.parquet").read_bytes()[:-9], {}, "Parquet file that is damaged"),
        ("a.parquet", b"version https://git-lfs", {}, "not in the parquet format.*git-lfs"),
        ("a.parquet", (SAVED / "polars.parquet").read_bytes(), {"template": "{body}"}, "'body'.*id, text, opened"),
        ("a.parquet", (SAVED / "polars.parquet").read_bytes(), {"encoding": "cp1252"}, "leave out"),
        ("a.xlsx", (SAVED / "polars.xlsx").read_bytes()[:-99], {}, "not a spreadsheet that can be read"),
        ("a.xlsx", (SAVED / "polars.xlsx").read_bytes(), {"template": None}, "no column named prompt.*id, text"),
        ("a.xlsx", (SAVED / "polars.xlsx").read_bytes(), {"format": "csv"}, "leave out"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0rest", {}, "password"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, name, contents, options, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pd.DataFrame([["a", 1, 2]], columns=["text", "x", "x"]), "two columns named 'x'"),
        (lambda: pd.DataFrame({"text": ["a"]}, pd.MultiIndex.from_tuples([(1, 2)], names=["k", "k"])), "named 'k'"),
        (lambda: pd.DataFrame({"text": ["a"], b"x": [1]}), "a column's name in the data frame"),
        (lambda: FAR_DATE.to_pandas(types_mapper=pd.ArrowDtype), "column 'until' holds a value that cannot be read"),
        (lambda: optional("polars").DataFrame(FAR_DATE), "column 'until' holds a value that cannot be read"),
        (lambda: pd.DataFrame([["a", 1]]), "no header with the template's 'text'.*0, 1"),
        (lambda: pd.DataFrame({"text": ["a"], "temprature": [0]}), "did you mean 'temperature'"),
        (lambda: optional("datasets").DatasetDict(test=optional("datasets").Dataset.from_dict(TICKETS)), "splits"),
    ],
)
def test_a_frame_that_cannot_run_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        read(make())


@pytest.mark.parametrize(("name", "library"), [("polars.parquet", "pyarrow"), ("polars.xlsx", "defusedxml")])
def test_a_missing_library_names_the_extra(monkeypatch, name, library):
    for module in list(sys.modules):
        if module.endswith(("readers.parquet", "readers.sheets", "readers.workbook")) or module.startswith(library):
            monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UnsupportedError, match=rf"needs {library}.*\[tables\]"):
        read(SAVED / name)


def test_bombs_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxinfer.batch.readers.files.ALWAYS_UNPACKED_BYTES", 1 << 20)
    (tmp_path / "zeros.gz").write_bytes(gzip.compress(b"a" * (3 << 20)))
    with_part(tmp_path / "spaces.xlsx", "xl/worksheets/sheet1.xml", b"<sheetData>", b"<sheetData>" + b" " * (9 << 20))
    pq.write_table(pa.table({"text": pa.nulls(100_000, pa.string())}), tmp_path / "nulls.parquet")
    repeated = pa.DictionaryArray.from_arrays([0] * 99, ["x" * 99_999])
    pq.write_table(pa.table({"text": repeated}), tmp_path / "repeated.parquet", compression="zstd")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="unpacks to more than its limit"):
            read(path)


@pytest.mark.parametrize(
    ("part", "old", "new", "message"),
    [
        ("xl/sharedStrings.xml", b"<sst", b'<!DOCTYPE sst [<!ENTITY a "b">]><sst', "DTDForbidden"),
        ("xl/workbook.xml", b"<workbook", b'<!DOCTYPE w [<!ENTITY a "b">]><workbook', "EntitiesForbidden"),
        ("xl/sharedStrings.xml", b"<t>", b"<t>" + b"x" * 200_000, "elements of XML"),
        ("xl/styles.xml", b"<fonts", b"<a/>" * 2000 + b"<fonts", "elements of XML"),
        ("xl/worksheets/sheet1.xml", b"<c ", b"<c/>" * 2000 + b"<c ", "elements of XML"),
        ("xl/worksheets/sheet1.xml", b"<row ", b"<a>" * 2000 + b"<row ", "elements of XML"),
    ],
    ids=range(6),
)
def test_xml_that_would_fill_the_memory_is_refused(tmp_path, monkeypatch, part, old, new, message):
    monkeypatch.setattr("jaxinfer.batch.readers.workbook.MAX_XML_BYTES", 100_000)
    monkeypatch.setattr("jaxinfer.batch.readers.workbook.MAX_XML_ELEMENTS", 1000)
    assert len(read(SAVED / "polars.xlsx")) == 3
    with pytest.raises(InputError, match=message):
        read(with_part(tmp_path / "a.xlsx", part, old, new))
