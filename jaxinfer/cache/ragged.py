"""How the tokens of several sequences share one flat axis."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct


class Segments(NamedTuple):
    """Runs of new tokens that share a sequence and an aligned block of positions. Every field is int32 [U]."""

    sequence: jax.Array
    block: jax.Array  # the run lies in positions block * size up to (block + 1) * size
    begin: jax.Array  # its first position; an unused entry has begin == end
    end: jax.Array
    shift: jax.Array  # position + shift is the index on the token axis


class RaggedBatch(struct.PyTreeNode):
    """S sequences' new tokens, back to back on an axis of T. A sequence may have none; the rest of T is padding.

    Ops skip the padding, and what their results hold there is unspecified.
    """

    starts: jax.Array  # int32 [S + 1]: sequence s owns tokens starts[s] up to starts[s + 1], and starts[0] is 0
    past: jax.Array  # int32 [S]: tokens that it already has in the cache
    pages: jax.Array  # int32 [S, M]: its page table; a negative entry is held elsewhere, and is not read or written
    tails: jax.Array  # int32 [S]: which f16 tail of a quantized pool is its own
    # int32 [S]: its number among the model's adapters, or -1 for none. None: every sequence has the first.
    adapters: jax.Array | None = struct.field(default=None, kw_only=True)

    @property
    def count(self) -> jax.Array:
        """Tokens that are not padding."""
        return self.starts[-1]

    def through(self, window: int | None) -> "RaggedBatch":
        """The batch with the page table of the pools that have this window."""
        return self

    def sequences(self, tokens: int) -> jax.Array:
        """Each token's sequence, int32 [T]. Padding counts as the last sequence's."""
        return (jnp.arange(tokens)[:, None] >= self.starts[1:-1]).sum(-1, dtype=jnp.int32)

    def positions(self, tokens: int) -> jax.Array:
        """Each token's position in its sequence, int32 [T]."""
        return jnp.arange(tokens, dtype=jnp.int32) + (self.past - self.starts[:-1])[self.sequences(tokens)]

    def segments(self, tokens: int, size: int) -> Segments:
        """Cuts every sequence's new tokens at the multiples of `size`, in order."""
        rows = len(self.past)
        lengths = self.starts[1:] - self.starts[:-1]
        ends = self.past + lengths
        counts = jnp.where(lengths > 0, (ends - 1) // size - self.past // size + 1, 0)
        totals = jnp.cumsum(counts, dtype=jnp.int32)
        index = jnp.arange(min(tokens, (tokens + 2 * rows * (size - 1)) // size), dtype=jnp.int32)
        sequence = (index[:, None] >= totals[:-1]).sum(-1, dtype=jnp.int32)
        used = index < totals[-1]
        block = jnp.where(used, index + (self.past // size - totals + counts)[sequence], 0)
        begin = jnp.where(used, jnp.maximum(block * size, self.past[sequence]), 0)
        end = jnp.where(used, jnp.minimum((block + 1) * size, ends[sequence]), 0)
        return Segments(sequence, block, begin, end, (self.starts[:-1] - self.past)[sequence])


class WindowedBatch(RaggedBatch):
    """A batch for a `State` whose windowed pools have page ids of their own."""

    window_pages: jax.Array  # int32 [S, M], negative behind the window

    def through(self, window: int | None) -> RaggedBatch:
        return RaggedBatch(self.starts, self.past, self.pages if window is None else self.window_pages, self.tails)


class ScheduledBatch(RaggedBatch):
    """A batch with what a back end's attention has worked out from it for one step. Do not `replace` its fields."""

    schedule: Any
    known_count: jax.Array  # or every layer would launch a copy to slice it out

    @property
    def count(self) -> jax.Array:
        return self.known_count
