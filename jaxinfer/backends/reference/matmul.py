"""The quantized matmul in plain XLA, and the steps around it that a back end may fuse."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.backends.reference import rowwise as rowwise_reference
from jaxinfer.formulas import Gate
from jaxinfer.quant.array import Norm, QuantArray, StackedWeight

# Every dot has one shape whatever the batch, so XLA gives it one order of summation.
TILE_TOKENS = 16
TILE_ROWS = 256

Matmul = Callable[[jax.Array, StackedWeight, jax.Array, jax.Array], jax.Array]


def _bank_matmul(bank: QuantArray, index_in_bank: jax.Array, x: jax.Array, count: jax.Array) -> jax.Array:
    tokens = len(x)
    token_tiles = jnp.pad(x, ((0, -tokens % TILE_TOKENS), (0, 0))).reshape(-1, TILE_TOKENS, bank.columns)
    live = jnp.arange(len(token_tiles)) * TILE_TOKENS < count
    tiles_per_step = min(bank.tiles, max(1, TILE_ROWS // bank.tile_rows))

    @jax.checkpoint  # or a gradient would keep every expanded tile
    def some_rows(first_tile: jax.Array) -> jax.Array:
        weights = bank.dequantize_tiles(
            index_in_bank, jnp.minimum(first_tile + jnp.arange(tiles_per_step), bank.tiles - 1)
        )

        def product(tile: jax.Array) -> jax.Array:
            return jnp.einsum("tk,nk->tn", tile, weights, precision="highest")

        def skip(tile: jax.Array) -> jax.Array:
            return jnp.zeros((TILE_TOKENS, len(weights)), jnp.float32)

        return lax.map(lambda item: lax.cond(item[0], product, skip, item[1]), (live, token_tiles))

    parts = lax.map(some_rows, jnp.arange(0, bank.tiles, tiles_per_step))
    return parts.transpose(1, 2, 0, 3).reshape(len(token_tiles) * TILE_TOKENS, -1)[:tokens, : bank.rows]


def in_own_bank(work: Callable[..., jax.Array], weight: StackedWeight, layer: jax.Array, *rest: jax.Array) -> jax.Array:
    """`work(bank, index_in_bank, *rest)` for the bank that holds this layer."""
    indices = jnp.asarray(weight.indices)[:, layer]
    return lax.switch(jnp.argmax(indices), [partial(work, bank) for bank in weight.banks], indices.max(), *rest)


def matmul(x: jax.Array, weight: StackedWeight, layer: jax.Array, count: jax.Array) -> jax.Array:
    """Float32 x [T, K] times one layer's matrix, transposed: float32 [T, N]. No bias is added."""
    return in_own_bank(_bank_matmul, weight, layer, x, count)


def linear(
    x: jax.Array,
    weights: tuple[StackedWeight, ...],
    layer: jax.Array,
    count: jax.Array,
    norm: Norm | None,
    residual: jax.Array | None,
    gated: Gate,
    feeds: StackedWeight | None = None,
    matmul: Matmul = matmul,
) -> tuple[jax.Array, ...]:
    """`ops.linear.linear`, composed around any matmul."""
    if norm is not None:
        x = rowwise_reference.rms_norm(x, norm, layer, count)
    outputs = []
    for weight in weights:
        product = matmul(x, weight, layer, count)
        outputs.append(product if weight.bias is None else product + weight.bias[layer])
    if gated:
        outputs = [rowwise_reference.gated(gated, outputs[0], outputs[1], count)]
    return tuple(outputs) if residual is None else (residual + outputs[0],)
