"""The files that jaxinfer writes: where its cache is, one atomic write, and the frame of prefixes and recordings.

The frame, little-endian: 16 bytes of magic, the version and the header's length as uint32, the header as JSON, the
body, and the CRC-32 of everything before it.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxinfer.errors import InputError, ModelError
from jaxinfer.sources.files import parse_json

_START, _CHECKSUM = struct.Struct("<16sII"), struct.Struct("<I")


def cache_folder() -> Path | None:
    """$JAXINFER_CACHE_DIR, else jaxinfer's folder in the user's cache. An empty value turns the cache off."""
    chosen = os.environ.get("JAXINFER_CACHE_DIR")
    if chosen is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxinfer"


@contextmanager
def replacing(path: Path, partial: Path | None = None) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`: that appears complete or not at all."""
    partial = partial or path.parent / f"{path.name}.{os.urandom(4).hex()}.partial"
    try:
        yield partial
        with partial.open("ab") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class FileFormat(NamedTuple):
    name: str  # such as "a recording"
    magic: bytes
    version: int
    max_header_bytes: int
    writer: str  # the call or command that writes one
    remedy: str  # for a damaged file
    version_remedy: str
    older_versions: tuple[int, ...] = ()  # that its reader takes too

    def check_replaceable(self, path: Path) -> None:
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(self.magic)) in (self.magic, b""):
                    return
        if path.exists():
            raise InputError(f"{path} exists and is not {self.name}; choose another path, or remove it first")

    @contextmanager
    def create(self, path: Path) -> Iterator[IO[bytes]]:
        """The file appears complete or not at all."""
        try:
            self.check_replaceable(path)
            with replacing(path) as partial, partial.open("xb") as file:
                yield file
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None

    def write(self, file: IO[bytes], header: dict[str, Any], body: Iterable[bytes]) -> None:
        encoded, checksum = json.dumps(header).encode(), 0
        for part in chain([_START.pack(self.magic, self.version, len(encoded)), encoded], body):
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(_CHECKSUM.pack(checksum))

    @contextmanager
    def open(self, path: Path) -> Iterator["FrameReader"]:
        if not path.is_file():
            raise InputError(f"{path} is {'not a file' if path.exists() else 'missing'}; {self.writer} writes one")
        try:
            with path.open("rb") as file:
                yield FrameReader(self, path, file)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None


class FrameReader:
    """`fields` reads the header. For the body, call `expect`, then `read_array` for all of it, then `check_sum`."""

    def __init__(self, format: FileFormat, path: Path, file: IO[bytes]) -> None:
        self.format, self.path, self._file, self._checksum = format, path, file, 0
        start = self._read(_START.size)
        if start.startswith(format.magic[:-1] + b"\r"):
            raise self.damaged("it was copied as text, which changed its line ends")
        if len(start) < _START.size or not start.startswith(format.magic):
            raise InputError(f"{path} is not {format.name}; {format.writer} writes one")
        _, version, length = _START.unpack(start)
        self.version: int = version
        if version not in (known := (*format.older_versions, format.version)):
            raise InputError(
                f"{path} has format version {version} and this jaxinfer reads {' and '.join(map(str, known))}; "
                f"{format.version_remedy}"
            )
        try:
            self._header = parse_json(self._read(length if length <= format.max_header_bytes else 0).decode(), path)
        except (UnicodeDecodeError, ModelError):
            raise self.damaged("its header cannot be read") from None

    def fields(self, names: Iterable[str]) -> list[Any]:
        try:
            return [self._header[name] for name in names]
        except KeyError:
            raise self.damaged("its header cannot be read") from None

    def expect(self, body_bytes: int) -> None:
        expected = self._file.tell() + body_bytes + _CHECKSUM.size
        if (size := os.fstat(self._file.fileno()).st_size) != expected:
            raise self.damaged(f"it has {size:,} bytes instead of {expected:,}")

    def read_array(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return np.frombuffer(self._read(math.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)

    def _read(self, count: int) -> bytes:
        data = self._file.read(count)
        self._checksum = zlib.crc32(data, self._checksum)
        return data

    def check_sum(self) -> None:
        if self._file.read() != _CHECKSUM.pack(self._checksum):
            raise self.damaged("its checksum is wrong")

    def damaged(self, why: str) -> InputError:
        return InputError(f"{self.path} is damaged: {why}; {self.format.remedy}")
