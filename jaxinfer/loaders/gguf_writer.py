"""Writing a checkpoint as a GGUF, a chunk at a time."""

import errno
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from jaxinfer.errors import CapacityError, InputError
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.loaders.gguf import FORMAT_VERSION, FORMAT_VERSION_KEY, ROPE_DIVISORS, interleave_heads
from jaxinfer.loaders.streaming import StreamingCheckpoint
from jaxinfer.models.gguf_config import spec_to_gguf
from jaxinfer.models.spec import ModelSpec
from jaxinfer.quant.formats import F32
from jaxinfer.sources.files import format_bytes
from jaxinfer.sources.gguf_header import DEFAULT_ALIGNMENT
from jaxinfer.sources.saving import replacing


def write_gguf(
    checkpoint: StreamingCheckpoint,
    metadata: Mapping[str, Any],
    path: Path,
    advance: Callable[[int], object] = lambda count: None,
) -> None:
    """Writes the model's own keys, `metadata` and the tensors. `path` appears complete or not at all."""
    spec = checkpoint.stored.spec
    tensors = dict(checkpoint.tensors)
    if spec.rope.divisors:
        tensors[ROPE_DIVISORS] = TensorInfo(F32, (len(spec.rope.divisors),))
    keys = spec_to_gguf(spec) | dict(metadata) | {"general.quantization_version": 2, FORMAT_VERSION_KEY: FORMAT_VERSION}
    with _writing(path, sum(info.nbytes for info in tensors.values())) as partial:
        _write_header(partial, keys, dict(_as_in_files(spec, *item) for item in tensors.items()))
        with partial.open("ab") as file:
            for name in tensors:
                file.write(bytes(-file.tell() % DEFAULT_ALIGNMENT))
                for chunk in _chunks(checkpoint, name):
                    advance(file.write(np.ascontiguousarray(chunk).data))
            file.write(bytes(-file.tell() % DEFAULT_ALIGNMENT))


def add_keys(writer: GGUFWriter, keys: Mapping[str, Any]) -> None:
    """Adds plain Python values with the types that llama.cpp insists on."""
    for key, value in keys.items():
        if not isinstance(value, list):
            writer.add_key_value(key, _encoded(value), _value_type(value, GGUFValueType.UINT32))
        elif value:  # the writer cannot express an empty array
            items = [_encoded(item) for item in value]
            writer.add_key_value(key, items, GGUFValueType.ARRAY, _value_type(value[0], GGUFValueType.INT32))


def _encoded(value: Any) -> Any:
    return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value


def _value_type(value: Any, usual_integer: GGUFValueType) -> GGUFValueType:
    if type(value) is not int:
        return GGUFValueType.get_type(value)
    if value < 0:
        return GGUFValueType.INT32 if value >= -(1 << 31) else GGUFValueType.INT64
    return usual_integer if value < 1 << 32 else GGUFValueType.UINT64


def _as_in_files(spec: ModelSpec, name: str, info: TensorInfo) -> tuple[str, TensorInfo]:
    if name == ROPE_DIVISORS:
        return name, info
    return spec.gguf_name(name), TensorInfo(info.format, spec.tensors[name].file_shape or info.shape)


def _write_header(path: Path, keys: dict[str, Any], tensors: Mapping[str, TensorInfo]) -> None:
    writer = GGUFWriter(path, keys.pop("general.architecture"))
    add_keys(writer, keys)
    for name, info in tensors.items():
        kind = GGMLQuantizationType(info.format.ggml_type)
        writer.add_tensor_info(name, info.shape, np.dtype(np.float32), info.nbytes, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _chunks(checkpoint: StreamingCheckpoint, name: str) -> Iterator[np.ndarray]:
    spec = checkpoint.stored.spec
    if name == ROPE_DIVISORS:
        yield np.array(spec.rope.divisors, np.float32)
        return
    for chunk in checkpoint.read(name):
        if len(checkpoint.tensors[name].shape) == 1:
            chunk = chunk.view(np.float32)[0]
        yield interleave_heads(chunk, head_dim) if (head_dim := spec.interleaved_head(name)) else chunk


@contextmanager
def _writing(path: Path, size: int) -> Iterator[Path]:
    try:
        if (free := shutil.disk_usage(path.parent).free) < size:
            raise CapacityError(f"{path} needs {format_bytes(size)}, but its disk has only {format_bytes(free)} free")
        with replacing(path) as partial:
            yield partial
    except OSError as error:
        kind = CapacityError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else InputError
        raise kind(f"cannot write {path}: {error.strerror}") from None
