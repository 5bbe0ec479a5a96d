"""The checkpoint of every file format: stored tensors, read in chunks and quantized if that is asked for."""

import copy
import math
from collections.abc import Iterator
from typing import Self

import numpy as np

from jaxinfer.backends.quantize import FLOAT_DTYPES, quantize
from jaxinfer.backends.widening import is_decodable, to_float32
from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.loaders.checkpoint import CHUNK_ROW_MULTIPLE, TensorInfo
from jaxinfer.loaders.gguf import deinterleave_heads
from jaxinfer.loaders.recipes import Recipe
from jaxinfer.loaders.stored import ALL, Located, StoredModel
from jaxinfer.models.spec import Rewrite, role_of
from jaxinfer.quant.formats import F32, Format

CHUNK_BYTES = 4 << 20


class StreamingCheckpoint:
    """Implements `Checkpoint`."""

    def __init__(self, stored: StoredModel, recipe: Recipe | None, threads: int | None = None) -> None:
        self.stored, self.recipe, self.threads = stored, recipe, threads
        self.config = stored.spec.config
        self.tensors = {
            name: TensorInfo(self.format_of(name), located.tensor.shape) for name, located in stored.tensors.items()
        }

    def read(self, name: str, part: slice = ALL, columns: slice = ALL) -> Iterator[np.ndarray]:
        """Of a matrix, only the rows in `part`, which are whole heads, and the `columns`, which are whole blocks."""
        located, info = self.stored.tensors[name], self.tensors[name]
        kind = located.tensor.type
        head_dim = self.stored.spec.interleaved_head(name) or 1  # reordering, here or in a writer, needs whole heads
        interleaved = head_dim > 1 and self.stored.is_gguf
        rewrite = None if self.stored.is_gguf else self.stored.spec.family.rewrite(self.config, role_of(name))
        if len(info.shape) == 1:
            (row,) = located.read_rows(1)
            values = to_float32(row, kind)[0]
            values = rewrite(values) if rewrite else values
            yield (deinterleave_heads(values, head_dim) if interleaved else values).view(np.uint8)[None]
            return

        row_bytes = kind.row_bytes(info.shape[1])
        step = math.lcm(CHUNK_ROW_MULTIPLE, head_dim)
        kept = range(info.shape[1])[columns]
        count = step * max(1, CHUNK_BYTES // (step * row_bytes))
        for rows in _rewritten_rows(located, rewrite, count, part) if rewrite else located.read_rows(count, part):
            if interleaved:
                rows = deinterleave_heads(rows, head_dim)
            if len(kept) < info.shape[1]:
                rows = np.ascontiguousarray(rows[:, kind.row_bytes(kept.start) : kind.row_bytes(kept.stop)])
            yield self.requantized(name, rows, info.format)

    def without(self, name: str) -> Self:
        smaller = copy.copy(self)
        smaller.tensors = {other: info for other, info in self.tensors.items() if other != name}
        return smaller

    def format_of(self, name: str) -> Format:
        tensor = self.stored.tensors[name].tensor
        if not is_decodable(tensor.type):
            raise UnsupportedError(
                f"{self.stored.name}: the tensor {name} has the type {tensor.type.name}, which cannot be decoded; "
                "use a Q4_K_M or Q8_0 file"
            )
        if len(tensor.shape) == 1:
            return F32
        if self.recipe and tensor.type.name in FLOAT_DTYPES:
            return self.recipe.format_for(name, tensor.shape[1], self.config, self.stored.spec.tied)
        return tensor.type

    def requantized(self, name: str, rows: np.ndarray, target: Format) -> np.ndarray:
        """Some of a matrix's rows, from the file's format to the target."""
        kind = self.stored.tensors[name].tensor.type
        try:
            return rows if kind == target else quantize(rows.view(FLOAT_DTYPES[kind.name]), target, self.threads)
        except OverflowError as error:
            raise ModelError(f"{self.stored.name}: the tensor {name} {error}; the file is probably damaged") from None


def _rewritten_rows(located: Located, rewrite: Rewrite, chunk_rows: int, part: slice) -> Iterator[np.ndarray]:
    """As `Located.read_rows`. A row may come from anywhere, so the whole matrix is read first."""
    (whole,) = located.read_rows(located.tensor.shape[0])
    rows = np.ascontiguousarray(rewrite(whole.view(FLOAT_DTYPES[located.tensor.type.name]))[part]).view(np.uint8)
    yield from np.split(rows, range(chunk_rows, len(rows), chunk_rows))
