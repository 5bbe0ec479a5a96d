"""Checks `jaxinfer batch` in real processes: that kills lose and repeat nothing, and that memory stays flat.

`tables` measures memory on gzip, Parquet and .xlsx, and needs the tables extra and XlsxWriter. Without --model it
builds a tiny random one, so run it from a checkout.
"""

import argparse
import datetime
import gzip
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

MEMORY_GROWTH_MIB = 32  # the database's cache and the allocator's slack fill up in the first thousands of rows
WORDS = ["the", "a", "cat", "river", "stone", "writes", "under", "green", "seven", "quietly", "market", "rain"]


def tiny_model(folder: Path) -> str:
    code = f"from tests.tiny_models import write_folder; write_folder({str(folder / 'tiny')!r})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
    return str(folder / "tiny")


def write_rows(path: Path, count: int, longest_answer: int) -> Path:
    """Rows of uneven length, which finish out of order. One in a hundred is malformed."""
    draw = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            prompt = " ".join(draw.choices(WORDS, k=draw.randint(1, 6)))
            row = json.dumps({"id": f"row-{number}", "prompt": prompt, "max_tokens": draw.randint(1, longest_answer)})
            print(row[:-1] if number % 100 == 99 else row, file=file)
    return path


def tickets(count: int) -> Iterator[dict[str, object]]:
    """Each has 600 characters of its own, so 100,000 of them would not fit in the memory that may be added."""
    draw, first = random.Random(0), datetime.date(2020, 1, 1)
    for number in range(count):
        day = first + datetime.timedelta(number % 999)
        yield {"id": number, "prompt": draw.choice(WORDS), "opened": day, "note": draw.randbytes(300).hex()}


def write_gzip(path: Path, count: int) -> None:
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.writelines(json.dumps(row, default=str) + "\n" for row in tickets(count))


def write_parquet(path: Path, count: int) -> None:
    """One row group, which is the hardest to read in pieces."""
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(tickets(count))), path, row_group_size=count)


def write_xlsx(path: Path, count: int) -> None:
    """With all texts in one list, as Excel and LibreOffice save them."""
    import xlsxwriter

    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, next(tickets(1)).keys())
        for number, row in enumerate(tickets(count), 1):
            sheet.write_row(number, 0, row.values())


def start(model: str, rows: Path, output: Path, *flags: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "jaxinfer", "batch", model, rows, output, "--raw", "--json", "--no-progress"]
    return subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def finish(job: subprocess.Popen[bytes]) -> dict[str, float]:
    """The job's summary and its peak memory."""
    assert job.stdout is not None
    summary = job.stdout.read()
    _, status, usage = os.wait4(job.pid, 0)
    job.returncode = os.waitstatus_to_exitcode(status)
    if job.returncode not in (0, 3):
        sys.exit(f"this ended with status {job.returncode}: {job.args}")
    return json.loads(summary) | {"peak_mib": usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)}


def saved_rows(state: Path) -> list[int]:
    """The position of every whole row in the state, as often as it was written."""
    lines = state.read_bytes().split(b"\n")[1:-1] if state.exists() else []
    return [json.loads(line[9:].partition(b"\t")[0])[0] for line in lines if b"\t" in line]


def check_kills(model: str, folder: Path, kills: int, count: int, seed: int) -> bool:
    rows, whole, broken = write_rows(folder / "rows.jsonl", count, 24), folder / "whole.jsonl", folder / "broken.jsonl"
    began = time.monotonic()
    summary = finish(start(model, rows, whole))
    startup = time.monotonic() - began - summary["seconds"]
    state, size = Path(f"{broken}.state"), Path(f"{whole}.state").stat().st_size
    draw, saved, sound = random.Random(seed), [], True
    for kill in range(1, kills + 1):
        job = start(model, rows, broken)
        if kill % 5 == 1:  # while it starts, reads the input, repairs its files or loads
            time.sleep(draw.uniform(0, startup / 3))
        else:
            reached = (state.stat().st_size if state.exists() else 0) + draw.uniform(0, size / kills)
            while job.poll() is None and not (state.exists() and state.stat().st_size > reached):
                time.sleep(0.001)
        how = signal.SIGINT if kill % 5 == 3 else signal.SIGKILL
        job.send_signal(how)
        job.communicate()
        before, saved = saved, saved_rows(state)
        written = broken.read_bytes() if broken.exists() else b""
        fine = saved[: len(before)] == before and whole.read_bytes().startswith(written) and len(saved) < count
        sound &= fine
        print(
            f"{how.name} {kill}: {len(saved)} rows saved, {len(written.splitlines())} in order", "" if fine else "WRONG"
        )
    last = finish(start(model, rows, broken))
    once = sorted(saved_rows(state)) == list(range(count)) and last["ran"] == count - len(saved)
    same = broken.read_bytes() == whole.read_bytes()
    print(f"after {kills} kills: every row saved exactly once: {once}; the bytes of an unbroken run: {same}")
    return sound and once and same


def check_memory(model: str, folder: Path, counts: list[int]) -> bool:
    peaks = []
    for run, count in enumerate([10, *counts]):  # the first fills the compile cache
        summary = finish(start(model, write_rows(folder / "rows.jsonl", count, 2), folder / f"{run}.jsonl"))
        if run:
            peaks.append(summary["peak_mib"])
            print(f"{summary['finished']:,} rows: peak {peaks[-1]:.0f} MiB, {count / summary['seconds']:,.0f} rows/s")
    return max(peaks) - peaks[0] <= MEMORY_GROWTH_MIB


def check_tables(model: str, folder: Path, counts: list[int]) -> bool:
    """A job reads its whole input before the first row runs, so a few rows show the reader's peak."""
    flat, flags = True, ("--limit", "10", "--max-tokens", "1")
    for suffix, write in {"jsonl.gz": write_gzip, "parquet": write_parquet, "xlsx": write_xlsx}.items():
        peaks = []
        for run, count in enumerate([10, *counts]):  # the first fills the compile cache
            rows = folder / f"rows.{suffix}"
            # A child's peak starts from its parent's, so this process must stay small.
            writer = multiprocessing.Process(target=write, args=(rows, count))
            writer.start()
            writer.join()
            began = time.monotonic()
            summary = finish(start(model, rows, folder / f"{suffix}-{run}.jsonl", *flags))
            flat &= (summary["rows"], summary["errors"]) == (count, 0)
            if run:
                peaks.append(summary["peak_mib"])
                size, seconds = rows.stat().st_size / 2**20, time.monotonic() - began
                print(f"{suffix}, {count:,} rows, {size:.0f} MiB: peak {peaks[-1]:.0f} MiB, {seconds:.0f} s")
        flat &= max(peaks) - peaks[0] <= MEMORY_GROWTH_MIB
    return flat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["kills", "memory", "tables"])
    parser.add_argument("--model")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--rows", type=int, nargs="+", help="default: 2000 for kills, else 1000 100000")
    parser.add_argument("--seed", type=int, default=0, help="of the moments of the kills")
    args = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in a shell's background, jobs would inherit ignoring it
    with tempfile.TemporaryDirectory() as name:
        model = args.model or tiny_model(Path(name))
        if args.check == "kills":
            passed = check_kills(model, Path(name), args.kills, (args.rows or [2000])[0], args.seed)
        else:
            check = check_memory if args.check == "memory" else check_tables
            passed = check(model, Path(name), args.rows or [1000, 100_000])
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
