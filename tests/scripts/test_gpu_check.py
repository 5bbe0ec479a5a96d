"""scripts/gpu_check: its supervisor on jobs that misbehave, its packing, and its sections in the interpreter."""

import io
import re
import subprocess
import sys
import tarfile
import zipfile

import psutil
import pytest

from jaxinfer import InputError
from jaxinfer.backends import first_use
from jaxinfer.backends.first_use import Outcome
from tests.ops.backends import slow

TASKS = """
import os, signal, subprocess, time, warnings
from pathlib import Path
import psutil
from gpu_check.worker import Result, Turn
from jaxinfer.errors import warn_once

def sound(row="sound"):
    print("noise from a library")
    yield Result("kernels", row, "native", "0.25")

def raises():
    yield from sound("before the error")
    raise RuntimeError("no such\\ntile")

def crashes():
    os.kill(os.getpid(), signal.SIGKILL)

def falls_back():
    warn_once("the reference runs in its place")

def hangs(note):
    Path(note).write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
    yield from sound("before the hang")
    time.sleep(600)

def waits_for(note, go):
    Path(note + ".part").write_text(str(os.getpid()))
    os.rename(note + ".part", note)
    while not os.path.exists(go):
        time.sleep(0.01)

def times(note, go):
    while not os.path.exists(note):
        time.sleep(0.01)
    yield Turn()
    while psutil.Process(int(Path(note).read_text())).status() != "stopped":
        time.sleep(0.01)
    Path(go).touch()
    yield Turn(after="build")
    yield Result("speed", "the build has ended", "", str(not psutil.pid_exists(int(Path(note).read_text()))))
"""


@pytest.fixture
def supervise(script, tmp_path, monkeypatch):
    """Runs jobs, each a name and the fields of a `Job`, and returns the report as it stands on disk."""
    (tmp_path / "made_up.py").write_text(TASKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    module = script("gpu_check.supervisor")

    def supervise(jobs, seconds=120, silent_seconds=120):
        report = module.Report(tmp_path / "report.md", "# Title")
        listed = [module.Job(name, f"made_up:{fields.pop('task', name)}", **fields) for name, fields in jobs.items()]
        module.Supervisor(listed, module.Limits(seconds, silent_seconds, 4, 10), report, tmp_path).run()
        return report.path.read_text()

    return supervise


def has_ended(pid):
    try:
        psutil.Process(pid).wait(0.2)
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass
    return True


def test_faults_fail_the_run_and_the_rest_goes_on(supervise, tmp_path):
    jobs = {"raises": {}, "crashes": {}, "falls_back": {}, "orphan": {"task": "sound", "needs": ("crashes",)}}
    report = supervise(jobs | {"sound": {"card_gib": 99}})
    for line in (
        "- raises: FAILED: RuntimeError: no such tile",
        "- crashes: FAILED: crashed: Killed",
        "- falls_back: FAILED: warned: the reference runs in its place",
        "- orphan: FAILED: not run, since it needs crashes",
        "| before the error | 0.25 |",
        "| sound | 0.25 |",
        "; 4 failed",
    ):
        assert line in report
    log = (tmp_path / "report-log.txt").read_text()
    assert "Traceback" in log and "noise from a library" in log


def test_a_job_that_hangs_is_ended_with_its_children(supervise, script, tmp_path, monkeypatch):
    supervisor, note = script("gpu_check.supervisor").Supervisor, tmp_path / "child"
    count = supervisor._end_hung_jobs  # the clock jumps once the job has reached its hang
    monkeypatch.setattr(supervisor, "_end_hung_jobs", lambda self, _: count(self, 999 * len(self.report.results)))
    report = supervise({"hangs": {"arguments": {"note": str(note)}}})
    assert "- hangs: FAILED: hung" in report and "| before the hang | 0.25 |" in report
    assert has_ended(int(note.read_text()))


def test_it_stops_when_time_is_up(supervise, tmp_path):
    files = {"note": str(tmp_path / "pid"), "go": str(tmp_path / "never")}
    report = supervise({"waits_for": {"arguments": files}, "sound": {"needs": ("waits_for",)}}, seconds=0.3)
    assert "- Out of time: FAILED: waits_for, sound." in report
    assert all(has_ended(child.pid) for child in psutil.Process().children() if "made_up" in str(child.as_dict()))


def test_a_timing_pauses_the_builds_and_can_wait_for_one(supervise, tmp_path):
    files = {"note": str(tmp_path / "pid"), "go": str(tmp_path / "go")}
    jobs = {"build": {"task": "waits_for", "arguments": files, "is_build": True}, "times": {"arguments": files}}
    report = supervise(jobs)
    assert "- the build has ended: True" in report and "; 0 failed" in report


def test_a_kernel_that_is_wrong_or_raises_fails_its_own_cell(script, monkeypatch):
    outcomes = {"Q4_0": Outcome(0.5, True), "Q4_K": Outcome(0.5, False), "Q6_K": Outcome(float("nan"), True)}
    monkeypatch.setattr(first_use, "check_matmul", lambda _, format: outcomes[format.name])
    kernels = script("gpu_check.tasks.kernels")
    results = list(kernels.matmuls(kernels.Variant("consumer", True), ["F16", *outcomes]))
    assert [result.passed for result in results] == [False, True, False, False]
    assert results[0].text == "KeyError: 'F16'"


def test_on_a_card_the_jobs_share_its_memory(script, tmp_path):
    cli = script("gpu_check.cli")
    options = cli.parse(["--sections", "usual", "llama.cpp", "--work", str(tmp_path)])
    jobs = {job.name: job for job in cli.JobList(options, 80, 79).jobs()}
    assert all(need in jobs for job in jobs.values() for need in job.needs)
    assert jobs["native-matmul-1"].environment["XLA_CLIENT_MEM_FRACTION"] == "0.01250"
    assert [name for name, job in jobs.items() if job.card_gib > 79] == ["native-memory"]
    for name in ("consumer-plan", "native-memory"):  # they check the share that jaxinfer itself takes
        assert "XLA_CLIENT_MEM_FRACTION" not in jobs[name].environment
    assert all(("DISABLE_MMA_V3" in job.environment) == name.startswith("consumer") for name, job in jobs.items())


def test_without_a_card_it_says_what_to_install(script, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="cuda13"):
        script("gpu_check.cli").main(["--output", str(tmp_path / "report.md")])


def test_trimming_leaves_the_kernels_that_the_model_runs(script):
    trim, folder = script("gpu_check.llama.source").trimmed_file, "ggml/src/ggml-cuda/"
    cases = [
        b"  case GGML_TYPE_%s:\n  mul_mat_vec_q_switch_ncols_dst<T>\n(x);\n  break;\n" % n for n in (b"Q4_K", b"Q4_1")
    ]
    assert trim(f"{folder}mmvq.cu", b"".join(cases)) == cases[0]
    heads = [b"DECL_FATTN_MMA_F16_CASE(%d, %d, 8, 2);\n" % (dim, dim) for dim in (64, 128)]
    instance = f"{folder}template-instances/fattn-mma-f16-instance-ncols1_8-ncols2_2.cu"
    assert (trim(instance, b"".join(heads)), trim(instance, heads[0])) == (heads[1], None)
    assert (trim(f"{folder}sum.cu", b"x"), trim(f"{folder}sumrows.cu", b"x")) == (None, b"x")


def test_a_saved_build_comes_back_from_all_its_parts(script, tmp_path, monkeypatch):
    build, data = script("gpu_check.llama.build"), bytes(range(256))
    monkeypatch.setattr(build, "PART_BYTES", 200)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "driver").write_bytes(data)
    (tmp_path / "bin" / "driver").chmod(0o755)
    parts = build.save(tmp_path, tmp_path)
    build.restore(parts[::-1], tmp_path / "later")
    restored = tmp_path / "later" / "bin" / "driver"
    assert len(parts) > 1 and restored.read_bytes() == data and restored.stat().st_mode & 0o100
    with pytest.raises(InputError, match="every llama-build"):
        build.restore(parts[:-1], tmp_path / "later")


def test_a_bundle_runs_from_its_own_files(script, tmp_path, monkeypatch):
    bundle, sdist, wheel = script("gpu_check.bundle"), tmp_path / "sdist.tar.gz", tmp_path / "gguf.whl"
    with tarfile.open(sdist, "w:gz") as files:
        files.addfile(tarfile.TarInfo("x/vendor/llama.cpp/LICENSE"), io.BytesIO())
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr("gguf/__init__.py", "import sys, gpu_check; sys.exit(gpu_check.__file__)")
        files.writestr("nvidia/cu13/include/nvml.h", "")
    monkeypatch.setattr(bundle, "_wheels", lambda *_: [wheel])
    bundle.make(tmp_path / "check.pyz", tmp_path / "work", sdist, [])
    command = [sys.executable, "check.pyz", "--work", "host"]
    stopped_at = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert stopped_at.strip().endswith("host/unpacked-bundle/scripts/gpu_check/__init__.py")
    assert list((tmp_path / "host/unpacked-bundle/tests/data/golden").glob("*.npz"))


@slow
def test_the_whole_report(script, tmp_path):
    arguments = ["--backend", "interpret", "--variants", "consumer", "--formats", "q4_0", "--caches", "f16"]
    arguments += ["--output", str(tmp_path / "report.md"), "--work", str(tmp_path), "--jobs", "2"]
    failed = script("gpu_check.cli").main([*arguments, "--minutes", "30", "--hang-seconds", "900"])
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert not failed and "no card was used" in report and report.count("\n## ") == 12, report
    for row in r"f16 attention \| 0\.\d+", r"tiny \| the same bits", r"depth-70 \| \d", r"Depth 130 \| \d":
        assert re.search(row, report), report
