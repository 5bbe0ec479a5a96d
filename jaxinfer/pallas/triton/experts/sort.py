"""Sorts a step's choices by expert and cuts them into tiles, in the launch that makes the tokens a matmul's operand.

Choice `t * used + j` is token t's j-th. Each expert has a program, which counts the choices that go before its own and
then lists its own in order. So no program waits for another, and the list has no gaps.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.pallas.tiles import Tuning
from jaxinfer.pallas.triton.calls import Ref, for_each, iota, launch, load, power_of_two, store
from jaxinfer.pallas.triton.operands import Operand, row_warps, scale_row
from jaxinfer.quant.array import QuantArray

_MOST_CHOICES = 1024  # that a program looks at in one go


class Sorted(NamedTuple):
    choices: Ref  # int32 [T * used]: the live ones by expert, and then anything
    live: Ref  # int32 [1]: how many those are
    tiles: Ref  # int32 [tiles, 3]: an expert, and the first and the end of a part of `choices`, which may be empty


def _first_tile(expert: Any, earlier: Any, tile_tokens: int) -> Any:
    """For an expert with this many choices before its own.

    Either term grows by at least an expert's tiles from that expert to the next, and so their minimum does. The first
    is the smaller in decode.
    """
    if isinstance(earlier, int):
        return min(earlier, earlier // tile_tokens + expert)
    return jnp.minimum(earlier, lax.div(earlier, tile_tokens) + expert)


def _sort_one(expert: jax.Array, experts: int, chosen: Ref, end: jax.Array, tile_tokens: int, outputs: Sorted) -> None:
    """Lists one expert's choices among the first `end`, and fills its rows of the tiles."""
    size, tiles = chosen.shape[0], outputs.tiles.shape[0]
    lanes = iota((min(power_of_two(size), _MOST_CHOICES),), 0)

    def read(block: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Some choices, and 0 or 1 for each: whether it is an earlier expert's, and whether it is this one's."""
        choices = block * len(lanes) + lanes
        numbers = jnp.where(choices < end, load(chosen, (choices,), choices < end), -1)
        return choices, ((numbers >= 0) & (numbers < expert)).astype(jnp.int32), (numbers == expert).astype(jnp.int32)

    def list_own(block: jax.Array, first: jax.Array) -> jax.Array:
        choices, _, is_own = read(block)
        places = jnp.where(is_own > 0, first + jnp.cumsum(is_own) - 1, size + lanes)
        store(outputs.choices, (places,), choices, is_own > 0)
        return first + is_own.sum()

    blocks = lax.div(end + len(lanes) - 1, len(lanes))
    first = lax.fori_loop(0, blocks, lambda block, counts: counts + read(block)[1], jnp.zeros_like(lanes)).sum()
    last = lax.fori_loop(0, blocks, list_own, first)
    first_tile = _first_tile(expert, first, tile_tokens)
    end_tile = jnp.where(expert == experts - 1, tiles, _first_tile(expert + 1, last, tile_tokens))

    def describe(start: jax.Array) -> None:
        numbers = start + lanes
        begin = first + (numbers - first_tile) * tile_tokens
        for field, value in enumerate((expert, begin, last)):
            store(outputs.tiles, (numbers, jnp.int32(field)), value + jnp.zeros_like(lanes), numbers < end_tile)

    for_each(first_tile, end_tile, len(lanes), describe)

    @pl.when(expert == experts - 1)
    def _() -> None:
        outputs.live[0] = last


def sort_and_scale(
    x: jax.Array,
    chosen: jax.Array,
    count: jax.Array,
    experts: int,
    tile_tokens: int,
    banks: Iterable[QuantArray],
    tuning: Tuning,
) -> tuple[Operand, Sorted]:
    """For the first `count` rows of float32 x [T, D] and int32 `chosen` [T, used]."""
    tokens, used = chosen.shape

    def kernel(program: tuple[jax.Array, ...], inputs: tuple[Ref, ...], outputs: tuple[Operand, Sorted]) -> None:
        (number,), (x, chosen, count), (operand, order) = program, inputs, outputs
        live, token = jnp.clip(count[0], 0, tokens), number - experts
        pl.when(token < 0)(lambda: _sort_one(number, experts, chosen, live * used, tile_tokens, order))
        pl.when(token >= 0)(lambda: scale_row(x, None, None, token, token < live, operand))
        operand.reset_arrivals(program)

    shapes = (chosen.size,), (1,), (_first_tile(experts, chosen.size, tile_tokens), 3)
    order = Sorted._make(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes)
    inputs, outputs = (x, chosen.reshape(-1), count.reshape(1)), (Operand.abstract(tokens, x.shape[1], banks), order)
    grid, warps = (experts + tokens,), max(row_warps(x.shape[1]), 4)
    return launch("sort_choices", kernel, grid, inputs, outputs, interpret=tuning.interpret, warps=warps)
