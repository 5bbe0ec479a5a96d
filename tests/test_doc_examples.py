"""The manual's Python examples run, in order, on a tiny model."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
MODEL = '"HuggingFaceTB/SmolLM2-135M-Instruct"'


@pytest.mark.parametrize("page", ["python.md", "jax.md"])
def test_examples_run(page, tiny_folder, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert MODEL in examples[0]
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples).replace(MODEL, repr(str(tiny_folder))), {})
