"""Imports run one way, and the host side never loads JAX."""

import ast
import subprocess
import sys
from pathlib import Path

import jaxinfer

PACKAGE = Path(jaxinfer.__file__).parent
BASE = ["errors config paths", "versions display forks results sampling_params", "sources"]
HOST = [*BASE, "text", "grammar", "scheduling"]
DEVICE = [*BASE, "sharding", "quant", "pallas cpu", "ops", "models", "loaders", "runtime"]
USES = "conversion quality bench batch harness server targets"
TOP = ["engine", "llm protocol", USES, "doctor", "cli", "__init__ __main__"]
# Where the two sides meet, below the engine.
CROSSINGS = {"runtime": ("scheduling.plan", "grammar")}


def names(layers):
    return {name for layer in layers for name in layer.split()}


def allowed(part):
    for chain in (HOST, DEVICE, [" ".join(HOST + DEVICE), *TOP]):
        for depth, layer in enumerate(chain):
            if part in layer.split():
                return names(chain[:depth]) | {part} | {"errors"}
    raise AssertionError(f"jaxinfer.{part} has no place in the import order")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    wrong = []
    for path in sorted(PACKAGE.rglob("*.py")):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(path):
            root, _, rest = name.partition(".")
            target = rest.split(".")[0]
            if root == "jaxinfer":
                fine = target in allowed(part) or rest.startswith(CROSSINGS.get(part, ()))
                fine &= target not in ("pallas", "cpu") or part in ("ops", target)
            else:
                fine = root not in ("jax", "flax") or part not in names(HOST)
            wrong += [] if fine else [f"{path.relative_to(PACKAGE)} imports {name}"]
    assert not wrong, "\n".join(wrong)


def test_the_package_its_tokenizer_and_help_load_no_jax(tiny_folder):
    program = f"""
import sys, jaxinfer, jaxinfer.cli, jaxinfer.engine.prompts
assert jaxinfer.Tokenizer.load({str(tiny_folder)!r}).encode("hi") == [104, 105]
jaxinfer.SamplingParams(seed=1)
assert jaxinfer.cli.main(["--help"]) == 0
assert "jax" not in sys.modules
for name in jaxinfer.__all__:
    getattr(jaxinfer, name)
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=PACKAGE.parent, stdout=subprocess.DEVNULL)
