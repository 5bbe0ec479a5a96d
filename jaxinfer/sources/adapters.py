"""From what the user calls a LoRA adapter to its files."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from jaxinfer.errors import InputError, JaxinferError, ModelError, UnsupportedError
from jaxinfer.sources import local
from jaxinfer.sources.resolve import hub_repo

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PICKLED_WEIGHTS = "adapter_model.bin"


def find_adapter(adapter: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A GGUF file or a PEFT folder, from a path, "owner/repo", or "owner/repo:" and a folder or file in it."""
    if not isinstance(adapter, str | os.PathLike) or not os.fspath(adapter).strip():
        raise InputError(f"an adapter is a GGUF file, a PEFT folder or a hub id, not {adapter!r:.80}")
    name = os.fspath(adapter)
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        if revision is not None:
            raise InputError(f"revision={revision!r} applies to hub adapters, but {name} is on disk")
        if path.name in (CONFIG, WEIGHTS, _PICKLED_WEIGHTS):
            path = path.parent
        return _location(path, _needed_files(local.list_files(path), "", name)) if path.is_dir() else path
    repo = hub_repo(name) if isinstance(adapter, str) else None
    if repo is None or repo.lower().endswith((".gguf", ".safetensors", ".json", ".bin")):
        raise ModelError(f"the adapter {name} does not exist; give a GGUF file, a PEFT folder or 'owner/repo'")
    return _from_hub(name, repo, name.strip().partition(repo)[2].lstrip("/:"), revision)


def _from_hub(name: str, repo: str, choice: str, revision: str | None) -> Path:
    from jaxinfer.sources import hub, hub_client  # huggingface_hub is slow to import

    revision = hub.checked_revision(revision)
    if folder := hub.find_snapshot(repo, revision):
        present = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        with suppress(JaxinferError):
            files = _needed_files(hub.listing(folder) or present, choice, name)
            if set(files) <= set(present):
                return _location(folder, files)
    commit, sizes = hub_client.list_files(repo, revision)
    folder, files = hub.snapshot_of(repo, commit), _needed_files(sizes, choice, name)
    hub.check_space(folder, repo, sum(sizes[file] for file in files))
    for file in files:
        hub_client.download(repo, commit, file, None)
    hub.remember(folder, revision, sizes)
    return _location(folder, files)


def _needed_files(files: Collection[str], choice: str, name: str) -> list[str]:
    config, weights, pickled = (str(PurePosixPath(choice, file)) for file in (CONFIG, WEIGHTS, _PICKLED_WEIGHTS))
    if config in files and weights in files:
        return [weights, config]
    if pickled in files:
        raise UnsupportedError(f"{name} has {_PICKLED_WEIGHTS}, which needs torch; save it from PEFT as safetensors")
    if config in files or weights in files:
        raise ModelError(f"{name} lacks {WEIGHTS if config in files else CONFIG}; copy the adapter's whole folder")
    ggufs = [file for file in files if file.lower().endswith(".gguf") and choice.lower() in file.lower()]
    if len(ggufs) == 1:
        return ggufs
    others = ggufs or [file.removesuffix(f"/{CONFIG}") for file in files if file.endswith(f"/{CONFIG}")]
    if others:
        raise ModelError(f"{name} could mean {', '.join(sorted(others)[:8]):.400}; name one of them")
    raise ModelError(f"{name} is not a LoRA adapter: it has neither {CONFIG} nor a GGUF file")


def _location(folder: Path, files: list[str]) -> Path:
    return folder / files[0] if len(files) == 1 else (folder / files[0]).parent
