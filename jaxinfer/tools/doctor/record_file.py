"""A recording on disk.

Version 1, little-endian: 16 bytes of magic, the version and the header's length as uint32, the header as JSON, the
streams and then the logits as float32, and the CRC-32 of everything before it.
"""

import json
import math
import os
import struct
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxinfer.errors import CapacityError, InputError, ModelError
from jaxinfer.sources.files import format_bytes, parse_json
from jaxinfer.tools.doctor.recording import Recording

MAGIC, VERSION = b"jaxinfer logits\n", 1
MAX_HEADER_BYTES, MAX_ARRAY_BYTES, MAX_TOKENS = 1 << 16, 1 << 30, 1024
_START, _CHECKSUM = struct.Struct("<16sII"), struct.Struct("<I")
_REMEDY = "`jaxinfer doctor --model MODEL --save FILE` writes one"


class Origin(NamedTuple):
    """What was recorded, and where. Only `hash` and `quantize` affect a comparison."""

    model: str  # as the user named it
    hash: str
    quantize: str  # empty if the weights were used as they are
    backend: str
    device: str
    versions: str


class Sizes(NamedTuple):
    passes: int
    layers: int
    width: int
    vocabulary: int

    def shapes(self, tokens: int) -> list[tuple[int, ...]]:
        """Of the streams and the logits."""
        return [(1 + self.passes * (self.layers + 1), tokens, self.width), (tokens, self.vocabulary)]

    def array_bytes(self, tokens: int) -> int:
        return 4 * sum(map(math.prod, self.shapes(tokens)))


def check_destination(path: Path, sizes: Sizes, tokens: int) -> None:
    """Fails before the model is loaded instead of after it has run."""
    if (size := sizes.array_bytes(tokens)) > MAX_ARRAY_BYTES:
        raise CapacityError(f"a recording of this model takes {format_bytes(size)}, and the limit is 1 GiB")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: give a file name in a folder that exists and is writable")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(MAGIC)) in (MAGIC, b""):
                return
    if path.exists():
        raise InputError(f"{path} exists and is not a recording; choose another path, or remove it first")


def write(path: Path, origin: Origin, sizes: Sizes, recording: Recording) -> None:
    """The file appears complete or not at all."""
    header = json.dumps({**origin._asdict(), **sizes._asdict(), "tokens": recording.tokens.tolist()}).encode()
    arrays = (array.astype("<f4").tobytes() for array in (recording.streams, recording.logits))
    partial, checksum = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial"), 0
    try:
        with partial.open("xb") as file:
            for part in (_START.pack(MAGIC, VERSION, len(header)), header, *arrays):
                file.write(part)
                checksum = zlib.crc32(part, checksum)
            file.write(_CHECKSUM.pack(checksum))
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[Origin, Sizes, Recording]:
    if not path.is_file():
        raise InputError(f"{path} is {'not a file' if path.exists() else 'missing'}; {_REMEDY}")
    try:
        with path.open("rb") as file:
            return _read(file, path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _read(file: IO[bytes], path: Path) -> tuple[Origin, Sizes, Recording]:
    start = file.read(_START.size)
    if start.startswith(MAGIC[:-1] + b"\r"):
        raise _damaged(path, "it was copied as text, which changed its line ends")
    if len(start) < _START.size or not start.startswith(MAGIC):
        raise InputError(f"{path} is not a recording; {_REMEDY}")
    _, version, length = _START.unpack(start)
    if version != VERSION:
        raise InputError(
            f"{path} has format version {version} and this jaxinfer reads {VERSION}; use one version on both machines"
        )
    header = file.read(length) if length <= MAX_HEADER_BYTES else b""
    origin, sizes, tokens = _parse_header(header, path)
    if (array_bytes := sizes.array_bytes(len(tokens))) > MAX_ARRAY_BYTES:
        raise _damaged(path, f"its header describes more than the limit of {format_bytes(MAX_ARRAY_BYTES)}")
    expected = file.tell() + array_bytes + _CHECKSUM.size
    if (size := os.fstat(file.fileno()).st_size) != expected:
        raise _damaged(path, f"it has {size:,} bytes instead of {expected:,}")
    data = file.read(array_bytes)
    if file.read() != _CHECKSUM.pack(zlib.crc32(data, zlib.crc32(start + header))):
        raise _damaged(path, "its checksum is wrong")
    shapes = sizes.shapes(len(tokens))
    streams, logits = map(np.reshape, np.split(np.frombuffer(data, "<f4"), [math.prod(shapes[0])]), shapes)
    return origin, sizes, Recording(np.array(tokens, np.int32), streams, logits)


def _parse_header(data: bytes, path: Path) -> tuple[Origin, Sizes, list[int]]:
    try:
        header: Any = parse_json(data.decode(), path)
        origin, sizes = Origin(*(header[key] for key in Origin._fields)), Sizes(*(header[key] for key in Sizes._fields))
        tokens = header["tokens"]
    except (UnicodeDecodeError, ModelError, KeyError):
        raise _damaged(path, "its header cannot be read") from None
    if not all(isinstance(text, str) and text.isprintable() for text in origin):
        raise _damaged(path, "its description of the model is not plain text")
    if not all(type(size) is int and size > 0 for size in sizes):
        raise _damaged(path, "its sizes are not positive whole numbers")
    is_list = isinstance(tokens, list) and 2 <= len(tokens) <= MAX_TOKENS
    if not is_list or not all(type(token) is int and 0 <= token < sizes.vocabulary for token in tokens):
        raise _damaged(path, f"it does not have 2 to {MAX_TOKENS} tokens of its vocabulary")
    return origin, sizes, tokens


def _damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is damaged: {why}; copy or save it again")
