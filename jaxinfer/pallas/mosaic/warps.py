"""What the Mosaic GPU kernels are written in: the registers of a program's 128 threads, and a few instructions.

A value is an array [..., 128] whose last axis is the thread and whose other axes number its registers. Arithmetic is
plain `jnp`, and may broadcast only along leading axes. Comments give the register axes alone. A `word` is an int32 that
holds two f16 numbers, the first in its low half.

A thread's `octet` (0 to 7) and `quarter` (0 to 3) are its place in its warp, as the tensor cores see it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

THREADS = 128
Ref = Any  # a whole array in device memory; `ref[i, j]` reads one number that all threads share
Index = tuple[Any, ...]  # along an array's leading axes; each entry is a scalar, or has a value for each thread


class Warps(ABC):
    """Four warps. `calls` has the real ones, and `warps_interpreter` an imitation. They are `unpack.Instructions`."""

    def __init__(self, thread: jax.Array) -> None:
        self.thread, self.warp, self.octet, self.quarter = thread, thread >> 5, thread >> 2 & 7, thread & 3

    @abstractmethod
    def constants(self, values: np.ndarray) -> jax.Array:
        """Registers that hold the same int32 or float32 numbers in every thread."""

    @abstractmethod
    def take(self, arrays: tuple[jax.Array, ...], index: np.ndarray) -> jax.Array:
        """Registers by their number, counting through all of `arrays`. On a card this costs nothing."""

    @abstractmethod
    def as_halves(self, words: jax.Array) -> jax.Array:
        """Words as f16 [..., 128, 2], on which one instruction does two operations."""

    @abstractmethod
    def as_words(self, halves: jax.Array) -> jax.Array: ...

    @abstractmethod
    def load(self, ref: Ref, index: Index, offset: Any, steps: Any, length: int, mask: Any = None) -> jax.Array:
        """[*steps.shape, length] 32-bit pieces of `ref[index]`, from piece `offset + steps` on; 0 where not `mask`.

        `steps` is a NumPy constant. `length` is 1, 2 or a multiple of 4, and each run is aligned to it, or to 4.
        """

    @abstractmethod
    def store(self, ref: Ref, index: Index, offset: Any, steps: Any, values: jax.Array, mask: Any = True) -> None:
        """Writes one piece for each of `steps`. No kernel may read what it writes."""

    @abstractmethod
    def look_up(self, table: Ref, indices: jax.Array) -> jax.Array:
        """Loads an entry of an int32 vector for each register."""

    @abstractmethod
    def pick_bytes(self, table: Sequence[int], choices: jax.Array) -> jax.Array:
        """`unpack.picked_bytes`."""

    @abstractmethod
    def exchange(self, x: jax.Array, distance: int) -> jax.Array:
        """The values of thread `thread ^ distance`, which is in the same warp."""

    @abstractmethod
    def transpose(self, words: jax.Array) -> jax.Array:
        """Each register of a warp is an 8 x 8 matrix, with the row in `octet` and a pair of columns in `quarter`."""

    @abstractmethod
    def multiply(self, sums: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """Adds the products of words a [R, K] and b [N, K], over K and the quarters, to float32 `sums` [N, R, 2].

        Entry [n, r, c] of a thread takes a[r] from its own octet, and b[n] from octet `2 * quarter + c`. R is even.
        """

    def zeros(self, *shape: int) -> jax.Array:
        return self.constants(np.zeros(shape, np.float32))

    def move(self, rearrange: Callable[..., Any], *arrays: jax.Array) -> jax.Array:
        """Applies a NumPy function that only moves entries about to the register axes."""
        sizes = [array.size // THREADS for array in arrays]
        parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        numbers = (part.reshape(array.shape[:-1]) for part, array in zip(parts, arrays, strict=True))
        return self.take(arrays, np.asarray(rearrange(*numbers)))

    def pick(self, x: jax.Array, index: Any) -> jax.Array:
        return self.move(lambda registers: registers[index], x)

    def interleave(self, *arrays: jax.Array) -> jax.Array:
        """Takes from each array in turn along the last register axis."""
        return self.move(lambda *parts: np.stack(parts, -1).reshape(*parts[0].shape[:-1], -1), *arrays)

    def repeat(self, x: jax.Array, runs: int) -> jax.Array:
        """Repeats each register of x [R, n] until there is one for each of this quarter's share of `runs`."""
        return self.move(lambda x: x.repeat(runs // 4 // x.shape[1], 1), x)

    def mask_and_merge(self, words: jax.Array, mask: int, others: jax.Array | int) -> jax.Array:
        return words & mask | others

    def subtract_from_halves(self, words: jax.Array, number: float) -> jax.Array:
        return self.as_words(self.as_halves(words) - np.float16(number))

    def fold(self, combine: Callable[[Any, Any], Any], tree: Any) -> Any:
        """Reduces the first axis, a power of two, by halves."""

        def picked(index: Any) -> Any:
            return jax.tree.map(lambda x: self.pick(x, index), tree)

        while (half := len(jax.tree.leaves(tree)[0]) // 2) > 0:
            tree = combine(picked(np.s_[:half]), picked(np.s_[half:]))
        return picked(0)


def maximum(a: Any, b: Any) -> jax.Array:
    """`jnp.maximum` of floats becomes an instruction that sm_75 lacks."""
    return jnp.where(a > b, a, b)


def half_bits(x: jax.Array) -> jax.Array:
    """Floats rounded to f16, as the low halves of words."""
    return lax.bitcast_convert_type(x.astype(jnp.float16), jnp.uint16).astype(jnp.int32)


def zip_halves(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Words of both low halves, and of both high halves."""
    return first & 0xFFFF | second << 16, lax.shift_right_logical(first, 16) | second & -0x10000


def pair_places(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of `count` consecutive entries are in the low and the high half of each word, in `pair_order`."""
    low = np.arange(count).reshape(-1, 4)[:, :2].ravel()
    return low, low + 2


def to_words(warps: Warps, x: jax.Array) -> jax.Array:
    """Floats [..., n] as words [..., n / 2] in `pair_order`."""
    low, high = (warps.pick(half_bits(x), np.s_[..., places]) for places in pair_places(x.shape[-2]))
    return low | high << 16
