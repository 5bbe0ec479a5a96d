"""Timing a compiled program."""

import time
from collections.abc import Callable
from typing import Any

import jax


def best_seconds(call: Callable[[], Any], rounds: int = 5) -> float:
    """The shortest of several runs, after one that compiles."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times[1:])
