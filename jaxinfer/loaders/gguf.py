"""Opening a GGUF, whole or split."""

import numpy as np

from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.loaders.stored import Located, StoredModel, check_tensors
from jaxinfer.models.gguf_config import spec_from_gguf
from jaxinfer.models.spec import LIMITS
from jaxinfer.sources.resolve import Source, read_stored

ROPE_DIVISORS = "rope_freqs.weight"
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
    shapes = {name: located.tensor.shape for name, located in tensors.items()}
    spec = spec_from_gguf(source.metadata, shapes, _rope_divisors(source), source.name)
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


def _rope_divisors(source: Source) -> tuple[float, ...] | None:
    for part, header in enumerate(source.headers):
        if tensor := header.tensors.get(ROPE_DIVISORS):
            if len(tensor.shape) != 1 or tensor.shape[0] > LIMITS["head_dim"] or tensor.type.name != "F32":
                raise ModelError(f"{source.name} is damaged: {ROPE_DIVISORS} is {tensor.type.name} {tensor.shape}")
            return tuple(np.frombuffer(read_stored(source, part, tensor), np.float32).tolist())
    return None
