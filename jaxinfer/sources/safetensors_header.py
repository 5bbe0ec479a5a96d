"""The tensor table at the front of a safetensors file.

The `safetensors` package maps the file and keeps offsets to itself, and streaming needs them.
"""

from pathlib import Path
from typing import Any

from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.quant.formats import Format
from jaxinfer.sources.files import open_file, parse_json, read_at, refuse_placeholder
from jaxinfer.sources.ggml_types import GGML_TYPES_BY_NAME
from jaxinfer.sources.gguf_header import Header, StoredTensor, check_extents

MAX_HEADER_BYTES = 16 << 20
MAX_DIMENSIONS = 5  # a video encoder's filters have that many
BYTES = Format("U8", -1, 1, 1)  # MXFP4's blocks and scales. GGUF has no such type
_DTYPES = {name: GGML_TYPES_BY_NAME[name] for name in ("F32", "F16", "BF16")} | {BYTES.name: BYTES}


def read_safetensors_header(path: Path) -> Header:
    with open_file(path) as file:
        file_bytes = path.stat().st_size
        head = read_at(file, 0, min(file_bytes, 256))
        refuse_placeholder(path, head)
        if len(head) > 8 and head[8:9] != b"{":
            raise ModelError(f"{path} is not a safetensors file: it starts with {head[:16]!r}")
        length = int.from_bytes(head[:8], "little")
        if length > MAX_HEADER_BYTES:
            raise ModelError(
                f"{path} is damaged: its header claims {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
            )
        if 8 + length > file_bytes:
            raise ModelError(f"{path} is cut off inside its header, at byte {file_bytes:,}; download it again")
        table = parse_json(read_at(file, 8, length).decode(errors="replace"), f"the header of {path}")
    metadata = table.pop("__metadata__", None)
    tensors = {name: _stored(name, entry, 8 + length, path) for name, entry in table.items()}
    tensors = dict(sorted(tensors.items(), key=lambda item: item[1].offset))
    check_extents(tensors, file_bytes, str(path))
    return Header(metadata if isinstance(metadata, dict) else {}, tensors, 8 + length, file_bytes)


def _stored(name: str, entry: Any, data_start: int, path: Path) -> StoredTensor:
    match entry:
        case {"dtype": dtype} if str(dtype) not in _DTYPES:
            raise UnsupportedError(
                f"{path}: the tensor {name!r:.100} has the type {dtype!r:.20}; only {', '.join(_DTYPES)} are supported"
            )
        case {"dtype": dtype, "shape": [*shape], "data_offsets": [int(start), int(end)]} if len(
            shape
        ) <= MAX_DIMENSIONS and all(type(n) is int and 0 <= n < 1 << 48 for n in (*shape, start, end)):
            tensor = StoredTensor(_DTYPES[dtype], tuple(shape), data_start + start)
            if tensor.nbytes == end - start:
                return tensor
    raise ModelError(f"{path} is damaged: its header describes {name!r:.100} as {entry!r:.200}; download it again")
