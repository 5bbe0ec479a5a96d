"""How a kernel finds one sequence's tokens and its row of state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.pallas.triton.calls import Ref
from jaxinfer.pallas.triton.pages import read_slot


class Span(NamedTuple):
    first: jax.Array  # on the token axis
    end: jax.Array
    has_past: jax.Array  # otherwise its row counts as zeros
    place: tuple[jax.Array, jax.Array]  # its row, and the slot


class RowBatch(NamedTuple):
    """A kernel's input: the fields of a `RaggedBatch`, and int32 [1] terms that add up to the slot."""

    starts: Ref
    past: Ref
    tails: Ref
    slot: list[Ref]

    @classmethod
    def of(cls, batch: RaggedBatch, slot: Any) -> "RowBatch":
        return cls(batch.starts, batch.past, batch.tails, [term.reshape(1) for term in jax.tree.leaves(slot)])

    def span(self, sequence: jax.Array, tokens: int, rows: Ref) -> Span:
        """Inside a kernel. It stays within the arrays whatever the batch holds: a row outside them gets no tokens."""
        first, end = (jnp.clip(self.starts[sequence + i], 0, tokens) for i in (0, 1))
        row = self.tails[sequence]
        end = jnp.where((row >= 0) & (row < rows.shape[0]), end, first)
        return Span(first, end, self.past[sequence] > 0, (row, read_slot(self.slot, rows)))
