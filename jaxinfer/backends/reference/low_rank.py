"""What adapters add to a product, in plain XLA."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.backends.reference.matmul import TILE_TOKENS
from jaxinfer.formulas import RANK_BLOCK, Adapted, LowRank


def _update(x: jax.Array, chosen: jax.Array, term: LowRank, layer: jax.Array) -> jax.Array:
    """For one tile of tokens. Every dot has one shape, whatever the batch and the other adapters' ranks."""
    adapters, _, rank, outputs = term.b.shape

    def add_block(step: jax.Array, total: jax.Array) -> jax.Array:
        adapter, block = jnp.divmod(step, rank // RANK_BLOCK)

        def with_block() -> jax.Array:
            a, b = (factor.reshape(*factor.shape[:2], -1, RANK_BLOCK, factor.shape[3]) for factor in term)
            low = jnp.einsum("tk,rk->tr", x, a[adapter, layer, block].astype(jnp.float32), precision="highest")
            part = jnp.einsum("tr,rn->tn", low, b[adapter, layer, block].astype(jnp.float32), precision="highest")
            return jnp.where((chosen == adapter)[:, None], total + part, total)

        return lax.cond((chosen == adapter).any(), with_block, lambda: total)

    return lax.fori_loop(0, adapters * rank // RANK_BLOCK, add_block, jnp.zeros((len(x), outputs), jnp.float32))


def add_low_rank(
    products: tuple[jax.Array, ...], x: jax.Array, adapted: Adapted, layer: jax.Array, count: jax.Array
) -> tuple[jax.Array, ...]:
    """Adds each token's adapter to float32 products [T, N] of x [T, K]. A token without one keeps its bits."""
    tokens, padding = len(x), -len(x) % TILE_TOKENS
    chosen = jnp.where(jnp.arange(tokens) < count, adapted.chosen, -1)
    tiles = (
        jnp.pad(x, ((0, padding), (0, 0))).reshape(-1, TILE_TOKENS, x.shape[1]),
        jnp.pad(chosen, (0, padding), constant_values=-1).reshape(-1, TILE_TOKENS),
    )

    def updated(product: jax.Array, term: LowRank) -> jax.Array:
        update = lax.map(lambda tile: _update(tile[0], tile[1], term, layer), tiles)
        return jnp.where(chosen[:, None] >= 0, product + update.reshape(-1, product.shape[1])[:tokens], product)

    pairs = zip(products, adapted.terms, strict=True)
    return tuple(product if term is None else updated(product, term) for product, term in pairs)
