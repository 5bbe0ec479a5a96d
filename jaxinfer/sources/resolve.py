"""From what the user calls a model to its files."""

import os
import re
from dataclasses import replace
from pathlib import Path

from jaxinfer.errors import InputError, ModelError
from jaxinfer.sources import local
from jaxinfer.sources.files import open_file, read_at
from jaxinfer.sources.gguf_header import StoredTensor
from jaxinfer.sources.layout import Source

__all__ = ["ModelName", "Source", "hub_repo", "read_stored", "resolve"]

ModelName = str | os.PathLike[str] | Source

_HUB_ID = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/)?(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})/?(?::(?P<choice>.+))?",
    re.ASCII,
)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".bin")


def resolve(
    model: ModelName, *, revision: str | None = None, weights: bool = True, progress: bool | None = None
) -> Source:
    """Finds a GGUF file (any part of a split one), a folder, "owner/repo" or "owner/repo:Q4_K_M".

    A hub model is downloaded unless it is cached. With `weights=False` only its config, tokenizer and template, or its
    GGUF header, are fetched; passing that Source in again completes it at the same revision.
    """
    if isinstance(model, Source):
        if model.files or not weights:
            return model
        return replace(resolve(model.name, revision=model.revision, progress=progress), name=model.name)
    if not isinstance(model, str | os.PathLike) or not os.fspath(model).strip():
        raise InputError(f"the model must be a path or a hub id such as 'owner/repo', not {model!r:.80}")
    name = os.fspath(model)

    path = os.path.expanduser(name)
    folder, _, choice = path.rpartition(":")
    if os.path.exists(path) or os.path.isdir(folder):
        if revision is not None:
            raise InputError(f"revision={revision!r} applies to hub models, but {name} is on disk")
        if os.path.isdir(path):
            return local.from_folder(name, Path(path), None, weights)
        if os.path.exists(path):
            return local.from_file(name, Path(path), weights)
        return local.from_folder(name, Path(folder), choice, weights)

    match = _HUB_ID.fullmatch(name.strip()) if isinstance(model, str) else None
    if not match or match["repo"].lower().endswith(_FILE_SUFFIXES):
        raise ModelError(
            f"{name} does not exist; give a GGUF file, a model's folder, 'owner/repo' or 'owner/repo:Q4_K_M'"
        )
    from jaxinfer.sources import hub  # huggingface_hub is slow to import

    return hub.from_hub(name, match["repo"], match["choice"], revision, weights, progress)


def hub_repo(name: str) -> str | None:
    """The repository that `resolve` would take this name for, if any."""
    path, match = os.path.expanduser(name), _HUB_ID.fullmatch(name.strip())
    return match["repo"] if match and not os.path.exists(path) and not os.path.isdir(path.rpartition(":")[0]) else None


def read_stored(source: Source, part: int, tensor: StoredTensor) -> bytes:
    """One small tensor of a GGUF, whether or not the file has been downloaded."""
    if source.files:
        with open_file(source.files[part]) as file:
            return read_at(file, tensor.offset, tensor.nbytes)
    from jaxinfer.sources import hub_client

    assert source.repo and source.revision
    return hub_client.read_range(source.repo, source.revision, source.remote_files[part], tensor.offset, tensor.nbytes)
