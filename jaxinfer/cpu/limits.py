"""What this processor can do at best, for benchmarks to compare against."""

import ctypes
import time
from collections.abc import Sequence

import numpy as np

from jaxinfer.cpu import library
from jaxinfer.cpu.tuning import Tuning

ENOUGH_BYTES = 1 << 30  # far beyond any cache
# Processors differ in which is fastest, and a limit that the kernels can pass is none.
_WAYS_TO_READ = Tuning(1, 4096), Tuning(2, 4096), Tuning(4, 0), Tuning(4, 2048)
_PEAK_RUNS = 8


def read_rate(arrays: Sequence[np.ndarray], threads: int) -> float:
    """Bytes a second, from the first `ENOUGH_BYTES` of these contiguous arrays."""
    pieces, left = [], ENOUGH_BYTES
    for array in arrays:
        pieces.append((ctypes.c_void_p(array.ctypes.data), ctypes.c_int64(min(array.nbytes, left))))
        left -= min(array.nbytes, left)

    def seconds(way: Tuning) -> float:
        start = time.perf_counter()
        for address, size in pieces:
            library.require().jaxinfer_read_through(address, size, way, threads)
        return time.perf_counter() - start

    return (ENOUGH_BYTES - left) / min(map(seconds, _WAYS_TO_READ))


def multiply_add_rate(threads: int) -> float:
    """8-bit multiply-adds a second, on the kernels' instruction set."""
    multiply_adds = library.require().jaxinfer_multiply_adds
    multiply_adds.restype = ctypes.c_int64

    def rate() -> float:
        start = time.perf_counter()
        return multiply_adds(threads) / (time.perf_counter() - start)

    return max(rate() for _ in range(_PEAK_RUNS))


def shared_seconds() -> float:
    """How long the kernels have spent so far in work that threads share. The rest of a step is serial."""
    read = library.require().jaxinfer_shared_seconds
    read.restype = ctypes.c_double
    return read()
