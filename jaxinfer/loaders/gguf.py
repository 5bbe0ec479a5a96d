"""Opening a GGUF, whole or split."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.loaders.experts import gather_experts
from jaxinfer.loaders.stored import Located, StoredModel, announce_text_only, stored_model
from jaxinfer.models.gguf_config import spec_from_gguf
from jaxinfer.models.spec import LIMITS
from jaxinfer.sources.pooling import RERANK_HEAD
from jaxinfer.sources.resolve import Source, read_stored

ROPE_DIVISORS = "rope_freqs.weight"
# Roles that the converter may stack into one tensor.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# Of images and audio, which Ollama keeps in the model's own file.
_ENCODERS = ("v.", "a.", "mm.", "model.vision_tower.")
FORMAT_VERSION_KEY, FORMAT_VERSION = "jaxinfer.format_version", 1  # in the files that `convert` writes


def open_gguf(source: Source) -> StoredModel:
    if source.metadata.get(FORMAT_VERSION_KEY, FORMAT_VERSION) != FORMAT_VERSION:
        raise UnsupportedError(f"{source.name} was converted by a newer jaxinfer; upgrade to read it")
    apart = ROPE_DIVISORS, RERANK_HEAD  # no layer holds these
    tensors = {name: located for name, located in gguf_tensors(source).items() if name not in apart}
    shapes = {part: located.tensor.shape for name, located in tensors.items() for part in _unfused_names(name)}
    spec = spec_from_gguf(source.metadata, shapes, _rope_divisors(source), source.name)
    if any(name.startswith(_ENCODERS) for name in tensors):
        announce_text_only(source.name)
    spare = *_ENCODERS, *_draft_blocks(tensors, spec.config.layers)
    tensors = {_usual_name(name): located for name, located in tensors.items() if not name.startswith(spare)}
    tensors = gather_experts(unfused(tensors, spec.shapes(), source.name), spec, True, source.name)
    stored = stored_model(source.name, spec, tensors, is_gguf=True)
    tokens = source.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) > spec.config.vocab_size:
        raise ModelError(f"{source.name} has {len(tokens)} tokens, but embeddings for only {spec.config.vocab_size}")
    return stored


def gguf_tensors(source: Source) -> dict[str, Located]:
    return {
        name: Located(source.files[part] if source.files else None, tensor)
        for part, header in enumerate(source.headers)
        for name, tensor in header.tensors.items()
    }


def interleave_heads(rows: np.ndarray, head_dim: int) -> np.ndarray:
    """Moves each head's rows i and i + head_dim/2 to 2i and 2i + 1, as llama.cpp's converter does."""
    return rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def deinterleave_heads(rows: np.ndarray, head_dim: int) -> np.ndarray:
    return rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _draft_blocks(names: Iterable[str], layers: int) -> set[str]:
    """The prefixes of the blocks after the last layer that predict further tokens: a draft, and no part of it."""
    found = (re.match(r"blk\.(\d{1,4})\.(?=nextn\.)", name) for name in names)
    return {match[0] for match in found if match and int(match[1]) >= layers}


def _usual_name(name: str) -> str:
    """Ollama has its own for two tensors."""
    name = name.replace(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")
    return f"{name}.bias" if name.endswith(".ssm_dt") else name


def _unfused_names(name: str) -> list[str]:
    for fused, parts in FUSED.items():
        if f".{fused}." in name:
            return [name.replace(fused, part) for part in parts]
    return [name]


def unfused(tensors: dict[str, Located], shapes: dict[str, tuple[int, ...]], where: str) -> dict[str, Located]:
    """A fused tensor is its parts' rows one after another, so each can be read where it lies."""
    separate = {}
    for name, located in tensors.items():
        if name in shapes or not all(part in shapes for part in _unfused_names(name)):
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
                raise UnsupportedError(f"{where}: the {part.type.name} blocks of {name:.200} span its parts")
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
