"""How a kernel finds its share of a ragged batch. Doing it here saves XLA several launches in every layer."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.config import PAGE_TOKENS
from jaxinfer.pallas.triton import Ref, load, power_of_two


class Batch(Protocol):
    """`ops.ragged.RaggedBatch`, of arrays or of refs."""

    @property
    def starts(self) -> Ref: ...
    @property
    def past(self) -> Ref: ...
    @property
    def pages(self) -> Ref: ...
    @property
    def tails(self) -> Ref: ...


class Piece(NamedTuple):
    """Some rows of one sequence's new tokens, all in one page. Row r is head `r % group` of position `r // group`."""

    used: jax.Array
    sequence: jax.Array
    first_row: jax.Array
    page: jax.Array  # position // 64
    begin: jax.Array  # the new positions in that page are from here
    end: jax.Array  # up to here
    shift: jax.Array  # position + shift is the index on the token axis
    is_last: jax.Array  # no later page of the sequence has new tokens


def most_pieces(tokens: int, sequences: int, group: int, rows: int) -> int:
    return min(tokens * -(-group // rows), tokens * group // rows + 2 * sequences)


def find_piece(batch: Batch, index: jax.Array, tokens: int, group: int = 1, rows: int = PAGE_TOKENS) -> Piece:
    """Cuts the rows of each sequence at its page edges, and then into pieces of `rows`, a divisor of 64."""
    count = batch.past.shape[0]
    sequences = lax.iota(jnp.int32, power_of_two(count))
    starts, stops = (load(batch.starts, (sequences + i,), sequences < count) for i in range(2))
    pasts = load(batch.past, (sequences,), sequences < count)
    lengths = jnp.maximum(jnp.minimum(stops, tokens) - starts, 0)

    def cut(past: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The tokens that fall into the first page, and their pieces."""
        head = jnp.minimum(length, PAGE_TOKENS - (past & PAGE_TOKENS - 1))
        return head, lax.div(head * group + rows - 1, rows)

    heads, head_pieces = cut(pasts, lengths)
    pieces = head_pieces + lax.div((lengths - heads) * group + rows - 1, rows)
    totals = lax.cumsum(pieces)
    is_mine = (totals - pieces <= index) & (index < totals)
    sequence, start, past, length, local = (
        jnp.where(is_mine, values, 0).sum() for values in (sequences, starts, pasts, lengths, index - totals + pieces)
    )
    head, early = cut(past, length)
    first_row = jnp.where(local < early, past * group + local * rows, (past + head) * group + (local - early) * rows)
    page = lax.div(first_row, group * PAGE_TOKENS)
    begin, end = jnp.maximum(past, page * PAGE_TOKENS), jnp.minimum(past + length, (page + 1) * PAGE_TOKENS)
    return Piece(length > 0, sequence, first_row, page, begin, end, start - past, end == past + length)


def page_id(batch: Batch, sequence: jax.Array, entry: jax.Array, pages: int) -> tuple[jax.Array, jax.Array]:
    """One entry of a page table, made safe to use, and whether a pool of `pages` pages holds it."""
    entries = batch.pages.shape[1]
    index = batch.pages[sequence, jnp.minimum(entry, entries - 1)]
    return jnp.clip(index, 0, pages - 1), (index >= 0) & (index < pages) & (entry < entries)
