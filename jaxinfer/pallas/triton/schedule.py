"""Which program of the attention kernels does what. It is the same in every layer, so XLA works it out once a step.

A context's earlier pages are dealt, two at a time, to a fixed number of lanes. Each lane has its own softmax, and they
merge in order, followed by the exact tokens: the sinks and the query's own page. In decode each lane that has pages is
a task; in prefill one task walks through them all. The bits are the same either way.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.pallas.tiles import DECODE_TOKENS, Tuning
from jaxinfer.pallas.triton.calls import Ref, power_of_two

DEAL = 2  # consecutive pages of a lane
_MOST_SUMS = 8192  # queries times channels in a program's registers


class Run(NamedTuple):
    """One sequence's new tokens in one page."""

    sequence: jax.Array
    page: jax.Array  # position // 64
    begin: jax.Array  # the new positions are from here
    end: jax.Array  # up to here
    shift: jax.Array  # position + shift is the index on the token axis
    open_page: jax.Array  # where the page's earlier rows are, in `pages.open_planes`; -1 if nowhere
    first_page: jax.Array  # the earlier pages that it sees are among those from here
    end_page: jax.Array  # up to here


class Task(NamedTuple):
    """A tile of a run's queries, and a part of their context."""

    run: Run
    first_query: jax.Array  # query i is head `i % group` at position `i // group`
    part: jax.Array


class Token(NamedTuple):
    open_page: jax.Array  # where its key and value are appended; -1 if they are not
    offset: jax.Array  # in that page
    first_part: jax.Array  # the parts that hold its earlier pages are from here, wrapping round
    parts: jax.Array  # and this many


class Schedule(NamedTuple):
    """The first three are int32 tables with a record in each row."""

    tasks: Ref
    whole_pages: Ref  # the runs that complete a page
    tokens: Ref
    counts: Ref  # int32 [3]: the rows in use of each table
    pages: Ref  # the batch's page tables


class Cut(NamedTuple):
    """The fixed sizes of a step's attention."""

    queries: int  # in a tile
    parts: int  # of the earlier pages: the lanes, or 1 in prefill. The exact tokens are one more
    tasks: int  # at most

    @classmethod
    def of(cls, tokens: int, sequences: int, group: int, head_dim: int, tuning: Tuning) -> "Cut":
        wanted = power_of_two(group if tokens <= sequences else tokens * group)
        most = min(tuning.attention_tile(tokens).queries, _MOST_SUMS // power_of_two(head_dim))
        queries, parts = max(min(wanted, most if head_dim <= 128 else most // 2), 8), 1
        if tokens <= DECODE_TOKENS:
            parts = tuning.lanes
        tiles = min(tokens * -(-group // queries), tokens * group // queries + 2 * sequences)
        return cls(queries, parts, tiles * (parts + 1))


def read_run(table: Ref, row: jax.Array) -> Run:
    return Run(*(table[row, field] for field in range(len(Run._fields))))


def read_task(table: Ref, row: jax.Array) -> Task:
    return Task(read_run(table, row), table[row, len(Run._fields)], table[row, len(Run._fields) + 1])


def _table(record: Any) -> jax.Array:
    return jnp.stack(jax.tree.leaves(record), 1).astype(jnp.int32)


def _lay_out(sizes: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Lays ranges of these sizes end to end. For each of `length` places: its range, and its place in that range."""
    places, ends = jnp.arange(length, dtype=jnp.int32), jnp.cumsum(sizes, dtype=jnp.int32)
    owners = (places[:, None] >= ends[:-1]).sum(1, dtype=jnp.int32)
    return owners, places - (ends - sizes)[owners]


def _runs(batch: RaggedBatch, tokens: int, pool: PagePool, window: int | None) -> Run:
    sequence, page, begin, end, shift = batch.segments(tokens, PAGE_TOKENS)
    table = jnp.asarray(batch.pages)[:, pool.format.sink_pages :]
    numbers = jnp.arange(table.shape[1], dtype=jnp.int32)
    first_page = jnp.where(table >= 0, numbers, len(numbers)).min(1)[sequence]
    end_page = jnp.minimum(jnp.where(table >= 0, numbers + 1, 0).max(1)[sequence], page)
    if window is not None:
        first_page = jnp.maximum(first_page, (begin - window + 1) // PAGE_TOKENS)
    if pool.tail_keys is None:
        open_page, room = table.at[sequence, page].get(mode="fill", fill_value=-1), pool.pages
    else:
        open_page, room = jnp.asarray(batch.tails)[sequence], len(pool.tail_keys)
    open_page = jnp.where((open_page >= 0) & (open_page < room), open_page, -1)
    return Run(sequence, page, begin, end, shift, open_page, jnp.minimum(first_page, end_page), end_page)


def schedule(
    batch: RaggedBatch, tokens: int, group: int, pool: PagePool, window: int | None, tuning: Tuning
) -> Schedule:
    """For a step of up to `tokens` tokens, with `group` query heads for each KV head."""
    cut, runs = Cut.of(tokens, len(batch.past), group, pool.head_dim, tuning), _runs(batch, tokens, pool, window)
    lengths, run_table = runs.end - runs.begin, _table(runs)
    first_deal = runs.first_page // DEAL
    deals = jnp.where(runs.end_page > runs.first_page, -(-runs.end_page // DEAL) - first_deal, 0)
    first_part, parts = first_deal % cut.parts, jnp.minimum(deals, cut.parts)

    task_counts = -(-lengths * group // cut.queries) * (parts + 1)
    run, number = _lay_out(task_counts, cut.tasks)
    tile, turn = jnp.divmod(number, parts[run] + 1)
    part = jnp.where(turn == parts[run], cut.parts, (first_part[run] + turn) % cut.parts)
    tasks = jnp.concatenate([run_table[run], _table((runs.begin[run] * group + tile * cut.queries, part))], 1)

    is_whole = ((lengths > 0) & (runs.end % PAGE_TOKENS == 0)).astype(jnp.int32)
    whole_pages = run_table[_lay_out(is_whole, len(is_whole))[0]]

    # A tail holds one page, so it gets the rows of a sequence's last run only.
    is_followed = jnp.append((runs.sequence[1:] == runs.sequence[:-1]) & (lengths[1:] > 0), False)
    appends_to = jnp.where(is_followed & pool.format.quantized, -1, runs.open_page)
    run, number = _lay_out(lengths, tokens)
    token = Token(appends_to[run], (runs.begin[run] + number) % PAGE_TOKENS, first_part[run], parts[run])
    counts = jnp.stack([task_counts.sum(), is_whole.sum(), jnp.minimum(batch.count, tokens)]).astype(jnp.int32)
    return Schedule(tasks, whole_pages, _table(token), counts, batch.pages)
