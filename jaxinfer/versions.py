"""The versions of jax and flax that are tested together, and the message for a pair that is not."""

import importlib
import sys
from functools import cache
from importlib import metadata

from jaxinfer.errors import UnsupportedError, warn_once

# (jax, flax), oldest first. pyproject.toml allows exactly these, and `scripts/check_matrix.sh versions` tests them.
TESTED_ON_PYTHON_3_11 = [("0.10.2", "0.12.8")]
TESTED_ON_LATER_PYTHONS = [("0.11.2", "0.12.12"), ("0.12.1", "0.12.12")]
TESTED = TESTED_ON_PYTHON_3_11 if sys.version_info < (3, 12) else TESTED_ON_LATER_PYTHONS
_MISSING = "(missing)"


class BrokenInstallError(UnsupportedError, ImportError):
    """jax or flax cannot be imported."""


def installed(package: str, otherwise: str = _MISSING) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return otherwise


def _remedy(jax: str) -> str:
    """Keeps a tested jax, since an accelerator's plugin has to match it."""
    jax, flax = next((pair for pair in TESTED if pair[0] == jax), TESTED[-1])
    extras = [f"[{cuda}]" for cuda in ("cuda13", "cuda12") if installed(f"jax-{cuda}-plugin") != _MISSING]
    extra = extras[0] if extras else ""
    return f'run pip install "jax{extra}=={jax}" "flax=={flax}"'


@cache
def check_jax_and_flax() -> None:
    """Raises if they cannot be imported together, and warns if they can but are not a tested pair."""
    jax, flax = installed("jax"), installed("flax")
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError, TypeError, RuntimeError) as error:  # a changed private name, or another jaxlib
        cause = " ".join(str(error).split())[:200]
        raise BrokenInstallError(f"jax {jax} and flax {flax} do not work together ({cause}); {_remedy(jax)}") from None
    if (jax, flax) not in TESTED:
        warn_once(f"jaxinfer has not been tested with jax {jax} and flax {flax}; if anything fails, {_remedy(jax)}")
