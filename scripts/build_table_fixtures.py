"""Writes tests/data/batch/tables: one small table, as the programs that the tests lack save it.

It needs polars, XlsxWriter and LibreOffice's `soffice`.
"""

import datetime
import subprocess
import tempfile
from pathlib import Path

import polars
import xlsxwriter

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "batch" / "tables"
TICKETS = {
    "id": [1, 2, 3],
    "text": ['Één, "twee" <&> 🙂', "two\nlines", " _x000D_ 日本語"],
    "opened": [datetime.date(2024, 2, 29), None, datetime.date(1999, 12, 31)],
    "changed": [datetime.datetime(2024, 3, 1, 9, 30, 15), datetime.datetime(2024, 3, 2), None],
    "amount": [1.5, None, -20.25],
    "urgent": [True, False, None],
}


def write_report(path: Path) -> None:
    """As a person lays it out: a title, a margin, styled text and formulas, with a hidden sheet in front."""
    with xlsxwriter.Workbook(path) as book:
        hidden, sheet = book.add_worksheet("Old"), book.add_worksheet("Tickets")
        hidden.write_column(0, 0, ["text", "stale"])
        sheet.activate()
        hidden.hide()
        sheet.merge_range("B1:G1", "Text")
        formats = {"opened": "dd.mm.yyyy", "changed": "m/d/yy h:mm AM/PM", "amount": '#,##0.00 "€"'}
        for column, (name, cells) in enumerate(TICKETS.items(), 1):
            sheet.write_column(2, column, [name, *cells], book.add_format({"num_format": formats.get(name, "General")}))
        sheet.write_rich_string("C5", book.add_format({"bold": True}), "two", "\nlines")
        sheet.write_formula("B6", "=B5+1", value="")
        sheet.write_formula("F5", "=1/0", value="")


def main() -> None:
    frame = polars.DataFrame(TICKETS)
    frame.write_parquet(FOLDER / "polars.parquet")
    frame.write_excel(FOLDER / "polars.xlsx")
    with tempfile.TemporaryDirectory() as scratch:
        write_report(report := Path(scratch) / "libreoffice.xlsx")
        profile = f"-env:UserInstallation={Path(scratch).as_uri()}"
        subprocess.run(["soffice", profile, "--convert-to", "xlsx", "--outdir", FOLDER, report], check=True)


if __name__ == "__main__":
    main()
