import itertools
import json
from functools import partial

import pytest

from jaxinfer.backends import dispatch
from jaxinfer.cli import main
from jaxinfer.tools.doctor import checkup, nvidia

_UNUSED_THREADS = itertools.count(101)


@pytest.fixture(autouse=True)
def _small_and_without_a_card(monkeypatch, tmp_path):
    monkeypatch.setattr(checkup, "TIMED_BYTES", {"cpu": 0, "xla": 0})
    monkeypatch.setattr(checkup.limits, "ENOUGH_BYTES", 1)
    monkeypatch.setattr(checkup.limits, "read_rate", lambda arrays, threads: 12.5e9)
    monkeypatch.setattr(nvidia, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(nvidia, "WSL_PROGRAMS", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


@pytest.fixture
def doctor(capsys):
    """The command's status, its output (parsed, with --json) and its errors."""

    def run(*flags):
        status = main(["doctor", *map(str, flags)])
        out, err = capsys.readouterr()
        return status, json.loads(out, parse_constant=pytest.fail) if "--json" in flags and out else out, err

    return run


@pytest.fixture
def plant(monkeypatch):
    """Wraps ops of the CPU kernels as `wrapper(op, *arguments)`, and returns the flags that choose the result.

    An unusual thread count names the faulty back end, so that no program compiled for a sound one is reused.
    """

    def wrapped(wrapper, op, *arguments, **options):
        return wrapper(partial(op, **options), *arguments)

    def install(**wrappers):
        sound, lookup = dispatch.choose_backend("cpu", 1).kernels, dispatch._kernels
        ops = {name: partial(wrapped, wrappers[name], getattr(sound, name)) for name in wrappers}
        marked = dispatch.Backend("cpu", next(_UNUSED_THREADS))
        monkeypatch.setattr(dispatch, "_kernels", lambda b: sound._replace(**ops) if b == marked else lookup(b))
        return "--backend", "cpu", "--threads", marked.threads

    return install
