"""The processor's name, a process's peak memory and its start-up time."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from jaxinfer.errors import JaxinferError

START_PROMPT = "Hello"


def cpu_name() -> str:
    """Virtual machines often give the brand alone, so the family, model and vector width follow it."""
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return platform.processor() or platform.machine()
    lines = (line.partition(":") for line in cpuinfo.read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    features = fields.get("flags", fields.get("Features", "")).split()
    details = [f"{key.removeprefix('cpu ')} {fields[key]}" for key in ("cpu family", "model") if key in fields]
    details += [name for name in ("avx512_vnni", "avx_vnni", "avx2", "asimddp") if name in features][:1]
    name = fields.get("model name", platform.machine())
    return f"{name} ({', '.join(details)})" if details else name


def peak_memory_gib() -> float:
    """The most that this process has had resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**30
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def first_line(code: str, environment: Mapping[str, str] = {}) -> tuple[bytes, float]:
    """Runs `code` in a new Python: the first line that it prints, and the seconds to that from before it existed."""
    command = [sys.executable, "-u", "-c", code]
    with tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env={**os.environ, **environment}) as run:
            assert run.stdout is not None
            line = run.stdout.readline()
            seconds = time.perf_counter() - started
            run.stdout.read()
        if run.returncode:
            errors.seek(0)
            raise JaxinferError(f"a measuring process failed:\n{errors.read().decode(errors='replace')[-2000:]}")
    return line, seconds
