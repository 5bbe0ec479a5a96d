"""Finding a model on the Hugging Face hub: from the cache if it is all there, else fetching only what it needs.

The cache is huggingface_hub's, which other tools share. A snapshot is the folder of one commit, and has its name.
"""

import json
import re
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from jaxinfer.errors import CapacityError, InputError, JaxinferError, ModelError
from jaxinfer.sources import hub_client, layout, local
from jaxinfer.sources.files import format_bytes, read_json
from jaxinfer.sources.gguf_header import parse_header
from jaxinfer.sources.layout import Source
from jaxinfer.sources.saving import replacing


def from_hub(
    name: str, repo: str, choice: str | None, revision: str | None, weights: bool, progress: bool | None
) -> Source:
    revision = checked_revision(revision)
    folder = find_snapshot(repo, revision)
    if folder is None or not (names := _cached_files(folder, repo, choice, weights)):
        commit, sizes = hub_client.list_files(repo, revision)
        folder = snapshot_of(repo, commit)

        def fetch(wanted: Sequence[str], progress: bool | None) -> None:
            missing = [file for file in wanted if not (folder / file).exists()]
            check_space(folder, repo, sum(sizes[file] for file in missing))
            for file in missing:
                hub_client.download(repo, commit, file, progress)

        if not _is_gguf(sizes, choice):
            fetch(_small_files(sizes), False)  # the index among them names the shards
        names = _needed_files(folder, sizes, choice, weights, repo)
        if unlisted := [file for file in names if file not in sizes]:
            raise ModelError(f"a shard is missing from {repo}: {unlisted[0]}; choose another copy of the model")
        remember(folder, revision, sizes)
        if _is_gguf(sizes, choice) and not weights:
            read = partial(hub_client.read_range, repo, commit)
            headers = tuple(parse_header(partial(read, file), sizes[file], f"{repo}/{file}") for file in names)
            layout.check_parts(headers, names)
            return Source(name, headers=headers, remote_files=tuple(names), repo=repo, revision=commit)
        fetch(names, progress)
    if names[0].lower().endswith(".gguf"):
        source = local.from_file(name, folder / names[0], weights)
    else:
        source = local.from_transformers_folder(name, folder, weights)
    return replace(source, repo=repo, revision=folder.name)


def checked_revision(revision: str | None) -> str:
    revision = "main" if revision is None else revision
    if not isinstance(revision, str) or not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
        raise InputError(f"revision={revision!r} is not a branch, tag or commit")
    return revision


def _is_gguf(files: Collection[str], choice: str | None) -> bool:
    return choice is not None or layout.holds_gguf(files)


def _small_files(files: Collection[str]) -> list[str]:
    """config.json comes last, so that an interrupted download does not look complete."""
    return layout.small_files(files)[::-1]


def _needed_files(folder: Path, files: Collection[str], choice: str | None, weights: bool, repo: str) -> list[str]:
    if _is_gguf(files, choice):
        return layout.all_parts(layout.choose_gguf(files, choice, repo, is_repository=True))
    small = _small_files(files)
    return small if small and not weights else small + layout.shard_names(folder, files, repo)


def _cached_files(folder: Path, repo: str, choice: str | None, weights: bool) -> list[str] | None:
    """The model's files, if the cache has them all."""
    present = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    files = listing(folder)
    if files is None:
        # What another tool left does not show what else the repository offers, so only a clear case counts.
        files = present
        if _is_gguf(files, choice):
            choice = choice or layout.DEFAULT_QUANTIZATION
            if len(layout.matching_ggufs(files, choice)) != 1:
                return None
        elif layout.CONFIG not in files or not set(layout.TOKENIZERS) & set(files):
            return None
    with suppress(JaxinferError):
        needed = _needed_files(folder, files, choice, weights, repo)
        if set(needed) <= set(present):
            return needed
    return None


def find_snapshot(repo: str, revision: str) -> Path | None:
    """What the revision pointed to when it was last fetched, however few of its files are there."""
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repo, revision=revision, local_files_only=True, ignore_patterns="*"))
        return folder if REGEX_COMMIT_HASH.fullmatch(folder.name) else None
    return None


def snapshot_of(repo: str, commit: str) -> Path:
    if not REGEX_COMMIT_HASH.fullmatch(commit):
        raise ModelError(f"the hub gives {commit!r:.80} as the commit of {repo}, which is not one")
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / repo_folder_name(repo_id=repo, repo_type="model") / "snapshots" / commit


def listing(snapshot: Path) -> list[str] | None:
    """Every file of the commit, cached or not; None if another tool filled the cache."""
    with suppress(ModelError):
        return list(read_json(_listing_path(snapshot)))
    return None


def remember(snapshot: Path, revision: str, sizes: dict[str, int]) -> None:
    """Keeps the next run off the network. The library records neither of these for a download by commit."""
    records = {_listing_path(snapshot): json.dumps(sizes)}
    if revision != snapshot.name:
        records[snapshot.parents[1] / "refs" / revision] = snapshot.name
    with suppress(OSError):  # a read-only cache still serves what it has
        snapshot.mkdir(parents=True, exist_ok=True)
        for path, text in records.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                partial.write_text(text)


def check_space(snapshot: Path, repo: str, needed: int) -> None:
    free = shutil.disk_usage(next(path for path in snapshot.parents if path.exists())).free
    if needed > free:
        raise CapacityError(
            f"downloading {repo} takes {format_bytes(needed)}, but {constants.HF_HUB_CACHE} has only "
            f"{format_bytes(free)} free; free some space, or set HF_HOME to a folder on a larger disk"
        )


def _listing_path(snapshot: Path) -> Path:
    return snapshot.parents[1] / f"jaxinfer-files-{snapshot.name}.json"
