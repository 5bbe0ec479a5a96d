"""Opens an input file or a pipe, unpacks gzip, and tells from its first bytes what it is."""

import gzip
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from jaxinfer.errors import InputError, UnsupportedError

# A compressed file may unpack to the larger of these two. Text packs to about a tenth, and a bomb to a thousandth.
MAX_UNPACKED_RATIO = 200
ALWAYS_UNPACKED_BYTES = 256 << 20
_GZIP = b"\x1f\x8b"
_BINARY_FORMATS = {b"PK\x03\x04": "xlsx", b"PAR1\x15": "parquet", b"PAR1\x19": "parquet"}
_COMPRESSED = "compressed; unpack it, or pipe it in and give - as the input"
_OTHER_FILES = {
    b"\xd0\xcf\x11\xe0": "an old Office document, or has a password; save it as .xlsx without one, or as CSV UTF-8",
    _GZIP: "compressed twice; unpack it",
    b"\x28\xb5\x2f\xfd": _COMPRESSED,  # Zstandard
    b"\xfd7zXZ": _COMPRESSED,
    b"BZh91AY&SY": _COMPRESSED,
    b"ARROW1\0": "an Arrow file; save it as Parquet",
    b"GGUF\x03": "a model; the order is MODEL INPUT OUTPUT",
    b"%PDF-": "a PDF; give text",
}


class InputFile(NamedTuple):
    raw: IO[bytes]  # unpacked, and it can seek
    name: str
    suffix: str  # in lower case, without its dot or a last ".gz"
    binary_format: str | None  # None for text
    stored_bytes: int

    def check_unpacked(self, size: int) -> None:
        """Refuses a small file that would fill the memory or the disk."""
        if size > (most := max(ALWAYS_UNPACKED_BYTES, MAX_UNPACKED_RATIO * self.stored_bytes)):
            raise InputError(
                f"{self.name} has {self.stored_bytes:,} bytes and unpacks to more than its limit of {most:,}; if you "
                "trust it, save its rows as JSON Lines or CSV, without compression"
            )


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    """ "-" is stdin."""
    name = "stdin" if path == Path("-") else str(path)
    with ExitStack() as stack:
        try:
            raw: IO[bytes] = sys.stdin.buffer if path == Path("-") else stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"cannot read the input {name}: {error.strerror}") from None
        if path == Path("-") or not raw.seekable():  # the start is read more than once
            pipe, raw = raw, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, raw)
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix[1:]
        file = InputFile(raw, name, suffix, None, raw.seek(0, os.SEEK_END))
        if first_bytes(raw).startswith(_GZIP):
            raw = stack.enter_context(tempfile.TemporaryFile())
            _unpack(file, raw)
        head = first_bytes(raw)
        for signature, kind in _OTHER_FILES.items():
            if head.startswith(signature):
                raise InputError(f"{name} is {kind}")
        found = next((kind for signature, kind in _BINARY_FORMATS.items() if head.startswith(signature)), None)
        yield file._replace(raw=raw, binary_format=found)


def first_bytes(raw: IO[bytes]) -> bytes:
    """Leaves the file at its start."""
    raw.seek(0)
    head = raw.read(256)
    raw.seek(0)
    return head


def _unpack(file: InputFile, unpacked: IO[bytes]) -> None:
    try:
        with gzip.GzipFile(fileobj=file.raw, mode="rb") as packed:
            while piece := packed.read(1 << 20):
                file.check_unpacked(unpacked.tell() + len(piece))
                unpacked.write(piece)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{file.name} is a gzip file that is damaged or cut off ({error}); copy it again") from None


@contextmanager
def needing_extra(name: str) -> Iterator[None]:
    """Goes around the import of a reader whose library is optional."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        raise UnsupportedError(
            f"reading {name} needs {library}; in jaxinfer's checkout, run `pip install '.[tables]'`"
        ) from None
