"""What a model keeps about its sequences between steps: pools of pages, and rows of a fixed size."""

from collections.abc import Callable
from enum import Enum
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


class Unit(Enum):
    """What an id on the first axis of a `State`'s arrays names."""

    PAGE = "page"
    WINDOW_PAGE = "window_page"
    ROW = "row"


class State(struct.PyTreeNode):
    """In the order of the config's `pools` and `rows`.

    A page id names one page in every pool, but for the `window_pools`, which share ids of their own.
    """

    pools: tuple[PagePool, ...]
    rows: tuple[jax.Array, ...] = ()  # each float32 [sequences, slots, ...], indexed by a batch's `tails`
    window_pools: tuple[int, ...] = struct.field(pytree_node=False, default=())  # their numbers
    draft: "State | None" = None  # a trained draft's, under the same page ids and rows

    def with_pool(self, number: int, pool: PagePool) -> "State":
        return self.replace(pools=(*self.pools[:number], pool, *self.pools[number + 1 :]))

    def with_rows(self, number: int, rows: jax.Array) -> "State":
        return self.replace(rows=(*self.rows[:number], rows, *self.rows[number + 1 :]))

    def pools_of(self, unit: Unit) -> dict[int, PagePool]:
        """By number."""
        pools = enumerate(self.pools)
        return {n: pool for n, pool in pools if unit is (Unit.WINDOW_PAGE if n in self.window_pools else Unit.PAGE)}

    def planes(self, unit: Unit = Unit.PAGE) -> list[jax.Array]:
        """The arrays whose first axis counts this unit. A draft's come last."""
        own = [plane for pool in self.pools_of(unit).values() for plane in pool.page_planes().values()]
        return [*(self.rows if unit is Unit.ROW else own), *(self.draft.planes(unit) if self.draft else ())]

    def map_planes(self, unit: Unit, change: Callable[[jax.Array, Any], jax.Array], arguments: list[Any]) -> "State":
        """Replaces each of the unit's `planes` by `change(plane, its argument)`."""
        state, remaining = self, iter(arguments)
        if unit is Unit.ROW:
            state = state.replace(rows=tuple(change(rows, next(remaining)) for rows in self.rows))
        for number, pool in self.pools_of(unit).items():
            planes = {name: change(plane, next(remaining)) for name, plane in pool.page_planes().items()}
            state = state.with_pool(number, pool.replace(**planes))
        return state.replace(draft=self.draft.map_planes(unit, change, list(remaining))) if self.draft else state


def freed_pools(config: ModelConfig) -> dict[PageGeometry, int]:
    """The pools whose pages are freed behind their window, with their slots.

    Where every layer has a window none is: those pages are then all that the prefix cache has to go by.
    """
    windowed = {geometry: slots for geometry, slots in config.pools.items() if geometry.window}
    return windowed if len(windowed) < len(config.pools) else {}


def abstract_state(
    config: ModelConfig, format: CacheFormat, pages: int, sequences: int, window_pages: int | None = None
) -> State:
    """State whose arrays are shapes without memory, for that many sequences running at once.

    With `window_pages`, the `freed_pools` have that many pages instead, under ids of their own.
    """
    counts = {} if window_pages is None else dict.fromkeys(freed_pools(config), window_pages)
    pools = (
        abstract_pool(key, slots, format, counts.get(key, pages), sequences) for key, slots in config.pools.items()
    )
    rows = (jax.ShapeDtypeStruct((sequences, slots, *row.shape), np.float32) for row, slots in config.rows.items())
    numbers = tuple(number for number, geometry in enumerate(config.pools) if geometry in counts)
    return State(tuple(pools), tuple(rows), numbers)  # type: ignore[arg-type]
