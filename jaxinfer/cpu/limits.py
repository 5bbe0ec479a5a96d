"""What this processor can do at best, for benchmarks to compare against."""

import ctypes
import time
from collections.abc import Callable

import numpy as np

from jaxinfer.cpu import library

RUNS = 4


def _best_rate(work: Callable[[], int]) -> float:
    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    return max(rate() for _ in range(RUNS))


def measure(threads: int) -> tuple[float, float]:
    """Bytes read from memory per second, and 8-bit multiply-adds per second, on the kernels' instruction set."""
    kernels = library.require()
    kernels.jaxinfer_multiply_adds.restype = ctypes.c_int64
    memory = np.ones(1 << 30, np.uint8)  # far beyond any cache; NumPy asks for huge pages, as the weights do

    def read() -> int:
        kernels.jaxinfer_read_through(ctypes.c_void_p(memory.ctypes.data), ctypes.c_int64(memory.size), threads)
        return memory.size

    return _best_rate(read), _best_rate(lambda: kernels.jaxinfer_multiply_adds(threads))
