"""Finding a model on the Hugging Face hub: from the cache if it is all there, else fetching only what it needs."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxinfer.errors import InputError, JaxinferError, ModelError
from jaxinfer.sources import hub_cache, hub_client, layout, local
from jaxinfer.sources.gguf_header import parse_header
from jaxinfer.sources.source import Source


def from_hub(
    name: str, repo: str, choice: str | None, revision: str | None, weights: bool, progress: bool | None
) -> Source:
    revision = "main" if revision is None else revision
    if not isinstance(revision, str) or not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
        raise InputError(f"revision={revision!r} is not a branch, tag or commit")
    folder = hub_cache.find_snapshot(repo, revision)
    if folder is None or not (names := _cached_files(folder, repo, choice, weights)):
        commit, sizes = hub_client.list_files(repo, revision)
        folder = hub_cache.snapshot_of(repo, commit)

        def fetch(wanted: Sequence[str], progress: bool | None) -> None:
            missing = [file for file in wanted if not (folder / file).exists()]
            hub_cache.check_space(folder, repo, sum(sizes[file] for file in missing))
            for file in missing:
                hub_client.download(repo, commit, file, progress)

        if not _is_gguf(sizes, choice):
            fetch(_small_files(sizes), False)  # the index among them names the shards
        names = _needed_files(folder, sizes, choice, weights, repo)
        if unlisted := [file for file in names if file not in sizes]:
            raise ModelError(f"a shard is missing from {repo}: {unlisted[0]}; choose another copy of the model")
        hub_cache.remember(folder, revision, sizes)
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
    files = hub_cache.listing(folder)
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
