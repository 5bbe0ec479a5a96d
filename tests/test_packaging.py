"""The build's exclusions leave the package whole. scripts/check/install.py builds and installs the archives."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_sdist_excludes_only_folders_at_the_top():
    """The patterns are Git's, so one without a leading slash also matches a folder inside the package."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    excluded = settings["tool"]["scikit-build"]["sdist"]["exclude"]
    assert all(pattern.startswith("/") and not pattern.startswith("/jaxinfer") for pattern in excluded)
