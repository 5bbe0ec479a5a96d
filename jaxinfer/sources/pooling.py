"""What a model's files say about embedding and reranking: a GGUF's keys, or sentence-transformers' modules."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from jaxinfer.errors import JaxinferError, ModelError, UnsupportedError
from jaxinfer.sources.files import check_depth, read_json, read_text
from jaxinfer.sources.layout import Source

RERANK_HEAD = "cls.output.weight"  # the output matrix's rows for "yes" and "no"
GGUF_TYPES = {"mean": 1, "last": 3, "rank": 4}
MODULES = "modules.json"
_MAX_BYTES = 1 << 20
_MODULE_FOLDER = re.compile(r"\w[\w.-]{0,99}")
# Older versions of sentence-transformers write a flag for each mode, and newer ones the mode's name.
_MODES = {"mean": "mean", "mean_tokens": "mean", "lasttoken": "last"}


@dataclass(frozen=True)
class Pooling:
    name: str  # of the model
    mode: str | None = None  # a key of GGUF_TYPES
    problem: str | None = None  # why its own way cannot be followed. That does not keep the model from loading
    is_qwen3_embedding: bool = False
    rerank_template: str | None = None
    answer_ids: tuple[Any, Any] | None = None  # the tokens for "yes" and "no", where a folder names them


def read_pooling(source: Source) -> Pooling:
    try:
        pooling = _from_folder(source, source.folder) if source.folder else _from_gguf(source)
    except JaxinferError as error:
        return Pooling(source.name, problem=str(error))
    # Qwen3-Reranker's first folders and Qwen3-Embedding's first GGUFs differ from a chat model only by their names.
    names = f"{PurePath(source.name).name} {source.metadata.get('general.name', '')!s:.200}".lower()
    if re.search("qwen3.?embed", names):
        return replace(pooling, mode=pooling.mode or "last", is_qwen3_embedding=True)
    return replace(pooling, mode=pooling.mode or "rank") if re.search("qwen3.?rerank", names) else pooling


def _from_gguf(source: Source) -> Pooling:
    metadata = source.metadata
    architecture = metadata.get("general.architecture")
    stated = metadata.get(f"{architecture}.pooling_type", 0)
    mode = next((mode for mode, number in GGUF_TYPES.items() if stated == number), None)
    if stated != 0 and mode is None:
        raise UnsupportedError(f"{source.name} has the pooling_type {stated!r:.40}, which is not implemented")
    if metadata.get(f"{architecture}.classifier.output_labels", ["yes", "no"]) != ["yes", "no"]:
        raise UnsupportedError(f"{source.name} has a classifier whose labels are not 'yes' and 'no'")
    template = metadata.get("tokenizer.chat_template.rerank")
    if not isinstance(template, str):
        return Pooling(source.name, mode)
    return Pooling(source.name, mode or "rank", rerank_template=template)


def _from_folder(source: Source, folder: Path) -> Pooling:
    pooling = Pooling(source.name)
    if not _fetch(source, folder, MODULES):
        return pooling
    path = folder / MODULES
    text = read_text(path, _MAX_BYTES)
    check_depth(text, path, ModelError)
    try:
        modules = json.loads(text)
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise ModelError(f"{path} should hold a list of modules; download it again")
    for module in modules:
        kind = str(module.get("type")).rpartition(".")[2]
        if kind == "Pooling":
            pooling = replace(pooling, mode=_mode(_settings(source, folder, module), source.name))
        elif kind == "LogitScore":
            settings = _settings(source, folder, module)
            ids = settings.get("true_token_id"), settings.get("false_token_id")
            pooling = replace(pooling, mode="rank", answer_ids=ids)
        elif kind not in ("Transformer", "Normalize"):
            raise UnsupportedError(f"{source.name} has the module {kind!r:.60}, which is not implemented")
    return pooling


def _settings(source: Source, folder: Path, module: dict[str, Any]) -> dict[str, Any]:
    place = module.get("path")
    if not isinstance(place, str) or not _MODULE_FOLDER.fullmatch(place):
        raise ModelError(f"{folder / MODULES} names the path {place!r:.60}, which is not a folder beside it")
    _fetch(source, folder, f"{place}/config.json")
    return read_json(folder / place / "config.json", _MAX_BYTES)


def _mode(settings: dict[str, Any], name: str) -> str:
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on is True]
    stated = settings.get("pooling_mode") or flags
    modes = stated if isinstance(stated, list) else [stated]
    if len(modes) != 1 or str(modes[0]) not in _MODES:
        raise UnsupportedError(f"{name} pools by {modes!r:.80}, which is not implemented")
    if _MODES[modes[0]] == "mean" and settings.get("include_prompt") is False:
        raise UnsupportedError(f"{name} leaves its instruction out of the mean, which is not implemented")
    return _MODES[modes[0]]


def _fetch(source: Source, folder: Path, file: str) -> bool:
    """Whether the model has the file. These few are fetched only from a repository that lists them."""
    if source.repo and source.revision and not (folder / file).exists():
        from jaxinfer.sources import hub, hub_client  # huggingface_hub is slow to import

        if file in (hub.listing(folder) or ()):
            hub_client.download(source.repo, source.revision, file, False)
    return (folder / file).exists()
