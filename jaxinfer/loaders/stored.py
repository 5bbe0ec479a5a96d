"""A model as its files hold it: the spec, and where each of its tensors lies."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.models.spec import ModelSpec
from jaxinfer.sources.files import open_file, read_into
from jaxinfer.sources.gguf_header import StoredTensor

ALL = slice(None)


@dataclass(frozen=True)
class Located:
    path: Path | None  # None while the weights are not on disk
    tensor: StoredTensor

    def read_rows(self, chunk_rows: int, part: slice = ALL) -> Iterator[np.ndarray]:
        """uint8 [rows, row bytes] in one reused buffer. Plain reads, since page faults crawl on network mounts."""
        assert self.path is not None
        row_bytes = self.tensor.type.row_bytes(self.tensor.shape[-1])
        rows = range(self.tensor.nbytes // row_bytes)[part]
        buffer = np.empty((min(len(rows), chunk_rows), row_bytes), np.uint8)
        with open_file(self.path) as file:
            for first in rows[::chunk_rows]:
                chunk = buffer[: rows.stop - first]
                read_into(file, self.tensor.offset + first * row_bytes, chunk.reshape(-1).data)
                yield chunk


@dataclass(frozen=True)
class StoredModel:
    name: str
    spec: ModelSpec
    tensors: Mapping[str, Located]  # by GGUF name, in file order
    is_gguf: bool


def check_tensors(found: Mapping[str, Located], expected: Mapping[str, tuple[int, ...]], where: str) -> None:
    """The files must hold exactly the expected tensors."""
    if unknown := [name for name in found if name not in expected]:
        raise UnsupportedError(
            f"{where} holds {_some(unknown)}, which jaxinfer does not understand for this architecture and its settings"
        )
    if missing := [name for name in expected if name not in found]:
        raise ModelError(f"{where} lacks {_some(missing)}; it is incomplete, or its settings belong to another model")
    for name, shape in expected.items():
        if found[name].tensor.shape != shape:
            raise ModelError(
                f"{where}: the tensor {name} has the shape {found[name].tensor.shape}, but the settings imply {shape}"
            )


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]:.200}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
