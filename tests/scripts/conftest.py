import importlib
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def script(monkeypatch):
    """Imports a script by name; scripts import each other from their own folder."""
    for folder in ("", "bench", "check", "examples"):
        monkeypatch.syspath_prepend(SCRIPTS / folder)
    return importlib.import_module
