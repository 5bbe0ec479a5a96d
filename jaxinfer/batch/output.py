"""The output file: always the job's finished rows up to the first unfinished one, in input order."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from jaxinfer.batch.readers.lines import announce
from jaxinfer.batch.state import State, beside, write_all
from jaxinfer.errors import CapacityError, InputError, warn_once
from jaxinfer.sources.saving import replacing


def check_output(output: Path, inputs: list[Path]) -> None:
    """Refuses a path that no job could write. It writes nothing itself."""
    for path in (output, *(beside(output, suffix) for suffix in ("state", "lock", "new"))):
        if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
            raise InputError(f"writing {path} would overwrite the input; choose another output")
    if output.exists() and not output.is_file():
        raise InputError(f"the output {output} must be a regular file, since a job reads it again to resume")
    if not output.parent.is_dir():
        raise InputError(f"the folder of the output {output} does not exist")


@contextmanager
def claim(output: Path) -> Iterator[None]:
    """Keeps other jobs off this output, and says what to do when the disk fills. A killed job holds no claim."""
    try:
        with FileLock(beside(output, "lock"), timeout=0):
            yield
    except Timeout:
        raise InputError(f"a running job is writing {output}; wait for it, or choose another output") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise CapacityError(
            f"cannot write {output}: {error.strerror}. Finished rows are kept; free some space and run it again"
        ) from None


class Output:
    def __init__(self, path: Path, state: State) -> None:
        self.path, self._state = path, state
        self._file: BinaryIO | None = None
        self._next = 0  # the first position that the file lacks
        self._written = hashlib.sha256()  # of what the file should hold

    def open(self) -> None:
        """Brings the file up to date with the state. Contents that the job did not write are set aside, not lost."""
        job = self._state.job
        assert job is not None
        self._next, self._written, agreed, changed = job.positions.start, hashlib.sha256(), 0, False
        if job.redo:  # the file may hold any mix of old and new rows
            return self.rewrite()
        with self.path.open("rb") as file:
            for line in self._lines():
                if (found := file.read(len(line))) != line:
                    self._next, changed = self._next - 1, not line.startswith(found)
                    break
                self._written.update(line)
                agreed += len(line)
            file.seek(agreed)
            changed |= file.readline().endswith(b"\n")  # else a torn line at most follows
        if changed:
            aside = self._free_name()
            with self.path.open("rb") as file, aside.open("xb") as copy:
                copy.writelines(file)
            warn_once(f"{self.path} differs from what the job wrote, so it is restored; what it held is in {aside}")
        self._file = self.path.open("ab", buffering=0)
        if self.path.stat().st_size > agreed:
            self._file.truncate(agreed)
        self.catch_up()

    def catch_up(self, finished: int | None = None) -> None:
        """Appends the rows whose turn has come. `finished` is the position that has just finished."""
        if self._file and finished in (None, self._next):
            for line in self._lines():
                write_all(self._file, line)
                self._written.update(line)

    def verify(self) -> None:
        """Restores the file if something else replaced, edited or deleted it while the job was writing it."""
        with suppress(OSError), self.path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").digest() == self._written.digest():
                return
        self.close()
        held = f"; what it held is in {self.path.rename(self._free_name())}" if self.path.exists() else ""
        self.rewrite()
        announce(f"{self.path} was changed or deleted while the job ran, so it is restored{held}")

    def rewrite(self) -> None:
        """Replaces the whole file in one step."""
        assert self._state.job is not None
        self.close()
        self._next, self._written = self._state.job.positions.start, hashlib.sha256()
        with replacing(self.path, beside(self.path, "new")) as new, new.open("wb") as file:
            for line in self._lines():
                file.write(line)
                self._written.update(line)
            with suppress(OSError):
                new.chmod(self.path.stat().st_mode)
        self._file = self.path.open("ab", buffering=0)

    def close(self) -> None:
        if self._file:
            with self._file as file:
                self._file = None
                os.fsync(file.fileno())

    def _free_name(self) -> Path:
        return next(path for n in count(1) if not (path := beside(self.path, f"changed-{n}")).exists())

    def _lines(self) -> Iterator[bytes]:
        assert self._state.job is not None
        for done, output in self._state.rows(range(self._next, self._state.job.positions.stop)):
            if done.position != self._next:
                return
            self._next += 1
            yield output + b"\n"
