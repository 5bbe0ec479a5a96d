"""What adapters add to the products that share an input, in two launches.

A program serves one token and reads that token's adapter, so neither the batch nor the other adapters change a sum.
The first launch multiplies a block of ranks by a run of columns, and the second adds those parts up and expands them.
"""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.formulas import RANK_BLOCK, Adapted, LowRank
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.pallas.triton.calls import Ref, iota, launch, load, ordered_sum, power_of_two, rounded_product, store

_INPUTS, _OUTPUTS = 1024, 512  # the columns of a program in the first launch, and in the second


class _Token(NamedTuple):
    number: jax.Array
    adapter: jax.Array
    layer: jax.Array


def _sum_of_products(a: jax.Array, b: jax.Array, axis: int, interpret: bool) -> jax.Array:
    return ordered_sum(rounded_product(a, b, interpret=interpret), axis, interpret=interpret)


def _shrink(token: _Token, block: jax.Array, term: LowRank, x: Ref, parts: Ref, interpret: bool) -> None:
    runs, shape = parts.shape[1], (RANK_BLOCK, min(power_of_two(x.shape[1]), _INPUTS))
    run = lax.rem(block, runs)
    ranks, columns = lax.div(block, runs) * RANK_BLOCK + iota(shape, 0), run * shape[1] + iota(shape, 1)
    is_column = columns < x.shape[1]
    a = load(term.a, (token.adapter, token.layer, ranks, columns), is_column)
    sums = _sum_of_products(a, load(x, (token.number, columns), is_column), 1, interpret)
    store(parts, (token.number, run, ranks), sums, ranks >= 0)


def _expand(token: _Token, block: jax.Array, term: LowRank, parts: Ref, product: Ref, interpret: bool) -> None:
    runs, shape = parts.shape[1], (RANK_BLOCK, _OUTPUTS)
    columns, run = block * _OUTPUTS + iota(shape, 1), iota((RANK_BLOCK, power_of_two(runs)), 1)
    is_column = columns < product.shape[1]

    def add_block(number: jax.Array, total: jax.Array) -> jax.Array:
        ranks = number * RANK_BLOCK + iota(shape, 0)
        low = ordered_sum(load(parts, (token.number, run, ranks), run < runs), 1, interpret=interpret)
        b = load(term.b, (token.adapter, token.layer, ranks, columns), is_column)
        return total + _sum_of_products(b, low, 0, interpret)

    update = lax.fori_loop(0, parts.shape[2] // RANK_BLOCK, add_block, jnp.zeros((1, _OUTPUTS), jnp.float32))
    store(product, (token.number, columns), load(product, (token.number, columns), is_column) + update, is_column)


def add_low_rank(
    products: tuple[jax.Array, ...],
    x: jax.Array,
    adapted: Adapted,
    layer: jax.Array,
    count: jax.Array,
    *,
    tuning: Tuning,
) -> tuple[jax.Array, ...]:
    """`reference.low_rank.add_low_rank`."""
    terms = {place: term for place, term in enumerate(adapted.terms) if term is not None}
    numbers = adapted.chosen, layer.reshape(1), count.reshape(1)

    def run(name: str, work: Any, blocks: list[int], sources: list[Any], targets: list[Any]) -> list[jax.Array]:
        """Calls `work` for each token that has an adapter, each term, and each of that term's `blocks`."""
        edges = [0, *accumulate(blocks)]

        def kernel(program: tuple[jax.Array, ...], inputs: Any, outputs: list[Ref]) -> None:
            (number, block), ((chosen, layer, count), factors, sources) = program, inputs
            token = _Token(number, chosen[number], layer[0])
            is_adapted = (number < count[0]) & (token.adapter >= 0)
            for index, refs in enumerate(zip(factors, sources, outputs, strict=True)):
                is_mine = is_adapted & (block >= edges[index]) & (block < edges[index + 1])
                pl.when(is_mine)(partial(work, token, block - edges[index], *refs, tuning.interpret))

        inputs = numbers, list(terms.values()), sources
        return launch(name, kernel, (len(x), edges[-1]), inputs, targets, interpret=tuning.interpret)

    runs, ranks = -(-x.shape[1] // _INPUTS), [term.a.shape[2] for term in terms.values()]
    shapes = [jax.ShapeDtypeStruct((len(x), runs, rank), jnp.float32) for rank in ranks]
    parts = run("lora_shrink", _shrink, [runs * rank // RANK_BLOCK for rank in ranks], [x] * len(terms), shapes)
    own = [products[place] for place in terms]
    own = run("lora_expand", _expand, [-(-product.shape[1] // _OUTPUTS) for product in own], parts, own)
    return tuple((dict(enumerate(products)) | dict(zip(terms, own, strict=True))).values())
