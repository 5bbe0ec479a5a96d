"""Requests to the Hugging Face hub, with its failures turned into plain errors."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status
from tqdm.auto import tqdm

from jaxinfer.errors import CapacityError, InputError, JaxinferError, ModelError

# Every visit starts with `list_files`, so this bounds the wait on a dead hub whatever HF_HUB_*_TIMEOUT says.
LISTING_TIMEOUT_SECONDS = 10.0
READ_TIMEOUT_SECONDS = 60.0


def list_files(repo: str, revision: str) -> tuple[str, dict[str, int]]:
    """The commit that `revision` names, and the size of each file in it."""
    with _explained(repo, revision):
        named = None if revision == "main" else revision
        info = HfApi().model_info(repo, revision=named, files_metadata=True, timeout=LISTING_TIMEOUT_SECONDS)
        if not info.sha or not info.siblings:
            raise ModelError(f"{constants.ENDPOINT} lists no files for {repo}")
        sizes = {file.rfilename: file.size for file in info.siblings if file.size is not None}
        if len(sizes) < len(info.siblings):  # some mirrors give sizes only in the tree
            tree = HfApi().list_repo_tree(repo, revision=info.sha, recursive=True)
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        return info.sha, sizes


def download(repo: str, commit: str, name: str, progress: bool | None) -> Path:
    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options["disable"] = not (sys.stderr.isatty() if progress is None else progress)
            super().__init__(*args, **options)

    with _explained(repo, commit):
        return Path(hf_hub_download(repo, name, revision=commit, tqdm_class=Bar))


def read_range(repo: str, commit: str, name: str, offset: int, count: int) -> bytes:
    """Some bytes of a file, without fetching the rest even if the server ignores the range."""
    url = hf_hub_url(repo, name, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
    with (
        _explained(repo, commit),
        get_session().stream("GET", url, headers=headers, timeout=READ_TIMEOUT_SECONDS) as response,
    ):
        if response.is_error:
            response.read()
            hf_raise_for_status(response)
        start = 0 if response.status_code == 206 else offset
        data = bytearray()
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= start + count:
                return bytes(data[start : start + count])
    raise ModelError(f"{constants.ENDPOINT} sent only part of {repo}/{name}; try again")


@contextmanager
def _explained(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except JaxinferError:
        raise
    except Exception as error:  # the HTTP library, and so its exceptions, differs between huggingface_hub's versions
        raise _explain(error, repo, revision) from error


def _explain(error: Exception, repo: str, revision: str) -> JaxinferError:
    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    # It tells an expired token from one with too few rights, or from a request that awaits review.
    said = getattr(error, "server_message", None)
    hub_says = f". The hub says: {said!r:.400}" if said else ""
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    match error:
        case errors.HFValidationError():
            return InputError(f"{repo} is neither on disk nor a valid hub id")
        case errors.GatedRepoError():
            return ModelError(
                f"{repo} is gated: accept its terms at {constants.ENDPOINT}/{repo}, then {log_in}{hub_says}"
            )
        case errors.RevisionNotFoundError():
            return ModelError(f"{repo} has no revision {revision!r}")
        case errors.OfflineModeIsEnabled():
            return ModelError(f"{repo} is not on disk or fully cached, and HF_HUB_OFFLINE forbids downloading it")
        case errors.HfHubHTTPError() if status in (401, 403, 404):
            return ModelError(
                f"{repo} is not on disk, and {constants.ENDPOINT} does not offer it (HTTP {status}); "
                f"check the name, and if it is private or gated, {log_in}{hub_says}"
            )
        case errors.HfHubHTTPError():
            return ModelError(
                f"{repo} is not on disk or fully cached, and {constants.ENDPOINT} answers HTTP {status}; "
                f"try again later, or give a local path{hub_says}"
            )
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return CapacityError(f"the disk of {constants.HF_HUB_CACHE} is full; free some space or set HF_HOME")
        case OSError(errno=errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return ModelError(f"cannot write to {constants.HF_HUB_CACHE}: {error.strerror}; set HF_HOME elsewhere")
    reason = next(iter(str(error).strip().splitlines()), "") or type(error).__name__
    return ModelError(
        f"{repo} is not on disk or fully cached, and the hub at {constants.ENDPOINT} cannot be reached "
        f"({reason:.200}); check the connection and HF_ENDPOINT, or give a local path"
    )
