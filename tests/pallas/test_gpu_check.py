"""scripts/gpu_check.py, in the interpreter."""

import re

import pytest

from jaxinfer.ops import gpu, gpu_checks
from tests.ops.backends import slow
from tests.scripts.conftest import script

__all__ = ["script"]


@pytest.fixture
def run(script, tmp_path):
    def run(*arguments):
        path = tmp_path / "report.md"
        small = ["--backend", "interpret", "--formats", "q4_0", "--caches", "f16", "--output", str(path)]
        return script("gpu_check").main([*small, *arguments]), path.read_text(encoding="utf-8")

    return run


@slow
def test_the_whole_report(run):
    failed, report = run()
    assert not failed and report.count("\n## ") == 5 and "Out of time" not in report
    for row in r"f16 attention \| 0\.\d+ \| ok \| ok", r"130 \| ok", r"depth-70 \| \d", r"f16 \| 130 \| \d":
        assert re.search(row, report), report


def test_faults_fail_the_run_and_the_rest_goes_on(run, monkeypatch):
    monkeypatch.setattr(gpu_checks, "check_matmul", lambda *_: gpu_checks.Outcome(0.5, False))
    monkeypatch.setattr(gpu_checks, "check_attention", lambda *_: 1 / 0)
    failed, report = run("--sections", "kernels", "matmul")
    assert failed and "no card was used" in report
    assert "| 0.50 | ok | FAILED |" in report and "FAILED: 'division by zero'" in report
    assert re.search(r"Q4_0 \| 1 \| \d.*% of a plain read", report)


def test_it_stops_when_time_is_up(run):
    failed, report = run("--minutes", "0")
    assert failed and report.count("Out of time") == 5


def test_without_a_card_it_says_what_to_install(run, monkeypatch):
    monkeypatch.setattr(gpu, "_card", lambda: None)
    with pytest.raises(SystemExit, match="cuda13"):
        run("--backend", "gpu")
