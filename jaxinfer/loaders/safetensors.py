"""Opening a Hugging Face folder of safetensors, whole or sharded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.backends.widening import to_float32
from jaxinfer.errors import JaxinferError, ModelError, warn_once
from jaxinfer.loaders.experts import gather_experts
from jaxinfer.loaders.stored import Located, StoredModel, announce_text_only, stored_model
from jaxinfer.models.hf_config import has_mxfp4_experts, is_multimodal, spec_from_hf
from jaxinfer.models.parts.experts import EXPERT_ROLES
from jaxinfer.models.spec import ModelSpec, role_of
from jaxinfer.quant.formats import MXFP4
from jaxinfer.sources import layout, local
from jaxinfer.sources.files import read_json
from jaxinfer.sources.ggml_types import GGML_TYPES_BY_NAME
from jaxinfer.sources.gguf_header import StoredTensor
from jaxinfer.sources.resolve import Source
from jaxinfer.sources.safetensors_header import BYTES, read_safetensors_header

_DTYPES = {"float32": "F32", "float16": "F16"}
_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_BARE_EMBEDDINGS = "embed_tokens.weight"
_COMPARED_ROWS = 256
# Where a multimodal checkpoint keeps its text model, in transformers' older and newer layouts.
_TEXT_MODEL = re.compile(r"(language_model\.model|model\.language_model)\.")


def open_folder(name: str, folder: Path, shards: Sequence[Path]) -> StoredModel:
    """Without `shards`, the tensors are those that config.json implies."""
    config = read_json(folder / layout.CONFIG)
    spec = spec_from_hf(config, f"the {layout.CONFIG} of {name}")
    if is_multimodal(config):
        announce_text_only(name)
    if not shards:
        return StoredModel(name, spec, implied_tensors(spec, config), is_gguf=False)

    found = shard_tensors(name, shards)
    if is_multimodal(config):
        found = _text_tensors(found)
    elif _BARE_EMBEDDINGS in found:  # saved without the class that adds the output matrix, as embedding models are
        found = {key if key == _HEAD else f"model.{key}": located for key, located in found.items()}
        if not spec.tied and _HEAD not in found:
            warn_once(f"{name} has no output matrix, so it can embed, but its logits and scores mean nothing")
            spec = replace(spec, tied=True)
    elif _EMBEDDINGS not in found:  # a text model that was loaded from a multimodal checkpoint is saved under its names
        found = {_text_name(key): located for key, located in found.items()}
    if spec.tied and _HEAD in found:
        if _EMBEDDINGS not in found:
            found = {_EMBEDDINGS if key == _HEAD else key: located for key, located in found.items()}
        elif _equal(found[_HEAD], found[_EMBEDDINGS], spec.shapes()["token_embd.weight"]):
            del found[_HEAD]
        else:
            warn_once(
                f"{name} sets tie_word_embeddings, but its {_HEAD} differs from its embeddings, so both are used, as "
                "in transformers; set it to false in config.json"
            )
            spec = replace(spec, tied=False)
    # Older checkpoints store RoPE's frequencies.
    found = {key: located for key, located in found.items() if not key.endswith(".rotary_emb.inv_freq")}
    return stored_model(name, spec, gather_experts(found, spec, False, name), is_gguf=False)


def shards_on_disk(source: Source) -> Sequence[Path]:
    """None, unless all are there."""
    assert source.folder is not None
    try:
        return source.files or local.find_shards(source.folder)
    except JaxinferError:
        return ()


def shard_tensors(name: str, shards: Sequence[Path]) -> dict[str, Located]:
    found: dict[str, Located] = {}
    for path in shards:
        for key, tensor in read_safetensors_header(path).tensors.items():
            if key in found:
                raise ModelError(f"{name} holds the tensor {key:.200} in two shards; download it again")
            found[key] = Located(path, tensor)
    return found


def implied_tensors(spec: ModelSpec, config: Mapping[str, Any]) -> dict[str, Located]:
    kind = GGML_TYPES_BY_NAME[_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "BF16")]
    packed = EXPERT_ROLES if has_mxfp4_experts(config) else ()
    return {
        key: Located(None, StoredTensor(MXFP4 if role_of(key) in packed and len(shape) == 2 else kind, shape, 0))
        for key, shape in spec.shapes().items()
    }


def _text_tensors(found: Mapping[str, Located]) -> dict[str, Located]:
    """Under the names that the text model alone would give them."""
    renamed = {_text_name(key): located for key, located in found.items() if _TEXT_MODEL.match(key)}
    head = found.get(_HEAD) or found.get(f"language_model.{_HEAD}")
    return renamed | ({_HEAD: head} if head else {})


def _text_name(key: str) -> str:
    return f"model.{key[match.end() :]}" if (match := _TEXT_MODEL.match(key)) else key


def _equal(first: Located, second: Located, shape: tuple[int, ...]) -> bool:
    """Every row counts: fine-tuning may have changed only those of a few added tokens."""
    if not first.tensor.shape == second.tensor.shape == shape or BYTES in (first.tensor.type, second.tensor.type):
        return False
    for rows, others in zip(first.read_rows(_COMPARED_ROWS), second.read_rows(_COMPARED_ROWS), strict=True):
        if first.tensor.type != second.tensor.type:
            rows, others = to_float32(rows, first.tensor.type), to_float32(others, second.tensor.type)
        if not np.array_equal(rows, others):
            return False
    return True
