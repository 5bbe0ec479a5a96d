"""Keeps the engine's compiled programs on disk, through JAX's persistent cache."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxinfer.errors import warn_once
from jaxinfer.paths import cache_folder

_borrowing = threading.RLock()


def _writable_folder() -> Path | None:
    root = cache_folder()
    if root is None:
        return None
    folder = root / "programs"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    warn_once(f"cannot write to {folder}, so every start compiles again; set JAXINFER_CACHE_DIR to a writable folder")
    return None


@contextmanager
def persistent_cache() -> Iterator[None]:
    """Turns the cache on for what compiles inside, and leaves the caller's other programs out of it.

    A cache that the user has set up or turned off in JAX stays as it is.
    """
    with _borrowing:
        is_users = (
            jax.config.values["jax_compilation_cache_dir"] or not jax.config.values["jax_enable_compilation_cache"]
        )
        folder = None if is_users else _writable_folder()
        if folder is None:
            yield
            return
        ours = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.0}
        before = {name: jax.config.values[name] for name in ours}
        try:
            _apply(ours)
            yield
        finally:
            _apply(before)


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads the settings only once
