"""What a model keeps about its sequences between steps: pools of pages, and rows of a fixed size."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import struct

from jaxinfer.config import PAGE_TOKENS, CacheFormat, ModelConfig, stored_head_dim
from jaxinfer.layer_spec import PageGeometry


class PagePool(struct.PyTreeNode):
    """Pages of 64 tokens. The axes are P pages, C slots (a layer in a pass), H KV heads and D, the padded head size.

    A page is contiguous over slots and heads, so memory is touched page by page and a page moves as one piece. Keys are
    stored transposed: in keys and values alike, the last axis is the one that a dot product does not sum over.

    A quantized page holds Hadamard-rotated rows as `center + scale * (code - (2**bits - 1) / 2)`, with a range per
    channel for keys and per token for values, and the codes packed as `fields` describes. It is written when its last
    token is. Until then the rows live, unrotated, in the sequence's f16 tail, so a caller that may take tokens back
    must not write past the end of their page. When a sequence's first page is packed, its first four keys and values
    go, unrotated, as f16 [2, 4, D] into the first words of `keys` in the page that heads its table.
    """

    keys: jax.Array  # f16 [P, C, H, D, 64], or int32 [P, C, H, D * bits / 32, 64]
    values: jax.Array  # f16 [P, C, H, 64, D], or int32 [P, C, H, 64 * bits / 32, D]
    key_ranges: jax.Array | None  # f16 [P, C, H, 2, D]: scale, center
    value_ranges: jax.Array | None  # f16 [P, C, H, 2, 64]
    tail_keys: jax.Array | None  # f16 [tails, C, H, D, 64]
    tail_values: jax.Array | None  # f16 [tails, C, H, 64, D]
    format: CacheFormat = struct.field(pytree_node=False)

    @property
    def pages(self) -> int:
        return self.keys.shape[0]

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[2]

    @property
    def head_dim(self) -> int:
        return self.values.shape[-1]

    def page_planes(self) -> dict[str, jax.Array]:
        """The arrays whose first axis is the page, by field."""
        names = ("keys", "values", "key_ranges", "value_ranges")
        return {name: plane for name in names if (plane := getattr(self, name)) is not None}


def abstract_pool(geometry: PageGeometry, slots: int, format: CacheFormat, pages: int, tails: int) -> PagePool:
    """A pool whose arrays are shapes without memory. `tails` is the number of sequences that can run at once."""
    dim = stored_head_dim(geometry.head_dim)

    def plane(count: int, rows: int, columns: int, dtype: type = np.float16) -> jax.Array:
        shape = (count, slots, geometry.kv_heads, rows, columns)
        return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[return-value]

    if not format.quantized:
        return PagePool(plane(pages, dim, PAGE_TOKENS), plane(pages, PAGE_TOKENS, dim), None, None, None, None, format)
    return PagePool(
        keys=plane(pages, dim * format.key_bits // 32, PAGE_TOKENS, np.int32),
        values=plane(pages, PAGE_TOKENS * format.value_bits // 32, dim, np.int32),
        key_ranges=plane(pages, 2, dim),
        value_ranges=plane(pages, 2, PAGE_TOKENS),
        tail_keys=plane(tails, dim, PAGE_TOKENS),
        tail_values=plane(tails, PAGE_TOKENS, dim),
        format=format,
    )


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
