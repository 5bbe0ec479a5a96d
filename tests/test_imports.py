"""Packages never import each other in a circle, and the host side never loads JAX."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import jaxinfer

PACKAGE = Path(jaxinfer.__file__).parent
HOST_SIDE = ("sources", "text", "grammar", "scheduling")


def imports():
    """Every (importer, imported) in the package, as lists of dotted parts. Imports inside functions count."""
    for path in sorted(PACKAGE.rglob("*.py")):
        importer = list(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((importer, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((importer, [*node.module.split("."), alias.name]) for alias in node.names)


def test_packages_form_no_cycle():
    needs = defaultdict(set)
    for importer, imported in imports():
        # An import links the two siblings at which the paths part: `text.chat` and `text.reply`, or `text` and `cpu`.
        for depth, (ours, theirs) in enumerate(zip(importer, imported, strict=False), start=1):
            if ours != theirs:
                needs[".".join(importer[:depth])].add(".".join(imported[:depth]))
                break
    assert "jaxinfer.backends" in needs["jaxinfer.ops"]
    TopologicalSorter(needs).prepare()  # raises an error that lists the cycle


def test_the_host_side_never_imports_jax():
    needs = defaultdict(set)
    for importer, imported in imports():
        # Importing a module runs its packages too. The top one imports lazily, which the next test checks.
        needs[".".join(importer).removesuffix(".__init__")].update(
            ".".join(imported[:end]) for end in range(1 + (imported[0] == "jaxinfer"), len(imported) + 1)
        )
    assert "jax" in needs["jaxinfer.runtime.programs"]
    for package in HOST_SIDE:
        reached = {name for name in needs if name.split(".")[1:2] == [package]}
        assert reached
        while more := set().union(*(needs[name] for name in reached)) - reached:
            reached |= more
        assert not reached & {"jax", "flax"}, f"{package} reaches JAX through one of {sorted(reached)}"


def test_the_package_its_tokenizer_and_help_load_no_jax(tiny_folder):
    program = f"""
import sys, jaxinfer, jaxinfer.cli, jaxinfer.engine.requests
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
