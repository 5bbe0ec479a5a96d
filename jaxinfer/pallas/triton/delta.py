"""The gated delta rule in two launches: the rule itself, and then each head's norm and gate.

A state's columns do not meet, so a program of one warp keeps a strip of them in registers while it goes through a
sequence's tokens. Its sums never leave the warp, and even one sequence has enough strips to fill a card. Decode and
prefill run the same loop, so they give the same bits.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.formulas import LENGTH_EPS, DeltaWeights
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.pallas.triton.calls import (
    Ref,
    add_product,
    iota,
    launch,
    load,
    ordered_sum,
    power_of_two,
    rounded_product,
    store,
)
from jaxinfer.pallas.triton.elementwise import times_sigmoid
from jaxinfer.pallas.triton.rows import RowBatch
from jaxinfer.quant.array import Norm

_STRIP_ENTRIES = 2048  # 64 registers in each of a warp's threads
# Triton loads so few keys straight into the threads that need them. A whole key would get a layout of its own, and
# impose it on the strip, whose sums would then take five times the shuffles.
_TILE_KEYS = 16
_NORMED_VALUES = 512  # of a program in the second launch

Tiles = list[jax.Array]  # float32 [d, columns], cut into pieces of `_TILE_KEYS` rows


class _Inputs(NamedTuple):
    qkv: Ref  # [T, 2 Nk + Nv, d]
    beta: Ref
    alpha: Ref
    decay: Ref
    dt_bias: Ref
    layer: Ref  # int32 [1]
    batch: RowBatch


class _Token(NamedTuple):
    """As it is stored."""

    q: Tiles  # of one column
    k: Tiles
    v: jax.Array  # [1, the strip's columns]
    beta: jax.Array
    alpha: jax.Array


def _strip_columns(dim: int) -> int:
    return min(_STRIP_ENTRIES // power_of_two(dim), 16)


def _softplus(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


def _rule(interpret: bool, ids: tuple[jax.Array, ...], refs: _Inputs, outputs: tuple[Ref, Ref]) -> None:
    (strip, head, sequence), (result, state) = ids, outputs
    span, (heads, dim) = refs.batch.span(sequence, refs.qkv.shape[0], state), state.shape[2:4]
    key_heads, width = (refs.qkv.shape[1] - heads) // 2, _strip_columns(dim)
    key_head, columns = lax.rem(head, key_heads), strip * width + iota((1, width), 1)
    tile_keys = [first + iota((_TILE_KEYS, 1), 0) for first in range(0, dim, _TILE_KEYS)]
    times, add = partial(rounded_product, interpret=interpret), partial(add_product, interpret=interpret)

    def dot(a: Tiles, b: Tiles) -> jax.Array:
        """Over the keys. Only the last steps cross threads."""
        total = times(a[0], b[0])
        for pair in zip(a[1:], b[1:], strict=True):
            total = add(total, *pair)
        return ordered_sum(total, 0, interpret=interpret)

    def read(token: jax.Array) -> _Token:
        token = jnp.minimum(token, span.end - 1)
        q, k = ([refs.qkv[token, first + key_head, keys] for keys in tile_keys] for first in (0, key_heads))
        v = refs.qkv[token, 2 * key_heads + head, columns]
        return _Token(q, k, v, refs.beta[token, head], refs.alpha[token, head])

    @pl.when(span.first < span.end)
    def _() -> None:
        layer = jnp.clip(refs.layer[0], 0, refs.decay.shape[0] - 1)
        decay, dt_bias = refs.decay[layer, head], refs.dt_bias[layer, head]

        def step(index: jax.Array, carry: tuple[Tiles, _Token]) -> tuple[Tiles, _Token]:
            tiles, (q, k, v, beta, alpha) = carry
            following = read(index + 1)  # its loads are under way while this token is worked on
            q_scale, k_scale = (lax.rsqrt(dot(x, x) + LENGTH_EPS) for x in (q, k))
            kept = jnp.exp(decay * _softplus(alpha + dt_bias))
            change = times_sigmoid(add(v, -kept * k_scale, dot(tiles, k)) * k_scale, beta)
            tiles = [add(times(kept, tile), keys, change) for tile, keys in zip(tiles, k, strict=True)]
            result[index, head, columns] = times(dot(tiles, q), q_scale * dim**-0.5)
            return tiles, following

        places = [(*span.place, head, keys, columns) for keys in tile_keys]
        start = [load(state, place, span.has_past) for place in places], read(span.first)
        for place, tile in zip(places, lax.fori_loop(span.first, span.end, step, start)[0], strict=True):
            state[place] = tile


def _norm_and_gate(
    x: jax.Array, gate: jax.Array, norm: Norm, layer: jax.Array, starts: jax.Array, tuning: Tuning
) -> jax.Array:
    """norm(x) silu(gate), for float32 arrays [T, Nv, d]."""
    tokens, heads, dim = x.shape
    tile = max(_NORMED_VALUES // power_of_two(dim), 1), power_of_two(dim)

    def kernel(program: tuple[jax.Array, ...], inputs: Any, output: Ref) -> None:
        (token, block), (x, gate, norm, layer, starts) = program, inputs
        own_heads, channels = block * tile[0] + iota(tile, 0), iota(tile, 1)
        index = token, own_heads, channels
        wanted = (token < starts[starts.shape[0] - 1]) & (own_heads < heads) & (channels < dim)
        values, gates = load(x, index, wanted), load(gate, index, wanted)
        weight = load(norm.weight, (jnp.clip(layer[0], 0, norm.weight.shape[0] - 1), channels), channels < dim)
        times = partial(rounded_product, interpret=tuning.interpret)
        mean = times(ordered_sum(times(values, values), 1, interpret=tuning.interpret), jnp.float32(1 / dim))
        normed = values * lax.rsqrt(mean + norm.eps) * weight
        store(output, index, times_sigmoid(normed * gates, gates), wanted)

    grid, output = (tokens, -(-heads // tile[0])), jax.ShapeDtypeStruct(x.shape, x.dtype)
    return launch("norm_and_gate", kernel, grid, (x, gate, norm, layer, starts), output, interpret=tuning.interpret)


def gated_delta(
    qkv: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    alpha: jax.Array,
    weights: DeltaWeights,
    layer: jax.Array,
    state: jax.Array,
    slot: Any,
    batch: RaggedBatch,
    *,
    tuning: Tuning,
) -> tuple[jax.Array, jax.Array]:
    """`ops.recurrent.gated_delta`."""
    tokens, (heads, dim), layer = len(qkv), state.shape[2:4], layer.reshape(1)
    by_head = partial(jnp.reshape, shape=(tokens, -1, dim))
    out, state = launch(
        "delta_rule",
        partial(_rule, tuning.interpret),
        (dim // _strip_columns(dim), heads, len(batch.past)),
        _Inputs(by_head(qkv), beta, alpha, weights.decay, weights.dt_bias, layer, RowBatch.of(batch, slot)),
        (jax.ShapeDtypeStruct((tokens, heads, dim), jnp.float32), state),
        interpret=tuning.interpret,
        warps=1,
    )
    return _norm_and_gate(out, by_head(gate), weights.norm, layer, batch.starts, tuning).reshape(gate.shape), state
