"""huggingface_hub's cache, which other tools share. A snapshot is the folder of one commit, and has its name."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from jaxinfer.errors import CapacityError, ModelError
from jaxinfer.sources.files import format_bytes, read_json
from jaxinfer.sources.saving import replacing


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
