"""A prefix's pages on disk.

Version 1, little-endian: 16 bytes of magic, the version and the header's length as uint32, the header as JSON, the
pages in table order (each as its part of every plane of the pool), and the CRC-32 of everything before it.
"""

import json
import os
import struct
import zlib
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxinfer.config import PAGE_TOKENS
from jaxinfer.engine.core import Engine
from jaxinfer.engine.requests import Task
from jaxinfer.errors import InputError, warn_once
from jaxinfer.scheduling.pages import PageStore
from jaxinfer.scheduling.plan import Sequence

MAGIC, VERSION = b"jaxinfer prefix\n", 1
MAX_HEADER_BYTES = 64 << 20
_START, _CHECKSUM = struct.Struct("<16sII"), struct.Struct("<I")
_MUST_MATCH = {"model": "another model", "kv_cache": "another cache type"}


class _Saving(Task):
    def __init__(self, engine: Engine, tokens: list[int], identity: dict[str, str], file: IO[bytes]) -> None:
        super().__init__(tokens, [Sequence(list(tokens))])
        self.runner, self.identity, self.file = engine.runner, identity, file
        self.failure: OSError | None = None

    def computed(self, sequence: Sequence) -> None:
        try:
            self.write(sequence.pages)
        except OSError as error:  # it must not end the step, which may be another thread's
            self.failure = error
        except ValueError:
            if not self.file.closed:  # as it is once Ctrl-C has ended the call
                raise
        self.done = True

    def write(self, pages: list[int]) -> None:
        header = json.dumps({**self.identity, "tokens": self.prompt}).encode()
        start = _START.pack(MAGIC, VERSION, len(header)) + header
        self.file.write(start)
        checksum = zlib.crc32(start)
        for page in pages:
            for plane in self.runner.read_page(page):
                self.file.write(data := plane.tobytes())
                checksum = zlib.crc32(data, checksum)
        self.file.write(_CHECKSUM.pack(checksum))


def save_prefix(engine: Engine, tokens: list[int], identity: dict[str, str], path: Path) -> int:
    """Computes and writes the whole pages of `tokens`. The file appears complete or not at all."""
    tokens = tokens[: len(tokens) // PAGE_TOKENS * PAGE_TOKENS]
    if not tokens:
        warn_once(f"a prefix is kept in pages of {PAGE_TOKENS} tokens, so a shorter one saves no work")
    partial = path.parent / f".{path.name}.{os.urandom(4).hex()}.partial"
    try:
        _check_replaceable(path)
        with partial.open("xb") as file:
            task = _Saving(engine, tokens, identity, file)
            if tokens:
                list(engine.run([task]))
            else:
                task.write([])
            if task.failure:
                raise task.failure
            if task.error:
                raise InputError(f"cannot save {path}: {task.error}")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()
    return len(tokens)


def _check_replaceable(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(MAGIC)) in (MAGIC, b""):
                return
    if path.exists():
        raise InputError(f"{path} exists and is not a saved prefix; choose another path, or remove it first")


def load_prefix(engine: Engine, identity: dict[str, str], path: Path) -> int:
    """Puts a file's pages into the prefix cache, once all of them have passed the checksum."""
    if not path.is_file():
        raise InputError(f"{path} is {'not a file' if path.exists() else 'missing'}; save_prefix writes a prefix")

    def read(store: PageStore) -> int:
        with path.open("rb") as file:
            return _read_pages(engine, store, identity, file, path)

    try:
        return engine.with_pages(read)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _read_pages(engine: Engine, store: PageStore, identity: dict[str, str], file: BufferedReader, path: Path) -> int:
    tokens, checksum = _read_header(file, path, identity)
    engine.prompts.check_length(len(tokens))
    if not all(0 <= token < engine.runner.config.vocab_size for token in tokens):
        raise _damaged(path, "it has tokens that the model lacks")
    shapes = engine.runner.programs.page_shapes()
    pages = store.format.pages_for(len(tokens)) if tokens else 0
    expected = file.tell() + pages * store.format.page_bytes(engine.runner.config) + _CHECKSUM.size
    if (size := os.fstat(file.fileno()).st_size) != expected:
        raise _damaged(path, f"it has {size:,} bytes instead of {expected:,}")
    sequence = Sequence(tokens)
    try:
        store.attach(sequence, store.match(sequence, len(tokens)))
        known = len(sequence.pages)
        store.grow(sequence, len(tokens), store.total)
        for index, page in enumerate(sequence.pages[:pages]):
            contents = [np.empty(like.shape, like.dtype) for like in shapes]
            for plane in contents:
                file.readinto(plane.data.cast("B"))
                checksum = zlib.crc32(plane.data, checksum)
            if index >= known:
                engine.runner.write_page(page, contents)
        if file.read() != _CHECKSUM.pack(checksum):
            raise _damaged(path, "its checksum is wrong")
        sequence.computed = len(tokens)
        store.publish(sequence)
        store.idle_limit = max(store.idle_limit, store.idle_pages + pages)  # the user asked for these
    finally:
        store.release(sequence)
    return len(tokens)


def _read_header(file: IO[bytes], path: Path, identity: dict[str, str]) -> tuple[list[int], int]:
    """The tokens, and the checksum so far."""
    start = file.read(_START.size)
    if len(start) < _START.size or not start.startswith(MAGIC):
        raise InputError(f"{path} is not a saved prefix; save_prefix writes one")
    _, version, length = _START.unpack(start)
    if version != VERSION:
        raise InputError(f"{path} has format version {version} and this jaxinfer reads {VERSION}; save it again")
    data = file.read(length) if length <= MAX_HEADER_BYTES else b""
    try:
        header: Any = json.loads(data)
        tokens, saved = header["tokens"], {name: header[name] for name in identity}
    except (ValueError, RecursionError, KeyError, TypeError):
        raise _damaged(path, "its header cannot be read") from None
    if not isinstance(tokens, list) or len(tokens) % PAGE_TOKENS or any(type(token) is not int for token in tokens):
        raise _damaged(path, "its tokens are not whole pages of ids")
    for name, difference in _MUST_MATCH.items():
        if saved[name] != identity[name]:
            raise InputError(
                f"{path} was saved with {difference} ({name} {saved[name]!r:.60}, not {identity[name]!r}); "
                "load the model as it was then, or save the prefix again"
            )
    if saved["backend"] != identity["backend"]:
        warn_once(f"{path} was saved on the {saved['backend']!r:.20} back end, so results match only within rounding")
    return tokens, zlib.crc32(start + data)


def _damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is damaged: {why}; save the prefix again")
