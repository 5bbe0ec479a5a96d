"""Keeps the engine's compiled programs on disk, through JAX's persistent cache."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable  # only JAX knows which compression it has chosen
from jax.experimental.compilation_cache import compilation_cache

from jaxinfer.errors import warn_once
from jaxinfer.sources.saving import cache_folder

_borrowing = threading.RLock()


def programs_folder() -> Path | None:
    """None if the user has turned the cache off, or has set up JAX's, which then stays as it is."""
    with _borrowing:
        settings = jax.config.values
    root = cache_folder()
    if root is None or settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return None
    folder = root / "programs"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    warn_of_unwritable(folder)
    return None


def warn_of_unwritable(folder: Path) -> None:
    warn_once(f"cannot write to {folder}, so every start compiles again; set JAXINFER_CACHE_DIR to a writable folder")


@contextmanager
def persistent_cache() -> Iterator[None]:
    """Turns the cache on for what compiles inside, and leaves the caller's other programs out of it."""
    with _borrowing:
        folder = programs_folder()
        if folder is None:
            yield
            return
        ours = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.0}
        before = {name: jax.config.values[name] for name in ours}
        _remove_damaged(folder)
        try:
            _apply(ours)
            yield
        finally:
            _apply(before)
            _remove_damaged(folder)


def _remove_damaged(folder: Path) -> None:
    """JAX writes an entry in place and never replaces it, so one that a full disk or a kill cut short would stay.

    Only entries that changed since the last check are read. That time is kept as an empty file's date.
    """
    marker, checked = folder / "checked", 0
    with suppress(OSError):
        checked = marker.stat().st_mtime_ns
    latest = 0
    for entry in folder.glob("*-cache"):
        with suppress(OSError):  # another process has removed it
            changed = entry.stat().st_ctime_ns
            latest = max(latest, changed)
            if changed >= checked and not _is_whole(entry.read_bytes()):
                entry.unlink()
    with suppress(OSError):  # the disk is still full, so the next start checks them again
        marker.touch()
        os.utime(marker, ns=(latest, latest))


def _is_whole(entry: bytes) -> bool:
    try:
        return bool(decompress_executable(entry))
    except Exception:  # each compression library has its own
        return False


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads the settings only once
