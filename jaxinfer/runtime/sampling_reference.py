"""The sampler in plain XLA: the definition of the result, and what accelerators run.

Features that no row uses are skipped by conditionals, which a GPU decides itself, inside a CUDA graph.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.runtime import filters
from jaxinfer.runtime.sampling_batch import Integers, Reals, SamplerState, SamplingBatch
from jaxinfer.runtime.selection import BLOCK, fraction_sum, largest, padded, pick, when


def draw(logits: jax.Array, active: jax.Array, batch: SamplingBatch, state: SamplerState) -> tuple[jax.Array, ...]:
    """Tokens, failures and mirostat thresholds, each [R], for the active rows of float32 [R, V]."""
    live, steps = active[:, None], state.steps[:, None]
    integers = Integers(*jnp.split(batch.integers, len(Integers._fields), axis=1))._replace(live=live)
    reals = Reals(*jnp.split(batch.reals, len(Reals._fields), axis=1))._replace(mu=state.mu[:, None])

    def adjust(values: jax.Array) -> jax.Array:
        values = values.at[_row_index(values), batch.bias_tokens].add(batch.bias_values, mode="drop")
        penalize = partial(_penalized, batch.history, state.recent, steps, integers, reals)
        values = when(live & (integers.penalty_window > 0), penalize, values)
        return _masked(values, batch.allowed, integers.masked != 0)

    values = when(live & ((integers.masked | integers.biased | integers.penalty_window) != 0), adjust, padded(logits))
    uniform = uniform_at(integers.key_low, integers.key_high, integers.position + steps)
    (token, probability), failed = filters.draw(_without_nan(values), integers, reals, uniform, logits.shape[1])
    drew = live & ~failed
    token = jnp.where(drew, jnp.clip(token, 0, logits.shape[1] - 1), 0)
    mu = jnp.where(drew & (integers.mirostat != 0), _next_mu(probability, reals), reals.mu)
    return token[:, 0], (live & failed)[:, 0], mu[:, 0]


def logprobs(logits: jax.Array, active: jax.Array, tokens: jax.Array, top: int) -> tuple[jax.Array, ...]:
    """Each token's logprob [R], and the `top` likeliest tokens and their logprobs [R, top]; 0 in idle rows."""

    def report(_: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        values, top_tokens = largest(_without_nan(padded(logits)), top)
        peak = values[:, :1]
        log_total = jnp.where(jnp.isfinite(peak), jnp.log(fraction_sum(jnp.exp(logits - peak))), jnp.nan)
        own = pick(logits, jnp.clip(tokens, 0, logits.shape[1] - 1)[:, None])
        results = jnp.concatenate([own, values], axis=1) - peak - log_total
        top_tokens = jnp.where(active[:, None] & (values > -jnp.inf), top_tokens, 0)
        return jnp.where(active[:, None], results, 0), top_tokens

    idle = jnp.zeros((len(logits), 1 + top), jnp.float32), jnp.zeros((len(logits), top), jnp.int32)
    results, top_tokens = when(active, report, idle)
    return results[:, 0], top_tokens, results[:, 1:]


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
