"""Gemma 4's per-layer embeddings. They are a third of its weights and a token needs one row, so they stay on disk."""

import os

import jax
import numpy as np

from jaxinfer.backends.widening import to_float32
from jaxinfer.errors import ModelError
from jaxinfer.loaders.streaming import StreamingCheckpoint
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.spec import LAYER_TABLE
from jaxinfer.sources.files import open_file, read_into


class LayerTable:
    """It keeps the file open, so the file may be moved, deleted or replaced. One thread may use it at a time."""

    def __init__(self, checkpoint: StreamingCheckpoint) -> None:
        located = checkpoint.stored.tensors[LAYER_TABLE]
        assert located.path is not None
        self._checkpoint, self._stored, self._file = checkpoint, located.tensor, open_file(located.path)
        self._format, self._loaded_version = checkpoint.format_of(LAYER_TABLE), self._version()

    def rows(self, tokens: np.ndarray, count: int) -> np.ndarray:
        """What `Decoder.layer_rows` gives: float32 [T, layers * width]. The rows after `count` are zeros."""
        stored, width = self._stored, self._stored.shape[1]
        blocks = np.empty((count, stored.type.row_bytes(width)), np.uint8)
        for token, row in zip(tokens.tolist(), blocks, strict=False):
            read_into(self._file, stored.offset + token * len(row), row.data)
        if self._version() != self._loaded_version:
            raise ModelError(f"{self._file.name} was written to while its embeddings were in use; load the model again")
        rows = np.zeros((len(tokens), width), np.float32)
        rows[:count] = to_float32(self._checkpoint.requantized(LAYER_TABLE, blocks, self._format), self._format)
        return rows

    def close(self) -> None:
        self._file.close()

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


class LoadedLayerTable:
    """The same for a model from `load_model`, which has the table in memory."""

    _layer_rows = staticmethod(jax.jit(Decoder.layer_rows))

    def __init__(self, model: Decoder) -> None:
        self._model = model

    def rows(self, tokens: np.ndarray, count: int) -> np.ndarray:
        return np.asarray(self._layer_rows(self._model, tokens, np.int32(count)))

    def close(self) -> None:
        del self._model


AnyLayerTable = LayerTable | LoadedLayerTable


def open_layer_table(checkpoint: StreamingCheckpoint) -> LayerTable | None:
    return LayerTable(checkpoint) if checkpoint.config.layer_input_width else None
