"""A model as its files hold it: the spec, and where each of its tensors lies."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxinfer.errors import ModelError, UnsupportedError, warn_once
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


def stored_model(where: str, spec: ModelSpec, found: Mapping[str, Located], is_gguf: bool) -> StoredModel:
    """From tensors under the names and shapes that the format gives them."""
    names, shapes = {}, {}
    for name, tensor in spec.tensors.items():
        key = spec.gguf_name(name) if is_gguf else tensor.hf_name
        names[key], shapes[key] = name, tensor.file_shape or tensor.shape
    found = {key: located for key, located in found.items() if not spec.is_unused(key)}
    _check_tensors(found, shapes, where)
    tensors = {
        names[key]: replace(located, tensor=replace(located.tensor, shape=spec.tensors[names[key]].shape))
        for key, located in found.items()
    }
    return StoredModel(where, spec, tensors, is_gguf)


def announce_text_only(where: str) -> None:
    warn_once(f"{where} is multimodal. jaxinfer loads its text model only, and refuses images and audio")


def _check_tensors(found: Mapping[str, Located], expected: Mapping[str, tuple[int, ...]], where: str) -> None:
    """The files must hold exactly the expected tensors."""
    if unknown := [name for name in found if name not in expected]:
        raise UnsupportedError(
            f"{where} holds {_some(unknown)}, which jaxinfer does not understand for this architecture and its settings"
        )
    if missing := [name for name in expected if name not in found]:
        raise ModelError(f"{where} lacks {_some(missing)}; it is incomplete, or its settings belong to another model")
    for name, shape in expected.items():
        if without_unit_axes(found[name].tensor.shape) != without_unit_axes(shape):
            raise ModelError(
                f"{where}: the tensor {name} has the shape {found[name].tensor.shape}, but the settings imply {shape}"
            )


def without_unit_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Formats differ in these, which move no value."""
    return tuple(size for size in shape if size != 1)


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]:.200}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
