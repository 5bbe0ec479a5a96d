"""Memory for weights and pages, in the form that a back end wants."""

import contextlib
import itertools
import mmap
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.dispatch import Backend, choose_backend
from jaxinfer.backends.widening import find_widening, is_decodable, widen
from jaxinfer.cpu import bindings, library
from jaxinfer.cpu.threads import available_threads
from jaxinfer.errors import InputError, warn_once
from jaxinfer.quant.array import QuantArray, StackedWeight, abstract_array
from jaxinfer.sources.ggml_types import GGML_TYPES_BY_NAME

Tree = TypeVar("Tree")
MAX_READERS = 4  # enough to keep up with a fast disk, and few enough that its reads stay sequential


def default_device(backend: Backend) -> jax.Device:
    return jax.local_devices(backend=backend.platform)[0]


def host_zeros(like: jax.Array) -> np.ndarray:
    """Page-aligned, so that JAX adopts it on a CPU without a copy, and on huge pages where the system has them."""
    size = like.size * like.dtype.itemsize
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    memory = mmap.mmap(-1, size, **private)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, like.dtype).reshape(like.shape)


def fill_bank(
    bank: QuantArray, matrices: Iterable[Iterable[np.ndarray]], backend: Backend, device: jax.Device
) -> QuantArray:
    """Gives an abstract bank its weights. Each matrix comes as chunks of GGUF rows, in whole tiles but for the last."""
    planes = [host_zeros(plane) for plane in bank.planes]

    def fill(index_in_bank: int, chunks: Iterable[np.ndarray]) -> None:
        tile = 0
        for rows in chunks:
            end = tile + -(-len(rows) // bank.tile_rows)
            backend.kernels.repack(bank.format, rows, [plane[index_in_bank, tile:end] for plane in planes])
            tile = end

    with ThreadPoolExecutor(min(available_threads(), MAX_READERS)) as readers:
        list(readers.map(fill, itertools.count(), matrices))
    return bank.replace(planes=tuple(jax.device_put(plane, device, may_alias=True) for plane in planes))


def pack(rows: np.ndarray, format: str, *, backend: str | Backend = "auto") -> StackedWeight:
    """A weight for `matmul` from a GGUF tensor's bytes, uint8 [N, row bytes], in a format such as "Q4_K"."""
    known = {name: kind for name, kind in GGML_TYPES_BY_NAME.items() if is_decodable(kind)}
    kind = known.get(str(format).upper())
    if kind is None:
        raise InputError(f"format={format!r} has no kernel and cannot be decoded; choose one of {', '.join(known)}")
    rows = np.ascontiguousarray(rows)
    if rows.ndim != 2 or rows.dtype != np.uint8 or rows.size == 0 or rows.shape[1] % kind.block_bytes:
        raise InputError(
            f"rows is {rows.dtype} {rows.shape}; {kind.name} needs uint8 [N, a multiple of {kind.block_bytes}]"
        )
    chosen = choose_backend(backend)
    columns = rows.shape[1] // kind.block_bytes * kind.block_values
    if widening := find_widening(kind, columns, chosen.kernels.formats):
        warn_once(
            f"The {chosen.name} back end has no {kind.name} kernel, so it holds the weight as {widening}: "
            f"{widening.target.row_bytes(columns):,} bytes a row instead of {rows.shape[1]:,}"
        )
        rows, kind = widen(rows, kind, chosen.kernels.formats), widening.target
    bank = abstract_array(kind, chosen.kernels.layout, 1, len(rows), columns)
    return StackedWeight((fill_bank(bank, [[rows]], chosen, default_device(chosen)),), ((0,),))


def commits_lazily(platform: str) -> bool:
    """Whether a pool on this platform takes memory only as its pages are written."""
    return platform == "cpu" and library.load() is not None


def pool_zeros(state: Tree, platform: str) -> Tree:
    """`allocate_pool`, for use inside a program."""
    zeros = bindings.untouched_zeros if commits_lazily(platform) else jnp.zeros
    return jax.tree.map(lambda plane: zeros(plane.shape, plane.dtype), state)


def pool_allocator(state: Any, device: jax.Device) -> Any:
    """`allocate_pool` as a jitted function without arguments."""
    shapes = jax.tree.map(lambda plane: jax.ShapeDtypeStruct(plane.shape, plane.dtype), state)
    sharding = jax.sharding.make_single_device_sharding(device)
    return jax.jit(lambda: pool_zeros(shapes, device.platform), out_shardings=sharding)


def allocate_pool(state: Tree, device: jax.Device) -> Tree:
    """Gives an abstract pool or `State` memory, which reads as zeros."""
    return pool_allocator(state, device)()  # type: ignore[no-any-return]
