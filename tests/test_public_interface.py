"""Programs written against a release keep working. `tests/public_interface.py` makes the lists."""

import json
from pathlib import Path

import pytest

import jaxinfer
from tests import public_interface

LISTS = {
    path.stem: json.loads(path.read_text(encoding="utf-8"))
    for path in sorted((Path(__file__).parent / "data/interface").glob("*.json"))
}
each_list = pytest.mark.parametrize("pinned", LISTS.values(), ids=LISTS)


def accepts_the_same_calls(old, new):
    """Old parameters keep their positions, names and defaults, and a new one is optional. One may gain a default."""
    new = [name if (name := each.partition("=")[0]) in old else each for each in new]
    positional = old[: old.index("*")]
    optional = all("=" in added or added.startswith("*") for added in set(new) - set(old))
    return new[: len(positional)] == positional and set(old) <= set(new) and optional


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("a b=1 * c=2 d=3", True),
        ("a b=1 c=2 *", True),
        ("a=0 b=1 * c=2", True),
        ("a b * c=2", False),
        ("a b=1 *", False),
        ("a b=0 * c=2", False),
        ("a * b=1 c=2", False),
        ("a d=3 b=1 * c=2", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_what_counts_as_compatible(new, compatible):
    assert accepts_the_same_calls(["a", "b=1", "*", "c=2"], new.split()) == compatible


@pytest.fixture(scope="module")
def objects(tiny_llm, tiny_folder):
    return public_interface.public_objects(tiny_llm, tiny_folder)


@each_list
def test_names_and_arguments(pinned, objects):
    broken = []
    for name, expected in pinned["names"].items():
        owner, _, member = name.rpartition(".")
        if name not in objects and (owner not in objects or member not in public_interface.members(objects[owner])):
            broken.append(f"{name} is gone")
        elif expected is not None:
            thing = objects[name] if name in objects else getattr(objects[owner], member)
            if "*" not in expected:  # an exception and its bases
                found = [base.__name__ for base in thing.__mro__]
                broken += [f"{name} is no longer a {base}" for base in expected if base not in found]
            elif not accepts_the_same_calls(expected, found := public_interface.parameters(thing)):
                broken.append(f"{name} took {expected} and takes {found}")
    assert not broken, "\n".join(broken)


@each_list
def test_flags_and_routes(pinned, tiny_llm):
    flags = public_interface.flags()
    assert {flag: flags.get(flag) for flag in pinned["flags"]} == pinned["flags"]
    commands = {flag.split()[0] for flag in LISTS["0.1.0"]["flags"]}
    added = [flag for flag in flags if flag.split()[0] in commands and flag not in LISTS["0.1.0"]["flags"]]
    assert not [flag for flag in added if flags[flag].endswith("required")]
    assert set(pinned["routes"]) <= set(public_interface.routes(tiny_llm))


def test_every_export_flag_and_route_is_pinned(tiny_llm):
    """An addition goes into unreleased.json, which makes it a deliberate one."""
    offered = {
        "names": {*jaxinfer.__all__, *(f"ops.{name}" for name in jaxinfer.ops.__all__)} - {"ops"},
        "flags": set(public_interface.flags()),
        "routes": set(public_interface.routes(tiny_llm)),
    }
    for kind, names in offered.items():
        assert not names - {name for pinned in LISTS.values() for name in pinned[kind]}
