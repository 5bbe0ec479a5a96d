"""How many threads the CPU kernels should use."""

import math
import os
from functools import cache
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def container_cores(cgroup: Path = CGROUP) -> float:
    """The container's CPU quota in cores, under cgroup v2 or v1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
            return int(quota) / int(period) if int(quota) > 0 else math.inf
        except (OSError, ValueError):  # no such controller, or a quota of "max"
            continue
    return math.inf


@cache
def available_threads() -> int:
    """One per physical core that this process may use: a core's second thread shares its vector units."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, psutil.cpu_count(logical=False) or allowed, container_cores())))
