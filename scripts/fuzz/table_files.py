"""A batch job's gzip, Parquet and .xlsx input. Damage must give rows that JSON can hold, or a refusal."""

import gzip
import io
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

from mutations import INTEGERS, damage_bytes
from run import Case

from jaxinfer.batch.inputs import read_rows
from jaxinfer.batch.records import Schema

SAVED = Path(__file__).parents[2] / "tests" / "data" / "batch" / "tables"
_WORDS = [*map(str, INTEGERS), "", "nan", "1e999", "0.5", "s", "b", "d", "e", "str", "inlineStr", "ZZZ9", "_xD83D_"]


def _read(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    for row in read_rows(path, None, Schema("{text}", ())):
        assert json.loads(json.dumps(row.fields)) == row.fields and 0 < row.line < 1 << 31


def _damage_xml(data: bytes, draw: Random) -> bytes:
    """Mostly still well-formed: a value or an attribute changes, or an element goes or is repeated."""
    chance = draw.random()
    pattern = rb'(?<=>)[^<]+|(?<==")[^"]*' if chance < 0.7 else rb"<(\w+)\b[^>]*(?:/>|>.*?</\1>)"
    if chance > 0.9 or not (found := list(re.compile(pattern).finditer(data, draw.randrange(len(data) + 1)))):
        return damage_bytes(data, draw)
    match = draw.choice(found)
    new = draw.choice(_WORDS).encode() if chance < 0.7 else match[0] * draw.choice([0, 2, 99])
    return data[: match.start()] + new + data[match.end() :]


@contextmanager
def spreadsheets(folder: Path) -> Iterator[Case]:
    def case(draw: Random) -> None:
        with zipfile.ZipFile(draw.choice(sorted(SAVED.glob("*.xlsx")))) as given:
            parts = {name: given.read(name) for name in given.namelist()}
        names = [name for name in parts for _ in range(8 if "sheets/sheet" in name or "Strings" in name else 1)]
        for name in draw.choices(names, k=draw.choice([1, 2, 4])):
            parts[name] = _damage_xml(parts[name], draw)
        with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as copy:
            for name, data in parts.items():
                copy.writestr(zipfile.ZipInfo(name), data)
        _read(folder / "rows.xlsx", damage_bytes(packed.getvalue(), draw) if draw.random() < 0.2 else packed.getvalue())

    yield case


@contextmanager
def parquet(folder: Path) -> Iterator[Case]:
    import pandas

    frame = pandas.read_parquet(SAVED / "polars.parquet").rename_axis("number")
    frame["changed"] = frame["changed"].dt.tz_localize("Europe/Paris").dt.as_unit("ns")
    frame["messages"] = [[{"role": "user", "content": text}] for text in frame["text"]]
    files = [(SAVED / "polars.parquet").read_bytes(), frame.to_parquet(compression=None, row_group_size=2)]

    def case(draw: Random) -> None:
        data = bytearray(draw.choice(files))
        for _ in range(draw.choice([1, 1, 3])):
            data[draw.randrange(len(data))] = draw.randrange(256)
        damaged = damage_bytes(bytes(data), draw) if draw.random() < 0.2 else bytes(data)
        packed = damage_bytes(gzip.compress(damaged, mtime=0), draw) if draw.random() < 0.1 else damaged
        _read(folder / "rows.parquet", packed)

    yield case
