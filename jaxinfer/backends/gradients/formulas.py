"""The ops in the form that is differentiated: plain float32, with no rounding of activations and no fixed order.

Each takes its kernel's arguments. Only their derivatives run.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.backends.gradients.product import product
from jaxinfer.backends.gradients.rules import live
from jaxinfer.backends.reference import experts as experts_reference
from jaxinfer.backends.reference import recurrent as recurrent_reference
from jaxinfer.backends.reference import rowwise
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.formulas import Adapted, ExpertWeights, Gate, LowRank, Routing
from jaxinfer.quant.array import Norm, StackedWeight

EXPERT_TILE_TOKENS = 64  # that share one expansion of an expert
RECURRENT_TOKENS = 32  # a gradient keeps the delta rule's state once for so many, and computes the others again


def rms_norm(x: jax.Array, norm: Norm, layer: jax.Array, count: jax.Array) -> jax.Array:
    x = live(x, count)
    return live(x * lax.rsqrt((x * x).mean(-1, keepdims=True) + norm.eps) * norm.weight[layer], count)


def linear(
    x: jax.Array,
    weights: tuple[StackedWeight, ...],
    layer: jax.Array,
    count: jax.Array,
    norm: Norm | None,
    residual: jax.Array | None,
    gated: Gate,
    adapted: Adapted | None = None,
) -> tuple[jax.Array, ...]:
    """Without the gate, whose slope depends on the products and so takes them from the kernel."""
    assert not gated
    x = live(x, count) if norm is None else rms_norm(x, norm, layer, count)
    outputs = []
    for place, weight in enumerate(weights):
        output = product(x, weight, layer)
        if adapted and (term := adapted.terms[place]):
            output += _low_rank(x, term, layer, adapted.chosen)
        outputs.append(output if weight.bias is None else output + weight.bias[layer])
    return live(tuple(outputs) if residual is None else (residual + outputs[0],), count)


def _low_rank(x: jax.Array, term: LowRank, layer: jax.Array, chosen: jax.Array) -> jax.Array:
    a, b = (factor[:, layer].astype(jnp.float32) for factor in term)
    is_own = chosen[:, None, None] == jnp.arange(len(a))[:, None]
    return jnp.einsum("tar,arn->tn", jnp.where(is_own, jnp.einsum("tk,ark->tar", x, a), 0), b)


def gate(kind: Gate, gate: jax.Array, up: jax.Array, count: jax.Array) -> jax.Array:
    return live(rowwise.gated(kind, live(gate, count), live(up, count), count), count)


def by_token(reference: Any) -> Any:
    """For an op whose arrays are all [T, ...], and whose last argument is the count."""

    def formula(*arguments: Any) -> Any:
        *inputs, count = arguments
        return live(reference(*(x if isinstance(x, int | float) else live(x, count) for x in inputs), count), count)

    return formula


def experts(
    x: jax.Array, routing: Routing, weights: ExpertWeights, layer: jax.Array, count: jax.Array, gate: Gate
) -> jax.Array:
    x, (chosen, shares) = live((x, routing), count)
    is_live = (chosen >= 0) & (chosen < weights.experts) & (jnp.arange(len(x)) < count)[:, None]
    tiles = experts_reference.sorted_into_tiles(chosen, is_live, weights.experts, min(len(x), EXPERT_TILE_TOKENS))

    @jax.checkpoint
    def feed_forward(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
        expert, inputs = tile

        def times(x: jax.Array, weight: StackedWeight, rows: int) -> jax.Array:
            result = product(x, weight, layer, expert, rows)
            return result if weight.bias is None else result + weight.bias[layer].reshape(-1, rows)[expert]

        first, second = (times(inputs, weight, weights.ffn_width) for weight in weights[:2])
        return times(rowwise.gated(gate, first, second, count), weights.down, weights.width)

    outputs = lax.map(feed_forward, (jnp.minimum(tiles.experts, weights.experts - 1), x[tiles.tokens]))
    terms = outputs.reshape(-1, weights.width)[tiles.places] * shares[..., None]
    return jnp.where(is_live[..., None], terms, 0).sum(1)


def causal_conv(
    x: jax.Array, taps: jax.Array, layer: jax.Array, history: jax.Array, slot: Any, batch: RaggedBatch, silu: bool
) -> tuple[jax.Array, jax.Array]:
    y, history = recurrent_reference.causal_conv(live(x, batch.count), taps, layer, history, slot, batch, silu)
    return live(y, batch.count), history


def gated_delta(*arguments: Any) -> tuple[jax.Array, jax.Array]:
    *inputs, weights, layer, state, slot, batch = arguments
    tokens = len(inputs[0])
    size = min(tokens, RECURRENT_TOKENS)
    chunks = [
        jnp.pad(x, ((0, -tokens % size), (0, 0))).reshape(-1, size, x.shape[1]) for x in live(inputs, batch.count)
    ]

    @jax.checkpoint
    def run_chunk(state: jax.Array, chunk: Any) -> tuple[jax.Array, jax.Array]:
        first, inputs = chunk
        past = batch.past + jnp.clip(first - batch.starts[:-1], 0, jnp.diff(batch.starts))
        own = RaggedBatch(jnp.clip(batch.starts - first, 0, size), past, batch.pages, batch.tails)
        qkv, gate, beta, alpha = inputs
        return recurrent_reference.gated_delta(qkv, gate, beta, alpha, weights, layer, state, slot, own)[::-1]

    state, out = lax.scan(run_chunk, state, (jnp.arange(0, tokens, size), chunks))
    return live(out.reshape(-1, out.shape[2])[:tokens], batch.count), state
