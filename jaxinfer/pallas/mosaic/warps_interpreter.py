"""`Warps` in plain JAX, for running the Mosaic GPU kernels on any device.

JAX's own interpreter for that lowering cannot run single instructions. Here memory that was never written, and whatever
lies outside an array, reads as NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.pallas.mosaic.warps import THREADS, Index, Ref, Warps
from jaxinfer.pallas.unpack import picked_bytes


class _Output(NamedTuple):
    shape: tuple[int, ...]
    flat: Ref  # with one more entry, which takes the writes that are masked


def _matrices(words: jax.Array) -> jax.Array:
    """[..., 128] to f16 [..., warp, 8, 8]."""
    return lax.bitcast_convert_type(words, jnp.float16).reshape(*words.shape[:-1], 4, 8, 8)


class InterpretedWarps(Warps):
    def constants(self, values: np.ndarray) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(values)[..., None], (*values.shape, THREADS))

    def take(self, arrays: tuple[jax.Array, ...], index: np.ndarray) -> jax.Array:
        # Without the barrier, XLA would compute a register again for each of its uses.
        registers = lax.optimization_barrier(jnp.concatenate([array.reshape(-1, THREADS) for array in arrays]))
        return registers.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def as_halves(self, words: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(words, jnp.float16)

    def as_words(self, halves: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(halves, jnp.int32)

    def load(self, ref: Ref, index: Index, offset: Any, steps: Any, length: int, mask: Any = None) -> jax.Array:
        per_piece = 4 // ref.dtype.itemsize
        pieces = ref.reshape(*ref.shape[: len(index)], -1, per_piece)
        starts = jnp.broadcast_to(offset, THREADS) + np.asarray(steps, np.int32)[..., None, None]
        places = jnp.where(starts % min(length, 4) == 0, starts + np.arange(length, dtype=np.int32)[:, None], -1)
        poison = -1 if ref.dtype == jnp.int32 else np.nan
        got = pieces.at[(*index, places)].get(mode="fill", fill_value=poison, wrap_negative_indices=False)
        got = got[..., 0] if per_piece == 1 else self.as_words(got)
        return got if mask is None else jnp.where(jnp.broadcast_to(mask, starts[..., 0, :].shape)[..., None, :], got, 0)

    def store(self, ref: Ref, index: Index, offset: Any, steps: Any, values: jax.Array, mask: Any = True) -> None:
        start = sum(at * math.prod(ref.shape[axis + 1 :]) for axis, at in enumerate(index)) + offset
        places = jnp.broadcast_to(start + np.asarray(steps, np.int32)[..., None], values.shape)
        ref.flat[jnp.where(mask, places, math.prod(ref.shape))] = values

    def look_up(self, table: Ref, indices: jax.Array) -> jax.Array:
        return table.at[indices].get(mode="fill", fill_value=-1, wrap_negative_indices=False)

    def pick_bytes(self, table: Sequence[int], choices: jax.Array) -> jax.Array:
        return picked_bytes(table, choices)

    def exchange(self, x: jax.Array, distance: int) -> jax.Array:
        return lax.optimization_barrier(x).reshape(*x.shape[:-1], -1, 2, distance)[..., ::-1, :].reshape(x.shape)

    def transpose(self, words: jax.Array) -> jax.Array:
        return self.as_words(_matrices(words).swapaxes(-1, -2).reshape(*words.shape, 2))

    def multiply(self, sums: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        # One product for each entry of b, since the order of a CPU's sum would depend on their number.
        left, right = (_matrices(x).astype(jnp.float32) for x in lax.optimization_barrier((a, b)))
        products = lax.map(lambda one: jnp.einsum("rkwic,kwjc->rwij", left, one, precision="highest"), right)
        return sums + lax.optimization_barrier(products).reshape(*sums.shape[:2], THREADS, 2).swapaxes(2, 3)


def launch(name: str, kernel: Callable[..., None], grid: tuple[int, ...], inputs: Any, outputs: Any) -> Any:
    """`mosaic.launch`, one program after the other."""
    inputs, (shapes, tree) = jax.tree.map(jnp.asarray, inputs), jax.tree.flatten(outputs)

    def run_all(flats: list[Ref]) -> None:
        results = jax.tree.unflatten(
            tree, [_Output(like.shape, flat) for like, flat in zip(shapes, flats, strict=True)]
        )

        def run(number: jax.Array, _: None) -> None:
            program = tuple(lax.rem(lax.div(number, math.prod(grid[:axis])), size) for axis, size in enumerate(grid))
            kernel(InterpretedWarps(lax.iota(jnp.int32, THREADS)), program, inputs, results)

        lax.fori_loop(0, math.prod(grid), run, None)

    with jax.enable_x64(False), jax.named_scope(name):
        unwritten = [lax.bitcast_convert_type(jnp.full(like.size + 1, -1), like.dtype) for like in shapes]
        flats = pl.run_state(run_all)(unwritten)
    return jax.tree.unflatten(tree, [flat[:-1].reshape(like.shape) for like, flat in zip(shapes, flats, strict=True)])
