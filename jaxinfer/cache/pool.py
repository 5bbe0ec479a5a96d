"""The page pool that holds every sequence's keys and values."""

import jax
import numpy as np
from flax import struct

from jaxinfer.config import PAGE_TOKENS, CacheFormat, stored_head_dim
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
