"""A quick identity for a model's contents, for state that must not outlive a change of model."""

import hashlib
import json
from pathlib import Path

from jaxinfer.errors import ModelError
from jaxinfer.sources import layout
from jaxinfer.sources.files import open_file, read_at, read_bytes, read_json, read_text
from jaxinfer.sources.gguf_header import Header
from jaxinfer.sources.resolve import ModelName, Source, resolve
from jaxinfer.sources.safetensors_header import read_safetensors_header

WHOLE_TENSOR_BYTES = 256 << 10
SAMPLES = 8
SAMPLE_BYTES = 4 << 10


def fingerprint(model: ModelName) -> str:
    """32 hex digits that depend on the settings, tokenizer, template and weights, but not on paths or dates.

    Small tensors count whole and large ones by evenly spread samples, so it tells apart fine-tunes and quantizations,
    but is no checksum. Stored state holds these values: changing the recipe orphans it.
    """
    source = resolve(model)
    digest = hashlib.sha256()
    if source.folder is not None:
        for name in layout.SMALL_FILES:
            if (source.folder / name).is_file():
                digest.update(hashlib.sha256(name.encode() + _contents(source.folder / name)).digest())
    headers = source.headers or [read_safetensors_header(path) for path in source.files]
    for path, header in zip(source.files, headers, strict=True):
        with open_file(path) as file:
            for offset, count in _sampled_ranges(header):
                digest.update(read_at(file, offset, count))
    return digest.hexdigest()[:32]


class FileWatch:
    """Notices when a model's files change while they are read, which would mix two models under one identity."""

    def __init__(self, source: Source) -> None:
        paths = list(source.files)
        if source.folder is not None:
            paths += [*source.folder.glob("*.safetensors"), *(source.folder / name for name in layout.SMALL_FILES)]
        # A hub commit's files never change, and some are still to be downloaded.
        self._stamps = {} if source.repo else {path: _stamp(path) for path in paths}

    def check(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise ModelError(f"{path} changed while the model was being read; wait for whatever writes it")


def _stamp(path: Path) -> tuple[Path, int, int] | None:
    try:
        status = path.stat()
        return path.resolve(), status.st_size, status.st_mtime_ns
    except OSError:
        return None


def _contents(path: Path) -> bytes:
    """The same however an editor or Git has saved the file."""
    try:
        if path.suffix == ".model":
            return read_bytes(path)
        if path.name in (layout.CONFIG, "generation_config.json"):
            return json.dumps(read_json(path), sort_keys=True).encode()
        return read_text(path).encode()
    except ModelError:  # if the model loads all the same, it does not use this file
        return b""


def _sampled_ranges(header: Header) -> list[tuple[int, int]]:
    ranges = [(0, min(header.data_start, header.file_bytes))]
    for tensor in header.tensors.values():
        if tensor.nbytes <= WHOLE_TENSOR_BYTES:
            ranges.append((tensor.offset, tensor.nbytes))
        else:
            last = tensor.nbytes - SAMPLE_BYTES
            ranges += [(tensor.offset + last * i // (SAMPLES - 1), SAMPLE_BYTES) for i in range(SAMPLES)]
    return ranges
