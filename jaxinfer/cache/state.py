"""All that a model keeps about its sequences between steps."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct

from jaxinfer.cache.pool import PagePool, abstract_pool
from jaxinfer.config import CacheFormat, ModelConfig


class State(struct.PyTreeNode):
    """In the order of the config's `pools` and `rows`. A page id names one page in every pool."""

    pools: tuple[PagePool, ...]
    rows: tuple[jax.Array, ...] = ()  # each float32 [sequences, slots, ...], indexed by a batch's `tails`

    def with_pool(self, number: int, pool: PagePool) -> "State":
        return self.replace(pools=(*self.pools[:number], pool, *self.pools[number + 1 :]))

    def with_rows(self, number: int, rows: jax.Array) -> "State":
        return self.replace(rows=(*self.rows[:number], rows, *self.rows[number + 1 :]))

    def page_planes(self) -> list[jax.Array]:
        """The arrays whose first axis is the page."""
        return [plane for pool in self.pools for plane in pool.page_planes().values()]

    def map_page_planes(self, change: Callable[[jax.Array, Any], jax.Array], arguments: list[Any]) -> "State":
        """Replaces each of `page_planes` by `change(plane, its argument)`."""
        remaining = iter(arguments)

        def changed(pool: PagePool) -> PagePool:
            return pool.replace(**{name: change(plane, next(remaining)) for name, plane in pool.page_planes().items()})

        return self.replace(pools=tuple(map(changed, self.pools)))


def abstract_state(config: ModelConfig, format: CacheFormat, pages: int, sequences: int) -> State:
    """State whose arrays are shapes without memory, for that many sequences running at once."""
    pools = (abstract_pool(geometry, slots, format, pages, sequences) for geometry, slots in config.pools.items())
    rows = (jax.ShapeDtypeStruct((sequences, slots, *row.shape), np.float32) for row, slots in config.rows.items())
    return State(tuple(pools), tuple(rows))  # type: ignore[arg-type]
