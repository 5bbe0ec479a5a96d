"""Recognizing a trained draft, in a file of its own or in its model's, and finding its tensors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxinfer.config import ModelConfig
from jaxinfer.errors import ModelError, UnsupportedError
from jaxinfer.loaders.experts import gather_experts
from jaxinfer.loaders.gguf import gguf_tensors, unfused
from jaxinfer.loaders.open import Description
from jaxinfer.loaders.recipes import find_recipe
from jaxinfer.loaders.safetensors import implied_tensors, shard_tensors, shards_on_disk
from jaxinfer.loaders.stored import Located, StoredModel, stored_model
from jaxinfer.loaders.streaming import StreamingCheckpoint
from jaxinfer.models.drafts import specs
from jaxinfer.models.families.qwen35 import QWEN35, QWEN35_MOE
from jaxinfer.models.gguf_config import spec_from_gguf
from jaxinfer.models.hf_config import spec_from_hf
from jaxinfer.models.spec import ModelSpec
from jaxinfer.sources import layout
from jaxinfer.sources.files import read_json
from jaxinfer.sources.resolve import Source

_OTHER_DRAFTS = re.compile("eagle|medusa|assistant|dflash|dspark|lilicorr|speculator", re.IGNORECASE)
_WITH_HEADS = QWEN35.architecture, QWEN35_MOE.architecture
_HEAD_IN_FOLDER = re.compile(r"(model\.)?mtp\.")
_HEAD_ROLES = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "embedding_norm",
    "nextn.hnorm": "stream_norm",
    "nextn.shared_head_norm": "output_norm",
    "nextn.embed_tokens": "token_embd",
    "nextn.shared_head_head": "output",
}
_MOST_RESPELLED = 0.05  # of a vocabulary: converters differ in how they name padding and added tokens


class DraftCheckpoint(StreamingCheckpoint):
    def __init__(self, source: Source, stored: StoredModel, quantize: str | None, threads: int | None) -> None:
        super().__init__(stored, find_recipe(quantize), threads)
        assert isinstance(stored.spec, specs.DraftSpec)
        self.source, self.drafter = source, stored.spec.drafter


def open_draft(
    source: Source, model: Description, quantize: str | None = None, threads: int | None = None
) -> DraftCheckpoint | None:
    """The trained draft that `source` holds, if any, checked against the `model` that it is to guess for.

    Of a folder whose weights are not on disk, the tensors are those that config.json implies.
    """
    kind, target = _kind(source), model.config
    if source.folder is None and kind == "dflash":
        stored = _dflash_gguf(source, target)
    elif source.folder is not None and kind in specs.DFLASH_CLASSES:
        stored = _dflash_folder(source, target)
    elif _OTHER_DRAFTS.search(kind):
        raise UnsupportedError(f"{source.name} is a draft of the kind {kind!r:.80}; {specs.IMPLEMENTED}")
    elif states_head(source):
        if not (head := _head_folder(source) if source.folder else _head_gguf(source)):
            return None
        specs.check_sizes(head.spec.config, target, source.name)
        if (own := head.spec.config.architecture) != target.architecture:
            raise specs.for_another_model(source.name, f"it belongs to a {own}, and this is a {target.architecture}")
        stored = head
    else:
        return None
    _check_tokens(source, model.source)
    return DraftCheckpoint(source, stored, quantize, threads)


def states_head(source: Source) -> bool:
    """Whether it is a Qwen3.5 that may have a draft head. Only a folder's weights show for sure."""
    if source.folder is None:
        return _kind(source) in _WITH_HEADS and bool(source.metadata.get(f"{_kind(source)}.nextn_predict_layers"))
    config = _config(source)
    return str(config.get("model_type")).startswith("qwen3_5") and bool(_head_blocks(config))


def _head_blocks(config: dict[str, Any]) -> Any:
    text = config.get("text_config")
    return (text if isinstance(text, dict) else config).get("mtp_num_hidden_layers")


def _config(source: Source) -> dict[str, Any]:
    assert source.folder is not None
    return read_json(source.folder / layout.CONFIG)


def _kind(source: Source) -> str:
    """A GGUF's architecture, or a folder's class."""
    if source.folder is None:
        return str(source.metadata.get("general.architecture"))
    classes = _config(source).get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def _shapes(found: Mapping[str, Located]) -> dict[str, tuple[int, ...]]:
    return {name: located.tensor.shape for name, located in found.items()}


def _dflash_gguf(source: Source, target: ModelConfig) -> StoredModel:
    found = gguf_tensors(source)
    spec = specs.dflash_from_gguf(source.metadata, _shapes(found), target, source.name)
    return stored_model(source.name, spec, found, is_gguf=True)


def _dflash_folder(source: Source, target: ModelConfig) -> StoredModel:
    config, where = _config(source), f"the {layout.CONFIG} of {source.name}"
    spec = specs.dflash_from_hf(config, None, target, where)  # first, since a variant's tensors may not even parse
    if source.folder and (source.folder / "mask_embedding.pt").exists():
        raise UnsupportedError(f"{source.name} has a mask_embedding.pt, which is not read; use a GGUF of this draft")
    if not (shards := shards_on_disk(source)):
        return StoredModel(source.name, spec, implied_tensors(spec, config), is_gguf=False)
    found = {"model." + name.removeprefix("model."): at for name, at in shard_tensors(source.name, shards).items()}
    return stored_model(source.name, specs.dflash_from_hf(config, found, target, where), found, is_gguf=False)


def _head_gguf(source: Source) -> StoredModel | None:
    """The head is the block after the last layer. Here it becomes a model of one layer."""
    tensors = gguf_tensors(source)
    model = spec_from_gguf(source.metadata, _shapes(tensors), None, source.name)
    block, found = f"blk.{model.config.layers}.", {}
    for name, located in tensors.items():
        if name.startswith(block):
            role, _, kind = name.removeprefix(block).rpartition(".")
            found[f"{_HEAD_ROLES.get(role, f'blk.0.{role}')}.{kind}"] = located
    _refuse_more_blocks(source.metadata[f"{model.config.architecture}.nextn_predict_layers"], source)
    return _head(source, model, found)


def _head_folder(source: Source) -> StoredModel | None:
    config = _config(source)
    model = spec_from_hf(config, f"the {layout.CONFIG} of {source.name}")
    _refuse_more_blocks(_head_blocks(config), source)
    if not (shards := shards_on_disk(source)):
        spec = specs.head_spec(model, ())
        return StoredModel(source.name, spec, implied_tensors(spec, config), is_gguf=False)
    tensors = shard_tensors(source.name, shards).items()
    found = {f"model.{name[match.end() :]}": at for name, at in tensors if (match := _HEAD_IN_FOLDER.match(name))}
    return _head(source, model, found)


def _head(source: Source, model: ModelSpec, found: dict[str, Located]) -> StoredModel | None:
    if not found:  # fine-tuning often drops the head and keeps its setting
        return None
    spec, is_gguf = specs.head_spec(model, found), source.folder is None
    found = gather_experts(unfused(found, spec.shapes(), source.name), spec, is_gguf, source.name)
    try:
        return replace(stored_model("its draft head", spec, found, is_gguf), name=source.name)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"in {source.name}, {error}") from None


def _refuse_more_blocks(blocks: Any, source: Source) -> None:
    if blocks != 1:
        raise UnsupportedError(f"{source.name} has a draft head of {blocks!r:.20} blocks; only one is implemented")


def _check_tokens(draft: Source, target: Source) -> None:
    """A draft's GGUF carries its target's vocabulary."""
    own, other = (source.headers and source.metadata.get("tokenizer.ggml.tokens") for source in (draft, target))
    if isinstance(own, list) and isinstance(other, list):
        different = sum(mine != theirs for mine, theirs in zip(own, other, strict=False))
        if different > _MOST_RESPELLED * len(own):
            raise specs.for_another_model(draft.name, f"{different:,} of its tokens are not this model's")
