"""Where jaxinfer keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path | None:
    """$JAXINFER_CACHE_DIR, else jaxinfer's folder in the user's cache. An empty value turns the cache off."""
    chosen = os.environ.get("JAXINFER_CACHE_DIR")
    if chosen is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxinfer"
