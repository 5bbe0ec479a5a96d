"""A fast, bounded parser for the metadata and tensor table at the front of a GGUF file."""

import math
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.quant.formats import Format
from jaxinfer.sources.files import format_bytes, open_file, read_at, refuse_placeholder
from jaxinfer.sources.ggml_types import GGML_TYPES

MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 16
MAX_VALUES = 1 << 22  # array elements in all; a large vocabulary with its merges has under a million
MAX_NAME_BYTES = 1 << 10
MAX_DIMENSIONS = 4
DEFAULT_ALIGNMENT = 32

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FIRST_READ = 1 << 20


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in its file."""

    type: Format
    shape: tuple[int, ...]  # NumPy's order
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.type.block_values * self.type.block_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any] = field(repr=False)  # int, float, bool, str, or a list of one of them
    tensors: dict[str, StoredTensor] = field(repr=False)  # in the order of their data
    data_start: int
    file_bytes: int


def read_header(path: str | os.PathLike[str]) -> Header:
    path = Path(path)
    with open_file(path) as file:
        return parse_header(lambda offset, count: read_at(file, offset, count), path.stat().st_size, str(path))


def parse_header(read: Callable[[int, int], bytes], file_bytes: int, name: str) -> Header:
    """Parses a file of `file_bytes` bytes that `read(offset, count)` delivers.

    Bytes that are not UTF-8 in a string survive as surrogate escapes.
    """
    cursor = _Cursor(read, file_bytes, name)
    _check_magic(cursor)
    tensor_count = cursor.count("tensors", MAX_TENSORS)
    metadata: dict[str, Any] = {}
    for _ in range(cursor.count("metadata keys", MAX_KEYS)):
        key = cursor.string(MAX_NAME_BYTES)
        if key in metadata:
            raise cursor.damaged(f"the key {key!r} appears twice")
        metadata[key] = cursor.value(key)

    tensors: dict[str, StoredTensor] = {}
    for _ in range(tensor_count):
        tensor_name = cursor.string(MAX_NAME_BYTES)
        if tensor_name in tensors:
            raise cursor.damaged(f"the tensor {tensor_name!r} appears twice")
        tensors[tensor_name] = _read_tensor(cursor, tensor_name)

    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise cursor.damaged(f"general.alignment is {alignment!r:.40}, not a power of two")
    data_start = -(-cursor.position // alignment) * alignment
    in_order = sorted(tensors.items(), key=lambda item: item[1].offset)
    if misplaced := [key for key, tensor in in_order if tensor.offset % alignment]:
        raise cursor.damaged(f"the tensor {misplaced[0]!r} does not start at a multiple of {alignment}")
    tensors = {key: replace(tensor, offset=data_start + tensor.offset) for key, tensor in in_order}
    check_extents(tensors, file_bytes, name)
    return Header(metadata, tensors, data_start, file_bytes)


def check_extents(tensors: dict[str, StoredTensor], file_bytes: int, name: str) -> None:
    """Tensors, given in order of offset, must lie apart and inside their file."""
    end = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if end > file_bytes:
        raise ModelError(
            f"{name} is cut off: it has {file_bytes:,} bytes, but its header claims {end:,} "
            f"({format_bytes(end - file_bytes)} more); download it again"
        )
    for (first_name, first), (second_name, second) in pairwise(tensors.items()):
        if first.offset + first.nbytes > second.offset:
            raise ModelError(f"{name} is damaged: {first_name!r} and {second_name!r} overlap; download it again")


def _check_magic(cursor: "_Cursor") -> None:
    head = cursor.buffer[:256]
    refuse_placeholder(cursor.name, head)
    if head[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise UnsupportedError(f"{cursor.name} is in the GGML format that came before GGUF; download a GGUF instead")
    if not b"GGUF".startswith(head[:4]):
        raise ModelError(f"{cursor.name} is not a GGUF file: it starts with {head[:16]!r}")
    _, version = cursor.unpack("4sI")
    if version and not version & 0xFFFF:
        raise UnsupportedError(f"{cursor.name} is a big-endian GGUF; download the usual little-endian one")
    if version not in (2, 3):
        raise UnsupportedError(f"{cursor.name} is GGUF version {version}; versions 2 and 3 are supported")


def _read_tensor(cursor: "_Cursor", name: str) -> StoredTensor:
    (rank,) = cursor.unpack("I")
    if not 1 <= rank <= MAX_DIMENSIONS:
        raise cursor.damaged(f"the tensor {name!r} claims {rank} dimensions")
    *dimensions, type_id, offset = cursor.unpack(f"{rank}QIQ")
    if type_id not in GGML_TYPES:
        raise UnsupportedError(f"{cursor.name}: the tensor {name!r} has the unknown type {type_id}")
    stored = GGML_TYPES[type_id]
    if not 0 < math.prod(dimensions) < 1 << 48 or dimensions[0] % stored.block_values:
        raise cursor.damaged(f"the {stored.name} tensor {name!r} claims the shape {dimensions[::-1]}")
    return StoredTensor(stored, tuple(dimensions[::-1]), offset)


class _Cursor:
    """Reads the file's front in growing pieces; no claim in it is acted on before it is checked."""

    def __init__(self, read: Callable[[int, int], bytes], file_bytes: int, name: str) -> None:
        self.read, self.file_bytes, self.name = read, file_bytes, name
        self.buffer = read(0, min(file_bytes, _FIRST_READ)) if file_bytes else b""
        self.position = 0
        self.values_left = MAX_VALUES

    def damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self.name} is damaged: {reason}; download it again")

    def require(self, end: int) -> None:
        have = len(self.buffer)
        if end <= have:
            return
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims {end:,} bytes, over the limit of {MAX_HEADER_BYTES:,}")
        if end > self.file_bytes:
            raise ModelError(
                f"{self.name} is cut off inside its header, at byte {self.file_bytes:,}; download it again"
            )
        self.buffer += self.read(have, min(max(end, 2 * have), self.file_bytes, MAX_HEADER_BYTES) - have)

    def unpack(self, layout: str) -> tuple[Any, ...]:
        start = self.position
        self.position += struct.calcsize("<" + layout)
        self.require(self.position)
        return struct.unpack_from("<" + layout, self.buffer, start)

    def count(self, what: str, limit: int) -> int:
        (count,) = self.unpack("Q")
        if count > limit:
            raise self.damaged(f"its header claims {count:,} {what}, over the limit of {limit:,}")
        return count

    def string(self, limit: int = MAX_HEADER_BYTES) -> str:
        length = self.count("bytes in a string", limit)
        return self.unpack(f"{length}s")[0].decode("utf-8", "surrogateescape")

    def strings(self, count: int) -> list[str]:
        """`string` unrolled: a vocabulary has hundreds of thousands."""
        length_at = struct.Struct("<Q").unpack_from
        buffer, end, items = self.buffer, self.position, []
        for _ in range(count):
            start = end + 8
            if start > len(buffer):
                self.require(start)
                buffer = self.buffer
            end = start + length_at(buffer, end)[0]
            if end > len(buffer):
                self.require(end)
                buffer = self.buffer
            items.append(buffer[start:end].decode("utf-8", "surrogateescape"))
        self.position = end
        return items

    def value(self, key: str) -> Any:
        (kind,) = self.unpack("I")
        if kind != _ARRAY:
            return self.string() if kind == _STRING else self.unpack(self.scalar_code(kind, key))[0]
        (kind,) = self.unpack("I")
        if kind == _ARRAY:
            raise UnsupportedError(f"{self.name}: the key {key!r} nests arrays, which is not supported")
        count = self.count(f"values in {key!r}", self.values_left)
        self.values_left -= count
        return self.strings(count) if kind == _STRING else list(self.unpack(f"{count}{self.scalar_code(kind, key)}"))

    def scalar_code(self, kind: int, key: str) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"the key {key!r} has the unknown type {kind}")
        return _SCALARS[kind]
