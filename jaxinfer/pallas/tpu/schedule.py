"""The attention kernel's work as one list, so that a short sequence never waits through a long one's pages.

A run is a sequence's new tokens in one page. A piece is the part of a run in one block of the token axis. A piece
takes one or more turns, each with the next few of its earlier pages.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import Segments
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.pallas.tpu.calls import SMEM_BUDGET, Ref, round_up

TURN_PAGES = 2
_MOST_OWNERS = 1 << 14  # beyond this, turns are dealt several at a time to keep their list short


class Pieces(NamedTuple):
    """A vector for each field, or one piece's scalars."""

    block: Ref  # of the token axis
    run: Ref
    sequence: Ref
    begin: Ref  # the run's positions
    end: Ref
    origin: Ref  # the position that the block's first token would have in this sequence
    first_turn: Ref
    last_turn: Ref
    page_shift: Ref  # turn t starts at page `t * TURN_PAGES + page_shift` of the sequence
    entry_shift: Ref  # likewise in the flat table
    end_page: Ref  # where the pages to read end


class Schedule(NamedTuple):
    slot: Ref  # [1]
    table: Ref  # every page table in turn; -1 for what the pool does not hold
    owners: Ref  # the piece of each deal of turns
    pieces: Pieces


class Bounds(NamedTuple):
    """What is known of a schedule from shapes alone."""

    block_tokens: int
    pieces: int
    deal_bits: int  # a deal is 2 ** deal_bits turns
    deals: int
    fits: bool  # in scalar memory


def bounds(tokens: int, block_tokens: int, runs: int, table_shape: tuple[int, ...]) -> Bounds:
    sequences, entries = table_shape
    pieces, turns = min(tokens, runs + (tokens - 1) // block_tokens), -(-entries // TURN_PAGES)
    deal_bits = ((pieces * turns - 1) // _MOST_OWNERS).bit_length()
    deals = pieces * -(-turns >> deal_bits)
    sizes = 1, sequences * entries, deals, *[pieces] * len(Pieces._fields)
    return Bounds(block_tokens, pieces, deal_bits, deals, 4 * sum(round_up(n, 1024) for n in sizes) <= SMEM_BUDGET)


def _owners(counts: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Lays `counts` of things end to end: whose each of the first `size` is, and where each count starts."""
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    return (jnp.arange(size, dtype=jnp.int32)[:, None] >= ends[:-1]).sum(-1, dtype=jnp.int32), ends - counts


def schedule(
    runs: Segments, table: jax.Array, pool: PagePool, slot: jax.Array, window: int | None, bounds: Bounds
) -> tuple[Schedule, jax.Array]:
    """The tables, and the number of turns, which is at least one."""
    size, skipped = bounds.block_tokens, pool.format.sink_pages
    first_block, last_block = (runs.begin + runs.shift) // size, (runs.end - 1 + runs.shift) // size
    blocks = jnp.where(runs.end > runs.begin, last_block - first_block + 1, 0)
    run, starts = _owners(blocks, bounds.pieces)
    index = jnp.arange(bounds.pieces, dtype=jnp.int32)
    used = index < blocks.sum()
    block = jnp.where(used, (first_block - starts)[run] + index, 0)
    sequence, begin, origin = runs.sequence[run], runs.begin[run], block * size - runs.shift[run]

    # A table of host pages is mostly empty, so only the span that the pool holds takes turns.
    table = jnp.where((table >= 0) & (table < pool.pages), table, -1).astype(jnp.int32)
    pages = jnp.arange(table.shape[1], dtype=jnp.int32) - skipped
    held = (table >= 0) & (pages >= 0)
    first_page = jnp.where(held, pages, table.shape[1]).min(-1)[sequence]
    end_page = jnp.minimum(jnp.where(held, pages + 1, 0).max(-1)[sequence], runs.block[run])
    if window is not None:
        first_page = jnp.maximum(first_page, (jnp.maximum(begin, origin) - window + 1) // PAGE_TOKENS)
    deals = jnp.maximum(-((first_page - end_page) // (TURN_PAGES << bounds.deal_bits)), 1) * (used | (index == 0))
    owners, first_deal = _owners(deals, bounds.deals)
    first_turn, turns = first_deal << bounds.deal_bits, deals << bounds.deal_bits
    page_shift = first_page - first_turn * TURN_PAGES
    entry_shift = page_shift + sequence * table.shape[1] + skipped
    places = block, run, sequence, begin, runs.end[run], origin
    pieces = Pieces(*places, first_turn, first_turn + turns - 1, page_shift, entry_shift, end_page)
    slot = jnp.clip(slot, 0, pool.keys.shape[1] - 1).reshape(1)
    return Schedule(slot, table.reshape(-1), owners, pieces), turns.sum(dtype=jnp.int32)
