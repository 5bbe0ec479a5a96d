"""Opening a GGUF, whole or split."""

from dataclasses import replace

import numpy as np

from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.loaders.stored import Located, StoredModel, check_tensors
from jaxinfer.models.gguf_config import spec_from_gguf
from jaxinfer.models.spec import LIMITS
from jaxinfer.sources.resolve import Source, read_stored

ROPE_DIVISORS = "rope_freqs.weight"
FUSED_QKV = ".attn_qkv."  # from the converter's --fuse-qkv
FORMAT_VERSION_KEY, FORMAT_VERSION = "jaxinfer.format_version", 1  # in the files that `convert` writes


def open_gguf(source: Source) -> StoredModel:
    if source.metadata.get(FORMAT_VERSION_KEY, FORMAT_VERSION) != FORMAT_VERSION:
        raise UnsupportedError(f"{source.name} was converted by a newer jaxinfer; upgrade to read it")
    tensors = {
        name: Located(source.files[part] if source.files else None, tensor)
        for part, header in enumerate(source.headers)
        for name, tensor in header.tensors.items()
        if name != ROPE_DIVISORS
    }
    shapes = {part: located.tensor.shape for name, located in tensors.items() for part in _unfused_names(name)}
    spec = spec_from_gguf(source.metadata, shapes, _rope_divisors(source), source.name)
    tensors = _unfused(tensors, spec.shapes(), source.name)
    check_tensors(tensors, spec.shapes(), source.name)
    tokens = source.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) > spec.config.vocab_size:
        raise ModelError(f"{source.name} has {len(tokens)} tokens, but embeddings for only {spec.config.vocab_size}")
    return StoredModel(source.name, spec, tensors, is_gguf=True)


def interleave_heads(rows: np.ndarray, head_dim: int) -> np.ndarray:
    """Moves each head's rows i and i + head_dim/2 to 2i and 2i + 1, as llama.cpp's converter does."""
    return rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def deinterleave_heads(rows: np.ndarray, head_dim: int) -> np.ndarray:
    return rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _unfused_names(name: str) -> list[str]:
    return [name.replace(FUSED_QKV, f".attn_{part}.") for part in "qkv"] if FUSED_QKV in name else [name]


def _unfused(tensors: dict[str, Located], shapes: dict[str, tuple[int, ...]], where: str) -> dict[str, Located]:
    """A fused tensor is the query, key and value rows one after another, so each part can be read where it lies."""
    separate = {}
    for name, located in tensors.items():
        if FUSED_QKV not in name or not all(part in shapes for part in _unfused_names(name)):
            separate[name] = located
            continue
        row_counts = [shapes[part][0] for part in _unfused_names(name)]
        rows, *columns = located.tensor.shape
        if rows != sum(row_counts):
            raise ModelError(
                f"{where}: the tensor {name:.200} has {rows} rows, but the settings imply {sum(row_counts)}"
            )
        offset = located.tensor.offset
        for part_name, count in zip(_unfused_names(name), row_counts, strict=True):
            if part_name in tensors:
                raise ModelError(f"{where} is damaged: it holds both {name:.200} and {part_name:.200}")
            part = replace(located.tensor, shape=(count, *columns), offset=offset)
            if part.shape[-1] % part.type.block_values:
                raise UnsupportedError(f"{where}: the {part.type.name} blocks of {name:.200} span its three parts")
            separate[part_name] = replace(located, tensor=part)
            offset += part.nbytes
    return separate


def _rope_divisors(source: Source) -> tuple[float, ...] | None:
    for part, header in enumerate(source.headers):
        if tensor := header.tensors.get(ROPE_DIVISORS):
            if len(tensor.shape) != 1 or tensor.shape[0] > LIMITS["head_dim"] or tensor.type.name != "F32":
                raise ModelError(f"{source.name} is damaged: {ROPE_DIVISORS} is {tensor.type.name} {tensor.shape}")
            return tuple(np.frombuffer(read_stored(source, part, tensor), np.float32).tolist())
    return None
