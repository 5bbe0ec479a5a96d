"""Writing the cache in place on TPUs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.cache import codec as kv_codec
from jaxinfer.cache.pool import PagePool
from jaxinfer.cache.ragged import Segments
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.pallas.tpu.calls import Block, Ref, Tuning, copy_bits, launch

Pair = tuple[jax.Array, jax.Array]  # keys and values

_MOST_HEADS = 8


def _wanted_first(wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The indices of what is wanted, and how many there are."""
    return jnp.argsort(~wanted).astype(jnp.int32), wanted.sum(dtype=jnp.int32)


def _append_kernel(tuning: Tuning, _: tuple, tables: tuple, inputs: tuple, planes: tuple[Ref, Ref], __: tuple) -> None:
    def copy(sources: tuple[Ref, Ref]) -> None:
        for source, plane in zip(sources, planes, strict=True):
            copy_bits(source, plane, tuning)

    # The grid has a point even with nothing to write, and the pipeline then stores the first page as it found it.
    count = tables[0][0]
    pl.when(count > 0)(partial(copy, inputs[0]))
    pl.when(count == 0)(partial(copy, inputs[1]))


def _append(pages: Pair, planes: Pair, places: jax.Array, wanted: jax.Array, slot: jax.Array, tuning: Tuning) -> Pair:
    """Copies the wanted f16 pages [U, Hkv, ...] to their `places` [U] in one slot of the planes."""
    order, count = _wanted_first(wanted & (places >= 0) & (places < planes[0].shape[0]))
    kv_heads = planes[0].shape[2]
    heads = max(n for n in range(1, _MOST_HEADS + 1) if kv_heads % n == 0)

    def blocks(arrays: Pair, page: int | None, slot: int | None) -> tuple[Block, ...]:
        """The page and the slot come from those of the tables, or are zero."""

        def index(tables: tuple, head: jax.Array, run: jax.Array) -> tuple:
            return 0 if page is None else tables[page][run], 0 if slot is None else tables[slot][0], head, 0, 0

        return tuple(Block(array, (1, 1, heads, *array.shape[3:]), index) for array in arrays)

    return launch(
        "append",
        partial(_append_kernel, tuning),
        (kv_heads // heads, jnp.maximum(count, 1)),
        (count.reshape(1), slot.reshape(1), order, jnp.where(count > 0, places[order], 0).astype(jnp.int32)),
        (blocks((pages[0][:, None], pages[1][:, None]), 2, None), blocks(planes, None, 1)),
        blocks(planes, 3, 1),
        tuning,
        in_place=True,
    )


def _pack_whole(pages: Pair, pool: PagePool, runs: Segments, table: jax.Array, slot: jax.Array) -> PagePool:
    """Quantizes the pages that are now full. That is one token in 64, so plain XLA does it, a page at a time."""
    order, count = _wanted_first((runs.end > runs.begin) & (runs.end % PAGE_TOKENS == 0))
    rotate = partial(jnp.dot, b=kv_codec.hadamard_matrix(pool.head_dim), precision="highest")

    def put(plane: jax.Array, page: jax.Array, block: jax.Array) -> jax.Array:
        corner = page, slot, *[jnp.int32(0)] * 3
        old = lax.dynamic_slice(plane, corner, (1, 1, *block.shape))
        return lax.dynamic_update_slice(plane, jnp.where((page >= 0) & (page < len(plane)), block, old), corner)

    def pack(index: jax.Array, planes: list[jax.Array]) -> list[jax.Array]:
        run = order[index]
        keys, values, entries, is_first = pages[0][run], pages[1][run], table[runs.sequence[run]], runs.block[run] == 0
        packed = kv_codec.pack_page(keys, values, is_first, pool.format, rotate)
        with_sinks = put(planes[0], jnp.where(is_first, entries[0], -1), kv_codec.pack_sinks(keys, values))
        page = entries.at[runs.block[run] + 1].get(mode="fill", fill_value=-1)
        return [put(plane, page, block) for plane, block in zip([with_sinks, *planes[1:]], packed, strict=True)]

    names = kv_codec.PackedPage._fields
    planes = lax.fori_loop(0, count, pack, [getattr(pool, name) for name in names])
    return pool.replace(**dict(zip(names, planes, strict=True)))


def store(
    pages: Pair, pool: PagePool, runs: Segments, table: jax.Array, tails: jax.Array, slot: jax.Array, tuning: Tuning
) -> PagePool:
    """`reference.attention.store_pages`, at no cost for runs that are not used."""
    used, slot = runs.end > runs.begin, jnp.clip(slot, 0, pool.keys.shape[1] - 1)
    if pool.tail_keys is None or pool.tail_values is None:
        places = table.at[runs.sequence, runs.block].get(mode="fill", fill_value=-1)
        keys, values = _append(pages, (pool.keys, pool.values), places, used, slot, tuning)
        return pool.replace(keys=keys, values=values)
    goes_on = jnp.append(used[1:] & (runs.sequence[1:] == runs.sequence[:-1]), False)
    planes = pool.tail_keys, pool.tail_values
    keys, values = _append(pages, planes, tails[runs.sequence], used & ~goes_on, slot, tuning)
    return _pack_whole(pages, pool.replace(tail_keys=keys, tail_values=values), runs, table, slot)
