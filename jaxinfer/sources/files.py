"""Opening a model's files, and saying what a file is when it is not what its name promises."""

import json
import re
import stat
from io import FileIO
from pathlib import Path
from typing import Any

from jaxinfer.errors import InputError, JaxinferError, ModelError

MAX_TEXT_BYTES = 64 << 20  # the largest tokenizer.json files are about half of this
MAX_JSON_DEPTH = 64

_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)", re.IGNORECASE)
_JSON_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


def open_file(path: Path) -> FileIO:
    """Opens a regular file unbuffered, so that large reads go straight to their destination."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"{path} is not a regular file")
        return FileIO(path)
    except FileNotFoundError:
        raise ModelError(f"{path} is missing") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def read_into(file: FileIO, offset: int, buffer: memoryview) -> None:
    """Fills `buffer`, a flat view of bytes, from `offset`."""
    try:
        file.seek(offset)
        while len(buffer):
            count = file.readinto(buffer)
            if not count:
                raise ModelError(f"{file.name} became shorter while it was being read; wait for whatever writes it")
            buffer = buffer[count:]
    except OSError as error:
        raise ModelError(f"cannot read {file.name}: {error.strerror}") from None


def read_at(file: FileIO, offset: int, count: int) -> bytes:
    buffer = bytearray(count)
    read_into(file, offset, memoryview(buffer))
    return bytes(buffer)


def refuse_placeholder(name: object, head: bytes) -> None:
    """Raises if a file that starts with `head` is what a failed download leaves behind."""
    if not head:
        raise ModelError(f"{name} is empty; download it again")
    if head.startswith(b"version https://git-lfs"):
        raise ModelError(f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")
    if _WEB_PAGE.match(head):
        raise ModelError(
            f"{name} is a web page, not a model file; download from the link with /resolve/ in it, not /blob/, "
            "or pass the model's hub id"
        )


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """A small file's contents. Placeholders and files over `limit` bytes are refused."""
    with open_file(path) as file:
        size = path.stat().st_size
        refuse_placeholder(path, read_at(file, 0, min(size, 256)))
        if size > limit:
            raise ModelError(f"{path} has {size:,} bytes; the limit for such a file is {limit:,}")
        return read_at(file, 0, size)


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, limit), path)


def decode_text(data: bytes, name: object, error_type: type[JaxinferError] = ModelError) -> str:
    """UTF-8, UTF-16 or UTF-32, with every line ending turned into a newline."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise error_type(f"{name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def parse_json(text: str, name: object, error_type: type[JaxinferError] = ModelError) -> dict[str, Any]:
    """A JSON object nested at most MAX_JSON_DEPTH deep."""
    check_depth(text, name, error_type)
    try:
        value = json.loads(text)
    except ValueError as error:
        raise error_type(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise error_type(f"{name} should hold a JSON object, not {type(value).__name__}")
    return value


def read_json(path: Path, limit: int = MAX_TEXT_BYTES) -> dict[str, Any]:
    return parse_json(read_text(path, limit), path)


def check_depth(text: str, name: object, error_type: type[JaxinferError] = InputError) -> None:
    depth = 0
    for bracket in re.sub(r"[^][{}]+", "", _JSON_STRING.sub("", text)):
        depth += 1 if bracket in "[{" else -1
        if depth > MAX_JSON_DEPTH:
            raise error_type(f"{name} nests deeper than {MAX_JSON_DEPTH} levels")


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"
