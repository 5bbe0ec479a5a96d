"""The cache of the functional layer: a fixed run of pages for each row."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch


class Cache(struct.PyTreeNode):
    """Keys and values for B sequences of up to `context` tokens. Donate it to have it updated in place."""

    pool: PagePool
    lengths: jax.Array  # int32 [B]: tokens held
    overflowed: jax.Array  # bool [B]: a call brought more tokens than there was room for
    context: int = struct.field(pytree_node=False)

    def batch(self, counts: jax.Array) -> RaggedBatch:
        """The layout of `counts` [B] new tokens per row."""
        rows = len(self.lengths)
        return RaggedBatch(
            starts=jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0)),
            past=self.lengths,
            pages=jnp.arange(self.pool.pages, dtype=jnp.int32).reshape(-1, rows).T,
            tails=jnp.arange(rows, dtype=jnp.int32),
        )
