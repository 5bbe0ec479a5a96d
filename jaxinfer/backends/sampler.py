"""Chooses between the C++ sampler and the one in plain XLA."""

import jax

from jaxinfer.backends.dispatch import Backend
from jaxinfer.cpu import library
from jaxinfer.cpu import sampler as kernel
from jaxinfer.cpu.threads import available_threads

__all__ = ["kernel", "kernel_threads"]


def kernel_threads(backend: Backend | None) -> int | None:
    """The threads for `kernel`, or None if XLA is to sample. Without a back end, the default device decides."""
    if backend is not None:
        return backend.threads if backend.name == "cpu" else None
    return available_threads() if jax.default_backend() == "cpu" and library.load() else None
