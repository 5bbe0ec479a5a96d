import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jaxinfer import versions
from jaxinfer.errors import JaxinferWarning

ROOT = Path(__file__).parents[1]
RELEASES = {
    "jax": ["0.10.1", "0.10.2", "0.11.0", "0.11.1", "0.11.2", "0.12.0", "0.12.0.1", "0.12.1", "0.12.2", "1.0"],
    "flax": ["0.12.7", "0.12.8", "0.12.9", "0.12.10", "0.12.12", "0.12.13", "1.0"],
}
ENTRIES = """
import sys, jaxinfer, jaxinfer.cli
for entry in ("from jaxinfer import LLM", "jaxinfer.load_model", "jaxinfer.sample", "import jaxinfer.ops"):
    try:
        exec(entry)
    except jaxinfer.UnsupportedError as error:
        print(error)
sys.exit(jaxinfer.cli.main(["doctor"]) + jaxinfer.cli.main(["generate", "model.gguf", "Hello"]))
"""


@pytest.mark.parametrize(
    ("python", "tested"), [("3.11", versions.TESTED_ON_PYTHON_3_11), ("3.13", versions.TESTED_ON_LATER_PYTHONS)]
)
def test_pip_may_choose_only_the_tested_pairs(python, tested):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"])
    allowed = {
        need.name: list(need.specifier.filter(RELEASES[need.name]))
        for need in listed
        if need.name in RELEASES and need.marker.evaluate({"python_version": python})
    }
    assert [(jax, flax) for jax in allowed["jax"] for flax in allowed["flax"]] == tested


def test_a_jaxlib_that_jax_refuses_gets_the_remedy_too(monkeypatch):
    def refuse(name):
        raise RuntimeError("jaxlib version 0.12.2 is newer than and incompatible with jax version 0.12.1")

    monkeypatch.setattr(versions.importlib, "import_module", refuse)
    with pytest.raises(versions.BrokenInstallError, match=r"jaxlib version.*pip install"):
        versions.check_jax_and_flax.__wrapped__()


def test_a_broken_pair_gets_one_line_from_python_and_from_the_command_line(tmp_path):
    (tmp_path / "flax.py").write_text("from jax import a_name_that_is_gone")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    run = subprocess.run([sys.executable, "-c", ENTRIES], cwd=ROOT, env=environment, capture_output=True, text=True)
    (message,) = set(run.stdout.splitlines())
    assert "a_name_that_is_gone" in message and 'run pip install "jax' in message
    assert (run.returncode, run.stdout, run.stderr) == (2, f"{message}\n" * 4, f"error: {message}\n" * 2)


def test_an_untested_pair_that_imports_warns_and_keeps_a_tested_jax(monkeypatch):
    jax, flax = versions.TESTED[0]
    monkeypatch.setattr(versions, "installed", {"jax": jax, "flax": "9.9"}.get)
    with pytest.warns(JaxinferWarning, match=rf'flax 9\.9; .*=={jax}" "flax=={flax}"'):
        versions.check_jax_and_flax.__wrapped__()
