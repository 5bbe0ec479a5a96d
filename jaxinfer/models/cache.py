"""The cache of the functional layer: a fixed run of pages for each row."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxinfer.cache.pool import PagePool, State
from jaxinfer.cache.ragged import RaggedBatch


class Cache(struct.PyTreeNode):
    """Keys and values for B sequences of up to `context` tokens. Donate it to have it updated in place."""

    pool: PagePool  # the first pool, and in most models the only one
    lengths: jax.Array  # int32 [B]: tokens held
    overflowed: jax.Array  # bool [B]: a call brought more tokens than there was room for
    context: int = struct.field(pytree_node=False)
    rest: State = State(())  # any further pools, and the rows

    @property
    def state(self) -> State:
        return self.rest.replace(pools=(self.pool, *self.rest.pools))

    def with_state(self, state: State) -> "Cache":
        return self.replace(pool=state.pools[0], rest=state.replace(pools=state.pools[1:]))

    def batch(self, counts: jax.Array) -> RaggedBatch:
        """The layout of `counts` [B] new tokens per row."""
        rows = len(self.lengths)
        return RaggedBatch(
            starts=jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0)),
            past=self.lengths,
            pages=jnp.arange(self.pool.pages, dtype=jnp.int32).reshape(-1, rows).T,
            tails=jnp.arange(rows, dtype=jnp.int32),
        )
