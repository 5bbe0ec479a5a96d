"""One repository in huggingface_hub's cache, which other tools share."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from jaxinfer.errors import CapacityError, InputError, ModelError
from jaxinfer.sources.files import format_bytes, read_json, read_text

_COMMIT = re.compile(r"[0-9a-f]{40}")


class RepoCache:
    def __init__(self, repo: str, revision: str) -> None:
        if not isinstance(revision, str) or not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
            raise InputError(f"revision={revision!r} is not a branch, tag or commit")
        self.repo, self.revision = repo, revision
        self.root = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repo.replace('/', '--')}"

    def commit(self) -> str | None:
        """What the revision pointed to when it was last fetched."""
        commit = self.revision
        with suppress(ModelError):
            commit = read_text(self.root / "refs" / self.revision).strip()
        return commit if _COMMIT.fullmatch(commit) else None

    def snapshot(self, commit: str) -> Path:
        if not _COMMIT.fullmatch(commit):
            raise ModelError(f"the hub gives {commit!r:.80} as the commit of {self.repo}, which is not one")
        return self.root / "snapshots" / commit

    def present(self, commit: str) -> list[str]:
        folder = self.snapshot(commit)
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def listing(self, commit: str) -> list[str] | None:
        """Every file of the commit, cached or not; None if another tool filled the cache."""
        with suppress(ModelError):
            return list(read_json(self._listing_path(commit)))
        return None

    def remember(self, commit: str, sizes: dict[str, int]) -> None:
        """Records what the next run needs in order to stay off the network."""
        self.snapshot(commit)
        records = {self._listing_path(commit): json.dumps(sizes)}
        if self.revision != commit:
            records[self.root / "refs" / self.revision] = commit
        with suppress(OSError):  # a read-only cache still serves what it has
            self.snapshot(commit).mkdir(parents=True, exist_ok=True)
            for path, text in records.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = self.root / f"jaxinfer-{os.getpid()}.partial"
                partial.write_text(text)
                partial.replace(path)

    def check_space(self, needed: int) -> None:
        folder = next(path for path in (self.root, *self.root.absolute().parents) if path.exists())
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise CapacityError(
                f"downloading {self.repo} takes {format_bytes(needed)}, but {constants.HF_HUB_CACHE} has only "
                f"{format_bytes(free)} free; free some space, or set HF_HOME to a folder on a larger disk"
            )

    def _listing_path(self, commit: str) -> Path:
        return self.root / f"jaxinfer-files-{commit}.json"
