"""A job's state on disk: a log that only grows, so that a kill or a full disk can tear only its last line.

The first line names the format and its version. Each other line is the CRC-32 of its rest in hex, a space, and then
either a job's description as JSON, or a finished row: a JSON list, a tab and the row's line of output. A later entry
replaces an earlier one, and a line whose CRC is wrong counts for nothing.
"""

import json
import os
import re
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jaxinfer.batch.job import VERSION, Job
from jaxinfer.batch.readers.lines import announce
from jaxinfer.errors import InputError, UnsupportedError

SYNC_SECONDS = 1.0  # a power cut loses at most the rows of about this long; a kill loses none
_FIRST_LINE = b"jaxinfer batch state, version %d\n"
_FIRST_LINES = [_FIRST_LINE % version for version in range(1, VERSION + 1)]
_STATUSES = ("ok", "length", "error")
MAX_PROBLEMS = 100


class Done(NamedTuple):
    position: int
    digest: str
    round: int  # 0, or the redo that wrote it
    status: str
    prompt_tokens: int
    completion_tokens: int


def beside(output: Path, suffix: str) -> Path:
    return output.with_name(f"{output.name}.{suffix}")


def write_all(file: BinaryIO, data: bytes) -> None:
    """An unbuffered file may take only a part at a time."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


class State:
    """Its index is in `database`, so that memory does not grow with the rows. Nothing is written before `begin`."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path, self._database = path, database
        self.job: Job | None = None
        self._file: BinaryIO | None = None
        self._end, self._synced = 0, 0.0
        database.execute(f"CREATE TABLE done (position INTEGER PRIMARY KEY, {', '.join(Done._fields[1:])}, at, size)")
        if path.exists():
            self._read()

    def close(self) -> None:
        if self._file:
            with self._file as file:
                self._file = None
                os.fsync(file.fileno())

    def forget(self) -> None:
        """The next `begin` starts the file anew."""
        self.job, self._end = None, 0
        self._database.execute("DELETE FROM done")

    def begin(self, job: Job) -> None:
        """Records the job, or a change to it."""
        if self._file is None:
            self._file = self.path.open("a+b", buffering=0)
            self._file.truncate(self._end)
        if not self._end:
            self._write(_FIRST_LINE % job.version)
        if job != self.job:
            self._append(json.dumps(asdict(job)).encode())
            os.fsync(self._file.fileno())
            self.job = job

    def add(self, done: Done, output: bytes) -> None:
        """`output` is the row's line of JSON, without its newline."""
        self._append(json.dumps(done).encode() + b"\t" + output)
        self._index(done, len(output))

    def verify(self) -> None:
        """Warns if the file that the job has been writing no longer has its name."""
        assert self._file is not None
        if not self.path.exists() or not os.path.samestat(self.path.stat(), os.fstat(self._file.fileno())):
            announce(f"{self.path} was replaced or deleted while the job ran; the output is whole, but may not resume")

    def get(self, position: int) -> Done | None:
        found = self._database.execute("SELECT * FROM done WHERE position = ?", (position,)).fetchone()
        return found and Done(*found[:-2])

    def rows(self, positions: range, status: str | None = None) -> Iterator[tuple[Done, bytes]]:
        """The finished ones in order, each with its line of output."""
        query = "SELECT * FROM done WHERE position >= ? AND position < ? AND status = ifnull(?, status) ORDER BY 1"
        if self._end:
            # The open file stays right even if another has taken its name.
            with nullcontext(self._file) if self._file else self.path.open("rb") as file:
                for *done, at, size in self._database.execute(query, (positions.start, positions.stop, status)):
                    file.seek(at)
                    yield Done(*done), file.read(size)

    def totals(self, positions: range) -> dict[str, tuple[int, int, int]]:
        """For each status: rows, prompt tokens and completion tokens."""
        query = (
            "SELECT status, count(*), sum(prompt_tokens), sum(completion_tokens) FROM done "
            "WHERE position >= ? AND position < ? GROUP BY status"
        )
        found = self._database.execute(query, (positions.start, positions.stop))
        return dict.fromkeys(_STATUSES, (0, 0, 0)) | {status: tuple(sums) for status, *sums in found}

    @property
    def has_answers(self) -> bool:
        return self._database.execute("SELECT 1 FROM done WHERE status != 'error' LIMIT 1").fetchone() is not None

    def _index(self, done: Done, size: int) -> None:
        values = (*done, self._end - 1 - size, size)
        self._database.execute("INSERT OR REPLACE INTO done VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)

    def _append(self, entry: bytes) -> None:
        self._write(b"%08x %s\n" % (zlib.crc32(entry), entry))

    def _write(self, line: bytes) -> None:
        assert self._file is not None
        if os.fstat(self._file.fileno()).st_size != self._end:  # the index would point at other bytes
            raise InputError(f"another program changed {self.path} while the job ran; stop it, and run the job again")
        write_all(self._file, line)
        self._end += len(line)
        if time.monotonic() > self._synced + SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def _read(self) -> None:
        if not self.path.is_file():
            raise InputError(f"{self.path} is not a file, and the job's state belongs there; choose another output")
        with self.path.open("rb") as file:
            first = file.readline(100)
            if first not in _FIRST_LINES:
                return self._check_first_line(first)
            self._end = len(first)
            for line in file:
                if line.endswith(b"\n"):
                    self._end += len(line)
                    if line[:9] == b"%08x " % zlib.crc32(line[9:-1]):
                        self._take(line[9:-1])

    def _check_first_line(self, first: bytes) -> None:
        if match := re.fullmatch(_FIRST_LINE.replace(b"%d", rb"(\d+)"), first):
            raise UnsupportedError(
                f"{self.path} has format version {int(match[1])} and this jaxinfer reads up to {VERSION}; upgrade it"
            )
        if not any(line.startswith(first) for line in _FIRST_LINES):  # else the job was killed as it began
            raise InputError(f"{self.path} is not a job's state, or is damaged; move it away, or choose another output")

    def _take(self, entry: bytes) -> None:
        head, tab, output = entry.partition(b"\t")
        try:
            if not tab:
                self.job = Job.from_json(json.loads(head))
                return
            done = Done(*json.loads(head))
            if list(map(type, done)) != [int, str, int, str, int, int] or done.status not in _STATUSES:
                raise ValueError
            if (
                self.job is None
                or done.position not in self.job.positions
                or not all(0 <= n < 1 << 31 for n in done[4:])
            ):
                raise ValueError
            self._index(done, len(output))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise InputError(f"{self.path} is damaged; delete it and its output to start the job again") from None


@dataclass(frozen=True)
class BatchSummary:
    """Counts cover the whole job or shard, earlier runs included. After a dry run they cover the checked rows."""

    output: str
    rows: int
    finished: int  # with or without an error
    errors: int
    cut_by_length: int
    prompt_tokens: int
    completion_tokens: int  # after a dry run, the most that the job can generate
    problems: list[str]  # the first 100 errors
    ran: int = 0  # rows that this call finished
    seconds: float = 0.0  # that it took for them, without loading
    tokens_per_second: float = 0.0  # that it generated
    first_prompt: str | None = None  # after a dry run
    longest_prompt: int | None = None  # after a dry run, in tokens


def summarize(state: State, output: Path, positions: range) -> BatchSummary:
    totals = state.totals(positions)
    finished, prompt_tokens, completion_tokens = map(sum, zip(*totals.values(), strict=True))
    errors, cut = totals["error"][0], totals["length"][0]
    problems = [_message(line) for _, line in islice(state.rows(positions, "error"), MAX_PROBLEMS)]
    return BatchSummary(str(output), len(positions), finished, errors, cut, prompt_tokens, completion_tokens, problems)


def _message(line: bytes) -> str:
    try:
        error = json.loads(line)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, TypeError, KeyError, RecursionError):
        return "a damaged row"
