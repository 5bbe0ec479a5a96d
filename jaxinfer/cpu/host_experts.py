"""Experts in RAM, which a device's compiled step has the CPU kernels compute. See `src/host_experts_ffi.cpp`."""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from functools import cache
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.cpu import bindings, library
from jaxinfer.formulas import ExpertWeights, Gate, Routing

TARGET = "jaxinfer_host_experts"
PLATFORMS = {"cpu": "cpu", "gpu": "CUDA"}  # those that can call it, and XLA's names for them

_lock = threading.RLock()
_shelves: dict[int, list[ExpertWeights]] = {}  # the C++ side has only addresses, so this keeps the arrays


@cache
def _register() -> None:
    bindings.register()
    for platform in PLATFORMS.values():
        handler = getattr(library.require(), f"{TARGET}_{platform.lower()}")
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform=platform)


class Shelf:
    """A number under which compiled programs find some layers' experts, until it is closed or collected."""

    def __init__(self) -> None:
        with _lock:  # the lowest free one, so that a new process finds its programs in the compile cache
            self.number = next(number for number in count() if number not in _shelves)
            _shelves[self.number] = []
        self.close = weakref.finalize(self, _clear, self.number)

    def fill(self, layers: Sequence[ExpertWeights], gate: Gate, threads: int) -> None:
        """Each weight has one layer, in the "cpu" layout."""
        _register()  # a program that comes from disk is never traced
        _shelves[self.number] += layers
        for layer, weights in enumerate(layers):
            banks = [weight.banks[0] for weight in weights]
            library.require().jaxinfer_shelve_experts(
                self.number,
                layer,
                (ctypes.c_int32 * 3)(weights.experts, weights.width, weights.ffn_width),
                int(gate),
                (ctypes.c_int32 * 3)(*(bank.format.ggml_type for bank in banks)),
                _addresses([bank.planes[0] for bank in banks]),
                _addresses([weight.bias for weight in weights]),
                threads,
            )


def _addresses(arrays: Sequence[jax.Array | None]) -> ctypes.Array:
    addresses = [None if array is None else array.block_until_ready().unsafe_buffer_pointer() for array in arrays]
    return (ctypes.c_void_p * len(arrays))(*addresses)


def _clear(number: int) -> None:
    if _shelves[number]:
        library.require().jaxinfer_clear_shelf(number)
    del _shelves[number]


def mix(shelf: int, layer: jax.Array, x: jax.Array, routing: Routing, count: jax.Array) -> jax.Array:
    """`Kernels.experts` with one layer of a shelf, for arrays on the device."""
    _register()
    call = jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct(x.shape, jnp.float32))
    return call(x, *routing, jnp.int32(layer), jnp.int32(count), shelf=np.int32(shelf))
