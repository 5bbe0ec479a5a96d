"""Mixtures of experts in plain XLA: the router's choice, and the grouped products."""

import math
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.backends.reference.matmul import TILE_ROWS, TILE_TOKENS, in_own_bank
from jaxinfer.backends.reference.rowwise import gated, ordered_sum, rounded_product
from jaxinfer.formulas import ExpertWeights, Gate, Routing
from jaxinfer.quant.array import QuantArray, StackedWeight


def route(logits: jax.Array, used: int, count: jax.Array) -> Routing:
    """The `used` largest of each token's float32 logits [T, experts], and a softmax over those.

    Of equal logits the lower number comes first. A token with a logit that is not finite gets shares of NaN.
    """
    is_sound = jnp.isfinite(logits).all(-1, keepdims=True)
    left, picks = jnp.where(is_sound, logits, 0), []
    for _ in range(used):
        picks.append(left.argmax(-1, keepdims=True).astype(jnp.int32))
        left = jnp.where(jnp.arange(logits.shape[1]) == picks[-1], -jnp.inf, left)
    chosen = jnp.concatenate(picks, -1)
    largest = jnp.take_along_axis(logits, chosen, -1)
    powers = lax.optimization_barrier(jnp.exp(largest - largest[:, :1]))
    return Routing(chosen, jnp.where(is_sound, powers / ordered_sum(powers), jnp.nan))


class Tiles(NamedTuple):
    """The choices sorted by expert, into tiles of one size that have one expert each."""

    experts: jax.Array  # int32 [tiles]; past the last expert's number: the tile is empty
    tokens: jax.Array  # int32 [tiles, size]
    places: jax.Array  # int32 [T, used]: where each choice went


def sorted_into_tiles(chosen: jax.Array, is_live: jax.Array, experts: int, size: int) -> Tiles:
    most = min(chosen.size, chosen.size // size + experts)
    matches = ((chosen[..., None] == jnp.arange(experts)) & is_live[..., None]).reshape(-1, experts)
    ranks = jnp.cumsum(matches, 0, jnp.int32)
    tiles = -(-ranks[-1] // size)
    ends = jnp.cumsum(tiles)
    places = (matches * ((ends - tiles) * size + ranks - 1)).sum(-1).reshape(chosen.shape)
    token = jnp.arange(len(chosen), dtype=jnp.int32)[:, None]
    tokens = jnp.zeros(most * size, jnp.int32)
    tokens = tokens.at[jnp.where(is_live, places, len(tokens))].set(token, mode="drop")
    return Tiles((jnp.arange(most)[:, None] >= ends).sum(-1), tokens.reshape(most, size), places)


def _product(x: jax.Array, weight: StackedWeight, layer: jax.Array, expert: jax.Array, rows: int) -> jax.Array:
    """A tile of tokens times one expert's `rows` rows, of which only a few are expanded at a time."""
    step = math.gcd(rows, TILE_ROWS)

    def in_bank(bank: QuantArray, index_in_bank: jax.Array) -> jax.Array:
        @jax.checkpoint  # or a gradient would keep every expanded tile
        def some_rows(first: jax.Array) -> jax.Array:
            tiles = first // bank.tile_rows + jnp.arange(-(-step // bank.tile_rows))
            values = lax.dynamic_slice_in_dim(bank.dequantize_tiles(index_in_bank, tiles), first % bank.tile_rows, step)
            return jnp.einsum("tk,nk->tn", x, values, precision="highest")

        return lax.map(some_rows, expert * rows + jnp.arange(0, rows, step)).swapaxes(0, 1).reshape(len(x), rows)

    product = in_own_bank(in_bank, weight, layer)
    return product if weight.bias is None else product + weight.bias[layer].reshape(-1, rows)[expert]


def experts(
    x: jax.Array, routing: Routing, weights: ExpertWeights, layer: jax.Array, count: jax.Array, gate: Gate
) -> jax.Array:
    """For the first `count` rows of float32 x [T, D]: each chosen expert's output times its share, added in the order
    of the choices."""
    chosen, shares = routing
    is_live = (chosen >= 0) & (chosen < weights.experts) & (jnp.arange(len(x)) < count)[:, None]
    tiles = sorted_into_tiles(chosen, is_live, weights.experts, TILE_TOKENS)

    def feed_forward(expert: jax.Array, tokens: jax.Array) -> jax.Array:
        first, second = (_product(x[tokens], weight, layer, expert, weights.ffn_width) for weight in weights[:2])
        return _product(gated(gate, first, second, count), weights.down, layer, expert, weights.width)

    def skip(expert: jax.Array, tokens: jax.Array) -> jax.Array:
        return jnp.zeros((TILE_TOKENS, weights.width), jnp.float32)

    outputs = lax.map(lambda tile: lax.cond(tile[0] < weights.experts, feed_forward, skip, *tile), tiles[:2])
    terms = rounded_product(outputs.reshape(-1, weights.width)[tiles.places], shares[..., None])
    return reduce(jnp.add, jnp.where(is_live[..., None], terms, 0).swapaxes(0, 1))
