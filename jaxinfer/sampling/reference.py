"""The sampler in plain XLA: the definition of the result, and what accelerators run.

Features that no row uses are skipped by conditionals, which a GPU decides itself, inside a CUDA graph.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.sampling import filters
from jaxinfer.sampling.batch import Integers, Reals, SamplerState, SamplingBatch
from jaxinfer.sampling.filters import BLOCK, first_largest, fraction_sum, largest, padded, pick, when

Drawn = tuple[jax.Array, jax.Array, jax.Array]  # each row's token, whether it failed, and mirostat's threshold


def draw(logits: jax.Array, active: jax.Array, batch: SamplingBatch, state: SamplerState) -> Drawn:
    """Draws for the active rows of float32 [R, V].

    Of three ways, each gives what the ones before it do, with more launches. The most demanding row chooses.
    """
    integers, reals = _settings(active, batch, state)
    is_plain = filters.needs_only_candidates(integers, reals) & ~_is_adjusted(integers)
    way = jnp.where(is_plain, jnp.where(integers.top_k == 1, 0, 1), 2)
    ways = _draw_greedily, _draw_plainly, _draw_with_everything
    return lax.switch(jnp.where(integers.live, way, 0).max(), ways, logits, active, batch, state)


def _settings(active: jax.Array, batch: SamplingBatch, state: SamplerState) -> tuple[Integers, Reals]:
    """Columns [R, 1]. Each branch cuts its own, since a column that is passed into a branch costs a launch."""
    integers = Integers(*jnp.split(batch.integers, len(Integers._fields), axis=1))
    reals = Reals(*jnp.split(batch.reals, len(Reals._fields), axis=1))
    return integers._replace(live=active[:, None]), reals._replace(mu=state.mu[:, None])


def _is_adjusted(integers: Integers) -> jax.Array:
    return (integers.masked | integers.biased | integers.penalty_window) != 0


def _uniform(integers: Integers, state: SamplerState) -> jax.Array:
    return uniform_at(integers.key_low, integers.key_high, integers.position + state.steps[:, None])


def _drawn(logits: jax.Array, active: jax.Array, token: jax.Array, failed: jax.Array, mu: jax.Array) -> Drawn:
    token, failed = token[:, 0], failed[:, 0]
    return jnp.where(active & ~failed, jnp.clip(token, 0, logits.shape[1] - 1), 0), active & failed, mu


def _draw_greedily(logits: jax.Array, active: jax.Array, _: SamplingBatch, state: SamplerState) -> Drawn:
    values = _without_nan(logits)
    token = first_largest(values)
    return _drawn(logits, active, token, ~jnp.isfinite(pick(values, token)), state.mu)


def _draw_plainly(logits: jax.Array, active: jax.Array, batch: SamplingBatch, state: SamplerState) -> Drawn:
    integers, reals = _settings(active, batch, state)
    token, peak = filters.draw_plainly(_without_nan(padded(logits)), integers.top_k, reals, _uniform(integers, state))
    return _drawn(logits, active, token, ~jnp.isfinite(peak), state.mu)


def _draw_with_everything(logits: jax.Array, active: jax.Array, batch: SamplingBatch, state: SamplerState) -> Drawn:
    integers, reals = _settings(active, batch, state)
    live = integers.live

    def adjust(values: jax.Array) -> jax.Array:
        values = values.at[_row_index(values), batch.bias_tokens].add(batch.bias_values, mode="drop")
        penalize = partial(_penalized, batch.history, state.recent, state.steps[:, None], integers, reals)
        values = when(live & (integers.penalty_window > 0), penalize, values)
        return _masked(values, batch.allowed, integers.masked != 0)

    values = _without_nan(when(live & _is_adjusted(integers), adjust, padded(logits)))
    (token, probability), failed = filters.draw(values, integers, reals, _uniform(integers, state), logits.shape[1])
    mu = jnp.where(live & ~failed & (integers.mirostat != 0), _next_mu(probability, reals), reals.mu)
    return _drawn(logits, active, token, failed, mu[:, 0])


def logprobs(logits: jax.Array, active: jax.Array, tokens: jax.Array, top: int) -> tuple[jax.Array, ...]:
    """Each token's logprob [R], and the `top` likeliest tokens and their logprobs [R, top]; 0 in idle rows."""

    def report(_: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        values, top_tokens = largest(_without_nan(padded(logits)), top)
        peak = values[:, :1]
        log_total = jnp.where(jnp.isfinite(peak), jnp.log(fraction_sum(jnp.exp(logits - peak))), jnp.nan)
        own = pick(logits, jnp.clip(tokens, 0, logits.shape[1] - 1)[:, None])
        top_tokens = jnp.where(active[:, None] & (values > -jnp.inf), top_tokens, 0)
        own, values = (jnp.where(active[:, None], each - peak - log_total, 0) for each in (own, values))
        return own[:, 0], top_tokens, values

    zeros = jnp.zeros((len(logits), top), jnp.float32)
    return when(active, report, (zeros[:, 0], zeros.astype(jnp.int32), zeros))


def _row_index(values: jax.Array) -> jax.Array:
    return lax.iota(jnp.int32, len(values))[:, None]


def _without_nan(logits: jax.Array) -> jax.Array:
    """NaN becomes +inf, which every back end's maximum is sure to find."""
    return jnp.where(jnp.isnan(logits), jnp.inf, logits)


def _masked(logits: jax.Array, allowed: jax.Array, masked: jax.Array) -> jax.Array:
    words = jnp.where(
        masked, jnp.pad(allowed, [(0, 0), (0, logits.shape[1] // BLOCK - allowed.shape[1])]), ~np.uint32(0)
    )
    bits = words[:, :, None] >> lax.iota(jnp.uint32, BLOCK) & 1
    blocks = logits.reshape(bits.shape)
    return jnp.where(bits != 0, blocks, blocks - jnp.inf).reshape(logits.shape)  # a forbidden NaN still shows


def _penalized(
    history: jax.Array, recent: jax.Array, steps: jax.Array, integers: Integers, reals: Reals, logits: jax.Array
) -> jax.Array:
    size = logits.shape[1]
    counts = jnp.zeros((len(logits), 2 * size), jnp.int32)  # in the prompt, then in the output
    end = integers.position + steps
    for tokens, first, last in ((history, 0, integers.position), (recent, integers.position, end)):
        places = first + lax.iota(jnp.int32, tokens.shape[1])
        seen = (places < last) & (end - places <= integers.penalty_window) & (tokens >= 0) & (tokens < size)
        columns = jnp.where(seen, tokens + size * (places >= integers.prompt_length), 2 * size)
        counts = counts.at[_row_index(logits), columns].add(1, mode="drop")
    in_prompt, in_output = counts[:, :size], counts[:, size:]
    scaled = jnp.where(logits > 0, logits / reals.repetition_penalty, logits * reals.repetition_penalty)
    # The selects keep each product apart from its sum, which a compiler may otherwise fuse for some shapes only.
    frequency = jnp.where(in_output > 0, in_output * reals.frequency_penalty, 0)
    presence = jnp.where(in_output > 0, reals.presence_penalty, 0)
    return jnp.where(in_prompt + in_output > 0, scaled, logits) - frequency - presence


def _next_mu(probability: jax.Array, reals: Reals) -> jax.Array:
    def on_grid(bits: jax.Array) -> jax.Array:  # so that sums are exact, with or without a fused multiply-add
        return jnp.round(bits * 2.0**16) / 2.0**16

    return reals.mu - on_grid(reals.mirostat_eta * (on_grid(-jnp.log2(probability)) - reals.mirostat_tau))


def uniform_at(key_low: jax.Array, key_high: jax.Array, position: jax.Array) -> jax.Array:
    """A number in [0, 1) from a keyed hash of the position: no JAX version or PRNG setting changes it."""
    bits = position.astype(jnp.uint32)
    for key in (key_low, key_high, key_low):
        bits += key.astype(jnp.uint32)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finalizer
            bits = (bits ^ bits >> shift) * np.uint32(factor)
        bits ^= bits >> 16
    return (bits >> 8).astype(jnp.float32) / 2**24
