"""A recording on disk.

Version 1, in the frame of `sources.saving`: the streams and then the logits, as little-endian float32.
"""

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxinfer.errors import CapacityError, InputError
from jaxinfer.sources.files import format_bytes
from jaxinfer.sources.saving import FileFormat, FrameReader, replacing
from jaxinfer.tools.doctor.recording import Recording

FORMAT = FileFormat(
    name="a recording",
    magic=b"jaxinfer logits\n",
    version=1,
    max_header_bytes=1 << 16,
    writer="`jaxinfer doctor --model MODEL --save FILE`",
    remedy="copy or save it again",
    version_remedy="use one version on both machines",
)
MAX_ARRAY_BYTES, MAX_TOKENS = 1 << 30, 1024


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
    FORMAT.check_replaceable(path)


def write(path: Path, origin: Origin, sizes: Sizes, recording: Recording) -> None:
    """The file appears complete or not at all."""
    header = {**origin._asdict(), **sizes._asdict(), "tokens": recording.tokens.tolist()}
    arrays = (array.astype("<f4").tobytes() for array in (recording.streams, recording.logits))
    try:
        with replacing(path) as partial, partial.open("xb") as file:
            FORMAT.write(file, header, arrays)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def read(path: Path) -> tuple[Origin, Sizes, Recording]:
    with FORMAT.open(path) as file:
        origin, sizes, tokens = _checked_header(file)
        if (array_bytes := sizes.array_bytes(len(tokens))) > MAX_ARRAY_BYTES:
            raise file.damaged(f"its header describes more than the limit of {format_bytes(MAX_ARRAY_BYTES)}")
        file.expect(array_bytes)
        streams, logits = (file.read_array(shape, "<f4") for shape in sizes.shapes(len(tokens)))
        file.check_sum()
    return origin, sizes, Recording(np.array(tokens, np.int32), streams, logits)


def _checked_header(file: FrameReader) -> tuple[Origin, Sizes, list[int]]:
    origin, sizes = Origin(*file.fields(Origin._fields)), Sizes(*file.fields(Sizes._fields))
    (tokens,) = file.fields(["tokens"])
    if not all(isinstance(text, str) and text.isprintable() for text in origin):
        raise file.damaged("its description of the model is not plain text")
    if not all(type(size) is int and size > 0 for size in sizes):
        raise file.damaged("its sizes are not positive whole numbers")
    is_list = isinstance(tokens, list) and 2 <= len(tokens) <= MAX_TOKENS
    if not is_list or not all(type(token) is int and 0 <= token < sizes.vocabulary for token in tokens):
        raise file.damaged(f"it does not have 2 to {MAX_TOKENS} tokens of its vocabulary")
    return origin, sizes, tokens
