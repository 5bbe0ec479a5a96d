"""What every file format offers to `assemble`: a config and tensors that can be streamed."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jaxinfer.config import ModelConfig
from jaxinfer.quant.formats import Format

CHUNK_ROW_MULTIPLE = 128  # every layout's tile height divides this


@dataclass(frozen=True)
class TensorInfo:
    format: Format  # as `read` yields it: after quantizing, but before any widening. Vectors are always F32.
    shape: tuple[int, ...]  # [N, K] or [N]

    @property
    def nbytes(self) -> int:
        """In a file."""
        return self.format.row_bytes(math.prod(self.shape))


class Checkpoint(Protocol):
    """A validated model. Opening one reads headers only.

    Tensors carry GGUF's names (`blk.0.attn_q.weight`), and every one is used by the model with the shape that the
    config implies. `rope_freqs` is folded into the config, and a tied model has no `output.weight`. Query and key rows
    are in Hugging Face's order, where RoPE pairs dimension i with i + head_dim/2.
    """

    @property
    def config(self) -> ModelConfig: ...

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """In the order that reads the files from front to back."""

    def read(self, name: str) -> Iterator[np.ndarray]:
        """A tensor as GGUF blocks, uint8 [rows, row bytes], a few MiB at a time; a vector is one row.

        Every chunk but the last has a multiple of CHUNK_ROW_MULTIPLE rows, and is valid until the next is asked for.
        """
