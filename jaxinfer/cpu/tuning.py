"""Overrides the table of processors in `src/tuning.cpp`, to measure or test another row of it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from jaxinfer.cpu import library


class Tuning(ctypes.Structure):
    """As in `src/tuning.h`."""

    _fields_ = (("streams", ctypes.c_int32), ("distance", ctypes.c_int32))


@contextmanager
def tuned(streams: int, distance: int) -> Iterator[Tuning]:
    """Applies to every kernel call inside, compiled programs included. Yields the tuning that it replaces."""
    swap, other = library.require().jaxinfer_swap_tuning, Tuning(streams, distance)
    if not swap(ctypes.byref(other)):
        raise ValueError(f"streams={streams} must be 1, 2 or 4, and distance={distance} at least 0")
    try:
        yield Tuning(other.streams, other.distance)
    finally:
        swap(ctypes.byref(other))
