"""Installs the committed tree as a user would, and runs a batch job on the fast kernels from each install.

    python scripts/check/install.py [--pythons python3.11 python3.12 python3.13] [--sources wheel sdist git]

Every install gets a fresh environment outside the checkout. One wheel serves all interpreters; the sdist and the git
URL are built again by each. It needs git and uv, and uses ccache if it finds it.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODEL = "tests/data/converted/version-1.gguf"
SOURCES = ["wheel", "sdist", "git"]
NOT_IN_SDIST = (".ci/", "tests/", "tools/")
MAX_ARCHIVE_BYTES = 2 << 20
LIBRARY = "jaxinfer/cpu/libjaxinfer.so"
ROWS = "id,text\na,The sea\nb,Two rivers\nc,A hill\n"


def run(*command: str | Path, cwd: Path) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done


def check_archive(path: Path, found: set[str], expected: set[str]) -> None:
    if found != expected:
        sys.exit(f"{path.name} lacks {sorted(expected - found)} and should not hold {sorted(found - expected)}")
    if path.stat().st_size > MAX_ARCHIVE_BYTES:
        sys.exit(f"{path.name} has {path.stat().st_size:,} bytes, over the limit of {MAX_ARCHIVE_BYTES:,}")
    print(f"{path.name}: {len(found)} files, {path.stat().st_size / 1024:,.0f} KiB", flush=True)


def build(clone: Path, work: Path) -> dict[str, str]:
    """What to install for each source, once the archives are known to hold the right files and no others."""
    run("uv", "build", "--python", sys.executable, "--out-dir", work / "dist", clone, cwd=work)
    (sdist,), (wheel,) = work.glob("dist/*.tar.gz"), work.glob("dist/*.whl")
    tracked = set(run("git", "ls-files", cwd=clone).stdout.splitlines())
    with tarfile.open(sdist) as archive:
        found = {member.name.partition("/")[2] for member in archive if member.isfile()}
    check_archive(sdist, found, {name for name in tracked if not name.startswith(NOT_IN_SDIST)} | {"PKG-INFO"})
    with zipfile.ZipFile(wheel) as zipped:
        found = {re.sub(r"^[^/]*\.dist-info/", "", name) for name in zipped.namelist() if not name.endswith("/")}
    package = {name for name in tracked if name.startswith("jaxinfer/") and not name.startswith("jaxinfer/cpu/src/")}
    about = {"METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE"}
    check_archive(wheel, found, package | about | {LIBRARY, "jaxinfer/py.typed"})
    return {"wheel": str(wheel), "sdist": str(sdist), "git": f"git+{clone.as_uri()}"}


def install_and_run(python: str, requirement: str, model: Path, work: Path) -> tuple[str, list[str]]:
    """What ran the job, and its answers."""
    environment, folder = work / "env", Path(tempfile.mkdtemp(dir=work))
    run("uv", "venv", "--clear", "--no-project", "--python", python, environment, cwd=work)
    run("uv", "cache", "clean", "jaxinfer", cwd=work)  # or one interpreter's build would serve the next
    run("uv", "pip", "install", "--python", environment, requirement, cwd=work)
    (folder / "rows.csv").write_text(ROWS)
    flags = ["--template", "Describe: {text}", "--temperature", "0", "--max-tokens", "12"]
    said = run(environment / "bin/jaxinfer", "batch", model, "rows.csv", "out.jsonl", *flags, cwd=folder).stderr
    kernels = re.search(r" on (cpu \(\w+)", said)
    if not kernels or "warning:" in said:
        sys.exit(f"{requirement} on {python} did not run quietly on the CPU kernels:\n{said}")
    answers = [json.loads(line)["text"] for line in (folder / "out.jsonl").read_text(encoding="utf-8").splitlines()]
    if len(answers) != 3 or not any(answers):
        sys.exit(f"{requirement} on {python} answered {answers}")
    (jax,) = environment.glob("lib/*/site-packages/jax-*.dist-info")
    return f"{jax.parents[1].name}, {jax.stem}, {kernels[1]})", answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pythons", nargs="+", default=["python3.11", "python3.12", "python3.13"])
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    arguments = parser.parse_args()
    if not shutil.which("uv"):
        sys.exit("This script needs uv: pip install uv")
    for name in ("PYTHONPATH", "JAXINFER_CPU_LIBRARY", "VIRTUAL_ENV"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        # The environments take turns at one path, so they can share their compiled Python.
        os.environ |= {"PYTHONPYCACHEPREFIX": str(work / "pyc"), "JAXINFER_CACHE_DIR": "", "JAX_PLATFORMS": "cpu"}
        if shutil.which("ccache"):  # it needs the same relative paths in every build
            os.environ |= {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CCACHE_BASEDIR": "/", "SKBUILD_BUILD_DIR": "build"}
        run("git", "clone", "--quiet", ROOT, work / "clone", cwd=work)
        requirements, first = build(work / "clone", work), None
        for python in arguments.pythons:
            for source in arguments.sources:
                ran, answers = install_and_run(python, requirements[source], work / "clone" / MODEL, work)
                if answers != (first := first or answers):
                    sys.exit(f"{source} on {python} answered {answers}, and the first install {first}")
                print(f"{source}: {ran}", flush=True)


if __name__ == "__main__":
    main()
