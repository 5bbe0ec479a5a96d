"""What has been found out about a device, kept between runs: the kernels' verdicts and the tuner's tiles.

Each record's name covers the device, its driver, JAX and the kernels' source, so no record outlives what it describes.
"""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import jax

from jaxinfer.errors import warn_once
from jaxinfer.sources.saving import cache_folder, replacing


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[1]
    folders = ("pallas", "backends", "quant", "cache")
    paths = [path for folder in folders for path in (package / folder).rglob("*.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def describe(device: jax.Device) -> str:
    return f"{device.device_kind} ({' '.join(device.client.platform_version.split())}, JAX {jax.__version__})"


def record_path(*subject: object) -> Path | None:
    root = cache_folder()
    name = hashlib.sha256(repr((_source_digest(), subject)).encode()).hexdigest()[:32]
    return root and root / "kernels" / f"{name}.json"


def read(*subject: object) -> dict[str, Any] | None:
    """None if there is no such record, or it is damaged."""
    path = record_path(*subject)
    try:
        record = path and json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) else None


def write(record: dict[str, Any], *subject: object) -> None:
    path = record_path(*subject)
    if path is None:
        return
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_text(json.dumps(record))
    except OSError:
        warn_once(f"cannot write to {path.parent}, so every start checks the kernels again; set JAXINFER_CACHE_DIR")
