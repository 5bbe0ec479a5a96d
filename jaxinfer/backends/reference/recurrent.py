"""The ops that carry a row of state for each sequence, in plain XLA."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.backends.reference.rowwise import ordered_sum, rms_norm, rounded_product, sigmoid_gate
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.formulas import LENGTH_EPS, DeltaWeights


def causal_conv(
    x: jax.Array, taps: jax.Array, layer: jax.Array, history: jax.Array, slot: Any, batch: RaggedBatch, silu: bool
) -> tuple[jax.Array, jax.Array]:
    """`ops.recurrent.causal_conv`."""
    slot, tokens, kept = sum(jax.tree.leaves(slot)), len(x), history.shape[2]
    old = jnp.where((batch.past > 0)[:, None, None], history[batch.tails, slot], 0)

    def inputs(sequence: jax.Array, offset: jax.Array) -> jax.Array:
        """Those at `offset` from a sequence's first new token."""
        new = x[jnp.clip(batch.starts[sequence] + offset, 0, tokens - 1)]
        return jnp.where((offset >= 0)[..., None], new, old[sequence, jnp.clip(kept + offset, 0, kept - 1)])

    sequence = batch.sequences(tokens)
    offset = jnp.arange(tokens) - batch.starts[sequence]
    terms = [rounded_product(inputs(sequence, offset - kept + tap), taps[layer, :, tap]) for tap in range(kept + 1)]
    y = sum(terms[1:], terms[0])

    lengths = batch.starts[1:] - batch.starts[:-1]
    newest = inputs(jnp.arange(len(lengths))[:, None], lengths[:, None] - kept + jnp.arange(kept))
    history = history.at[jnp.where(lengths > 0, batch.tails, len(history)), slot].set(newest, mode="drop")
    return sigmoid_gate(y, y, batch.count) if silu else y, history


def _unit_length(x: jax.Array) -> jax.Array:
    return rounded_product(x, lax.rsqrt(ordered_sum(rounded_product(x, x)) + LENGTH_EPS))


def _read(state: jax.Array, key: jax.Array) -> jax.Array:
    """What states [heads, key, value] hold for one key [heads, key] each."""
    return ordered_sum(rounded_product(state, key[:, :, None]), axis=1)[:, 0]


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
) -> tuple[jax.Array, jax.Array]:
    """`ops.recurrent.gated_delta`."""
    slot, tokens, (heads, dim) = sum(jax.tree.leaves(slot)), len(qkv), state.shape[2:4]
    qkv = qkv.reshape(tokens, -1, dim)
    key_heads = (qkv.shape[1] - heads) // 2
    q, k, v = jnp.split(qkv, (key_heads, 2 * key_heads), 1)
    q, k = (jnp.tile(_unit_length(x), (1, heads // key_heads, 1)) for x in (q, k))
    q = rounded_product(q, jnp.float32(dim**-0.5))
    strength = sigmoid_gate(jnp.ones_like(beta), beta, batch.count)
    decay = jnp.exp(rounded_product(weights.decay[layer], jax.nn.softplus(alpha + weights.dt_bias[layer])))

    def step(state: jax.Array, token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q, k, v, strength, decay, row, is_first, is_live = token
        before = state[row, slot]
        faded = rounded_product(jnp.where(is_first, 0, before), decay[:, None, None])
        change = rounded_product(v - _read(faded, k), strength[:, None])
        after = faded + rounded_product(k[:, :, None], change[:, None, :])
        state = lax.dynamic_update_slice(state, jnp.where(is_live, after, before)[None, None], (row, slot, *zeros))
        return state, _read(state[row, slot], q)  # from `after`, XLA would keep the old array too, as a copy

    zeros = [jnp.int32(0)] * 3
    places = batch.tails[batch.sequences(tokens)], batch.positions(tokens) == 0, jnp.arange(tokens) < batch.count
    state, out = lax.scan(step, state, (q, k, v, strength, decay, *places))
    normed = rms_norm(out, weights.norm, layer, batch.count).reshape(gate.shape)
    return rounded_product(normed, sigmoid_gate(gate, gate, batch.count)), state
